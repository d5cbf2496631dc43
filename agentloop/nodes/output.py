"""The output contract: what a final reply must be."""

import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import ValidationError
lazy from pydantic import PydanticUserError, TypeAdapter

from agentloop.errors import MisuseError
from agentloop.nodes.coercion import validate_coerced
from agentloop.nodes.json_schema import SchemaNode
from agentloop.nodes.text_output import is_json_attempt, list_text_candidates
from agentloop.util.sanitization import sanitize_json
from agentloop.util.serialization import dump_json, normalize_schema, parse_json
from agentloop.util.validation import get_first_sentence, is_blank

_FENCE = re.compile(r"^[ \t]*```[\w-]*[ \t\r]*$", re.MULTILINE)
_OBJECT_START = re.compile(r"^[ \t]*\{", re.MULTILINE)
_OBJECT_END = re.compile(r"\}[ \t\r]*$", re.MULTILINE)
_MORE_JSON = re.compile(r"""\{\s*"|^[ \t]*[][{}],?[ \t\r]*$""", re.MULTILINE)
_FAILED_CHECK = "the answer did not pass its check"


class ValidatedOutput(NamedTuple):
    text: str
    """The reply, or the JSON of `value` if the output is typed."""
    value: Any


class OutputContract:
    def __init__(self, output_type: Any, validator: Callable[[Any], object] | None = None) -> None:
        self._validator = validator
        self._adapter: TypeAdapter[Any] | None = None
        self.schema: dict[str, Any] | None = None
        if output_type is str:
            return
        try:
            self._adapter = TypeAdapter(output_type)
            self.schema = normalize_schema(self._adapter.json_schema())
        except (PydanticUserError, NameError) as error:
            raise MisuseError(
                "output must be str or a type that pydantic reads from JSON: "
                f"{get_first_sentence(error)}."
            ) from None
        self._root_node = SchemaNode(self.schema)

    def validate_reply(self, reply: str) -> ValidatedOutput:
        """Return the output in a final `reply`, or raise a `ValueError` that names the problem."""
        if is_blank(reply):
            raise ValueError("the reply was empty")
        is_typed = self._adapter is not None
        output = self._read_typed_output(reply) if is_typed else ValidatedOutput(reply, reply)
        if self._validator is not None:
            _run_validator(self._validator, output.value)
        return output

    def parse_output(self, text: str) -> Any:
        return text if self._adapter is None else self._adapter.validate_json(text)

    def _read_typed_output(self, reply: str) -> ValidatedOutput:
        json_text = None
        try:
            return self._read_json(json_text := _find_json(reply), reply)
        except ValueError:
            candidates = list_text_candidates(reply, self._root_node)
            if not candidates or is_json_attempt(reply, json_text, self._root_node):
                raise
        *preferred, last = map(dump_json, candidates)
        for text in preferred:
            with suppress(ValidationError):
                return ValidatedOutput(text, self.parse_output(text))
        return ValidatedOutput(last, self.parse_output(last))

    def _read_json(self, text: str, reply: str) -> ValidatedOutput:
        try:
            return ValidatedOutput(text, self.parse_output(text))
        except ValidationError as error:
            if not text.startswith(("{", "[", '"')) and list_text_candidates(
                reply, self._root_node
            ):
                raise  # the string is the whole reply, not only a number in it
            coerced = validate_coerced(self.parse_output, text, self._root_node, error)
            return ValidatedOutput(*coerced)


def _run_validator(validator: Callable[[Any], object], value: object) -> None:
    try:
        verdict = validator(value)
    except AssertionError as error:
        raise ValueError(str(error) or _FAILED_CHECK) from error
    if verdict is False:
        raise ValueError(_FAILED_CHECK)
    if not (verdict is None or verdict is True or verdict is value):
        if isinstance(verdict, Coroutine):
            verdict.close()
        raise TypeError(
            f"it returned a {type(verdict).__name__}; it must be a plain function that returns "
            "None to accept, and raises ValueError to reject"
        )


def _find_json(reply: str) -> str:
    """Return the whole reply, its only fenced value, or its only object on separate lines."""
    segments = _FENCE.split(reply)
    first_start, object_ends = _OBJECT_START.search(reply), list(_OBJECT_END.finditer(reply))
    if (
        len(segments) != 3 and first_start and object_ends
    ):  # with two objects, this span is not JSON
        start, end = first_start.start(), object_ends[-1].end()
        segments = [reply[:start], reply[start:end], reply[end:]]
    candidates = [reply]
    if len(segments) == 3 and not _MORE_JSON.search(f"{segments[0]}\n{segments[2]}"):
        candidates.append(segments[1])
    for candidate in map(sanitize_json, candidates):
        try:
            parse_json(candidate)
        except ValueError as error:
            problem = error
        else:
            return candidate.strip()
    raise ValueError(f"the reply must be exactly one JSON value ({problem})")
