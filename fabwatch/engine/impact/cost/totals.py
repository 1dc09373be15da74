"""Counts what the estimates leave out: stranded GPUs, planned downtime and measured losses."""

from collections.abc import Collection, Iterable

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.impact.cost.accounts import JobAccount
from fabwatch.engine.impact.traffic.flows import Traffic
from fabwatch.engine.step import Step
from fabwatch.model.finding import TrafficEffect
from fabwatch.model.snapshot import Tally
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Doubles, is_in, largest, which
from fabwatch.util.units import HOUR, MINUTE


class Stranded:
    """Counts the GPUs on idle hosts that a fault keeps from being scheduled."""

    def __init__(self) -> None:
        self._gpus: dict[str, int] = {}  # By host, the most GPUs that any job has used on it.
        self._max_gpus = 0
        self._traffic: Traffic | None = None
        self._unschedulable: set[int | None] = set()
        self._counted: set[int] = set()

    def begin_step(self, step: Step) -> None:
        self._counted = set()
        self._unschedulable = set(map(step.wiring.find_node, step.inputs.unschedulable))
        if step.placement.traffic is not self._traffic and step.placement.knows_jobs:
            self._traffic = step.placement.traffic
            for host, jobs in self._traffic.on_host.items():
                shares = (each.job.gpus // len(each.job.nodes) for each in jobs)
                name = step.wiring.nodes[host].name
                self._gpus[name] = max(self._gpus.get(name, 0), *shares)
            self._max_gpus = max(self._gpus.values(), default=0)

    def claim(self, step: Step, harms: Iterable[TrafficEffect]) -> int:
        """Count an incident's stranded GPUs. Each host counts only for the first that claims it."""
        if not step.placement.knows_jobs:
            return 0
        wiring, hosts = step.wiring, set[int]()
        for harm in harms:
            for link in harm.links if harm.down or self._unschedulable else ():
                host = wiring.node_of.item(wiring.ends(link)[0])
                if wiring.is_host[host] and (harm.down or host in self._unschedulable):
                    hosts.add(host)
        hosts -= self._counted
        self._counted |= hosts
        return self.idle_gpus(step, hosts) if hosts else 0

    def idle_gpus(self, step: Step, hosts: Collection[int]) -> int:
        """Count the GPUs of the idle hosts. One that never had a job is assumed like the rest."""
        wiring, on_host = step.wiring, step.placement.traffic.on_host
        return sum(
            self._gpus.get(wiring.nodes[host].name, self._max_gpus)
            or int((~wiring.inside_host[wiring.ports_of(host)]).sum())
            for host in hosts
            if not wiring.nodes[host].nameless
            and not any(placed.ended > step.now for placed in on_host.get(host, ()))
        )


class RunningTotals(Part):
    def __init__(self, stranded: Stranded) -> None:
        self._stranded = stranded
        self.tally = Tally()
        self._seconds = 0.0  # Not yet counted.

    def sync_state(self, codec: StateCodec) -> None:
        self.tally = codec.value("tally", Tally, self.tally)

    def update(
        self, step: Step, elapsed: float, jobs: Iterable[JobAccount], worked_on_until: Doubles
    ) -> None:
        self._seconds += elapsed
        seconds, wiring, before = self._seconds, step.wiring, self.tally
        if seconds < MINUTE:
            return
        self._seconds = 0.0
        observed = sum(
            max(job.observed.loss, 0) * job.placed.job.gpus
            for job in jobs
            if job.observed and job.loss.high and job.runs(step.now)
        )
        planned = 0
        if largest(worked_on_until) >= step.now:
            worked_on = which((worked_on_until >= step.now) & wiring.on_host)
            planned = self._stranded.idle_gpus(step, set(wiring.node_of[worked_on].tolist()))
        self.tally = Tally(
            before.observed_hours + observed * seconds / HOUR,
            before.planned_hours + planned * seconds / HOUR,
            before.seen_seconds + seconds * _share_seen(step),
        )


def _share_seen(step: Step) -> float:
    wiring, readings = step.wiring, step.readings
    if not wiring.links.size or not (ports := step.unwatched).size:
        return float(wiring.links.size > 0)
    unseen = is_in(wiring.far[ports], ports) & (readings.working_gbps[ports] != 0)
    return 1 - int(np.count_nonzero(is_in(ports[unseen], wiring.links))) / wiring.links.size
