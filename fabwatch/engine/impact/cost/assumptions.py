"""Words the assumptions behind an incident's cost estimate."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fabwatch.engine.impact.traffic.flows import PlacedJob
from fabwatch.engine.step import Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import TrafficEffect
from fabwatch.model.rules import Rules
from fabwatch.model.topology import Tier
from fabwatch.model.wording import UNKNOWN_COST
from fabwatch.util.identity import Cache
from fabwatch.util.units import HOUR, MINUTE, list_some

_BLACKHOLE = (
    "A job with both ends of a lost route stops, unless it is seen to go on sending. It loses"
    " nothing if it never takes that route, or if adaptive routing finds another."
)
_ROUTING = {
    "unknown": "The expected figure assumes adaptive routing, and the high one static routing.",
    "adaptive": "Adaptive routing spreads traffic over the links that remain.",
    "static": "Routes are static, and which flows take this link is not known.",
    "tables": "Flows follow the switches' forwarding tables, with ranks in the order of the hosts.",
}


class _LastingEffect(NamedTuple):
    """What a lasting fault does to traffic."""

    down: bool
    blocks: bool
    errs: bool
    resends: bool


class Assumptions:
    """Words each incident's assumptions, and caches them because they seldom change."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._cache = rules, Cache[object, tuple[str, ...]]()

    def begin_step(self, step: Step, incidents: int) -> None:
        placement = step.placement
        self._cache.renew(
            incidents, placement.traffic, placement.knows_jobs, step.inputs.jobs_stale
        )

    def describe(
        self, step: Step, harms: Sequence[TrafficEffect], largest: PlacedJob | None, has_cost: bool
    ) -> tuple[str, ...]:
        """Return the assumptions. The largest of an incident's jobs stands for all."""
        link, is_priced = None, not harms
        for harm in reversed(harms):
            link, is_priced = harm.links[0] if harm.links else link, is_priced or harm.priced
        if not is_priced:
            return (UNKNOWN_COST,)
        lasting = [
            (harm.down, harm.blocked.high > 0, harm.error_ratio > 0, harm.resends)
            for harm in harms
            if harm.since is not None
        ]
        case = link, link is None or step.placement.why_unpriced(link), largest, has_cost, *lasting
        if (known := self._cache.get(case)) is None:
            sentences = list(_job_assumptions(step, link, largest, has_cost))
            if largest and link is not None:
                effects = list(map(_LastingEffect._make, lasting))
                sentences += _cost_assumptions(self._rules, step, effects, link, largest)
            known = self._cache[case] = tuple(sentences)
        return known


def _job_assumptions(
    step: Step, link: int | None, largest: PlacedJob | None, has_cost: bool
) -> Iterator[str]:
    if not step.placement.knows_jobs and (link is not None or has_cost):
        yield (
            "There is no job source: one job is assumed across the hosts that carry traffic,"
            " with one GPU for each adapter."
        )
    if link is None:
        return
    if unpriced := step.placement.why_unpriced(link):
        yield unpriced
    elif not largest:
        yield "No running job sends traffic over this link."
    if step.inputs.jobs_stale:
        yield "The scheduler does not answer, so the jobs are those that it last listed."
    if largest and largest.unmatched:
        yield f"No known port belongs to {list_some(largest.unmatched)}, of {largest.job.name}."


def _cost_assumptions(
    rules: Rules, step: Step, lasting: Sequence[_LastingEffect], link: int, largest: PlacedJob
) -> Iterator[str]:
    wiring, workload = step.wiring, largest.workload
    if any(harm.down and harm.blocks for harm in lasting):
        yield _BLACKHOLE
        return
    on_host = wiring.reaches_host(link)
    sprays = workload.sprays and not on_host
    if lasting or sprays:
        tier = wiring.tier(link)
        network = "the scale-up links" if tier is Tier.SCALE_UP else "the fabric"
        whose = "as given" if workload.given else f"by the {workload.name} profile"
        share = _span(workload.comm_share(tier), 100)
        yield f"A healthy step spends {share} % of its time waiting on {network}, {whose}."
    if workload.unknown_name:
        yield f"There is no profile named {workload.unknown_name!r}."
    if sprays:
        yield "The job sprays its packets over every path, so this link costs it only bandwidth."
        return
    if not on_host and any(not harm.blocks for harm in lasting):
        traffic = step.placement.traffic
        by_tables = not lasting[0].down and traffic.routed(largest, link)
        routing = "static" if traffic.forwarding else rules.impact.routing
        yield _ROUTING["tables" if by_tables else routing]
    if any(harm.errs for harm in lasting):
        yield "Lost packets are resent by go-back-N, and an unknown share waits for the timeout."
    if any(harm.resends for harm in lasting):
        yield "Each retraining, replay or timeout holds up traffic for a time that is not measured."
    if any(harm.blocks and not harm.resends for harm in lasting):
        yield "The time that a port is stalled counts as lost bandwidth."
    if on_host and not workload.profile.lockstep:
        yield "The job's hosts work independently, so only this host is slowed."
    elif on_host and (not lasting or any(harm.down for harm in lasting)):
        checkpoint, restart = largest.checkpoint_and_restart(rules.impact)
        abort = (checkpoint * 0.5 + restart) * (largest.job.gpus / HOUR)
        yield (
            f"An outage under {rules.impact.retry_budget:.0f} s stalls the job. A longer one aborts"
            f" it and costs {_span(abort, 1)} GPU-hours, with checkpoints"
            f" {_span(checkpoint, 1 / MINUTE)} min apart and {_span(restart, 1 / MINUTE)} min to"
            " restart."
        )
    elif not lasting:
        yield "An outage of this link stalls a job until its traffic is routed another way."


def _span(values: Range, factor: float) -> str:
    low, high = f"{values.low * factor:,.0f}", f"{values.high * factor:,.0f}"
    return low if low == high else f"{low} to {high}"
