"""Exponential backoff between retries."""

import random


class Backoff:
    """Delays that double from `first` up to `limit`.

    Each is shortened at random by up to the share `jitter`, so that clients which failed together
    do not all retry together.
    """

    def __init__(self, first: float, limit: float, jitter: float = 0) -> None:
        self._first, self._limit, self._jitter = first, limit, jitter
        self._delay = 0.0

    def next_delay(self) -> float:
        self._delay = min(2 * self._delay or self._first, self._limit)
        return self._delay * random.uniform(1 - self._jitter, 1)

    def reset(self) -> None:
        self._delay = 0.0
