"""Cuts traces into the steps that a daemon would have taken."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fabwatch.engine.ingest.claims.bounds import TRAFFIC
from fabwatch.model.batch import MISSING, Batch, Counter, SourceInfo
from fabwatch.model.topology import Details, Port
from fabwatch.model.trace import ModuleLog, Trace, joined
from fabwatch.offline.spool import Spool, SpooledTrace
from fabwatch.runtime.files import Warn
from fabwatch.util.arrays import Bools, Doubles, Indices, anywhere
from fabwatch.util.units import MINUTE, iso_time, list_some, plural

_MIN_INTERVAL, _LONE_SAMPLE_INTERVAL = 1.0, MINUTE
_SAME_SWEEP = 0.9  # Of an interval: the next sweep may come a little early.
_DIGITS = 5  # Spacings are rounded, so that there are only so many to count.
_FEW_PORTS = 1 / 8  # Fewer rows than this share of the ports are no sweep of the fabric.
_MAX_STRAYS = 256
_FAR_OFF = 10  # Intervals.
_SOURCE = SourceInfo("trace")

# Value names, each with the rows that hold it.
_Held = dict[str, Bools | slice]


class Steps(Protocol):
    """Recorded data, as the steps that a daemon would have taken."""

    ports: tuple[Port, ...]
    start: float
    end: float
    interval: float

    def steps(self) -> Iterator[tuple[float, list[Batch]]]: ...


def open_replay(paths: Sequence[Path], warn: Warn, more: Sequence[Trace] = ()) -> "Replay":
    """Replay trace files of any size, and `more` traces in memory. Bad files raise at once."""
    spool = Spool()
    replay = Replay([*(SpooledTrace(path, spool, warn) for path in paths), *more])
    if replay.strays:
        times = list_some([iso_time(time) for time in sorted(set(replay.strays))])
        warn(f"left out {plural(len(replay.strays), 'row')} dated far from all others: {times}")
    return replay


def as_final(batches: Iterable[Batch]) -> list[Batch]:
    """Mark batches as the last of their sources, so that the engine waits for no more."""
    return [replace(each, source=each.source._replace(final=True)) for each in batches]


class Replay:
    def __init__(self, traces: Sequence[Trace | Iterable[Trace]]) -> None:
        """Each trace is either whole, or an iterable that yields its parts in time order."""
        place: dict[Port, int] = {}
        spacings = Spacings()
        self._traces: list[tuple[Iterable[Trace], Indices, float]] = []
        edges, is_polled = np.zeros(0), True  # The earliest and the latest rows' times.
        for parts in ([each] if isinstance(each, Trace) else each for each in traces):
            spacings.next_trace()
            start = math.inf
            for part in parts:
                spacings.add(part)
                start = min(start, part.time[0])
                edges = _edges(np.sort(np.concatenate([edges, _edges(part.time)])))
            is_polled &= not TRAFFIC.keys().isdisjoint(part.counters)
            ports = [place.setdefault(port, len(place)) for port in part.ports]
            self._traces.append((parts, np.array(ports, np.intp), float(start)))
        self.ports: tuple[Port, ...] = tuple(place)
        self.interval = max(spacings.median() or _LONE_SAMPLE_INTERVAL, _MIN_INTERVAL)
        # A log of events may well end with a lone row. In polled counters, its clock was wrong.
        few = int(len(place) * _FEW_PORTS) * is_polled
        kept = _without_strays(edges, few, _FAR_OFF * self.interval)
        self.start, self.end = float(kept[0]), float(kept[-1])
        self.strays: list[float] = edges[(edges < self.start) | (edges > self.end)].tolist()
        self.is_one_sweep = self.end - self.start < self.interval / 2

    def steps(self) -> Iterator[tuple[float, list[Batch]]]:
        """Yield the steps. One ends when a port's value repeats, or an interval has passed."""
        cursors, now = [_Cursor(*each) for each in self._traces], self.start
        for cursor in cursors:
            if cursor.next_time < now:
                cursor.consume(cursor.peek(now), now)
        modules = ModuleLog(len(self.ports))
        details: Mapping[int, Details] = {}  # The same object until a module changes.
        while cursors := [cursor for cursor in cursors if cursor.next_time <= self.end]:
            first = min(cursor.next_time for cursor in cursors)
            limit = first + _SAME_SWEEP * self.interval
            ahead = [(x, x.peek(limit)) for x in cursors if x.next_time < limit]
            limit = min(limit, *(repeats_at(rows) for _, rows in ahead))
            taken = [cursor.consume(rows, limit) for cursor, rows in ahead if rows.time[0] < limit]
            for rows in taken:
                if rows.modules and (changed := modules.changes(rows.port, rows.modules)):
                    details = {**details, **{port: Details(x) for port, x in changed.items()}}
            yield from ((time, []) for time in self._ticks(now, first))
            now = max(float(rows.time[-1]) for rows in taken)
            found = [batch for rows in taken for batch in batches(rows, self.ports, details)]
            if all(cursor.next_time > self.end for cursor in cursors):
                found = [replace(batch, is_last=True) for batch in found]
            yield now, as_final(found) if self.is_one_sweep else found

    def _ticks(self, last: float, until: float) -> Iterator[float]:
        """Yield empty steps across a gap, so that timeouts fire. In a long gap they spread out."""
        time = last
        while (time := time + max(self.interval, (time - last) / 20)) < until - self.interval / 2:
            yield time


def _edges(times: Doubles) -> Doubles:
    """Return enough of the first and last of these times to find the strays among them."""
    keep = _MAX_STRAYS + 1
    return np.concatenate([times[:keep], times[keep:][-keep:]])


def _without_strays(times: Doubles, few: int, gap: float) -> Doubles:
    """Drop up to `few` times from each end, if more than `gap` parts them from the rest."""
    few, starts = min(few, (len(times) - 1) // 2), np.flatnonzero(np.diff(times) > gap) + 1
    first = starts[starts <= few].max(initial=0)
    return times[first : starts[starts >= len(times) - few].min(initial=len(times))]


class _Cursor:
    """The replay position in one trace. It loads parts only as they are needed."""

    def __init__(self, parts: Iterable[Trace], ports: Indices, start: float) -> None:
        self._parts, self._ports, self.next_time = iter(parts), ports, start
        self._held: list[Trace] = []

    def peek(self, limit: float) -> Trace:
        """Return the next rows before a time, without consuming them."""
        while not (self._held and self._held[-1].time[-1] >= limit):
            if (part := next(self._parts, None)) is None:
                break
            self._held.append(replace(part, port=self._ports[part.port]))
        # A part is kept whole, since cutting off its start would cost as much again.
        due = (part for part in self._held if part.time[0] < limit)
        return joined([x.rows(slice(*x.time.searchsorted((self.next_time, limit)))) for x in due])

    def consume(self, peeked: Trace, limit: float) -> Trace:
        self._held = [part for part in self._held if part.time[-1] >= limit]
        times = self._held[0].time if self._held else None
        self.next_time = math.inf if times is None else times.item(times.searchsorted(limit))
        return peeked.before(limit)


class Spacings:
    """Counts the gaps between each port's successive samples of a value."""

    def __init__(self) -> None:
        self._counts: collections.Counter[float] = collections.Counter()
        self._last: dict[str, Doubles] = {}  # For each value, by port.

    def next_trace(self) -> None:
        self._last = {}

    def add(self, part: Trace) -> None:
        """Add a part of a trace. Parts must come in time order."""
        narrow = part.port.astype(np.min_scalar_type(len(part.ports)))  # It sorts much faster.
        by_port = np.argsort(narrow, kind="stable")
        previous = np.full(len(part.time), -np.inf)
        for group, (known, names) in enumerate(part.names_by_rows()):
            for name in set(names) - self._last.keys():
                self._last[name] = np.full(len(part.ports), -np.inf)
            rows = by_port[known[by_port]]
            port, time = part.port[rows], part.time[rows]
            firsts = np.flatnonzero(np.diff(port, prepend=-1))
            ports, before, ends = port[firsts], np.roll(time, 1), time[np.roll(firsts, -1) - 1]
            before[firsts] = np.max([self._last[name][ports] for name in names], axis=0)
            previous[rows] = np.maximum(previous[rows], before) if group else before
            for name in names:
                self._last[name][ports] = ends
        spacing = part.time - previous
        spacing, counts = np.unique(
            spacing[(spacing > 1e-6) & (spacing < np.inf)], return_counts=True
        )
        scale = 10 ** (_DIGITS - np.ceil(np.log10(spacing)))
        values, firsts = np.unique(np.round(spacing * scale) / scale, return_index=True)
        counts = np.add.reduceat(counts, firsts)
        self._counts.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    def median(self) -> float | None:
        if not self._counts:
            return None
        values, counts = np.array(sorted(self._counts.items())).T
        total = self._counts.total()
        middle = np.searchsorted(counts.cumsum(), [(total - 1) // 2, total // 2], side="right")
        return float(values[middle].mean())


def repeats_at(rows: Trace) -> float:
    """Find the first time at which any port has a later second sample of a value."""
    soonest = math.inf
    if rows.time[0] < rows.time[-1] and _has_a_port_twice(rows):
        first = np.empty(rows.port.max() + 1)
        for known, _ in rows.names_by_rows():
            port, time = rows.port[known], rows.time[known]
            first[port[::-1]] = time[::-1]
            soonest = time[time > first[port]].min(initial=soonest)
    return soonest


def batches(
    rows: Trace, ports: tuple[Port, ...], details: Mapping[int, Details]
) -> Iterator[Batch]:
    if len(rows.port) == len(ports) and not anywhere(rows.port[1:] <= rows.port[:-1]):
        names = rows.names()
        counters = {name: each for name, each in rows.counters.items() if name in names}
        gauges = {name: each for name, each in rows.gauges.items() if name in names}
        yield Batch(_SOURCE, ports, rows.time, counters, gauges, details=details)
        return

    is_twice = _has_a_port_twice(rows)

    def by_port(values: Any, which: Bools | slice, unknown: Any) -> Any:
        column = np.full(len(ports), unknown, values.dtype)
        if is_twice and values.dtype == np.uint64:
            # Rows of two agents come in any order, and the lower total is the steadier choice.
            np.minimum.at(column, rows.port[which], values[which])
        else:
            column[rows.port[which]] = values[which]
        return column

    groups = _read_together(rows, len(ports)) if is_twice else None
    if not groups:
        time = by_port(rows.time, slice(None), rows.time[-1])
        groups = [(time, dict.fromkeys(rows.names(), slice(None)))]
    for time, held in groups:
        counters, gauges = {}, {}
        for name, which in held.items():
            if x := rows.counters.get(name):
                counters[name] = Counter(by_port(x.raw, which, MISSING), x.scale, x.ceiling)
            else:
                gauges[name] = by_port(rows.gauges[name], which, np.nan)
        yield Batch(_SOURCE, ports, time, counters, gauges, details=details)


def _has_a_port_twice(rows: Trace) -> bool:
    return bool(np.bincount(rows.port).max() > 1)


def _read_together(rows: Trace, ports: int) -> list[tuple[Doubles, _Held]]:
    """Group values by their sample times, since a batch has only one time for each port."""
    groups: list[tuple[Doubles, _Held]] = []
    for known, names in rows.names_by_rows():
        time = np.full(ports, np.nan)
        time[rows.port[known]] = rows.time[known]
        for shared, held in groups:
            if not (abs(shared - time) > 0).any():
                np.fmax(shared, time, out=shared)
                held |= dict.fromkeys(names, known)
                break
        else:
            groups.append((time, dict.fromkeys(names, known)))
    return [(np.nan_to_num(time, nan=np.nanmax(time)), held) for time, held in groups]
