"""`make bench` prints these tables. Name a group or some benchmarks to run only those."""

import importlib
import sys
import tempfile
from pathlib import Path

GROUPS = {
    "targets": (
        "lab_cycle",
        "latency",
        "rendering",
        "steps",
        "analysis",
        "month",
        "demo",
        "serving",
    ),
    "others": ("routes", "log_scan", "scaling", "memory", "questions"),
}


def print_table(names):
    print("| Work | Measured | Target | Met |\n|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory(prefix="fabwatch-bench-", dir="/var/tmp") as folder:
            benchmark = importlib.import_module(f"tests.benchmarks.speed.{name}")
            for work, measured, target, met in benchmark.measure(Path(folder)):
                verdict = "" if met is None else "yes" if met else "**no**"
                print(f"| {work} | {measured} | {target} | {verdict} |", flush=True)
    print()


if __name__ == "__main__":
    chosen = sys.argv[1:] or GROUPS
    for group in filter(None, map(GROUPS.get, chosen)):
        print_table(group)
    if names := [each for each in chosen if each not in GROUPS]:
        print_table(names)
