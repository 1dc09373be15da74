"""Finds the counts that a link down, or a job's start or end, accounts for."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.step import Step
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import Bools, Doubles, Indices, which


class _Disruption(NamedTuple):
    start: float
    end: float
    job: PlacedJob | None  # The only job whose adapters notice it, if that is known.


def on_own_link(step: Step, ports: Indices, opened: Doubles) -> Bools:
    """Whether each port's link was down in or just before the window that `opened` then."""
    lately = step.down_log.disturbed_at[ports] > opened - step.rules.at(ports).rates.settle
    disturbed: Bools = lately | (step.readings.working_gbps[ports] == 0)
    return disturbed


def elsewhere(rules: Rules, step: Step, ports: Indices, since: Doubles, opened: Doubles) -> Bools:
    """Whether each port's counts, high `since` then, came with a disruption that still lasts."""
    wiring, settle = step.wiring, step.rules.at(ports).rates.settle
    excused = np.zeros(len(ports), np.bool_)
    earliest = since + settle + np.maximum(step.readings.spacing[ports], rules.rates.window)
    for start, end, job in _disruptions(rules, step, float((opened - settle).min())):
        follows = (start < earliest) & (opened < end + settle)
        if job:
            follows &= ~wiring.on_host[ports] | np.isin(wiring.node_of[ports], job.hosts)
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
    for link in which(log.disturbed_at > after).tolist():
        if history := log.histories.get(link):
            yield from (
                (link, x.after, x.by, x.ended or step.now) for x in history.losses if x.times
            )
    for port in which((log.state.disabled_until == np.inf) & (busy_at > -np.inf)).tolist():
        yield port, busy_at.item(port), busy_at.item(port), step.now
