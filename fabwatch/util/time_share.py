"""Limits optional work to a share of the time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_BURST = 1.0  # Seconds of work that need no rest, so that one slow turn does not delay the next.


class TimeShare:
    def __init__(self, clock: Callable[[], float], share: float) -> None:
        self._clock, self._share = clock, share
        self._spent = self._at = 0.0

    @property
    def is_used_up(self) -> bool:
        return self._owed() > _BURST

    @contextmanager
    def spend(self) -> Iterator[None]:
        """Count the time that the block takes."""
        self._spent, self._at = self._owed(), self._clock()
        try:
            yield
        finally:
            self._spent += abs(self._clock() - self._at)

    def _owed(self) -> float:
        # With `abs`, a clock that is set back does not stop the work until it catches up.
        return max(self._spent - abs(self._clock() - self._at) * self._share, 0)
