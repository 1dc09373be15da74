"""What users see: incidents, their cost, and the events of their lives."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from fabwatch.model.estimate import NOTHING, Range
from fabwatch.model.finding import Finding, Kind, Severity
from fabwatch.model.topology import Port
from fabwatch.model.units import iso_time


@dataclass(frozen=True, slots=True)
class Impact:
    gpus_affected: int = 0
    gpus_at_risk: int = 0
    jobs: tuple[str, ...] = ()
    utilization_loss: Range = NOTHING  # What this fault alone takes from the affected GPUs.
    gpus_lost: Range = NOTHING  # The rate now. Incidents share out a job's loss, so these add up.
    gpu_hours_lost: Range = NOTHING
    assumptions: tuple[str, ...] = ()
    priced: bool = True  # False: too little is known to tie any job to it, so zero says nothing.

    def to_json(self) -> dict[str, Any]:
        return {
            "gpus_affected": self.gpus_affected,
            "gpus_at_risk": self.gpus_at_risk,
            "jobs": list(self.jobs),
            "utilization_loss": self.utilization_loss.to_json(),
            "gpus_lost": self.gpus_lost.to_json(),
            "gpu_hours_lost": self.gpu_hours_lost.to_json(),
            "priced": self.priced,
            "assumptions": list(self.assumptions),
        }


@dataclass(frozen=True, slots=True)
class Incident:
    id: int
    key: str
    severity: Severity
    began_at: float
    opened_at: float
    resolved_at: float | None
    ports: tuple[Port, ...]
    affected_ports: tuple[Port, ...]
    findings: tuple[Finding, ...]  # The leading one first.
    impact: Impact
    cleared_at: float | None = None  # When its leading finding stopped, if it has.
    merged_into: int | None = None  # It turned out to be part of that incident.

    @property
    def lead(self) -> Finding:
        return self.findings[0]

    @property
    def kind(self) -> Kind:
        return self.lead.kind

    @property
    def summary(self) -> str:
        cleared = (
            "" if self.cleared_at is None else f" (cleared at {iso_time(round(self.cleared_at))})"
        )
        return self.lead.summary + cleared

    @property
    def state(self) -> str:
        return "open" if self.resolved_at is None else "resolved"

    @property
    def urgency(self) -> tuple[float, ...]:
        """Sorts the costliest first, and what is only `info` last."""
        impact = self.impact
        return (
            self.severity is Severity.INFO,
            -impact.gpus_lost.expected,
            -impact.gpu_hours_lost.expected,
            -self.severity.level,
            -impact.gpus_at_risk,
            self.id,
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "key": self.key,
            "kind": self.kind,
            "severity": self.severity,
            "state": self.state,
            "began_at": iso_time(self.began_at),
            "opened_at": iso_time(self.opened_at),
            "resolved_at": None if self.resolved_at is None else iso_time(self.resolved_at),
            "merged_into": self.merged_into,
            "ports": [port.to_json() for port in self.ports],
            "affected_ports": [port.to_json() for port in self.affected_ports],
            "summary": self.summary,
            "cause": self.lead.cause,
            "action": self.lead.action,
            "findings": [
                {"kind": finding.kind, "evidence": dict(finding.evidence)}
                for finding in self.findings
            ],
            "impact": self.impact.to_json(),
        }


class EventType(StrEnum):
    OPENED = "opened"
    ESCALATED = "escalated"
    RESOLVED = "resolved"


@dataclass(frozen=True, slots=True)
class Event:
    type: EventType
    incident: Incident
    was: Severity | None = None  # The severity before an escalation.

    def as_heard_from(self, least: Severity) -> "Event | None":
        """The event for a receiver that ignores anything below `least`."""
        if self.incident.severity.level < least.level:
            return None
        if self.was is not None and self.was.level < least.level:
            return Event(EventType.OPENED, self.incident)
        return self
