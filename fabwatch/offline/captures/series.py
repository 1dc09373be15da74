"""Turns a series of captures into engine steps."""

import heapq
import math
import statistics
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

from fabwatch.model.batch import Batch, Row, Source
from fabwatch.model.topology import Port, Topology
from fabwatch.offline.captures.cabling import cabling_over_time, vanished
from fabwatch.offline.captures.given import Saved
from fabwatch.offline.captures.identity import tied
from fabwatch.offline.captures.missing import Missing, missing_over_time, unlisted_adapters
from fabwatch.offline.captures.nameless import name_after_files
from fabwatch.offline.captures.timing import Scope, in_order, moments
from fabwatch.offline.captures.values import as_batch
from fabwatch.offline.inspection.contents import Contents
from fabwatch.offline.replay import Replay
from fabwatch.runtime.files import Warn
from fabwatch.util.units import MINUTE

SOURCE_PREFIX = "saved "
_CABLING = Source(f"{SOURCE_PREFIX}cabling", 1)
_INSTANT = 1e-4  # Too short to show in a time.


def arrange(snapshots: Sequence[Saved], plan: Contents | None, warn: Warn) -> list[list[Saved]]:
    """Group captures into moments, with one name for each port."""
    ordered = in_order(snapshots, warn)
    name_after_files(ordered, warn)
    for each, contents in zip(ordered, tied([x.contents for x in ordered], plan), strict=True):
        each.contents = contents
    grouped = moments(ordered, warn)
    counted = [Scope.of(x) for x in ordered if x.contents.values and x.contents.values.counters]
    if len(counted) > 1 and len({scope.source for scope in counted}) == len(counted):
        warn("counters are compared only between two files of one tool, and there is no such pair")
    return grouped


class Series:
    def __init__(self, grouped: list[list[Saved]], traced: Replay | None, warn: Warn) -> None:
        self._moments, self._traced = grouped, traced
        self.plan: Topology | None = None
        self._listed: dict[Source, dict[Port, None]] = {}
        for each in (each for moment in grouped for each in moment):
            ports = (port for port in each.contents.ports if port.number != 0)
            self._listed.setdefault(_source(each), {}).update(dict.fromkeys(ports))
        saved = [port for ports in self._listed.values() for port in ports]
        self.ports = tuple(dict.fromkeys((*saved, *(traced.ports if traced else ()))))
        times = [moment[-1].time for moment in grouped]
        gaps = [later - earlier for earlier, later in pairwise(times)]
        self.interval = traced.interval if traced else max(statistics.median(gaps or [MINUTE]), 1)
        times += [traced.start, traced.end] if traced else []
        self.start, self.end = min(times), max(times)
        self._cabling = list(cabling_over_time(grouped, warn))
        self._missing = list(missing_over_time(grouped))

    def missing_at(self, now: float) -> list[Missing]:
        taken = bisect_right(self._moments, now, key=lambda moment: moment[-1].time)
        return self._missing[taken - 1] if taken else []

    def steps(self) -> Iterator[tuple[float, list[Batch]]]:
        last = -math.inf
        # Assume that the cabling existed from the start, whenever it was first saved.
        first = [Batch(_CABLING, (), self.start, topology=self._first_cabling())]
        traced = self._traced.steps() if self._traced else ()
        for now, batches in heapq.merge(self._own_steps(), traced, key=lambda step: step[0]):
            last = max(now, last + _INSTANT)
            yield last, [*batches, *first]
            first = []

    def _first_cabling(self) -> Topology:
        return next((each for each in self._cabling if each.links), self._cabling[0])

    def _own_steps(self) -> Iterator[tuple[float, list[Batch]]]:
        for moment, topology in zip(self._moments, self._cabling, strict=True):
            now = moment[-1].time
            batches = [
                as_batch(each, _source(each), self._listed[_source(each)]) for each in moment
            ]
            links = (*topology.links, *(self.plan.links if self.plan else ()))
            down = [Row(port, {}, {"up": 0}) for port in vanished(moment, links)]
            gone = {each.port[:2]: each.port for each in self.missing_at(now)}
            unlisted = {x for each in moment for x in unlisted_adapters(each.contents, links)}
            down += [Row(port, {}, {"up": 0}) for port in unlisted if port[:2] not in gone]
            # The engine forgets a port that nothing has mentioned for a day.
            down += [Row(port, {}, {"enabled": 1}) for port in gone.values()]
            cabling = topology if topology.links else self._first_cabling()
            yield now, [*batches, Batch.from_rows(_CABLING, now, down, cabling)]
            yield now, []  # The engine judges a link down only in the step after it sees it.


def _source(saved: Saved) -> Source:
    return Source(f"{SOURCE_PREFIX}{saved.contents.format} {saved.contents.variant}", 1)
