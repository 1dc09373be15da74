"""Cuts traces into the steps that a daemon would have taken."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fabwatch.formats.trace import Trace
from fabwatch.model.arrays import Bools, Doubles, Indices
from fabwatch.model.batch import MISSING, Batch, Source
from fabwatch.model.topology import Port
from fabwatch.model.units import MINUTE

_SOURCE = Source("trace")
_SHORTEST_INTERVAL, _LONE_SAMPLE_INTERVAL = 1.0, MINUTE
_SAME_SWEEP = 0.9  # Of an interval: the next sweep may come a little early.


class Replay:
    def __init__(self, traces: Sequence[Trace]) -> None:
        self.ports: tuple[Port, ...] = tuple({port: None for each in traces for port in each.ports})
        place = {port: index for index, port in enumerate(self.ports)}
        self._streams = [
            _Stream(
                trace, np.array([place[port] for port in trace.ports], np.intp)[trace.port], *group
            )
            for trace in traces
            for group in _columns_by_rows(trace)
        ]
        spacings = np.concatenate([stream.spacings() for stream in self._streams] or [np.zeros(0)])
        median = float(np.median(spacings)) if spacings.size else _LONE_SAMPLE_INTERVAL
        self.interval = max(median, _SHORTEST_INTERVAL)
        named = {
            port: part
            for trace in traces
            for port, part in zip(trace.ports, trace.parts or (), strict=False)
            if part
        }
        self._parts = tuple(map(named.get, self.ports)) if named else None
        self.start = min(float(each.time[0]) for each in traces)
        self.end = max(float(each.time[-1]) for each in traces)

    def steps(self) -> Iterator[tuple[float, list[Batch]]]:
        """A step closes when a port's value repeats or an interval has passed."""
        streams, now = self._streams, self.start
        while streams := [stream for stream in streams if not stream.done]:
            first = min(stream.next_time for stream in streams)
            yield from ((time, []) for time in self._ticks(now, first))
            limit = min(
                stream.repeats_at(first + _SAME_SWEEP * self.interval) for stream in streams
            )
            taken = [
                stream.take(limit, self.ports) for stream in streams if stream.next_time < limit
            ]
            now = max(time for time, _ in taken)
            yield now, [replace(batch, parts=self._parts) for _, batch in taken]

    def _ticks(self, last: float, until: float) -> Iterator[float]:
        """Silence raises and clears things too. In a long one, ticks grow further apart."""
        time = last
        while (time := time + max(self.interval, (time - last) / 20)) < until - self.interval / 2:
            yield time


def _columns_by_rows(trace: Trace) -> list[tuple[Bools, list[str]]]:
    """Columns that share rows travel together. One port's values may be spread over many rows."""
    groups: list[tuple[Bools, list[str]]] = []
    for name in (*trace.counters, *trace.gauges):
        known = trace.known(name)
        for rows, names in groups:
            # Cells are often empty here and there, which does not make them a stream of their own.
            if np.count_nonzero(rows & known) > 0.9 * np.count_nonzero(rows | known):
                rows |= known
                names.append(name)
                break
        else:
            groups += [(known, [name])] if known.any() else []
    return groups


class _Stream:
    """The rows of a trace that hold one group of columns."""

    def __init__(self, trace: Trace, port: Indices, held: Bools, names: list[str]) -> None:
        self._trace, self._names = trace, names
        self._rows = np.flatnonzero(held)
        self._time, self._port = trace.time[self._rows], port[self._rows]
        narrow = self._port.astype(np.min_scalar_type(self._port.max()))  # It sorts much faster.
        by_port = np.argsort(narrow, kind="stable")
        same = self._port[by_port[1:]] == self._port[by_port[:-1]]
        self._previous = np.full(len(self._rows), -1, np.intp)  # The same port's last row.
        self._previous[by_port[1:][same]] = by_port[:-1][same]
        # A row that repeats a port's time is merged into the same sample.
        self._repeats = (self._previous >= 0) & (self._time > self._time[self._previous])
        self._next = 0

    @property
    def done(self) -> bool:
        return self._next == len(self._rows)

    @property
    def next_time(self) -> float:
        return float(self._time[self._next])

    def spacings(self) -> Doubles:
        return (self._time - self._time[self._previous])[self._repeats]

    def repeats_at(self, limit: float) -> float:
        """The time, up to `limit`, at which some port would have its second sample."""
        window = slice(self._next, int(np.searchsorted(self._time, limit)))
        again = self._repeats[window] & (self._previous[window] >= self._next)
        return float(self._time[window][again.argmax()]) if again.any() else limit

    def take(self, limit: float, ports: tuple[Port, ...]) -> tuple[float, Batch]:
        window = slice(self._next, int(np.searchsorted(self._time, limit)))
        self._next = window.stop
        rows, port, times = self._rows[window], self._port[window], self._time[window]
        time = np.full(len(ports), times[-1])
        time[port] = times
        counters, gauges = {}, {}
        for name in self._names:
            if counter := self._trace.counters.get(name):
                raw, cells = np.full(len(ports), MISSING), counter.raw[rows]
                raw[port[cells != MISSING]] = cells[cells != MISSING]
                counters[name] = replace(counter, raw=raw)
            else:
                gauges[name] = np.full(len(ports), np.nan, np.float32)
                values = self._trace.gauges[name][rows]
                gauges[name][port[~np.isnan(values)]] = values[~np.isnan(values)]
        return float(times[-1]), Batch(_SOURCE, ports, time, counters, gauges)
