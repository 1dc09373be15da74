"""One run of a job as fabwatch saw it, and whether the network was to blame."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from fabwatch.model.arrays import Indices
from fabwatch.model.cost import Cost, Observation
from fabwatch.model.estimate import NOTHING, Range
from fabwatch.model.incident import Incident
from fabwatch.model.job import Job
from fabwatch.model.topology import Port
from fabwatch.model.units import HOUR, duration_text, iso_time, plural, some
from fabwatch.model.wording import range_text

_NOTICEABLE = 0.01  # Of a job's throughput. Less is lost in the noise of its step time.
_TOO_BLIND = 0.1  # Of the time that it was watched.
_TOO_FEW_TO_PRINT = 0.05  # GPU-hours.


class Blame(StrEnum):
    NETWORK = "network"
    NO_EVIDENCE = "no_evidence"
    BLIND = "blind"


class Bounce(NamedTuple):
    ports: tuple[Port, ...]
    at: float  # The first sample that showed it.
    times: int
    explained: bool  # By a shutdown, a restart or planned work.
    after: float = math.inf  # The last sample before it.

    def to_json(self) -> dict[str, Any]:
        often = "once" if self.times == 1 else f"{self.times:,} times"
        why = ", in a restart, shutdown or maintenance" if self.explained else ""
        return {
            "time": iso_time(self.at),
            "kind": "bounce",
            "ports": [port.to_json() for port in self.ports],
            "summary": f"{' ↔ '.join(map(str, self.ports))} went down {often}{why}",
            "times": self.times,
            "explained": self.explained,
        }


class Exposure(NamedTuple):
    """An incident on a job's links, as it last was while the job ran."""

    incident: Incident
    gpu_hours_lost: Range  # By this job.

    def to_json(self) -> dict[str, Any]:
        incident = self.incident
        return {
            "time": iso_time(incident.began_at),
            "kind": incident.kind,
            "ports": [port.to_json() for port in incident.ports],
            "summary": incident.summary,
            "incident": incident.id,
            "severity": incident.severity,
            "action": incident.lead.action,
            "gpu_hours_lost": self.gpu_hours_lost.to_json(),
        }


class Verdict(NamedTuple):
    blame: Blame
    summary: str
    effect: str | None = None  # "killed" or "slowed".
    culprit: Incident | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.blame,
            "effect": self.effect,
            "summary": self.summary,
            "incident": self.culprit and self.culprit.id,
            "ports": [port.to_json() for port in self.culprit.ports] if self.culprit else [],
        }


@dataclass(frozen=True, slots=True, eq=False)
class Run:
    job: Job
    ended: float | None
    profile: str | None = None
    hosts: Indices = field(default_factory=lambda: np.zeros(0, np.intp))  # Nodes of the wiring.
    unmatched: tuple[str, ...] = ()  # Its hosts that no known port belongs to.
    stale: bool = False
    utilization_loss: Range = NOTHING
    cost: Cost = field(default_factory=Cost)
    observed: Observation | None = None
    exposures: tuple[Exposure, ...] = ()
    bounces: tuple[Bounce, ...] = ()
    killed_by: int | None = None  # An incident.
    watched_from: float | None = None  # None: it was over before fabwatch began to watch.
    watched_seconds: float = 0.0
    blind_seconds: float = 0.0
    blind_at_last: bool = False

    @property
    def running(self) -> bool:
        return self.ended is None

    @property
    def verdict(self) -> Verdict:
        return self._blamed() or self._blind() or self._cleared()

    def to_json(self) -> dict[str, Any]:
        job = self.job
        return {
            "job": job.name,
            "title": job.title,
            "gpus": job.gpus,
            "running": self.running,
            "stale": self.stale,
            "start": None if job.start is None else iso_time(job.start),
            "end": None if self.ended is None else iso_time(self.ended),
            "outcome": job.outcome,
            "profile": self.profile,
            "unmatched_hosts": list(self.unmatched),
            "utilization_loss": self.utilization_loss.to_json(),
            **self.cost.to_json(),
            "observed": self.observed and self.observed.to_json(),
        }

    def story_json(self) -> dict[str, Any]:
        events = [*map(Exposure.to_json, self.exposures), *map(Bounce.to_json, self.bounces)]
        return {
            **self.to_json(),
            "nodes": list(self.job.nodes),
            **self.verdict.to_json(),
            "watched_seconds": round(self.watched_seconds),
            "blind_seconds": round(self.blind_seconds),
            "events": sorted(events, key=lambda event: event["time"].rstrip("Z")),
        }

    def _blamed(self) -> Verdict | None:
        for incident, _ in self.exposures:
            if incident.id == self.killed_by:
                text = f"The network probably killed it: {incident.lead.summary}."
                return Verdict(Blame.NETWORK, text, "killed", incident)
        hours = self.cost.gpu_hours_lost
        noticeable = _NOTICEABLE * self.job.gpus * max(self.watched_seconds, HOUR) / HOUR
        slowed = self.running and self.utilization_loss.expected >= _NOTICEABLE
        if self.exposures and (slowed or hours.expected >= noticeable > 0):
            worst = max(self.exposures, key=lambda each: each.gpu_hours_lost.expected).incident
            text = f"The network cost it {range_text(hours.to_json())} GPU-hours: {worst.summary}."
            if slowed and hours.expected < _TOO_FEW_TO_PRINT:
                share = range_text(self.utilization_loss.to_json(), 100, "%")
                text = f"The network is costing it {share} of its throughput: {worst.summary}."
            return Verdict(Blame.NETWORK, text, "slowed", worst)
        return None

    def _blind(self) -> Verdict | None:
        if self.watched_from is None:
            reason = "it ended before fabwatch began to watch"
        elif self.unmatched and len(self.job.nodes) > 1:
            reason = f"no known port belongs to {some(self.unmatched)}"
        elif self.blind_at_last:
            when = "cannot be read now" if self.running else "could not be read as it ended"
            reason = f"some of its links {when}"
        elif self.blind_seconds > _TOO_BLIND * self.watched_seconds:
            reason = (
                f"some of its links could not be read for {duration_text(self.blind_seconds)}"
                f" of {duration_text(self.watched_seconds)}"
            )
        else:
            return None
        events = plural(len(self.exposures) + len(self.bounces), "event")
        seen = (
            f" It did see {events}, too small to blame." if self.exposures or self.bounces else ""
        )
        return Verdict(Blame.BLIND, f"fabwatch was blind: {reason}.{seen}")

    def _cleared(self) -> Verdict:
        text = "No evidence against the network"
        if self.watched_from and self.watched_from - (self.job.start or 0) > HOUR / 12:
            text += f" since {iso_time(round(self.watched_from))}, when fabwatch first saw the job"
        if self.exposures or self.bounces:
            events = plural(len(self.exposures) + len(self.bounces), "event")
            text += f": {events} on its links cost it next to nothing"
        elif len(self.job.nodes) == 1:
            text += ": it has one host, so it does not use the scale-out fabric"
        return Verdict(Blame.NO_EVIDENCE, f"{text}.")


def verdict_on(runs: Sequence[Run] | Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The gravest of a requeued job's, and of those the latest. It takes stored stories too."""
    gravity = {Blame.NO_EVIDENCE: 0, Blame.BLIND: 1, Blame.NETWORK: 2}
    verdicts = [run.verdict.to_json() if isinstance(run, Run) else run for run in reversed(runs)]
    gravest = max(verdicts, key=lambda each: (gravity[each["verdict"]], each["effect"] == "killed"))
    return {name: gravest[name] for name in ("verdict", "effect", "summary", "incident", "ports")}
