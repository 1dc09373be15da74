"""The API's responses. The JSON of a domain type, such as `IncidentJson`, is beside that type."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from fabwatch.model.actions import ActionJson, BreakerJson
from fabwatch.model.changes import ChangeJson, ChangeType, LatestChangesJson, UnwatchedJson
from fabwatch.model.controls import SilenceJson
from fabwatch.model.estimate import RangeJson
from fabwatch.model.event_log import EntryType
from fabwatch.model.finding import Severity
from fabwatch.model.incident import IncidentJson, LossJson
from fabwatch.model.json_types import Doc, SchemaOf, Time
from fabwatch.model.kinds import Kind
from fabwatch.model.run import BounceJson, JobJson, RunJson, VerdictJson
from fabwatch.model.source_health import SourceJson
from fabwatch.model.subnet import SubnetJson
from fabwatch.model.topology import CableJson, PortJson


class ErrorJson(TypedDict):
    error: str


class UserJson(TypedDict):
    name: Annotated[str | None, Doc("`token` for the shared token. Null for an anonymous reader.")]
    role: Annotated[str | None, Doc("`viewer`, `operator` or `admin`.")]


class LogEntryJson(TypedDict):
    time: Time
    type: Annotated[str, SchemaOf(EntryType)]
    by: Annotated[str | None, Doc("The person who did it, if one is known.")]
    text: Annotated[str | None, Doc("The person's comment, or the incident's summary then.")]
    incident: Annotated[int | None, Doc("This incident, or one that was merged into it.")]
    silence: int | None
    ports: Annotated[list[PortJson], Doc("Where the fabric changed. Empty in other entries.")]
    before: Annotated[Mapping[str, Any] | None, Doc("The old values of what changed.")]
    after: Annotated[Mapping[str, Any] | None, Doc("The new values.")]


class IncidentDetailJson(IncidentJson, LatestChangesJson):
    """One incident in full.

    Its `changes` are those on its links, from a day before it began until it opened.
    """

    timeline: Annotated[
        list[LogEntryJson] | None,
        Doc("What happened to it, the oldest first. Null if the event log cannot be read."),
    ]


class WriteStatusJson(TypedDict):
    stored: Annotated[bool, Doc("If false, the change is in effect but a restart would lose it.")]
    warning: Annotated[str | None, Doc("Why it is not stored.")]


class WrittenIncidentJson(IncidentJson, WriteStatusJson):
    """The incident that a write changed."""


class WrittenSilenceJson(SilenceJson, WriteStatusJson):
    """The silence that a write added or ended."""


class LinkJson(CableJson):
    up: float | None
    active: float | None
    lanes: float | None
    installed: NotRequired[Annotated[Time, Doc("By the cable list, if its module is still there.")]]
    ignored: Annotated[bool, Doc("An override says that it raises nothing.")]


class PageJson(TypedDict):
    total: int
    next_offset: Annotated[int | None, Doc("Null on the last page.")]
    time: Time


class IncidentPageJson(PageJson):
    incidents: list[IncidentJson]


class ChangePageJson(PageJson):
    start: Time
    end: Time
    summary: str
    records_begin: Annotated[Time | None, Doc("Before this, changes to the fabric are unknown.")]
    watched: Annotated[float, Doc("The share of the period, and of its links, that was watched.")]
    unwatched: Annotated[list[UnwatchedJson], Doc("The gaps since `records_begin`.")]
    warnings: list[str]
    counts: Annotated[dict[ChangeType, int], Doc("Of every type, whichever `type` selects.")]
    changes: Annotated[list[ChangeJson], Doc("The latest first.")]


class LinkPageJson(PageJson):
    links: list[LinkJson]
    unseen: Annotated[int, Doc("The number of links on which a fault would go unnoticed.")]
    ignored: Annotated[int, Doc("The number of links that overrides ignore.")]


class JobPageJson(PageJson):
    jobs: list[JobJson]


class SourcePageJson(PageJson):
    sources: list[SourceJson]


class GapJson(TypedDict):
    kind: str
    links: Annotated[int, Doc("The number of links on which it would be missed.")]
    reason: str
    partly: NotRequired[Annotated[bool, Doc("It is seen, but for what `reason` says.")]]


class CoverageJson(TypedDict):
    time: Time
    links: int
    cannot_show: list[GapJson]


class SubnetPageJson(PageJson):
    subnets: list[SubnetJson]


class SilencePageJson(PageJson):
    silences: list[SilenceJson]


class ActionPageJson(PageJson):
    actions: list[ActionJson]
    breaker: BreakerJson
    actuators: Annotated[list[str], Doc("If it is empty, the daemon can change nothing.")]
    automatic: Annotated[list[str], Doc("The verbs that it does without asking.")]


class ClusterImpactJson(LossJson):
    time: Time
    unmatched_hosts: list[str]
    nameless_adapters: list[str]


class JobDetailJson(VerdictJson):
    job: str
    runs: list[RunJson]


class NameJson(TypedDict):
    node: Annotated[str | None, Doc("As it was given, if no other name is known.")]
    port: str | None


class NamesJson(TypedDict):
    names: Annotated[list[NameJson], Doc("One for each `end`, in order.")]


class BriefIncidentJson(TypedDict):
    id: int
    kind: Annotated[str, SchemaOf(Kind)]
    summary: str


class SuspectLinkJson(TypedDict):
    ports: list[PortJson]
    was_read: Annotated[bool, Doc("Whether history has a reading of it from that period.")]
    is_down: Annotated[bool, Doc("Now, if the period reaches the present.")]
    bounces: list[BounceJson]
    incidents: list[BriefIncidentJson]


class SuspectLinksJson(TypedDict):
    time: Time
    links: Annotated[list[SuspectLinkJson], Doc("At most 64, with their latest 20 events.")]


class ReceiverJson(TypedDict):
    name: str
    sent: int
    failures: int
    dropped: int
    queued: int
    error: str | None


class HealthJson(TypedDict):
    version: str
    fabric: str
    interval: float
    step_seconds: float
    receivers: list[ReceiverJson]
    trouble: Annotated[str | None, Doc("Why state cannot be written.")]
    history_bytes: int


class HostCheckJson(TypedDict):
    host: str
    status: Annotated[str, Doc(enum=["ok", *map(str, Severity), "unknown"])]
    summary: str
    incidents: list[int]
    aborts_jobs: bool | None
    widespread: bool
    ignored: Annotated[list[str], Doc("Its ports that an override ignores. They were not judged.")]


class CheckJson(TypedDict):
    time: Time
    hosts: list[HostCheckJson]


class AffectedJobJson(TypedDict):
    job: str
    title: str | None
    gpus: int
    aborted: bool
    utilization_loss: RangeJson


class MoneyRateJson(TypedDict):
    currency: str
    per_hour: RangeJson


class BeforeAfterJson(TypedDict):
    before: float | None
    after: float | None


class OversubscriptionJson(BeforeAfterJson):
    switch: str


class WhatIfJson(TypedDict):
    time: Time
    targets: list[str]
    links: int
    safe: bool
    verdict: Annotated[str, Doc(enum=["safe", "probably", "unknown", "unsafe"])]
    reasons: list[str]
    jobs: list[AffectedJobJson]
    gpus_lost: RangeJson
    money: MoneyRateJson | None
    hosts_cut_off: list[str]
    adapters_cut_off: list[PortJson]
    oversubscription: OversubscriptionJson | None
    bisection_gbps: BeforeAfterJson
    notes: list[str]


class HistoryJson(TypedDict):
    """A point covers the time since the point before it.

    It holds a counter's rate per second over that time, or a gauge's worst value.
    """

    time: Annotated[list[float], Doc("Unix seconds.")]
    values: dict[str, list[float | None]]


class BaselineJson(TypedDict):
    raw_ber: float | None
    rx_power_dbm: float | None


class LimitsJson(TypedDict):
    raw_ber: float | None
    effective_ber: float | None


class RuleJson(TypedDict):
    key: Annotated[str, Doc("Under `[rules]`, such as `link_down.after`.")]
    value: Annotated[str, Doc("As the config writes it, with no quotes.")]
    source: Literal["default", "config", "override"]
    override: Annotated[int | None, Doc("Its place among `[[rules.override]]`, from 1.")]


class LinkEndJson(PortJson):
    lid: Annotated[int | None, Doc("Its InfiniBand address. A switch's ports share one.")]
    values: Annotated[dict[str, float], Doc("The latest gauges, and `load` and `stall` as shares.")]
    baseline: Annotated[dict[str, float | None], SchemaOf(BaselineJson)]
    limits: Annotated[dict[str, float | None], SchemaOf(LimitsJson)]
    counters: Annotated[
        dict[str, float | None], Doc("Counted since first read. Null if no source gives one.")
    ]
    history: HistoryJson


LinkState = Literal["up", "not active", "down", "shut down", "unknown"]


class LinkDetailJson(LatestChangesJson):
    """One link in full.

    Its `changes` are those in the range, and since a day before its latest incident.
    """

    link: LinkJson
    state: LinkState
    is_read: Annotated[bool, Doc("Whether a source reports its state or its link downs.")]
    ends: list[LinkEndJson]
    rules: Annotated[list[RuleJson], Doc("Each limit that can differ by link.")]
    incidents: Annotated[list[IncidentJson], Doc("The latest 100, the latest first.")]
    bounces: Annotated[list[BounceJson], Doc("The latest 1,000 in the range, the oldest first.")]
    earlier_downs: Annotated[int, Doc("In the range, and left out of `bounces`.")]
    time: Time
    actions: Annotated[list[ActionJson], Doc("Its own and its incidents', waiting or in effect.")]
    breaker: BreakerJson
