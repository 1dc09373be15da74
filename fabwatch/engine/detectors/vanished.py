"""Detects an adapter, GPU or link that a source stops reporting while its node still answers."""

from collections.abc import Iterator

import numpy as np

from fabwatch.engine.detectors.base import Detector
from fabwatch.engine.ingest.port_index import is_adapter
from fabwatch.engine.step import Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import largest, which
from fabwatch.util.units import duration_text, iso_time


class VanishedDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def update(self, step: Step) -> Iterator[Finding]:
        presence, wiring = step.readings.presence, step.wiring
        if not largest(presence.misses) > 0:
            return
        presence.restart(step.renewed)
        # A host's device is one fault, with all its ports, its NVLinks and its PCIe link.
        devices: dict[tuple[int, str], list[int]] = {}
        for port in self._gone(step):
            near = wiring.ends(port)[0]
            devices.setdefault(_device(step, near), []).append(near)
        if not devices:
            return
        found = [port for x in step.findings if x.kind is Kind.LINK_DOWN for port in x.ports[:1]]
        known = {_device(step, port) for port in found}
        for device, ports in devices.items():
            if device not in known and not _only_pcie_is_unread(step, device, ports):
                yield _finding(step, device[1], ports)

    def _gone(self, step: Step) -> Iterator[int]:
        readings, rules, state = step.readings, self._rules, step.down_log.state
        presence, wiring = readings.presence, step.wiring
        overdue = (presence.misses > 0) & (presence.missing_for >= 0.99 * rules.link_down.after)
        overdue &= wiring.current & ~readings.excluded
        overdue &= step.now - readings.heard < rules.incident.forget_after
        outages = step.down_log.restarts.outages.values()
        suppressed = {link for outage in outages if outage.is_down for link in outage.downs}
        for port in which(overdue).tolist():
            link, far = wiring.link_of.item(port), wiring.far.item(port)
            needed = presence.misses_needed(
                presence.reader.item(port), rules.source_down.node_samples
            )
            # Count in the port's own samples too, since some sources read ports in turn.
            samples = 1.1 + presence.missing_for.item(port) / readings.heard_every.item(port)
            # Skip containers' interfaces, which come and go.
            is_fabric = wiring.peer[port] != NO_PEER or not wiring.on_host[port]
            if (
                min(presence.misses.item(port), samples) >= needed
                and (is_fabric or is_adapter(wiring.ports[port]))
                and (readings.not_down[port] or link in state.down)
                and max(state.disabled_until[port], state.disabled_until[far]) < np.inf
                and link not in suppressed
            ):
                yield port


def _device(step: Step, port: int) -> tuple[int, str]:
    name = step.wiring.ports[port].port
    device = name.partition("/")[0] if step.wiring.on_host[port] else name
    return step.wiring.node_of.item(port), device


def _only_pcie_is_unread(step: Step, device: tuple[int, str], ports: list[int]) -> bool:
    """Whether only the PCIe link is unread. A device whose other ports answer is on the bus."""
    if not all(map(step.wiring.is_pcie, ports)):
        return False
    own = [x for x in step.wiring.ports_of(device[0]).tolist() if _device(step, x) == device]
    return bool(
        step.readings.heard[own].max() > step.now - step.readings.presence.missing_for[ports[0]]
    )


def _finding(step: Step, device: str, ports: list[int]) -> Finding:
    wiring, readings = step.wiring, step.readings
    port = min(ports, key=lambda x: (wiring.inside_host[x], not wiring.is_pcie(x), x))
    ends = wiring.ends(port)
    missing = [end for end in ends if readings.presence.misses[end]]
    since = float(readings.heard[missing].max())
    name = wiring.link_name(port)
    if missing == [port] and wiring.on_host[port]:
        cause = f"{device} has fallen off the PCIe bus, lost its driver, or been removed."
        remedies = at_port(wiring, port, Verb.CHECK_DEVICE, Verb.EXCLUDE_DEVICE)
    else:
        cause = "Its source has stopped listing it, as some do with a link that is down."
        remedies = at_port(wiring, ends[0], Verb.CHECK_CABLE, Verb.SILENCE)
    links = tuple(dict.fromkeys(wiring.link_of.item(x) for x in ports))
    return Finding(
        kind=Kind.LINK_DOWN,
        severity=Severity.WARNING,
        subject=step.subject(port),
        ports=ends,
        began_at=since,
        summary=f"{name} has been missing for {duration_text(step.now - since)}",
        cause=cause,
        remedies=remedies,
        evidence={
            "state": "missing",
            "down_since": iso_time(since),
            "seconds_down": round(step.now - since),
        },
        harm=TrafficEffect(links, since, capacity_lost=Range.exactly(1), down=True),
    )
