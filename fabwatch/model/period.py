"""The answer to "what did a period cost, and what needs a visit?"."""

from typing import Annotated

from typing_extensions import TypedDict

from fabwatch.model.cost import LostMoneyJson
from fabwatch.model.estimate import RangeJson
from fabwatch.model.finding import Severity
from fabwatch.model.incident import IncidentJson
from fabwatch.model.json_types import Doc, SchemaOf, Time
from fabwatch.model.kinds import Kind


class HoursJson(TypedDict):
    start: Time
    end: Time
    seen: Annotated[float, Doc("The share of links and time that fabwatch could see.")]
    modelled: RangeJson | None
    modelled_by_cause: dict[str, float]
    observed: float | None
    planned: float | None
    stranded: float | None


class DurationsJson(TypedDict):
    count: int
    median_seconds: float | None
    longest_seconds: float | None


class RepairTimesJson(TypedDict):
    acknowledged: DurationsJson
    repaired: DurationsJson
    cleared: DurationsJson
    open: DurationsJson
    failed: int


class SeverityCountsJson(TypedDict):
    critical: int
    warning: int
    info: int


class PeriodJson(HoursJson):
    money: LostMoneyJson | None
    incidents: Annotated[dict[str, int], SchemaOf(SeverityCountsJson)]
    unpriced: int
    repairs: RepairTimesJson
    series: list[HoursJson]


class PlaceJson(TypedDict):
    rack: str | None
    node: str | None
    port: str | None
    panel: str | None
    vendor: str | None
    part: str | None
    serial: str | None


class WorkItemJson(TypedDict):
    incident: int
    state: str
    since: Time
    gpu_hours_lost: float | None
    gpus_at_risk: int
    at: PlaceJson
    far_end: PlaceJson | None
    severity: Annotated[str, SchemaOf(Severity)]
    kind: Annotated[str, SchemaOf(Kind)]
    cable: str | None
    summary: str
    action: str


class OffenderJson(TypedDict):
    name: str
    kinds: list[Annotated[str, SchemaOf(Kind)]]
    incidents: int
    incidents_before: int
    downs: int
    failed_repairs: int
    gpu_hours_lost: float | None


class PeriodActionsJson(TypedDict):
    done: Annotated[dict[str, int], Doc("The number of each verb.")]
    automatic: Annotated[int, Doc("How many of those no person asked for.")]
    not_carried_out: Annotated[int, Doc("Proposals made in the period that were never done.")]
    would_have_saved: Annotated[RangeJson | None, Doc("By those, in GPU-hours. Null if none.")]
    money: Annotated[LostMoneyJson | None, Doc("The price of those hours.")]


class ReportJson(TypedDict):
    fabric: str
    records_begin: Time | None
    period: Annotated[PeriodJson, Doc("Its losses are in GPU-hours.")]
    previous: PeriodJson | None
    change: Annotated[
        float | None, Doc("In modelled GPU-hours, if both periods were seen well enough.")
    ]
    work: list[WorkItemJson]
    offenders: list[OffenderJson]
    incidents: Annotated[list[IncidentJson], Doc("The costliest.")]
    warnings: list[str]
    actions: PeriodActionsJson
