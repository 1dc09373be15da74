"""Turns a series of captures into engine steps, with the ports that each one leaves out."""

import heapq
import math
import statistics
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fabwatch.engine.detectors.link_down import Missing
from fabwatch.formats.prometheus.last_change import DownCounter, at_zero_warning
from fabwatch.model.batch import MISSING, Batch, Counter, Row, SourceInfo
from fabwatch.model.topology import Link, Node, Port, Role, Topology
from fabwatch.model.wiring import name_pattern
from fabwatch.offline.captures.identity import name_after_files, name_by_domain, unify_port_names
from fabwatch.offline.captures.input_files import Capture
from fabwatch.offline.captures.timing import CaptureScope, in_order, moments
from fabwatch.offline.inspection.contents import Contents
from fabwatch.offline.replay import Replay
from fabwatch.offline.verdict import MAY_BE_MISSING
from fabwatch.runtime.files import Warn
from fabwatch.util.arrays import Bools, Indices
from fabwatch.util.units import MINUTE, list_some, plural

_CABLING = SourceInfo("saved cabling", 1, final=True)
_INSTANT = 1e-4  # Too short to show in a time.
_LIST_EVERY_ADAPTER = ("ibstat", "ibstatus", "sysfs", "rdma-link", "rdma-statistic")

_Name = tuple[str, str]


def arrange(snapshots: Sequence[Capture], plan: Contents | None, warn: Warn) -> list[list[Capture]]:
    """Group captures into moments, with one name for each port."""
    ordered = in_order(snapshots, warn)
    name_by_domain(ordered)
    name_after_files(ordered, warn)
    for each, contents in zip(
        ordered, unify_port_names([x.contents for x in ordered], plan), strict=True
    ):
        each.contents = contents
    grouped = moments(ordered, warn)
    if len(grouped) > 1:
        _count_downs([each for moment in grouped for each in moment], warn)
    counted = [
        CaptureScope.from_capture(x)
        for x in ordered
        if x.contents.values and x.contents.values.counters
    ]
    if len(counted) > 1 and len({scope.source for scope in counted}) == len(counted):
        warn("counters are compared only between two files of one tool, and there is no such pair")
    return grouped


def _count_downs(captures: Sequence[Capture], warn: Warn) -> None:
    """Count link downs from SNMP. Where an agent keeps no record, a count of 0 proves nothing."""
    downs, batches = DownCounter(), []
    at_zero: dict[str, bool] = {}
    for each in captures:
        if (batch := each.contents.values) and (changes := each.contents.last_changes):
            each.contents.values = batch = downs.add(replace(batch, time=each.time), changes)
            batches.append((batch.ports, batch.counters["link_downs"].raw))
            zero = downs.switches_at_zero()
            at_zero |= {
                x: x in zero and at_zero.get(x, True) for x in {x.node for x in batch.ports}
            }
    if switches := sorted(name for name, is_zero in at_zero.items() if is_zero):
        warn(at_zero_warning(switches))
        caught = {
            ports[x]
            for ports, raw in batches
            for x in np.flatnonzero((raw > 0) & (raw != MISSING)).tolist()
        }
        for ports, raw in batches:
            raw[[at_zero[port.node] and port not in caught for port in ports]] = MISSING


class CaptureSeries:
    def __init__(self, grouped: list[list[Capture]], traced: Replay | None, warn: Warn) -> None:
        self._moments, self._traced = grouped, traced
        self.plan: Topology | None = None
        self._listed: dict[SourceInfo, dict[Port, None]] = {}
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
        # Assume that the cabling existed from the start, whenever it was first saved.
        self.first = Batch(_CABLING, (), self.start, topology=self._first_cabling())
        self._missing = list(missing_over_time(grouped))

    def missing_at(self, now: float) -> list[Missing]:
        taken = bisect_right(self._moments, now, key=lambda moment: moment[-1].time)
        return self._missing[taken - 1] if taken else []

    def steps(self) -> Iterator[tuple[float, list[Batch]]]:
        last, first = -math.inf, [self.first]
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


def _source(saved: Capture) -> SourceInfo:
    return SourceInfo(f"saved {saved.contents.format} {saved.contents.variant}", 1, final=True)


def as_batch(saved: Capture, source: SourceInfo, ever_listed: Iterable[Port]) -> Batch:
    """Build a capture's batch. `ever_listed` are the ports in any capture by the same tool."""
    batch = saved.contents.values or Batch(source, (), saved.time)
    # Port 0 is a switch's own, and has no link.
    own = {port: row for row, port in enumerate(batch.ports) if port.number != 0}
    ports = tuple(ever_listed if saved.contents.zeros else own)
    rows = np.array([own.get(port, -1) for port in ports], np.intp)
    counters = {name: _rows_of(counter, rows) for name, counter in batch.counters.items()}
    _fill_zeros(counters, saved.contents, ports, rows >= 0)
    gauges = {name: np.append(x, np.float32(np.nan))[rows] for name, x in batch.gauges.items()}
    details = {at: batch.details[x] for at, x in enumerate(rows.tolist()) if x in batch.details}
    return Batch(source, ports, saved.time, counters, gauges, details=details)


def _rows_of(counter: Counter, rows: Indices) -> Counter:
    """Select rows of a counter. Row -1 gives an unknown value."""
    ceiling = np.broadcast_to(np.asarray(counter.ceiling, np.uint64), counter.raw.shape)
    raw, ceiling = (np.append(each, MISSING)[rows] for each in (counter.raw, ceiling))
    return Counter(raw, counter.scale, ceiling)


def _fill_zeros(
    counters: dict[str, Counter], contents: Contents, ports: Sequence[Port], listed: Bools
) -> None:
    """Set to zero the counters that the tool omits when they are zero."""
    if not (zeros := contents.zeros):
        return
    known_zero = listed | np.array(contents.was_checked(ports), np.bool_)
    for alias in zeros.counters:
        counter = counters.get(alias.value) or Counter(np.full(len(ports), MISSING))
        counters[alias.value] = replace(
            counter, raw=np.where(known_zero & (counter.raw == MISSING), np.uint64(0), counter.raw)
        )


def vanished(moment: Sequence[Capture], links: Sequence[Link]) -> set[Port]:
    """Find the cabled ports that a switch would have listed if they were up."""
    complete = {name for each in moment for name in each.contents.complete}
    if not complete:
        return set()
    listed = {x[:2] for each in moment if each.contents.complete for x in each.contents.ports}
    ends = {port[:2]: port for link in reversed(links) for port in (link.a, link.b)}
    return {port for name, port in ends.items() if port.node in complete and name not in listed}


def cabling_over_time(grouped: Sequence[Sequence[Capture]], warn: Warn) -> Iterator[Topology]:
    """Yield the cabling at each moment. A down cable stays until an end is seen elsewhere."""
    nodes: dict[str, Node] = {}
    by_end: dict[str, Link] = {}
    lids: dict[Port, int] = {}
    guids: dict[Port, int] = {}
    topology, moved = Topology((), ()), []
    for moment in grouped:
        for contents in (each.contents for each in moment):
            lids.update(contents.lids)
            guids.update(contents.port_guids)
            nodes |= {x.name: x for x in contents.nodes if _adds_to(nodes.get(x.name), x)}
            for link in (link._replace(speed_gbps=None) for link in contents.links):
                for old in {by_end[end] for end in _ends(link) if end in by_end}:
                    moved += [f"{old.a} ↔ {old.b}"] if _ends(old) != _ends(link) else []
                    for end in _ends(old):
                        del by_end[end]
                by_end |= dict.fromkeys(_ends(link), link)
        latest = Topology(tuple(nodes.values()), tuple(dict.fromkeys(by_end.values())))
        latest = latest.with_addresses(lids, guids)
        is_same = (latest, latest.addresses) == (topology, topology.addresses)
        yield (topology := topology if is_same else latest)
    if moved:
        warn(
            f"{plural(len(moved), 'cable')} changed ends between snapshots: {list_some(moved)}."
            " With the earlier file as --topology, that counts as miswiring"
        )


def _adds_to(known: Node | None, node: Node) -> bool:
    return known is None or (known.role is None) or bool(node.chassis and not known.chassis)


def _ends(link: Link) -> set[str]:
    return {link.a.identity, link.b.identity}


def missing_over_time(moments: Sequence[Sequence[Capture]]) -> Iterator[list[Missing]]:
    """Yield each moment's missing ports: those that their tool listed before, and now omits."""
    earlier: list[tuple[CaptureScope, dict[_Name, Port]]] = []
    missing: dict[tuple[tuple[str, str], _Name], Missing] = {}
    for moment in moments:
        scopes = [
            (CaptureScope.from_capture(each), each)
            for each in moment
            if _lists_every_port(each.contents)
        ]
        listed = {(scope.source, x[:2]) for scope, each in scopes for x in each.contents.ports}
        answering = {(source, node) for source, (node, _) in listed}
        for scope, each in scopes:
            expected = _in_use(each.contents)
            for ports in (ports for old, ports in earlier if scope.repeats(old)):
                for name, port in ports.items():
                    if (key := (scope.source, name)) not in listed:
                        expected[name], before = port, missing.get(key)
                        answers = (scope.source, port.node) in answering
                        first = before or Missing(port, each.time, str(each.path), answers)
                        missing[key] = first._replace(node_answers=answers)
            earlier = [(old, ports) for old, ports in earlier if not scope.repeats(old)]
            earlier.append((scope, expected))
        missing = {key: each for key, each in missing.items() if key not in listed}
        yield list(missing.values())


def _lists_every_port(contents: Contents) -> bool:
    """Whether a port that a capture omits is missing. In a scan or a failed run, it may not be."""
    failed = any(MAY_BE_MISSING in x for x in contents.warnings) and not contents.names_hosts
    return not (contents.partial or contents.complete or failed)


def _in_use(contents: Contents) -> dict[_Name, Port]:
    """Return a capture's ports, except those that are down and containers' interfaces."""
    cabled = {link.a for link in contents.links}
    if not (values := contents.values):
        return {port[:2]: port for port in cabled}
    hosts = {node.name for node in contents.nodes if node.role is Role.HOST}
    up = values.gauges["up"].tolist() if "up" in values.gauges else [1] * len(values.ports)
    return {
        port[:2]: port
        for port, is_up in zip(values.ports, up, strict=True)
        if is_up != 0 and (port in cabled or port.node not in hosts or port.is_host_device)
    }


def unlisted_adapters(contents: Contents, links: Sequence[Link]) -> set[Port]:
    """The cabled adapters that a host's own list of its adapters lacks."""
    if contents.parts:
        listed = {port[:2] for port in contents.ports}
        absent = (port for part in contents.parts for port in unlisted_adapters(part, links))
        return {port for port in absent if port[:2] not in listed}
    # With one name only, the tool may have been asked about one adapter.
    if contents.format not in _LIST_EVERY_ADAPTER or len({x.port for x in contents.ports}) < 2:
        return set()
    listed = {port[:2] for port in contents.ports}
    kinds = {(node, name_pattern(name)) for node, name in listed}
    ends = (port for link in links for port in (link.a, link.b))
    return {x for x in ends if (x.node, name_pattern(x.port)) in kinds and x[:2] not in listed}
