"""What the benchmarks share."""

import asyncio
import multiprocessing
import os
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple


class Result(NamedTuple):
    work: str
    measured: str
    target: str = ""
    met: bool | None = None


def at_most(work, ratio, limit, detail, digits=1):
    return Result(work, f"{ratio:.{digits}f} times ({detail})", f"at most {limit}", ratio <= limit)


def faster(work, ratio, least, detail):
    return Result(work, f"{ratio:.1f} times faster ({detail})", f"at least {least}", ratio >= least)


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turn(rounds, *works):
    """Each one's median time. They take turns, so that a noisy spell falls on all alike."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def fresh(function, *arguments):
    """Its result in a new process, whose memory is all its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, function, *arguments).result()


def _call(function, *arguments):
    result = function(*arguments)
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


def run(*argv):
    """A program's time, and its peak memory in bytes."""
    return fresh(_run, argv)  # A child's peak starts from its parent's size.


def _run(argv):
    began = time.perf_counter()
    process = subprocess.Popen(list(map(str, argv)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, argv
    return time.perf_counter() - began, usage.ru_maxrss << 10


def resident(pid="self", field="VmRSS"):
    """In bytes. VmHWM is the peak."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))
