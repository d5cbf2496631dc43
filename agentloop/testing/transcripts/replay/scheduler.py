"""Replays concurrent nodes in their recorded order."""

from anyio.lowlevel import checkpoint

_IDLE_ITERATIONS = 30  # of the event loop without an event, after which the runs count as idle


class ReplayScheduler:
    """Releases the waiting step with the lowest `order` each time that all runs are idle.

    It never waits for a step that is not queued, so a run that differs fails instead of hanging.
    """

    def __init__(self) -> None:
        self._waiting_orders: list[int] = []
        self._idle_count = 0

    def reset_idle_count(self) -> None:
        self._idle_count = 0

    async def wait_for_turn(self, order: int) -> None:
        if not order:
            return
        self._waiting_orders.append(order)
        try:
            while self._idle_count < _IDLE_ITERATIONS or order > min(self._waiting_orders):
                self._idle_count += order == min(self._waiting_orders)
                await checkpoint()
        finally:
            self._waiting_orders.remove(order)
            self.reset_idle_count()
