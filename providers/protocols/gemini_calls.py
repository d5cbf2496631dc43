"""Decoding of Gemini's function calls, which have no index and usually no id."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from agentloop.messages import Opaque
from agentloop.provider import Chunk
from agentloop.providers.protocols.call_tracker import (
    CallTracker,
    Statement,
    TrackedCall,
    normalize_arguments,
    parse_statement,
)
from agentloop.providers.protocols.json_values import JsonObject, require_string

_PATH_SEGMENT_PATTERN = (
    r"""\.([^.\[]+)|\[(\d+)\]|\['((?:[^'\\]|\\.)*)'\]|\["((?:[^"\\]|\\.)*)"\]|(.)"""
)
_INVALID_ARGUMENT_ERRORS = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
_VALUE_KEYS = ("stringValue", "numberValue", "boolValue", "nullValue")


@dataclass(slots=True)
class _PartialCall:
    """A call whose arguments arrive as `partialArgs`: values at JSON paths."""

    call: TrackedCall
    arguments: JsonObject = field(default_factory=dict)
    entries: list[JsonObject] = field(default_factory=list)


class GeminiCallDecoder:
    def __init__(self, chunks: list[Chunk]) -> None:
        self._tracker = CallTracker(chunks)
        self._partial_calls: dict[str, _PartialCall] = {}
        """The unfinished calls by id. The key `""` has the latest."""
        self._calls_by_content: dict[tuple[str, str], list[TrackedCall]] = {}
        self._contents_by_call: dict[TrackedCall, tuple[str, str]] = {}
        self._may_lack_name = False
        """The previous part had a second `args` and no name, so the next name may belong to it."""
        self._event: object = None
        self._event_calls: set[TrackedCall] = set()
        """The calls in `_event`. Identical calls in one event are distinct."""

    def decode_call(self, fields: JsonObject, state: Opaque | None, event: object) -> None:
        """Decode the `functionCall` of one part of `event`."""
        if event is not self._event:
            self._event, self._event_calls = event, set()
        arguments = "{}" if fields.get("args") == {} else fields.get("args")
        statement = parse_statement(fields.get("id"), fields.get("name"), arguments)
        if partial := self._find_partial_call(fields, statement):
            self._extend_partial_call(partial, fields, state)
        elif any(statement):
            self._add_whole_call(statement, state)
        elif state and self._tracker.calls:
            self._tracker.add_statement(self._tracker.calls[-1], statement, state)

    def _add_whole_call(self, statement: Statement, state: Opaque | None) -> None:
        tracker, is_snapshot = self._tracker, False
        call = tracker.calls_by_id.get(statement.id)
        if call and call.name == statement.name:
            is_snapshot = _is_cumulative(call.build_statement().arguments, statement.arguments)
        if not is_snapshot:
            call = self._find_unfinished_call(statement) or self._find_identical_call(statement)
        call = call or tracker.open_call()
        self._may_lack_name = bool(call.fragments and statement.arguments and not statement.name)
        tracker.add_statement(call, statement, state, is_snapshot)
        self._register_call(call, statement.arguments)

    def _find_identical_call(self, statement: Statement) -> TrackedCall | None:
        content = (statement.name, normalize_arguments(statement.arguments))
        for call in self._calls_by_content.get(content, ()):
            if call not in self._event_calls and not (call.id and statement.id):
                return call
        return None

    def _find_unfinished_call(self, statement: Statement) -> TrackedCall | None:
        """Return the previous call if `statement` supplies the name or the `args` that it lacks."""
        if not self._tracker.calls or (call := self._tracker.calls[-1]).is_closed:
            return None
        if statement.id and call.id and statement.id != call.id:
            return None
        is_announcement = call.name == statement.name and not call.fragments
        is_named_once = not (call.name and statement.name)
        is_continuation = is_announcement if statement.arguments else self._may_lack_name
        return call if is_named_once or is_continuation else None

    def _register_call(self, call: TrackedCall, arguments: str) -> None:
        self._event_calls.add(call)
        if old_content := self._contents_by_call.get(call):
            self._calls_by_content[old_content].remove(call)
        arguments = arguments or "".join(call.fragments[-1:])
        content = self._contents_by_call[call] = (call.name, normalize_arguments(arguments))
        self._calls_by_content.setdefault(content, []).append(call)

    def _find_partial_call(self, fields: JsonObject, statement: Statement) -> _PartialCall | None:
        partial = self._partial_calls.get(statement.id) or self._partial_calls.get("")
        if (
            partial
            and not partial.call.is_closed
            and statement.name in ("", partial.call.name)
            and (statement.id in ("", partial.call.id) or not partial.call.id)
        ):
            return partial
        if not (fields.get("partialArgs") or (fields.get("willContinue") and statement.name)):
            return None
        call = self._find_unfinished_call(statement._replace(arguments="{"))
        partial = _PartialCall(call or self._tracker.open_call())
        # Until the last part arrives, the arguments are invalid JSON, so the call cannot run.
        self._tracker.add_statement(partial.call, statement._replace(arguments="{"))
        return partial

    def _extend_partial_call(
        self, partial: _PartialCall, fields: JsonObject, state: Opaque | None
    ) -> None:
        tracker, call = self._tracker, partial.call
        partial.arguments |= fields.get("args") or {}
        partial.entries += fields.get("partialArgs") or ()
        # The space counts as progress for the stall timeout.
        progress = " " if fields.get("partialArgs") else ""
        tracker.add_statement(call, parse_statement(fields.get("id"), "", progress), state)
        self._partial_calls[call.id] = self._partial_calls[""] = partial
        if fields.get("willContinue"):
            return
        call.is_closed = True
        with suppress(*_INVALID_ARGUMENT_ERRORS):  # The call stays invalid.
            arguments = json.dumps(_apply_entries(partial), ensure_ascii=False)
            statement = Statement(call.id, call.name, arguments)
            if earlier := self._find_identical_call(statement):
                tracker.share_id(earlier, call)
            if arguments == "{}":  # As a snapshot, this would be a placeholder.
                tracker.add_statement(call, Statement(arguments="}"))
            else:
                tracker.add_statement(call, statement, is_snapshot=True)
            self._register_call(call, arguments)


def _apply_entries(partial: _PartialCall) -> JsonObject:
    """Return the arguments of `partial`. Raise an exception if they are incomplete or conflict."""
    open_strings: dict[str, list[str]] = {}
    for entry in partial.entries:
        path = entry["jsonPath"]
        key = next((key for key in _VALUE_KEYS if key in entry), None)
        if path in open_strings or key == "stringValue":
            open_strings.setdefault(path, []).append(entry.get("stringValue") or "")
            if not entry.get("willContinue"):
                _set_value(partial.arguments, path, "".join(open_strings.pop(path)))
        elif key:
            _set_value(partial.arguments, path, None if key == "nullValue" else entry[key])
    for path, fragments in open_strings.items():  # The end of the call ends its strings.
        _set_value(partial.arguments, path, "".join(fragments))
    return partial.arguments


def _set_value(root: JsonObject, path: str, value: Any) -> None:
    keys = _parse_path(path)
    container: Any = root
    for key, next_key in zip(keys, [*keys[1:], None], strict=True):
        child = value if next_key is None else [] if type(next_key) is int else {}
        if type(key) is str:
            container.setdefault(key, child)
        elif key == len(container):
            container.append(child)
        container = container[key]
    if container != value and value != "":
        raise ValueError(path)


def _parse_path(path: str) -> list[str | int]:
    """Parse a singular RFC 9535 query, such as `$.items[0]['first name']`."""
    keys: list[str | int] = []
    for match in re.finditer(_PATH_SEGMENT_PATTERN, require_string(path).removeprefix("$"), re.S):
        name, index, single_quoted, double_quoted, invalid_character = match.groups()
        if invalid_character:
            raise ValueError(path)
        if single_quoted is not None:
            double_quoted = single_quoted.replace("\\'", "'").replace('"', '\\"')
        keys.append(int(index) if index else name or json.loads(f'"{double_quoted}"'))
    return keys


def _is_cumulative(earlier: str, later: str) -> bool:
    """Return whether the JSON text `later` contains all of the values in `earlier`."""
    try:
        return _is_subset(json.loads(earlier), json.loads(later))
    except ValueError, RecursionError:
        return False


def _is_subset(earlier: Any, later: Any) -> bool:
    match earlier, later:
        case dict(), dict():
            return all(key in later and _is_subset(earlier[key], later[key]) for key in earlier)
        case list(), list():
            return len(earlier) <= len(later) and all(map(_is_subset, earlier, later, strict=False))
        case str(), str():
            return bool(later.startswith(earlier))
    return bool(earlier == later)
