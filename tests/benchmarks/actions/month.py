"""A month of jobs, faults and repairs. A seed gives the same ones whatever fabwatch does.

The figures were fixed before the first run. docs/validation.md gives their sources.
"""

import math
import random
from collections import Counter
from typing import NamedTuple

import numpy as np

from fabwatch.emulator.scenario import Scenario
from fabwatch.emulator.shapes import build_fabric
from fabwatch.model.actions import ActionRequest, ActionState
from fabwatch.model.controls import Command, Remark
from fabwatch.util.units import DAY, HOUR, MINUTE
from tests.benchmarks.actions.cluster import Cluster, watching
from tests.oracles.flows.collectives import Collective, Job

INTERVAL = 5 * MINUTE
PACKET_BITS = 8 * 4096

# InfiniteHBD's trace, taking a server to have 8 links.
_FAULTS_PER_LINK_YEAR = 0.105 / 8
_MEDIAN_REPAIR = 47 * HOUR
_REPEATS = 17 / 40  # Taken as the share of repairs that do not hold.
# CorrOpt: the range of a corrupting link's packet loss, and its share of such links.
_LOSSES = {(1e-8, 1e-5): 47.2, (1e-5, 1e-4): 18.4, (1e-4, 1e-3): 21.7, (1e-3, 1e-2): 12.7}
_RETRAINING = (5, 30)  # Seconds, for InfiniBand.
_COMM_SHARE = (0.14, 0.32)  # MAD-Max.

# No public figures support these.
_FLAPPING = 0.5  # The share of faults. The rest corrupt packets.
_FLAPS_EVERY = (2 * MINUTE, 2 * HOUR)
_REPAIR_SPREAD = 1.0  # The deviation of the logarithm of the time to repair.
_MEAN_RELAPSE = 6 * HOUR
_JOB_HOSTS = {4: 5, 8: 4, 16: 3, 32: 2, 64: 1}  # With how often each is drawn.
_OFFERED_LOAD = 0.9


class Shape(NamedTuple):
    fabric: str = "default"
    days: float = 30
    rate: float = 10  # Times the published rate, at which this fabric has two faults a month.
    median_repair: float = _MEDIAN_REPAIR
    job_seconds: tuple[float, float] = (2 * HOUR, 48 * HOUR)


class Submission(NamedTuple):
    at: float
    hosts: int
    duration: float
    job: Job  # It has no hosts yet.


class Interval(NamedTuple):
    """What was true between two sweeps."""

    jobs: tuple[Job, ...]
    isolated: frozenset[int]  # Links.
    flaps: dict[int, int]  # The downs of each link in service.
    losses: tuple[tuple[int, float], ...]  # Channels in service, with their loss of packets.
    idle_hosts: int  # Drained and empty, while a job waited.


class Month:
    def __init__(self, seed, shape):
        self.seed, self.shape, self.seconds = seed, shape, shape.days * DAY
        self.fabric = build_fabric(shape.fabric)
        self.submissions = list(self._submissions(random.Random(f"jobs {seed}")))
        self.faults = list(self._faults(random.Random(f"faults {seed}")))  # Links and specs.
        self.scenario = Scenario.model_validate(
            {
                "fabric": shape.fabric,
                "interval": INTERVAL,
                "job": [],
                "fault": [spec for _, spec in self.faults],
                "source": [{"type": "infiniband"}],
            }
        )

    def _submissions(self, draw):
        hosts, (shortest, longest) = len(self.fabric.hosts), self.shape.job_seconds
        sizes = {size: weight for size, weight in _JOB_HOSTS.items() if size < hosts}
        mean_size = np.average(list(sizes), weights=list(sizes.values()))
        mean_seconds = (longest - shortest) / math.log(longest / shortest)
        at, number = -mean_seconds, 0  # So that the cluster is full from the start.
        while at < self.seconds:
            number += 1
            job = Job(f"job{number}", (), draw.choice(list(Collective)), draw.uniform(*_COMM_SHARE))
            [size] = draw.choices(list(sizes), list(sizes.values()))
            yield Submission(at, size, _whole(_log_uniform(draw, shortest, longest)), job)
            at += draw.expovariate(_OFFERED_LOAD * hosts / (mean_size * mean_seconds))

    def _faults(self, draw):
        ports = self.fabric.wiring.ports
        links = draw.sample(range(len(ports) // 2), len(ports) // 2)
        rate = self.shape.rate * _FAULTS_PER_LINK_YEAR / (365 * DAY) * len(links) * (1 - _REPEATS)
        first = HOUR  # fabwatch is already running.
        while (first := first + draw.expovariate(rate)) < self.seconds:
            link, start = links.pop(), first
            end = ports[2 * link + draw.randrange(2)]
            if draw.random() < _FLAPPING:
                every, down_for = _log_uniform(draw, *_FLAPS_EVERY), draw.uniform(*_RETRAINING)
                spec = {"kind": "flap", "every": every, "down_for": down_for}
            else:
                [losses] = draw.choices(list(_LOSSES), list(_LOSSES.values()))
                spec = {"kind": "link_errors", "ratio": _log_uniform(draw, *losses) / PACKET_BITS}
            while start < self.seconds:
                lasts = draw.lognormvariate(math.log(self.shape.median_repair), _REPAIR_SPREAD)
                times = {"start": start, "duration": _whole(start + lasts) - start}
                yield link, spec | times | {"node": end.node, "port": end.port}
                if draw.random() >= _REPEATS:
                    break
                start += times["duration"] + draw.expovariate(1 / _MEAN_RELAPSE)


class Run:
    """One pass through a month. `counts` has what fabwatch and the operator did."""

    def __init__(self, month):
        self.month, self.cluster = month, Cluster(month.scenario, month.seed)
        self.intervals, self.counts, self.actions = [], Counter(), []
        self._waiting, self._running, self._idle_hosts = list(month.submissions), {}, 0

    def unwatched(self):
        for _ in self._times():
            self.cluster.collector.read(self.cluster.now())
            self._record()
        return self

    async def watched(self, routing, automatic):
        async with watching(self.cluster, routing, automatic=automatic) as daemon:
            for elapsed in self._times():
                await self._report_repairs(daemon)
                await daemon.tick()
                self._record()
                await daemon.actions.idle()
                assert not daemon.monitor.snapshot.failed_parts
                if elapsed % DAY == 0:
                    await self._daily_round(daemon)
            self.actions = daemon.monitor.records.actions_between(0, self.cluster.now() + 1)
        return self

    def _times(self):
        for step in range(round(self.month.seconds / INTERVAL) + 1):
            self.cluster.elapsed = step * INTERVAL
            self._before = tuple(self._running), self._idle_hosts
            self._schedule()
            yield self.cluster.elapsed

    def _schedule(self):
        """Start each waiting job that fits, in order, on the first free and undrained hosts."""
        cluster, now = self.cluster, self.cluster.elapsed
        self._running = {job: end for job, end in self._running.items() if end > now}
        busy = {host for job in self._running for host in job.hosts}
        free = [x for x in cluster.fabric.hosts if x not in busy and x not in cluster.drained]
        for each in [x for x in self._waiting if x.at <= now]:
            if each.hosts <= len(free):
                job, free = each.job._replace(hosts=tuple(free[: each.hosts])), free[each.hosts :]
                self._running[job] = now + each.duration
                self._waiting.remove(each)
                cluster.start_job(job, each.duration)
        has_queue = any(x.at <= now for x in self._waiting)
        self._idle_hosts = len(cluster.drained - busy) * has_queue
        cluster.list_jobs()

    def _record(self):
        truth, (jobs, idle_hosts) = self.cluster.conditions, self._before
        downs, errors = truth.downs * ~truth.isolated, truth.symbol_error_ratio * ~truth.isolated
        flaps = {row // 2: int(downs[row]) for row in np.flatnonzero(downs).tolist()}
        # An end's errors are in what the other end sends.
        losses = tuple((x ^ 1, errors[x] * PACKET_BITS) for x in np.flatnonzero(errors).tolist())
        isolated = frozenset((np.flatnonzero(truth.isolated) // 2).tolist())
        self.intervals.append(Interval(jobs, isolated, flaps, losses, idle_hosts))

    async def _report_repairs(self, daemon):
        """The technician runs `fabwatch repaired` on the link's incident, if it has one."""
        cluster = self.cluster
        for link, spec in self.month.faults:
            if abs(spec["start"] + spec["duration"] - cluster.elapsed) < 1:
                for incident in daemon.monitor.snapshot.incidents:
                    if link in map(cluster.link_of.get, incident.ports):
                        remark = Remark(cluster.now(), "technician")
                        await daemon.monitor.command(Command("repaired", incident.id, remark))

    async def _daily_round(self, daemon):
        """The operator resets the breaker, and approves each proposal to bring something back."""
        snapshot = daemon.monitor.snapshot
        if snapshot.breaker.reason:
            self.counts["breaker reset"] += 1
            await daemon.actions.reset_breaker("operator")
        for action in snapshot.actions:
            if action.state is ActionState.PROPOSED and not action.verb.takes_out:
                await daemon.actions.request(ActionRequest(action.verb, action.target, "operator"))


def _log_uniform(draw, low, high):
    return math.exp(draw.uniform(math.log(low), math.log(high)))


def _whole(seconds):
    return math.ceil(seconds / INTERVAL) * INTERVAL
