"""What an estimate rests on, in words."""

from collections.abc import Iterator, Sequence

from fabwatch.engine.impact.interruptions import checkpoint_and_restart
from fabwatch.engine.impact.placement import PlacedJob
from fabwatch.engine.impact.slowdown import comm_share
from fabwatch.engine.step import Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Harm
from fabwatch.model.rules import Rules
from fabwatch.model.units import HOUR, MINUTE


def assumptions(
    rules: Rules, step: Step, harms: Sequence[Harm], jobs: Sequence[PlacedJob], hours: Range
) -> tuple[str, ...]:
    """`jobs` is ordered by size, and the largest stands for the rest."""
    return tuple(_sentences(rules, step, harms, jobs, hours))


def _sentences(
    rules: Rules, step: Step, harms: Sequence[Harm], jobs: Sequence[PlacedJob], hours: Range
) -> Iterator[str]:
    links = [link for harm in harms for link in harm.links]
    ends = [step.placement.lower_end(link) for link in links[:1]]
    if not step.placement.knows_jobs and (links or hours.high):
        yield (
            "There is no job source: one job is assumed across the hosts that carry traffic,"
            " with one GPU for each adapter."
        )
    if ends == [None]:
        yield "The link's place in the fabric is unknown, so no job can be tied to it."
    elif links and not step.placement.can_price(links[0]):
        yield "Its traffic is not measured either, so no job can be tied to it."
    elif links and not jobs:
        yield "No running job sends traffic over this link."
    if not jobs:
        return
    largest = jobs[0]
    on_host = any(end is not None and step.wiring.on_host[end] for end in ends)
    lasting = [harm for harm in harms if harm.since is not None]
    if lasting:
        share = _span(comm_share(rules, largest), 100)
        yield f"A healthy step spends {share} % of its time waiting on the fabric."
    if not on_host and any(not harm.blocked.high for harm in lasting):
        yield "The expected figure assumes adaptive routing, and the high one static routing."
    if any(harm.error_ratio for harm in lasting):
        yield "Lost packets are resent by go-back-N, and an unknown share waits for the timeout."
    if any(harm.blocked.high for harm in lasting):
        yield "Time stalled is bandwidth lost."
    if on_host and (not lasting or any(harm.down for harm in lasting)):
        checkpoint, restart = checkpoint_and_restart(rules.impact, largest.job)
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
