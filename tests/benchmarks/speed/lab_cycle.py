"""A whole cycle on the simulated InfiniBand fabric, beside tools that read the same counters."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.benchmarks.speed.measuring import Result, faster, seconds
from tests.iblab import Lab, Topology

_ROUNDS = 18  # A port's state is asked in one sweep of six, so whole turns of those.


def _tools():
    for flag in ("--data", "--counters"):
        subprocess.run(["ibqueryerrors", flag], stdout=subprocess.DEVNULL)


async def _compare():
    from fabwatch.config.schema import Config
    from fabwatch.daemon.app import Daemon, SteadyClock

    keys = {"collector": [{"type": "infiniband", "method": "direct"}], "state_dir": Path("state")}
    daemon, times = Daemon(Config.model_validate(keys), SteadyClock()), []
    for _ in range(3 + _ROUNDS):
        began = time.perf_counter()
        await daemon.tick()
        text = await daemon.published.metrics(zipped=True)
        cycle, (source,) = time.perf_counter() - began, daemon.published.snapshot.sources
        times.append((cycle, seconds(_tools), source.duration))
    assert len(daemon.published.snapshot.wiring) == 4080
    assert bool(text)
    await asyncio.gather(daemon.sources.stop(), daemon.monitor.close())
    print(json.dumps([statistics.fmean(each) for each in zip(*times[3:], strict=True)]))


def measure(folder):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # The simulator and every child inherit it.
    try:
        with Lab.start(Topology(leaves=32, spines=16, hosts=127, hcas=8)) as lab:
            # ibqueryerrors passes over a switch that has no errors, and would read less.
            lab.set_counters((*end, "SymbolErrorCounter", 1) for end in lab.topology.peers)
            env = lab.env() | {"PYTHONPATH": str(Path(__file__).parents[3])}
            argv = [sys.executable, "-m", __name__]
            ours, theirs, sweep = json.loads(
                subprocess.check_output(argv, env=env, cwd=lab.directory)
            )
    finally:
        os.sched_setaffinity(0, cores)
    work = "Sweep, detect and render 4,080 lab ports, beside `ibqueryerrors`, on one core"
    yield faster(work, theirs / ours, 4, f"{ours:.2f} s, {theirs:.2f} s")
    yield Result("Of that, the sweep, with the simulator's own work", f"{sweep:.2f} s")


if __name__ == "__main__":
    asyncio.run(_compare())
