"""An emulated fat tree whose samples cost little, so that fabwatch is what is measured."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.scenario import JobSpec, Scenario
from fabwatch.model.batch import MISSING, Batch
from fabwatch.model.catalogue import COUNTERS, FEC_BINS
from fabwatch.model.job import Job
from fabwatch.model.snapshot import Inputs

INTERVAL = 10
# By the number of ports, near enough.
FABRICS = {
    1000: "hosts=32,rails=8,radix=64,levels=2",
    60_000: "hosts=1280,rails=8,radix=64,levels=3",
    100_000: "hosts=2176,rails=8,radix=64,levels=3",
    600_000: "hosts=12544,rails=8,radix=128,levels=3",
}
_HOSTS_TO_A_JOB = 64
_LOOKS = 3


class Cluster:
    """InfiniBand's 23 counters and 8 gauges a port, from a few emulated samples in turn."""

    def __init__(self, ports, start, interval=INTERVAL):
        hosts = int(FABRICS[ports].partition(",")[0].removeprefix("hosts="))
        digits = max(len(str(hosts)), 3)
        everything = JobSpec(name="all", nodes=f"node[{1:0{digits}}-{hosts}]", step=2)
        scenario = Scenario(fabric=FABRICS[ports], interval=interval, job=(everything,))
        emulator = Emulator(scenario, 0, start)
        emulator.wanted = set(COUNTERS) - set(FEC_BINS)
        looks = [emulator.sample(start + interval * turn) for turn in range(_LOOKS + 1)]
        self._last, self._gauges = looks[0], [look.gauges for look in looks[1:]]
        self._increments = [
            {name: each.raw - early.counters[name].raw for name, each in late.counters.items()}
            for early, late in pairwise(looks)
        ]
        # A rare event would be a fault if it kept recurring on one port, so each is drawn anew.
        self._draw_rare = partial(emulator._counters.background, interval)
        for increments in self._increments:
            for name in {*emulator._counters._rare} - {"link_replays"}:
                increments[name][:] = 0
        names = emulator.jobs[0].nodes
        jobs = (
            Job(f"job{first}", own, 8 * len(own), start)
            for first in range(0, hosts, _HOSTS_TO_A_JOB)
            for own in [names[first : first + _HOSTS_TO_A_JOB]]
        )
        self.inputs = Inputs(None, tuple(jobs))
        self.ports, self.topology = looks[0].ports, looks[0].topology
        self._turn, self._flapping, self._bounces = 0, np.zeros(0, np.intp), 2
        # No real fabric answers whole: one port in a thousand is silent.
        self._silent = np.arange(7, len(self.ports), 1000)
        columns = (x for each in (*self._gauges, *self._increments) for x in each.values())
        self.own_bytes = sum(each.nbytes for each in columns)  # No real source holds these.

    def break_links(self, count):
        """A third each run slow, flap and pass errors, anywhere in the fabric."""
        links = np.random.default_rng(0).choice(len(self.ports) // 2, count, replace=False)
        slow, self._flapping, erring = (2 * links[first::3] for first in range(3))
        for gauges, increments in zip(self._gauges, self._increments, strict=True):
            for name in ("speed_gbps", "lanes"):
                gauges[name] = gauges[name].copy()
                gauges[name][[*slow, *(slow + 1)]] /= 2
            increments["symbol_errors"][erring] += 50

    def sample(self, time):
        self._turn += 1
        increments = self._increments[self._turn % _LOOKS]
        counters = {
            name: replace(each, raw=each.raw + increments[name])
            for name, each in self._last.counters.items()
        }
        for name, ports, counts in self._draw_rare():
            raw = counters[name].raw
            raw[ports] += counts * (raw[ports] != MISSING)
        # Each bounces twice at first, and from then on about once in ten minutes.
        due = self._flapping[self._turn % 60 :: 60]
        if self._flapping.size and self._bounces:
            due, self._bounces = self._flapping, self._bounces - 1
        counters["link_downs"].raw[[*due, *(due + 1)]] += 1
        for each in counters.values():
            each.raw[self._silent] = MISSING
        gauges = self._gauges[self._turn % _LOOKS]
        self._last = Batch(self._last.source, self.ports, time, counters, gauges, self.topology)
        return self._last
