"""Replays log lines at their own times, alone or among the steps of traces and snapshots."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.log_line import LineType
from fabwatch.model.topology import Port
from fabwatch.offline.logs.clocks import BOOT, Timeline
from fabwatch.offline.replay import Steps
from fabwatch.util.units import HOUR, MINUTE

_INTERVAL = 10.0
# A log may be full of these, and they start no timeout, so they need no step of their own.
_EVIDENCE = {
    *(LineType.LINK_CHANGED, LineType.LINK_ERROR, LineType.NO_ANSWER, LineType.NO_ROUTE),
    *(LineType.PCIE_ERROR, LineType.PCIE_POWER, LineType.PCIE_SLOW, LineType.NVLINK_ERROR),
    *(LineType.ROUTES_CONFIGURED, LineType.PORT_DISCOVERED, LineType.MODULE_PLUGGED),
}

_SOURCE = SourceInfo("saved logs")
_MAX_STEPS = 1000  # With lines in them. A log that would need more gets wider steps.
_MAX_WIDTH = 6 * HOUR  # The engine ignores a line that is a day old.
_SETTLE = 1.5 * MINUTE  # After the last line, for the engine to judge what it waits on.
_INSTANT = 1e-3

_Step = tuple[float, list[Batch]]


class LogSteps:
    def __init__(
        self,
        timeline: Timeline,
        cabling: Sequence[Batch] = (),
        counted: Steps | None = None,
        traced: Steps | None = None,
    ) -> None:
        """Merge the lines with `counted`, all traces and snapshots. `traced` is the traces."""
        self._lines, self._cabling, self._counted = timeline.lines, cabling, counted
        self._times = [line.time or 0 for line in timeline.lines]
        self._traced = (traced.start, traced.end) if traced else (math.inf, math.inf)
        self.ports: tuple[Port, ...] = counted.ports if counted else ()
        self.interval = counted.interval if counted else _INTERVAL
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

    def _step_times(self) -> list[float]:
        times = [x.time or 0 for x in self._lines if x.type not in _EVIDENCE]
        width = _INTERVAL
        while len(lasts := _last_in_each(times, width)) > _MAX_STEPS and 2 * width <= _MAX_WIDTH:
            width *= 2
        end = self.end if self._counted else max(self.end, max(times, default=0) + _SETTLE)
        steps = {*lasts, *_last_in_each(self._times, _MAX_WIDTH), end}
        for time in lasts:
            following = bisect_right(times, time)
            until, wait = times[following] if following < len(times) else end, width
            # Timeouts need steps between lines, which may be further apart the longer the wait.
            while time + wait < until:
                steps |= {time + wait, until - _INSTANT}
                wait *= 2
        return sorted(steps)


def _last_in_each(times: Sequence[float], width: float) -> list[float]:
    return list({time // width: time for time in times}.values())
