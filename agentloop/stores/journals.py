"""Journals in SQL: one row per append, and one row per run for its revision and listing."""

from collections.abc import Sequence
from decimal import Decimal
from zlib import crc32

from pydantic_core import from_json, to_json

from agentloop.events import FORMAT, Entry, decode_entry, encode_entry
from agentloop.store import Conflict, RunInfo, StoreError
from agentloop.stores.database import Transaction
from agentloop.values.usage import Usage

_NO_USAGE = Usage()

_INSERT_RUN = """INSERT INTO agentloop_runs (format, revision, updated, name, status, usage, run_id)
    VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"""
_UPDATE_RUN = """UPDATE agentloop_runs SET format = ?, revision = ?, updated = ?,
    name = coalesce(?, name), status = coalesce(?, status), usage = coalesce(?, usage)
    WHERE run_id = ? AND revision = ?"""


def append_entries(db: Transaction, run_id: str, revision: int, entries: Sequence[Entry]) -> None:
    lines = [encode_entry(entry) for entry in entries]
    # Apply `entries` to an empty `RunInfo` to get the changed columns without reading the row.
    info = RunInfo(run_id, "", "", _NO_USAGE, revision=revision).after(entries)
    usage = None if info.usage is _NO_USAGE else to_json(info.usage).decode()
    name, status = info.name or None, info.status or None
    row = FORMAT, info.revision, info.updated, name, status, usage, run_id
    cursor = db.execute(_UPDATE_RUN, *row, revision) if revision else db.execute(_INSERT_RUN, *row)
    if cursor.rowcount:
        data = b"\n".join(lines)
        insert = "INSERT INTO agentloop_appends VALUES (?, ?, ?, ?)"
        db.execute(insert, run_id, revision, crc32(data), data)
    elif not _is_stored_at(db, run_id, revision, lines[0]):
        raise Conflict(f"Run {run_id!r} is not at revision {revision}: another writer changed it.")


def _is_stored_at(db: Transaction, run_id: str, revision: int, line: bytes) -> bool:
    """Return whether the encoded entry `line` is already stored at `revision`."""
    query = """SELECT revision, entries FROM agentloop_appends
        WHERE run_id = ? AND revision <= ? ORDER BY revision DESC LIMIT 1"""
    first_revision, data = db.execute(query, run_id, revision).fetchone() or (revision, b"")
    return [line] == data.split(b"\n")[revision - first_revision :][:1]


def load_entries(db: Transaction, run_id: str) -> list[Entry]:
    query = "SELECT format, revision FROM agentloop_runs WHERE run_id = ?"
    version, entry_count = db.execute(query, run_id).fetchone() or (FORMAT, 0)
    if version > FORMAT:
        raise StoreError(
            f"Run {run_id!r} was written by a newer agentloop: its format is version {version}, "
            f"and this release supports up to {FORMAT}. Upgrade agentloop."
        )
    query = """SELECT revision, checksum, entries FROM agentloop_appends
        WHERE run_id = ? ORDER BY revision"""
    entries: list[Entry] = []
    for revision, checksum, data in db.execute(query, run_id).fetchall():
        if revision != len(entries) or not isinstance(data, bytes) or crc32(data) != checksum:
            raise _build_corruption_error(run_id, len(entries))
        try:
            entries += map(decode_entry, data.split(b"\n"))
        except ValueError:  # the error's message would quote the entry's content
            raise StoreError(
                f"Run {run_id!r} has an entry, near revision {revision}, that this release "
                "cannot decode. A newer agentloop may have written it."
            ) from None
    if len(entries) != entry_count:
        raise _build_corruption_error(run_id, min(len(entries), entry_count))
    return entries


def _build_corruption_error(run_id: str, revision: int) -> StoreError:
    return StoreError(
        f"The journal of run {run_id!r} is corrupt from revision {revision}. Restore a backup."
    )


def list_runs(db: Transaction, limit: int | None) -> list[RunInfo]:
    query = """SELECT run_id, coalesce(name, ''), coalesce(status, 'running'), usage, updated,
        revision FROM agentloop_runs ORDER BY updated DESC, run_id"""
    rows = db.execute(query) if limit is None else db.execute(f"{query} LIMIT ?", limit)
    return [
        RunInfo(run_id, name, status, _parse_usage(usage), updated, revision)
        for run_id, name, status, usage, updated, revision in rows.fetchall()
    ]


def _parse_usage(usage_json: str | None) -> Usage:
    fields = from_json(usage_json or "{}")
    cost = fields.pop("cost_usd", None)
    return Usage(**fields, cost_usd=None if cost is None else Decimal(cost))


def delete_journal(db: Transaction, run_id: str) -> bool:
    # Delete from agentloop_runs first: the row lock blocks concurrent appends.
    if existed := db.execute("DELETE FROM agentloop_runs WHERE run_id = ?", run_id).rowcount > 0:
        db.execute("DELETE FROM agentloop_appends WHERE run_id = ?", run_id)
    return existed
