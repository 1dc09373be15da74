"""Which jobs run where, and which of them send traffic over a link."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fabwatch.engine.port_arrays import PortArrays, column
from fabwatch.engine.readings import Readings
from fabwatch.model.arrays import Bools, Indices
from fabwatch.model.job import Job
from fabwatch.model.rules import ImpactRule
from fabwatch.model.topology import Tier
from fabwatch.model.units import MINUTE
from fabwatch.model.wiring import NO_PEER, Wiring

ASSUMED_JOB = "(assumed)"

# A job that a fault kills is gone before the fault is confirmed, so it is remembered for a while.
_REMEMBERED = 20 * MINUTE


@dataclass(eq=False, slots=True)
class PlacedJob:
    job: Job
    hosts: Indices  # Nodes of the wiring. Hosts that are not on the fabric are left out.
    first_seen: float
    ended: float = math.inf

    @property
    def assumed(self) -> bool:
        return not self.job.nodes

    @property
    def uses_fabric(self) -> bool:
        return self.assumed or len(self.job.nodes) > 1

    def ran_in(self, after: float, by: float) -> bool:
        return self.ended > after and (self.job.start is None or self.job.start <= by)


class Placement(PortArrays):
    busy_at = column(np.float64, -np.inf)  # When the port last carried a job's traffic.
    measured_at = column(np.float64, -np.inf)

    _wiring: Wiring

    def __init__(self, rule: ImpactRule, interval: float) -> None:
        super().__init__()
        self._rule, self._interval = rule, interval
        self._given: tuple[Job, ...] | None = None
        self._next_change = -math.inf
        self._placed: dict[Job, PlacedJob] = {}
        self._crossing: dict[int, list[PlacedJob]] = {}  # By the node at the link's lower end.
        self._below: dict[int, Bools] = {}
        self._now = -math.inf

    @property
    def knows_jobs(self) -> bool:
        return self._given is not None

    @property
    def jobs(self) -> list[PlacedJob]:
        """Those that run, or did until lately."""
        return list(self._placed.values())

    def update(self, now: float, readings: Readings, jobs: tuple[Job, ...] | None) -> None:
        rewired = readings.wiring is not getattr(self, "_wiring", None)
        self._wiring, before, self._now = readings.wiring, self._now, now
        self.fit(readings.size)
        self.busy_at[readings.load > self._rule.busy] = now
        self.measured_at[~np.isnan(readings.load)] = now
        if rewired:
            self._below, self._crossing = {}, {}
        if jobs is None:
            self._assume_one_job(now)
        elif rewired or jobs is not self._given or now >= self._next_change:
            self._place(before if before > -math.inf else now, now, jobs, rewired)
        self._given = jobs

    def crossing(self, link: int) -> list[PlacedJob]:
        """The jobs with hosts on both sides of a link."""
        wiring = self._wiring
        cable = wiring.cables.get(link)
        lower = self.lower_end(link)
        if lower is None or (cable and cable.tier is Tier.FRONT_END):
            return []
        node = int(wiring.node_of[lower])
        if node not in self._crossing:
            below = self._hosts_below(node)
            self._crossing[node] = [
                placed
                for placed in self._placed.values()
                if placed.uses_fabric
                and (inside := np.count_nonzero(below[placed.hosts]))
                and (wiring.is_host[node] or inside < len(placed.hosts))
            ]
        return self._crossing[node]

    def lower_end(self, link: int) -> int | None:
        """The end nearer the hosts, or None if the link's place in the fabric is unknown."""
        wiring = self._wiring
        first, *_ = ends = wiring.ends(link)
        if wiring.on_host[first]:
            return first
        if wiring.peer[link] == NO_PEER or wiring.levels[wiring.node_of[link]] < 0:
            return None
        return first if wiring.climb[first] >= 0 else ends[1]

    def can_price(self, link: int) -> bool:
        sees_work = self.knows_jobs or self.measured_at[link] > -np.inf or bool(self._placed)
        return bool(sees_work) and self.lower_end(link) is not None

    def was_working(self, node: int, at: float) -> bool:
        """Whether a host had a job at that time or, with no job source, carried traffic."""
        if not self.knows_jobs:
            busy = self.busy_at[self._wiring.ports_of(node)]
            return bool(busy.size and busy.max() >= at - 2 * self._interval)
        return any(node in each.hosts and each.ran_in(at, at) for each in self._placed.values())

    def is_halted(self, placed: PlacedJob) -> bool:
        """Whether a job is seen to send nothing at all."""
        ports = np.isin(self._wiring.node_of, placed.hosts)
        lately = self._now - 2 * self._interval
        return bool(
            (self.measured_at[ports] >= lately).any() and self.busy_at[ports].max() < lately
        )

    def _place(self, before: float, now: float, jobs: tuple[Job, ...], rewired: bool) -> None:
        self._crossing = {}
        # Also those that began and ended since the last step.
        current = {job for job in jobs if job.runs_at(now) or before < (job.start or before) <= now}
        for job, placed in list(self._placed.items()):
            if job not in current and placed.ended == math.inf:
                placed.ended = min(job.end or now, now)
            if placed.ended < now - _REMEMBERED:
                del self._placed[job]
            elif rewired:
                placed.hosts = self._hosts(job)
        for job in jobs:
            if job in current:
                placed = self._placed.get(job) or PlacedJob(job, self._hosts(job), now)
                placed.ended = math.inf if job.runs_at(now) else job.end or now
                self._placed[job] = placed
        changes = [time for job in jobs for time in (job.start, job.end) if time and time > now]
        self._next_change = min([now + _REMEMBERED, *changes])

    def _hosts(self, job: Job) -> Indices:
        index = self._wiring.node_index
        found = (index.get(name, index.get(name.partition(".")[0])) for name in job.nodes)
        return np.array([node for node in found if node is not None], np.intp)

    def _assume_one_job(self, now: float) -> None:
        wiring = self._wiring
        busy = wiring.on_host & (self.busy_at > now - max(_REMEMBERED / 2, 2 * self._interval))
        working = np.bincount(wiring.node_of[busy], minlength=len(wiring.nodes)) > 0
        hosts = np.flatnonzero(working)
        placed = next(iter(self._placed.values()), None)
        if np.array_equal(hosts, placed.hosts if placed else ()):
            return
        used = working[wiring.node_of] & wiring.current & (self.busy_at > -np.inf)
        job = Job(ASSUMED_JOB, (), int(np.count_nonzero(used)))
        placed = replace(placed, job=job, hosts=hosts) if placed else PlacedJob(job, hosts, now)
        self._placed, self._crossing = {job: placed} if hosts.size else {}, {}

    def _hosts_below(self, node: int) -> Bools:
        wiring = self._wiring
        below = self._below.get(node)
        if below is None:
            below = np.zeros(len(wiring.nodes), np.bool_)
            frontier = [node]
            while frontier:
                below[frontier] = True
                ports = np.concatenate([wiring.ports_of(each) for each in frontier])
                downward = wiring.far[ports[wiring.climb[ports] < 0]]
                frontier = np.unique(wiring.node_of[downward]).tolist()
            if not wiring.is_host[node]:
                self._below[node] = below
        return below
