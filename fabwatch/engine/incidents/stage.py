"""The third stage: groups findings into incidents, and opens, escalates and resolves those."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from fabwatch.engine.common.failures import StageFailures
from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.detectors.stage import Detected
from fabwatch.engine.detectors.subnet_manager import with_stuck_links
from fabwatch.engine.impact.advice import Advice, with_unknown_effect
from fabwatch.engine.incidents.controls import Controls
from fabwatch.engine.incidents.diagnosis import diagnose
from fabwatch.engine.incidents.grouping import SharedCauses
from fabwatch.engine.incidents.incident_log import IncidentLog
from fabwatch.engine.incidents.log_evidence import LogEvidence, under_device_faults
from fabwatch.engine.incidents.reboots import LikelyReboots
from fabwatch.engine.incidents.symptoms import Symptoms
from fabwatch.engine.incidents.tracker import Assigned, IncidentTracker
from fabwatch.engine.ingest.port_index import PortIndex
from fabwatch.engine.step import Step
from fabwatch.model.event_log import LogEntry
from fabwatch.model.finding import Finding, Subject
from fabwatch.model.incident import Event, Impact, Incident
from fabwatch.model.rules import Rules
from fabwatch.util.records import replace


class Tracked(NamedTuple):
    events: list[Event]
    unresolved: tuple[Incident, ...]
    resolved: tuple[Incident, ...]  # The incidents that can still reopen.
    expired: list[int]  # The ids of those that have just become too old to reopen.
    log_entries: Sequence[LogEntry]


class TrackStage(Part):
    def __init__(
        self, rules: Rules, tracker: IncidentTracker, controls: Controls, failures: StageFailures
    ) -> None:
        self._rules, self._tracker = rules, tracker
        self._controls, self._failures = controls, failures
        self._shared_causes, self._symptoms = SharedCauses(rules), Symptoms(rules)
        self._reboots = LikelyReboots(rules)
        self._advice, self._log = Advice(rules), IncidentLog()
        self._log_evidence = LogEvidence(rules)

    def parts(self) -> dict[str, Part]:
        return {
            "shared_causes": self._shared_causes,
            "reboots": self._reboots,
            "symptoms": self._symptoms,
            "incidents": self._tracker,
            "maintenance": self._controls.maintenance,
            "repairs": self._controls.repairs,
        }

    def assign(self, step: Step, detected: Detected) -> Assigned:
        """Diagnose and group the findings, and put each under an incident."""
        now, tracker = step.now, self._tracker
        tracker.end_links(now, step.recabled.tolist())
        assigned = tracker.assign_findings(step, self._refine(step, detected.findings))
        advise = partial(self._advice.add_to, step, detected.subnets)
        self._failures.run(now, "advice", lambda: tracker.revise(advise))
        if "advice" in step.failures:
            tracker.revise(with_unknown_effect)
        return assigned

    def update(self, step: Step, impacts: Mapping[int, Impact]) -> Tracked:
        """Open, escalate and resolve the incidents, given the cost of each by its id."""
        now, tracker = step.now, self._tracker
        events = tracker.update_states(step, self._controls.silences, impacts)
        unresolved, expired = tracker.unresolved, tracker.expire(now)
        entries = self._failures.run(
            now, "incident log", lambda: self._log.update(now, events, unresolved)
        )
        lines = self._failures.run(
            now, "logged lines", lambda: list(self._log_evidence.entries(step, unresolved))
        )
        self._log.forget(expired)
        self._log_evidence.forget(expired)
        entries = [*(lines or ()), *(entries or ())]
        return Tracked(events, unresolved, tracker.resolved, expired, entries)

    def restore(
        self, now: float, index: PortIndex, incidents: Sequence[Incident], last_id: int
    ) -> list[Incident]:
        """Continue stored incidents, and return them with this run's port indices."""
        restored = [_reindexed(index, each) for each in incidents]
        self._tracker.restore_incidents(now, index.wiring(), restored, last_id)
        self._log.restore(restored)
        return restored

    def ports_in_use(self) -> Iterator[int]:
        """Yield the ports that an incident or a maintenance report may still name."""
        yield from self._controls.maintenance.compared_ports()
        for incident in (*self._tracker.unresolved, *self._tracker.resolved):
            for finding in incident.findings:
                yield from (*finding.ports, *finding.affected_ports)

    def _refine(self, step: Step, findings: list[Finding]) -> list[Finding]:
        """Pass the findings through each revision in turn. One that raises is skipped."""
        maintenance = self._controls.maintenance
        revisions: dict[str, Callable[[list[Finding]], Iterable[Finding]]] = {
            "diagnosis": lambda _: diagnose(step, self._shared_causes.is_apart_from_heat),
            "isolation": lambda x: _unless_isolated(step, x),
            "maintenance": lambda x: maintenance.drop_in_maintenance(step.now, x, self._is_open),
            "reboots": lambda x: self._reboots.excuse(step, x),
            "symptoms": lambda x: self._symptoms.take_explained(step, x),
            # Only now, so that what an ignored link causes elsewhere is not blamed on another.
            "ignored links": lambda x: _unless_ignored(step, x),
            "grouping": lambda x: self._shared_causes.group(step, with_stuck_links(x)),
            "devices": lambda x: under_device_faults(self._rules.logs, step, x),
            "evidence": self._symptoms.add_evidence,
            "repairs": lambda x: self._controls.repairs.judge(step, x),
            "log evidence": lambda x: self._log_evidence.add_to(step, x),
        }
        for name, revision in revisions.items():
            findings = self._failures.revise(step.now, name, revision, findings)
        return _unless_ignored(step, findings)  # The later revisions add findings.

    def _is_open(self, finding: Finding) -> bool:
        return self._tracker.is_open(self._shared_causes.group_of(finding.subject), finding.kind)


def _unless_isolated(step: Step, findings: list[Finding]) -> list[Finding]:
    """Drop the faults of isolated links, which harm no one. The tracker keeps their incidents."""
    if not (isolated := step.readings.isolated.keys()):
        return findings
    return [x for x in findings if not (x.kind.traits.physical and isolated >= set(x.ports))]


def _unless_ignored(step: Step, findings: list[Finding]) -> list[Finding]:
    """Drop the faults of ignored links, and take those links out of wider faults."""
    if not step.rules.ignored.size:
        return findings
    kept = []
    for finding in findings:
        if step.rules.ignores(finding.scope) and not finding.kind.traits.blind_spot:
            continue
        ports = tuple(x for x in finding.ports if not step.rules.ignores((x,)))
        subject = finding.subject
        if isinstance(subject.name, int) and step.rules.ignores((subject.name,)):
            if not ports:  # It is evidence for a fault that was dropped.
                continue
            subject = step.subject(ports[0])
        kept.append(replace(finding, subject=subject, ports=ports))
    return kept


def _reindexed(index: PortIndex, incident: Incident) -> Incident:
    """Look up an incident's ports by name. It may be newer than the checkpoint's indices."""
    ports = tuple(map(index.find, incident.ports))
    subject = incident.lead.subject
    subject = Subject("link", min(ports[:2])) if subject.type == "link" else subject
    lead, *others = (
        replace(each, subject=subject, ports=ports, affected_ports=()) for each in incident.findings
    )
    lead = replace(lead, affected_ports=tuple(map(index.find, incident.affected_ports)))
    return replace(incident, findings=(lead, *others))
