"""Lets the counters and gauges of a batch share the work of timing their samples.

They were read at the same times, and most were last read at the same times too. Such tracks share
their arrays of times and spans, so a counter that stands still costs little more than a comparison.
A shared array is never changed: a track copies it before it writes to it.
"""

from functools import lru_cache
from operator import is_
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.util.arrays import Bools, Bytes, Doubles, Floats, Indices, is_same, which

_Timing = TypeVar("_Timing")


class Timed(Protocol[_Timing]):
    """A counter or a gauge."""

    at: Doubles

    def time(self, sweep: "Sweep[_Timing]", known: Bools) -> _Timing:
        """Work out the track's times and spans after a sweep."""

    def retime(self, timing: _Timing, ports: Indices) -> _Timing | None:
        """Adapt the timing of a track whose `at` differs at these ports, if that is quicker."""


class Sweep(Generic[_Timing]):
    """The rows of one batch, when they were read, and the timings worked out for them so far."""

    def __init__(self, rows: Selection, time: float | Doubles, source: int = 0) -> None:
        self.rows, self.time, self.source = rows, time, source
        self._timings: list[tuple[bytes, Doubles, tuple[NDArray[Any], ...], _Timing]] = []

    def timing(self, track: Timed[_Timing], known: Bools, *state: NDArray[Any]) -> _Timing:
        """Time the `known` rows of a track, unless that was done for one with the same `state`."""
        key, at = known.tobytes(), track.at
        for their_key, their_at, their_state, timing in self._timings:
            if key != their_key:
                continue
            if all(map(is_, state, their_state)) or all(map(is_same, state, their_state)):
                if at is their_at or not (ports := which(at != their_at)).size:
                    return timing
                if adapted := track.retime(timing, ports):
                    return adapted
        self._timings.append((key, at, state, timing := track.time(self, known)))
        return timing

    def time_of(self, rows: Indices) -> Doubles:
        time = self.time
        return time[rows] if isinstance(time, np.ndarray) else np.full(len(rows), time, np.float64)

    def since(self, at: Doubles) -> Floats:
        """Return, by row, the seconds since each port's time in `at`."""
        at = at[self.rows]
        return np.subtract(self.time, at, out=np.empty(len(at), np.float32))

    def merged(self, old: NDArray[Any], new: Any, taken: Bools, skipped: Indices) -> NDArray[Any]:
        """Return a column with `new` in the `taken` rows, and `old` in all the others.

        `skipped` are the rows that are not taken. If `new` is an array, it may be written to.
        """
        rows, is_array = self.rows, isinstance(new, np.ndarray)
        if 8 * len(skipped) > len(taken):
            new, skipped, is_array = np.where(taken, new, old[rows]), skipped[:0], True
        if not isinstance(rows, slice) or len(taken) < len(old):
            column = old.copy()
            column[rows] = new
        elif is_array:
            column = new.astype(old.dtype, copy=False)
        else:
            column = np.full(len(old), new, old.dtype)
        if skipped.size:
            ports = ports_at(rows, skipped)
            column[ports] = old[ports]
        return column

    def times(self, old: Doubles, taken: Bools, skipped: Indices) -> Doubles:
        """Return each port's time, after the `taken` rows were read."""
        time = self.time.astype(np.float64) if isinstance(self.time, np.ndarray) else self.time
        return self.merged(old, time, taken, skipped)


@lru_cache(maxsize=4)
def unsampled(ports: int) -> tuple[Floats, Bytes]:
    """Return all NaN and all zeros, for the tracks that have had no sample in a step."""
    return np.full(ports, np.nan, np.float32), np.zeros(ports, np.uint8)
