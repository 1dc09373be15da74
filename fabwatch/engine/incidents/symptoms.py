"""Puts each symptom under the fault that explains it in place and time, as evidence."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.detectors.congestion.roots import Root
from fabwatch.engine.detectors.source_down import SILENT_NODES
from fabwatch.engine.incidents.clusters import OUTAGES, sample_slack
from fabwatch.engine.incidents.reach import CAUSING, SYMPTOMS, Cause, Search
from fabwatch.engine.step import Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Indices
from fabwatch.util.records import replace
from fabwatch.util.units import MINUTE

_Key = tuple[Subject, Kind]
_FULL_LINKS = Root.INCAST, Root.HASH_COLLISION, Root.OVERSUBSCRIBED
_HOST_PAUSES = Root.PAUSE_STORM, Root.SLOW_RECEIVER  # They differ only in degree.


class _Verdict(NamedTuple):
    cause: _Key | None  # None if the symptom has an incident of its own.
    last_seen_at: float
    paged_at: float | None = None


class Symptoms(Part):
    """Remembers causes for a while, since a symptom can be found after its cause has ended."""

    def __init__(self, rules: Rules) -> None:
        self._rule, self._keep_for = rules.shared, rules.incident.reopen_within
        self._longest_reboot = rules.node_down.longest_reboot
        self._causes: dict[_Key, Cause] = {}
        self._earlier: list[Cause] = []  # Those that have ended.
        self._verdicts: dict[_Key, _Verdict] = {}  # By symptom.
        self._evidence: list[Finding] = []  # This step's explained symptoms.
        self._wrong_routes: list[Finding] = []  # This step's. They are never grouped as links are.
        self._storms: dict[Subject, Finding] = {}  # Recent pause storms, as they last showed.

    def sync_state(self, codec: StateCodec) -> None:
        causes = codec.rows("causes", Cause, self._causes.values())
        self._causes = {each.key: each for each in causes}
        self._earlier = list(codec.rows("earlier", Cause, self._earlier))
        self._verdicts = codec.pairs("verdicts", _Key, _Verdict, self._verdicts)
        self._storms = codec.pairs("storms", Subject, Finding, self._storms)

    def erase(self, ports: Indices) -> None:
        gone = set(ports.tolist())
        self._earlier = [each for each in self._earlier if gone.isdisjoint(each.ports)]
        self._storms = {x: y for x, y in self._storms.items() if gone.isdisjoint(y.ports)}

    def take_explained(self, step: Step, findings: Iterable[Finding]) -> list[Finding]:
        """Return the findings without the symptoms that another explains."""
        others, symptoms = list[Finding](), dict[Kind, list[Finding]]()
        self._wrong_routes = []
        for finding in findings:
            if finding.is_in_tables:
                self._wrong_routes.append(finding)
                if finding.cut_off:
                    self._record(step, finding)
            elif finding.kind.traits.symptom:
                symptoms.setdefault(finding.kind, []).append(finding)
            else:
                others.append(finding)
                if _harms_traffic(finding):
                    self._record(step, finding)
        known, self._verdicts, self._evidence = self._verdicts, {}, []
        self._take_storms(step, symptoms.get(Kind.CONGESTION, []), others)
        blackholes = {(x.subject, x.kind) for x in self._wrong_routes if x.cut_off}
        if blackholes:
            others = self._take_silence(step, others)
        for kind in (each for each in SYMPTOMS if each in symptoms):
            causes = [*self._causes.values(), *self._earlier]
            search = Search(step, symptoms[kind], causes, self._rule.cause_found_within)
            for symptom in symptoms[kind]:
                key = symptom.subject, kind
                if key in blackholes:  # Relay errors on the very link.
                    self._evidence.append(replace(symptom, severity=Severity.INFO))
                if key in self._verdicts or key in blackholes:
                    continue
                cause = self._cause_of(step, symptom, search, known.get(key))
                if cause and self._first_cause(cause) == key:  # Two cannot explain each other.
                    cause = None
                if cause or symptom.severity is not Severity.INFO:
                    paged_at = None if cause else (key in known and known[key].paged_at) or step.now
                    last = symptom.last_seen_at or step.now
                    self._verdicts[key] = _Verdict(cause, last, paged_at)
                (self._evidence if cause else others).append(symptom)
                if kind in CAUSING and symptom.severity is not Severity.INFO:
                    self._record(step, symptom)
        ended = [key for key, each in self._causes.items() if each.seen_at != step.now]
        self._earlier += map(self._causes.pop, ended)
        while self._earlier and step.now - self._earlier[0].seen_at > self._keep_for:
            del self._earlier[0]
        return others

    def add_evidence(self, findings: list[Finding]) -> list[Finding]:
        """Put the explained symptoms under the subjects that their causes have now."""
        if self._wrong_routes:
            findings = [*findings, *_with_their_outages(self._wrong_routes, findings)]
        if not self._evidence:
            return findings
        owners = {(x.subject, x.kind): y for y in findings for x in y.members or (y,)}
        under: dict[_Key, list[Finding]] = {}
        added = []
        for symptom in self._evidence:
            if owner := owners.get(self._first_cause((symptom.subject, symptom.kind))):
                if owner.subject == symptom.subject and owner.severity is not Severity.INFO:
                    added.append(symptom)
                else:
                    under.setdefault((owner.subject, symptom.kind), []).append(symptom)
        return [*findings, *added, *(_as_evidence(x[0], each) for x, each in under.items())]

    def _take_silence(self, step: Step, faults: list[Finding]) -> list[Finding]:
        """Put nodes that stopped answering under the wrong routes that lose the queries too."""
        for silence in (x for x in faults if x.subject == SILENT_NODES):
            within = self._rule.symptoms_begin_within + sample_slack(self._rule, step, silence)
            for cause in (x for x in self._wrong_routes if x.cut_off):
                if abs(cause.began_at - silence.began_at) <= within:
                    verdict = _Verdict((cause.subject, cause.kind), step.now)
                    self._verdicts[silence.subject, silence.kind] = verdict
                    self._evidence.append(silence)
                    return [x for x in faults if x is not silence]
        return faults

    def _take_storms(self, step: Step, congestion: list[Finding], faults: list[Finding]) -> None:
        """Put a pause storm under its host's outage. A host that hangs pauses until it is reset."""
        for x in congestion:
            if x.evidence.get("root") in _HOST_PAUSES and x.severity is not Severity.INFO:
                last = x.last_seen_at or step.now
                self._storms[x.subject] = replace(x, harm=None, last_seen_at=last)
        lost = {
            x.subject.name: x
            for x in (faults if self._storms else ())
            if x.kind is Kind.NODE_DOWN and x.severity is not Severity.INFO
        }
        wiring = step.wiring
        for subject, storm in list(self._storms.items()):
            hosts = {wiring.ports[x].node for x in storm.ports if wiring.on_host[x]}
            outage = lost.get(min(hosts)) if hosts and hosts <= lost.keys() else None
            last = storm.last_seen_at or step.now
            within = self._rule.symptoms_begin_within + sample_slack(self._rule, step, storm)
            if outage and abs(outage.began_at - last) <= within:
                self._verdicts[subject, storm.kind] = _Verdict((outage.subject, outage.kind), last)
                self._evidence.append(storm)
            elif step.now - last > within:
                del self._storms[subject]

    def _first_cause(self, key: _Key) -> _Key:
        while (verdict := self._verdicts.get(key)) and verdict.cause:
            key = verdict.cause
        return key

    def _record(self, step: Step, finding: Finding) -> None:
        key, until = (finding.subject, finding.kind), finding.last_seen_at or step.now
        cause = self._causes.get(key)
        if cause is None:
            cause = self._causes[key] = Cause(*key, (), finding.began_at, step.now, 0, 0)
            cause.was_idle = _was_idle(step, finding, self._longest_reboot)
        warns = finding.severity is not Severity.INFO
        if warns and cause.warned_at is None:
            cause.warned_at = step.now
        if finding.kind is Kind.FLAP:
            until = cause.felt_by = step.down_log.disturbed_at.item(finding.ports[0])
            if warns:  # It is expected to go down again.
                until += 2 * (until - finding.began_at) / max(finding.evidence.get("downs", 1), 1)
        elif finding.kind is Kind.PACKET_LOSS:
            until = step.now  # A steady loss stands out from the noise only now and then.
        cause.roots, cause.ports = finding.ports, finding.ports + finding.affected_ports
        cause.is_blackhole = bool(finding.cut_off)
        cause.only_slows = finding.evidence.get("root") in _FULL_LINKS
        if finding.harm and finding.harm.error_ratio and finding.ports:
            losses = finding.harm.error_ratio * step.readings.bit_rate.item(finding.ports[0])
            cause.losses = max(losses, cause.losses or 0)
        cause.began_at = min(cause.began_at, finding.began_at)
        cause.until, cause.seen_at = until, step.now

    def _cause_of(
        self, step: Step, symptom: Finding, search: Search, known: _Verdict | None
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

        def covers(cause: Cause, time: float, is_close: bool, margin: float) -> bool:
            # A cause that lasts for days must not hide every later fault of the same job.
            felt_by = cause.felt_by + excused * (cause.kind in OUTAGES)
            if excused and cause.kind is Kind.FLAP:  # Between downs, it singles out no one port.
                is_close &= not search.is_alone(symptom)
            latest = cause.until if is_close else min(cause.until, felt_by)
            return cause.began_at - slack <= time <= latest + margin

        same = self._causes.get(known.cause) if known and known.cause else None
        if same and covers(same, last, True, end_within):
            return same.key
        near = search.near(symptom)
        firsts = [cause for cause, is_close in near if covers(cause, began, is_close, begin_within)]
        found = [cause for cause in firsts if covers(cause, last, True, end_within)]
        if known and not known.cause:  # It has paged, so only a newly found cause can take it.
            found = [each for each in found if each.warned_at == step.now]
            if step.now - (known.paged_at or step.now) > self._rule.cause_found_within:
                found = [each for each in found if not set(symptom.ports).isdisjoint(each.ports)]
        elif firsts or known or "episodes" in symptom.evidence:
            # A symptom that comes and goes may have another cause each time.
            found += [
                cause for cause, is_close in near if covers(cause, last, is_close, end_within)
            ]
        return (
            max(found, key=lambda each: (each.seen_at, bool(each.warned_at))).key if found else None
        )


def _with_their_outages(wrong_routes: list[Finding], others: list[Finding]) -> Iterator[Finding]:
    """Put routes into a dead link under the wider outage that the link is part of, if any."""
    outages = (x for x in others if x.kind in OUTAGES and x.severity is not Severity.INFO)
    subject_of = {port: x.subject for x in outages for port in x.ports}
    for finding in wrong_routes:
        is_own = finding.subject.type == "link" and finding.evidence["problem"] == "dead_port"
        subject = subject_of.get(finding.ports[0], finding.subject) if is_own else finding.subject
        is_moved = subject != finding.subject
        yield replace(finding, subject=subject, members=(finding,)) if is_moved else finding


def _was_idle(step: Step, finding: Finding, within: float) -> bool:
    ports, placement = list(finding.ports), step.placement
    since = finding.began_at - within
    if finding.kind not in OUTAGES or placement.measured_at[ports].max() < since:
        return False
    return bool(placement.busy_at[ports].max() < since)


def _harms_traffic(finding: Finding) -> bool:
    """A reboot or a single down is only `info`, and loses packets all the same."""
    kind = finding.kind
    if kind is Kind.NODE_DOWN or kind.traits.drops_link:
        return bool(finding.ports)
    return (
        kind.traits.hurts_traffic or kind is Kind.BER_DRIFT
    ) and finding.severity is not Severity.INFO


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
