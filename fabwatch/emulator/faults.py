"""A scenario's faults, placed on the fabric, with the truth about each."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fabwatch.emulator import scenario
from fabwatch.emulator.conditions import Conditions
from fabwatch.emulator.congestion import congestion_tree
from fabwatch.emulator.fabric import Fabric
from fabwatch.emulator.workload import Workload
from fabwatch.model.arrays import Doubles, Indices
from fabwatch.model.errors import InputError
from fabwatch.model.units import HOUR, MINUTE, iso_time

# What must page no one, and how long it lasts unless the scenario says.
HARMLESS = {
    "bounce": 8.0,
    "shutdown": 30 * MINUTE,
    "reboot": 6 * MINUTE,
    "burst": 3 * MINUTE,
    "warm_room": 3 * HOUR,
    "clear_counters": 0.0,
}
_EVERYWHERE = (scenario.WarmRoom, scenario.ClearCounters)
# Firmware brings a link up and the driver takes it down again: as shares of the boot.
_BOOT_OUTAGES = ((0, 0.5), (0.7, 0.75), (0.93, 1))
_ROOM_WARMS_IN = 30 * MINUTE


@dataclass(eq=False)
class Fault:
    spec: scenario.AnyFault
    ports: Indices  # The port that it is on, or all those of the node.
    end: float
    random: np.random.Generator
    tree: tuple[Indices, Doubles] | None = None
    next_down: float = math.nan
    first_uncorrected: float | None = None

    def apply(self, now: Conditions) -> None:
        spec, ports, start = self.spec, self.ports, self.spec.start
        if start > now.by or self.end <= now.after:
            return
        during = (min(now.by, self.end) - max(now.after, start)) / (now.by - now.after)
        match spec:
            case scenario.Flap():
                self._flap(spec, now)
            case scenario.Outage():
                now.outage(ports, start, self.end)
                now.disabled[ports] |= spec.kind == "shutdown" and self.end > now.by
            case scenario.NodeOutage():
                self._node_outage(now)
            case scenario.Degraded() if self.end > now.by:
                now.lanes[ports] = now.lanes[ports ^ 1] = spec.lanes
            case scenario.BerDrift():
                progress = min(1, (now.by - start) / spec.over) if spec.over else 1
                now.worsening[ports] += spec.decades * progress
            case scenario.LinkErrors():
                now.symbol_error_ratio[ports] += spec.ratio * during
            case scenario.Congestion():
                self._congest(spec, now, during)
            case scenario.WarmRoom():
                ramp = min(now.by - start, self.end - now.by, _ROOM_WARMS_IN) / _ROOM_WARMS_IN
                now.warming += spec.celsius * max(0, ramp)
            case scenario.ClearCounters():
                now.reset[:] = True

    def truth(self, fabric: Fabric, origin: float, elapsed: float) -> dict[str, Any]:
        wiring, spec = fabric.wiring, self.spec
        ends = [end for port in self.ports.tolist() for end in (port, port ^ 1)]
        first = self.first_uncorrected
        return {
            "kind": spec.kind,
            "harmless": spec.kind in HARMLESS,
            "start": iso_time(origin + spec.start),
            "end": iso_time(origin + self.end) if self.end <= elapsed else None,
            "ports": [wiring.ports[end].to_json() for end in ends],
            "first_uncorrected_at": None if first is None else iso_time(origin + first),
            "settings": spec.model_dump(exclude={"kind", *scenario.FaultSpec.model_fields}),
        }

    def _flap(self, spec: scenario.Flap, now: Conditions) -> None:
        if math.isnan(self.next_down):
            self.next_down = spec.start
        while self.next_down <= min(now.by, self.end):
            now.outage(self.ports, self.next_down, self.next_down + spec.down_for)
            if self.next_down + spec.down_for > now.by:
                break
            self.next_down += max(spec.every * self.random.uniform(0.5, 1.5), spec.down_for + 1)

    def _node_outage(self, now: Conditions) -> None:
        start, length = self.spec.start, self.end - self.spec.start
        if self.spec.kind == "reboot":
            for begins, ends in _BOOT_OUTAGES:
                now.outage(self.ports, start + begins * length, start + ends * length)
        else:
            now.outage(self.ports, start, self.end)
        now.silent[self.ports] |= self.end > now.by
        now.reset[self.ports] |= self.end <= now.by

    def _congest(self, spec: scenario.Congestion, now: Conditions, during: float) -> None:
        assert self.tree
        victims, strength = self.tree
        stall = 0.97 if spec.root == "pause_storm" else spec.stall
        jitter = self.random.uniform(0.85, 1.15, len(victims))
        now.stall[victims] = np.maximum(now.stall[victims], stall * strength * jitter * during)
        if spec.root in ("slow_receiver", "pause_storm"):
            now.stall[self.ports] = now.pause_sent[self.ports ^ 1] = stall * during
        if during > 0.5:
            now.forced_load[self.ports] = 0.98 - now.stall[self.ports]


def place(
    specs: tuple[scenario.AnyFault, ...],
    fabric: Fabric,
    workload: Workload,
    random: np.random.Generator,
) -> list[Fault]:
    faults = []
    taken: set[int] = set()  # Hosts that were drawn, so that faults land apart while they can.
    for spec in specs:
        own = random.spawn(1)[0]
        ports = np.zeros(0, np.intp)
        if not isinstance(spec, _EVERYWHERE):
            ports = (
                _named(spec, fabric) if spec.node else _drawn(spec, fabric, workload, own, taken)
            )
        if isinstance(spec, scenario.NodeOutage):
            ports = fabric.wiring.ports_of(fabric.wiring.node_of[ports[0]])
        fault = Fault(
            spec, ports, spec.start + (spec.duration or HARMLESS.get(spec.kind, math.inf)), own
        )
        if isinstance(spec, scenario.Congestion):
            # The root is the switch's side of a host's link.
            fault.ports = ports ^ fabric.wiring.on_host[ports]
            senders = workload.hosts_of(spec.job)
            fault.tree = congestion_tree(
                fabric.wiring, int(fault.ports[0]), senders, spec.feeders, own
            )
        faults.append(fault)
    return faults


def _named(spec: scenario.AnyFault, fabric: Fabric) -> Indices:
    wiring = fabric.wiring
    node = wiring.node_index.get(spec.node or "")
    if node is None:
        raise InputError(
            f"the {spec.kind} fault names {spec.node!r}, which is not in the fabric;"
            f" nodes are named like {fabric.hosts[0]} and {wiring.ports[1].node}"
        )
    ports = wiring.ports_of(node)
    names = [wiring.ports[port].port for port in ports]
    if spec.port is not None and str(spec.port) not in names:
        raise InputError(f"{spec.node} has no cable in port {spec.port}; it has {', '.join(names)}")
    first = 0 if spec.port is None else names.index(str(spec.port))
    return ports[first : first + 1]


def _drawn(
    spec: scenario.AnyFault,
    fabric: Fabric,
    workload: Workload,
    random: np.random.Generator,
    taken: set[int],
) -> Indices:
    wiring, hosts = fabric.wiring, workload.hosts_of(spec.job)
    host = random.choice([each for each in hosts.tolist() if each not in taken] or hosts, 1)
    taken.add(int(host[0]))
    port = random.choice(fabric.adapters(host)[0], 1)
    if spec.on == "trunk" or getattr(spec, "root", None) == "hash_collision":
        on_leaf = wiring.ports_of(wiring.node_of[port[0] ^ 1])
        port = random.choice(on_leaf[wiring.climb[on_leaf] > 0], 1)
    return port
