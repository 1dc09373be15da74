"""What taking links out of service would do. `what-if` and the advice in alerts both ask here."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from fabwatch.engine.impact.bandwidth import Bandwidth
from fabwatch.engine.impact.paths import Paths
from fabwatch.engine.impact.slowdown import job_loss
from fabwatch.engine.impact.traffic import ASSUMED_JOB, PlacedJob, Traffic
from fabwatch.engine.impact.workloads import workload_of
from fabwatch.model.arrays import Bools, Floats, Indices, which
from fabwatch.model.estimate import NOTHING, Range, worse
from fabwatch.model.job import Job
from fabwatch.model.rules import Rules
from fabwatch.model.topology import Tier
from fabwatch.model.units import plural, some
from fabwatch.model.wording import job_text, range_text


@dataclass(frozen=True, slots=True)
class Removal:
    losses: dict[PlacedJob, Range]  # Of every running job that it touches.
    aborted: list[PlacedJob]
    adapters_cut_off: Indices
    hosts_cut_off: list[str]  # Those with no adapter left.
    objections: list[str]  # It is safe if there is none.


def assess(
    rules: Rules, traffic: Traffic, now: float, gbps: Floats, links: Collection[int]
) -> Removal:
    """`gbps` is each port's present rate, which is 0 for one that is down."""
    paths, wiring = traffic.paths, traffic.paths.wiring
    links = [link for link in links if gbps[link] > 0]
    removed = np.zeros(len(wiring), np.bool_)
    removed[links] = removed[wiring.far[links]] = True
    cut_off = _cut_off(paths, gbps > 0, removed)
    own = paths.adapters_of(np.unique(wiring.node_of[cut_off]))
    gone = np.setdiff1d(
        wiring.node_of[cut_off], wiring.node_of[np.setdiff1d(own[gbps[own] > 0], cut_off)]
    )
    hosts = [wiring.nodes[host].name for host in gone.tolist()]

    bandwidth = Bandwidth(rules.impact, traffic, now, gbps, dict.fromkeys(links, 0))
    claims: dict[PlacedJob, list[Range]] = {}
    for link in links:
        fatal = wiring.reaches_host(link) and wiring.tier(link) is not Tier.FRONT_END
        for placed in traffic.crossing(link):
            if placed.ended > now:
                lost = Range.exactly(1) if fatal else bandwidth.lost(placed, link)
                loss = lost if lost.low == 1 else job_loss(wiring, placed, link, lost)
                claims.setdefault(placed, []).append(loss)
    losses = {placed: reduce(worse, each, NOTHING) for placed, each in claims.items()}
    aborted = [placed for placed, loss in losses.items() if loss.low == 1]

    objections = [f"it would abort {_named(aborted)}"] if aborted else []
    if hosts:
        objections.append(f"it would cut off {plural(len(hosts), 'host')}: {some(hosts)}")
    elif isolated := int(np.count_nonzero(~removed[cut_off])):
        objections.append(f"{plural(isolated, 'adapter')} would have no path to the rest")
    slowed = [x for x in losses if x not in aborted and losses[x].expected > rules.impact.safe_loss]
    if slowed:
        worst = max((losses[placed] for placed in slowed), key=lambda loss: loss.expected)
        most = range_text(worst.to_json(), 100, "%")
        objections.append(f"it would slow {_named(slowed)} by up to {most}")
    return Removal(losses, aborted, cut_off, hosts, objections)


def everywhere(rules: Rules, paths: Paths, now: float) -> Traffic:
    """The cautious assumption where nothing says what runs: one job on every host."""
    wiring = paths.wiring
    adapters = wiring.on_host & ~wiring.inside_host & wiring.current  # Even with no known cable.
    job = Job(ASSUMED_JOB, (), len(paths.adapters) or int(np.count_nonzero(adapters)))
    hosts = which(wiring.is_host)
    return Traffic(paths, [PlacedJob(job, workload_of(rules, job), hosts, now)])


def _cut_off(paths: Paths, up: Bools, removed: Bools) -> Indices:
    """The adapters that lose their link, or their way to most of those that they could reach."""
    usable = up[paths.adapters]
    adapters, leaves = paths.adapters[usable], paths.leaf_of[usable]
    trunks, kept = paths.edges[0], ~removed[adapters]
    before, after = (paths.graph.islands(x) for x in (up[trunks], up[trunks] & ~removed[trunks]))
    if before.max(initial=0) == after.max(initial=0):  # Nothing has come apart.
        return adapters[~kept]
    before, after = before[leaves], after[leaves]
    size = np.bincount(after[kept], minlength=len(paths.wiring.nodes))[after]
    order = np.lexsort((after, size))
    mainland = np.zeros(len(paths.wiring.nodes), np.intp)
    mainland[before[order]] = after[order]  # The last, and so the largest, stays.
    lost: Bools = ~kept | (after != mainland[before])
    return adapters[lost]


def _named(jobs: Sequence[PlacedJob]) -> str:
    if any(placed.assumed for placed in jobs):
        return "any job that runs there"
    return some([job_text(placed.job.name, placed.job.title) for placed in jobs], 3)
