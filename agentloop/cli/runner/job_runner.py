"""Starting a job, and resuming a stored one."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex
from typing import Any

import anyio

from agentloop import (
    AgentLoop,
    Decision,
    MisuseError,
    NodeInput,
    NodeResult,
    NodeSpec,
    PendingCall,
    RunStream,
    SharedBudget,
    Store,
    fold,
)
from agentloop.cli.config.layers import ConfigLayer, merge_layers, read_job_file
from agentloop.cli.config.options import convert_flags
from agentloop.cli.config.schema import JobConfig
from agentloop.cli.runner.spec_builder import build_root_agent
from agentloop.cli.runner.stop_signals import StopSignalHandler
from agentloop.cli.storage import SETTINGS_KEY, StoreLocation, load_journal, validate_run_id
from agentloop.cli.terminal.approval_prompt import ApprovalPrompt
from agentloop.cli.terminal.console import print_lines
from agentloop.cli.terminal.live_view import LiveView
from agentloop.cli.terminal.result_summary import (
    compute_call_handle,
    format_next_commands,
    format_session_usage,
    format_summary,
    print_answer,
    print_json,
)
from agentloop.events import Entry
from agentloop.util.sanitization import sanitize_text


async def start_job(
    location: StoreLocation,
    run_id: str | None,
    config_path: Path | None,
    as_json: bool,
    expected_kind: str,
    **flags: Any,
) -> int:
    layers = _build_layers(config_path, flags)
    prompt = next((layer["prompt"] for layer in reversed(layers) if "prompt" in layer), "-")
    layers.append({"prompt": _read_stdin_prompt() if prompt == "-" else sanitize_text(prompt)})
    run_id = token_hex(6) if run_id is None else validate_run_id(run_id)
    async with location.open_store(create=True) as store:
        stored_entries = await store.load(run_id)
        job = merge_layers(await _load_settings(store, run_id) if stored_entries else {}, *layers)
        runner = JobRunner(location, store, run_id, job, stored_entries)
        return await runner.run_job(as_json, expected_kind)


async def resume_job(
    location: StoreLocation,
    run_id: str,
    create_decision: Callable[[PendingCall], Decision] | None,
    config_path: Path | None,
    as_json: bool,
    expected_kind: str,
    call_handles: Sequence[str] = (),
    **flags: Any,
) -> int:
    async with location.open_store() as store:
        stored_entries = await load_journal(store, run_id)
        settings = await _load_settings(store, run_id)
        layers = _build_layers(config_path, flags)
        job = merge_layers(settings, *layers, {"prompt": settings["prompt"]})
        decisions = []
        if create_decision:
            calls = _select_pending_calls(fold(stored_entries), call_handles)
            decisions = [create_decision(call) for call in calls]
        runner = JobRunner(location, store, run_id, job, stored_entries, decisions)
        return await runner.run_job(as_json, expected_kind)


def _build_layers(config_path: Path | None, flags: dict[str, Any]) -> list[ConfigLayer]:
    return [read_job_file(config_path) if config_path else {}, convert_flags(flags)]


def _read_stdin_prompt() -> str:
    if not sys.stdin or sys.stdin.isatty():
        raise MisuseError("A prompt is required, as an argument or through a pipe.")
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError:
        raise MisuseError("Standard input is not UTF-8 text.") from None


async def _load_settings(store: Store, run_id: str) -> ConfigLayer:
    if (text := await store.get_text(run_id, SETTINGS_KEY)) is None:
        raise MisuseError(
            f"Run {run_id!r} was started by a program that defines its tools. "
            "Resume it from that program."
        )
    return dict(json.loads(text))


def _select_pending_calls(result: NodeResult[Any], handles: Sequence[str]) -> list[PendingCall]:
    """Return the pending calls with the given `handles`, or all of them if it is empty."""
    if not result.pending:
        raise MisuseError(f"Run {result.run_id!r} has no pending calls.")
    pending = {compute_call_handle(call): call for call in result.pending}
    if unknown := [handle for handle in handles if handle not in pending]:
        choices = ", ".join(f"{handle} ({call.tool})" for handle, call in pending.items())
        raise MisuseError(f"No call {unknown[0]!r} is pending. The pending calls are: {choices}.")
    return [pending[handle] for handle in handles or pending]


@dataclass
class JobRunner:
    """One start or resume of a run in this process."""

    location: StoreLocation
    store: Store
    run_id: str
    job: JobConfig
    stored_entries: Sequence[Entry]
    decisions: Sequence[Decision] = ()
    received_signal: int | None = field(default=None, init=False)

    async def run_job(self, as_json: bool, expected_kind: str) -> int:
        """Run the job, print its result, and return the exit status."""
        view = LiveView(self.stored_entries, quiet=as_json)
        try:
            result = await self._stream_run(view)
        finally:
            view.flush_lines()
        if as_json:
            print_json(result)
        else:
            await self._print_result(result, view)
        if result.termination.kind == expected_kind:
            return 0
        return 128 + self.received_signal if self.received_signal else 1

    async def _stream_run(self, view: LiveView) -> NodeResult[str]:
        async with AsyncExitStack() as stack:
            provider, spec = await build_root_agent(self.job, stack)
            is_interactive = sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()
            policy = ApprovalPrompt(view) if is_interactive else None
            loop = AgentLoop(provider, store=self.store, policy=policy)
            node_input = NodeInput(
                spec,
                self.job.prompt,
                run_id=self.run_id,
                decisions=self.decisions,
                shared_budgets=self._build_shared_budgets(),
            )
            # A new run saves first, so that a crash cannot leave a journal without settings.
            if not self.stored_entries:
                await self._save_settings()
            async with loop.stream(node_input) as run:
                # A resume saves only after the loop has accepted the new settings.
                if self.stored_entries:
                    await self._save_settings()
                await self._display_events(run, spec, view)
        return run.result

    async def _display_events(
        self, run: RunStream[str], spec: NodeSpec[str], view: LiveView
    ) -> None:
        signal_handler = StopSignalHandler(spec, view.print_warning)
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(signal_handler.stop_on_signals, run)
            task_group.start_soon(view.run_redraw_loop)
            async for event in run:
                signal_handler.handle_event(event)
                view.handle_event(event)
            task_group.cancel_scope.cancel()
        self.received_signal = signal_handler.first_signal

    def _build_shared_budgets(self) -> list[SharedBudget]:
        session = self.job.session
        return [SharedBudget(session.name, session.build_budget())] if session else []

    async def _save_settings(self) -> None:
        settings = json.dumps(self.job.model_dump(exclude_unset=True))
        await self.store.put_text(self.run_id, SETTINGS_KEY, settings)

    async def _print_result(self, result: NodeResult[str], view: LiveView) -> None:
        if not view.is_text_redundant(result):
            print_answer(result.text)
        budget = self.job.budget.build_budget()
        limits = {key: limit for key, limit in budget.limits.items() if limit is not None}
        status = result.termination.kind
        lines = list(format_summary(result, status, limits))
        for session in self._build_shared_budgets() if status != "failed" else ():
            lines += format_session_usage(session, (await self.store.balance(session.name)).spent)
        print_lines(view.stderr, [*lines, *format_next_commands(result, status, self.location)])
