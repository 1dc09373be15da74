"""Scores the engine on emulated fabrics, as each real source would read them: `make scorecard`."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tests.benchmarks.scorecard.cases import CASES
from tests.benchmarks.scorecard.judging import explain, score_run
from tests.benchmarks.scorecard.report import report
from tests.benchmarks.scorecard.scenarios import Run
from tests.benchmarks.scorecard.setups import SETUPS

REPORTED_SEED = 3000  # Thresholds are tuned on seeds below this, and reported on those from it up.
_EACH = dict.fromkeys(SETUPS, 1)
# How many runs each setup gets, by the seconds between samples and the sort of run. Fast sampling
# is slow to emulate, and the InfiniBand collector gives the most link-days a second.
RUNS = {
    (1, "faulty"): {"infiniband+sysfs": 1, "gnmi+ethtool": 1},
    (1, "healthy"): {"ethtool": 1},
    (10, "faulty"): dict.fromkeys(("infiniband+mlxlink", "ufm", "ethtool", "gnmi", "nvlink"), 1),
    (10, "healthy"): dict.fromkeys(("infiniband", "ufm", "gnmi+ethtool"), 1),
    (60, "faulty"): dict.fromkeys(SETUPS, 2),
    (60, "healthy"): _EACH,
    (300, "healthy"): _EACH | {"infiniband": 18},
    (300, "faulty"): dict.fromkeys(SETUPS, 6),
}
_INTERVALS = sorted({interval for interval, _ in RUNS})
_MAX_NOTES = 12  # For each run.


def _arguments():
    parser = argparse.ArgumentParser(prog="scorecard", description=__doc__)
    add, several = parser.add_argument, {"nargs": "+", "metavar": "NAME"}
    add("--seed", type=int, default=REPORTED_SEED, help="the first seed")
    add("--source", choices=SETUPS, default=SETUPS, **several, help=", ".join(SETUPS))
    add("--fault", choices=CASES, default=(), **several, help=f"inject only: {', '.join(CASES)}")
    add("--interval", type=int, choices=_INTERVALS, default=_INTERVALS, nargs="+", help="seconds")
    add("--only", choices=("faulty", "healthy"), help="one sort of run")
    add("--runs", type=int, help="how many runs of each sort, source and interval")
    add("--explain", metavar="RUN", help="tell the story of one run, such as ufm/60/faulty/3")
    add("--workers", type=int, default=2)
    return parser.parse_args()


def _runs(arguments):
    only = "faulty" if arguments.fault else arguments.only
    for (interval, sort), counts in RUNS.items():
        if interval in arguments.interval and only in (None, sort):
            for name in arguments.source:
                for number in range(arguments.runs or counts.get(name, 0)):
                    seed = arguments.seed + number
                    yield Run(name, interval, sort == "healthy", seed, tuple(arguments.fault))


def main():
    arguments = _arguments()
    if arguments.explain:
        setup, interval, sort, seed = arguments.explain.split("/")
        run = Run(setup, int(interval), sort == "healthy", int(seed), tuple(arguments.fault))
        print(*explain(run), sep="\n")
        return
    scores = []
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        for score in pool.map(score_run, _runs(arguments)):
            scores.append(score)
            for note in score.notes[:_MAX_NOTES]:
                print(f"{score.run.name}: {note}", flush=True)
    print("", *report(scores), sep="\n")


if __name__ == "__main__":
    main()
