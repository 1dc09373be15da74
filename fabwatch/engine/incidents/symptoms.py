"""Puts each symptom under the fault that explains it in place and time, as evidence."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.incidents.clusters import OUTAGES, sample_slack
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import Indices
from fabwatch.util.units import MINUTE


class _Reach(Flag):
    """Where a symptom can show, other than on its cause's own links."""

    HOST = auto()  # On another link of the same host.
    TRUNKS = auto()  # On a trunk of a switch that the cause touches.
    PARALLEL = auto()  # The same, but only if the cause is on a trunk too.
    SWITCH = auto()  # On any port of such a switch.
    JOB = auto()  # Anywhere in a job that needs the cause's links, or below a faulty trunk.


# Each symptom's reach, and the other symptoms that can cause it. Those are listed before it.
_SYMPTOMS: dict[Kind, tuple[_Reach, tuple[Kind, ...]]] = {
    Kind.IDLE_RAIL: (_Reach.HOST, ()),
    Kind.CONGESTION: (_Reach.HOST | _Reach.PARALLEL, (Kind.IDLE_RAIL,)),
    Kind.ROUTING: (_Reach.SWITCH | _Reach.JOB, ()),
    Kind.DISCARDS: (_Reach.TRUNKS, (Kind.CONGESTION,)),
    Kind.RETRANSMITS: (_Reach.JOB, (Kind.CONGESTION, Kind.ROUTING, Kind.DISCARDS)),
    Kind.IMBALANCE: (_Reach.TRUNKS, ()),
}
_CAUSING = {cause for _, causes in _SYMPTOMS.values() for cause in causes}

_Key = tuple[Subject, Kind]


@dataclass(slots=True)
class _Cause:
    subject: Subject
    kind: Kind
    ports: tuple[int, ...]  # With those that it stalls.
    began_at: float
    felt_by: float  # The latest that its symptoms can begin, away from its own links.
    until: float  # The latest that it can have harmed traffic.
    seen_at: float
    warns: bool = False

    @property
    def key(self) -> _Key:
        return self.subject, self.kind


class _Verdict(NamedTuple):
    cause: _Key | None  # None if the symptom has an incident of its own.
    last_seen_at: float


class Symptoms(Part):
    """Remembers causes for a while, since a symptom can be found after its cause has ended."""

    def __init__(self, rules: Rules) -> None:
        self._rule, self._keep_for = rules.shared, rules.incident.reopen_within
        self._longest_reboot = rules.node_down.longest_reboot
        self._causes: dict[_Key, _Cause] = {}
        self._earlier: list[_Cause] = []  # Those that have ended.
        self._verdicts: dict[_Key, _Verdict] = {}  # By symptom.
        self._evidence: list[Finding] = []  # This step's explained symptoms.

    def sync_state(self, codec: StateCodec) -> None:
        causes = codec.rows("causes", _Cause, self._causes.values())
        self._causes = {each.key: each for each in causes}
        self._earlier = list(codec.rows("earlier", _Cause, self._earlier))
        self._verdicts = codec.pairs("verdicts", _Key, _Verdict, self._verdicts)

    def erase(self, ports: Indices) -> None:
        gone = set(ports.tolist())
        self._earlier = [each for each in self._earlier if gone.isdisjoint(each.ports)]

    def take_explained(self, step: Step, findings: Iterable[Finding]) -> list[Finding]:
        """Return the findings without the symptoms that another explains."""
        others, symptoms = list[Finding](), dict[Kind, list[Finding]]()
        for finding in findings:
            if finding.kind.traits.symptom:
                symptoms.setdefault(finding.kind, []).append(finding)
            else:
                others.append(finding)
                if _harms_traffic(finding):
                    self._record(step, finding)
        known, self._verdicts, self._evidence = self._verdicts, {}, []
        for kind in (each for each in _SYMPTOMS if each in symptoms):
            search = _Search(step, kind, [*self._causes.values(), *self._earlier])
            for symptom in symptoms[kind]:
                key = symptom.subject, kind
                cause = self._cause_of(step, symptom, search, known.get(key))
                self._verdicts[key] = _Verdict(cause, symptom.last_seen_at or step.now)
                (self._evidence if cause else others).append(symptom)
                if kind in _CAUSING and symptom.severity is not Severity.INFO:
                    self._record(step, symptom)
        ended = [key for key, each in self._causes.items() if each.seen_at != step.now]
        self._earlier += map(self._causes.pop, ended)
        while self._earlier and step.now - self._earlier[0].seen_at > self._keep_for:
            del self._earlier[0]
        return others

    def add_evidence(self, findings: list[Finding]) -> list[Finding]:
        """Put the explained symptoms under the subjects that their causes have now."""
        if not self._evidence:
            return findings
        owners = {(x.subject, x.kind): y for y in findings for x in y.members or (y,)}
        under: dict[_Key, list[Finding]] = {}
        added = []
        for symptom in self._evidence:
            key = symptom.subject, symptom.kind
            while (verdict := self._verdicts.get(key)) and verdict.cause:
                key = verdict.cause
            if owner := owners.get(key):
                if owner.subject == symptom.subject and owner.severity is not Severity.INFO:
                    added.append(symptom)
                else:
                    under.setdefault((owner.subject, symptom.kind), []).append(symptom)
        return [*findings, *added, *(_as_evidence(x[0], each) for x, each in under.items())]

    def _record(self, step: Step, finding: Finding) -> None:
        key, until = (finding.subject, finding.kind), finding.last_seen_at or step.now
        cause = self._causes.get(key)
        if cause is None:
            cause = self._causes[key] = _Cause(*key, (), finding.began_at, step.now, 0, 0)
        cause.warns = finding.severity is not Severity.INFO
        if finding.kind is Kind.FLAP:
            until = cause.felt_by = step.down_log.disturbed_at.item(finding.ports[0])
            if cause.warns:  # It is expected to go down again.
                until += 2 * (until - finding.began_at) / max(finding.evidence.get("downs", 1), 1)
        cause.ports = finding.ports + finding.affected_ports
        cause.began_at = min(cause.began_at, finding.began_at)
        cause.until, cause.seen_at = until, step.now

    def _cause_of(
        self, step: Step, symptom: Finding, search: "_Search", known: _Verdict | None
    ) -> _Key | None:
        """Return the cause of a symptom's latest sample, if its first had a cause too."""
        began, last = symptom.began_at, symptom.last_seen_at or step.now
        if known and known.cause and known.last_seen_at == last:
            return known.cause
        slack = sample_slack(self._rule, step, symptom) + MINUTE  # Rates are judged by the minute.
        begin_within = max(self._rule.symptoms_begin_within, slack)
        end_within = max(self._rule.symptoms_end_within, slack)
        # Their detectors excuse these after an outage, for as long as a reboot takes.
        excused = self._longest_reboot * (symptom.kind in (Kind.RETRANSMITS, Kind.ROUTING))

        def covers(cause: _Cause, time: float, is_own: bool, margin: float) -> bool:
            # A cause that lasts for days must not hide every later fault of the same job.
            felt_by = cause.felt_by + excused * (cause.kind in OUTAGES)
            latest = cause.until if is_own else min(cause.until, felt_by)
            return cause.began_at - slack <= time <= latest + margin

        same = self._causes.get(known.cause) if known and known.cause else None
        if same and covers(same, last, True, end_within):
            return same.key
        near = search.near(symptom)
        firsts = [cause for cause, is_own in near if covers(cause, began, is_own, begin_within)]
        found = [cause for cause in firsts if covers(cause, last, True, end_within)]
        if known and not known.cause:  # It has paged, so a passing cause must not end its incident.
            found = [each for each in found if each.warns and each.seen_at == step.now]
        elif firsts or known:  # A symptom that comes and goes may have another cause each time.
            found += [cause for cause, is_own in near if covers(cause, last, is_own, end_within)]
        return max(found, key=lambda each: (each.seen_at, each.warns)).key if found else None


class _Search:
    """Finds the causes that are near enough to a symptom of one kind."""

    def __init__(self, step: Step, kind: Kind, causes: list[_Cause]) -> None:
        self._step, self._causes = step, causes
        self._reach, self._by_symptoms = _SYMPTOMS[kind]
        self._at: dict[tuple[str, object], list[_Cause]] | None = None

    def near(self, symptom: Finding) -> list[tuple[_Cause, bool]]:
        """Return each cause in reach, and whether it is on the symptom's own link."""
        if self._at is None:
            self._at = {}
            for cause in self._causes:
                if not cause.kind.traits.symptom or cause.kind in self._by_symptoms:
                    for place in set(self._places_of(cause)):
                        self._at.setdefault(place, []).append(cause)
        places = dict.fromkeys(self._places_around(symptom))
        return [(x, place[0] == "link") for place in places for x in self._at.get(place, ())]

    def _places_of(self, cause: _Cause) -> Iterator[tuple[str, object]]:
        wiring, placement = self._step.wiring, self._step.placement
        for port in (each for each in cause.ports if each < len(wiring)):
            link, node = wiring.link_of.item(port), wiring.node_of.item(port)
            yield from (("link", link), ("node", node))
            if not wiring.reaches_host(port):
                yield from (("trunk", node), ("fabric", None))
            yield from (("job", job) for job in placement.traffic.crossing(link))
            is_unplaced = wiring.peer[port] == NO_PEER and not wiring.on_host[port]
            if is_unplaced:
                yield "unplaced", None
            if is_unplaced or not placement.knows_jobs:
                yield "job", None

    def _places_around(self, symptom: Finding) -> Iterator[tuple[str, object]]:
        wiring, traffic, reach = self._step.wiring, self._step.placement.traffic, self._reach
        scope, name = symptom.subject
        if scope == "fabric":
            yield "fabric", None
        elif scope == "job":
            yield from (("job", job) for job in traffic.jobs if job.job.name == name)
        for port in symptom.ports:
            link, node = wiring.link_of.item(port), wiring.node_of.item(port)
            is_trunk = not wiring.reaches_host(port)
            yield "link", link
            if wiring.on_host[port]:
                yield from [("node", node)] * (_Reach.HOST in reach)
            elif _Reach.SWITCH in reach or (is_trunk and _Reach.TRUNKS in reach):
                yield "node", node
                yield from [("unplaced", None)] * (wiring.peer.item(port) == NO_PEER)
            elif _Reach.JOB in reach or (is_trunk and _Reach.PARALLEL in reach):
                yield "trunk", node
        for port in (symptom.ports or symptom.affected_ports) if _Reach.JOB in reach else ():
            jobs = traffic.crossing(wiring.link_of.item(port))
            yield from (("job", job) for job in (None, *jobs))


def _harms_traffic(finding: Finding) -> bool:
    """A reboot or a single down is only `info`, and loses packets all the same."""
    kind = finding.kind
    if kind is Kind.NODE_DOWN or kind.traits.drops_link:
        return bool(finding.ports)
    return kind.traits.hurts_traffic and finding.severity is not Severity.INFO


def _as_evidence(subject: Subject, symptoms: list[Finding]) -> Finding:
    first = symptoms[0]
    ports = (port for each in symptoms for port in (*each.ports, *each.affected_ports))
    return Finding(
        kind=first.kind,
        severity=Severity.INFO,
        subject=subject,
        ports=(),
        affected_ports=tuple(dict.fromkeys(ports)),
        began_at=min(each.began_at for each in symptoms),
        summary=first.summary,
        cause="It is a symptom of this incident's fault.",
        remedies=(),
        evidence={**first.evidence, "symptoms": len(symptoms), "example": first.summary},
        members=tuple(symptoms),
    )
