"""One run of a job as fabwatch saw it, and whether the network was to blame."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Literal, NamedTuple, NotRequired, final

import numpy as np
from typing_extensions import TypedDict

from fabwatch.model.cost import Cost, CostJson, Observation, ObservationJson, Waste
from fabwatch.model.estimate import NOTHING, Range, RangeJson
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.incident import Incident
from fabwatch.model.job import Job, Outcome
from fabwatch.model.json_types import Doc, SchemaOf, Time
from fabwatch.model.kinds import Kind
from fabwatch.model.topology import Port, PortJson, link_name
from fabwatch.model.wording import range_text
from fabwatch.util.arrays import Indices
from fabwatch.util.units import HOUR, duration_text, iso_time, list_some, optional_time, plural

_NOTICEABLE = 0.01  # The share of a job's throughput. A smaller loss is within the noise.
TOO_BLIND = 0.1  # The share of a job's watched time for which its links may be unreadable.
_MIN_PRINTED_HOURS = 0.05  # GPU-hours.
_EXPLAINED = ", in a restart, shutdown or maintenance"


class Blame(StrEnum):
    NETWORK = "network"
    NO_EVIDENCE = "no_evidence"
    BLIND = "blind"


class EventJson(TypedDict):
    time: Time
    ports: list[PortJson]
    summary: str


@final
class BounceJson(EventJson):
    kind: Literal["bounce"]
    times: int
    explained: bool


@final
class ExposureJson(EventJson):
    kind: Annotated[str, SchemaOf(Kind)]
    incident: int
    severity: Annotated[str, SchemaOf(Severity)]
    action: str
    gpu_hours_lost: RangeJson


class VerdictJson(TypedDict):
    verdict: Annotated[str, SchemaOf(Blame)]
    effect: Literal["killed", "slowed"] | None
    summary: str
    incident: int | None
    ports: list[PortJson]


class JobJson(CostJson):
    job: str
    title: str | None
    user: NotRequired[Annotated[str | None, Doc("Its owner.")]]
    gpus: int
    running: bool
    stale: bool
    start: Time | None
    end: Time | None
    outcome: Annotated[str, SchemaOf(Outcome)] | None
    profile: str | None
    unmatched_hosts: list[str]
    priced: NotRequired[Annotated[bool, Doc("If false, the job may have lost more than this.")]]
    utilization_loss: RangeJson
    observed: ObservationJson | None


class RunJson(JobJson, VerdictJson):
    nodes: list[str]
    watched_seconds: int
    blind_seconds: int
    events: list[ExposureJson | BounceJson]


class Bounce(NamedTuple):
    ports: tuple[Port, ...]
    at: float  # The first sample that showed it.
    times: int
    explained: bool  # By a shutdown, a restart or planned work.
    after: float = math.inf  # The last sample before it.
    logged_at: float | None = None  # Its time in a log.

    def to_json(self) -> BounceJson:
        often = "once" if self.times == 1 else f"{self.times:,} times"
        why = _EXPLAINED if self.explained else ""
        return {
            "time": iso_time(self.logged_at or self.at),
            "kind": "bounce",
            "ports": [port.to_json() for port in self.ports],
            "summary": f"{link_name(self.ports)} went down {often}{why}",
            "times": self.times,
            "explained": self.explained,
        }


class Culprit(NamedTuple):
    summary: str
    ports: tuple[Port, ...]  # Only the ports of links that the job crossed.
    incident: int | None
    may_be_host: bool = False  # The links may have gone down because their host crashed.


class Exposure(NamedTuple):
    """A fault on a job's links. It may be one of several that its incident stands for."""

    incident: int
    kind: Kind
    severity: Severity
    began_at: float
    summary: str
    action: str
    ports: tuple[Port, ...]
    cleared_at: float | None = None
    gpu_hours_lost: Range = NOTHING  # Lost by this job.
    is_isolated: bool = False  # It stopped because its link was taken out of service.

    @classmethod
    def from_finding(
        cls, incident: Incident, finding: Finding, ports: Iterable[Port]
    ) -> "Exposure":
        details = finding.began_at, finding.summary, incident.lead.action
        return cls(incident.id, finding.kind, incident.severity, *details, tuple(ports))

    def as_culprit(self) -> Culprit:
        verb = "isolated" if self.is_isolated else "cleared"
        ended = f" ({verb} at {iso_time(round(self.cleared_at))})" if self.cleared_at else ""
        return Culprit(self.summary + ended, self.ports, self.incident)

    def to_json(self) -> ExposureJson:
        return {
            "time": iso_time(self.began_at),
            "kind": self.kind,
            "ports": [port.to_json() for port in self.ports],
            "summary": self.as_culprit().summary,
            "incident": self.incident,
            "severity": self.severity,
            "action": self.action,
            "gpu_hours_lost": self.gpu_hours_lost.to_json(),
        }


class Verdict(NamedTuple):
    blame: Blame
    summary: str
    effect: Literal["killed", "slowed"] | None = None
    culprit: Culprit | None = None

    def to_json(self) -> VerdictJson:
        return {
            "verdict": self.blame,
            "effect": self.effect,
            "summary": self.summary,
            "incident": self.culprit.incident if self.culprit else None,
            "ports": [port.to_json() for port in self.culprit.ports] if self.culprit else [],
        }


@dataclass(slots=True, eq=False)  # Never changed, but one is built for each job in every step.
class Run:
    job: Job
    ended: float | None
    profile: str | None = None
    hosts: Indices = field(default_factory=lambda: np.zeros(0, np.intp))  # Nodes of the wiring.
    unmatched: tuple[str, ...] = ()  # Its hosts that no known port belongs to.
    stale: bool = False
    utilization_loss: Range = NOTHING
    recent_loss: Range = NOTHING  # The same, with the stalls of incidents that have resolved.
    cost: Cost = field(default_factory=Cost)
    observed: Observation | None = None
    exposures: tuple[Exposure, ...] = ()
    bounces: tuple[Bounce, ...] = ()
    killed_by: Culprit | None = None
    slowed_by: Culprit | None = None  # Its costliest fault, however small.
    doubt: str | None = None  # Why it cannot be cleared, though its links were read.
    cabled: bool = True  # False: nothing is known beyond its hosts' ports.
    watched_from: float | None = None  # None: it was over before fabwatch began to watch.
    watched_seconds: float = 0.0
    blind_seconds: float = 0.0
    blind_at_last: bool = False

    @property
    def running(self) -> bool:
        return self.ended is None

    @property
    def verdict(self) -> Verdict:
        return self._blamed() or self._undecided() or self._cleared()

    @property
    def killed_by_network(self) -> bool:
        """Whether it was killed, and no failed device or crashed host is suspected."""
        culprit = self.killed_by
        return culprit is not None and not (culprit.may_be_host or self._is_device(culprit))

    @property
    def priced(self) -> bool:
        """Whether the cost is complete. If not, the job may have lost more than was seen."""
        return not self._blind_reason() and bool(not self.doubt or self._blamed())

    def to_json(self) -> JobJson:
        job = self.job
        return {
            "job": job.name,
            "title": job.title,
            "user": job.user,
            "gpus": job.gpus,
            "running": self.running,
            "stale": self.stale,
            "start": optional_time(job.start),
            "end": optional_time(self.ended),
            "outcome": job.outcome,
            "profile": self.profile,
            "unmatched_hosts": list(self.unmatched),
            "priced": self.priced,
            "utilization_loss": self.utilization_loss.to_json(),
            **self.cost.to_json(),
            "observed": self.observed.to_json() if self.observed else None,
        }

    def timeline_json(self) -> RunJson:
        return {
            **self.to_json(),
            "nodes": list(self.job.nodes),
            **self.verdict.to_json(),
            "watched_seconds": round(self.watched_seconds),
            "blind_seconds": round(self.blind_seconds),
            "events": sorted(self._events(), key=lambda event: event["time"].rstrip("Z")),
        }

    def _events(self) -> Iterator[ExposureJson | BounceJson]:
        """List the faults and link downs. A node's restart is one event for all of its links."""
        yield from map(Exposure.to_json, self.exposures)
        yield from (each.to_json() for each in self.bounces if not each.explained)
        reported = {port for x in self.exposures if x.kind is Kind.NODE_DOWN for port in x.ports}
        explained = [
            each for each in self.bounces if each.explained and each.ports[0] not in reported
        ]
        counts = Counter(port.node for each in explained for port in each.ports)
        by_node: dict[str, list[Bounce]] = {}
        for each in explained:
            node = max((port.node for port in each.ports), key=counts.__getitem__)
            by_node.setdefault(node, []).append(each)
        for node, bounces in by_node.items():
            links = dict.fromkeys(each.ports for each in bounces)
            ports = tuple(port for link in links for port in link)
            event = Bounce(ports, bounces[0].at, sum(x.times for x in bounces), True).to_json()
            if len(links) > 1:
                event["summary"] = f"{len(links):,} links of {node} went down{_EXPLAINED}"
            yield event

    def _is_device(self, culprit: Culprit) -> bool:
        kinds = {x.kind for x in self.exposures if x.incident == culprit.incident}
        return Kind.DEVICE_FAULT in kinds

    def _blamed(self) -> Verdict | None:
        if culprit := self.killed_by:
            what = "A failed device" if self._is_device(culprit) else "The network"
            text = f"{what} probably killed it: {culprit.summary}."
            return Verdict(Blame.NETWORK, text, "killed", culprit)
        hours, culprit = self.cost.gpu_hours_lost, self.slowed_by
        seen = self.watched_seconds - self.blind_seconds
        noticeable = _NOTICEABLE * self.job.gpus * max(seen, HOUR) / HOUR
        slowed = self.recent_loss.expected >= _NOTICEABLE
        # One stall does not slow a short job, but a fault that lasts through it does.
        stalls = self.cost.hours_by_waste.get(Waste.STALLS, NOTHING)
        gpu_hours = self.job.gpus * seen / HOUR
        lasted = hours.expected - stalls.expected >= _NOTICEABLE * gpu_hours > 0
        if culprit and (slowed or lasted or hours.expected >= noticeable > 0):
            text = f"cost it {range_text(hours.to_json())} GPU-hours"
            if slowed and hours.expected < _MIN_PRINTED_HOURS:
                share = range_text(self.recent_loss.to_json(), 100, "%")
                text = f"is costing it {share} of its throughput"
            elif lasted and hours.expected < _MIN_PRINTED_HOURS:
                text = f"cost it {range_text(hours.to_json(), 100 / gpu_hours, '%')} of its time"
            text = f"The network {text}: {culprit.summary}."
            return Verdict(Blame.NETWORK, text, "slowed", culprit)
        return None

    def _blind_reason(self) -> str | None:
        if self.watched_from is None:
            return "it ended before fabwatch knew of it"
        if self.unmatched and len(self.job.nodes) > 1:
            return f"no known port belongs to {list_some(self.unmatched)}"
        if self.blind_at_last:
            when = "cannot be read now" if self.running else "could not be read as it ended"
            return f"some of its links {when}"
        if self.blind_seconds > TOO_BLIND * self.watched_seconds:
            return self._unread_text()
        if not self.cabled and self.job.failed:
            return "no cabling is known, so the links between its switches were not checked"
        return None

    def _unread_text(self) -> str:
        spans = duration_text(self.blind_seconds), duration_text(self.watched_seconds)
        return "some of its links could not be read for {} of {}".format(*spans)

    def _undecided(self) -> Verdict | None:
        if reason := self._blind_reason():
            count = len(list(self._events()))
            seen = f" It did see {plural(count, 'event')}, too small to blame." * bool(count)
            return Verdict(Blame.BLIND, f"Cannot tell, because fabwatch was blind: {reason}.{seen}")
        return Verdict(Blame.BLIND, f"Cannot tell, because {self.doubt}.") if self.doubt else None

    def _cleared(self) -> Verdict:
        text = "No evidence against " + ("the network" if self.cabled else "its hosts' links")
        if self.watched_from and self.watched_from - (self.job.start or 0) > HOUR / 12:
            text += f" since {iso_time(round(self.watched_from))}, when fabwatch first saw the job"
        if count := len(list(self._events())):
            text += f": {plural(count, 'event')} on its links cost it next to nothing"
        elif len(self.job.nodes) == 1:
            text += ": it has one host, so it does not use the scale-out fabric"
        if not self.cabled:
            text += ". No cabling is known, so the links between its switches were not checked"
        if self.blind_seconds:
            text += f". But {self._unread_text()}"
        return Verdict(Blame.NO_EVIDENCE, f"{text}.")


def worst_verdict(verdicts: Sequence[VerdictJson]) -> VerdictJson:
    """Choose the worst verdict among a requeued job's runs. The latest wins a tie."""
    order: list[str] = [Blame.NO_EVIDENCE, Blame.BLIND, Blame.NETWORK]
    worst = max(
        reversed(verdicts), key=lambda x: (order.index(x["verdict"]), x["effect"] == "killed")
    )
    return {
        "verdict": worst["verdict"],
        "effect": worst["effect"],
        "summary": worst["summary"],
        "incident": worst["incident"],
        "ports": worst["ports"],
    }
