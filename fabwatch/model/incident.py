"""Incidents, their impact on jobs, and the events that alerts are made from."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import field
from enum import StrEnum
from itertools import chain, repeat
from typing import Annotated, Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from fabwatch.model.actions import ShellCommand, ShellCommandJson
from fabwatch.model.controls import Remark, RemarkJson, Repair, RepairJson, RepairState
from fabwatch.model.cost import Cost, CostJson, Observation, ObservationJson
from fabwatch.model.estimate import NOTHING, Range, RangeJson
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.json_types import Doc, SchemaOf, Time, rounded_known
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Stops, TargetType, Verb
from fabwatch.model.topology import NO_DETAILS, Details, Port, PortJson
from fabwatch.util.records import record, replace
from fabwatch.util.units import iso_time

IncidentState = Literal["open", "acknowledged", "resolved"]
_EXCUSES = {Verb.IGNORE_IF_PLANNED, Verb.IGNORE_IF_REBOOT}


class LossJson(CostJson):
    gpus_affected: int
    gpus_at_risk: int
    utilization_loss: Annotated[RangeJson, Doc("The share of the affected GPUs' throughput.")]
    gpus_stranded: int
    gpu_hours_stranded: float


class ImpactJson(LossJson):
    jobs: list[str]
    jobs_ended: NotRequired[Annotated[list[str], Doc("The jobs that lost work and have ended.")]]
    job_titles: dict[str, str]
    observed: list[ObservationJson]
    priced: Annotated[bool, Doc("If false, the cost is unknown, and zero does not mean no loss.")]
    assumptions: list[str]


class FindingJson(TypedDict):
    kind: Annotated[str, SchemaOf(Kind)]
    evidence: dict[str, Any]


class TargetJson(TypedDict):
    type: TargetType
    name: str


class RemedyJson(TypedDict):
    verb: Annotated[str, Doc("Such as `reseat_cable`. Any release may add verbs.")]
    target: Annotated[TargetJson | None, Doc("Null if it acts on no single thing.")]


class IncidentJson(TypedDict):
    id: Annotated[int, Doc("Local to this daemon. It survives restarts.")]
    key: Annotated[str, Doc("Made from the fabric's name and the subject, so two daemons agree.")]
    kind: Annotated[str, SchemaOf(Kind)]
    severity: Annotated[str, SchemaOf(Severity)]
    state: IncidentState
    began_at: Annotated[Time, Doc("The estimated onset.")]
    opened_at: Time
    resolved_at: Time | None
    merged_into: int | None
    acknowledged: RemarkJson | None
    repair: RepairJson | None
    silenced_until: Time | None
    unverified: NotRequired[
        Annotated[str | None, Doc("Why a fault that no longer shows may still be there.")]
    ]
    cable: str | None
    ports: Annotated[list[PortJson], Doc("The ends of the links to act on.")]
    affected_ports: Annotated[list[PortJson], Doc("Other ports that suffer from the fault.")]
    summary: str
    cause: str
    action: str
    findings: list[FindingJson]
    impact: ImpactJson
    remedies: NotRequired[
        Annotated[list[RemedyJson], Doc("`action` as data, in the order to try.")]
    ]
    commands: NotRequired[
        Annotated[list[ShellCommandJson], Doc("How to take the fault out of service by hand.")]
    ]
    mitigated: NotRequired[Annotated[bool, Doc("Its links are isolated, and await a repair.")]]
    repairable: NotRequired[Annotated[bool, Doc("Its fault is one that a technician repairs.")]]


@record
class Impact:
    gpus_affected: int = 0
    gpus_at_risk: int = 0
    jobs: tuple[str, ...] = ()
    job_titles: Mapping[str, str] = field(default_factory=dict)
    utilization_loss: Range = NOTHING  # What this fault alone takes from the affected GPUs.
    cost: Cost = field(default_factory=Cost)  # Incidents share out a job's loss, so these add up.
    gpus_stranded: int = 0  # Idle, on hosts that the fault keeps from taking a job.
    gpu_hours_stranded: float = 0.0
    observed: tuple[Observation, ...] = ()
    assumptions: tuple[str, ...] = ()
    priced: bool = True  # If false, no job can be tied to the fault, and its cost is unknown.
    jobs_ended: tuple[str, ...] = ()  # The `jobs` that lost work and have ended.
    job_losses: Mapping[str, Range] = field(default_factory=dict)  # `utilization_loss`, by job.

    @property
    def gpus_lost(self) -> Range:
        return self.cost.gpus_lost

    @property
    def gpu_hours_lost(self) -> Range:
        return self.cost.gpu_hours_lost

    def with_totals(self, latest: "Impact") -> "Impact":
        """Keep the affected jobs and GPUs, and take the cost from a later impact."""
        return replace(
            self,
            cost=latest.cost,
            job_losses=latest.job_losses,
            gpus_stranded=latest.gpus_stranded,
            gpu_hours_stranded=latest.gpu_hours_stranded,
        )

    def ended(self) -> "Impact":
        return replace(self, cost=replace(self.cost, gpus_lost=NOTHING), gpus_stranded=0)

    def to_json(self) -> ImpactJson:
        return {
            "gpus_affected": self.gpus_affected,
            "gpus_at_risk": self.gpus_at_risk,
            "jobs": list(self.jobs),
            "jobs_ended": list(self.jobs_ended),
            "job_titles": dict(self.job_titles),
            "utilization_loss": self.utilization_loss.to_json(),
            **self.cost.to_json(),
            "gpus_stranded": self.gpus_stranded,
            "gpu_hours_stranded": rounded_known(self.gpu_hours_stranded, 7),
            "observed": [each.to_json() for each in self.observed],
            "priced": self.priced,
            "assumptions": list(self.assumptions),
        }


@record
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
    details: tuple[Details, ...] = ()  # One for each of `ports`.
    cable: str | None = None
    cleared_at: float | None = None  # When its leading finding stopped, if it has.
    merged_into: int | None = None  # It turned out to be part of that incident.
    acknowledged: Remark | None = None
    repair: Repair | None = None
    silenced_until: float | None = None
    silenced_by: tuple[int, ...] = ()
    unverified: str | None = None  # Why its fault, which no longer shows, may still be there.
    commands: tuple[ShellCommand, ...] = ()
    mitigated: bool = False  # fabwatch has isolated its links.

    @property
    def lead(self) -> Finding:
        return self.findings[0]

    @property
    def kind(self) -> Kind:
        return self.lead.kind

    @property
    def summary(self) -> str:
        if self.mitigated:
            return f"{self.lead.summary} (isolated)"
        if self.unverified:
            caveat = (
                "not seen to recover" if self.resolved_at else "cannot tell if it has recovered"
            )
            return f"{self.lead.summary} ({caveat}: {self.unverified})"
        cleared = (
            "" if self.cleared_at is None else f" (cleared at {iso_time(round(self.cleared_at))})"
        )
        return self.lead.summary + cleared

    @property
    def is_ongoing_warning(self) -> bool:
        return self.severity is not Severity.INFO and not (self.cleared_at or self.resolved_at)

    @property
    def is_testing_repair(self) -> bool:
        return bool(self.repair and self.repair.state is RepairState.TESTING)

    @property
    def is_repairable(self) -> bool:
        """Whether it may wait for a technician. Congestion and a finished reboot do not."""
        lead, is_over = self.lead, bool(self.cleared_at or self.resolved_at)
        verbs = [each.verb for each in lead.remedies]
        if self.resolved_at and self.repair and self.repair.state is not RepairState.FAILED:
            return False
        if self.kind is Kind.NODE_DOWN and (is_over or lead.is_back_up):
            return False
        if (
            not self.ports
            or self.merged_into
            or (self.severity is Severity.INFO and _EXCUSES & {*verbs})
        ):
            return False
        is_manual = any(verb.row.stops is not Stops.NOTHING for verb in verbs)
        return self.kind.traits.hardware or (is_manual and self.kind is not Kind.CONGESTION)

    @property
    def state(self) -> IncidentState:
        if self.resolved_at is not None:
            return "resolved"
        return "acknowledged" if self.acknowledged else "open"

    @property
    def urgency(self) -> tuple[float, ...]:
        """A sort key that puts the costliest incident first, and `info` incidents last."""
        impact = self.impact
        return (
            self.severity is Severity.INFO,
            -impact.cost.gpus_lost.expected,
            -sum([each.expected for each in impact.cost.hours_by_waste.values()]),
            -self.severity.level,
            -impact.gpus_stranded,
            -impact.gpus_at_risk,
            self.id,
        )

    def to_json(self) -> IncidentJson:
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
            "acknowledged": self.acknowledged.to_json() if self.acknowledged else None,
            "repair": self.repair.to_json() if self.repair else None,
            "silenced_until": iso_time(self.silenced_until) if self.silenced_until else None,
            "unverified": self.unverified,
            "cable": self.cable,
            "ports": [
                {**port.to_json(), **details.to_json()}
                for port, details in zip(
                    self.ports, chain(self.details, repeat(NO_DETAILS)), strict=False
                )
            ],
            "affected_ports": [port.to_json() for port in self.affected_ports],
            "summary": self.summary,
            "cause": self.lead.cause,
            "action": self.lead.action,
            "findings": [
                {"kind": finding.kind, "evidence": dict(finding.evidence)}
                for finding in self.findings
            ],
            "impact": self.impact.to_json(),
            "remedies": [cast(RemedyJson, each.to_json()) for each in self.lead.current_remedies],
            "commands": [] if self.resolved_at else [x.to_json() for x in self.commands],
            "mitigated": self.mitigated,
            "repairable": self.is_repairable,
        }


def incident_key(fabric: str, subject: str, names: Iterable[str]) -> str:
    """Hash an incident's subject. Nothing local is included, so two daemons agree on the key."""
    text = "\0".join([fabric, subject, *sorted(names)])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


class EventType(StrEnum):
    OPENED = "opened"
    ESCALATED = "escalated"
    RESOLVED = "resolved"
    WIDENED = "widened"  # It turned out to be part of a wider fault, and now stands for that.
    CHANGED = "changed"  # Someone has acknowledged or repaired it.
    REPAIR_HELD = "repair_held"


@record
class Event:
    type: EventType
    incident: Incident
