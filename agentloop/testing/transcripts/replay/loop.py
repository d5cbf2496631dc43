"""`ReplayLoop`, which substitutes a transcript for the models and, by default, the tools."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from agentloop import (
    NodeInput,
    NodeResult,
    NodeSpec,
    RetryStorm,
    Tool,
    ToolContext,
    ToolError,
    Tuning,
)
from agentloop.events import Entry, Event
from agentloop.testing.fakes.provider import ScriptedProvider
from agentloop.testing.transcripts.recording import TranscribingLoop
from agentloop.testing.transcripts.replay.cursor import ReplayCursor
from agentloop.testing.transcripts.replay.provider import ReplayProvider
from agentloop.testing.transcripts.replay.recorded_text import Replacements, TextRestorer
from agentloop.testing.transcripts.replay.scheduler import ReplayScheduler
from agentloop.testing.transcripts.steps import Task
from agentloop.testing.transcripts.transcript import Transcript
from agentloop.testing.verification import CheckedOnExit, ScriptError
from agentloop.util.globs import matches_any_glob
from agentloop.util.validation import check_strings, check_type
from agentloop.values.usage import Price

_MIN_DELAY_SECONDS = 1e-12
_CONTEXT_PARAMETER = "replay context"  # no Python parameter can have this name


class ReplayLoop(TranscribingLoop, CheckedOnExit):
    """An `AgentLoop` that calls no provider, and raises `ScriptError` where a run differs.

    As a context manager it fails on exit if part of the transcript was not replayed.

    Args:
        real_tools: Run all tools, or those that match these globs, and compare their results.
        options: The keyword arguments of `AgentLoop`.
    """

    def __init__(
        self, transcript: Transcript, *, real_tools: bool | Sequence[str] = False, **options: Any
    ) -> None:
        check_type("transcript", transcript, Transcript)
        options["tuning"] = replace(options.get("tuning") or Tuning(), backoff=_MIN_DELAY_SECONDS)
        # This provider only passes the price check for a child spec, which may never run.
        super().__init__(ScriptedProvider([], price=Price(0, 0)), **options)
        if isinstance(real_tools, bool):
            real_tools = ["*"] if real_tools else []
        self._real_tools = check_strings("real_tools", real_tools)
        self._tool_names: set[str] = set()
        self._recorded = transcript.nodes
        self._unstarted_keys = [key for key in transcript.nodes if "/" not in key]
        self._cursors: dict[str, ReplayCursor] = {}
        self._restorers: dict[str, TextRestorer] = {}
        self._replacements = Replacements()
        self._scheduler = ReplayScheduler()

    async def run_node[T](self, input: NodeInput[T], /, **origin: Any) -> NodeResult[T]:
        try:
            return await super().run_node(input, **origin)
        except BaseExceptionGroup as group:
            error: BaseException | None = group.subgroup(ScriptError)
            if error is None:
                raise
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None

    def assert_done(self) -> None:
        """Raise `ScriptError` unless every run was replayed to its recorded termination."""
        for cursor in self._cursors.values():
            if cursor.error is not None:  # the code under test caught it
                raise cursor.error
        for cursor in self._cursors.values():
            cursor.check_termination()
        if self._unstarted_keys:
            raise ScriptError(f"Run {self._unstarted_keys[0]} of the transcript was never started.")
        for glob in set(self._real_tools) - {"*"}:  # a typo would run and compare nothing
            if not any(matches_any_glob(name, [glob]) for name in self._tool_names):
                raise ScriptError(f"real_tools names {glob!r}, which matches no tool of the run.")

    def _handle_event(self, event: Event) -> None:
        super()._handle_event(event)
        self._scheduler.reset_idle_count()

    def _apply_entry(self, entry: Entry) -> None:
        super()._apply_entry(self._restorers[entry.run_id].restore_entry(entry))

    def _assign_root_key(self, input: NodeInput[Any]) -> str:
        """Return the key of an unstarted run. Concurrent runs are distinguished by `prompt`."""
        if not self._unstarted_keys:
            raise ScriptError(f"The transcript has no further run for {input.spec.name!r}.")
        matching_keys = (
            key for key in self._unstarted_keys if _get_prompt(self._recorded[key]) == input.prompt
        )
        self._unstarted_keys.remove(key := next(matching_keys, self._unstarted_keys[0]))
        return key

    def _bind_spec[T](self, spec: NodeSpec[T], run_id: str) -> NodeSpec[T]:
        if run_id not in self._cursors:
            key = self._node_keys[run_id]
            if key not in self._recorded:
                raise ScriptError(f"The transcript has no node {key} for {spec.name!r}.")
            self._cursors[run_id] = ReplayCursor(key, self._recorded[key], self._builders[run_id])
            self._restorers[run_id] = TextRestorer(
                spec, self._recorded[key], self._builders[run_id].call_numbers, self._replacements
            )
        cursor = self._cursors[run_id]
        self._restorers[run_id].spec = spec
        self._tool_names.update(_iter_tool_names(spec))
        create_provider = partial(
            ReplayProvider, cursor, self._scheduler, partial(self._load_full_results, run_id)
        )
        # Without their delays, retries that were far apart would trigger `RetryStorm`.
        detectors = [
            detector
            for detector in spec.detectors
            if cursor.has_retry_storm or not isinstance(detector, RetryStorm)
        ]
        return replace(
            spec,
            model=create_provider(spec.model),
            fallbacks=list(map(create_provider, spec.fallbacks)),
            summary_model=spec.summary_model and create_provider(spec.summary_model),
            tools=[self._bind_tool(tool, cursor) for tool in spec.tools],
            detectors=detectors,
        )

    def _bind_tool(self, tool: Tool, cursor: ReplayCursor) -> Tool:
        if tool.builtin and (schema := cursor.tool_schemas.get(tool.name)):
            # The recorded definition also keeps token estimates and compactions as recorded.
            tool = replace(tool, description=schema.description, parameters=schema.parameters)
        if tool.child is not None or matches_any_glob(tool.name, self._real_tools):
            return _remove_child_providers(tool)
        return replace(
            tool,
            function=partial(_replay_result, cursor, self._scheduler),
            context_parameter=_CONTEXT_PARAMETER,
            timeout=_MIN_DELAY_SECONDS if tool.name in cursor.timed_out_tools else tool.timeout,
        )


def _get_prompt(steps: Sequence[object]) -> str | None:
    return next((step.prompt for step in steps if isinstance(step, Task)), None)


def _iter_tool_names(spec: NodeSpec[Any]) -> Iterator[str]:
    for tool in spec.tools:
        yield tool.name
        yield from _iter_tool_names(tool.child) if tool.child else ()


def _remove_child_providers(tool: Tool) -> Tool:
    """Remove the providers of a delegation's specs, so that the parent never calls `describe`."""
    if (child := tool.child) is None:
        return tool
    tools = [_remove_child_providers(child_tool) for child_tool in child.tools]
    child = replace(child, model=None, fallbacks=(), summary_model=None, tools=tools)
    return replace(tool, child=child)


async def _replay_result(
    cursor: ReplayCursor, scheduler: ReplayScheduler, /, **arguments: Any
) -> object:
    context: ToolContext[Any] = arguments[_CONTEXT_PARAMETER]
    result = cursor.take_result(context.call_id)
    if result.tool not in cursor.timed_out_tools:
        await scheduler.wait_for_turn(result.order)
    for artifact in result.artifacts:
        context.emit(artifact.name, artifact.content)
    if result.evidence is not None:
        context.report_evidence(*result.evidence)
    match result.status:
        case "timeout":
            await anyio.sleep_forever()
        case "error" | "unknown":
            raise ToolError(result.text, unknown=result.status == "unknown", verbatim=True)
    return [result.text, *result.media] if result.media else result.text
