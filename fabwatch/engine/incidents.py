"""One incident per subject: it opens, escalates, clears, and reopens if the fault returns."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from fabwatch.model.estimate import NOTHING
from fabwatch.model.finding import Finding, Harm, Kind, Severity, Subject
from fabwatch.model.incident import Event, EventType, Impact, Incident
from fabwatch.model.rules import IncidentRule
from fabwatch.model.wiring import Wiring


@dataclass(slots=True)
class _Record:
    id: int
    key: str
    held: dict[tuple[Kind, Severity], tuple[Finding, float]] = field(default_factory=dict)
    live: list[Finding] = field(default_factory=list)
    has_warned: bool = False
    shown: Incident | None = None


class IncidentBook:
    def __init__(self, fabric: str, rule: IncidentRule) -> None:
        self._fabric, self._rule = fabric, rule
        self._open: dict[Subject, _Record] = {}
        self._resolved: dict[Subject, _Record] = {}  # The oldest first.
        self._last_id = 0
        self._retired: list[Event] = []
        self.merged: list[tuple[int, int]] = []  # In this step: an incident, and the one it joined.

    @property
    def unresolved(self) -> tuple[Incident, ...]:
        shown = (record.shown for record in self._open.values() if record.shown)
        return tuple(sorted(shown, key=lambda incident: incident.urgency))

    @property
    def resolved(self) -> tuple[Incident, ...]:
        return tuple(record.shown for record in reversed(self._resolved.values()) if record.shown)

    def end_links(self, now: float, ports: Iterable[int]) -> None:
        """These ports have new peers. Their old links are gone, and so are their incidents."""
        for subject in (Subject("link", port) for port in ports):
            record = self._open.pop(subject, None) or self._resolved.pop(subject, None)
            if record and record.shown:
                if record.shown.resolved_at is None:
                    impact = replace(record.shown.impact, gpus_lost=NOTHING)
                    record.shown = replace(
                        record.shown, resolved_at=now, cleared_at=now, impact=impact
                    )
                    self._retired.append(Event(EventType.RESOLVED, record.shown))
                self._resolved[Subject("link", -record.id)] = record  # Where nothing reopens it.

    def file(
        self, now: float, wiring: Wiring, findings: Iterable[Finding]
    ) -> dict[int, list[Harm]]:
        """Put findings under their incidents; return each unresolved one's harms, by id."""
        for record in self._open.values():
            record.live = []
        for finding in findings:
            if home := self._record_for(finding, wiring):
                home.live.append(finding)
                home.held[finding.kind, finding.severity] = finding, now
        self.merged = []
        for record in list(self._open.values()):
            for member in (each for finding in record.live for each in finding.members):
                self._absorb(now, member.subject, record)
        return {
            record.id: [each.harm for x in record.live for each in x.members or (x,) if each.harm]
            for record in self._open.values()
        }

    def settle(self, now: float, wiring: Wiring, impacts: Mapping[int, Impact]) -> list[Event]:
        """Bring every incident up to date, now that it has been priced."""
        events, self._retired = self._retired, []
        for subject, record in list(self._open.items()):
            if event := self._advance(now, wiring, record, impacts[record.id]):
                events.append(event)
                if event.type is EventType.RESOLVED:
                    self._resolved[subject] = self._open.pop(subject)
        return events

    def expire(self, now: float) -> list[int]:
        """Forget the incidents that can no longer reopen, and return their ids."""
        expired = []
        for subject, record in list(self._resolved.items()):
            assert record.shown
            if now - (record.shown.resolved_at or now) <= self._rule.reopen_within:
                break
            expired.append(self._resolved.pop(subject).id)
        return expired

    def _record_for(self, finding: Finding, wiring: Wiring) -> _Record | None:
        subject = finding.subject
        if subject not in self._open:
            earlier = self._resolved.get(subject)
            if earlier and earlier.shown and earlier.shown.severity is not Severity.INFO:
                # What lingers of a fault that has cleared is not news.
                ended = earlier.shown.resolved_at or 0
                fresh = finding.began_at > ended or (finding.harm and finding.harm.outages)
                if finding.severity is Severity.INFO and not fresh:
                    return None
            if earlier:
                self._open[subject] = self._resolved.pop(subject)
            else:
                self._last_id += 1
                self._open[subject] = _Record(self._last_id, self._key(subject, wiring))
        return self._open[subject]

    def _absorb(self, now: float, subject: Subject, whole: _Record) -> None:
        """A link that was found first, alone, turns out to share its fault with others."""
        part = self._open.get(subject)
        if part and part.shown and not part.live:
            del self._open[subject]
            self.merged.append((part.id, whole.id))
            ended = replace(part.shown, resolved_at=now, merged_into=whole.id, impact=Impact())
            self._retired.append(Event(EventType.RESOLVED, ended))

    def _key(self, subject: Subject, wiring: Wiring) -> str:
        names = [str(subject.name)]
        if isinstance(subject.name, int):
            names = sorted(wiring.ports[end].identity for end in wiring.ends(subject.name))
        text = "\0".join([self._fabric, subject.type, *names])
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]

    def _advance(self, now: float, wiring: Wiring, record: _Record, impact: Impact) -> Event | None:
        before = record.shown
        was = before.severity if before and before.resolved_at is None else None
        record.held = {
            key: (finding, seen)
            for key, (finding, seen) in record.held.items()
            if seen == now or now - seen < self._rule.clear_after
        }
        ranked = sorted(
            record.held.values(), key=lambda held: (held[0].rank[0], held[1] != now, held[0].rank)
        )
        by_kind: dict[Kind, Finding] = {}
        for finding, _ in ranked:
            by_kind.setdefault(finding.kind, finding)
        findings = tuple(by_kind.values())
        warns = bool(findings) and findings[0].severity is not Severity.INFO

        if before and was and not (warns or (findings and was is Severity.INFO)):
            record.held = {}
            final = replace(before.impact, gpus_lost=NOTHING, gpu_hours_lost=impact.gpu_hours_lost)
            cleared_at = before.cleared_at or now
            record.shown = replace(before, resolved_at=now, cleared_at=cleared_at, impact=final)
            return Event(EventType.RESOLVED, record.shown)

        lead = findings[0]
        severity = lead.severity
        if warns and impact.utilization_loss.expected >= self._rule.critical_loss:
            severity = Severity.CRITICAL
        if was and was.level > severity.level:
            severity = was
        began_at, opened_at = lead.began_at, now
        if before and (record.has_warned or not warns):
            began_at, opened_at = before.began_at, before.opened_at
        record.has_warned |= warns
        if before and was and not record.live:  # While it waits to clear, keep saying whom it hit.
            impact = replace(
                before.impact, gpus_lost=impact.gpus_lost, gpu_hours_lost=impact.gpu_hours_lost
            )
        record.shown = Incident(
            id=record.id,
            key=record.key,
            severity=severity,
            began_at=min(began_at, opened_at),
            opened_at=opened_at,
            resolved_at=None,
            ports=tuple(wiring.ports[port] for port in lead.ports),
            affected_ports=tuple(
                wiring.ports[port] for finding in findings for port in finding.affected_ports
            ),
            findings=findings,
            cleared_at=None
            if any(x.kind is lead.kind for x in record.live)
            else (before and before.cleared_at) or now,
            impact=impact,
        )
        if was is None:
            return Event(EventType.OPENED, record.shown)
        return Event(EventType.ESCALATED, record.shown, was) if severity is not was else None
