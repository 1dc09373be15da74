"""Finds the counts that a link down, or a job's start or end, accounts for."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.step import Step
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import Bools, Doubles, Indices, smallest, which


class _Disruption(NamedTuple):
    start: float
    end: float
    job: PlacedJob | None  # The only job whose adapters notice it, if that is known.


def on_own_link(step: Step, ports: Indices, opened: Doubles) -> Bools:
    """Whether each port's link was down in or just before the window that `opened` then."""
    lately = step.down_log.disturbed_at[ports] > opened - step.rules.at(ports).rates.settle
    disturbed: Bools = lately | (step.readings.working_gbps[ports] == 0)
    return disturbed


class Disruptions:
    """The link downs, and the starts and ends of jobs, that may show in one step's windows."""

    def __init__(self, rules: Rules, step: Step, ports: Indices, opened: Doubles) -> None:
        self._rules, self._step = rules, step
        after = smallest(opened - step.rules.at(ports).rates.settle)
        self._found = _disruptions(rules, step, after)

    def __bool__(self) -> bool:
        return bool(self._found)

    def explain(self, ports: Indices, opened: Doubles, since: Doubles | float = np.inf) -> Bools:
        """Whether each port's counts, high `since` then, came with a disruption that lasts."""
        step, excused = self._step, np.zeros(len(ports), np.bool_)
        settle, spacing = step.rules.at(ports).rates.settle, step.readings.spacing[ports]
        earliest = since + settle + np.maximum(spacing, self._rules.rates.window, dtype=np.float64)
        on_switch, nodes = ~step.wiring.on_host[ports], step.wiring.node_of[ports]
        for start, end, job in self._found:
            follows = (start < earliest) & (opened < end + settle)
            if job:
                in_job = np.zeros(len(step.wiring.nodes), np.bool_)
                in_job[job.hosts] = True
                follows &= on_switch | in_job[nodes]
            excused |= follows
        return excused


def _disruptions(rules: Rules, step: Step, after: float) -> set[_Disruption]:
    wiring, traffic = step.wiring, step.placement.traffic
    found = {
        _Disruption(time, time, job)
        for job in traffic.jobs
        for time in (job.job.start, job.ended)
        if time and after < time <= step.now and not job.assumed
    }
    for port, start, by, ended in _downs(step, after):
        # A job gives up on a dead peer, so what goes on after that has another cause.
        if (end := min(ended, by + rules.impact.hang)) > after:
            on_host = traffic.on_host.get(wiring.node_of.item(wiring.ends(port)[0]), ())
            own: list[PlacedJob | None] = [job for job in on_host if not job.assumed]
            found.update(_Disruption(start, end, job) for job in own or [None])
    return found


def _downs(step: Step, after: float) -> Iterator[tuple[int, float, float, float]]:
    """Yield a port of each link that went down or was shut down, between when, and until when."""
    log, busy_at = step.down_log, step.placement.busy_at
    for link in step.ever_down[log.disturbed_at[step.ever_down] > after].tolist():
        if history := log.histories.get(link):
            for each in history.losses:
                if each.times and (ended := each.ended or step.now) > after:
                    yield link, each.after, each.by, ended
    for port in which(log.state.disabled_until == np.inf).tolist():
        if (stopped := busy_at.item(port)) > -np.inf:
            yield port, stopped, stopped, step.now
