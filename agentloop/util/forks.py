"""Hooks around `os.fork`, for objects whose connections and threads belong to one process."""

import os
from threading import RLock
from weakref import WeakSet

FORK_LOCK = RLock()
"""Held during each fork, so a child never inherits a partial change made under this lock."""


class ForkHandler:
    """Receives the hooks from `register_fork_handler` until it is garbage collected."""

    def prepare_fork(self) -> None:
        """Run in the parent before the fork."""

    def resume_in_parent(self) -> None:
        """Run in the parent after the fork."""

    def reset_in_child(self) -> None:
        """Run in the child, where only the forking thread exists."""


_handlers = WeakSet[ForkHandler]()
_prepared_handlers: list[ForkHandler] = []


def register_fork_handler(handler: ForkHandler) -> None:
    with FORK_LOCK:
        _handlers.add(handler)


def _prepare_fork() -> None:
    FORK_LOCK.acquire()
    for handler in list(_handlers):
        handler.prepare_fork()
        _prepared_handlers.append(handler)


def _resume_in_parent() -> None:
    try:
        while _prepared_handlers:
            _prepared_handlers.pop().resume_in_parent()
    finally:
        FORK_LOCK.release()


def _reset_in_child() -> None:
    try:
        _prepared_handlers.clear()
        for handler in list(_handlers):
            handler.reset_in_child()
    finally:
        FORK_LOCK.release()


if hasattr(os, "register_at_fork"):  # absent on Windows
    os.register_at_fork(
        before=_prepare_fork, after_in_parent=_resume_in_parent, after_in_child=_reset_in_child
    )
