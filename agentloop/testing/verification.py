"""How a scripted provider or a replay reports that a run differs from the expected one."""

from abc import ABC, abstractmethod
from typing import Self


class ScriptError(BaseException):
    """The run differs from its script or transcript. Retries and tool calls do not catch it."""


class CheckedOnExit(ABC):
    """A context manager that calls `assert_done` on exit, unless its block raised."""

    @abstractmethod
    def assert_done(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if exception_type is None:
            self.assert_done()
