"""Adds samples up into rows, and holds those until they are written."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from fabwatch.store.history.columns import GAUGES, GRADES, since
from fabwatch.store.history.increments import MAX_STILL, Increments
from fabwatch.store.history.labels import Labels
from fabwatch.store.history.rows import Columns, Rows, locate, unknown
from fabwatch.store.history.sample import Sample
from fabwatch.store.history.settings import HistorySettings
from fabwatch.util.arrays import Bools, Floats, Indices, grown
from fabwatch.util.units import HOUR

_ROW_BYTES = 20  # On disk, with every value noisy.
_WORTH_WRITING = 12 * HOUR  # Every port's every sample is written only if this much of it fits.
_INCIDENT_SHARE = 1 / 12  # Else this share of as many ports, those with the most urgent incidents.
_USUAL_INTERVAL = 10.0
_BLOCK = 16384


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

    def of(self, identity: str) -> Columns:
        place = locate(self.labels.identities, identity)
        rows = slice(*self.places.searchsorted([place.start, place.stop]))
        return {name: values[rows].copy() for name, values in self.columns.items()}


class Recorder:
    """Each port has one open row, which takes in samples until it is closed into a chunk."""

    def __init__(self, settings: HistorySettings) -> None:
        span = min(settings.full_resolution, _WORTH_WRITING)
        affordable = settings.budget * GRADES[0].share / _ROW_BYTES
        self._rows_per_second = affordable / span if span else 0
        self._increments, self._labels = Increments(), Labels()
        self._gauges: Mapping[str, Floats] = {}
        self._open: Columns = {"since": unknown("since", 0)}
        self._incident: Bools = np.zeros(0, np.bool_)
        self._state_at = unknown("time", 0)  # When it was last known whether the port is up.
        self._gaps: deque[float] = deque(maxlen=9)  # Between the latest samples.
        self._time = -np.inf
        self.chunks: list[Chunk] = []

    def add(self, sample: Sample) -> None:
        regauged = any(x is not self._gauges.get(name) for name, x in sample.gauges.items())
        sampled = regauged or self._increments.any_sampled(sample.totals)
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

        affordable = self._rows_per_second * median_low(self._gaps or [_USUAL_INTERVAL])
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
            # Each column is let go as it is copied, or a large fabric's rows would be held twice.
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
        return [*(chunk.of(identity) for chunk in self.chunks), still_open]

    def _rows(self, ports: Indices) -> Columns:
        return {name: values[ports] for name, values in self._open.items()} | self._stamps(ports)

    def _stamps(self, ports: Indices) -> Columns:
        return {"time": np.broadcast_to(self._time, len(ports)), "incident": self._incident[ports]}

    def _accumulate(self, sample: Sample, before: float) -> None:
        now, size = sample.time, len(sample.wiring)
        up = sample.gauges["up"] if "up" in sample.gauges else unknown("up", size)
        self._state_at = grown(self._state_at, size, np.nan)
        np.copyto(self._state_at, now, where=~np.isnan(up))
        silent, gone = self._state_at < now, self._state_at < now - MAX_STILL
        silent[sample.silent_ports] = True
        for name, delta, starts in self._increments.take(now, sample.totals, up == 0, silent):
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
    def _urgent(sample: Sample, most: int) -> Bools:
        named = (port for x in sample.incidents for found in x.findings for port in found.ports)
        ports = np.fromiter(itertools.islice(named, most), np.intp)
        urgent = np.zeros(len(sample.wiring), np.bool_)
        urgent[ports] = urgent[sample.wiring.far[ports]] = True
        return urgent
