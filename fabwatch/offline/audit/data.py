"""Builds the data for an audit, from a trace or from a single reading."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from itertools import chain

import numpy as np

from fabwatch.engine.detectors.error_runs import MEASURES
from fabwatch.engine.engine import Engine
from fabwatch.engine.routes.faults import RouteCheck, RouteFault
from fabwatch.model.batch import MISSING, Batch, Row, SourceInfo
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.incident import Incident
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedies
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.topology import Port, Topology
from fabwatch.model.wiring import Wiring
from fabwatch.offline.analysis import Analysis, run_analysis
from fabwatch.offline.replay import Steps, as_final
from fabwatch.util.arrays import Bools, Doubles
from fabwatch.util.units import MINUTE, list_some

ERRORS = tuple(measure.counter for measure in MEASURES)
_DOWNS = ("link_downs", "link_transitions")
_COUNTERS = (
    *ERRORS,
    *_DOWNS,
    "rx_bytes",
    "tx_bytes",
    "corrected_bits",
    "corrected_codewords",
    "rx_bits",
)
_INSTANT = 1e-4
_MAX_NAMES = 12

_Step = tuple[float, list[Batch]]


class Check(StrEnum):
    """The kinds in an audit's report, with the most urgent to repair first."""

    ABSENT = "absent"
    SUBNET_MANAGER = "subnet_manager"
    ROUTING = "routing"
    SHORT_OF_RAILS = "short_of_rails"
    LINK_DOWN = "link_down"
    SLOW_LINK = "slow_link"
    MISWIRED = "miswired"
    FAULT = "fault"
    RAW_BER = "raw_ber"
    ERRORS = "lifetime_errors"
    SHORT_OF_UPLINKS = "short_of_uplinks"
    DOWNS = "lifetime_downs"
    SATURATED = "saturated"


# The incident kind of each of the audit's own checks. The rest are about links that are down.
_KINDS = {
    Check.RAW_BER: Kind.LINK_ERRORS,
    Check.ERRORS: Kind.LINK_ERRORS,
    Check.DOWNS: Kind.FLAP,
    Check.SATURATED: Kind.SOURCE_DOWN,
}


def listed(names: list[str]) -> str:
    return list_some(names, _MAX_NAMES)


@dataclass(frozen=True, eq=False)
class AuditData:
    """All that an audit judges. Arrays are by port, and NaN where unknown."""

    snapshot: Snapshot
    incidents: tuple[Incident, ...]
    lifetime: Mapping[str, Doubles]  # Counters as the devices show them.
    saturated: Mapping[str, Bools]
    seconds: float | None  # The length of the period under test, if it is known.
    has_plan: bool
    busy_seconds: Doubles | None = None  # Known only if fabwatch watched that period pass.
    discovered: bool = False  # Whether a cable that is not listed is known to be absent.
    partial: bool = False  # Only the ports with something to report are listed.
    routes: RouteCheck | None = None
    route_faults: tuple[tuple[Finding, RouteFault], ...] = ()

    @property
    def watched(self) -> bool:
        return self.busy_seconds is not None

    @property
    def wiring(self) -> Wiring:
        return self.snapshot.wiring

    @cached_property
    def stuck(self) -> Bools:
        """The ports with a full counter of errors or link downs."""
        stuck: Bools = np.logical_or.reduce([self.saturated[x] for x in (*ERRORS, "link_downs")])
        return stuck

    def gauge(self, name: str) -> Doubles:
        return self.snapshot.gauges.get(name, np.full(len(self.wiring), np.nan)).astype(np.float64)

    @property
    def bit_rate(self) -> Doubles:
        own = self.gauge("speed_gbps")
        return 1e9 * np.fmax(own, np.fmax(own[self.wiring.far], self.wiring.planned_gbps))

    def under_traffic(self, rules: Rules) -> Doubles:
        """Return the seconds under traffic. Bytes prove the time that they take at line rate."""
        if self.busy_seconds is not None:
            return self.busy_seconds
        moved = np.fmax(self.lifetime["rx_bytes"], self.lifetime["tx_bytes"])
        rate = np.nan_to_num(self.bit_rate, nan=rules.link_errors.assumed_gbps * 1e9)
        seconds: Doubles = np.minimum(moved * 8 / rate, self.seconds or np.inf)
        return seconds

    def finding(
        self,
        check: Check,
        magnitude: float,
        summary: str,
        remedies: Remedies,
        nodes: tuple[str, ...] = (),
        links: tuple[int, ...] = (),
    ) -> Finding:
        """Make a finding for one of the audit's own checks, about either nodes or links."""
        return Finding(
            kind=_KINDS.get(check, Kind.LINK_DOWN),
            severity=Severity.WARNING,
            subject=Subject("node", nodes[0]) if nodes else Subject("link", links[0]),
            ports=tuple(end for link in links for end in self.wiring.ends(link)),
            began_at=self.snapshot.time,
            summary=summary,
            cause="",
            remedies=remedies,
            evidence={"check": check, "nodes": nodes},
            magnitude=magnitude,
        )


def data_from_reading(
    rules: Rules, batches: list[Batch], inputs: Inputs, seconds: float | None, partial: bool = False
) -> AuditData:
    """Build the data from one reading. `seconds` is the time since its counters were cleared."""
    discovered = not partial and any(x.topology and x.topology.links for x in batches)
    batches = [*batches, _implied_states(batches, inputs.plan if discovered else None)]
    batches = as_final(replace(batch, time=1.0) for batch in batches)
    engine = Engine(rules, MINUTE)
    analysis = run_analysis(rules, engine, [(1.0, batches)], inputs)
    recorder = _CounterRecorder(rules)
    recorder.add(batches)
    data = recorder.audit_data(engine, analysis, seconds, inputs)
    return replace(data, discovered=discovered, partial=partial)


def _implied_states(batches: list[Batch], plan: Topology | None) -> Batch:
    """Give a state to cables that have none: a discovered one is up, and a planned one is down."""
    stated = {
        key
        for batch in batches
        for row in np.flatnonzero(~np.isnan(batch.gauges.get("up", []))).tolist()
        for key in _keys(batch.ports[row])
    }
    rows = []
    for up, topology in (*((1, batch.topology) for batch in batches), (0, plan)):
        for link in topology.links if topology else ():
            if stated.isdisjoint(keys := (*_keys(link.a), *_keys(link.b))):
                stated.update(keys)
                rows += [Row(port, {}, {"up": up}) for port in (link.a, link.b)]
    return Batch.from_rows(SourceInfo("cabling"), 0, rows)


def _keys(port: Port) -> tuple[str, str]:
    return port.identity, str(port)


def data_from_trace(rules: Rules, replay: Steps, inputs: Inputs, since: float | None) -> AuditData:
    recorder, start = _CounterRecorder(rules), max(since or replay.start, replay.start)
    steps = ((now, batches) for now, batches in replay.steps() if now >= start)
    # The trace is over, so a link that is down or slow at its end gets no more time.
    end = Batch(SourceInfo("end", final=True), replay.ports, replay.end)
    engine = Engine(rules, replay.interval)
    analysis = run_analysis(
        rules,
        engine,
        chain(recorder.record_steps(steps), [(replay.end + _INSTANT, [end])]),
        inputs,
        recorder.count_traffic,
    )
    data = recorder.audit_data(engine, analysis, replay.end - start, inputs)
    return replace(data, busy_seconds=recorder.under_traffic)


@dataclass(eq=False)
class _CounterRecorder:
    """Records what the engine does not: the counters' raw values, and the time under traffic."""

    rules: Rules
    under_traffic: Doubles = field(default_factory=lambda: np.zeros(0))
    _latest: dict[tuple[str, str], Batch] = field(default_factory=dict)
    _before: Snapshot | None = None

    def record_steps(self, steps: Iterable[_Step]) -> Iterator[_Step]:
        for step in steps:
            self.add(step[1])
            yield step

    def add(self, batches: list[Batch]) -> None:
        for batch in batches:
            for name in batch.counters.keys() & _COUNTERS:
                counter, key = batch.counters[name], (batch.source.name, name)
                if earlier := self._latest.get(key):
                    raw = np.where(counter.raw == MISSING, earlier.counters[name].raw, counter.raw)
                    counter = replace(counter, raw=raw)
                self._latest[key] = replace(batch, counters={name: counter})

    def count_traffic(self, snapshot: Snapshot) -> None:
        before, self._before = self._before, snapshot
        size = len(snapshot.wiring)
        self.under_traffic = np.pad(self.under_traffic, (0, size - len(self.under_traffic)))
        if before and len(before.wiring) == size:
            seconds, busy = snapshot.time - before.time, np.zeros(size, np.bool_)
            gbps = snapshot.gauges.get("speed_gbps", snapshot.wiring.planned_gbps)
            line = np.nan_to_num(gbps, nan=self.rules.link_errors.assumed_gbps) * 1e9 / 8
            for name in {"rx_bytes", "tx_bytes"} & before.totals.keys():
                moved = snapshot.totals[name] - before.totals[name]
                busy |= moved > self.rules.impact.busy * line * seconds
            self.under_traffic += busy * seconds

    def audit_data(
        self, engine: Engine, analysis: Analysis, seconds: float | None, inputs: Inputs
    ) -> AuditData:
        wiring, has_plan = analysis.last.wiring, inputs.plan is not None
        index = {key: at for at, port in enumerate(wiring.ports) for key in _keys(port)}
        lifetime = {name: np.full(len(wiring), np.nan) for name in _COUNTERS}
        saturated = {name: np.zeros(len(wiring), np.bool_) for name in _COUNTERS}
        for (_, name), batch in self._latest.items():
            counter = batch.counters[name]
            known = counter.raw != MISSING
            rows = np.array([index[port.identity] for port in batch.ports], np.intp)[known]
            lifetime[name][rows] = counter.raw[known] * float(counter.scale)
            saturated[name][rows] = (counter.raw == counter.ceiling)[known]
        data = AuditData(analysis.last, analysis.incidents, lifetime, saturated, seconds, has_plan)
        return replace(data, routes=engine.routing.check, route_faults=engine.routing.found)
