"""One step of the engine: beside a bare subtraction, and with ten times the ports or incidents."""

import statistics
import tracemalloc

import numpy as np

from fabwatch.engine.engine import Engine
from tests.benchmarks.speed.cluster import INTERVAL, Cluster
from tests.benchmarks.speed.measuring import at_most, seconds
from tests.support.rig import START, rules

_MINUTE = 60 // INTERVAL  # Some work is done once a minute, so whole minutes are averaged.


class _Stepping:
    def __init__(self, ports):
        self.cluster, self.now = Cluster(ports, START), START
        # Faults that begin together would be grouped, and these are meant to be many.
        self._engine = Engine(rules(shared={"links": 10**6, "legs": 10**6}), INTERVAL)

    def step(self):
        self.now += INTERVAL
        batch = self.cluster.sample(self.now)

        def work():
            self.snapshot, _ = self._engine.step(self.now, [batch], self.cluster.inputs)

        return seconds(work)

    def minute(self):
        return statistics.fmean(self.step() for _ in range(_MINUTE))

    def memory(self):
        """What a minute's steps allocate and keep."""
        tracemalloc.start()
        self.minute()
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size


def _compare(what, small, large, sizes):
    minutes = [(small.minute(), large.minute()) for _ in range(3)]
    quick, slow = map(statistics.median, zip(*minutes, strict=True))
    yield at_most(f"Ten times the {what}: time", slow / quick, 12, f"{quick:.2f} s, {slow:.2f} s")
    detail = f"{sizes[0] >> 20} MiB, {sizes[1] >> 20} MiB"
    yield at_most(f"Ten times the {what}: memory", sizes[1] / sizes[0], 11, detail)


def measure(folder):
    small, large = _Stepping(60_000), _Stepping(600_000)
    sizes = small.memory(), large.memory()
    a, b, c = np.ones((3, 16, 600_000), np.uint64)
    minutes = []
    for _ in range(5):
        times = [(large.step(), seconds(lambda: np.subtract(a, b, out=c))) for _ in range(_MINUTE)]
        minutes.append([statistics.fmean(each) for each in zip(*times, strict=True)])
    step, subtraction = map(statistics.median, zip(*minutes, strict=True))
    work = f"One step of {len(large.cluster.ports):,} ports, beside a subtraction"
    yield at_most(work, step / subtraction, 25, f"{step:.2f} s, {subtraction * 1000:.0f} ms")
    yield from _compare("ports", small, large, sizes)

    few, many = small, _Stepping(60_000)
    many.minute()
    for each, count in ((few, 500), (many, 5000)):
        each.cluster.break_links(count)
    sizes = few.memory(), many.memory()
    assert len(many.snapshot.incidents) >= 5000
    yield from _compare("open incidents", few, many, sizes)
