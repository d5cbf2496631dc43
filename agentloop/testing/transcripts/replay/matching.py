"""Comparison of recorded and actual steps that ignores their order and their redaction."""

from typing import Any

from agentloop.testing.transcripts.json_format import convert_to_json_value
from agentloop.testing.transcripts.redaction import TranscriptRedactor


def are_steps_equivalent(expected: list[object], actual: list[object]) -> bool:
    """The order of steps can differ around a pause."""
    redactor = TranscriptRedactor()
    unmatched = convert_to_json_value(actual, redactor)
    for recorded in convert_to_json_value(expected, redactor):
        matches = (step for step in unmatched if _is_same_value(recorded, step, redactor))
        if (match := next(matches, None)) is None:
            return False
        unmatched.remove(match)
    return not unmatched


def _is_same_value(recorded: Any, actual: Any, redactor: TranscriptRedactor) -> bool:
    if type(recorded) is not type(actual):
        return False
    if isinstance(recorded, str):
        return redactor.is_same_text(recorded, actual)
    if isinstance(recorded, dict):
        recorded, actual = (
            [item for pair in mapping.items() for item in pair] for mapping in (recorded, actual)
        )
    if isinstance(recorded, list):
        return len(recorded) == len(actual) and all(
            _is_same_value(*pair, redactor) for pair in zip(recorded, actual, strict=True)
        )
    return bool(recorded == actual)
