"""Conversion of any value that a tool returns to text and media."""

from collections import UserString
from collections.abc import Awaitable, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from itertools import islice
from typing import Any
from uuid import UUID

from pydantic_core import PydanticSerializationError, to_jsonable_python

from agentloop.errors import MisuseError
from agentloop.messages import Media
from agentloop.util.sanitization import sanitize_text
from agentloop.util.serialization import dump_json

MAX_ITERATOR_ITEMS = 1_000_000

_MAX_DEPTH = 200
# `dump_json` serializes these without conversion.
_SCALAR_TYPES = frozenset((str, int, float, bool, type(None), Decimal, date, datetime, UUID))
_MEDIA_KEYS = {f.name for f in fields(Media)}


def format_return_value(value: object) -> tuple[str, tuple[Media, ...]]:
    """Consume `value`, and return its text and its media. An exception is the tool's own."""
    if isinstance(value, str):
        return _format_string(value), ()
    parts = [value]
    if isinstance(value, list | tuple) and any(isinstance(part, Media) for part in value):
        parts = list(value)
    converter, texts = _Converter(), []
    for part in parts:
        if isinstance(part, Media):
            converter.media.append(part)
        elif isinstance(part, str):
            texts.append(_format_string(part))
        elif part is not None:
            texts.append(dump_json(converter.convert_value(part)))
    return "\n".join(texts), tuple(converter.media)


def check_item_count(items: list[Any]) -> None:
    if len(items) > MAX_ITERATOR_ITEMS:
        raise ValueError(f"the returned iterator has more than {MAX_ITERATOR_ITEMS:,} items")


def _format_string(value: str) -> str:
    return sanitize_text(str.__str__(value))  # a subclass, such as an enum, may override `__str__`


class _Converter:
    """Converts a value to JSON data. A leaf that has no JSON form affects only itself."""

    def __init__(self) -> None:
        self.media: list[Media] = []
        self._visited: dict[int, object] = {}
        """The ancestors by id. After a cycle it keeps every object, so each is converted once."""
        self._has_cycle, self._depth = False, 0

    def convert_value(self, value: Any) -> Any:
        if type(value) in _SCALAR_TYPES:
            return value
        if id(value) in self._visited or self._depth > _MAX_DEPTH:
            self._has_cycle = True
            return "[repeated or too deeply nested]"
        self._visited[id(value)] = value
        self._depth += 1
        try:
            if type(value) is dict:
                return self._convert_mapping(value)
            if type(value) is list or type(value) is tuple:
                return self._convert_items(value)
            return self._convert_object(value)
        finally:
            self._depth -= 1
            if not self._has_cycle or isinstance(value, Enum | tuple):
                del self._visited[id(value)]

    def _convert_items(self, items: Iterable[Any]) -> list[Any]:
        return [x if type(x) in _SCALAR_TYPES else self.convert_value(x) for x in items]

    def _convert_mapping(self, mapping: Mapping[Any, Any]) -> Any:
        if mapping.keys() == _MEDIA_KEYS and str(mapping["type"]) == "media":  # dumped by pydantic
            with suppress(MisuseError):
                return self._attach_media(Media(mapping["media_type"], mapping["data"]))
        return {
            key if type(key) is str else self._convert_key(key): (
                value if type(value) in _SCALAR_TYPES else self.convert_value(value)
            )
            for key, value in mapping.items()
        }

    def _convert_key(self, key: object) -> str:
        if isinstance(key, tuple):
            return ",".join(map(self._convert_key, key))
        converted = to_jsonable_python(self.convert_value(key))
        return converted if isinstance(converted, str) else dump_json(converted)

    def _convert_object(self, value: Any) -> Any:
        if isinstance(value, Media):
            return self._attach_media(value)
        is_model = hasattr(type(value), "__pydantic_serializer__")
        if is_dataclass(value) and not (is_model or isinstance(value, type)):
            return self._convert_mapping({f.name: getattr(value, f.name) for f in fields(value)})
        if isinstance(value, Awaitable):
            if isinstance(value, Coroutine):
                value.close()
            raise TypeError(f"the result contains an unawaited {type(value).__name__}")
        if isinstance(value, bytes | bytearray | memoryview):
            try:
                return bytes(value).decode()
            except UnicodeDecodeError:
                return f"[{len(value)} bytes of binary data]"
        if isinstance(value, Mapping):
            return self._convert_mapping(value)
        is_leaf = is_model or isinstance(value, str | Enum | type)
        if not is_leaf and (contents := _get_contents(value)) is not None:
            return self.convert_value(contents)
        try:
            return self.convert_value(to_jsonable_python(value, fallback=self._convert_field))
        except PydanticSerializationError, UnicodeError, TypeError:
            if not is_model:
                return _describe_object(value)
        return self.convert_value(value.__pydantic_serializer__.to_python(value))

    def _convert_field(self, value: object) -> Any:
        """Convert a value that pydantic cannot serialize."""
        contents = _get_contents(value)
        return _describe_object(value) if contents is None else self.convert_value(contents)

    def _attach_media(self, media: Media) -> str:
        self.media.append(media)
        return f"[attachment {len(self.media)}: {media.media_type}]"


def _get_contents(value: Any) -> Any:
    """Return a container's contents as built-in types, or `None` if `value` is not a container."""
    if hasattr(type(value), "to_dicts"):  # a Polars DataFrame
        return value.to_dicts()
    if hasattr(type(value), "to_dict") and hasattr(
        type(value), "index"
    ):  # pandas, whose labels can repeat
        if hasattr(type(value), "columns"):
            return value.to_dict("split")
        return value.to_dict() if value.index.is_unique else list(value.items())
    if hasattr(
        type(value), "tolist"
    ):  # NumPy, which would give a date in nanoseconds as an integer
        is_time = getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m")
        contents = (value.astype(str) if is_time else value).tolist()
        return None if type(contents) is type(value) else contents
    if isinstance(value, UserString) or not isinstance(value, Iterable):
        return None
    if callable(getattr(value, "keys", None)):  # a database row
        return dict(value)
    if type(value).__module__ == "ipaddress":  # a network iterates over its addresses
        return None
    items = list(islice(value, MAX_ITERATOR_ITEMS + 1))
    check_item_count(items)
    return items


def _describe_object(value: object) -> str:
    """The default representation is avoided, because its address differs in every run."""
    cls = type(value)
    has_text = cls.__str__ is not object.__str__ or cls.__repr__ is not object.__repr__
    return str(value) if has_text else f"<{cls.__name__} object>"
