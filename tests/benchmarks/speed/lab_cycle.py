"""A whole cycle on two simulated InfiniBand fabrics, beside tools that read the same counters."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tests.benchmarks.speed.measuring import Result, at_most, faster, seconds
from tests.iblab import Lab, Topology
from tests.support.ib_devices import CURRENT, OLD, SUMS, Devices, targets_of

SMALL = Topology(leaves=32, spines=16, hosts=127, hcas=8)
LARGE = Topology(leaves=144, spines=72, hosts=1296, hcas=8, radix=144)
_ROUNDS = 12  # A port's state is asked in one sweep of six, so whole turns of those.
_WARM_UP = 4
_CONFIG = {
    # The scan and the dump of routes run once, before the timing, as they do every few minutes.
    "collector": [{"type": "infiniband", "method": "direct", "discover_at_most_every": "5m"}],
    "metrics": {"ports": "all"},  # By default, the large fabric would export fewer.
    "state_dir": Path("state"),
}
_DEVICES = (  # What they can do, and the counter that moves on every port besides its traffic.
    ("old devices", OLD, None),
    ("old devices under congestion", OLD, "tx_wait_ticks"),
    ("current devices", CURRENT, "corrected_bits"),
    ("current devices with FEC off", CURRENT, None),
)


async def _run_cycles():
    """Run a cycle for each line of input, and print its time and its sweep's."""
    from fabwatch.config.schema import Config
    from fabwatch.daemon.app import Daemon, SteadyClock

    daemon = Daemon(Config.model_validate(_CONFIG), SteadyClock())

    async def cycle():
        await daemon.tick()
        assert bool(await daemon.published.metrics(zipped=True))
        (source,) = daemon.published.snapshot.sources
        assert source.up, source.error
        assert not source.failing
        return source

    while "not read yet" in (note := (await cycle()).note):  # noqa: ASYNC110
        await asyncio.sleep(len(daemon.published.snapshot.wiring) / 8000)
    assert note.endswith("switches read"), note
    for _ in range(_WARM_UP):
        await cycle()
    print(len(daemon.published.snapshot.wiring), flush=True)
    while sys.stdin.readline():
        began, source = time.perf_counter(), await cycle()
        print(json.dumps([time.perf_counter() - began, source.duration]), flush=True)
    await asyncio.gather(daemon.sources.stop(), daemon.monitor.close())


@contextmanager
def _daemon(lab):
    """Yield a function that gives a cycle's time, its sweep's, and the simulator's CPU time."""
    # ibqueryerrors passes over a switch that has no errors, and would read less.
    lab.set_counters((*end, "SymbolErrorCounter", 1) for end in lab.topology.peers)
    env = lab.env() | {"PYTHONPATH": str(Path(__file__).parents[3])}
    argv, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
    with subprocess.Popen(argv, env=env, cwd=lab.directory, stdin=pipe, stdout=pipe) as child:

        def cycle():
            before = lab.simulator_seconds()
            child.stdin.write(b"\n")
            child.stdin.flush()
            return *json.loads(child.stdout.readline()), lab.simulator_seconds() - before

        assert int(child.stdout.readline()) == len(lab.topology.peers)
        yield cycle


def _tools(lab):
    for flag in ("--data", "--counters"):
        env = lab.env("node001-mlx5_1")  # Not the daemon's port, which counts its datagrams.
        subprocess.run(
            ["ibqueryerrors", flag], env=env, cwd=lab.directory, stdout=subprocess.DEVNULL
        )


def _sent(*labs):
    return np.array([x.counters("node001-mlx5_0", 1, extended=True)["PortXmitPkts"] for x in labs])


def _compare(small, large):
    with _daemon(small) as small_cycle, _daemon(large) as large_cycle:
        before = _sent(small, large)
        # They take turns, so that a noisy spell falls on all alike.
        rounds = [
            (small_cycle(), seconds(lambda: _tools(small)), large_cycle()) for _ in range(_ROUNDS)
        ]
        sent = (_sent(small, large) - before) / _ROUNDS
    first, theirs, second = (np.mean(x, axis=0).tolist() for x in zip(*rounds, strict=True))
    ours, sweep, simulator = np.transpose([first, second])
    ports = np.array([len(x.topology.peers) for x in (small, large)])

    def both(values, unit=""):
        return ", ".join(f"{x:.2f}{unit} on {n:,}" for x, n in zip(values, ports, strict=True))

    work = f"Sweep, detect and render {ports[0]:,} lab ports, beside `ibqueryerrors`, on one core"
    yield faster(work, theirs / first[0], 5, f"{ours[0]:.2f} s, {theirs:.2f} s")
    cost, work = ours / ports * 1e6, f"The same on {ports[1]:,} ports, a port, beside {ports[0]:,}"
    yield at_most(work, float(cost[1] / cost[0]), 1.2, both(cost, " µs"))
    yield Result("Of those cycles, the sweep, with the simulator's own work", both(sweep, " s"))
    yield Result("The simulator's own work, a datagram", both(simulator / sent * 1e6, " µs"))
    yield Result("Datagrams a port a sweep, as the simulator counts them", both(sent / ports))


async def _datagrams(targets, masks, moving):
    devices, none = Devices(targets, masks), np.zeros(len(targets), bool)
    for turn in range(-_WARM_UP, _ROUNDS):
        if not turn:
            devices.sent.clear()
        for name in filter(None, ("tx_bytes", moving)):
            devices.counts[name] += 1
        await devices.sweep()
        await devices.states(targets, none, turn)
    return devices.sent.total() / _ROUNDS / len(targets)


def measure(folder):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # The simulators and every child inherit it.
    try:
        with Lab.start(SMALL) as small, Lab.start(LARGE, timeout=600) as large:
            yield from _compare(small, large)
    finally:
        os.sched_setaffinity(0, cores)
    targets = targets_of(SMALL)
    for devices, masks, moving in _DEVICES:
        ours, full = (asyncio.run(_datagrams(targets, x, moving)) for x in (masks, masks & ~SUMS))
        work = f"Datagrams a port a sweep on stand-ins for {devices}"
        yield Result(work, f"{ours:.2f}, or {full:.2f} without the switches' sums")


if __name__ == "__main__":
    asyncio.run(_run_cycles())
