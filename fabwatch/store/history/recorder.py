"""Turns snapshots into rows of history, and holds the rows until they are written."""

import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabwatch.model.incident import Incident
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port
from fabwatch.model.wiring import Wiring
from fabwatch.store.history.rows import (
    COUNTERS,
    GAUGES,
    GRADES,
    NOISY_COUNTERS,
    Columns,
    Rows,
    locate,
    since,
    unknown,
)
from fabwatch.store.history.settings import HistorySettings
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, grown
from fabwatch.util.arrow import texts, to_numpy
from fabwatch.util.units import HOUR

_MAX_STILL = 2 * HOUR  # A port that is still for longer is idle, not waiting to be read.

# Often from another source than the traffic, and a slower one.
_FEC = ("uncorrected_codewords", "corrected_codewords")
# The counters that always move on a live link, and those that are read with them.
_READ_TOGETHER = {
    ("tx_bytes", "rx_bytes"): tuple(name for name in COUNTERS if name not in _FEC),
    ("rx_bits", "corrected_bits"): _FEC,
}
# Counters that stand still for this many of a port's usual gaps between samples count as zero.
# By then, the engine has said whether the port is silent.
_GAPS_UNTIL_IDLE = 3.5

_NEEDED = frozenset(
    name for heartbeats, others in _READ_TOGETHER.items() for name in (*heartbeats, *others)
)

_GAUGE_BYTES, _COUNTER_BYTES = 11, 3  # Of a row on disk: all its gauges, and each noisy counter.
_USUAL_COUNTERS = 3
_WORTH_WRITING = 12 * HOUR  # Every port's every sample is written only if this much of it fits.
_INCIDENT_SHARE = 1 / 12  # Otherwise, ports with urgent incidents get this share of the rows.
_USUAL_INTERVAL = 10.0
_BLOCK = 16384  # Rows that are formatted or copied at a time.


class Sample(NamedTuple):
    """What history needs of a snapshot, so that the rest can be freed while this is queued."""

    time: float
    wiring: Wiring
    totals: Mapping[str, Doubles]
    gauges: Mapping[str, Floats]
    incidents: tuple[Incident, ...]
    silent_ports: Indices
    in_doubt: Mapping[str, Indices]
    age_limit: float  # Files are aged by this, which a jump of the clock does not move.

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot, age_limit: float) -> "Sample":
        totals = {name: x for name, x in snapshot.totals.items() if name in _NEEDED}
        gauges = {name: x for name, x in snapshot.gauges.items() if name in GAUGES}
        time = round(snapshot.time * 1000) / 1000  # As the files hold it.
        others = snapshot.incidents, snapshot.silent_ports, snapshot.totals_in_doubt
        return cls(time, snapshot.wiring, totals, gauges, *others, min(age_limit, time))


class _ReadTimes:
    """Infers when each port was read, from when its counters moved."""

    def __init__(self) -> None:
        self._moved_at: Doubles = np.zeros(0)
        self._emitted_at: Doubles = np.zeros(0)  # Its increments up to here have been given out.
        self._gap: Floats = np.zeros(0, np.float32)

    def update(
        self, now: float, beat: Bools, moved: Bools, silent: Bools, new: Bools
    ) -> tuple[Bools, float | Doubles]:
        """Return the ports that were not read now, and when each was last read before."""
        moved_at = self._moved_at = grown(self._moved_at, len(beat), now)
        emitted_at = self._emitted_at = grown(self._emitted_at, len(beat), now)
        gap = self._gap = grown(self._gap, len(beat), 0)
        np.copyto(moved_at, now, where=new)  # Its index may have been another port's.
        np.copyto(gap, 0, where=new)
        still = now - moved_at
        unread = ~moved & (silent | (still < np.minimum(_GAPS_UNTIL_IDLE * gap, _MAX_STILL)))
        before = np.where(beat, np.maximum(moved_at, emitted_at - _MAX_STILL), emitted_at)
        np.copyto(gap, still, where=beat)
        np.copyto(moved_at, now, where=moved)
        np.copyto(emitted_at, now, where=~unread)
        return unread, before


class Increments:
    """Turns snapshots' totals into increments, each with the time that it was counted from.

    A snapshot does not say when a port was read, so that is inferred. If no port had a sample of a
    counter, its array is the same object as before. A live link always carries some traffic, so
    when its counter stands still and then moves, the increment covers all of the still time.
    """

    def __init__(self) -> None:
        self._totals: dict[str, Doubles] = {}
        self._sampled_at: dict[str, float] = {}
        self._deferred: dict[str, dict[int, float]] = {}  # By counter and port: since when.
        self._read_times = {heartbeats: _ReadTimes() for heartbeats in _READ_TOGETHER}

    def any_sampled(self, totals: Mapping[str, Doubles]) -> bool:
        return any(total is not self._totals.get(name) for name, total in totals.items())

    def update(
        self, sample: Sample, down: Bools, silent: Bools
    ) -> Iterator[tuple[str, Floats, Doubles]]:
        """Yield each sampled counter's increments and their starts. Unread ports get NaN."""
        now, totals = sample.time, sample.totals
        for heartbeats, counters in _READ_TOGETHER.items():
            sampled = [
                name
                for name in dict.fromkeys((*heartbeats, *counters))
                if name in totals and totals[name] is not self._totals.get(name)
            ]
            if not sampled:
                continue
            new = self._never_read((*heartbeats, *counters), len(down))
            deltas = {name: self._subtract(name, totals[name]) for name in sampled}
            beat, moved = np.zeros_like(down), down & ~silent  # A down link truly carries nothing.
            for name, delta in deltas.items():
                moved |= delta > 0
                if name in heartbeats:
                    beat |= delta > 0
            unread, before = self._read_times[heartbeats].update(now, beat, moved, silent, new)
            for name, delta in deltas.items():
                last, self._sampled_at[name] = self._sampled_at.get(name), now
                if name in counters and last is not None:
                    starts = np.minimum(before, last)
                    missing = unread | np.isnan(delta)
                    self._defer(name, sample.in_doubt.get(name), starts, missing)
                    delta[missing] = starts[missing] = np.nan
                    yield name, delta, starts

    def _defer(self, name: str, in_doubt: Indices | None, starts: Doubles, missing: Bools) -> None:
        """Leave a gain that is in doubt unknown, and date it from here when it is counted."""
        deferred = self._deferred.setdefault(name, {})
        if in_doubt is not None:
            missing[in_doubt] = True
            for port in in_doubt.tolist():
                deferred.setdefault(port, starts.item(port))
        for port in [x for x in deferred if not missing[x]]:
            starts[port] = min(starts[port], deferred.pop(port))

    def _never_read(self, names: Iterable[str], ports: int) -> Bools:
        never = np.ones(ports, np.bool_)
        for name in self._totals.keys() & names:
            never[: len(self._totals[name])] &= np.isnan(self._totals[name])
        return never

    def _subtract(self, name: str, total: Doubles) -> Floats:
        old = grown(self._totals.get(name, total[:0]), len(total), np.nan)
        self._totals[name] = total
        delta: Floats = np.subtract(total, old, out=np.empty(len(total), np.float32))
        delta[delta < 0] = np.nan  # The engine has gone back to a checkpoint.
        return delta


@dataclass(frozen=True, slots=True)
class Labels:
    """Ports' identities and names, in the order in which files hold them."""

    ports: tuple[Port, ...] = ()
    sorted: Rows = field(default_factory=lambda: Rows(texts(()), texts(()), {}))
    order: Indices = field(default_factory=lambda: np.zeros(0, np.intp))  # Each one's port index.

    def updated(self, ports: tuple[Port, ...]) -> "Labels":
        """Return the labels of these ports. Only new names are formatted, since that is slow."""
        if ports is self.ports:
            return self
        same = np.zeros(len(ports), np.bool_)
        same[: len(self.ports)] = np.fromiter(map(operator.eq, ports, self.ports), np.bool_)
        if same.all():
            return Labels(ports, self.sorted, self.order)
        kept, changed = np.flatnonzero(same[self.order]), np.flatnonzero(~same)
        old = self.sorted.labelled(kept, {})
        identities, names = [old.identities], [old.names]
        for first in range(0, len(changed), _BLOCK):
            block = [ports[index] for index in changed[first : first + _BLOCK].tolist()]
            identities.append(texts(port.identity for port in block))
            names.append(texts(map(str, block)))
        every = Rows(pa.concat_arrays(identities), pa.concat_arrays(names), {})
        order = to_numpy(pc.sort_indices(every.identities), np.intp)
        indices = np.concatenate([self.order[kept], changed])
        return Labels(ports, every.labelled(order, {}), indices[order])


@dataclass(frozen=True, slots=True)
class Chunk:
    """One row for each of some ports."""

    labels: Rows
    places: Indices  # In `labels`, ascending.
    columns: Columns

    def __len__(self) -> int:
        return len(self.places)

    def blocks(self) -> Iterator[Rows]:
        for first in range(0, len(self), _BLOCK):
            rows = slice(first, first + _BLOCK)
            columns = {name: values[rows] for name, values in self.columns.items()}
            yield self.labels.labelled(self.places[rows], columns)

    def rows_of(self, identity: str) -> Columns:
        place = locate(self.labels.identities, identity)
        rows = slice(*self.places.searchsorted([place.start, place.stop]))
        return {name: values[rows].copy() for name, values in self.columns.items()}


class Recorder:
    """Adds samples to one open row per port, and closes those rows into chunks."""

    def __init__(self, settings: HistorySettings) -> None:
        span = min(settings.full_resolution, _WORTH_WRITING)
        self._bytes_per_second = settings.budget * GRADES[0].share / span if span else 0
        self._increments, self._labels = Increments(), Labels()
        self._gauges: Mapping[str, Floats] = {}
        self._open: Columns = {"since": unknown("since", 0)}
        self._incident: Bools = np.zeros(0, np.bool_)
        self._state_at = unknown("time", 0)  # When it was last known whether the port is up.
        self._gaps: deque[float] = deque(maxlen=9)  # Between the latest samples.
        self._time = -np.inf
        self.chunks: list[Chunk] = []

    def add(self, sample: Sample) -> None:
        new_gauges = any(x is not self._gauges.get(name) for name, x in sample.gauges.items())
        sampled = new_gauges or self._increments.any_sampled(sample.totals)
        if sample.time <= self._time or not sampled or not len(sample.wiring):
            return
        now, size = sample.time, len(sample.wiring)
        before = now if np.isinf(self._time) else self._time
        if now > before:
            self._gaps.append(now - before)
        self._time, self._gauges = now, sample.gauges
        self._labels = self._labels.updated(sample.wiring.ports)
        self._open = {name: grown(values, size, np.nan) for name, values in self._open.items()}
        self._accumulate(sample, before)

        noisy = max(len(sample.totals.keys() & NOISY_COUNTERS), _USUAL_COUNTERS)
        rows_per_second = self._bytes_per_second / (_GAUGE_BYTES + noisy * _COUNTER_BYTES)
        affordable = rows_per_second * median_low(self._gaps or [_USUAL_INTERVAL])
        urgent = self._urgent(sample, round(affordable * _INCIDENT_SHARE))
        self._incident = grown(self._incident, size, False) | urgent
        self.close_rows(None if size <= affordable else urgent)

    def close_rows(self, ports: Bools | None = None) -> None:
        order, due = self._labels.order, ~np.isnan(self._open["since"])
        places = np.flatnonzero((due if ports is None else due & ports)[order])
        if not places.size:
            return
        indices = order[places]
        if ports is None:
            # Each column is freed as it is copied, or a large fabric's rows would be held twice.
            counted = {name: self._open.pop(name)[indices] for name in list(self._open)}
            rows = counted | self._stamps(indices)
            self._open["since"], self._incident[:] = unknown("since", len(due)), False
        else:
            rows, self._incident[indices] = self._rows(indices), False
            for values in self._open.values():
                values[indices] = np.nan
        self.chunks.append(Chunk(self._labels.sorted, places, rows))

    def unwritten(self, identity: str) -> list[Columns]:
        indices = self._labels.order[locate(self._labels.sorted.identities, identity)]
        still_open = self._rows(indices[~np.isnan(self._open["since"][indices])])
        return [*(chunk.rows_of(identity) for chunk in self.chunks), still_open]

    def _rows(self, ports: Indices) -> Columns:
        return {name: values[ports] for name, values in self._open.items()} | self._stamps(ports)

    def _stamps(self, ports: Indices) -> Columns:
        return {"time": np.broadcast_to(self._time, len(ports)), "incident": self._incident[ports]}

    def _accumulate(self, sample: Sample, before: float) -> None:
        now, size = sample.time, len(sample.wiring)
        up = sample.gauges["up"] if "up" in sample.gauges else unknown("up", size)
        self._state_at = grown(self._state_at, size, np.nan)
        np.copyto(self._state_at, now, where=~np.isnan(up))
        silent, gone = self._state_at < now, self._state_at < now - _MAX_STILL
        silent[sample.silent_ports] = True
        for name, delta, starts in self._increments.update(sample, up == 0, silent):
            counts, first = self._column(name), self._column(since(name))
            np.fmax(counts + delta, np.fmax(counts, delta), out=counts)  # A sum that skips NaN.
            np.fmin(first, starts, out=first)
            gone &= ~(delta > 0)
        for name, values in sample.gauges.items():
            GAUGES[name](self._column(name), values, out=self._column(name))
        opened = self._open["since"]
        np.fmin(opened, before, out=opened, where=sample.wiring.current & ~gone)
        if (rowless := np.flatnonzero(np.isnan(opened))).size:
            for values in self._open.values():
                values[rowless] = np.nan

    def _column(self, name: str) -> Floats:
        if name not in self._open:
            self._open[name] = unknown(name, len(self._labels.ports))
        return self._open[name]

    @staticmethod
    def _urgent(sample: Sample, limit: int) -> Bools:
        named = (port for x in sample.incidents for found in x.findings for port in found.ports)
        ports = np.fromiter(itertools.islice(named, limit), np.intp)
        urgent = np.zeros(len(sample.wiring), np.bool_)
        urgent[ports] = urgent[sample.wiring.far[ports]] = True
        return urgent
