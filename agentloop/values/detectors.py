"""Settings of the detectors that stop infinite loops and retry storms."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from agentloop.errors import MisuseError
from agentloop.util.globs import matches_any_glob
from agentloop.util.validation import check_strings, is_finite_number


@dataclass(frozen=True, slots=True, kw_only=True)
class _ValidatedSettings:
    def __post_init__(self) -> None:
        for f in fields(self):
            setting, value = f"{type(self).__name__}({f.name}=)", getattr(self, f.name)
            if f.name in ("tools", "exempt"):
                object.__setattr__(self, f.name, check_strings(setting, value))
            elif f.name == "times" and not (type(value) is int and value >= 2):
                raise MisuseError(f"{setting} must be an integer of at least 2.")
            elif f.name == "overlap" and not (is_finite_number(value) and 0 < value <= 1):
                raise MisuseError(f"{setting} must be above 0 and at most 1.")
            elif f.type in (int, float) and not (is_finite_number(value) and value > 0):
                raise MisuseError(f"{setting} must be a number above 0, not {value!r}.")


@dataclass(frozen=True, slots=True, kw_only=True)
class CallDetector(_ValidatedSettings):
    """Applies to calls of tools that match a glob in `tools` and none in `exempt`."""

    tools: Sequence[str] = ("*",)
    exempt: Sequence[str] = ()

    def applies_to(self, tool: str) -> bool:
        return matches_any_glob(tool, self.tools) and not matches_any_glob(tool, self.exempt)

    @property
    def applies_to_all_tools(self) -> bool:
        return "*" in self.tools and not self.exempt


@dataclass(frozen=True, slots=True)
class RepeatCycle(CallDetector):
    """A cycle of up to `length` batches repeats `times` times with the same results."""

    times: int = 5
    length: int = 4


@dataclass(frozen=True, slots=True)
class ErrorStreak(CallDetector):
    """Every call fails in `times` turns in a row."""

    times: int = 8


@dataclass(frozen=True, slots=True)
class RepeatedToolCall(CallDetector):
    """The same name and arguments occur `times` times in a row, with any results."""

    times: int


@dataclass(frozen=True, slots=True)
class RepeatedSearchQuery(CallDetector):
    """`times` queries in a row share `overlap` of the smaller one's words with the first."""

    tools: Sequence[str] = field()  # no default: search tools must be named
    times: int = 5
    overlap: float = 0.9
    argument: str = "query"
    """The argument that holds the query. Without it, all string arguments form the query."""


@dataclass(frozen=True, slots=True)
class NoNewEvidence(CallDetector):
    """`times` batches in a row report evidence, and none of it is new."""

    times: int = 3


@dataclass(frozen=True, slots=True)
class RetryStorm(_ValidatedSettings):
    """`times` retries fall within `seconds`, and are over half of the attempts in that time."""

    times: int = 12
    seconds: float = 60.0


Detector = (
    RepeatCycle | ErrorStreak | RepeatedToolCall | RepeatedSearchQuery | NoNewEvidence | RetryStorm
)

DEFAULT_DETECTORS: tuple[Detector, ...] = (
    RepeatCycle(),
    ErrorStreak(),
    NoNewEvidence(),
    RetryStorm(),
)
