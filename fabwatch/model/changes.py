"""The answer to "what changed?"."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from fabwatch.model.json_types import Doc, Time
from fabwatch.model.topology import PortJson

ChangeType = Literal[
    "link_added",
    "link_removed",
    "link_recabled",
    "speed_changed",
    "module_replaced",
    "adapter_replaced",
    "firmware_changed",
    "master_changed",
    "maintenance_started",
    "maintenance_ended",
    "action",
]


class BurstJson(TypedDict):
    count: int
    since: Annotated[Time, Doc("When the first of them was.")]


class ChangeJson(TypedDict):
    time: Time
    type: ChangeType
    text: Annotated[str, Doc("A sentence that says what changed.")]
    by: Annotated[str | None, Doc("Who did it. Null if fabwatch only saw the result.")]
    ports: Annotated[list[PortJson], Doc("Empty for a maintenance window or a drain.")]
    before: Mapping[str, Any] | None
    after: Mapping[str, Any] | None
    incident: Annotated[int | None, Doc("The one that an action was for.")]
    burst: NotRequired[Annotated[BurstJson, Doc("With `fold`, the changes that this one ends.")]]


class LatestChangesJson(TypedDict):
    changes: Annotated[
        list[ChangeJson] | None,
        Doc("The latest 20, the latest first. Null if the event log cannot be read."),
    ]
    changes_total: int | None


class UnwatchedJson(TypedDict):
    start: Time
    end: Time
    watched: Annotated[float, Doc("The share of links' time that was watched. It is under 0.99.")]
