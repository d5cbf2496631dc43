"""Assembly of tool calls from streams that split, repeat or restate them.

A server may send a call's arguments as fragments, as growing snapshots, after a placeholder, twice,
or again under another index. The rule for all of them: the fragments yield one JSON object only if
every other text that was sent is a prefix of it, a copy of it or a placeholder. Otherwise the raw
text is kept, which is not valid JSON, so the call is `invalid` and does not run.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace

from pydantic_core import from_json

from agentloop.messages import Part, ToolCall
from agentloop.util.sanitization import sanitize_json
from agentloop.util.serialization import dump_canonical_json, parse_arguments

_PLACEHOLDER = re.compile(r'\s*(?:\{\s*\}|null|"")?\s*')
_PLACEHOLDER_VALUES: tuple[object, ...] = ({}, None, "")
_WHITESPACE = re.compile(r"\s*")
_MAX_RESTART_CHECKS = 64  # each one parses the text so far
_MAX_NAME_LENGTH = 1024
_DECODER = json.JSONDecoder()


def is_placeholder(arguments: str) -> bool:
    return _PLACEHOLDER.fullmatch(arguments) is not None


def assemble_name(name: str, fragment: str) -> str:
    """Extend `name` by a `fragment`, which may also repeat or restate it."""
    return (fragment if fragment.startswith(name) else name + fragment)[:_MAX_NAME_LENGTH]


def assemble_arguments(fragments: list[str]) -> str:
    """Return the one JSON object that `fragments` state, or else their concatenation."""
    text = "".join(fragments)
    if _is_json(text):
        return _decode_string(text) if text.lstrip().startswith('"') else text
    return (
        _find_only_object(text) or _find_only_object(_drop_superseded_prefixes(fragments)) or text
    )


def merge_restated_calls(parts: list[Part]) -> list[Part]:
    """Merge each call into an earlier one with the same id, if it repeats or continues that one.

    A call without an id continues the preceding one if it has no name either, or if that one has
    an id and no arguments yet.
    """
    calls = [part for part in parts if isinstance(part, ToolCall)]
    ids = [call.id for call in calls if call.id]
    if len(set(ids)) == len(ids) and (len(ids) == len(calls) or len(calls) == 1):
        return parts
    merged: list[Part] = []
    index_by_id: dict[str, int] = {}  # the latest call with that id; "" is the latest of all
    statements: set[tuple[str, str, str]] = set()
    for part in parts:
        if isinstance(part, ToolCall):
            if part.id and _get_statement(part) in statements:
                continue
            index = index_by_id.get(part.id)
            earlier = None if index is None else merged[index]
            if (
                index is not None
                and isinstance(earlier, ToolCall)
                and (call := _merge_calls(earlier, part))
            ):
                merged[index] = call
                statements.add(_get_statement(call))
                continue
            statements.add(_get_statement(part))
            index_by_id[part.id] = index_by_id[""] = len(merged)
        merged.append(part)
    return merged


def _get_statement(call: ToolCall) -> tuple[str, str, str]:
    """Equal for two statements of one call, however their arguments are serialized."""
    try:
        return call.id, call.name, dump_canonical_json(from_json(call.arguments))
    except ValueError:
        return call.id, call.name, call.arguments


def _merge_calls(earlier: ToolCall, later: ToolCall) -> ToolCall | None:
    """Return `None` if the two are different calls."""
    if earlier.name and later.name and earlier.name != later.name:
        return None
    if later.name and not later.id and (earlier.arguments or not earlier.id):
        return None
    arguments = assemble_arguments([earlier.arguments, later.arguments])
    # Even invalid text is added to an incomplete call, which must not run without it.
    is_complete = _is_json(earlier.arguments) and not is_placeholder(earlier.arguments)
    if is_complete and not _is_json(arguments):
        if not (later.id and (superset := _find_superset(earlier.arguments, later.arguments))):
            return None
        arguments = superset
    name, state = earlier.name or later.name, earlier.state or later.state
    return replace(earlier, name=name, arguments=arguments, state=state)


def _find_superset(first: str, second: str) -> str | None:
    """Return the JSON object that has all members of the other: a later snapshot of one call."""
    with suppress(ValueError):
        first_members, second_members = (
            parse_arguments(first).items(),
            parse_arguments(second).items(),
        )
        if first_members <= second_members:
            return second
        if second_members <= first_members:
            return first
    return None


def _decode_string(text: str) -> str:
    """Return the JSON object in a JSON string: some servers encode the arguments twice."""
    inner_text: str = from_json(sanitize_json(text))
    return inner_text if inner_text.lstrip().startswith("{") and _is_json(inner_text) else text


def _is_json(text: str) -> bool:
    try:
        from_json(sanitize_json(text), cache_strings=False)
    except ValueError:
        return False
    return True


def _drop_superseded_prefixes(fragments: list[str]) -> str:
    """Concatenate `fragments`, omitting each unfinished text that the next fragment restates."""
    statements: list[str] = []
    current: list[str] = []
    length = restart_checks = 0
    for fragment in filter(None, fragments):
        if current and fragment.lstrip().startswith("{"):
            if len(fragment) >= length and fragment.startswith("".join(current)):
                current, length = [], 0
            elif current[-1].rstrip().endswith(("}", "null", '""')) and (
                restart_checks < _MAX_RESTART_CHECKS
            ):
                restart_checks += 1
                if _is_json(text := "".join(current)):
                    statements.append(text)
                    current, length = [], 0
        current.append(fragment)
        length += len(fragment)
    return "".join([*statements, *current])


def _find_only_object(text: str) -> str | None:
    """Return the object in `text`, if it consists only of copies of it and of placeholders."""
    objects: dict[str, str] = {}
    offset = len(text) - len(text.lstrip())
    while offset < len(text):
        try:
            value, end = _DECODER.raw_decode(text, offset)
        except ValueError, RecursionError:
            return None
        if value not in _PLACEHOLDER_VALUES:
            objects[dump_canonical_json(value)] = text[offset:end]
        if len(objects) > 1 or not isinstance(value, dict | str | None):
            return None
        offset = match.end() if (match := _WHITESPACE.match(text, end)) else end
    return next(iter(objects.values()), "{}" if offset and not text.isspace() else None)
