"""An emulated fabric: its cables, its pools of links that share traffic, and their conditions."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fabwatch.model.topology import Circuit, Link, Medium, Node, Port, Role, Tier, Topology
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Counts, Doubles, Indices
from fabwatch.util.units import MINUTE

GBPS = 400.0
NO_POOL = -1

_HOSTS_PER_RACK, _SWITCHES_PER_RACK = 4, 8
_JOB_WAITS = 10 * MINUTE  # A job waits this long for a dead link, then goes on without it.


class Technology(StrEnum):
    INFINIBAND = "infiniband"
    ETHERNET = "ethernet"
    NVLINK = "nvlink"
    UALINK = "ualink"

    @property
    def is_scale_up(self) -> bool:
        """Whether it runs over a backplane, and its links resend bad packets themselves."""
        return self in (Technology.NVLINK, Technology.UALINK)


class EmulatedCable(NamedTuple):
    lower: Port
    upper: Port
    pool: int = NO_POOL
    medium: Medium = Medium.OPTICAL
    tier: Tier = Tier.SCALE_OUT
    circuit: Circuit | None = None


class Stage(NamedTuple):
    """Traffic that leaves a domain, such as a leaf or a block, takes that domain's pool."""

    domain: Indices  # By host and rail.
    pool: Indices  # By domain.


@dataclass(frozen=True, eq=False)
class EmulatedFabric:
    """The emulated cabling, as arrays by port.

    A cable's lower end has an even index, and its upper end the next one. Host cables come first.
    """

    topology: Topology  # The plan, which may omit racks and speeds that the wiring has.
    wiring: Wiring
    hosts: tuple[str, ...]
    rails: int
    pool: Indices  # By port. Only lower ends have one.
    stages: tuple[Stage, ...]
    gpus_per_host: int
    lanes: int = 4
    technology: Technology = Technology.INFINIBAND

    @property
    def ethernet(self) -> bool:
        return self.technology is Technology.ETHERNET

    def adapters(self, hosts: Indices) -> Indices:
        """Return the given hosts' ports, indexed by host and rail."""
        return 2 * (hosts[:, None] * self.rails + np.arange(self.rails))


def assemble(
    cables: Sequence[EmulatedCable], hosts: Sequence[str], stages: Sequence[Stage]
) -> EmulatedFabric:
    nodes = {
        name: Node(name, Role.HOST, f"R{index // _HOSTS_PER_RACK + 1:02}")
        for index, name in enumerate(hosts)
    }
    rails = sum(cable.lower.node in nodes for cable in cables) // len(hosts)
    ports = tuple(port for cable in cables for port in cable[:2])
    for index, name in enumerate(sorted({port.node for port in ports} - nodes.keys())):
        nodes[name] = Node(name, Role.SWITCH, f"N{index // _SWITCHES_PER_RACK + 1:02}")
    links = tuple(
        Link(
            cable.lower, cable.upper, GBPS, cable.tier, cable.medium, f"C{number:05}", cable.circuit
        )
        for number, cable in enumerate(cables, 1)
    )
    place = {name: index for index, name in enumerate(nodes)}
    pool = np.full(len(ports), NO_POOL, np.intp)
    pool[::2] = [cable.pool for cable in cables]
    wiring = Wiring(
        ports=ports,
        nodes=tuple(nodes.values()),
        node_of=np.array([place[port.node] for port in ports], np.intp),
        peer=np.arange(len(ports)) ^ 1,
        current=np.ones(len(ports), np.bool_),
        cables={2 * index: link for index, link in enumerate(links)},
    )
    switched = tuple(port for link in links if link.circuit for port in link[:2])
    topology = Topology(wiring.nodes, links, switched)
    return EmulatedFabric(
        topology, wiring, tuple(hosts), rails, pool, tuple(stages), gpus_per_host=rails
    )


def numbered(prefix: str, count: int, width: int = 2) -> list[str]:
    return [f"{prefix}{number:0{max(width, len(str(count)))}}" for number in range(1, count + 1)]


class Conditions:
    """The faults' effects on each port during (`after`, `by`], in seconds from the start."""

    def __init__(self, ports: int, after: float, by: float) -> None:
        self.after, self.by, self.seconds = after, by, by - after
        self.down_for = np.zeros(ports)  # Seconds down at the end of the interval. 0 means up.
        self.downs = np.zeros(ports, np.uint64)
        self.seconds_down = np.zeros(ports)
        self.seconds_waited = np.zeros(ports)  # The part of that for which a job waits.
        self.disabled = np.zeros(ports, np.bool_)
        self.isolated = np.zeros(ports, np.bool_)  # Both ends of a link that an action disabled.
        self.silent = np.zeros(ports, np.bool_)
        self.reset = np.zeros(ports, np.bool_)
        self.saturated = np.zeros(ports, np.bool_)
        self.width = np.ones(ports)  # The share of its lanes that work.
        self.weight = np.ones(ports)  # Its share of traffic, relative to parallel links.
        self.warming = np.zeros(ports)  # Degrees.
        self.worsening = np.zeros(ports)  # Decades of raw BER at this receiver.
        self.min_log_ber = np.full(ports, -np.inf)
        self.bursty = np.zeros(ports, np.bool_)
        self.laser_loss = np.zeros(ports)  # Decibels, in what this port sends.
        self.path_loss = np.zeros(ports)  # Decibels, on the way to this port.
        self.dark_lane = np.zeros(ports)  # Decibels, on one lane that the link has given up.
        self.symbol_error_ratio = np.zeros(ports)
        self.stall = np.zeros(ports)
        self.forced_load = np.full(ports, np.nan)
        self.marks = np.zeros(ports)  # The share of the packets that it sends.
        self.loss = np.zeros(ports)  # The same, for those that vanish uncounted.
        self.crowding = np.zeros(ports)  # An adapter's stall in all-to-all exchanges.
        self.rails_carried = np.ones(ports)  # How many rails' traffic an adapter has.
        self.events: list[tuple[str, Indices, Counts]] = []  # A counter, ports and their counts.
        self._outages: list[tuple[float, float, Indices]] = []

    @cached_property
    def seconds_up(self) -> Doubles:
        return np.maximum(self.seconds - self.seconds_down, 0)

    def outage(self, ports: Indices, start: float, end: float) -> None:
        """Take these ports' links down for [start, end). It shows after `merge_outages`."""
        if start <= self.by and end > self.after:
            self._outages.append((start, end, np.union1d(ports, ports ^ 1)))

    def merge_outages(self) -> None:
        """Apply the outages. A link that is already down cannot go down again."""
        if not self._outages:
            return
        since, until = np.full((2, len(self.downs)), -np.inf)
        for start, end, ports in sorted(self._outages, key=lambda outage: outage[0]):
            fresh = ports[start > until[ports]]
            self.downs[fresh] += np.uint64(start > self.after)
            since[fresh] = start
            first, last = np.maximum(until[ports], max(start, self.after)), min(end, self.by)
            self.seconds_down[ports] += np.maximum(last - first, 0)
            last_waited = np.minimum(since[ports] + _JOB_WAITS, last)
            self.seconds_waited[ports] += np.maximum(last_waited - first, 0)
            until[ports] = np.maximum(until[ports], end)
        down = until > self.by
        self.down_for[down] = np.maximum(self.by - since[down], 1e-3)
