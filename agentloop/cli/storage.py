"""Locating and opening the store, and loading runs from it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import expanduser
from pathlib import Path

lazy from platformdirs import user_data_path

from agentloop import MisuseError, Store
from agentloop.events import Entry
from agentloop.stores import PostgresStore, SqliteStore
from agentloop.util.validation import is_valid_name

SETTINGS_KEY = "cli:settings"
"""The key of the stored text that contains the settings of a run started by this command."""


@dataclass(frozen=True)
class StoreLocation:
    path_or_url: str | None
    """A file path or a PostgreSQL URL. `None` selects the user's default store."""
    is_from_flag: bool = False

    @property
    def path(self) -> Path | None:
        """The SQLite file, or `None` for a URL."""
        if self.path_or_url is None:
            return user_data_path("agentloop", appauthor=False) / "runs.db"
        return None if "://" in self.path_or_url else Path(expanduser(self.path_or_url))

    def open_store(self, *, create: bool = False) -> SqliteStore | PostgresStore:
        if self.path is None:
            return self._open_postgres()
        if self.path_or_url in ("", ":memory:"):
            raise MisuseError("--store requires a file path: only a persisted run can be resumed.")
        if self.path_or_url is None:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        elif not (create or self.path.exists()):
            raise MisuseError(f"There is no store at {self.path}.")
        return SqliteStore(self.path.absolute())

    def _open_postgres(self) -> PostgresStore:
        url = self.path_or_url
        if not (url and url.startswith(("postgresql://", "postgres://"))):
            raise MisuseError("--store must be a file path or a postgresql:// URL.")
        try:
            return PostgresStore(url)
        except ImportError as error:
            raise MisuseError(str(error)) from None

    def format_command(
        self, subcommand: str, run_id: str, *flags: str, call_handle: str | None = None
    ) -> str:
        """Return a quoted shell command. A store URL is omitted, as it can contain a password."""
        store_flags = ["--store", str(self.path or "URL")] if self.is_from_flag else []
        arguments = [run_id, call_handle] if call_handle else [run_id]
        if run_id.startswith("-"):
            return shlex.join(["agentloop", subcommand, *flags, *store_flags, "--", *arguments])
        return shlex.join(["agentloop", subcommand, *arguments, *flags, *store_flags])


def validate_run_id(run_id: str) -> str:
    if not is_valid_name(run_id):
        raise MisuseError(f"A run id must be printable text, not {run_id!r}.")
    return run_id


async def load_journal(store: Store, run_id: str) -> Sequence[Entry]:
    if not (entries := await store.load(validate_run_id(run_id))):
        raise build_unknown_run_error(run_id)
    return entries


def build_unknown_run_error(run_id: str) -> MisuseError:
    return MisuseError(f"This store has no run {run_id!r}. `agentloop runs` lists its runs.")
