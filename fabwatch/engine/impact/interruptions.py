"""The time that a job loses to outages: stalls, and aborts with their lost work."""

import math
from dataclasses import astuple

from fabwatch.engine.impact.physics import stall_seconds
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Outage
from fabwatch.model.job import Job
from fabwatch.model.rules import ImpactRule


def checkpoint_and_restart(rule: ImpactRule, job: Job) -> tuple[Range, Range]:
    checkpoint, restart = job.checkpoint_seconds, job.restart_seconds
    return (
        rule.checkpoint if checkpoint is None else Range.exactly(checkpoint),
        rule.restart if restart is None else Range.exactly(restart),
    )


class Timeline:
    """When one job can next lose time, in the low, the expected and the high case.

    A job that is already waiting or restarting loses nothing more to another outage, and a second
    abort can undo only the work done since the first.
    """

    def __init__(self, job: Job) -> None:
        self._resumes_at = [-math.inf] * 3
        self._restarted_at = [-math.inf if job.start is None else job.start] * 3

    def is_restarting(self, now: float) -> bool:
        return now < self._resumes_at[1]

    def interrupt(self, rule: ImpactRule, job: Job, outage: Outage, on_host: bool) -> Range:
        """The seconds that an outage costs the job."""
        seconds = outage.seconds
        if not on_host:  # Traffic waits only until it is routed another way.
            rerouted = min(seconds.expected, rule.retry_timeout)
            seconds = Range(0, rerouted, min(seconds.high, rule.retry_budget))
        cases = zip(astuple(seconds), *map(astuple, checkpoint_and_restart(rule, job)), strict=True)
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
            if outage.by < self._restarted_at[case]:
                return 0
            undone = min(checkpoint / 2, outage.by - self._restarted_at[case])
            self._resumes_at[case] = self._restarted_at[case] = outage.by + restart
            return undone + restart
        stall = stall_seconds(rule, seconds)
        start = max(outage.after, self._resumes_at[case])
        lost = max(0.0, min(outage.times * stall, outage.by + stall - start))
        self._resumes_at[case] = start + lost
        return lost
