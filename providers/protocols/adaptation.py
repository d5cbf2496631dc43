"""Changes to a request that a server can require, and their selection from its error message."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from agentloop.provider import Fault

type FieldPath = tuple[str, ...]
"""Object keys, starting at the request body. An array on the path stands for all its elements."""

# Patterns are compiled on first use, so a run without errors does not compile them.
_UNSUPPORTED_PATTERN = (
    r"un(supported|known|recogni[sz]ed|expected)|(not|n't) (\w+ )?(support|permit|allow|accept)"
    r"|not (recogni[sz]ed|enabled|available)|extra.(input|field|forbidden)|additional.propert"
    r"|invalid (\w+ )?(field|key|type|tag)|input tag|deprecated|instead|\bboth\b|same time"
    r"|mutually exclusive|simultaneous|only one|\beither\b|conflict|replaced|renamed"
    r"|cannot be (used|set|specified)|\buse \W?max_"
)
_RECOMMENDATION_PATTERN = r"(?<!not )(?<!n't )\buse \W?max_\w+"
_ROLE_ORDER_PATTERN = (
    r"alternat(e|es|ing|ion)\b|(successive|consecutive) \W?(user|assistant|messages)"
    r"|(unexpected|expected last) role|(first|last|final) (non-system )?message (must|should|role)"
    r"|must (start|begin|end) with an? \W?user"
)
_SYSTEM_ROLE_PATTERN = (
    r"(system|developer)\W? ?(role|message|prompt|instruction)s?( \w+)? not (supported|enabled)"
    r"|(not support|unsupported)\w*( \w+){0,2}:? \W?system|only user and assistant roles"
)
# Errors of these kinds often quote the media, state or model beside the rejected field.
_AMBIGUOUS_KINDS = ("media_rejected", "state_rejected", "not_found")

REASONING_PATTERN = r"reasoning(?!\.\w| (effort|summar|value))"
"""Matches the name `reasoning`, but not the name of a field inside such an object."""
OUTPUT_SCHEMA_PATTERN = r"json.schema|structured.outputs?|json mode"


@dataclass(frozen=True, slots=True, eq=False)
class Adaptation:
    """One change to requests. It never removes anything that the caller set."""

    pattern: str
    """A regular expression that an error message matches if it may require this change."""
    paths: tuple[FieldPath, ...] = ()
    """The fields to omit. If there are none, the encoder implements the change."""
    is_ambiguous: bool = False
    """Other errors match `pattern` too, so the message must also call something unsupported."""
    is_template_error: bool = False
    """Local servers report an exception in a chat template with status 500."""

    def is_set_by(self, extra_body: Mapping[str, Any]) -> bool:
        return any(_has_path(extra_body, path) for path in self.paths)


ALTERNATE_ROLES = Adaptation(_ROLE_ORDER_PATTERN, is_template_error=True)
"""Insert messages, so that user and assistant messages alternate."""
INLINE_INSTRUCTIONS = Adaptation(
    # A template without a system role reports that its first message is out of order.
    rf"{_SYSTEM_ROLE_PATTERN}|{_ROLE_ORDER_PATTERN}",
    is_template_error=True,
)
"""Send the instructions in the first user message."""
OMIT_REASONING_STATE = Adaptation(rf"\b({REASONING_PATTERN}|thinking|thought)\b", is_ambiguous=True)
"""Send no reasoning block or other opaque state back."""


def define_optional_field(*paths: str, alias: str = "", is_ambiguous: bool = False) -> Adaptation:
    """Return the adaptation that omits the dotted `paths`.

    An error names the field by the last key of a path, in snake_case or camelCase, or by the
    regular expression `alias`.
    """
    field_paths = tuple(tuple(path.split(".")) for path in paths)
    names = [_build_name_pattern(path[-1]) for path in field_paths]
    pattern = "|".join(filter(None, [*names, alias]))
    return Adaptation(rf"\b({pattern})\b", field_paths, is_ambiguous)


def _build_name_pattern(name: str) -> str:
    if name == "reasoning":
        return REASONING_PATTERN
    return "".join(
        "[_ ]?" if letter == "_" else f"[_ ]?{letter.lower()}" if letter.isupper() else letter
        for letter in name
    )


def match_adaptations(fault: Fault, adaptations: Iterable[Adaptation]) -> list[Adaptation]:
    """Return the `adaptations` that `fault` names, the most likely cause first."""
    message = fault.message[:4000].lower()
    is_unsupported = re.search(_UNSUPPORTED_PATTERN, message) is not None
    message = re.sub(_RECOMMENDATION_PATTERN, "", message)
    is_rejection = fault.status in (400, 422, None) and (
        fault.kind == "bad_request" or (is_unsupported and fault.kind in _AMBIGUOUS_KINDS)
    )
    is_server_error = (fault.kind, fault.status) == ("server", 500)
    ranks = {
        adaptation: (adaptation.is_ambiguous, match.start())
        for adaptation in adaptations
        if (is_rejection or (is_server_error and adaptation.is_template_error))
        and (is_unsupported or not adaptation.is_ambiguous)
        and (match := re.search(adaptation.pattern, message))
    }
    return sorted(ranks, key=ranks.__getitem__)


def omit_fields(value: Any, adaptations: Iterable[Adaptation]) -> Any:
    """Return the partial request body `value` without the fields of `adaptations`."""
    for adaptation in adaptations:
        for path in adaptation.paths:
            value = _omit_path(value, path)
    return value


def _omit_path(value: Any, path: FieldPath) -> Any:
    """Return a copy of `value` without `path`, and without an object that only contained it."""
    if isinstance(value, list):
        return [_omit_path(item, path) for item in value]
    name = path[0]
    if not isinstance(value, dict) or name not in value:
        return value
    if len(path) > 1 and ((child := _omit_path(value[name], path[1:])) or child == value[name]):
        return value | {name: child}
    return {key: item for key, item in value.items() if key != name}


def _has_path(value: Any, path: FieldPath) -> bool:
    if not path:
        return True
    return isinstance(value, Mapping) and path[0] in value and _has_path(value[path[0]], path[1:])
