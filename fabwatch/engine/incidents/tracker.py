"""Keeps one incident per subject: opens, escalates and resolves it, and reopens it."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from fabwatch.engine.actions.commands import called_for, shell_commands
from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.incidents.condition import Visibility
from fabwatch.engine.incidents.record import Record, absorbed
from fabwatch.engine.incidents.silences import Silences
from fabwatch.engine.step import Step
from fabwatch.model.controls import Remark, Repair, RepairState
from fabwatch.model.estimate import Range
from fabwatch.model.finding import CostInput, Finding, Severity, Subject, TrafficEffect
from fabwatch.model.incident import Event, EventType, Impact, Incident, incident_key
from fabwatch.model.kinds import Kind
from fabwatch.model.rules.incidents import IncidentRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Details, Port
from fabwatch.model.wiring import Wiring
from fabwatch.util.identity import Cache
from fabwatch.util.records import replace

LINK_GONE = "its link was removed, or is no longer monitored"
_NO_NEWS = "only a log showed it, and nothing has shown the device working since"
_IGNORED = "an override in the config now ignores it"
_RECABLED = "its link was cabled elsewhere"


class Assigned(NamedTuple):
    cost_inputs: dict[int, CostInput]  # By id, for every unresolved incident.
    merged: list[tuple[int, int]]  # The id of an incident, and of the one that it just joined.


class _Place(NamedTuple):
    ports: tuple[Port, ...]
    details: tuple[Details, ...]
    cable: str | None
    called_for: tuple[list[int], list[int]]  # If the leading finding is the only warning.


class IncidentTracker(Part):
    def __init__(self, fabric: str, rule: IncidentRule) -> None:
        self._fabric, self._rule = fabric, rule
        self._open: dict[Subject, Record] = {}
        self._resolved: dict[Subject, Record] = {}  # The oldest first.
        self._last_id = 0
        self._pending_events: list[Event] = []
        self._keys: set[str] = set()  # Of the open incidents.
        self._places = Cache[object, _Place]()

    @property
    def unresolved(self) -> tuple[Incident, ...]:
        incidents = [record.incident for record in self._open.values() if record.incident]
        return tuple(sorted(incidents, key=attrgetter("urgency")))

    @property
    def resolved(self) -> tuple[Incident, ...]:
        return tuple(x.incident for x in reversed(self._resolved.values()) if x.incident)

    def sync_state(self, codec: StateCodec) -> None:
        self._last_id = codec.value("last_id", int, self._last_id)

    def is_open(self, subject: Subject, kind: Kind) -> bool:
        record = self._open.get(subject)
        return bool(record and any(held is kind for held, _ in record.held))

    def restore_incidents(
        self, now: float, wiring: Wiring, incidents: Iterable[Incident], last: int
    ) -> None:
        """Restore the incidents of an earlier run, given oldest first, and its last id."""
        self._last_id = max(self._last_id, last)
        for incident in incidents:
            subject, record = incident.lead.subject, Record(incident.id, incident.key)
            record.incident, record.has_warned = incident, incident.severity is not Severity.INFO
            if incident.resolved_at is None:
                # Detectors have `clear_after` to find the fault again before it resolves.
                seen = incident.cleared_at or now
                record.held = {(x.kind, x.severity): (x, seen) for x in incident.findings}
                self._open[subject] = record
            elif incident.key == self._key(subject, wiring) and subject not in self._resolved:
                self._resolved[subject] = record
            else:
                self._resolved[Subject("link", -record.id)] = record

    def get(self, incident: int) -> Incident | None:
        record = self._find(incident)
        return record.incident if record else None

    def acknowledge(self, incident: int, remark: Remark) -> None:
        if record := self._find(incident):
            self._change(record, EventType.CHANGED, acknowledged=remark)

    def mark_repaired(self, incident: Incident, repair: Repair) -> None:
        """Record a repair, and resolve the incident unless some of its links are left open."""
        subject, record = incident.lead.subject, self._find(incident.id)
        assert record
        if incident.resolved_at is not None or repair.left_open:
            self._change(record, EventType.CHANGED, repair=repair)
        else:
            record.held, self._resolved[subject] = {}, self._open.pop(subject)
            self._resolve(record, repair.remark.at, repair=repair, unverified=None, mitigated=False)

    def judge_repair(self, incident: int, state: RepairState, **progress: Any) -> None:
        record = self._find(incident)
        if record and record.incident and (before := record.incident.repair):
            repair = before.verdict._replace(state=state, **progress)
            record.incident = replace(record.incident, repair=repair)
            if state is not before.state:
                event = EventType.REPAIR_HELD if state is RepairState.HELD else EventType.CHANGED
                self._change(record, event)

    def end_links(self, now: float, ports: Iterable[int]) -> None:
        """Resolve, for good, the incidents on the old links of ports that were recabled."""
        for subject in (Subject("link", port) for port in ports):
            record = self._open.pop(subject, None) or self._resolved.pop(subject, None)
            if record and record.incident:
                if record.incident.resolved_at is None:
                    unverified = None if record.incident.cleared_at else _RECABLED
                    self._resolve(record, now, cleared_at=now, unverified=unverified)
                self._resolved[Subject("link", -record.id)] = record  # No finding has this subject.

    def assign_findings(self, step: Step, findings: Iterable[Finding]) -> Assigned:
        """Put each finding under its incident, and return what pricing needs to know."""
        now, wiring = step.now, step.wiring
        for record in self._open.values():
            record.live, record.warns = [], False
        self._keys = {record.key for record in self._open.values()}
        for finding in findings:
            if owner := self._open.get(finding.subject) or self._record_for(finding, wiring):
                owner.live.append(finding)
                owner.warns |= finding.severity is not Severity.INFO
                owner.held[finding.kind, finding.severity] = finding, now
        merged = [
            pair
            for whole, parts in absorbed(self._open).items()
            for pair in self._merge(now, whole, parts)
        ]
        cost_inputs = {}
        for record in self._open.values():
            harms = [each.harm for x in record.live for each in x.members or (x,) if each.harm]
            missing = _isolation(step, record) if step.readings.isolated else None
            record.is_mitigated = bool(missing)
            cost_inputs[record.id] = (
                CostInput([missing], True, True) if missing else CostInput(harms, record.warns)
            )
        return Assigned(cost_inputs, merged)

    def revise(self, revised: Callable[[list[Finding]], list[Finding]]) -> None:
        """Rewrite every finding of the unresolved incidents, those that have stopped included."""
        slots = [(record.held, key) for record in self._open.values() for key in record.held]
        findings = revised([held[key][0] for held, key in slots])
        for (held, key), finding in zip(slots, findings, strict=True):
            held[key] = finding, held[key][1]

    def update_states(
        self, step: Step, silences: Silences, impacts: Mapping[int, Impact]
    ) -> list[Event]:
        """Bring every incident up to date, now that it has been priced."""
        events, self._pending_events = self._pending_events, []
        self._places.renew(len(self._open), step.wiring, step.readings.inventory.details)
        for subject, record in list(self._open.items()):
            impact = impacts.get(record.id) or _last_impact(record)
            if event := self._advance(step, silences, record, impact):
                events.append(event)
                if event.type is EventType.RESOLVED:
                    self._resolved[subject] = self._open.pop(subject)
            if record.is_widened and record.incident:
                record.is_widened = False
                events.append(Event(EventType.WIDENED, record.incident))
        return events

    def expire(self, now: float) -> list[int]:
        """Forget the incidents that can no longer reopen, and return their ids."""
        expired = []
        for subject, record in list(self._resolved.items()):
            incident = record.incident
            assert incident
            if now - (incident.resolved_at or now) <= self._rule.reopen_within:
                break
            if not incident.is_testing_repair:
                expired.append(self._resolved.pop(subject).id)
        return expired

    def _find(self, incident: int) -> Record | None:
        records = chain(self._open.values(), self._resolved.values())
        return next((record for record in records if record.id == incident), None)

    def _resolve(self, record: Record, at: float, **changes: Any) -> None:
        impact = _last_impact(record).ended()
        self._change(record, EventType.RESOLVED, resolved_at=at, impact=impact, **changes)

    def _change(self, record: Record, event: EventType, **changes: Any) -> None:
        assert record.incident
        record.incident = replace(record.incident, **changes)
        self._pending_events.append(Event(event, record.incident))

    def _record_for(self, finding: Finding, wiring: Wiring) -> Record | None:
        """Open or reopen the incident of a subject that has none."""
        subject = finding.subject
        earlier = self._resolved.get(subject)
        if earlier and earlier.incident and earlier.incident.severity is not Severity.INFO:
            # The last traces of a resolved fault do not reopen its incident.
            ended = earlier.incident.resolved_at or 0
            fresh = finding.began_at > ended or (finding.harm and finding.harm.outages)
            if finding.severity is Severity.INFO and not fresh:
                return None
        if earlier:
            record = self._resolved.pop(subject)
            record.live, record.warns = [], False
        else:
            self._last_id += 1
            record = Record(self._last_id, self._key(subject, wiring))
        # A group keeps the key of the member that paged first, which may now be alone again.
        while record.key in self._keys:
            record.key = incident_key(self._fabric, "again", [record.key])
        self._keys.add(record.key)
        self._open[subject] = record
        return record

    def _merge(self, now: float, subject: Subject, parts: list[Subject]) -> list[tuple[int, int]]:
        """Merge incidents into a wider one. If one has paged, it goes on, so none pages again."""
        whole, records = self._open[subject], [self._open.pop(each) for each in parts]
        heir = next((each for each in records if each.is_paging and each.is_untouched), None)
        if heir and whole.warns and not whole.is_paging:
            heir.held, heir.live, heir.warns, heir.is_widened = whole.held, whole.live, True, True
            records.remove(heir)
            if whole.incident and whole.incident.resolved_at is None:
                records.append(whole)
            elif whole.incident:
                self._resolved[Subject("link", -whole.id)] = whole
            whole = self._open[subject] = heir
        for part in records:
            assert part.incident
            ended = replace(part.incident, resolved_at=now, merged_into=whole.id, impact=Impact())
            self._pending_events.append(Event(EventType.RESOLVED, ended))
        return [(part.id, whole.id) for part in records]

    def _key(self, subject: Subject, wiring: Wiring) -> str:
        names = [str(subject.name)]
        if isinstance(subject.name, int):
            names = [wiring.ports[end].identity for end in wiring.ends(subject.name)]
        return incident_key(self._fabric, subject.type, names)

    def _why_unverified(self, step: Step, record: Record) -> str | None:
        """Say why the end of an incident's warnings does not show that it has recovered."""
        incident = record.incident
        if not incident or incident.resolved_at or incident.cleared_at or record.is_mitigated:
            return None
        # A symptom on a switch, a job or the fabric has only the ports that it affects.
        shown_by = incident.lead.scope if incident.kind.traits.symptom else incident.lead.ports
        if not shown_by or incident.severity is Severity.INFO:
            return None
        members = [self._open.get(each.subject) for each in incident.lead.members]
        if members and all(each and each is not record and each.warns for each in members):
            return None  # What is left of it has incidents of its own.
        wiring, kind = step.wiring, incident.kind
        if incident.lead.evidence.get("state") == "logged":  # Its detector waits for proof.
            age = step.now - (incident.lead.last_seen_at or step.now)
            return _NO_NEWS if age >= self._rule.forget_after else None
        view = Visibility(step.now, step.interval, step.readings)
        ports = [x for x in shown_by if not view.is_gone(x, self._rule.forget_after)]
        if not (links := dict.fromkeys(wiring.link_of[ports].tolist())):
            return LINK_GONE
        if kind.traits.physical:
            untestable = (view.why_untestable(x, kind is Kind.FLAP) for x in links)
            return next(filter(None, untestable), None)
        # A node is back, and congestion or wrong cabling is over, if any of its links shows it.
        reasons = [
            view.why_untestable(x) if kind is Kind.NODE_DOWN else view.why_unseen(wiring.ends(x))
            for x in links
        ]
        return reasons[0] if all(reasons) else None

    def _drop_stopped(self, now: float, record: Record, unverified: str | None) -> None:
        """Drop the findings that stopped long enough ago, but no warning that may be hidden."""
        for key, (finding, seen) in list(record.held.items()):
            if seen == now:
                continue
            wait = self._rule.clear_after
            wait = wait if finding.clear_after is None else min(wait, finding.clear_after)
            if (record.is_mitigated and finding.kind.traits.physical) or (
                unverified not in (None, LINK_GONE, _NO_NEWS)
                and finding.severity is not Severity.INFO
            ):
                record.held[key] = finding, now
            elif now - seen >= wait:
                del record.held[key]

    def _advance(
        self, step: Step, silences: Silences, record: Record, impact: Impact
    ) -> Event | None:
        """Rebuild one incident from its findings. Return an event if it is one to alert on."""
        now, wiring, before = step.now, step.wiring, record.incident
        was = before.severity if before and before.resolved_at is None else None
        unverified = None if record.warns else self._why_unverified(step, record)
        self._drop_stopped(now, record, unverified)
        if (
            before
            and not (record.live or before.cleared_at)
            and step.rules.ignores(before.lead.scope)
        ):
            before, record.held, unverified = replace(before, mitigated=False), {}, _IGNORED
        findings = _ranked(now, record)
        warns = bool(findings) and findings[0].severity is not Severity.INFO

        if before and was and not (warns or (findings and was is Severity.INFO)):
            record.held = {}
            final = before.impact.with_totals(impact).ended()
            cleared_at = before.cleared_at or now
            record.incident = replace(
                before, resolved_at=now, cleared_at=cleared_at, impact=final, unverified=unverified
            )
            return Event(EventType.RESOLVED, record.incident)

        lead = findings[0]
        severity = lead.severity
        is_costly = impact.utilization_loss.expected >= self._rule.critical_loss
        if warns and is_costly and not record.is_mitigated:
            severity = Severity.CRITICAL
        if was and was is not severity and was.level > severity.level:
            severity = was
        began_at, opened_at = lead.began_at, now
        if before and (record.has_warned or not warns):
            began_at, opened_at = before.began_at, before.opened_at
            if lead.is_dated and not before.lead.is_dated and began_at == before.lead.began_at:
                began_at = lead.began_at if lead.kind is before.kind else began_at
        record.has_warned |= warns
        if before and was and not (record.live or record.is_mitigated):
            impact = before.impact.with_totals(impact)  # Keep naming the jobs while it clears.
        is_ongoing = unverified or record.is_mitigated or lead.kind in [x.kind for x in record.live]
        covering = silences.covering(record.key, lead)
        if not (place := self._places.get(key := (lead.subject, lead.ports, lead.kind, warns))):
            place = self._places[key] = _place(step, lead)
        is_alone = not lead.members and (
            len(findings) == 1 or findings[1].severity is Severity.INFO
        )
        hosts, links = place.called_for if is_alone else called_for(wiring, findings)
        record.incident = Incident(
            id=record.id,
            key=record.key,
            severity=severity,
            began_at=min(began_at, opened_at),
            opened_at=opened_at,
            resolved_at=None,
            ports=place.ports,
            affected_ports=tuple([wiring.ports[y] for x in findings for y in x.affected_ports]),
            findings=findings,
            details=place.details,
            cable=place.cable,
            # An acknowledgement lasts until the incident escalates.
            acknowledged=before.acknowledged if before and severity is was else None,
            repair=before.repair if before else None,
            silenced_until=max(each.ends for each in covering) if covering else None,
            silenced_by=tuple(each.id for each in covering) if covering else (),
            cleared_at=None if is_ongoing else (before and before.cleared_at) or now,
            impact=impact,
            unverified=unverified,
            commands=tuple(shell_commands(step, findings, hosts, links)) if hosts or links else (),
            mitigated=record.is_mitigated,
        )
        if was is None:
            return Event(EventType.OPENED, record.incident)
        return Event(EventType.ESCALATED, record.incident) if severity is not was else None


def _ranked(now: float, record: Record) -> tuple[Finding, ...]:
    """Return the gravest finding of each kind, the leading one first."""
    held = list(record.held.values())
    if len(held) == 1:
        return (held[0][0],)
    by_kind: dict[Kind, Finding] = {}
    for finding, _ in sorted(held, key=lambda x: (x[0].rank[0], x[1] != now, x[0].rank)):
        by_kind.setdefault(finding.kind, finding)
    return tuple(by_kind.values())


def _isolation(step: Step, record: Record) -> TrafficEffect | None:
    """If all of an incident's faulty links are isolated, return what their absence does."""
    isolated = step.readings.isolated
    ports = {port for x, _ in record.held.values() if x.kind.traits.physical for port in x.ports}
    if not ports or record.warns or not ports <= isolated.keys():
        return None
    links = tuple(sorted({step.wiring.link_of.item(port) for port in ports}))
    beside = (step.readings.working_gbps[step.wiring.parallel(port)] for port in ports)
    if not all(each.any() for each in beside):  # A switch is off or cut off, which is not its cost.
        return TrafficEffect(links)
    since = max(isolated[port] for port in ports)
    return TrafficEffect(links, since, capacity_lost=Range.exactly(1), down=True)


def _last_impact(record: Record) -> Impact:
    """Return the impact as of the last step. It stands in for this step's if pricing fails."""
    return record.incident.impact if record.incident else Impact(priced=False)


def _place(step: Step, lead: Finding) -> _Place:
    wiring, known = step.wiring, step.readings.inventory.details
    ports = tuple(wiring.ports[port] for port in lead.ports)
    details = tuple(wiring.details(port, known) for port in lead.ports)
    alone = called_for(wiring, [replace(lead, members=())])
    return _Place(ports, details, _cable(wiring, lead.subject), alone)


def _cable(wiring: Wiring, subject: Subject) -> str | None:
    if isinstance(subject.name, str):
        return subject.name if subject.type == "cable" else None
    cable = wiring.cables.get(subject.name)
    return cable.cable if cable else None
