"""Selection of the slot for each statement of a tool call, for all protocols.

Servers omit, reuse and change the indexes and ids of calls. The accumulator merges the statements
in one slot, and compares calls that have the same id. So a statement that may be either a new call
or a restatement gets a new slot and the earlier call's id.
"""

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import from_json

from agentloop.messages import Opaque
from agentloop.provider import CallChunk, Chunk, Fault, ProviderError
from agentloop.providers.protocols.json_values import require_string
from agentloop.reply.accumulator import MAX_CALLS
from agentloop.reply.call_assembly import assemble_arguments, assemble_name, is_placeholder
from agentloop.util.serialization import dump_canonical_json

_MAX_COMPLETENESS_CHECKS = 64  # for one call; each one parses the arguments so far


class Statement(NamedTuple):
    """What one event says about a call. Any field may be empty or a fragment."""

    id: str = ""
    name: str = ""
    arguments: str = ""


def parse_statement(call_id: Any, name: Any, arguments: Any) -> Statement:
    if type(arguments) is not str:
        arguments = json.dumps(arguments, ensure_ascii=False) if arguments else ""
    return Statement(str(call_id or ""), require_string(name or ""), arguments)


def normalize_arguments(arguments: str) -> str:
    """Return the same text for any serialization of one JSON value."""
    try:
        return dump_canonical_json(from_json(arguments.strip() or "{}"))
    except ValueError:
        return arguments


@dataclass(slots=True, eq=False)
class TrackedCall:
    slot: int
    id: str = ""
    name: str = ""
    fragments: list[str] = field(default_factory=list)
    """The non-empty fragments of the arguments."""
    is_closed: bool = False
    """The server has marked the end of the call."""
    has_late_name: bool = False
    has_unstable_id: bool = False
    """The id has changed or is generated, so another id does not identify another call."""
    check_count: int = 0
    next_id: str = ""
    """An id that arrived alone after the arguments, and so belongs to the next call."""

    def has_complete_arguments(self) -> bool:
        if self.check_count >= _MAX_COMPLETENESS_CHECKS or not (
            "".join(self.fragments[-2:]).rstrip().endswith("}")
        ):
            return False
        self.check_count += 1
        try:
            from_json(assemble_arguments(self.fragments))
        except ValueError:
            return False
        return True

    def is_continued_by(self, arguments: str) -> bool:
        """Return whether `arguments` cannot be the start of another call's arguments."""
        return bool(arguments) and not (self.fragments and arguments.lstrip().startswith("{"))

    def is_completed_by(self, statement: Statement) -> bool:
        """Return whether what has arrived is a prefix, a copy or a placeholder of `statement`."""
        return _is_completion(self.build_statement(), _normalize_statement(statement), statement)

    def build_statement(self) -> Statement:
        arguments = assemble_arguments(self.fragments)
        return Statement(self.id, self.name, normalize_arguments(arguments))


class CallTracker:
    """Appends the `CallChunk`s of one reply to `chunks`."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self.calls: list[TrackedCall] = []
        self.calls_by_id: dict[str, TrackedCall] = {}
        self.calls_by_index: dict[Hashable, TrackedCall] = {}
        """The key `None` has the call that was identified last."""
        self._chunks = chunks

    def open_call(self) -> TrackedCall:
        if len(self.calls) >= MAX_CALLS:
            message = f"The reply exceeded the limit of {MAX_CALLS:,} tool calls."
            raise ProviderError(Fault("bad_response", message))
        self.calls.append(call := TrackedCall(len(self.calls)))
        return call

    def share_id(self, earlier: TrackedCall, later: TrackedCall) -> None:
        """Give both calls one id, so that the accumulator merges them if they are one call."""
        if not (earlier.id or later.id):
            earlier.has_unstable_id = later.has_unstable_id = True
        self.add_statement(earlier, Statement(later.id or f"call_{earlier.slot}"))
        later.id = earlier.id

    def add_statement(
        self,
        call: TrackedCall,
        statement: Statement,
        state: Opaque | None = None,
        is_snapshot: bool = False,
    ) -> None:
        call_id, name, arguments = statement
        if call_id:
            self.calls_by_id[call_id] = call
            call.id = call.id or call_id
        if name:
            call.has_late_name |= bool(call.fragments) and not (call.name or arguments)
            call.name = assemble_name(call.name, name)
        if is_snapshot and not is_placeholder(arguments):
            call.fragments.clear()
        if arguments and not (is_snapshot and call.fragments):
            call.fragments.append(arguments)
        self._chunks.append(CallChunk(arguments, call.slot, state, call.id, name, is_snapshot))

    def add_delta(self, index: Hashable, delta: Statement, state: Opaque | None = None) -> None:
        """Add `delta` to the call that its id and `index` select, or to a new call."""
        call = self.calls_by_index.get(index)
        if index is None or (call and call.id not in ("", delta.id)):
            call = self.calls_by_id.get(delta.id, call)
        if call is None:
            call = self.open_call()
            call.id = self.calls_by_id.get(delta.id, call).id
        elif delta.name and call.name:
            call = self._select_named_call(call, delta)
        elif call.id and delta.id and delta.id not in self.calls_by_id:
            if not (delta.arguments or delta.name) and call.has_complete_arguments():
                call.next_id, delta = delta.id, Statement()
            elif call.has_late_name and delta.arguments.startswith("{"):
                call = self.open_call()
        self.calls_by_index[index] = self.calls_by_index[None] = call
        if index is None:
            self.calls_by_index.setdefault(0, call)
        self.add_statement(call, delta, state)

    def _select_named_call(self, call: TrackedCall, delta: Statement) -> TrackedCall:
        """Return `call`, which has a name already, unless `delta` may start another call."""
        call_id = "" if call.has_unstable_id else delta.id or call.next_id
        has_same_name = delta.name == call.name
        is_continuation = has_same_name and call.is_continued_by(delta.arguments)
        if call_id and call.id and self.calls_by_id.get(call_id) is not call:
            if is_continuation and not call.is_closed:
                call.has_unstable_id = True
                return call
            (new_call := self.open_call()).id = call_id
            return new_call
        is_same_call = is_continuation or call.has_late_name or (has_same_name and call_id)
        if not call.is_closed and (is_same_call or not call.has_complete_arguments()):
            return call
        (new_call := self.open_call()).id = call_id
        new_call.has_unstable_id = call.has_unstable_id
        self.share_id(call, new_call)
        return new_call

    def match_calls(self, statements: Sequence[Statement]) -> list[TrackedCall | None]:
        """Return the streamed call that each complete statement restates, or `None` if it is new.

        `statements` is the server's final list, which may omit, add and reorder calls, and may
        have other ids.
        """
        matches: list[TrackedCall | None] = [None] * len(statements)
        unmatched = {call: call.build_statement() for call in self.calls}
        normalized = [_normalize_statement(statement) for statement in statements[:MAX_CALLS]]
        for is_match in _MATCH_RULES:
            for index, final in enumerate(normalized):
                for call, streamed in () if matches[index] else unmatched.items():
                    if is_match(streamed, final, statements[index]):
                        matches[index] = call
                        del unmatched[call]
                        break
        return matches


def _normalize_statement(statement: Statement) -> Statement:
    return statement._replace(arguments=normalize_arguments(statement.arguments))


def _is_completion(streamed: Statement, final: Statement, raw_final: Statement) -> bool:
    return final.name.startswith(streamed.name) and (
        streamed.arguments in ("{}", "null", '""', final.arguments)
        or raw_final.arguments.startswith(streamed.arguments)
    )


# In order of precedence. Each takes the streamed, the normalized final and the raw final statement.
_MATCH_RULES: tuple[Callable[[Statement, Statement, Statement], bool], ...] = (
    lambda streamed, final, _: streamed == final,
    lambda streamed, final, _: streamed.id == final.id != "",
    lambda streamed, final, _: streamed[1:] == final[1:],
    _is_completion,
    lambda streamed, final, raw_final: streamed.name == final.name and not raw_final.arguments,
)
