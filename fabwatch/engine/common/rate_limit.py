"""A rate limit for entries of the event log."""

import math

_BURST = 20


class RateLimit:
    """A token bucket: allows a burst of 20, and then one every `interval` seconds."""

    def __init__(self, interval: float) -> None:
        self._interval, self._next_at = interval, -math.inf

    def allow(self, now: float) -> bool:
        """Use up a token, if there is one."""
        if now < self._next_at:
            return False
        self._next_at = max(self._next_at, now - (_BURST - 1) * self._interval) + self._interval
        return True
