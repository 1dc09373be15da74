"""Prices every incident, sharing each job's loss among those that cause it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from fabwatch.engine.impact.assumptions import assumptions
from fabwatch.engine.impact.interruptions import Timeline
from fabwatch.engine.impact.placement import PlacedJob
from fabwatch.engine.impact.slowdown import slowdowns
from fabwatch.engine.step import Step
from fabwatch.model.estimate import NOTHING, Range
from fabwatch.model.finding import Harm
from fabwatch.model.incident import Impact
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import JobCost
from fabwatch.model.units import HOUR


class _Interruption(NamedTuple):
    at: float
    incident: int
    seconds: Range


@dataclass(eq=False, slots=True)
class _JobAccount:
    placed: PlacedJob
    timeline: Timeline
    slowed_until: float
    hours: Range = NOTHING
    loss: Range = NOTHING
    interruptions: list[_Interruption] = field(default_factory=list)  # Within the window.
    slowdowns: dict[int, Range] = field(default_factory=dict)  # By incident, in this step.


@dataclass(slots=True)
class _IncidentAccount:
    hours: Range = NOTHING
    has_slowed: bool = False
    # By job, in this step: the loss that it alone would cause, and its share of the job's.
    losses: dict[_JobAccount, tuple[Range, Range]] = field(default_factory=dict)


class Pricing:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._jobs: dict[tuple[str, float | None], _JobAccount] = {}
        self._incidents: dict[int, _IncidentAccount] = {}
        self._last_step: float | None = None
        self.gpu_hours_lost = NOTHING

    def update(self, step: Step, harms: Mapping[int, Sequence[Harm]]) -> dict[int, Impact]:
        """Take the present harms of every unresolved incident, by id."""
        previous, self._last_step = self._last_step or step.now, step.now
        self._follow_jobs(step)
        since: dict[int, float] = {}
        for incident, each in harms.items():
            account = self._incidents.setdefault(incident, _IncidentAccount())
            account.losses = {}
            for harm in each:
                self._interrupt(step, incident, harm)
                if harm.since is not None:
                    self._slow(step, incident, harm)
                    # A fault was already costing time while it was being confirmed.
                    began = previous if account.has_slowed else harm.since
                    since[incident] = min(began, since.get(incident, began))
            account.has_slowed |= incident in since
        for job in self._jobs.values():
            if job.slowdowns or job.interruptions or job.loss is not NOTHING:
                self._settle(step.now, job, since, harms)
        return {incident: self._impact(step, incident, each) for incident, each in harms.items()}

    def merge(self, part: int, whole: int) -> None:
        """Move what one incident has cost to the incident that has taken it in."""
        old = self._incidents.pop(part, _IncidentAccount())
        account = self._incidents.setdefault(whole, _IncidentAccount())
        account.hours += old.hours
        account.has_slowed |= old.has_slowed
        for job in self._jobs.values():
            job.interruptions = [
                each._replace(incident=whole) if each.incident == part else each
                for each in job.interruptions
            ]

    def close(self, incident: int) -> None:
        self._incidents.pop(incident, None)

    def job_costs(self, now: float) -> tuple[JobCost, ...]:
        return tuple(
            JobCost(*key, job.placed.job.gpus, job.placed.ended > now, job.loss, job.hours)
            for key, job in self._jobs.items()
        )

    def _follow_jobs(self, step: Step) -> None:
        before, self._jobs = self._jobs, {}
        for placed in step.placement.jobs:
            key = placed.job.name, placed.job.start
            start = placed.first_seen if placed.job.start is None else placed.job.start
            job = before.get(key) or _JobAccount(placed, Timeline(placed.job), start)
            job.placed, job.slowdowns = placed, {}
            self._jobs[key] = job

    def _account(self, placed: PlacedJob) -> _JobAccount:
        return self._jobs[placed.job.name, placed.job.start]

    def _interrupt(self, step: Step, incident: int, harm: Harm) -> None:
        on_host = step.wiring.on_host
        # A switch that takes host links with it aborts jobs, which makes its other links moot.
        outages = [(bool(on_host[step.wiring.ends(x.link)[0]]), x) for x in harm.outages]
        hit: set[tuple[PlacedJob, float]] = set()
        for is_host_link, outage in sorted(outages, key=lambda each: not each[0]):
            for placed in step.placement.crossing(outage.link):
                if placed.ran_in(outage.after, outage.by) and (placed, outage.by) not in hit:
                    hit.add((placed, outage.by))
                    job = self._account(placed)
                    lost = job.timeline.interrupt(
                        self._rules.impact, placed.job, outage, is_host_link
                    )
                    job.interruptions.append(_Interruption(step.now, incident, lost))
                    self._charge(job, incident, lost)

    def _slow(self, step: Step, incident: int, harm: Harm) -> None:
        losses: dict[PlacedJob, Range] = {}
        for placed, loss in slowdowns(self._rules, step, harm):
            losses[placed] = _worse(loss, losses.get(placed, NOTHING))
        for placed, loss in losses.items():
            job = self._account(placed)
            waiting = harm.down and not placed.assumed and not job.timeline.is_restarting(step.now)
            if waiting and step.placement.is_halted(placed):
                loss = Range(loss.low, 1, 1)
            job.slowdowns[incident] = _worse(loss, job.slowdowns.get(incident, NOTHING))

    def _settle(
        self, now: float, job: _JobAccount, since: Mapping[int, float], unresolved: Container[int]
    ) -> None:
        # The worst bottleneck rules, and the incidents share it in proportion to their own.
        slowdown = reduce(_worse, job.slowdowns.values(), NOTHING)
        slowed = _share_out(slowdown, job.slowdowns)
        if slowed:
            seconds = max(0.0, now - max(job.slowed_until, min(since[key] for key in slowed)))
            job.slowed_until = now
            for incident, share in slowed.items():
                self._charge(job, incident, share * seconds)

        window = self._rules.impact.window
        job.interruptions = [each for each in job.interruptions if now - each.at < window]
        stalls: dict[int, Range] = {}
        for _, incident, seconds_lost in job.interruptions:
            if incident in unresolved:
                stalls[incident] = stalls.get(incident, NOTHING) + seconds_lost * (1 / window)
        parts = {
            incident: slowed.get(incident, NOTHING) + stalls.get(incident, NOTHING)
            for incident in slowed.keys() | stalls.keys()
        }
        job.loss = _both(slowdown, sum(stalls.values(), NOTHING)) if parts else NOTHING
        for incident, share in _share_out(job.loss, parts).items():
            alone = _both(job.slowdowns.get(incident, NOTHING), stalls.get(incident, NOTHING))
            self._incidents[incident].losses[job] = alone, share

    def _charge(self, job: _JobAccount, incident: int, seconds: Range) -> None:
        hours = seconds * (job.placed.job.gpus / HOUR)
        job.hours += hours
        self._incidents[incident].hours += hours
        self.gpu_hours_lost += hours

    def _impact(self, step: Step, incident: int, harms: Sequence[Harm]) -> Impact:
        account = self._incidents[incident]
        losing = {job.placed: losses for job, losses in account.losses.items()}
        links = [link for harm in harms for link in harm.links]
        exposed = {
            placed: None
            for link in links
            for placed in step.placement.crossing(link)
            if placed.ended > step.now
        }
        affected = sum(placed.job.gpus for placed in losing)
        alone = sum((loss * placed.job.gpus for placed, (loss, _) in losing.items()), NOTHING)
        shared = sum((loss * placed.job.gpus for placed, (_, loss) in losing.items()), NOTHING)
        jobs = sorted({*losing, *exposed}, key=lambda placed: (-placed.job.gpus, placed.job.name))
        return Impact(
            gpus_affected=affected,
            gpus_at_risk=sum(placed.job.gpus for placed in exposed),
            jobs=tuple(dict.fromkeys(placed.job.name for placed in jobs if not placed.assumed)),
            utilization_loss=alone * (1 / affected) if affected else NOTHING,
            gpus_lost=shared,
            gpu_hours_lost=account.hours,
            priced=not links or any(map(step.placement.can_price, links)),
            assumptions=assumptions(self._rules, step, harms, jobs, account.hours),
        )


def _worse(one: Range, other: Range) -> Range:
    return Range.across(max, one, other)


def _both(slowdown: Range, stalled: Range) -> Range:
    """A job that is stalled part of the time is slowed in the rest."""
    return Range.across(lambda slow, stall: 1 - (1 - slow) * (1 - min(stall, 1)), slowdown, stalled)


def _share_out(whole: Range, claims: Mapping[int, Range]) -> dict[int, Range]:
    weights = {key: claim.expected for key, claim in claims.items()}
    if not any(weights.values()):
        weights = {key: claim.high for key, claim in claims.items()}
    total = sum(weights.values())
    return {key: whole * (weights[key] / total) for key, claim in claims.items() if claim.high}
