"""Cuts traces into the steps that a daemon would have taken."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fabwatch.model.batch import Batch
from fabwatch.model.topology import Details, Port
from fabwatch.model.trace import ModuleLog, Trace, joined
from fabwatch.offline.spacing import Spacings
from fabwatch.offline.spool import Spool, SpooledTrace
from fabwatch.offline.sweep import batches, repeats_at
from fabwatch.runtime.files import Warn
from fabwatch.util.arrays import Indices
from fabwatch.util.units import MINUTE

_MIN_INTERVAL, _LONE_SAMPLE_INTERVAL = 1.0, MINUTE
_SAME_SWEEP = 0.9  # Of an interval: the next sweep may come a little early.


def open_replay(paths: Sequence[Path], warn: Warn, more: Sequence[Trace] = ()) -> "Replay":
    """Replay trace files of any size, and `more` traces in memory. Bad files raise at once."""
    spool = Spool()
    return Replay([*(SpooledTrace(path, spool, warn) for path in paths), *more])


class Replay:
    def __init__(self, traces: Sequence[Trace | Iterable[Trace]]) -> None:
        """Each trace is either whole, or an iterable that yields its parts in time order."""
        place: dict[Port, int] = {}
        spacings = Spacings()
        self._traces: list[tuple[Iterable[Trace], Indices, float]] = []
        self.start, self.end = math.inf, -math.inf
        for parts in ([each] if isinstance(each, Trace) else each for each in traces):
            spacings.next_trace()
            start = math.inf
            for part in parts:
                spacings.add(part)
                start, self.end = min(start, part.time[0]), max(self.end, float(part.time[-1]))
            ports = [place.setdefault(port, len(place)) for port in part.ports]
            self._traces.append((parts, np.array(ports, np.intp), float(start)))
            self.start = min(self.start, float(start))
        self.ports: tuple[Port, ...] = tuple(place)
        self.interval = max(spacings.median() or _LONE_SAMPLE_INTERVAL, _MIN_INTERVAL)

    def steps(self) -> Iterator[tuple[float, list[Batch]]]:
        """Yield the steps. One ends when a port's value repeats, or an interval has passed."""
        cursors, now = [_Cursor(*each) for each in self._traces], self.start
        modules = ModuleLog(len(self.ports))
        details: Mapping[int, Details] = {}  # The same object until a module changes.
        while cursors := [cursor for cursor in cursors if cursor.next_time < math.inf]:
            first = min(cursor.next_time for cursor in cursors)
            limit = first + _SAME_SWEEP * self.interval
            ahead = [(x, x.peek(limit)) for x in cursors if x.next_time < limit]
            limit = min(limit, *(repeats_at(rows) for _, rows in ahead))
            taken = [cursor.take(rows, limit) for cursor, rows in ahead if rows.time[0] < limit]
            for rows in taken:
                if rows.modules and (changed := modules.changes(rows.port, rows.modules)):
                    details = {**details, **{port: Details(x) for port, x in changed.items()}}
            yield from ((time, []) for time in self._ticks(now, first))
            now = max(float(rows.time[-1]) for rows in taken)
            yield now, [batch for rows in taken for batch in batches(rows, self.ports, details)]

    def _ticks(self, last: float, until: float) -> Iterator[float]:
        """Yield empty steps across a gap, so that timeouts fire. In a long gap they spread out."""
        time = last
        while (time := time + max(self.interval, (time - last) / 20)) < until - self.interval / 2:
            yield time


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
        return joined([part.before(limit) for part in self._held if part.time[0] < limit])

    def take(self, peeked: Trace, limit: float) -> Trace:
        self._held = [part.since(limit) for part in self._held if part.time[-1] >= limit]
        self.next_time = float(self._held[0].time[0]) if self._held else math.inf
        return peeked.before(limit)
