"""Detection of unrequested cancellations: the kernel's only dependency on asyncio."""

lazy import asyncio


def is_unrequested_cancellation(error: BaseException) -> bool:
    """Return whether `error` is a `CancelledError` although this task was not cancelled.

    On asyncio, awaiting a cancelled future raises one. It is an error of the awaiting code and
    must not terminate the run. The result is cached on `error`, because a task group that it
    propagates through can reset the task's cancellation count.
    """
    if type(error).__name__ != "CancelledError":
        return False
    task = asyncio.current_task()
    is_unrequested = (
        isinstance(error, asyncio.CancelledError) and task is not None and not task.cancelling()
    )
    return bool(vars(error).setdefault("agentloop_unrequested", is_unrequested))
