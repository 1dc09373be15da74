"""Operators' commands to a running daemon: acknowledgements, repairs, silences and maintenance."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated, Literal, NamedTuple, NotRequired, Self

from typing_extensions import TypedDict

from fabwatch.model.json_types import Doc, SchemaOf, Time
from fabwatch.model.kinds import Kind
from fabwatch.model.topology import Port
from fabwatch.util.schedule import parse_schedule
from fabwatch.util.units import duration_text, iso_time, plural


class RemarkJson(TypedDict):
    at: Time
    by: str | None
    comment: str | None


class Remark(NamedTuple):
    at: float
    by: str | None = None
    comment: str | None = None

    def to_json(self) -> RemarkJson:
        return {"at": iso_time(self.at), "by": self.by, "comment": self.comment}


class Command(NamedTuple):
    verb: Literal["ack", "repaired"]
    incident: int
    remark: Remark
    ports: tuple[Port, ...] = ()  # The repaired ports of a shared incident, if any were named.


class RepairState(StrEnum):
    TESTING = "testing"
    HELD = "held"
    FAILED = "failed"
    UNTESTED = "untested"  # Its links were removed first.


class RepairJson(RemarkJson):
    state: Annotated[str, SchemaOf(RepairState)]
    covers: NotRequired[list[str]]
    left_open: NotRequired[list[str]]
    reason: NotRequired[str | None]
    isolated: NotRequired[Annotated[list[str], Doc("Its links that still have to be restored.")]]
    seconds_left: NotRequired[Annotated[float | None, Doc("Of the test, while it runs.")]]
    summary: NotRequired[Annotated[str, Doc("The verdict, or the test's rule and progress.")]]


class Repair(NamedTuple):
    state: RepairState
    remark: Remark
    covers: tuple[str, ...] = ()  # The links or nodes that the repair is assumed to have fixed.
    left_open: tuple[str, ...] = ()  # The other links or nodes of a shared incident.
    reason: str | None = None  # Why it cannot be tested.
    isolated: tuple[str, ...] = ()  # One end of each link that fabwatch still keeps out of service.
    seconds_left: float | None = None
    prove_for: float = 0.0  # The length of the whole test.

    @property
    def verdict(self) -> "Repair":
        """The same repair without its test's progress, which changes in every step."""
        return Repair(self.state, self.remark, self.covers, self.left_open)

    @property
    def summary(self) -> str:
        if self.state is RepairState.HELD:
            return "The repair held."
        if self.state is RepairState.FAILED:
            return "The repair did not hold: the fault came back."
        if self.state is RepairState.UNTESTED:
            return f"Cannot tell whether the repair held: {self.reason}."
        whole, left = duration_text(self.prove_for), duration_text(self.seconds_left or 0)
        rule = f"The repair holds after {whole} under traffic with no link down and no warning"
        if self.reason:
            return f"{rule}. The test waits, with {left} to go: {self.reason}."
        return f"{rule}: {left} to go."

    def to_json(self) -> RepairJson:
        return {
            "state": self.state,
            **self.remark.to_json(),
            "covers": list(self.covers),
            "left_open": list(self.left_open),
            "reason": self.reason,
            "isolated": list(self.isolated),
            "seconds_left": self.seconds_left,
            "summary": self.summary,
        }


class WindowReport(NamedTuple):
    silence: int
    links: int
    worse: tuple[str, ...]  # A sentence for each link that came back worse, or not at all.
    missing: int = 0  # How many of those did not come back.
    unchecked: tuple[str, ...] = ()  # A sentence for each link that could not be compared.

    @property
    def verdict(self) -> str:
        if not self.links:
            return "no link was checked" if self.unchecked else "no link to check"
        counts = {
            "did not come back": self.missing,
            "came back worse": len(self.worse) - self.missing,
            "could not be checked": len(self.unchecked),
        }
        links = plural(self.links, "link")
        parts = [
            f"{links} {text}" if count == self.links else f"{count:,} of {links} {text}"
            for text, count in counts.items()
            if count
        ]
        return "; ".join(parts) or f"{links} as before"


class SilenceJson(TypedDict):
    id: int
    state: Literal["pending", "active", "ended"]
    starts_at: Time
    ends_at: Time
    cancelled_at: Annotated[Time | None, Doc("Set if it was ended before it began.")]
    every: Annotated[str | None, Doc("The weekly schedule that it is an occurrence of.")]
    series: Annotated[int | None, Doc("The `id` of the schedule's first occurrence.")]
    repeats: Annotated[bool, Doc("Whether the schedule goes on after this occurrence.")]
    repeats_until: Time | None
    incident: int | None
    incidents: Annotated[list[int], Doc("The open incidents that it covers now.")]
    key: str | None
    kinds: list[Annotated[str, SchemaOf(Kind)]]
    nodes: list[str]
    maintenance: bool
    by: str | None
    comment: str | None
    came_back_worse: Annotated[list[str] | None, Doc("Set once a maintenance window is checked.")]
    not_checked: list[str] | None
    verdict: str | None


@dataclass(frozen=True, slots=True)
class Silence:
    """Mutes alerts for incidents that match all of the given `key`, `kinds` and `nodes`."""

    id: int
    starts: float
    ends: float
    remark: Remark
    key: str | None = None
    kinds: tuple[Kind, ...] = ()
    nodes: tuple[str, ...] = ()  # As typed.
    patterns: tuple[str, ...] = ()  # The same, with host lists expanded.
    maintenance: bool = False
    report: WindowReport | None = None
    incident: int | None = None  # The incident that `key` was taken from.
    moved: bool = False  # Its times were shifted after a jump of the clock.
    every: str | None = None  # The weekly schedule that it is an occurrence of.
    until: float | None = None  # When the schedule ends.
    series: int | None = None  # The id of the schedule's first occurrence.
    resumes: float | None = None  # The next occurrence is the first after this, and is yet to come.
    request: tuple[str, str] | None = None  # The id and a digest of the request that made it.

    def holds_at(self, time: float) -> bool:
        return self.starts <= time < self.ends

    def occurrence_from(self, time: float) -> Self | None:
        """Return the rest of the occurrence that holds at `time`, or else the next, if any."""
        assert self.every
        schedule, until = parse_schedule(self.every), self.until or math.inf
        starts, ends = schedule.span_from(time)
        starts, ends = max(starts, time), min(ends, until)
        resumes = ends if schedule.span_from(ends)[0] < until and ends < until else None
        fresh = replace(self, starts=starts, ends=ends, resumes=resumes, report=None, moved=False)
        return fresh if starts < ends else None

    def to_json(self, now: float, incidents: Iterable[int] = ()) -> SilenceJson:
        return {
            "id": self.id,
            "state": "ended" if now >= self.ends else "pending" if now < self.starts else "active",
            "starts_at": iso_time(self.starts),
            "ends_at": iso_time(max(self.starts, self.ends)),
            "cancelled_at": iso_time(self.ends) if self.ends < self.starts else None,
            "every": self.every,
            "series": self.series,
            "repeats": self.resumes is not None,
            "repeats_until": iso_time(self.until) if self.until else None,
            "incident": self.incident,
            "incidents": list(incidents),
            "key": self.key,
            "kinds": list(self.kinds),
            "nodes": list(self.nodes),
            "maintenance": self.maintenance,
            "by": self.remark.by,
            "comment": self.remark.comment,
            "came_back_worse": list(self.report.worse) if self.report else None,
            "not_checked": list(self.report.unchecked) if self.report else None,
            "verdict": self.report.verdict if self.report else None,
        }
