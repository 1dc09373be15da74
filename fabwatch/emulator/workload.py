"""Jobs, and the traffic that they put on each port."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fabwatch.emulator.fabric import Conditions, EmulatedFabric
from fabwatch.emulator.paths import Paths, Pools
from fabwatch.emulator.scenario import JobSpec, Scenario
from fabwatch.formats import hostlist
from fabwatch.model.job import Job, Outcome
from fabwatch.util.arrays import Bools, Doubles, Indices
from fabwatch.util.errors import InputError

IDLE = "idle"  # Stands for the hosts that no job has.
IN_FLIGHT = 122  # Packets in a round trip of 10 us. Go-back-N resends them all after one is lost.

_USUAL_JOBS = (
    ("llm-pretrain", 0.2),
    ("moe-train", 0.35),
    ("vision-finetune", 0.1),
    ("recsys", 0.3),
)
_USUAL_COMM_SHARE = 0.2
_HIDDEN = 2  # The ratio of all communication to the part that does not overlap with compute.
_MAX_LOAD = 0.8  # Over a whole step.
_BURST_LOAD = 0.92  # While a collective runs.
_CHECKPOINT_LOAD = 0.1
_SHORTEST_STEP, _LONGEST_STEP, _STEP_JITTER = 2.0, 60.0, 0.02
_PACKET_BYTES = (1500, 4000)  # The range of a job's mean, with its acknowledgements.


class Traffic(NamedTuple):
    load: Doubles  # What each port sends, as a share of a healthy link's rate.
    packet_bytes: Doubles
    crowding: Doubles  # The share of the time that it waits in all-to-all exchanges.


@dataclass(eq=False)
class EmulatedJob:
    spec: JobSpec
    job: Job
    hosts: Indices
    paths: Paths
    step: float
    packet_bytes: float
    steps_done: float
    checkpoint_offset: float

    @property
    def end(self) -> float:
        return self.spec.start + (self.spec.duration or math.inf)

    def runs_in(self, after: float, by: float) -> bool:
        return self.spec.start <= by and after < self.end


class EmulatedWorkload:
    def __init__(
        self, fabric: EmulatedFabric, scenario: Scenario, start: float, random: np.random.Generator
    ) -> None:
        self._fabric, self._start, self._random = fabric, start, random
        hashed = scenario.routing == "hashed" if scenario.routing else fabric.ethernet
        self._pools = Pools(fabric, hashed, random)
        specs = scenario.job
        self._jobs = self._usual_jobs() if specs is None else list(map(self._from_spec, specs))
        self.jobs = tuple(each.job for each in self._jobs)
        self.running: list[EmulatedJob] = []
        self._packet_bytes = self._packet_sizes()

    def find(self, name: str | None, time: float) -> list[EmulatedJob]:
        """Return the runs of one job, or of all (None). Those running at `time` are preferred."""
        named = [each for each in self._jobs if name in (None, each.job.name)]
        return [each for each in named if each.runs_in(time, time)] or named

    def hosts_of(self, job: str | None, time: float) -> Indices:
        """Return the hosts of one job, of any job (None), or of no job (IDLE)."""
        everyone = np.arange(len(self._fabric.hosts))
        chosen = [each.hosts for each in (self._jobs if job == IDLE else self.find(job, time))]
        hosts = np.unique(np.concatenate(chosen)) if chosen else everyone[:0]
        if job == IDLE:
            hosts = np.setdiff1d(everyone, hosts)
        if job and not hosts.size:
            names = ", ".join(each.name for each in self.jobs) or "none"
            raise InputError(f"the scenario has no hosts for job {job!r}; its jobs are {names}")
        return hosts if hosts.size else everyone

    def used_by(self, jobs: list[EmulatedJob]) -> Bools:
        """Return whether each port carries these jobs' traffic."""
        used, pools = np.zeros(len(self._fabric.wiring), np.bool_), self._pools
        for each in jobs:
            used[each.paths.adapters] |= len(each.hosts) > 1
            used[pools.upward] |= each.paths.crossing[pools.pool] > 0
        return used | used[self._fabric.wiring.far]

    def during(self, after: float, by: float) -> list[EmulatedJob]:
        """Return the jobs that use the fabric at some time in (`after`, `by`]."""
        return [each for each in self._jobs if each.runs_in(after, by) and len(each.hosts) > 1]

    def senders(self, counts: Doubles, jobs: list[EmulatedJob] | None = None) -> Doubles:
        """Turn counts of packets, by the port that they left, into counts by sending adapter."""
        jobs, shared = self.running if jobs is None else jobs, np.zeros(len(counts))
        leaving = sum(each.paths.leaving for each in jobs)
        by_pool = self._pools.totals(counts) / np.maximum(leaving, 1e-9)
        for each in jobs:
            shared[each.paths.adapters] += each.paths.senders(counts, by_pool)
        return shared

    def advance(self, now: Conditions) -> Traffic:
        """Run the jobs through the interval, and return their traffic."""
        if (running := self.during(now.after, now.by)) != self.running:
            self.running = running
            self._pools.rehash()
            self._packet_bytes = self._packet_sizes()
        capacity = np.where(now.down_for > 0, 0, now.width)
        speed, pools = self._adapter_speeds(now), self._pools
        through, crowded = np.zeros(pools.count), np.zeros(pools.count)
        own, crowding = np.zeros(len(capacity)), np.zeros(len(capacity))
        for each in self.running:
            adapters = each.paths.adapters
            demand, activity = self._run(each, now, max(float(speed[adapters].min()), 0.01))
            own[adapters] += demand
            through += demand * each.paths.crossing
            if waits := now.crowding[adapters[0, 0]] * activity:
                crowding[adapters] += waits
                crowded += waits * each.paths.crossing
        usable = capacity * now.weight
        if crowded.any():
            crowding += pools.spread(crowded, usable, 0)
        own *= now.rails_carried
        load = pools.spread(through, usable, now.seconds) + own + own[self._fabric.wiring.far]
        return Traffic(np.minimum(load, capacity * _BURST_LOAD), self._packet_bytes, crowding)

    def _adapter_speeds(self, now: Conditions) -> Doubles:
        """Return how fast each adapter can do its part of a collective, as a share of normal."""
        speed = now.width * (1 - now.stall) * (1 - now.crowding) / np.maximum(now.rails_carried, 1)
        if now.loss.any():
            lost = np.minimum(self.senders(now.loss), 1)
            speed *= (1 - lost) / (1 + (IN_FLIGHT - 1) * lost)
        return np.where(now.down_for > 0, 1, speed)

    def _run(self, job: EmulatedJob, now: Conditions, slowest: float) -> tuple[float, float]:
        """Advance a job, all of whose hosts wait for the slowest link.

        Return its adapters' load, and how much it communicated compared with a long average.
        """
        spec = job.spec
        after, by = max(now.after, spec.start), min(now.by, job.end)
        if by <= after:
            return 0, 0
        waited = float(now.seconds_waited[job.paths.adapters].max())
        working = max(0, 1 - waited / (by - after))
        saved = job.checkpoint_offset + after, job.checkpoint_offset + by
        saving = working * _last_part(*saved, spec.checkpoint_every, spec.checkpoint_for)
        training = working * (by - after) - saving

        comm_share = _USUAL_COMM_SHARE if spec.comm_share is None else spec.comm_share
        pace = 1 / (1 + comm_share * (1 / slowest - 1))
        mean_load = min(_HIDDEN * comm_share, _MAX_LOAD) * pace
        exchange = min(mean_load / (_BURST_LOAD * slowest), 1)  # The share of each step.
        step = job.step / pace * self._random.lognormal(0, _STEP_JITTER)
        before, job.steps_done = job.steps_done, job.steps_done + training / step
        exchanged = _last_part(before, job.steps_done, 1, exchange) * step
        activity = exchanged / max(exchange, 1e-9) / now.seconds
        return mean_load * activity + _CHECKPOINT_LOAD * saving / now.seconds, activity

    def _packet_sizes(self) -> Doubles:
        """Return each port's mean packet size. A pool carries a mix of its jobs' packets."""
        pools = self._pools
        sizes = np.full(len(self._fabric.wiring), float(_PACKET_BYTES[1]))
        through = np.full(pools.count, 1e-9)
        packets = through / _PACKET_BYTES[1]
        for each in self.running:
            sizes[each.paths.adapters] = each.packet_bytes
            through += each.paths.crossing
            packets += each.paths.crossing / each.packet_bytes
        sizes[pools.upward] = (through / packets)[pools.pool]
        return sizes[::2].repeat(2)

    def _usual_jobs(self) -> list[EmulatedJob]:
        jobs, first, size = [], 0, (len(self._fabric.hosts) + 1) // 2
        for name, comm_share in _USUAL_JOBS:
            if first + max(size, 2) < max(len(self._fabric.hosts), 3):  # Some host stays idle.
                hosts = np.arange(first, first + max(size, 2))
                jobs.append(self._place(JobSpec(name=name, nodes="", comm_share=comm_share), hosts))
            first, size = first + max(size, 2), size // 2
        return jobs

    def _from_spec(self, spec: JobSpec) -> EmulatedJob:
        place = {name: index for index, name in enumerate(self._fabric.hosts)}
        names = hostlist.expand(spec.nodes)
        if unknown := [name for name in names or [""] if name not in place]:
            first, last = self._fabric.hosts[0], self._fabric.hosts[-1]
            raise InputError(
                f"job {spec.name}: no host {unknown[0]!r}; hosts are {first} to {last}"
            )
        if spec.rails and max(spec.rails) >= self._fabric.rails:
            raise InputError(
                f"job {spec.name}: no rail {max(spec.rails)};"
                f" rails are 0 to {self._fabric.rails - 1}"
            )
        return self._place(spec, np.array([place[name] for name in names], np.intp))

    def _place(self, spec: JobSpec, hosts: Indices) -> EmulatedJob:
        fabric, random, start = self._fabric, self._random, self._start + spec.start
        job = Job(
            spec.name,
            tuple(fabric.hosts[host] for host in hosts),
            len(hosts) * fabric.gpus_per_host,
            start,
            start + spec.duration if spec.duration else None,
            spec.comm_share,
            outcome=Outcome.COMPLETED if spec.duration else None,
        )
        rails = np.unique(spec.rails or range(fabric.rails))
        return EmulatedJob(
            spec,
            job,
            hosts,
            Paths(fabric, hosts, rails, self._pools.count),
            step=spec.step or _SHORTEST_STEP * (_LONGEST_STEP / _SHORTEST_STEP) ** random.random(),
            packet_bytes=random.uniform(*_PACKET_BYTES),
            steps_done=random.random(),
            checkpoint_offset=random.uniform(0, spec.checkpoint_every / 2) - spec.start,
        )


def _last_part(start: float, end: float, period: float, length: float) -> float:
    """Return how much of [start, end] falls in the last `length` of each period."""
    length = min(length, period)

    def since_zero(time: float) -> float:
        periods, rest = divmod(time, period)
        return periods * length + max(0, rest - (period - length))

    return max(0, since_zero(end) - since_zero(start))
