"""Replays log lines at their own times, alone or among the steps of traces and snapshots."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Protocol

from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.topology import Port
from fabwatch.offline.logs.clocks import BOOT, Timeline
from fabwatch.util.units import MINUTE

INTERVAL = 10.0

_SOURCE = SourceInfo("saved logs")
_MAX_STEPS = 500  # With lines in them. A log that would need more gets wider steps.
_SETTLE = 1.5 * MINUTE  # After the last line, for the engine to judge what it waits on.
_INSTANT = 1e-3

_Step = tuple[float, list[Batch]]


class Steps(Protocol):
    """Recorded data, as the steps that a daemon would have taken."""

    ports: tuple[Port, ...]
    start: float
    end: float
    interval: float

    def steps(self) -> Iterator[_Step]: ...


class LogSteps:
    def __init__(
        self,
        timeline: Timeline,
        cabling: Sequence[Batch] = (),
        counted: Steps | None = None,
        traced: Steps | None = None,
    ) -> None:
        """`counted` is every trace and snapshot, and `traced` the traces among them."""
        self._lines, self._cabling, self._counted = timeline.lines, cabling, counted
        self._times = [line.time or 0 for line in timeline.lines]
        self._traced = (traced.start, traced.end) if traced else (math.inf, math.inf)
        self.ports: tuple[Port, ...] = counted.ports if counted else ()
        self.interval = counted.interval if counted else INTERVAL
        edges = [counted.start, counted.end] if counted else [timeline.end] * bool(timeline.end)
        edges += self._times[:1] + self._times[-1:]
        self.start, self.end = min(edges, default=BOOT), max(edges, default=BOOT)

    def steps(self) -> Iterator[_Step]:
        first, last = self._traced  # A trace's steps are close enough to carry the lines too.
        own = ((time, list[Batch]()) for time in self._step_times() if not first <= time <= last)
        counted = self._counted.steps() if self._counted else ()
        sent, before, more = 0, -math.inf, list(self._cabling)
        for time, batches in heapq.merge(counted, own, key=lambda step: step[0]):
            if time > before:
                due, before = bisect_right(self._times, time, sent), time
                more += [Batch(_SOURCE, (), time, lines=self._lines[sent:due])] * (due > sent)
                yield time, [*batches, *more]
                sent, more = due, []

    def _step_times(self) -> Iterator[float]:
        width = INTERVAL
        while len(groups := {time // width: time for time in self._times}) > _MAX_STEPS:
            width *= 2
        times = list(groups.values())
        end = self.end if self._counted else max(self.end, max(times, default=0) + _SETTLE)
        for time, until in zip(times, [*times[1:], end], strict=False):
            yield time
            # Timeouts need steps between lines, and they are the further apart the longer they are.
            wait = width
            while time + wait < until - _INSTANT:
                yield time + wait
                wait *= 2
        yield end
