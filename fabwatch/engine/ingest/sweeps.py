"""Lets the counters and gauges of a batch share the work of timing their samples.

They were read at the same times, and most were last read at the same times too. Such tracks share
their arrays of times and spans, so a counter that stands still costs little more than a comparison.
A shared array is never changed: a track copies it before it writes to it.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.util.arrays import Bools, Bytes, Doubles, Floats, Indices, anywhere, which

_Timing = TypeVar("_Timing")


class Sweep(Generic[_Timing]):
    """The rows of one batch, when they were read, and the timings worked out for them so far."""

    def __init__(self, rows: Selection, time: float | Doubles, source: int = 0) -> None:
        self.rows, self.time, self.source = rows, time, source
        self._timings: list[tuple[bytes, tuple[NDArray[Any], ...], _Timing]] = []

    def timing(
        self, work: Callable[["Sweep[_Timing]", Bools], _Timing], known: Bools, *state: NDArray[Any]
    ) -> _Timing:
        """Return `work(self, known)`, or what it gave a track with the same `known` and `state`."""
        key = known.tobytes()
        for their_key, their_state, timing in self._timings:
            if key == their_key and all(map(_is_same, state, their_state)):
                return timing
        self._timings.append((key, state, timing := work(self, known)))
        return timing

    def since(self, at: Doubles) -> Floats:
        """Return, by row, the seconds since each port's time in `at`."""
        at = at[self.rows]
        return np.subtract(self.time, at, out=np.empty(len(at), np.float32))

    def merged(self, old: NDArray[Any], new: Any, taken: Bools, skipped: Indices) -> NDArray[Any]:
        """Return a copy of a column, with `new` in the `taken` rows but not the `skipped` ones."""
        rows = self.rows
        if 2 * len(skipped) > len(taken):
            column, some = old.copy(), which(taken)
            column[ports_at(rows, some)] = new[some] if isinstance(new, np.ndarray) else new
            return column
        is_whole = isinstance(rows, slice) and len(taken) == len(old)
        column = np.empty(len(old), old.dtype) if is_whole else old.copy()
        column[rows] = new
        if skipped.size:
            ports = ports_at(rows, skipped)
            column[ports] = old[ports]
        return column


def _is_same(one: NDArray[Any], other: NDArray[Any]) -> bool:
    return one is other or not anywhere(one != other)


@lru_cache(maxsize=4)
def unsampled(ports: int) -> tuple[Floats, Bytes]:
    """Return all NaN and all zeros, for the tracks that have had no sample in a step."""
    return np.full(ports, np.nan, np.float32), np.zeros(ports, np.uint8)
