"""Invariant 2, for a call with the same tool and arguments as an earlier call.

After an `ok` result, it is a new call with a new idempotency key. After an `unknown` result, it may
repeat an effect, so it needs its own approval, unless the tool is idempotent and gets the same key.
"""

import json
from collections import defaultdict

from agentloop import AttemptEnded, CallFinished, CallStarted, RunStarted
from tests.simulation.checks.effects import build_signature
from tests.simulation.world import Invariant


def check_journal(world, job, entries):
    tracker = _CallTracker(world, job)
    for entry in entries:
        match entry:
            case RunStarted():
                for message in entry.history:
                    tracker.record_requests(entry.run_id, message)
                    for result in message.results:
                        tracker.record_result((entry.run_id, result.call_id), result.status)
            case AttemptEnded(accepted=True):
                tracker.record_requests(entry.run_id, entry.message)
            case CallStarted():
                tracker.record_start((entry.run_id, entry.call_id), entry.idempotency_key)
            case CallFinished():
                tracker.record_result((entry.run_id, entry.result.call_id), entry.result.status)


class _CallTracker:
    """Tracks the calls in a journal. Each `call` parameter is a (run id, call id) pair."""

    def __init__(self, world, job):
        self._world, self._job = world, job
        self._signatures, self._idempotency_keys = {}, {}
        self._unknown_signatures = set()
        self._unresolved_calls = defaultdict(set)  # running or unknown calls, by idempotency key
        self._succeeded_keys = set()
        self._finished_calls = set()
        self._state_at_request = {}

    def record_requests(self, run_id, message):
        for tool_call in message.calls:
            call = run_id, tool_call.id
            self._signatures[call] = signature = _parse_signature(tool_call)
            used_keys = {key for key in self._succeeded_keys if not self._unresolved_calls[key]}
            self._state_at_request[call] = signature in self._unknown_signatures, used_keys

    def record_start(self, call, idempotency_key):
        if call not in self._idempotency_keys:
            run_id, call_id = call
            if effects := self._job.nodes[run_id].effects.get(call_id):
                self._check_effect(call, effects[0])
            self._idempotency_keys[call] = idempotency_key
            self._unresolved_calls[idempotency_key].add(call)

    def _check_effect(self, call, effect):
        world, key = self._world, effect.idempotency_key
        was_unknown, used_keys = self._state_at_request[call]
        if key in used_keys:
            world.add_violation(Invariant.EFFECTS, f"A new call got a used key {call}.")
        if was_unknown and effect.is_write and self._signatures[call] in self._unknown_signatures:
            world.coverage.add("effect: an unknown call was repeated")
            is_safe = effect.tool.repeatable and key in self._idempotency_keys.values()
            if not (is_safe or call in self._job.approved_calls):
                message = f"An unknown call was repeated without approval {call}."
                world.add_violation(Invariant.EFFECTS, message)

    def record_result(self, call, status):
        if status == "unknown":
            self._unknown_signatures.add(self._signatures[call])
        elif status == "ok":
            self._unknown_signatures.discard(self._signatures[call])
            if key := self._idempotency_keys.get(call):
                self._succeeded_keys.add(key)
                self._unresolved_calls[key].discard(call)
                self._unresolved_calls[key] -= self._finished_calls
        self._finished_calls.add(call)


def _parse_signature(tool_call):
    try:
        return build_signature(tool_call.name, json.loads(tool_call.arguments))
    except ValueError:
        return tool_call.name, tool_call.arguments
