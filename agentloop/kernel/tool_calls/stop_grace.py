"""The grace period in which a started write can finish after a stop or a cancellation.

Such a write runs in a shielded cancel scope. A shield neither notices a cancellation nor blocks
asyncio's `Task.cancel`, so the run's steps get a task of their own, and the caller's task waits.
"""

from collections.abc import Awaitable, Callable

import anyio

from agentloop.kernel.node_run import NodeRun


async def run_with_stop_grace(
    run: NodeRun, run_steps: Callable[[NodeRun], Awaitable[None]]
) -> None:
    if not any(tool.needs_stop_grace for tool in run.config.spec.tools):
        return await run_steps(run)
    done, errors = anyio.Event(), list[BaseException]()

    async def run_in_task() -> None:
        try:
            await run_steps(run)
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:  # the task group would wrap it in an exception group
            errors.append(error)
        finally:
            done.set()

    async with anyio.create_task_group() as task_group:
        task_group.start_soon(run_in_task)
        with run.controller.start_grace_on_error():
            await done.wait()
    if errors:
        raise errors[0]
    return None
