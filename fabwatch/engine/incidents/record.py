"""What the tracker keeps of each incident, and which incidents a wider one has absorbed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fabwatch.engine.incidents.shared_parts import width
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.incident import Incident
from fabwatch.model.kinds import Kind


@dataclass(slots=True)
class Record:
    id: int
    key: str
    # The latest finding of each kind and severity, and when it last showed.
    held: dict[tuple[Kind, Severity], tuple[Finding, float]] = field(default_factory=dict)
    live: list[Finding] = field(default_factory=list)  # The findings of this step.
    warns: bool = False  # One of those is a warning.
    has_warned: bool = False
    incident: Incident | None = None  # None until the end of its first step.
    is_mitigated: bool = False  # Its faulty links are isolated.
    is_widened: bool = False  # It has taken a wider subject in this step.

    @property
    def is_paging(self) -> bool:
        incident = self.incident
        return bool(
            incident and not incident.resolved_at and incident.severity is not Severity.INFO
        )

    @property
    def is_untouched(self) -> bool:
        """Whether no one has acted on it. What they did would not hold for a wider fault."""
        incident = self.incident
        return not (
            incident and (incident.acknowledged or incident.repair or incident.silenced_until)
        )


def absorbed(records: Mapping[Subject, Record]) -> dict[Subject, list[Subject]]:
    """Find the incidents whose findings have all become members of another, by that one."""
    whole_of = {
        member.subject: subject
        for subject, record in records.items()
        for finding in record.live
        for member in finding.members
        if not _has_own_fault(records.get(member.subject), member)
    }
    if not whole_of:
        return {}
    moved = {
        (member.subject, member.rank)
        for record in records.values()
        for finding in record.live
        for member in finding.members
        if member.severity is not Severity.INFO
    }
    parts: dict[Subject, list[Subject]] = {}
    for subject, record in records.items():
        if not record.incident or record.warns:
            continue
        # An incident follows its warning, even if that leaves some `info` behind.
        if not record.live or (subject, record.incident.lead.rank) in moved:
            lead, whole = record.incident.lead, whole_of.get(subject)
            for member in () if whole else lead.members:
                other = whole_of.get(member.subject)
                if other and (lead.kind.traits.symptom or width(other) > width(subject)):
                    whole = other
            if whole:
                parts.setdefault(whole, []).append(subject)
    return parts


def _has_own_fault(part: Record | None, member: Finding) -> bool:
    """Whether the link had another warning, which going down with the others only hides."""
    incident = part.incident if part else None
    return bool(
        incident
        and member.kind.traits.drops_link
        and incident.kind.traits.physical
        and not incident.kind.traits.drops_link
        and incident.severity is not Severity.INFO
        and not incident.cleared_at
    )
