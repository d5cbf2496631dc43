"""Journal queries that the terminal output and the HTML report share."""

from collections import Counter
from collections.abc import Sequence

from agentloop.events import Entry, RunOpened, RunStarted, RunStopped


class DisplayPaths:
    """Node paths in which siblings with the same name are numbered: reader, reader 2, reader 3."""

    def __init__(self) -> None:
        self._paths: dict[str, tuple[str, ...]] = {}
        self._name_counts: Counter[tuple[str, str]] = Counter()

    def apply_entry(self, entry: Entry) -> None:
        if isinstance(entry, RunStarted) and entry.parent_id is not None:
            self._name_counts[entry.parent_id, entry.name] += 1
            count = self._name_counts[entry.parent_id, entry.name]
            name = entry.name if count == 1 else f"{entry.name} {count}"
            self._paths[entry.run_id] = (*self._paths.get(entry.parent_id, ()), name)

    def get_path(self, entry: Entry) -> tuple[str, ...]:
        return self._paths.get(entry.run_id, ())


def find_last_run_opened(entries: Sequence[Entry]) -> RunOpened:
    """Return the root node's last `RunOpened` entry."""
    return next(e for e in reversed(entries) if isinstance(e, RunOpened) and not e.path)


def get_run_status(entries: Sequence[Entry]) -> str:
    """Return the run's termination kind or `running`, as in `RunInfo.status`."""
    last = entries[-1]
    return last.termination.kind if isinstance(last, RunStopped) and not last.path else "running"
