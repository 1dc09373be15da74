"""Decides where each of a scenario's faults lands."""

import math

import numpy as np

from fabwatch.emulator import scenario
from fabwatch.emulator.fabric import EmulatedFabric
from fabwatch.emulator.faults import HARMLESS, Fault
from fabwatch.emulator.workload import EmulatedWorkload
from fabwatch.model.topology import Medium
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Doubles, Indices
from fabwatch.util.errors import InputError

_EVERYWHERE = (scenario.WarmRoom, scenario.Everywhere, scenario.LostSamples)
_FADE = 0.85  # Each hop from the root waits a little less.
_BRANCHES = 2
_MAX_HOPS = 3.5


class Placer:
    """Places faults. Random ones go to different hosts and links until those run out."""

    def __init__(
        self, fabric: EmulatedFabric, workload: EmulatedWorkload, random: np.random.Generator
    ) -> None:
        self._fabric, self._wiring, self._workload = fabric, fabric.wiring, workload
        self._random = random
        self._host_uses = np.zeros(len(fabric.hosts))
        self._link_uses = np.zeros(len(fabric.wiring) // 2)

    def place(self, spec: scenario.AnyFault) -> Fault:
        wiring, random = self._wiring, self._random.spawn(1)[0]
        end = spec.start + (spec.duration or HARMLESS.get(spec.kind, math.inf))
        if isinstance(spec, _EVERYWHERE):
            return Fault(spec, np.zeros(0, np.intp), end, random)
        port = self._named(spec) if spec.node else self._drawn(spec, random)
        fault = Fault(spec, self._spread(spec, port), end, random)
        self._link_uses[fault.ports // 2] += 1
        if isinstance(spec, scenario.Optics | scenario.WeakModule):
            self._need_optics(spec, fault.ports)
        if isinstance(spec, scenario.Congestion):
            senders = self._workload.hosts_of(spec.job)
            fault.tree = congestion_tree(wiring, int(fault.ports[0]), senders, spec.feeders, random)
        return fault

    def _spread(self, spec: scenario.AnyFault, port: int) -> Indices:
        wiring = self._wiring
        if isinstance(spec, scenario.NodeOutageSpec):
            return wiring.ports_of(wiring.node_of[port])
        if isinstance(spec, scenario.Miswired):
            if not wiring.on_host[port] or self._fabric.rails < 2:
                raise InputError("a miswired fault swaps two cables of one host")
            return _from(wiring.ports_of(wiring.node_of[port]), port, 2)
        # A congestion root, and a fault that several links share, are on the switch's side.
        if isinstance(spec, scenario.Congestion | scenario.Imbalance) or spec.links > 1:
            port ^= int(wiring.on_host[port])
        if isinstance(spec, scenario.Imbalance):
            return _from(wiring.parallel(port), port, len(wiring.parallel(port)))
        return _from(wiring.parallel(port), port, spec.links)

    def _need_optics(self, spec: scenario.AnyFault, ports: Indices) -> None:
        if self._wiring.has_medium[Medium.COPPER][ports].any():
            raise InputError(f"the {spec.kind} fault is on a copper link, which has no optics")

    def _named(self, spec: scenario.AnyFault) -> int:
        wiring = self._wiring
        node = wiring.node_index.get(spec.node or "")
        if node is None:
            raise InputError(
                f"the {spec.kind} fault names {spec.node!r}, which is not in the fabric;"
                f" nodes are named like {self._fabric.hosts[0]} and {wiring.ports[1].node}"
            )
        ports = wiring.ports_of(node)
        names = [wiring.ports[port].port for port in ports]
        if spec.port is not None and str(spec.port) not in names:
            raise InputError(
                f"{spec.node} has no cable in port {spec.port}; it has {', '.join(names)}"
            )
        return int(ports[0 if spec.port is None else names.index(str(spec.port))])

    def _drawn(self, spec: scenario.AnyFault, random: np.random.Generator) -> int:
        wiring, hosts = self._wiring, self._workload.hosts_of(spec.job)
        host = _least_used(hosts, self._host_uses[hosts], random)
        self._host_uses[host] += 1
        ports = self._fabric.adapters(np.array([host]))[0]
        collides = getattr(spec, "root", None) == "hash_collision"
        if spec.on == "long_haul":
            ports = np.flatnonzero(wiring.has_medium[Medium.COHERENT])
        elif spec.on == "trunk" or collides or isinstance(spec, scenario.Imbalance):
            ports = wiring.ports_of(wiring.node_of[random.choice(ports) ^ 1])
            ports = ports[~wiring.on_host[ports ^ 1]]
        if not ports.size:
            raise InputError(
                f"this fabric has no link of the type that the {spec.kind} fault needs"
            )
        return _least_used(ports, self._link_uses[ports // 2], random)


def _least_used(choices: Indices, uses: Doubles, random: np.random.Generator) -> int:
    return int(random.choice(choices[uses == uses.min()]))


def _from(ports: Indices, first: int, count: int) -> Indices:
    return np.roll(ports, -int(np.argmax(ports == first)))[:count]


def congestion_tree(
    wiring: Wiring, root: int, senders: Indices, feeders: int, random: np.random.Generator
) -> tuple[Indices, Doubles]:
    """Return the ports stalled behind `root`, and each one's stall as a share of the worst.

    `senders` are the host nodes that send traffic.
    """
    sending = np.isin(wiring.node_of, senders)
    # Only a switch with a sender somewhere below it has traffic climbing out of it.
    for _ in range(int(wiring.levels.max())):
        reached = wiring.node_of[wiring.far[sending & (wiring.climb > 0)]]
        sending |= np.isin(wiring.node_of, reached)
    sending |= ~wiring.on_host & (wiring.climb == 0)
    passed = {int(wiring.node_of[root]), int(wiring.node_of[wiring.far[root]])}
    victims: dict[int, float] = {}
    frontier, strength, branches = [root], 1.0, feeders
    while frontier:
        following = []
        for port in frontier:
            ingress = wiring.far[wiring.ports_of(wiring.node_of[port])]
            ingress = ingress[(ingress != wiring.far[port]) & sending[ingress]]
            if wiring.climb[port] > 0 or strength < _FADE**_MAX_HOPS:
                ingress = ingress[wiring.climb[ingress] > 0]
            for feeder in random.permutation(ingress)[:branches].tolist():
                node = int(wiring.node_of[feeder])
                # Links within one level could form a loop, which no real route does.
                if feeder not in victims and not (wiring.climb[feeder] == 0 and node in passed):
                    passed.add(node)
                    victims[feeder] = strength
                    following += [] if wiring.on_host[feeder] else [feeder]
        frontier, strength, branches = following, strength * _FADE, _BRANCHES
    return np.array(list(victims), np.intp), np.array(list(victims.values()))
