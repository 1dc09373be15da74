"""Estimates the share of a job's throughput that a lasting fault takes."""

from collections.abc import Iterable, Mapping

import numpy as np

from fabwatch.engine.impact.bandwidth import Bandwidth
from fabwatch.engine.impact.physics import goodput, throughput_loss
from fabwatch.engine.impact.traffic import PlacedJob
from fabwatch.engine.step import Step
from fabwatch.model.cost import Waste
from fabwatch.model.estimate import NOTHING, Range, worse
from fabwatch.model.finding import TrafficEffect
from fabwatch.model.rules import Rules
from fabwatch.model.topology import Tier
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Floats


class Slowdowns:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._bandwidth: Bandwidth | None = None
        self._down: frozenset[int] = frozenset()

    def update(self, step: Step, harms: Iterable[TrafficEffect]) -> None:
        """Record every lasting effect. Faults in one cut add up, whatever their incidents."""
        remaining: dict[int, float] = {}
        for harm in harms:
            for link in harm.links if harm.capacity_lost.high else ():
                remaining[link] = min(1 - harm.capacity_lost.expected, remaining.get(link, 1))
        traffic, known = step.placement.traffic, self._bandwidth
        down = frozenset(step.down_log.state.down)
        if not remaining:
            self._bandwidth = None
        elif not known or (traffic, remaining, down) != (
            known.traffic,
            known.remaining,
            self._down,
        ):
            gbps = _without_faults(step, remaining)
            self._bandwidth = Bandwidth(self._rules.impact, traffic, step.now, gbps, remaining)
        self._down = down

    def job_losses(self, step: Step, harm: TrafficEffect) -> dict[PlacedJob, tuple[int, Range]]:
        """For each running job that crosses an affected link, return the worst link and loss."""
        wiring, placement = step.wiring, step.placement
        losses: dict[PlacedJob, tuple[int, Range]] = {}
        priced: dict[tuple[PlacedJob, Tier, bool], Range] = {}  # A tree's links are mostly alike.
        for link in harm.links:
            jobs = [placed for placed in placement.crossing(link) if placed.ended > step.now]
            between_switches, tier = not wiring.reaches_host(link), wiring.tier(link)
            if jobs and between_switches and not harm.down and placement.is_avoided(link):
                continue
            for placed in jobs:
                lost = self._bandwidth_lost(step, harm, placed, link, between_switches)
                if priced.get(case := (placed, tier, between_switches)) is not lost:
                    priced[case], loss = lost, job_loss(wiring, placed, link, lost)
                    worst, worst_loss = losses.get(placed, (link, loss))
                    worst = link if loss.expected > worst_loss.expected else worst
                    losses[placed] = worst, worse(loss, worst_loss)
        return losses

    def _bandwidth_lost(
        self, step: Step, harm: TrafficEffect, placed: PlacedJob, link: int, between_switches: bool
    ) -> Range:
        if harm.capacity_lost.high and self._bandwidth:
            return self._bandwidth.lost(placed, link)
        if not harm.error_ratio:
            return harm.blocked
        rule, exposed = self._rules.impact, Range.exactly(1)
        trunk = step.placement.traffic.paths.trunk(link)
        if between_switches and trunk and not step.placement.traffic.routed(placed, link):
            # Adaptive routing gives every flow a few of the errors, and static routing one all.
            sprayed = 1 / len(trunk.near.ports)
            exposed = Range(0, sprayed, sprayed if rule.routing == "adaptive" else 1)
        gbps = float(
            np.nan_to_num(step.readings.gbps[link], nan=self._rules.link_errors.assumed_gbps)
        )
        return Range.across(
            lambda share, timeouts: 1 - goodput(rule, harm.error_ratio * share, timeouts, gbps),
            exposed,
            rule.timeout_share,
        )


def job_loss(wiring: Wiring, placed: PlacedJob, link: int, bandwidth_lost: Range) -> Range:
    if not bandwidth_lost.high:
        return NOTHING
    loss = Range.across(
        throughput_loss, placed.workload.comm_share(wiring.tier(link)), bandwidth_lost
    )
    return loss * waiting_share(wiring, placed, link)


def waiting_share(wiring: Wiring, placed: PlacedJob, link: int) -> float:
    """Return the share of a job's GPUs that wait for a link: all, if its hosts are in lockstep."""
    apart = not placed.workload.profile.lockstep and wiring.reaches_host(link)
    return 1 / max(len(placed.job.nodes), 1) if apart else 1


def waste_of(harm: TrafficEffect) -> Waste:
    if harm.capacity_lost.high:
        return Waste.BANDWIDTH
    return Waste.RETRANSMISSION if harm.error_ratio else Waste.CONGESTION


def _without_faults(step: Step, remaining: Mapping[int, float]) -> Floats:
    """Return each port's rate without the faults. A link that was shut down stays at 0."""
    far, rates = step.wiring.far, step.readings.bit_rate / np.float32(1e9)
    gbps = step.readings.working_gbps.copy()
    for link, left in remaining.items():
        ends = [link, far[link]]
        known = left and not np.isnan(step.readings.latest("speed_gbps")[ends]).all()
        gbps[ends] = rates[ends].min() / left if known else rates[ends].max()
    return gbps
