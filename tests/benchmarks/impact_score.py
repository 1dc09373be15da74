"""Scores the cost estimate against the flow-level simulation. `make impact-score` prints it.

Each case goes through the whole engine as port states, so faults must be detected to be priced.
"""

import itertools
import statistics
import sys
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np

from fabwatch.engine.engine import Engine
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.estimate import Range
from fabwatch.model.job import Job
from fabwatch.model.snapshot import Inputs
from tests.benchmarks.impact_cases import draw_case
from tests.support.rig import START, rules

COSTLY = 0.02
FIRST_SEED = 100_000  # The estimator was developed on seeds below 2,000.
INTERVAL = 300
PROFILES = {
    "ring": "data-parallel",
    "all-to-all": "expert-all-to-all",
    "pipeline": "pipeline-parallel",
    "halo": "halo-exchange",
}
# What fabwatch is told beside `comm_share`.
TOLD = ("nothing more", "profile and routing", "forwarding tables too")


class Trial(NamedTuple):
    case: object
    truth: float
    estimate: Range


class Score(NamedTuple):
    count: int
    error: float
    covered: float
    width: float


@cache
def _rules(routing):
    return rules(impact={"routing": routing})


def estimates(case, told):
    informed = told != TOLD[0]
    jobs = tuple(
        Job(
            job.name,
            job.hosts,
            8 * len(job.hosts),
            comm_share=job.comm_share,
            profile=PROFILES[job.collective] if informed else None,
        )
        for job in case.jobs
    )
    inputs = Inputs(case.topology, jobs, routes=case.routes if told == TOLD[2] else None)
    engine = Engine(_rules(str(case.routing) if informed else "unknown"), INTERVAL)
    links = case.topology.links
    ports = tuple(port for link in links for port in link[:2])
    rated = np.float32([link.speed_gbps for link in links]).repeat(2)
    left = np.float32([case.remaining.get(index, 1) for index in range(len(links))]).repeat(2)
    for turn, share in enumerate([np.ones_like(left), left, left]):
        now = START + turn * INTERVAL
        gauges = {"up": np.float32(share > 0), "speed_gbps": rated * share}
        snapshot, _ = engine.step(now, [Batch(SourceInfo("flows"), ports, now, {}, gauges)], inputs)
    # The fault is there to stay, so the stall when it began is left out, as the simulation does.
    snapshot, _ = engine.step(now + 3600, [], inputs)
    return {run.job.name: run.utilization_loss for run in snapshot.jobs}


def trials(cases, first_seed=FIRST_SEED, input_levels=TOLD):
    """By what was told: the worst-hit job of that many costly cases, and those spared."""
    costly, spared = defaultdict(list), defaultdict(list)
    drawn = (
        x for x in map(draw_case, itertools.count(first_seed)) if max(x.losses.values()) >= COSTLY
    )
    for case in itertools.islice(drawn, cases):
        worst = max(case.losses, key=case.losses.get)
        for told in input_levels:
            found = estimates(case, told)
            costly[told].append(Trial(case, case.losses[worst], found[worst]))
            spared[told] += [
                Trial(case, x, found[job]) for job, x in case.losses.items() if x < COSTLY
            ]
    return costly, spared


def score(trials):
    def covers(trial):  # To a tenth of a point. A job that gains has lost nothing.
        return trial.estimate.low - 0.001 <= max(trial.truth, 0) <= trial.estimate.high + 0.001

    return Score(
        len(trials),
        statistics.median(abs(x.estimate.expected - max(x.truth, 0)) for x in trials),
        statistics.fmean(map(covers, trials)),
        statistics.median(x.estimate.high - x.estimate.low for x in trials),
    )


def main(cases=1000, first_seed=FIRST_SEED):
    costly, spared = trials(cases, first_seed)
    print("| Told | Cases | Count | Median error | Covered | Median width |\n" + "|---" * 6 + "|")
    for told, every in costly.items():
        groups = defaultdict(list, {"all": every})
        for trial in every:
            case = trial.case
            where = "a host link" if case.on_host_link else f"between switches, {case.routing}"
            groups[where].append(trial)
            groups[f"shape: {case.shape}"].append(trial)
        for name, group in [*sorted(groups.items()), ("jobs that lose under 2 %", spared[told])]:
            count, error, covered, width = score(group)
            figures = f"{error * 100:.1f} | {covered:.0%} | {width * 100:.1f}"
            print(f"| {told} | {name} | {count} | {figures} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
