"""Tracks one counter or one gauge of every port.

A counter's running totals become increments, with missing, reset and saturated ones told apart.
Unusual readings are not counted here: they wait in the track's `check` until they are judged.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.ingest.claims.check import Check, Claim
from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.engine.ingest.sweeps import BLOCK, Sweep
from fabwatch.model.batch import MISSING, Counter
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import (
    Bools,
    Counts,
    Doubles,
    Floats,
    Indices,
    anywhere,
    has_nan,
    largest,
    which,
)

GAP_INTERVALS = 3  # A sample that comes more intervals than this after the last follows a gap.

WRAP = np.uint64(2**32)  # Of a counter that is 32 bits wide, and does not stick.

_MAX_INCREMENT = 1 << 62
_NO_CEILING = int(MISSING)
_NO: Bools = np.zeros(1, np.bool_)


class Change(IntEnum):
    """What the latest step showed of one counter of one port."""

    MISSING = 0  # No sample, or one that is late or repeated.
    BASELINE = 1  # The first sample from this source.
    COUNTED = 2
    GAP = 3  # Counted, but across samples that were missed.
    RESET = 4
    SATURATED = 5  # At its maximum: the increment that got it there is counted, and none after.


_MISSING, _COUNTED = np.uint8(Change.MISSING), np.uint8(Change.COUNTED)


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

    def __init__(self, ports: int, interval: float, check: Check) -> None:
        super().__init__(ports)
        self._gap = GAP_INTERVALS * interval
        self.check = check
        check.fit(ports)
        self._spacing: dict[int, float] = {}  # By source: between its latest samples.
        self._last_sweep = 0  # The sweep that gave every port its last sample, if one did.
        self._behind_until = -np.inf  # A crash set back the totals of ports last read by then.
        self.sampled = False

    def parts(self) -> dict[str, Part]:
        return {"check": self.check}

    def sync_state(self, codec: StateCodec) -> None:
        self.fit(codec.value("size", int, self.size))
        self.last, self.at = codec.array("last", self.last), codec.array("at", self.at)
        self.owner, self.total = codec.array("owner", self.owner), codec.array("total", self.total)
        self.saturated = codec.array("saturated", self.saturated)
        self.check.sync_state(codec.within("check"))
        self._behind_until = codec.value("behind_until", float, self._behind_until)
        if codec.crashed:
            self._behind_until = float(self.at.max(initial=-np.inf))

    def behind(self) -> Bools | None:
        """The ports whose totals a crash may have set back, and that have not been read since."""
        if self._behind_until == -np.inf:
            return None
        behind: Bools = (self.at <= self._behind_until) & (self.at > -np.inf)
        if not anywhere(behind):
            self._behind_until = -np.inf
        return behind

    def fit(self, ports: int) -> None:
        self.check.fit(ports)
        super().fit(ports)

    def begin_step(self) -> None:
        if self.sampled:
            self.change.fill(_MISSING)
            self.delta.fill(np.nan)
            self.span.fill(np.nan)
            self.sampled = False

    def add(
        self,
        rows: Selection,
        counter: Counter,
        time: float | Doubles,
        source: int,
        sweep: Sweep | None = None,
    ) -> Bools:
        """Add a column of samples, and return which rows had a new one."""
        again = self.sampled
        if (
            sweep
            and sweep.previous == self._last_sweep
            and not again
            and self._add_sweep(sweep, counter)
        ):
            return sweep.all_ports
        self._begin_sample()
        if len(counter.raw) <= BLOCK:
            return self._add_block(rows, counter, time, source, again, sweep)
        fresh = np.empty(len(counter.raw), np.bool_)
        for start in range(0, len(fresh), BLOCK):
            block = slice(start, min(start + BLOCK, len(fresh)))
            own = _shifted(block, rows.start) if isinstance(rows, slice) else rows[block]
            fresh[block] = self._add_block(own, *part_of(counter, time, block), source, again)
        return fresh

    def count(self, ports: Indices, counter: Counter, at: Doubles, wrapped: Bools = _NO) -> None:
        """Count readings that have been judged, from the sources in use."""
        if ports.size:
            self._begin_sample()
            self._take(ports, counter, at, self.owner[ports], wrapped)

    def rebase(self, ports: Indices, raw: Counts, at: Doubles) -> None:
        """Count on from these readings, which are not counted themselves."""
        if ports.size:
            self.last[ports], self.at[ports], self._last_sweep = raw, at, 0

    def backdate(self, ports: Indices, at: Doubles, source: int) -> None:
        """Correct the time of a source's last readings, which were repeats of older ones."""
        own = (self.owner[ports] == source) & (self.at[ports] > at)
        self.rebase(ports[own], self.last[ports[own]], at[own])

    def _begin_sample(self) -> None:
        self._last_sweep = 0
        if not self.sampled:
            self.total = self.total.copy()  # The last snapshot holds the old one.
            self.sampled = True

    def _add_sweep(self, sweep: Sweep, counter: Counter) -> bool:
        """Add a sweep by the fast path. Return False, and do nothing, if a sample is unusual."""
        gained = counter.raw - self.last
        most = largest(gained)
        if most >= _MAX_INCREMENT or sweep.max_span > self._gap:
            return False
        if _can_stick(counter) and anywhere(counter.raw == counter.ceiling):
            return False
        suspects = self.check.suspects(slice(None), gained, sweep.span, counter.scale)
        if suspects is not None and anywhere(suspects):
            return False
        if most:
            self.delta[:] = delta = _in_units(gained, counter)
            self.total, self.last[:] = self.total + delta, counter.raw
        else:
            self.delta.fill(0)
            self.total = self.total.copy()
        self.span[:], self.at[:] = sweep.span, sweep.at
        self.change.fill(_COUNTED)
        self._spacing[self.owner.item(0)] = sweep.span.item(0)
        self._last_sweep, self.sampled = sweep.number, True
        return True

    def _add_block(
        self,
        rows: Selection,
        counter: Counter,
        time: float | Doubles,
        source: int,
        again: bool,
        sweep: Sweep | None = None,
    ) -> Bools:
        """Add all the samples as if they were ordinary, then redo the few that are not."""
        raw = counter.raw
        span = np.subtract(time, self.at[rows]).astype(np.float32)
        gained = raw - self.last[rows]  # A fall, or MISSING, wraps round to a huge number.
        ordinary: Bools = (gained < _MAX_INCREMENT) & (span > 0) & (self.owner[rows] == source)
        if _can_stick(counter):
            ordinary &= raw != counter.ceiling
        if again:
            ordinary &= self.change[rows] == _MISSING
        if (suspects := self.check.suspects(rows, gained, span, counter.scale)) is not None:
            ordinary &= ~suspects
        others = which(~ordinary)
        if not others.size:
            self._add_ordinary(rows, counter, time, gained, span)
            self._spacing[source] = span.item(0) if span.size else 0
            self._last_sweep = sweep.number if sweep else 0
            return ordinary
        # A full counter's readings must not shut out another source's of the same time.
        may_take_over = self.saturated[rows] & (self.owner[rows] != source)
        fresh: Bools = (raw != MISSING) & ((span > 0) | may_take_over)
        if 2 * len(others) < len(raw):
            ports = ports_at(rows, others)
            columns = self.total, self.delta, self.span, self.change, self.last, self.at
            kept = [(each, each[ports]) for each in (*columns, self.saturated)]
            self._add_ordinary(rows, counter, time, gained, span)
            self._spacing[source] = span.item(ordinary.argmax())
            for each, values in kept:
                each[ports] = values
            others = others[fresh[others]]
        else:
            others = which(fresh)
        if others.size:
            self._add_unusual(ports_at(rows, others), *part_of(counter, time, others), source)
        return fresh

    def _add_ordinary(
        self, rows: Selection, counter: Counter, time: float | Doubles, gained: Counts, span: Floats
    ) -> None:
        delta = _in_units(gained, counter)
        self.total[rows] += delta
        self.delta[rows], self.span[rows] = delta, span
        self.change[rows] = (span > self._gap).view(np.uint8) + _COUNTED
        self.last[rows], self.at[rows], self.saturated[rows] = counter.raw, time, False

    def _add_unusual(
        self, ports: Indices, counter: Counter, time: float | Doubles, source: int
    ) -> None:
        """Add samples that may be first, reset, saturated or from another source."""
        stuck = counter.raw == counter.ceiling
        owner, was_stuck = self.owner[ports], self.saturated[ports]
        since = time - self.at[ports]
        if (own := since[owner == source]).size:
            self._spacing[source] = float(own.max())
        silent = (since > self._gap) & (~stuck | (owner == 0))  # A full counter is no stand-in.
        for other, spacing in self._spacing.items():  # A slow source is not a silent one.
            if spacing > self._gap and other != source:
                silent &= (owner != other) | (since > GAP_INTERVALS * spacing)
        better = ~stuck & (was_stuck | (source < owner))
        at, is_own = np.broadcast_to(time, ports.shape), owner == source
        is_settled = is_own & stuck & was_stuck & (counter.raw == self.last[ports])
        if (in_doubt := self.check.in_doubt(ports)) is not None:
            is_settled &= ~in_doubt
        if (rows := which(is_own & ~is_settled)).size:
            self.check.defer(Claim(ports[rows], part_of(counter, 0, rows)[0], at[rows]))
        if (rows := which(is_settled | (~is_own & (silent | better)))).size:
            self.check.pop(ports[rows])
            self._take(ports[rows], part_of(counter, 0, rows)[0], at[rows], source, _NO)

    def _take(
        self, ports: Indices, counter: Counter, at: Doubles, source: Any, wrapped: Bools
    ) -> None:
        raw, last, was_stuck = counter.raw, self.last[ports], self.saturated[ports]
        stuck, same, span = raw == counter.ceiling, self.owner[ports] == source, at - self.at[ports]
        fell = same & (raw < last) & ~wrapped
        last = last - WRAP * wrapped  # The subtraction below wraps round too.
        counted = same & ~fell & ~(stuck & was_stuck)
        moved, delta = ports[counted], (raw - last)[counted] * float(counter.scale)
        self.total[ports] = np.nan_to_num(self.total[ports])
        # What a crash lost cannot be counted again across a reset, so the total starts from 0.
        self.total[ports[~counted & ~stuck & (self.at[ports] <= self._behind_until)]] = 0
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


def _can_stick(counter: Counter) -> bool:
    return isinstance(counter.ceiling, np.ndarray) or counter.ceiling != _NO_CEILING


def _in_units(gained: Counts, counter: Counter) -> Doubles:
    delta = gained.view(np.int64).astype(np.float64)
    if counter.scale != 1:
        delta *= counter.scale
    return delta


def part_of(
    counter: Counter, time: float | Doubles, rows: Selection
) -> tuple[Counter, float | Doubles]:
    ceiling = counter.ceiling[rows] if isinstance(counter.ceiling, np.ndarray) else counter.ceiling
    part = Counter(counter.raw[rows], counter.scale, ceiling)
    return part, time[rows] if isinstance(time, np.ndarray) else time


def _shifted(block: slice, by: int) -> slice:
    return slice(block.start + by, block.stop + by)


class GaugeTrack(PortArrays):
    """One gauge of every port."""

    value = column(np.float32, np.nan)  # The last known value.
    at = column(np.float64, -np.inf)
    span = column(np.float32, np.nan)  # NaN unless the latest step had a sample.

    def __init__(self, ports: int, interval: float) -> None:
        super().__init__(ports)
        self._interval = interval
        self._last_sweep = 0  # The sweep that gave every port its last sample, if one did.
        self._fresh: Bools | None = None
        self._setting = self._compared = self.value[:0]
        self.sampled = False

    @property
    def fresh(self) -> Bools:
        """The ports that had a sample in this step."""
        if self._fresh is None:
            self._fresh = ~np.isnan(self.span)
        return self._fresh

    @property
    def setting(self) -> Floats:
        """The values, as an array that stays the same object until one of them changes."""
        if self._compared is not self.value:
            # Compare the bits, so that NaN equals NaN.
            old, new = self._setting.view(np.uint32), self.value.view(np.uint32)
            if len(old) != len(new) or anywhere(old != new):
                self._setting = self.value
            self._compared = self.value
        return self._setting

    def sync_state(self, codec: StateCodec) -> None:
        self.fit(codec.value("size", int, self.size))
        self.value, self.at = codec.array("value", self.value), codec.array("at", self.at)

    def begin_step(self) -> None:
        self._fresh = None
        if self.sampled:
            self.span.fill(np.nan)
            self.sampled = False

    def add(
        self, rows: Selection, values: Floats, time: float | Doubles, sweep: Sweep | None
    ) -> None:
        if sweep and sweep.previous == self._last_sweep and not has_nan(values):
            self.value, self._fresh = values.astype(np.float32), sweep.all_ports
            self.span[:], self.at[:] = sweep.span, sweep.at
            self._last_sweep, self.sampled = sweep.number, True
            return
        if not self.sampled:
            self.value = self.value.copy()  # The last snapshot holds the old one.
            self.sampled = True
        span = (time - self.at[rows]).astype(np.float32)
        span[span == np.inf] = self._interval
        ports = ports_at(rows, which(np.isnan(values) | (span <= 0)))
        kept = self.value[ports], self.at[ports], self.span[ports]
        self.value[rows], self.at[rows], self.span[rows] = values, time, span
        self.value[ports], self.at[ports], self.span[ports] = kept
        self._last_sweep, self._fresh = sweep.number if sweep and not ports.size else 0, None
