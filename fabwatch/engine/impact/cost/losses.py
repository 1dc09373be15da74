"""Estimates the time that a job loses to a fault: slowdowns, stalls, and aborts."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from fabwatch.engine.impact.cost.bandwidth import Bandwidth
from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.step import Step
from fabwatch.model.cost import Waste
from fabwatch.model.estimate import NOTHING, Range, worse
from fabwatch.model.finding import Outage, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.model.rules.impact import ImpactRule
from fabwatch.model.topology import Tier
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Floats

_MIN_BANDWIDTH = 1e-6
_WHOLE = Range.exactly(1)


class Slowdowns:
    """Estimates the share of each job's throughput that a lasting fault takes."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._bandwidth: Bandwidth | None = None
        self._cache_key: object = None

    def update(self, step: Step, harms: Iterable[TrafficEffect]) -> None:
        """Record every lasting effect. Faults in one cut add up, whatever their incidents."""
        remaining: dict[int, float] = {}
        for harm in harms:
            for link in harm.links if harm.capacity_lost.high else ():
                remaining[link] = min(1 - harm.capacity_lost.expected, remaining.get(link, 1))
        traffic = step.placement.traffic
        cache_key = traffic, remaining, set(step.down_log.state.down)
        if not remaining:
            self._bandwidth = None
        elif cache_key != self._cache_key:
            gbps = _without_faults(step, remaining)
            self._bandwidth = Bandwidth(self._rules.impact, traffic, step.now, gbps, remaining)
        self._cache_key = cache_key

    def job_losses(self, step: Step, harm: TrafficEffect) -> dict[PlacedJob, tuple[int, Range]]:
        """For each running job that crosses an affected link, return the worst link and loss."""
        wiring, placement = step.wiring, step.placement
        losses: dict[PlacedJob, tuple[int, Range]] = {}
        priced: dict[tuple[PlacedJob, Tier, bool], Range] = {}  # A tree's links are mostly alike.
        for link in harm.links:
            if not (jobs := [x for x in placement.traffic.crossing(link) if x.ended > step.now]):
                continue
            between_switches, tier = not wiring.reaches_host(link), wiring.tier(link)
            if between_switches and not harm.down and placement.is_avoided(link):
                continue
            for placed in jobs:
                lost = self._bandwidth_lost(step, harm, placed, link)
                if priced.get(case := (placed, tier, between_switches)) is not lost:
                    priced[case], loss = lost, job_loss(wiring, placed, link, lost)
                    worst, worst_loss = losses.get(placed, (link, loss))
                    worst = link if loss.expected > worst_loss.expected else worst
                    losses[placed] = worst, worse(loss, worst_loss)
        return losses

    def _bandwidth_lost(
        self, step: Step, harm: TrafficEffect, placed: PlacedJob, link: int
    ) -> Range:
        if harm.capacity_lost.high and self._bandwidth:
            return self._bandwidth.lost(placed, link)
        if not harm.error_ratio:
            return harm.blocked
        rule, exposed = self._rules.impact, _WHOLE
        trunk = step.placement.traffic.paths.trunk(link)
        if trunk and placed.workload.sprays:  # It resends only the packets that were lost.
            lost = -math.expm1(-harm.error_ratio * rule.packet_bytes * 8)
            return Range.exactly(lost / len(trunk.near.ports))
        if trunk and not step.placement.traffic.routed(placed, link):
            # Adaptive routing gives every flow a few of the errors, and static routing one all.
            sprayed = 1 / len(trunk.near.ports)
            exposed = Range(0, sprayed, sprayed if rule.routing == "adaptive" else 1)
        if math.isnan(gbps := step.readings.gbps.item(link)):
            gbps = self._rules.link_errors.assumed_gbps
        errors, timeouts = harm.error_ratio, rule.timeout_share
        return Range.around(
            1 - goodput(rule, errors * exposed.low, timeouts.low, gbps),
            1 - goodput(rule, errors * exposed.expected, timeouts.expected, gbps),
            1 - goodput(rule, errors * exposed.high, timeouts.high, gbps),
        )


def job_loss(wiring: Wiring, placed: PlacedJob, link: int, bandwidth_lost: Range) -> Range:
    if not bandwidth_lost.high:
        return NOTHING
    comm_share = placed.workload.comm_share(wiring.tier(link))
    loss = Range.across(throughput_loss, comm_share, bandwidth_lost)
    return loss * waiting_share(wiring, placed, link)


def sprayed_outage(
    step: Step, rule: ImpactRule, placed: PlacedJob, outage: Outage, links: Iterable[int]
) -> Range:
    """Return the seconds that a job loses while it sprays round these links between switches."""
    remaining = dict.fromkeys(links, 0.0)
    gbps = _without_faults(step, remaining)
    bandwidth = Bandwidth(rule, step.placement.traffic, step.now, gbps, remaining)
    loss = job_loss(step.wiring, placed, outage.link, bandwidth.lost(placed, outage.link))
    # A longer outage is charged for as long as it is seen.
    return Range.across(
        lambda share, seconds: share * min(seconds, rule.retry_budget) * outage.times,
        loss,
        outage.seconds,
    )


def waiting_share(wiring: Wiring, placed: PlacedJob, link: int) -> float:
    """Return the share of a job's GPUs that wait for a link: all, if its hosts are in lockstep."""
    apart = not placed.workload.profile.lockstep and wiring.reaches_host(link)
    return 1 / max(len(placed.job.nodes), 1) if apart else 1


def waste_of(harm: TrafficEffect) -> Waste:
    if harm.capacity_lost.high:
        return Waste.BANDWIDTH
    if harm.is_blackhole:
        return Waste.STALLS
    return Waste.RETRANSMISSION if harm.error_ratio or harm.resends else Waste.CONGESTION


def _without_faults(step: Step, remaining: Mapping[int, float]) -> Floats:
    """Return each port's rate without the faults. A link that was shut down stays at 0."""
    far, rates = step.wiring.far, step.readings.bit_rate / np.float32(1e9)
    gbps = step.readings.working_gbps.copy()
    idle = (x.harm for x in step.findings if x.kind is Kind.IDLE_RAIL and x.harm)
    at_full_speed = {link for harm in idle for link in harm.links}
    for link, left in remaining.items():
        if link in at_full_speed:
            continue
        ends = [link, far[link]]
        known = left and not np.isnan(step.readings.latest("speed_gbps")[ends]).all()
        gbps[ends] = rates[ends].min() / left if known else rates[ends].max()
    return gbps


def throughput_loss(comm_share: float, bandwidth_lost: float) -> float:
    """Return the throughput lost when every GPU waits for the slowest link in each step."""
    remaining = max(1 - bandwidth_lost, _MIN_BANDWIDTH)
    return 1 - 1 / (1 + comm_share * (1 / remaining - 1))


def goodput(rule: ImpactRule, error_ratio: float, timeout_share: float, gbps: float) -> float:
    """Return the share of bandwidth left by go-back-N, when some losses wait for the timeout."""
    packet_bits = rule.packet_bytes * 8
    loss = -math.expm1(-error_ratio * packet_bits)
    resending = (1 - loss) / (1 + (rule.packets_in_flight - 1) * loss)
    packet_seconds = packet_bits / (gbps * 1e9)
    return resending / (1 + loss * timeout_share * rule.retry_timeout / packet_seconds)


@dataclass(slots=True)
class Timeline:
    """When one job can next lose time, in the low, the expected and the high case.

    A job that is already waiting or restarting loses nothing more to another outage, and a second
    abort can undo only the work done since the first.
    """

    resumes_at: list[float]
    restarted_at: list[float]

    def is_restarting(self, now: float) -> bool:
        return now < self.resumes_at[1]

    def interrupt(self, rule: ImpactRule, job: PlacedJob, outage: Outage, on_host: bool) -> Range:
        """Record an outage, and return the seconds that it costs the job."""

        def lose(case: int, seconds: float, checkpoint: float, restart: float) -> float:
            if seconds > rule.retry_budget:
                if outage.by < self.restarted_at[case]:
                    return 0
                undone = min(checkpoint / 2, outage.by - self.restarted_at[case])
                self.resumes_at[case] = self.restarted_at[case] = outage.by + restart
                return undone + restart
            # A connection resumes only at its next retry.
            stall = math.ceil(seconds / rule.retry_timeout) * rule.retry_timeout
            start = max(outage.after, self.resumes_at[case])
            lost = max(0.0, min(outage.times * stall, outage.by + stall - start))
            self.resumes_at[case] = start + lost
            return lost

        seconds = outage.seconds
        if not on_host:  # Traffic waits only until it is routed another way.
            rerouted = min(seconds.expected, rule.retry_timeout)
            seconds = Range(0, rerouted, min(seconds.high, rule.retry_budget))
        ranges = seconds, *job.checkpoint_and_restart(rule)
        low, expected, high = map(lose, range(3), *((x.low, x.expected, x.high) for x in ranges))
        return Range(min(low, expected), expected, max(expected, high))
