"""A `Database` on SQLite. One thread runs all transactions, with group commit of queued writes."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from threading import Lock, Thread
from time import monotonic
from typing import Any, cast

import anyio
from anyio.lowlevel import EventLoopToken, current_token

from agentloop.errors import MisuseError
from agentloop.store import Conflict, StoreError
from agentloop.stores.database import AccessMode, Database, Transaction
from agentloop.stores.sqlite_file import SqliteFile, is_busy_error

MAX_JOBS_PER_COMMIT = 256
"""The maximum number of jobs per commit, so that other processes can acquire the write lock."""


@dataclass(slots=True)
class _Job:
    access: AccessMode
    operation: Callable[[Any], object]
    done: anyio.Event = field(default_factory=anyio.Event)
    loop_token: EventLoopToken = field(default_factory=current_token)
    enqueued_at: float = field(default_factory=monotonic)
    is_abandoned: bool = False
    """Set when the job has failed or its caller has stopped waiting. It is not run again."""
    result: object = None
    error: Exception | None = None


def resolve_path(path: str) -> Path:
    if path in ("", ":memory:"):
        raise MisuseError("path must be a file path. For an in-memory store, use MemoryStore.")
    if "://" in path:
        raise MisuseError("path must be a file path, not a URL.")
    return Path(path).expanduser().absolute()


class SqliteDatabase(Database):
    def __init__(self, path: Path, timeout: float) -> None:
        self._close_lock = Lock()  # a job that is queued after `None` would never run
        self._is_closed = False
        self._worker = _WorkerThread(SqliteFile(path), timeout)
        self._worker.start()

    async def prepare_schema(self) -> None:
        await self.run_transaction("read", lambda db: None)

    def close(self) -> None:
        with self._close_lock:
            self._is_closed = True
            self._worker.jobs.put(None)
        self._worker.join()

    async def run_transaction[T](
        self, access: AccessMode, operation: Callable[[Transaction], T]
    ) -> T:
        job = _Job(access, operation)
        with self._close_lock:
            if self._is_closed:
                raise StoreError("The store is not open: another thread has closed it.")
            self._worker.jobs.put(job)
        try:
            await job.done.wait()
        finally:
            job.is_abandoned = True
        if job.error:
            raise job.error
        return cast(T, job.result)


class _WorkerThread(Thread):
    """Runs the jobs in the queue `jobs` until it receives `None`."""

    def __init__(self, file: SqliteFile, timeout: float) -> None:
        super().__init__(name="agentloop-sqlite", daemon=True)
        self.jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._file, self._timeout = file, timeout

    def run(self) -> None:
        with closing(self._file):
            for first_job in iter(self.jobs.get, None):
                jobs = [first_job]
                while len(jobs) < MAX_JOBS_PER_COMMIT and not self.jobs.empty():
                    if (job := self.jobs.get()) is None:
                        self.jobs.put(None)
                        break
                    jobs.append(job)
                self._run_jobs(jobs)

    def _run_jobs(self, jobs: list[_Job]) -> None:
        reads = [job for job in jobs if job.access == "read"]
        writes = [job for job in jobs if job.access != "read"]
        for group in filter(None, (reads, writes)):
            self._commit_jobs(group)
            _notify_callers(group)

    def _commit_jobs(self, jobs: list[_Job]) -> None:
        while jobs := [job for job in jobs if not job.is_abandoned]:
            try:
                self._attempt_transaction(jobs)
                return
            except Exception as error:
                if is_busy_error(error):
                    timed_out = [
                        job for job in jobs if monotonic() > job.enqueued_at + self._timeout
                    ]
                    self._fail_jobs(timed_out, error)
                elif len(jobs) == 1:
                    self._fail_jobs(jobs, error)
                else:  # retry one by one, so that only the invalid job fails
                    for job in jobs:
                        self._commit_jobs([job])
                    return

    def _attempt_transaction(self, jobs: list[_Job]) -> None:
        access = "sync" if any(job.access == "sync" for job in jobs) else jobs[0].access
        with self._file.begin_transaction(access) as db:
            for job in jobs:
                try:
                    job.result, job.error = job.operation(db), None
                except Conflict as conflict:
                    job.error = conflict

    def _fail_jobs(self, jobs: list[_Job], error: Exception) -> None:
        for job in jobs:
            job.error, job.is_abandoned = self._file.translate_error(error), True


def _notify_callers(jobs: list[_Job]) -> None:
    """Wake each event loop once, without waiting: a blocked loop must not delay the others."""
    jobs_by_loop = defaultdict[EventLoopToken, list[_Job]](list)
    for job in jobs:
        jobs_by_loop[job.loop_token].append(job)
    for token, loop_jobs in jobs_by_loop.items():
        with suppress(anyio.RunFinishedError):
            token.try_run_sync_soon(_set_done, loop_jobs)


def _set_done(jobs: list[_Job]) -> None:
    for job in jobs:
        job.done.set()
