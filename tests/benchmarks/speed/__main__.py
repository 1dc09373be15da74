"""`make bench` prints this table. Name some of the benchmarks to run only those."""

import importlib
import sys
import tempfile
from pathlib import Path

NAMES = (
    "lab_cycle",
    "latency",
    "routes",
    "log_scan",
    "rendering",
    "steps",
    "analysis",
    "memory",
    "serving",
    "questions",
)


def main(names):
    print("| Work | Measured | Target | Met |\n|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory(prefix="fabwatch-bench-", dir="/var/tmp") as folder:
            benchmark = importlib.import_module(f"tests.benchmarks.speed.{name}")
            for work, measured, target, met in benchmark.measure(Path(folder)):
                verdict = "" if met is None else "yes" if met else "**no**"
                print(f"| {work} | {measured} | {target} | {verdict} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or NAMES)
