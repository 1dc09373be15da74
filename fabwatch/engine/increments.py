"""From running totals to increments. Missing, reset, saturated and zero are different things."""

from enum import IntEnum

import numpy as np

from fabwatch.engine.port_arrays import PortArrays, column
from fabwatch.engine.port_index import Selection
from fabwatch.model.arrays import Bools, Counts, Doubles, Indices
from fabwatch.model.batch import MISSING, Counter

GAP_INTERVALS = 3


class Change(IntEnum):
    """What the latest step showed of one counter of one port."""

    MISSING = 0  # No sample, or one that is late or repeated.
    BASELINE = 1  # The first sample from this source.
    COUNTED = 2
    GAP = 3  # Counted, but across samples that were missed.
    RESET = 4
    SATURATED = 5  # At its maximum: the increment that got it there is counted, and none after.


class CounterTrack(PortArrays):
    """One counter of every port."""

    last = column(np.uint64, 0)
    at = column(np.float64, -np.inf)
    owner = column(np.uint32, 0)  # The source in use. A lower number is preferred.
    saturated = column(np.bool_, False)
    total = column(np.float64, np.nan)
    # For the latest step only:
    change = column(np.uint8, Change.MISSING)
    delta = column(np.float32, np.nan)
    span = column(np.float32, np.nan)

    def __init__(self, ports: int, interval: float) -> None:
        super().__init__(ports)
        self._gap = GAP_INTERVALS * interval
        self._before_zero: Counts | None = None
        self.sampled = False

    def begin_step(self) -> None:
        if self.sampled:
            self.change.fill(Change.MISSING)
            self.delta.fill(np.nan)
            self.span.fill(np.nan)
            self.sampled = False

    def take(self, rows: Selection, counter: Counter, time: float | Doubles, source: int) -> Bools:
        """Add a column of samples, and return which rows had a new one."""
        first = not self.sampled
        if first:
            self.total = self.total.copy()  # The last snapshot holds the old one.
            self.sampled = True
        raw, last = counter.raw, self.last[rows]
        span = (time - self.at[rows]).astype(np.float32)
        fresh: Bools = (raw != MISSING) & (span > 0)
        stuck = raw == counter.ceiling
        ordinary = fresh & (raw >= last) & (self.owner[rows] == source) & ~stuck
        if not (first and self._before_zero is None and ordinary.all()):
            self._take_any(rows, counter, time, source, fresh)
            return fresh
        delta = (raw - last) * float(counter.scale)
        self.total[rows] += delta
        self.delta[rows], self.span[rows] = delta, span
        self.change[rows] = (span > self._gap) + np.uint8(Change.COUNTED)
        self.last[rows], self.at[rows], self.saturated[rows] = raw, time, False
        return fresh

    def _take_any(
        self, rows: Selection, counter: Counter, time: float | Doubles, source: int, fresh: Bools
    ) -> None:
        ports = np.arange(self.size)[rows]
        stuck = counter.raw == counter.ceiling
        owner, was_stuck = self.owner[rows], self.saturated[rows]
        silent = time - self.at[rows] > self._gap
        better = ~stuck & (was_stuck | (source < owner))
        use = np.flatnonzero(fresh & ((owner == source) | silent | better))

        ports, raw, stuck, was_stuck = ports[use], counter.raw[use], stuck[use], was_stuck[use]
        at = time if isinstance(time, float | int) else time[use]
        span = at - self.at[ports]
        same = owner[use] == source
        last = self._last_before_glitch(ports, raw, same)
        fell = same & (raw < last)
        counted = same & ~fell & ~(stuck & was_stuck)

        moved, delta = ports[counted], (raw - last)[counted] * float(counter.scale)
        self.total[ports] = np.nan_to_num(self.total[ports])
        self.total[moved] += delta
        self.delta[moved] = np.nan_to_num(self.delta[moved]) + delta
        self.span[moved] = np.nan_to_num(self.span[moved]) + span[counted]
        change = np.select(
            [stuck, fell | (self.change[ports] == Change.RESET), ~same, span > self._gap],
            [Change.SATURATED, Change.RESET, Change.BASELINE, Change.GAP],
            Change.COUNTED,
        )
        self.change[ports], self.saturated[ports] = change, stuck
        self.last[ports], self.at[ports], self.owner[ports] = raw, at, source

    def _last_before_glitch(self, ports: Indices, raw: Counts, same: Bools) -> Counts:
        """Some sources print 0 for a failed read. Coming back from that is not an increment."""
        last = self.last[ports]
        zeroed = same & (raw == 0) & (last > 1)
        if self._before_zero is None and not zeroed.any():
            return last
        before = np.zeros(self.size, np.uint64)
        if self._before_zero is not None:
            before[: len(self._before_zero)] = self._before_zero
        returned = same & (before[ports] > 0) & (raw >= before[ports])
        previous = np.where(returned, before[ports], last)
        before[ports] = np.where(zeroed, last, np.uint64(0))
        self._before_zero = before if before.any() else None
        return previous
