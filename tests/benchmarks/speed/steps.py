"""One step of the engine, beside a bare subtraction."""

import statistics

import numpy as np

from fabwatch.engine.engine import Engine
from tests.benchmarks.speed.cluster import INTERVAL, Cluster
from tests.benchmarks.speed.measuring import at_most, seconds
from tests.support.rig import START, rules

_WARM_UP = 16  # Minutes. By then the baselines are learnt, and their detectors run.
_MINUTE = 60 // INTERVAL  # Some work is done once a minute, so whole minutes are averaged.


class Stepping:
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


def measure(folder):
    large = Stepping(600_000)
    for _ in range(_WARM_UP):
        large.minute()
    a, b, c = np.ones((3, 16, 600_000), np.uint64)
    minutes = []
    for _ in range(5):
        times = [(large.step(), seconds(lambda: np.subtract(a, b, out=c))) for _ in range(_MINUTE)]
        minutes.append([statistics.fmean(each) for each in zip(*times, strict=True)])
    step, subtraction = map(statistics.median, zip(*minutes, strict=True))
    work = f"One step of {len(large.cluster.ports):,} ports, beside a subtraction"
    yield at_most(work, step / subtraction, 15, f"{step:.2f} s, {subtraction * 1000:.0f} ms")
