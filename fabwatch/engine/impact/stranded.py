"""Counts the GPUs on idle hosts that a fault keeps from being scheduled."""

from collections.abc import Collection, Iterable

from fabwatch.engine.impact.traffic import Traffic
from fabwatch.engine.step import Step
from fabwatch.model.finding import TrafficEffect


class Stranded:
    def __init__(self) -> None:
        self._gpus: dict[str, int] = {}  # By host, the most GPUs that any job has used on it.
        self._max_gpus = 0
        self._traffic: Traffic | None = None
        self._refused: set[int | None] = set()
        self._counted: set[int] = set()

    def begin_step(self, step: Step) -> None:
        self._counted = set()
        self._refused = set(map(step.wiring.find_node, step.inputs.unschedulable))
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
        wiring = step.wiring
        hosts = {
            host
            for harm in harms
            if harm.down or self._refused
            for link in harm.links
            if wiring.is_host[host := int(wiring.node_of[wiring.ends(link)[0]])]
            and (harm.down or host in self._refused)
        } - self._counted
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
