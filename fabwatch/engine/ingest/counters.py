"""Tracks one counter of every port.

A counter's running totals become increments, with missing, reset and saturated ones told apart.
Unusual readings are not counted here: they wait in the track's `check` until they are judged.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.ingest.claims.check import Check, Claim
from fabwatch.engine.ingest.port_index import Selection, block_of, ports_at
from fabwatch.engine.ingest.sweeps import Sweep, unsampled
from fabwatch.model.batch import MISSING, Counter
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import (
    NO_PORTS,
    Bools,
    Bytes,
    Counts,
    Doubles,
    Floats,
    Indices,
    anywhere,
    blocks,
    is_in,
    largest,
    smallest,
    union,
    which,
    within,
)

GAP_INTERVALS = 3  # A sample that comes more intervals than this after the last follows a gap.

WRAP = np.uint64(2**32)  # Of a counter that is 32 bits wide, and does not stick.

_ZERO = np.float32(0)
_NO_CEILING = int(MISSING)
_BUSY_SHARE = 1 / 16  # Once this many ports move, whole arrays are quicker than their indices.


class Change(IntEnum):
    """What the latest step showed of one counter of one port."""

    MISSING = 0  # No sample, or one that is late or repeated.
    BASELINE = 1  # The first sample from this source.
    COUNTED = 2
    GAP = 3  # Counted, but across samples that were missed.
    RESET = 4
    SATURATED = 5  # At its maximum: the increment that got it there is counted, and none after.


_MISSING, _BASELINE, _COUNTED, _GAP, _RESET, _SATURATED = map(np.uint8, Change)


class CounterTiming(NamedTuple):
    """A counter's columns after a batch, unless some of its gains turn out to be unusual."""

    at: Doubles
    owner: NDArray[np.uint32]
    span: Floats
    change: Bytes
    no_gain: Floats  # 0 where there is a span, and NaN elsewhere.
    # By row:
    fresh: Bools  # It is later than the last sample.
    ordinary: Bools  # It is also the step's first, and from the source in use.
    skipped: Indices  # The rows that are not ordinary...
    others: Indices  # ...and those of them that may yet be used.
    shortest: float = 0  # Of the ordinary rows' spans.
    first: int | None = None  # The port of the first of them, if there is one.


class CounterTrack(PortArrays):
    """One counter of every port. Its arrays may be shared, so only it may write to them."""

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
        self._behind_until = -np.inf  # A crash set back the totals of ports last read by then.
        self._is_busy = False  # Many ports moved last time. It only picks a method.
        self.begin_step()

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
        self.span, self.change = unsampled(self.size)
        self.delta, self.sampled, self._has_breaks = self.span, False, False
        self._moved: Indices | None = NO_PORTS
        self._private: set[str] = set()  # The columns that no snapshot or other track holds.

    def end_step(self) -> None:
        if self.sampled:
            self.check.end_step(self.delta, None if self._is_busy else self.moved)

    @property
    def moved(self) -> Indices:
        """The ports that gained something in this step, in order."""
        if self._moved is None:
            self._moved = which(self.delta > 0)
        return self._moved

    @property
    def broken(self) -> Indices:
        """The ports whose total missed something in this step: they are new, reset or full."""
        if not self._has_breaks:
            return NO_PORTS
        return which((self.change == _BASELINE) | (self.change >= _RESET))

    def add(self, sweep: Sweep[CounterTiming], counter: Counter) -> Bools:
        """Add a column of samples, and return which rows had a new one."""
        raw, rows, before = counter.raw, sweep.rows, (self.at, self.span, self.change)
        timing = sweep.timing(self, raw != MISSING, self.change, self.owner, self.span)
        suspects, self.check.scale = self._suspects(rows, counter, timing), counter.scale
        if not self.sampled:
            self.total, self.sampled = self.total.view(), True  # History looks for a new object.
        if self._private:  # From now on, the sweep may give the others to another track.
            self._private &= {"total"}
        if timing.first is not None:
            self._spacing[sweep.source] = timing.span.item(timing.first)
            suspects = self._count_ordinary(rows, raw, timing, suspects)
        fresh, others = timing.fresh, timing.others
        if suspects.size:
            self._take_back(ports_at(rows, suspects), *before)
            others = union(others, suspects)
        if anywhere(self.saturated):
            full = which(self.saturated[rows] & (raw != MISSING))
            if (own := full[timing.ordinary[full] & ~is_in(full, suspects)]).size:
                self._follow_full(ports_at(rows, own), counter.part(own))
            # A full counter's readings must not shut out another source's of the same time.
            if (rivals := full[self.owner[ports_at(rows, full)] != sweep.source]).size:
                fresh, others = fresh.copy(), union(others, rivals)
                fresh[rivals] = True
        if others.size:
            claim = Claim(ports_at(rows, others), counter.part(others), sweep.time_of(others))
            self._add_unusual(claim, sweep.source)
        return fresh

    def count(
        self, ports: Indices, counter: Counter, at: Doubles, wrapped: Bools | None = None
    ) -> None:
        """Count readings that have been judged, from the sources in use."""
        if ports.size:
            self._take(ports, counter, at, None, wrapped)

    def rebase(self, ports: Indices, raw: Counts, at: Doubles) -> None:
        """Count on from these readings, which are not counted themselves."""
        if ports.size:
            self.last[ports], self._writable("at")[ports] = raw, at

    def backdate(self, ports: Indices, at: Doubles, source: int) -> None:
        """Correct the time of a source's last readings, which were repeats of older ones."""
        own = (self.owner[ports] == source) & (self.at[ports] > at)
        self.rebase(ports[own], self.last[ports[own]], at[own])

    def _writable(self, name: str) -> NDArray[Any]:
        """Return a column to write to. The first call copies it, since it may be shared."""
        columns: dict[str, NDArray[Any]] = vars(self)
        if name not in self._private:
            self._private.add(name)
            columns[name] = columns[name].copy()
        return columns[name]

    def time(self, sweep: Sweep[CounterTiming], known: Bools) -> CounterTiming:
        rows, owner, spans = sweep.rows, self.owner[sweep.rows], sweep.since(self.at)
        fresh = known & (spans > 0)
        ordinary = fresh & (owner == sweep.source)
        if self.sampled:
            ordinary &= self.change[rows] == _MISSING
        others = skipped = which(~ordinary)
        if skipped.size and (others := which(fresh ^ ordinary)).size:
            # A preferred source keeps its ports for as long as it answers.
            others = others[(owner[others] >= sweep.source) | ~(spans[others] < self._gap)]
        by_row = fresh, ordinary, skipped, others
        if len(skipped) == len(ordinary):
            return CounterTiming(self.at, self.owner, self.span, self.change, self.span, *by_row)
        changes = (spans > self._gap).view(np.uint8) + _COUNTED
        if skipped.size:
            changes = changes * ordinary.view(np.uint8) | self.change[rows]
        at = sweep.times(self.at, ordinary, skipped)
        change = sweep.merged(self.change, changes, ordinary, NO_PORTS)
        span = sweep.merged(self.span, spans, ordinary, skipped)
        shortest, row = float(np.fmin.reduce(span)), int(ordinary.argmax())
        first = rows.start + row if isinstance(rows, slice) else rows.item(row)
        return CounterTiming(at, self.owner, span, change, span * _ZERO, *by_row, shortest, first)

    def retime(self, timing: CounterTiming, ports: Indices) -> CounterTiming | None:
        # These are usually a few ports whose last reading was held.
        if self.sampled or len(ports) > _BUSY_SHARE * self.size:
            return None
        if not smallest(timing.span[ports]) > 0:
            return None
        spans = (timing.at[ports] - self.at[ports]).astype(np.float32)
        if not (shortest := min(smallest(spans), timing.shortest)) > 0:
            return None
        span, change = timing.span.copy(), timing.change.copy()
        span[ports], change[ports] = spans, (spans > self._gap).view(np.uint8) + _COUNTED
        return timing._replace(span=span, change=change, shortest=shortest)

    def _suspects(self, rows: Selection, counter: Counter, timing: CounterTiming) -> Indices:
        """Return the ordinary rows that are in doubt or newly full, whatever they gained."""
        in_doubt = self.check.in_doubt(rows)
        suspects = NO_PORTS if in_doubt is None else which(in_doubt & timing.ordinary)
        if not isinstance(counter.ceiling, np.ndarray) and counter.ceiling == _NO_CEILING:
            return suspects
        if not (full := which((counter.raw == counter.ceiling) & timing.ordinary)).size:
            return suspects
        ports = ports_at(rows, full)
        was_full = self.saturated[ports] & (counter.raw[full] == self.last[ports])
        return union(suspects, full[~was_full])

    def _follow_full(self, ports: Indices, counter: Counter) -> None:
        """Count nothing where a counter is still full. Otherwise it has proved to be wider."""
        self.saturated[ports] = stuck = counter.raw == counter.ceiling
        ports, self._has_breaks = ports[stuck], True
        self._writable("change")[ports] = _SATURATED
        self._writable("span")[ports] = self._writable("delta")[ports] = np.nan

    def _count_ordinary(
        self, rows: Selection, raw: Counts, timing: CounterTiming, suspects: Indices
    ) -> Indices:
        """Count the ordinary rows' gains. Return the `suspects`, and those with a sudden gain."""
        self.at, self.owner, self.span, self.change, no_gain = timing[:5]
        has_gains = self._moved is None or self._moved.size
        self.delta = np.fmax(self.delta, no_gain) if has_gains else no_gain
        if not self._is_busy:
            differs = raw != self.last[rows]
            if timing.skipped.size:
                differs &= timing.ordinary
            if not (some := which(differs)).size:
                return suspects
            if len(some) <= _BUSY_SHARE * len(raw):
                return self._count_some(rows, raw, timing, suspects, some)
        return self._count_all(rows, raw, timing, suspects)

    def _count_some(
        self, rows: Selection, raw: Counts, timing: CounterTiming, suspects: Indices, some: Indices
    ) -> Indices:
        ports = ports_at(rows, some)
        gained = raw[some] - self.last[ports]
        if (sudden := self.check.sudden(ports, gained, self.span, timing.shortest)).size:
            suspects = union(suspects, some[sudden])
        if suspects.size:
            kept = ~is_in(some, suspects)
            ports, gained = ports[kept], gained[kept]
        if ports.size:
            delta = gained * float(self.check.scale)
            self.last[ports] += gained
            self._writable("delta")[ports] = delta
            self._writable("total")[ports] += delta
            self._note_moved(ports)
        return suspects

    def _count_all(
        self, rows: Selection, raw: Counts, timing: CounterTiming, suspects: Indices
    ) -> Indices:
        """Count every row, a block at a time. Those that are left out gain 0."""
        totals, found = self.total, []
        kept = self.delta[skipped := ports_at(rows, timing.skipped)]
        left_out = [x for x in (timing.skipped, suspects) if x.size]
        if isinstance(rows, slice) and len(raw) == self.size:
            self.total, self.delta = np.empty(self.size), np.empty(self.size, np.float32)
            self._private |= {"total", "delta"}
        else:
            totals, _ = self._writable("total"), self._writable("delta")
        for block in blocks(len(raw)):
            ports = block_of(rows, block)
            gained = raw[block] - self.last[ports]  # A fall wraps round to a huge gain.
            for each in left_out:
                gained[within(each, block)] = 0
            if (sudden := self.check.sudden(ports, gained, self.span, timing.shortest)).size:
                gained[sudden] = 0
                found.append(sudden + block.start)
            self.last[ports] += gained
            delta = gained.view(np.int64).astype(np.float64)
            if self.check.scale != 1:
                delta *= self.check.scale
            self.delta[ports] = delta
            self.total[ports] = np.add(delta, totals[ports], out=delta)
        self.delta[skipped] = kept
        self._moved = None
        self._is_busy = int(np.count_nonzero(gained)) > _BUSY_SHARE * len(gained)  # The last block.
        return union(suspects, np.concatenate(found)) if found else suspects

    def _note_moved(self, ports: Indices) -> None:
        if self._moved is not None:
            self._moved = union(self._moved, np.sort(ports))

    def _take_back(self, ports: Indices, at: Doubles, span: Floats, change: Bytes) -> None:
        """Put these ports back as they were before a batch, in which they had been ordinary."""
        self._writable("at")[ports], self._writable("change")[ports] = at[ports], change[ports]
        self._writable("span")[ports] = self._writable("delta")[ports] = span[ports]

    def _add_unusual(self, claim: Claim, source: int) -> None:
        """Add samples that may be first, reset, saturated or from another source."""
        ports, counter, at = claim
        stuck = counter.raw == counter.ceiling
        owner, was_stuck = self.owner[ports], self.saturated[ports]
        since, is_own = at - self.at[ports], owner == source
        if (own := since[is_own]).size:
            self._spacing[source] = largest(own)
        is_taken = is_own & stuck & was_stuck
        if anywhere(is_taken):
            is_taken &= counter.raw == self.last[ports]
            if (in_doubt := self.check.in_doubt(ports)) is not None:
                is_taken &= ~in_doubt
        if (rows := which(is_own ^ is_taken)).size:
            self.check.defer(claim.part(rows))
        if len(own) < len(ports):
            silent = (since > self._gap) & (~stuck | (owner == 0))  # A full counter is no stand-in.
            for other, spacing in self._spacing.items():  # A slow source is not a silent one.
                if spacing > self._gap and other != source:
                    silent &= (owner != other) | (since > GAP_INTERVALS * spacing)
            better = ~stuck & (was_stuck | (source < owner))
            is_taken |= ~is_own & (silent | better)
        if (rows := which(is_taken)).size:
            self.check.drop(ports[rows])
            self._take(*claim.part(rows), source)

    def _take(
        self,
        ports: Indices,
        counter: Counter,
        at: Doubles,
        source: int | None,
        wrapped: Bools | None = None,
    ) -> None:
        """Count readings from `source`, or else from the sources in use."""
        raw, last, last_at = counter.raw, self.last[ports], self.at[ports]
        stuck, fell, gained, span = raw == counter.ceiling, raw < last, raw - last, at - last_at
        if wrapped is not None and anywhere(wrapped):
            fell, gained = fell & ~wrapped, gained + WRAP * wrapped  # This sum wraps round too.
        counted = ~(fell | (stuck & self.saturated[ports]))
        change = (span > self._gap).view(np.uint8) + _COUNTED
        if source is not None and anywhere(is_new := self.owner[ports] != source):
            fell, counted, change[is_new] = fell & ~is_new, counted & ~is_new, _BASELINE
            self._writable("owner")[ports] = source
            self._writable("total")[ports] = np.fmax(self.total[ports], 0)
        if self._behind_until > -np.inf:
            # What a crash lost cannot be counted again across a reset, so the total starts from 0.
            self._writable("total")[ports[~counted & ~stuck & (last_at <= self._behind_until)]] = 0
        if (moved := ports[counted]).size:
            delta = gained[counted] * float(counter.scale)
            self._note_moved(moved[delta > 0])
            self._writable("total")[moved] += delta
            self._writable("delta")[moved] = np.fmax(self.delta[moved], 0) + delta
            self._writable("span")[moved] = np.fmax(self.span[moved], 0) + span[counted]
        elif not self.sampled:
            self.total = self.total.view()
        change[fell | (self.change[ports] == _RESET)] = _RESET
        change[stuck] = _SATURATED
        self._writable("change")[ports], self.saturated[ports] = change, stuck
        self.last[ports], self._writable("at")[ports] = raw, at
        self.sampled = self._has_breaks = True
