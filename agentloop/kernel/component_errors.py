"""Exceptions from the user's store, policy, context strategy or validator abort the run tree."""

from traceback import TracebackException
from types import TracebackType
from typing import Literal

from agentloop.store import Conflict
from agentloop.termination import FailureDetail, Termination, TerminationKind
from agentloop.util.cancellation import is_unrequested_cancellation
from agentloop.util.redaction import Redactor
from agentloop.util.sanitization import sanitize_text

_MAX_ERROR_LENGTH = 2000


type Stage = Literal["store", "policy", "context", "validator"]


class RunAbort(BaseException):
    """Not an `Exception`, so that a tool between a child and its parent does not catch it.

    It has no `stage` and no `cause` if the tree has already failed.
    """

    def __init__(self, stage: Stage | None = None, cause: BaseException | None = None) -> None:
        super().__init__(stage)
        self.stage, self.cause = stage, cause

    def build_termination(self, redactor: Redactor) -> Termination:
        assert self.stage is not None and self.cause is not None
        if isinstance(self.cause, Conflict):
            return Termination(TerminationKind.SUPERSEDED, "Another writer took this run over.")
        detail = FailureDetail(self.stage, format_error(self.cause, redactor))
        component = "context strategy" if self.stage == "context" else self.stage
        return Termination(
            TerminationKind.FAILED, f"The {component} failed: {detail.cause}", detail
        )


class ErrorBoundary:
    """A context manager that converts any exception into a `RunAbort`."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if error is not None and (
            isinstance(error, Exception) or is_unrequested_cancellation(error)
        ):
            raise RunAbort(self._stage, error) from error


STORE_BOUNDARY = ErrorBoundary("store")
POLICY_BOUNDARY = ErrorBoundary("policy")
CONTEXT_BOUNDARY = ErrorBoundary("context")
VALIDATOR_BOUNDARY = ErrorBoundary("validator")


def flatten_exception_group(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in flatten_exception_group(inner)]
    return [error]


def format_error(error: BaseException, redactor: Redactor) -> str:
    """Return the redacted type and message of `error`, or of each exception in a group."""
    # TracebackException formats an exception even if its `__str__` raises.
    lines = (
        f"{type(leaf).__name__}: {TracebackException(type(leaf), leaf, None)}"
        for leaf in flatten_exception_group(error)
    )
    text = sanitize_text("; ".join(line.removesuffix(": ") for line in lines))
    return redactor.redact_error(text)[:_MAX_ERROR_LENGTH]
