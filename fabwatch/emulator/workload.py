"""Jobs, and the traffic that they put on each port."""

from dataclasses import dataclass

import numpy as np

from fabwatch.emulator.fabric import Conditions, EmulatedFabric
from fabwatch.emulator.scenario import JobSpec
from fabwatch.formats import hostlist
from fabwatch.model.job import Job
from fabwatch.util.arrays import Doubles, Indices
from fabwatch.util.errors import InputError
from fabwatch.util.units import MINUTE

IDLE = "idle"  # Stands for the hosts that no job has.

_USUAL_JOBS = (
    ("llm-pretrain", 0.2),
    ("moe-train", 0.35),
    ("vision-finetune", 0.1),
    ("recsys", 0.3),
)
_USUAL_COMM_SHARE = 0.2
_HIDDEN = 2  # The ratio of all communication to the part that does not overlap with compute.
_MAX_LOAD = 0.8
_RESTART = 10 * MINUTE  # A job waits this long for a dead link, then goes on without it.


@dataclass(frozen=True, eq=False)
class _Running:
    job: Job
    comm_share: float
    hosts: Indices
    adapters: Indices
    crossing: Doubles  # The job's traffic through each pool, in multiples of one host link's.


class EmulatedWorkload:
    def __init__(
        self, fabric: EmulatedFabric, specs: tuple[JobSpec, ...] | None, start: float
    ) -> None:
        self._fabric, self._start = fabric, start
        self._upward = np.flatnonzero(fabric.pool >= 0)
        self._pools = int(fabric.pool.max()) + 1
        if specs is None:
            self._running = self._usual_jobs()
        else:
            self._running = [self._from_spec(spec) for spec in specs]
        self.jobs = tuple(each.job for each in self._running)

    def hosts_of(self, job: str | None) -> Indices:
        """Return the hosts of one job, of any job (None), or of no job (IDLE)."""
        everyone = np.arange(len(self._fabric.hosts))
        chosen = [each.hosts for each in self._running if job in (None, IDLE, each.job.name)]
        hosts = np.unique(np.concatenate(chosen)) if chosen else everyone[:0]
        if job == IDLE:
            hosts = np.setdiff1d(everyone, hosts)
        if job and not hosts.size:
            names = ", ".join(each.name for each in self.jobs) or "none"
            raise InputError(f"the scenario has no hosts for job {job!r}; its jobs are {names}")
        return hosts if hosts.size else everyone

    def load(self, now: Conditions) -> Doubles:
        """Return what each port sends, as a share of a healthy link's rate."""
        capacity = np.where(now.down_for > 0, 0, now.width)
        load, through = np.zeros(len(capacity)), np.zeros(self._pools)
        for each in self._running:
            if each.job.runs_at(self._start + now.by) and len(each.hosts) > 1:
                demand = min(_HIDDEN * each.comm_share, _MAX_LOAD) * _pace(each, now, capacity)
                load[each.adapters] += demand
                load[each.adapters ^ 1] += demand
                through += demand * each.crossing
        pool = self._fabric.pool[self._upward]
        for ends in (self._upward, self._upward ^ 1):
            share = capacity[ends] * now.weight[ends]
            pooled = np.bincount(pool, share, self._pools)
            load[ends] = through[pool] * share / np.maximum(pooled[pool], 1e-9)
        return np.minimum(load, capacity * _MAX_LOAD)

    def _usual_jobs(self) -> list[_Running]:
        running, first, size = [], 0, (len(self._fabric.hosts) + 1) // 2
        for name, comm_share in _USUAL_JOBS:
            if first + max(size, 2) < max(len(self._fabric.hosts), 3):  # Some host stays idle.
                hosts = np.arange(first, first + max(size, 2))
                running.append(
                    self._place(JobSpec(name=name, nodes="", comm_share=comm_share), hosts)
                )
            first, size = first + max(size, 2), size // 2
        return running

    def _from_spec(self, spec: JobSpec) -> _Running:
        place = {name: index for index, name in enumerate(self._fabric.hosts)}
        names = hostlist.expand(spec.nodes)
        if unknown := [name for name in names or [""] if name not in place]:
            first, last = self._fabric.hosts[0], self._fabric.hosts[-1]
            raise InputError(
                f"job {spec.name}: no host {unknown[0]!r}; hosts are {first} to {last}"
            )
        return self._place(spec, np.array([place[name] for name in names], np.intp))

    def _place(self, spec: JobSpec, hosts: Indices) -> _Running:
        fabric, crossing = self._fabric, np.zeros(self._pools)
        for stage in fabric.stages:
            sharers = np.clip(np.bincount(stage.pool, minlength=self._pools), 1, 2)
            # Half goes round a ring, which leaves a domain once; half to all of a rail's hosts.
            for rail in stage.domain[hosts].T:
                inside = np.bincount(rail, minlength=len(stage.pool))
                outside = np.where(inside > 0, len(hosts) - inside, 0)
                leaving = 0.5 * (outside > 0) + 0.5 * inside * outside / max(len(hosts) - 1, 1)
                # A pool that several domains share carries their traffic in both its directions.
                crossing += np.bincount(stage.pool, leaving, self._pools) / sharers
        start = self._start + spec.start
        job = Job(
            spec.name,
            tuple(fabric.hosts[host] for host in hosts),
            len(hosts) * fabric.gpus_per_host,
            start,
            start + spec.duration if spec.duration else None,
            spec.comm_share,
        )
        share = _USUAL_COMM_SHARE if spec.comm_share is None else spec.comm_share
        return _Running(job, share, hosts, fabric.adapters(hosts).ravel(), crossing)


def _pace(running: _Running, now: Conditions, capacity: Doubles) -> float:
    """Return a job's step rate as a share of normal. All its hosts wait for the slowest link."""
    adapters = running.adapters
    down_for = now.down_for[adapters]
    if np.any((down_for > 0) & (down_for < _RESTART)):
        waited = now.seconds_down[adapters].max() / (now.by - now.after)
        return max(0.0, 1 - float(waited))
    slowest = np.where(down_for > 0, 1, capacity[adapters] * (1 - now.stall[adapters])).min()
    return 1 / (1 + running.comm_share * (1 / max(float(slowest), 0.01) - 1))
