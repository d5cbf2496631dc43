"""Coercion of JSON values that have the wrong type, but only one meaning under their schema.

A string is decoded as JSON, a number becomes its text, and a null becomes an absent member. A value
that is valid as sent is never changed, and JSON that does not parse is never repaired.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import is_
from typing import Any, Self

from pydantic_core import ValidationError

from agentloop.nodes.json_schema import SchemaNode
from agentloop.util.sanitization import sanitize_json
from agentloop.util.serialization import parse_arguments, parse_json

type _Match = tuple[Any, bool]
"""A value, which is the same object unless it was coerced, and whether it is valid."""

type _Location = tuple[int | str, ...]


class SchemaParser:
    """The default `Tool.parse`. It passes on a value that it cannot coerce, as it was sent."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema = SchemaNode(schema)

    def __call__(self, text: str) -> dict[str, Any]:
        value = parse_json(text)
        if isinstance(value, dict) and _coerce_value(value, self._schema, {})[0] is value:
            return value
        return parse_arguments(_encode_json(_coerce_value(_decode_json(text), self._schema, {})[0]))


def validate_coerced[T](
    validate: Callable[[str], T], text: str, schema: SchemaNode, error: ValidationError
) -> tuple[str, T]:
    """Coerce the values in `text` that `validate` rejected with `error`, and validate again.

    Return the coerced JSON and its value. pydantic accepts more than its schema describes, so a
    value without an error is not coerced.
    """
    while True:  # each iteration decodes one level of JSON strings
        locations = [e["loc"] for e in error.errors(include_url=False, include_input=False)]
        try:
            sent = _decode_json(text)
            coerced = _select_changes(sent, _coerce_value(sent, schema, {})[0], locations)
            text = _encode_json(coerced)
        except ValueError, RecursionError:
            raise error from None
        if coerced == sent:
            raise error
        try:
            return text, validate(text)
        except ValidationError as next_error:
            error = next_error


def _select_changes(sent: Any, coerced: Any, locations: Sequence[_Location]) -> Any:
    """Return `sent` with the values of `coerced` at `locations`, which also name union members."""
    if coerced is sent or not locations:
        return sent
    if not isinstance(sent, dict | list):
        return _decode_json(sent) if isinstance(coerced, dict | list) else coerced
    inner: dict[int | str, list[_Location]] = {}
    for location in locations:
        for index, key in enumerate(location):
            inner.setdefault(key, []).append(location[index + 1 :])
    if isinstance(sent, list):
        return [_select_changes(v, coerced[i], inner.get(i, ())) for i, v in enumerate(sent)]
    return {
        key: _select_changes(member, coerced.get(key, member), inner.get(key, ()))
        for key, member in sent.items()
        if key in coerced or key not in inner
    }


class _FloatLiteral(float):
    """A float that keeps its source text, so that the version 3.10 does not become "3.1"."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def _decode_json(text: str) -> Any:
    parse_json(text := sanitize_json(text))  # the standard decoder allows NaN and any depth
    return json.loads(text, parse_float=_FloatLiteral)


def _encode_json(value: Any) -> str:
    if isinstance(value, dict):
        members = (f"{_encode_json(key)}: {_encode_json(member)}" for key, member in value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_encode_json, value))}]"
    return value.text if isinstance(value, _FloatLiteral) else json.dumps(value, ensure_ascii=False)


type _Cache = dict[tuple[int, SchemaNode], tuple[object, _Match]]
"""Matches by the value's id. Without it, recursive unions take exponential time."""


def _coerce_value(value: Any, node: SchemaNode, cache: _Cache) -> _Match:
    match = _match_node(value, node, cache)
    if match[1] or value is None or isinstance(value, dict | list):
        return match
    if isinstance(value, str):
        with suppress(ValueError):
            decoded = _decode_json(value.lower() if value in ("True", "False") else value)
            coerced, is_valid = _coerce_value(decoded, node, cache)
            # An invalid object or array is decoded too, so that the error names its member.
            if is_valid or (isinstance(coerced, dict | list) and node.declares_type(type(coerced))):
                return coerced, is_valid
    elif not (isinstance(value, bool) and node.declares_type(str)):  # free text could be "yes" too
        text_match = _match_node(_encode_json(value), node, cache)
        return text_match if text_match[1] else match
    return match


def _match_node(value: Any, node: SchemaNode, cache: _Cache) -> _Match:
    """Check `value` against `node`, and coerce its members but not `value` itself."""
    if type(value) in node.unconstrained_types:
        return value, True
    if not node.unions:
        return _match_keywords(value, node, cache)
    if (key := (id(value), node)) not in cache:
        cache[key] = value, (value, True)  # the result for a `$ref` cycle
        coerced, is_valid = _match_keywords(value, node, cache)
        for union in node.unions:
            coerced, is_member = _match_union(coerced, union, cache)
            is_valid &= is_member
        cache[key] = value, (coerced, is_valid or (value is None and "nullable" in node.keywords))
    return cache[key][1]


def _match_union(value: Any, union: list[SchemaNode], cache: _Cache) -> _Match:
    valid: list[Any] = []
    invalid: list[Any] = []
    for node in union:
        coerced, is_valid = _match_node(value, node, cache)
        if coerced is not value:
            (valid if is_valid else invalid).append(coerced)
        elif is_valid:
            return value, True
    candidates = valid or invalid
    if candidates and all(candidate == candidates[0] for candidate in candidates):
        return candidates[0], bool(valid)
    return value, False


def _match_keywords(value: Any, node: SchemaNode, cache: _Cache) -> _Match:
    if isinstance(value, float):
        has_type = (
            abs(value) != float("inf") and (int if value.is_integer() else float) in node.types
        )
    else:
        has_type = type(value) in node.types
    if not has_type:
        return value, False
    if node.choices:
        is_bool = isinstance(value, bool)
        return value, any(c == value and isinstance(c, bool) == is_bool for c in node.choices)
    if isinstance(value, dict):
        return _match_object(value, node, cache)
    if isinstance(value, list):
        return _match_array(value, node, cache)
    if isinstance(value, str) and node.has_strict_format:
        return value, value != "null" and not value.startswith(("[", "{"))
    return value, True


def _match_object(value: dict[str, Any], node: SchemaNode, cache: _Cache) -> _Match:
    result, is_valid = value, value.keys() >= node.required
    for key, member in value.items():
        if (member_node := node.properties.get(key)) is None:
            member_node = node.additional
            is_valid &= not node.is_closed
        if type(member) in member_node.unconstrained_types:
            continue
        coerced, is_member_valid = _coerce_value(member, member_node, cache)
        is_null = not is_member_valid and member in (None, "null")
        is_absent = is_null and key in node.properties and key not in node.required
        is_valid &= is_member_valid or is_absent
        if is_absent or coerced is not member:
            result = dict(value) if result is value else result
            result[key] = coerced
            if is_absent:
                del result[key]
    return result, is_valid


def _match_array(value: list[Any], node: SchemaNode, cache: _Cache) -> _Match:
    if not node.prefix_items and node.items.unconstrained_types.issuperset(map(type, value)):
        return value, True
    item_nodes = chain(node.prefix_items, repeat(node.items))
    matches = list(map(_coerce_value, value, item_nodes, repeat(cache), strict=False))
    items = [item for item, _ in matches]
    return value if all(map(is_, items, value, strict=True)) else items, all(
        match[1] for match in matches
    )
