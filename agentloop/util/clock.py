"""The kernel's only source of timestamps, jitter and ids."""

import os
import random
import time


class Clock:
    """Replace it to make runs deterministic. Durations and sleeps follow the event loop's clock."""

    def now(self) -> float:
        """Return seconds since the Unix epoch."""
        return time.time()

    def jitter(self) -> float:
        """Return a random number in [0, 1)."""
        return random.random()

    def new_id(self) -> str:
        return os.urandom(10).hex()
