"""Detects GPUs that say that their NVLink fabric is unhealthy, or that they have not joined it."""

from collections.abc import Iterator

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.statistics import Persistence
from fabwatch.engine.step import Detector, Step
from fabwatch.model.fabric_health import FabricHealth
from fabwatch.model.finding import Finding, Severity, Subject, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, Verb, port_target
from fabwatch.model.topology import NO_DETAILS, PortType
from fabwatch.util.arrays import which
from fabwatch.util.units import list_some

# What is wrong, why, and what to do. The first row that applies to any of the GPUs leads.
_FAULTS: dict[FabricHealth, tuple[str, str, tuple[Verb, ...]]] = {
    FabricHealth.NEEDS_RESET: (
        "The driver asks for a reset of {}",
        "The GPU had a fatal error, on an NVLink or elsewhere. The kernel log has its Xid.",
        (Verb.RESET_GPU, Verb.POWER_CYCLE),
    ),
    FabricHealth.UNREGISTERED: (
        "The NVLink fabric has not registered {}",
        "The fabric manager is stopped, or has refused the GPU or left it out of every partition.",
        (Verb.CHECK_FABRIC_MANAGER, Verb.RESET_GPU),
    ),
    FabricHealth.UNHEALTHY: (
        "The NVLink fabric is unhealthy for {}",
        "A broken route or a wrong configuration. The driver refuses traffic to other GPUs.",
        (Verb.CHECK_FABRIC_MANAGER, Verb.RESET_GPU),
    ),
    FabricHealth.LIMITED_CAPACITY: (
        "The NVLink fabric has limited capacity for {}",
        "Some NVLinks or switches are out of use, or routes are being repaired.",
        (Verb.CHECK_FABRIC_MANAGER, Verb.RESET_GPU),
    ),
}


class GpuFabricDetector(Detector):
    def __init__(self) -> None:
        self._bad = Persistence()

    def parts(self) -> dict[str, Part]:
        return {"bad": self._bad}

    def update(self, step: Step) -> Iterator[Finding]:
        if not (health := step.readings.gauges.get("fabric_health")):
            return
        is_bad = np.isin(health.value, list(_FAULTS)) & step.readings.not_down
        span = np.nan_to_num(health.span)
        # After a boot, GPUs wait for the fabric manager to train their links.
        self._bad.needs(step.rules.every.link_down.after, step.rules.every.degraded.samples)
        self._bad.update(which(is_bad & health.fresh), health.fresh, span, health.at)
        self._bad.force(which(is_bad & step.readings.final))
        if not (bad := step.rules.watched(which(self._bad.active & is_bad)).tolist()):
            return
        explained = _gpus_with_bad_links(step)
        hosts: dict[str, list[int]] = {}
        for port in bad:
            is_limited = health.value[port] == FabricHealth.LIMITED_CAPACITY
            if not (is_limited and _gpu(step, port) in explained):
                hosts.setdefault(step.wiring.ports[port].node, []).append(port)
        # The hosts of one rack share their switches and their fabric manager.
        racks: dict[Subject, list[str]] = {}
        for host, ports in hosts.items():
            rack = step.readings.inventory.details.get(ports[0], NO_DETAILS).rack
            part = Subject("rack", rack) if rack else Subject("node", host)
            racks.setdefault(part, []).append(host)
        for part, names in racks.items():
            subject = part if len(names) > 1 else Subject("node", names[0])
            yield self._finding(step, subject, [port for x in names for port in hosts[x]])

    def _finding(self, step: Step, subject: Subject, ports: list[int]) -> Finding:
        wiring, health = step.wiring, step.readings.latest("fabric_health")
        groups = {x: own for x in _FAULTS if (own := [at for at in ports if health[at] == x])}
        summaries = [
            _FAULTS[state][0].format(list_some([_gpu(step, port) for port in own]))
            for state, own in groups.items()
        ]
        lead, (first, *_) = next(iter(groups.items()))
        _, cause, verbs = _FAULTS[lead]
        target, place = port_target(wiring, first), wiring.ports[first].node
        if subject.type == "rack" and verbs[0] is Verb.CHECK_FABRIC_MANAGER:
            place = f"rack {subject.name}"
            target, verbs = Target("rack", str(subject.name), place), verbs[:1]
        return Finding(
            kind=Kind.GPU_FABRIC,
            severity=Severity.WARNING,
            subject=subject,
            ports=tuple(ports),
            began_at=float(np.fmin.reduce(self._bad.since[ports], initial=step.now)),
            summary=". ".join(summaries),
            cause=cause,
            remedies=tuple(Remedy(verb, target, place) for verb in verbs),
            evidence={state.name.lower(): len(own) for state, own in groups.items()},
            magnitude=len(ports),
            harm=TrafficEffect(tuple(ports)),
        )


def _gpu(step: Step, port: int) -> str:
    return str(step.wiring.ports[port]).rpartition("/")[0]


def _gpus_with_bad_links(step: Step) -> set[str]:
    """A link that is down or slow limits its GPU's capacity, and has an incident of its own."""
    slow = (port for x in step.findings if x.kind is Kind.DEGRADED for port in x.ports)
    ports = (*step.down_log.state.down, *slow)
    return {_gpu(step, x) for x in ports if step.wiring.ports[x].type is PortType.NVLINK}
