"""The account of one job or incident: what it has lost, and what it is measured to lose."""

import math
import statistics
from collections import deque
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np

from fabwatch.engine.impact.cost.losses import Timeline
from fabwatch.engine.impact.jobs.downs import Down, FailureEvidence, fatal_down, touches
from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.step import Step
from fabwatch.model.cost import Observation, Waste
from fabwatch.model.estimate import NOTHING, Range, total, worst
from fabwatch.model.finding import Outage, TrafficEffect
from fabwatch.model.job import Measure
from fabwatch.model.rules import Rules
from fabwatch.model.run import Bounce
from fabwatch.util.arrays import Indices

_BASELINE_SAMPLES, _RECENT_SAMPLES, _MIN_SAMPLES = 240, 12, 3
_TOLERANCE = 0.02  # Of throughput. A smaller difference counts as agreement.
_STANDARD_ERRORS = 3
_MAX_DOWNS = 500  # For one job. Explained downs are dropped first, then the oldest.

_IncidentOutage = tuple[int, Outage]


class _PaceRecord:
    """The usual and the recent samples of one measure of one job."""

    def __init__(self, job: str, measure: Measure) -> None:
        self._job, self._measure = job, measure
        self._usual: deque[tuple[float, float]] = deque(maxlen=_BASELINE_SAMPLES)
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_SAMPLES)
        self._slowed_since: float | None = None

    def add(self, time: float, value: float) -> None:
        if len(self._recent) == _RECENT_SAMPLES and self._slowed_since is None:
            self._usual.append(self._recent[0])
        self._recent.append((time, value))

    def set_onset(self, slowed_since: float | None) -> None:
        """Set when the job's present loss began. Later samples stay out of its baseline."""
        if slowed_since is None and self._slowed_since is not None:
            self._recent.clear()
        elif slowed_since is not None and self._slowed_since is None:
            samples = [*self._usual, *self._recent]
            self._usual = deque((x for x in samples if x[0] < slowed_since), _BASELINE_SAMPLES)
            self._recent = deque((x for x in samples if x[0] >= slowed_since), _RECENT_SAMPLES)
        self._slowed_since = slowed_since

    def compare(self, estimate: Range) -> Observation | None:
        if min(len(self._usual), len(self._recent)) < _MIN_SAMPLES:
            return None
        usual, recent = ([value for _, value in each] for each in (self._usual, self._recent))
        before, now = statistics.median(usual), statistics.fmean(recent)
        timed = self._measure is Measure.STEP_SECONDS
        if before <= 0 or (timed and now <= 0):
            return None
        loss = 1 - (before / now if timed else now / before)
        spread = 1.4826 * statistics.median(abs(value - before) for value in usual) / before
        noise = spread * (1 / len(usual) + 1 / len(recent)) ** 0.5
        slack = _TOLERANCE + _STANDARD_ERRORS * noise
        agrees = estimate.low - slack <= loss <= estimate.high + slack
        return Observation(self._job, self._measure, before, now, loss, estimate, agrees)


class Interruption(NamedTuple):
    at: float
    incident: int
    seconds: Range
    aborted: bool


class Slowdown(NamedTuple):
    loss: Range
    waste: Waste
    since: float
    unpaid_from: float


class Share(NamedTuple):
    alone: Range  # What the job would lose to this incident if it had no other.
    part: Range  # The incident's part of what it does lose.


@dataclass(eq=False, slots=True)
class JobPast:
    """The part of a job's account that is saved across restarts."""

    timeline: Timeline
    slowed_until: float
    hours: Mapping[Waste, Range] = field(default_factory=dict)
    hours_by_incident: dict[int, Range] = field(default_factory=dict)
    interruptions: list[Interruption] = field(default_factory=list)  # Within the window.
    doubts: list[_IncidentOutage] = field(default_factory=list)  # They may prove to be aborts.
    downs: dict[str, Down] = field(default_factory=dict)
    harm_by_link: dict[int, float] = field(default_factory=dict)  # Seconds that each costs alone.
    abort_charged: bool = False  # Whether the job's end has been charged as an abort.
    signs: FailureEvidence = field(default_factory=FailureEvidence)
    held: list[_IncidentOutage] = field(default_factory=list)  # Waiting for the scheduler.


@dataclass(eq=False, slots=True, kw_only=True)
class JobAccount(JobPast):
    placed: PlacedJob
    loss: Range = NOTHING
    recent_loss: Range = NOTHING  # `loss`, plus the stalls of incidents that have resolved.
    losing_since: float | None = None
    killer: Down | None = None
    slowdowns: dict[int, Slowdown] = field(default_factory=dict)  # By incident, in this step.
    paces: dict[Measure, _PaceRecord] = field(default_factory=dict)
    observed: Observation | None = None
    _bounces: dict[str, Bounce] | None = None

    @classmethod
    def open(cls, placed: PlacedJob, past: JobPast | None) -> "JobAccount":
        """Open a job's account, or continue the one that was saved before a restart."""
        if not past:
            start = -math.inf if placed.job.start is None else placed.job.start
            past = JobPast(Timeline([-math.inf] * 3, [start] * 3), placed.started)
        return cls(*(getattr(past, each.name) for each in fields(JobPast)), placed=placed)

    def past(self) -> JobPast:
        return JobPast(*(getattr(self, each.name) for each in fields(JobPast)))

    def runs(self, now: float) -> bool:
        return self.placed.ended > now

    @property
    def bounces(self) -> Mapping[str, Bounce]:
        if self._bounces is None:
            self._bounces = {name: x.as_bounce() for name, x in self.downs.items() if x.times}
        return self._bounces

    def record_down(self, name: str, down: Down) -> None:
        old = self.downs.get(name)
        if old and old.until >= self.placed.ended:  # It stays as it was when the job ended.
            down = down._replace(until=old.until, inactive=old.inactive, disabled=old.disabled)
        if old and old.avoided:
            down = down._replace(avoided=True)
        if down != old:
            self.downs[name], self._bounces = down, None
        if len(self.downs) > _MAX_DOWNS:
            del self.downs[min(self.downs, key=lambda x: not self.downs[x].explained)]

    def find_killer(self, rules: Rules, step: Step, cut: Mapping[int, Indices]) -> None:
        """Update the evidence of when the job stopped, and find the down that ended it, if any."""
        sent_at, stale_since = self.signs
        if not self.runs(step.now):
            # A scheduler may report an end long afterwards. Downs since then are not the job's.
            own = {name: down for name, down in self.downs.items() if touches(down, self.placed)}
            if len(own) < len(self.downs):
                self.downs, self._bounces = own, None
        elif step.inputs.jobs_stale:
            self.signs = FailureEvidence(sent_at, min(stale_since, step.now))
        elif self.downs or stale_since < math.inf:
            self.signs = FailureEvidence(
                step.placement.sent_at(self.placed) if self.downs else sent_at
            )
        for name, down in self.downs.items() if cut else ():
            if (
                down.link in cut
                and not down.on_host
                and down.until >= min(step.now, self.placed.ended)
            ):
                is_cut = np.isin(cut[down.link], self.placed.hosts).any()
                self.downs[name] = down._replace(avoided=not is_cut)
        self.killer = fatal_down(rules, step, self.placed, self.downs.values(), self.signs)

    def lost(self, link: int) -> bool:
        return any(down.link == link for down in self.downs.values())

    def record_harm(self, link: int, seconds: float) -> None:
        if seconds > 0:
            self.harm_by_link[link] = self.harm_by_link.get(link, 0) + seconds

    def slowed(self) -> dict[int, Range]:
        """Share the job's worst slowdown among its incidents, in proportion to their own."""
        losses = {incident: each.loss for incident, each in self.slowdowns.items()}
        return _share_out(worst(losses.values()), losses) if losses else {}

    def settle(
        self, slowed: Mapping[int, Range], window: float, unresolved: Container[int]
    ) -> dict[int, Share]:
        """Set `loss`, counting the interruptions of the window, and share it among incidents."""
        stalled, recent = dict[int, Range](), NOTHING
        onsets = [each.since for each in self.slowdowns.values()]
        for at, incident, seconds, _ in self.interruptions:
            recent += (lost := seconds * (1 / window))
            if incident in unresolved:
                stalled[incident] = stalled.get(incident, NOTHING) + lost
                onsets.append(at)
        parts = dict(slowed)
        for incident, lost in stalled.items():
            parts[incident] = parts.get(incident, NOTHING) + lost
        slowdown = total(slowed.values())
        self.loss = _both(slowdown, total(stalled.values())) if parts else NOTHING
        self.recent_loss = _both(slowdown, recent) if self.interruptions else self.loss
        self.losing_since = min(onsets) if self.loss.expected else None
        shares = {}
        for incident, part in _share_out(self.loss, parts).items():
            own = self.slowdowns[incident].loss if incident in self.slowdowns else NOTHING
            shares[incident] = Share(_both(own, stalled.get(incident, NOTHING)), part)
        return shares


@dataclass(slots=True)
class IncidentAccount:
    hours: Mapping[Waste, Range] = field(default_factory=dict)
    hours_stranded: float = 0.0
    # In this step:
    harms: list[TrafficEffect] = field(default_factory=list)
    shares: dict[JobAccount, Share] = field(default_factory=dict)
    touched: Sequence[JobAccount] = ()  # Jobs hit or at risk, largest first.


def observe_paces(step: Step, jobs: Iterable[JobAccount]) -> None:
    """Add the step's measurements to the running jobs, and compare each with its estimate."""
    samples: dict[tuple[JobAccount, Measure, float], list[float]] = {}
    if not (running := [x for x in jobs if (step.inputs.paces or x.paces) and x.runs(step.now)]):
        return
    by_name = {name: x for x in running for name in x.placed.job.names}
    by_host = {host: x for x in running if step.inputs.paces for host in x.placed.hosts.tolist()}
    for time, measure, value, name, host in step.inputs.paces:
        node = step.wiring.find_node(host) if host else None
        job = by_name.get(name or "") or (None if node is None else by_host.get(node))
        if job and time >= (job.placed.job.start or time):
            samples.setdefault((job, measure, time), []).append(value)
    for (job, measure, time), values in samples.items():
        if measure not in job.paces:
            job.paces[measure] = _PaceRecord(job.placed.job.name, measure)
        job.paces[measure].add(time, statistics.fmean(values))
    for job in (x for x in running if x.paces):
        for record in job.paces.values():
            record.set_onset(job.losing_since)
        # Prefer step time, since that is what the estimate predicts.
        found = (job.paces[each].compare(job.loss) for each in Measure if each in job.paces)
        job.observed = next(filter(None, found), None)


def _both(slowdown: Range, stalled: Range) -> Range:
    """Combine two losses: a job that is stalled part of the time is slowed in the rest."""
    if stalled is NOTHING:
        return slowdown
    return Range.across(lambda slow, stall: 1 - (1 - slow) * (1 - min(stall, 1)), slowdown, stalled)


def _share_out(whole: Range, claims: Mapping[int, Range]) -> dict[int, Range]:
    if expected := sum([claim.expected for claim in claims.values()]):
        return {key: whole * (x.expected / expected) for key, x in claims.items() if x.high}
    high = sum([claim.high for claim in claims.values()])
    return {key: whole * (x.high / high) for key, x in claims.items() if x.high}


def distinct_gpus(jobs: Collection[JobAccount], now: float) -> int:
    """Count the jobs' GPUs once each. An ended job's GPUs may since be another job's."""
    runs, total = [each.placed for each in jobs], 0
    for run in runs:
        successors = runs if run.ended <= now else ()
        later = [x for x in successors if x.first_seen >= run.ended and x.ended > run.ended]
        if not later:
            total += run.job.gpus
        elif all(x.job.name != run.job.name for x in later):
            left = set(run.job.nodes).difference(*(x.job.nodes for x in later))
            total += run.job.gpus * len(left) // max(len(run.job.nodes), 1)
    return total


def share_of(gpus: int, lost: Range) -> Range:
    if not gpus:
        return NOTHING
    share = Range(lost.low / gpus, lost.expected / gpus, lost.high / gpus)
    return share if share.high <= 1 else Range.across(lambda each: min(each, 1), share)
