"""Scores the risk model on emulated pasts, beside the plain rule. `make risk-score` prints it.

Each past is written to a database, and asked as the daemon asks it.
"""

from contextlib import closing
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fabwatch.analytics.risk import risk
from fabwatch.emulator.modules import module_details
from fabwatch.emulator.past import EmulatedPast
from fabwatch.emulator.past_measures import PastMeasures
from fabwatch.emulator.shapes import build_fabric
from fabwatch.store.database import Database
from fabwatch.store.emulated import write_past
from fabwatch.util.units import DAY

END = 1_800_000_000.0
FIRST_SEED = 2000  # The model was developed on lower seeds.
LARGE = "hosts=512,rails=8,levels=3"
# The fabric, the share of failures with a precursor, the share that relapses, and the runs.
CASES = (
    ("default", 0.6, 0.2, 10),
    ("default", 0.3, 0.2, 10),
    (LARGE, 0.6, 0.2, 3),
    (LARGE, 0.3, 0.2, 3),
    ("default", 0, 0, 20),
    ("default", 0, 0.2, 40),
    ("default", 0, 0.5, 20),
    (LARGE, 0, 0.2, 5),
    (LARGE, 0, 0.5, 5),
)


@cache
def _hardware(name):
    fabric = build_fabric(name)
    return fabric.wiring, module_details(fabric)


def write(folder, seed, precursors, fabric="default", days=365, end=END, **settings):
    past = EmulatedPast(*_hardware(fabric), end - days * DAY, end, seed, **settings)
    write_past(folder, past, "emulated", PastMeasures(past, precursors))


def ask(folder, now=END):
    with closing(Database(folder)) as database:
        links = database.rows("SELECT id FROM links WHERE at IS NULL")
        return risk(database, now, np.array(links).ravel())


def forecast(seed, precursors, **settings):
    with TemporaryDirectory() as folder:
        write(Path(folder), seed, precursors, **settings)
        return ask(Path(folder))[0]


def _pooled(scores):
    hits, listed, failures = (sum(x[y] for x in scores) for y in ("hits", "listed", "failures"))
    return f"{hits / listed:.1%} | {hits / failures:.1%}"


def main():
    print("Emulated years. The precursors are the emulator's own assumption.\n")
    print(
        "| Links | Failures with a precursor | That relapse | Model shown"
        " | Model's precision | Recall | Plain rule's precision | Recall |"
    )
    print("|--:" * 8 + "|")
    for fabric, precursors, relapse, runs in CASES:
        seeds = range(FIRST_SEED, FIRST_SEED + runs)
        found = [forecast(x, precursors, fabric=fabric, relapse=relapse) for x in seeds]
        shown = sum(x["method"] == "model" for x in found)
        model, rule = (_pooled([x[name] for x in found]) for name in ("model", "plain_rule"))
        print(
            f"| {len(_hardware(fabric)[0].links):,} | {precursors:.0%} | {relapse:.0%}"
            f" | {shown} of {runs} | {model} | {rule} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
