"""The steps that `select_next_step` chooses from."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from agentloop.events import Entry
from agentloop.nodes.output import ValidatedOutput
from agentloop.termination import Termination


class Generate(NamedTuple):
    """Request the model's next reply."""

    is_oversized: bool = False
    """Compaction could not reduce the estimate to `max_input_tokens`."""


@dataclass(slots=True, eq=False, repr=False)
class CompactionPlan:
    """The first four fields are those of the `Compacted` entry."""

    dropped: int = 0
    stubbed: int = 0
    clipped: tuple[tuple[str, int], ...] = ()
    omitted_media: tuple[tuple[str, tuple[int, ...]], ...] = ()
    max_summary_tokens: int = 0
    max_input_tokens: int | None = None
    """The target size, which the summary request must fit too if the same model writes it."""

    def __bool__(self) -> bool:
        return bool(self.dropped or self.stubbed or self.clipped or self.omitted_media)


class Compact(NamedTuple):
    plan: CompactionPlan
    trigger: Literal["proactive", "reactive"]


class RunTools(NamedTuple):
    """Execute the unfinished calls of the current batch."""


class Record(NamedTuple):
    """Append entries that only change the state: a correction, a notice or a fallback."""

    entries: list[Entry]


class Stop(NamedTuple):
    termination: Termination
    output: ValidatedOutput | None = None


type Step = Generate | Compact | RunTools | Record | Stop
