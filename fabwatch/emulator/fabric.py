"""An emulated fabric: its cables, and the pools of links that share traffic evenly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fabwatch.model.topology import Link, Medium, Node, Port, Role, Tier, Topology
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Indices

GBPS = 400.0
NO_POOL = -1

_HOSTS_PER_RACK, _SWITCHES_PER_RACK = 4, 8


class EmulatedCable(NamedTuple):
    lower: Port
    upper: Port
    pool: int = NO_POOL
    medium: Medium = Medium.OPTICAL
    tier: Tier = Tier.SCALE_OUT


class Stage(NamedTuple):
    """Traffic that leaves a domain, such as a leaf or a block, takes that domain's pool."""

    domain: Indices  # By host and rail.
    pool: Indices  # By domain.


@dataclass(frozen=True, eq=False)
class EmulatedFabric:
    """The emulated cabling, as arrays by port.

    A cable's lower end has an even index, and its upper end the next one. Host cables come first.
    """

    topology: Topology
    wiring: Wiring
    hosts: tuple[str, ...]
    rails: int
    pool: Indices  # By port. Only lower ends have one.
    stages: tuple[Stage, ...]
    gpus_per_host: int
    lanes: int = 4
    ethernet: bool = False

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
        Link(cable.lower, cable.upper, GBPS, cable.tier, cable.medium, f"C{number:05}")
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
    topology = Topology(wiring.nodes, links)
    return EmulatedFabric(
        topology, wiring, tuple(hosts), rails, pool, tuple(stages), gpus_per_host=rails
    )


def numbered(prefix: str, count: int, width: int = 2) -> list[str]:
    return [f"{prefix}{number:0{max(width, len(str(count)))}}" for number in range(1, count + 1)]
