"""A harness that runs a script through the loop and checks the invariants of every run."""

import json
from dataclasses import replace
from inspect import signature
from itertools import count, pairwise

from agentloop import AgentLoop, NodeInput, NodeResult, NodeSpec, RunStopped, fold
from agentloop.events import decode_entry, encode_entry
from agentloop.messages import Text
from agentloop.stores import MemoryStore
from agentloop.testing import ScriptedProvider, SeededClock, call

SPEC_KEYS = set(signature(NodeSpec).parameters) - {"budget", "capability"}
INPUT_KEYS = set(signature(NodeInput).parameters)
LOOP_KEYS = set(signature(AgentLoop).parameters) - {"capability"}


class Harness:
    """A loop with a scripted provider that checks invariants after each run.

    Each keyword in `options` is passed to the first of `NodeSpec`, `NodeInput`, `AgentLoop` and
    `ScriptedProvider` that accepts it, except `budget` and `capability`, which go to `NodeInput`.
    """

    def __init__(self, script, prompt="Do the task.", **options):
        def pop_options(keys):
            return {key: options.pop(key) for key in keys & options.keys()}

        spec = NodeSpec(**{"name": "main"} | pop_options(SPEC_KEYS))
        self.job = NodeInput(
            **{"spec": spec, "prompt": prompt, "run_id": "r"} | pop_options(INPUT_KEYS)
        )
        self.events = []
        loop_options = {"store": MemoryStore(), "clock": SeededClock()} | pop_options(LOOP_KEYS)
        sinks = [self.events.append, *filter(None, [loop_options.pop("on_event", None)])]
        self.provider = ScriptedProvider(script, **options)
        self.loop = AgentLoop(self.provider, on_event=sinks, **loop_options)
        self.requests = self.provider.requests

    async def run(self, **changes):
        self.job = replace(self.job, **{"decisions": ()} | changes)
        first_event_index = len(self.events)
        result = await self.loop.run_node(self.job)
        await self.check_invariants(result, first_event_index)
        return result

    async def check_invariants(self, result, first_event_index=0):
        self.result = result
        new_events = self.events[first_event_index:]
        stop_events = [
            event for event in new_events if isinstance(event, RunStopped) and not event.path
        ]
        assert stop_events == [self.events[-1]]
        assert stop_events[0].termination == result.termination
        assert_valid_history(result.messages)
        for request in self.requests:
            assert_valid_history(request.messages)
        assert NodeResult.from_json(result.to_json(), self.job.spec) == result
        detail = result.termination.detail
        if result.termination.kind != "superseded" and getattr(detail, "stage", "") != "store":
            assert await self.fold_stored_journal() == result

    async def fold_stored_journal(self):
        entries = await MemoryStore.load(self.loop.store, self.job.run_id)
        return fold([decode_entry(encode_entry(entry)) for entry in entries], self.job.spec)

    def get_events(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]

    def get_extension_flags(self):
        """Return, for each request after the first, whether the previous request is its prefix."""
        return [
            previous.preamble is current.preamble
            and current.messages[: len(previous.messages)] == previous.messages
            for previous, current in pairwise(self.requests)
        ]


async def run_script(script, **options):
    """Run a script that must be consumed completely."""
    harness = Harness(script, **options)
    await harness.run()
    harness.provider.assert_done()
    return harness


def assert_valid_history(messages):
    call_ids = []
    assert messages[0].role == "user"
    for message, next_message in zip(messages, [*messages[1:], None], strict=True):
        assert message.parts
        assert all(
            part.text.strip() or part.state for part in message.parts if isinstance(part, Text)
        )
        assert all(isinstance(json.loads(tool_call.arguments), dict) for tool_call in message.calls)
        assert all(result.text.strip() for result in message.results)
        result_ids = [result.call_id for result in next_message.results] if next_message else []
        assert [tool_call.id for tool_call in message.calls] == result_ids
        call_ids += result_ids
    assert len(set(call_ids)) == len(call_ids)


def get_statuses(result):
    return [receipt.status for receipt in result.receipts]


def get_request_text(request):
    """Return the text of every message and tool result in `request`."""
    return "\n".join(
        message.text + "".join(result.text for result in message.results)
        for message in request.messages
    )


def make_tool_calling_model(tool="work", summary="A summary."):
    """Return a model that calls `tool` with new arguments while `request.allow_tools` is true.

    It replies with `summary` to a request without tool definitions.
    """
    call_numbers = count()

    def reply_to(request):
        if not request.preamble.tools:
            return summary
        return call(tool, {"n": next(call_numbers)}) if request.allow_tools else "My best answer."

    return reply_to
