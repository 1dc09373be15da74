"""The answer to "what fails most?"."""

from typing import Annotated, Literal

from typing_extensions import TypedDict

from fabwatch.model.api import PageJson
from fabwatch.model.estimate import RangeJson
from fabwatch.model.json_types import Doc, Time

# Of two fields that pick out the same links, the earlier one is named.
FleetField = Literal[
    "batch", "part", "vendor", "firmware", "length", "medium", "speed", "rack", "switch", "age"
]
UNKNOWN_GROUP = "unknown"


class MtbfJson(TypedDict):
    low: float
    expected: Annotated[float | None, Doc("Null, like `high`, if nothing has failed.")]
    high: float | None


class RateJson(TypedDict):
    links: int
    link_hours: Annotated[float, Doc("The time for which they were up and watched.")]
    failures: int
    failures_per_link_year: Annotated[RangeJson, Doc("With its 95 % confidence range.")]
    mtbf_hours: Annotated[MtbfJson, Doc("The mean time between one link's failures.")]


class GroupJson(RateJson):
    name: str
    worse: Annotated[bool, Doc("Whether it is among the answer's `worse`.")]


class WorseJson(RateJson):
    by: FleetField
    name: str
    links_failed: int
    links_failed_expected: Annotated[float, Doc("At the rate of the other links like them.")]
    p_value: Annotated[float, Doc("Multiplied by the number of groups compared.")]
    explains: Annotated[list[str], Doc("Other groups that look worse only through these links.")]


class RepairCountsJson(TypedDict):
    name: Literal["module replaced", "no new module seen"]
    repairs: int
    held: int
    failed: Annotated[int, Doc("In the test that follows a repair.")]
    came_back: Annotated[int, Doc("It passed that test, and the link failed within 30 days.")]
    untested: int


class FailedRepairJson(TypedDict):
    time: Time
    incident: int
    link: str
    outcome: Literal["failed", "came_back"]


class SparesJson(TypedDict):
    part: str
    in_service: int
    replaced: int
    used: Annotated[int, Doc("Modules that were replaced, or whose link failed.")]
    expected: Annotated[float, Doc("How many the next 91 days will use.")]
    spares: Annotated[int | None, Doc("Enough in 19 of 20 quarters. Null until a week is stored.")]


class FleetJson(PageJson):
    start: Time
    end: Time
    records_begin: Annotated[Time | None, Doc("Nothing earlier is counted.")]
    summary: str
    all: Annotated[RateJson | None, Doc("Null if no link was watched in the period.")]
    shared_failures: Annotated[int, Doc("Of a whole switch, rack or the like. No group has them.")]
    by: FleetField
    groups: Annotated[list[GroupJson], Doc("By the low end of their rate, the highest first.")]
    groups_compared: int
    worse: Annotated[
        list[WorseJson], Doc("The groups, of any field, that are worse beyond chance.")
    ]
    repairs: list[RepairCountsJson]
    failed_repairs: list[FailedRepairJson]
    spares: list[SparesJson]
