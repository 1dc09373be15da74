"""`make fleet-score`: how often `fleet` names a bad batch, and how often it names a good group."""

import tempfile
from functools import cache
from pathlib import Path

from fabwatch.analytics.fleet import fleet
from fabwatch.emulator.modules import module_details
from fabwatch.emulator.past import EmulatedPast
from fabwatch.emulator.shapes import build_fabric
from fabwatch.store.database import Database
from fabwatch.store.emulated import write_past
from fabwatch.util.units import YEAR

END = 1_800_000_000.0


@cache
def _fabric():
    fabric = build_fabric("default")
    return fabric.wiring, module_details(fabric)


def batches():
    return sorted({(x.module.part, x.module.made) for x in _fabric()[1].values()})


def year(seed, **settings):
    past = EmulatedPast(*_fabric(), END - YEAR, END, seed, **settings)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write_past(Path(folder), past, "default")
        database = Database(Path(folder))
        try:
            return fleet(database, END - YEAR, END, "batch", slice(0, 100))
        finally:
            database.close()


def named(seed, times=1, **settings):
    """Return the groups that are named, and the batch that fails `times` as often as the rest."""
    part, made = bad = batches()[seed % len(batches())]
    answer = year(seed, bad_batches={bad: times}, **settings)
    return [f"{x['by']} {x['name']}" for x in answer["worse"]], f"batch {part} made {made}"


def main():
    print("Emulated years of 2,040 links.\n")
    print("| Bad batch | Years | It is named | Another group is named |\n|---|---|---|---|")
    for title, times, years, settings in (
        ("None", 1, 100, {}),
        ("None, with very uneven links", 1, 100, {"spread": 8, "relapse": 0.5}),
        *((f"Fails {times} times as often", times, 20, {}) for times in (2, 3, 5, 10)),
    ):
        results = [named(seed, times, **settings) for seed in range(years)]
        right = sum(bad in found for found, bad in results) if times > 1 else ""
        wrong = sum(bool(set(found) - {bad if times > 1 else ""}) for found, bad in results)
        print(f"| {title} | {years} | {right} | {wrong} |", flush=True)


if __name__ == "__main__":
    main()
