"""`fabwatch demo` until it is ready, beside the demo of release 0.1.0."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.benchmarks.speed.measuring import faster
from tests.support.processes import Daemon

_RELEASE = "b408a0f"
_PACKAGES = ".", "exporters", "rules"
_ROOT = Path(__file__).parents[3]


def _seconds_until_ready(tree, folder):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(str(tree / each) for each in _PACKAGES)}
    began = time.perf_counter()
    with Daemon(folder, "demo", program=(sys.executable, "-m", "fabwatch"), env=env):
        return time.perf_counter() - began


def measure(folder):
    (old := folder / "old").mkdir()
    archive = subprocess.check_output(["git", "archive", _RELEASE], cwd=_ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=old, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", old], check=True)
    times = [[_seconds_until_ready(tree, folder) for tree in (_ROOT, old)] for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    work = "`demo` until it is ready, beside release 0.1.0"
    yield faster(work, theirs / ours, 3, f"{ours:.1f} s, {theirs:.1f} s")
