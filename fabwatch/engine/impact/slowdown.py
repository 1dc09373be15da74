"""The share of a job's throughput that a lasting harm takes."""

import math
from collections import Counter
from collections.abc import Iterator

from fabwatch.engine.impact.physics import goodput, throughput_loss
from fabwatch.engine.impact.placement import PlacedJob
from fabwatch.engine.step import Step
from fabwatch.model.estimate import NOTHING, Range
from fabwatch.model.finding import Harm
from fabwatch.model.rules import Rules

_SHARED_LINK = 0.5  # What two flows lose when routing puts both on one link.


def comm_share(rules: Rules, placed: PlacedJob) -> Range:
    given = placed.job.comm_share
    return rules.impact.comm_share if given is None else Range.exactly(given)


def slowdowns(rules: Rules, step: Step, harm: Harm) -> Iterator[tuple[PlacedJob, Range]]:
    """For each running job that crosses the harmed links, a loss per switch or host affected."""
    placement, wiring = step.placement, step.wiring
    ends = [end for end in map(placement.lower_end, harm.links) if end is not None]
    harmed = Counter(int(wiring.node_of[end]) for end in ends)
    for node, end in {int(wiring.node_of[end]): end for end in ends}.items():
        jobs = [job for job in placement.crossing(int(wiring.link_of[end])) if job.ended > step.now]
        if jobs:
            lost = _bandwidth_lost(rules, step, harm, end, harmed[node])
            for placed in jobs:
                yield placed, Range.across(throughput_loss, comm_share(rules, placed), lost)


def _bandwidth_lost(rules: Rules, step: Step, harm: Harm, port: int, links: int) -> Range:
    capacity = harm.capacity_lost
    if step.wiring.on_host[port]:
        spread = Range.exactly(1)
        if harm.down:  # The job aborts, which is charged apart. It may then limp on without it.
            capacity = Range(0, 0, _SHARED_LINK)
    else:
        # Spare capacity may hide the fault, adaptive routing dilutes it, and static routing
        # leaves some flow with all of it.
        diluted = min(1.0, links / len(step.wiring.parallel(port)))
        spread = Range(0, diluted, max(diluted, _SHARED_LINK) if harm.down else 1)

    gbps = float(step.readings.gbps[port])
    gbps = rules.link_errors.assumed_gbps if math.isnan(gbps) else gbps

    def lost(spread: float, capacity: float, blocked: float, timeout_share: float) -> float:
        intact = goodput(rules.impact, harm.error_ratio * spread, timeout_share, gbps)
        return 1 - (1 - capacity * spread) * (1 - blocked) * intact

    timeouts = rules.impact.timeout_share if harm.error_ratio else NOTHING
    return Range.across(lost, spread, capacity, harm.blocked, timeouts)
