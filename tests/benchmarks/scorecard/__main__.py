"""Scores the engine on emulated fabrics, as each real source would read them: `make scorecard`."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tests.benchmarks.scorecard.cases import CASES
from tests.benchmarks.scorecard.judging import explain, score_run
from tests.benchmarks.scorecard.report import report
from tests.benchmarks.scorecard.scenarios import Run
from tests.benchmarks.scorecard.setups import SETUPS

REPORTED_SEED = 1000  # Thresholds are tuned on seeds below this, and reported on those from it up.
# The runs of each setup, by the seconds between samples: faulty ones, and healthy ones.
RUNS = {300: (8, 2), 60: (6, 1), 10: (1, 1), 1: (1, 0)}
_MAX_NOTES = 12  # For each run.


def _arguments():
    parser = argparse.ArgumentParser(prog="scorecard", description=__doc__)
    add, several = parser.add_argument, {"nargs": "+", "metavar": "NAME"}
    add("--seed", type=int, default=REPORTED_SEED, help="the first seed")
    add("--source", choices=SETUPS, default=SETUPS, **several, help=", ".join(SETUPS))
    add("--fault", choices=CASES, default=(), **several, help=f"inject only: {', '.join(CASES)}")
    add("--interval", type=int, choices=RUNS, default=RUNS, nargs="+", help="seconds per sample")
    add("--only", choices=("faulty", "healthy"), help="one sort of run")
    add("--runs", type=int, help="how many runs of each sort, source and interval")
    add("--explain", metavar="RUN", help="tell the story of one run, such as ufm/60/faulty/3")
    add("--workers", type=int, default=2)
    return parser.parse_args()


def _runs(arguments):
    for interval in arguments.interval:
        for sort, count in zip(("faulty", "healthy"), RUNS[interval], strict=True):
            if arguments.only not in (None, sort) or (arguments.fault and sort == "healthy"):
                continue
            for name in arguments.source:
                for seed in range(arguments.seed, arguments.seed + (arguments.runs or count)):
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
