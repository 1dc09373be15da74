"""Estimates the time that a job loses to outages: stalls, and aborts with their lost work."""

import math
from dataclasses import dataclass

from fabwatch.engine.impact.physics import stall_seconds
from fabwatch.engine.impact.traffic import PlacedJob
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Outage
from fabwatch.model.job import Job
from fabwatch.model.rules import ImpactRule


def checkpoint_and_restart(rule: ImpactRule, placed: PlacedJob) -> tuple[Range, Range]:
    checkpoint, restart = placed.job.checkpoint_seconds, placed.job.restart_seconds
    if checkpoint is None and not placed.workload.profile.lockstep:
        checkpoint = 0
    return (
        rule.checkpoint if checkpoint is None else Range.exactly(checkpoint),
        rule.restart if restart is None else Range.exactly(restart),
    )


@dataclass(slots=True)
class Timeline:
    """When one job can next lose time, in the low, the expected and the high case.

    A job that is already waiting or restarting loses nothing more to another outage, and a second
    abort can undo only the work done since the first.
    """

    resumes_at: list[float]
    restarted_at: list[float]

    @classmethod
    def for_job(cls, job: Job) -> "Timeline":
        return cls([-math.inf] * 3, [-math.inf if job.start is None else job.start] * 3)

    def is_restarting(self, now: float) -> bool:
        return now < self.resumes_at[1]

    def interrupt(self, rule: ImpactRule, job: PlacedJob, outage: Outage, on_host: bool) -> Range:
        """The seconds that an outage costs the job."""
        seconds = outage.seconds
        if not on_host:  # Traffic waits only until it is routed another way.
            rerouted = min(seconds.expected, rule.retry_timeout)
            seconds = Range(0, rerouted, min(seconds.high, rule.retry_budget))
        ranges = seconds, *checkpoint_and_restart(rule, job)
        cases = zip(*((x.low, x.expected, x.high) for x in ranges), strict=True)
        low, expected, high = (
            self._lose(rule, case, outage, *values) for case, values in enumerate(cases)
        )
        return Range(min(low, expected), expected, max(expected, high))

    def _lose(
        self,
        rule: ImpactRule,
        case: int,
        outage: Outage,
        seconds: float,
        checkpoint: float,
        restart: float,
    ) -> float:
        if seconds > rule.retry_budget:
            if outage.by < self.restarted_at[case]:
                return 0
            undone = min(checkpoint / 2, outage.by - self.restarted_at[case])
            self.resumes_at[case] = self.restarted_at[case] = outage.by + restart
            return undone + restart
        stall = stall_seconds(rule, seconds)
        start = max(outage.after, self.resumes_at[case])
        lost = max(0.0, min(outage.times * stall, outage.by + stall - start))
        self.resumes_at[case] = start + lost
        return lost
