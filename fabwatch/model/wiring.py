"""The fabric as columns, indexed by port.

A port keeps its index until long after it has left.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from fabwatch.model.drivers import SPRAYING_DEVICE
from fabwatch.model.topology import (
    NO_DETAILS,
    Circuit,
    Details,
    Link,
    Medium,
    Module,
    Node,
    Port,
    PortType,
    Role,
    Tier,
)
from fabwatch.util.arrays import Bools, Bytes, Floats, Indices, ranges
from fabwatch.util.hostnames import NodeSelector, short_host

NO_PEER = -1

_TIERS = tuple(Tier)
_ENDS_KEPT = 1 << 15  # Every step asks for those of each faulty link, many times over.

_Choice = TypeVar("_Choice")


@dataclass(frozen=True, eq=False)
class Wiring:
    """An immutable view of the cabling. A port with no peer is a link with one end."""

    ports: tuple[Port, ...]
    nodes: tuple[Node, ...]
    node_of: Indices
    peer: Indices
    current: Bools  # False once it has left, or another port has taken its name.
    cables: Mapping[int, Link]  # By lead port, with the planned speed.
    # The ends of planned cables that discovery contradicts. None if there is nothing to compare.
    misplaced: tuple[tuple[int, int], ...] | None = None
    # By source, the lead ports of the links that it has discovered.
    discovered: Mapping[str, Indices] = field(default_factory=dict)
    # The ports with a fibre to a circuit switch, each with its planned cross-connect.
    circuit_ports: Mapping[int, Circuit | None] = field(default_factory=dict)
    # The ports that their own names and readings show to be so.
    ethernet_ports: Indices = field(default_factory=lambda: np.zeros(0, np.intp))
    coherent_ports: Indices = field(default_factory=lambda: np.zeros(0, np.intp))

    def __len__(self) -> int:
        return len(self.ports)

    @cached_property
    def far(self) -> Indices:
        """The peer, or the port itself where it has none: always safe to index with."""
        return np.where(self.peer == NO_PEER, np.arange(len(self)), self.peer)

    @cached_property
    def link_of(self) -> Indices:
        """Each port's link, named by its lead port: the lower of its two indices."""
        return np.minimum(np.arange(len(self)), self.far)

    @cached_property
    def links(self) -> Indices:
        return np.flatnonzero((self.link_of == np.arange(len(self))) & self.current)

    @cached_property
    def node_index(self) -> Mapping[str, int]:
        return {node.name: index for index, node in enumerate(self.nodes)}

    @cached_property
    def _by_short_name(self) -> Mapping[str, int | None]:
        nodes: dict[str, int | None] = {}
        for name, index in self.node_index.items():
            short = short_host(name).lower()
            nodes[short] = None if short in nodes else index
        return nodes

    def find_node(self, name: str) -> int | None:
        """Find a node by name. A scheduler may omit a host's domain, or change its case."""
        if name in self.node_index:
            return self.node_index[name]
        found = self._by_short_name.get(short_host(name).lower())
        other = "" if found is None else self.nodes[found].name
        # Two names with different domains are two nodes.
        return (
            found if "." not in name or "." not in other or other.lower() == name.lower() else None
        )

    def index_of(self, port: Port) -> int | None:
        """Find a stored port, even if its node has been renamed since."""
        node = self.node_index.get(port.node)
        own = () if node is None else self.ports_of(node).tolist()
        found = next((x for x in own if self.ports[x].identity == port.identity), None)
        return self._by_guid.get(port[2:4]) if found is None and port.guid else found

    def ends_of_all(self, ports: Iterable[Port]) -> list[int]:
        """Return both ends of the links of those stored ports that are known."""
        found = [x for x in map(self.index_of, ports) if x is not None]
        return [*found, *self.far[found].tolist()]

    @cached_property
    def _by_guid(self) -> Mapping[tuple[int | None, int | None], int]:
        return {self.ports[x][2:4]: x for x in np.flatnonzero(self.current).tolist()}

    @cached_property
    def is_host(self) -> Bools:
        """Whether each node is a host."""
        return np.array([node.role is Role.HOST for node in self.nodes], np.bool_)

    @cached_property
    def on_host(self) -> Bools:
        return self.is_host[self.node_of]

    @cached_property
    def sprays(self) -> Bools:
        """The adapters that spray packets by design, and so often resend some."""
        named = np.array([bool(SPRAYING_DEVICE.match(x.port)) for x in self.ports], np.bool_)
        return named & self.on_host

    @cached_property
    def planned_gbps(self) -> Floats:
        speeds = np.full(len(self), np.nan, np.float32)
        speeds[list(self.cables)] = [cable.speed_gbps or np.nan for cable in self.cables.values()]
        return speeds[self.link_of]

    @cached_property
    def links_by_label(self) -> Counter[str | None]:
        return Counter(cable.cable for cable in self.cables.values())

    @cached_property
    def has_medium(self) -> Mapping[Medium, Bools]:
        masks, coherent = self._masks(Medium, lambda cable: cable.medium), self.coherent_ports
        masks[Medium.COHERENT][coherent] = masks[Medium.COHERENT][self.far[coherent]] = True
        return masks

    @cached_property
    def is_ethernet(self) -> Bools:
        """Both ends of the links that are known to be Ethernet."""
        known = self.has_medium[Medium.COHERENT].copy()
        known[self.ethernet_ports] = known[self.far[self.ethernet_ports]] = True
        return known & ~self.inside_host

    @cached_property
    def has_tier(self) -> Mapping[Tier, Bools]:
        masks = self._masks(Tier, lambda cable: cable.tier)
        inside = np.flatnonzero(self.inside_host).tolist()
        # A slow PCIe link holds back the adapter's traffic, so it is priced as the adapter's is.
        masks[Tier.SCALE_UP][[x for x in inside if not self.is_pcie(x)]] = True
        return masks

    @cached_property
    def inside_host(self) -> Bools:
        """NVLink and PCIe ports, except those that a known cable ends at."""
        inside = np.zeros(len(self), np.bool_)
        alone = np.flatnonzero(self.peer == NO_PEER).tolist()
        inside[[x for x in alone if self.ports[x].type in (PortType.NVLINK, PortType.PCIE)]] = True
        return inside

    def is_pcie(self, port: int) -> bool:
        return self.ports[port].type is PortType.PCIE

    def chassis(self, port: int) -> str | None:
        """The director that a link lies inside, between two of its boards."""
        near, far = (self.nodes[self.node_of.item(end)] for end in (port, self.far.item(port)))
        return near.chassis if near is not far and near.chassis == far.chassis else None

    def _masks(
        self, choices: Iterable[_Choice], choice_of: Callable[[Link], _Choice | None]
    ) -> dict[_Choice, Bools]:
        masks = {choice: np.zeros(len(self), np.bool_) for choice in choices}
        for link, cable in self.cables.items():
            if choice := choice_of(cable):
                masks[choice][link] = True
        return {choice: mask[self.link_of] for choice, mask in masks.items()}

    def tier(self, port: int) -> Tier:
        return _TIERS[self._tier_of.item(port)]

    @cached_property
    def _tier_of(self) -> Bytes:
        masks = [self.has_tier[tier] for tier in _TIERS]
        return np.select(masks, range(len(masks)), _TIERS.index(Tier.SCALE_OUT)).astype(np.uint8)

    @cached_property
    def levels(self) -> Indices:
        """By node: hops to the nearest host, so 1 for a leaf; -1 where no host is in reach."""
        levels = np.where(self.is_host, 0, -1)
        far_node = self.node_of[self.far]
        for level in range(len(self.nodes)):
            reached = far_node[levels[self.node_of] == level]
            reached = reached[levels[reached] < 0]
            if not reached.size:
                break
            levels[reached] = level + 1
        return levels

    @cached_property
    def climb(self) -> Indices:
        """1 where a port sends away from the hosts, -1 towards them, else 0."""
        level = self.levels[self.node_of]
        climb: Indices = np.sign(level[self.far] - level)
        return climb

    @cached_property
    def _by_node(self) -> tuple[Indices, Indices]:
        current = np.flatnonzero(self.current)
        order = current[np.argsort(self.node_of[current], kind="stable")]
        return order, np.searchsorted(self.node_of[order], np.arange(len(self.nodes) + 1))

    def ports_of(self, node: int) -> Indices:
        order, starts = self._by_node
        return order[starts[node] : starts[node + 1]]

    def ports_of_all(self, nodes: Indices) -> Indices:
        order, starts = self._by_node
        return order[ranges(starts[nodes], starts[nodes + 1])]

    def parallel(self, port: int) -> Indices:
        """The cabled ports of its node that lead the same way, itself included."""
        ports = self.ports_of(self.node_of[port])
        alike: Bools = (self.climb[ports] == self.climb[port]) & (self.peer[ports] != NO_PEER)
        return ports[alike]

    def same_device(self, port: int) -> Indices:
        """The ports of its node and tier that are named like it up to the slash: one GPU's."""
        ports = self.ports_of(self.node_of[port])
        device, tier = self.ports[port].port.rpartition("/")[0], self.tier(port)
        alike = [
            self.ports[x].port.rpartition("/")[0] == device and self.tier(x) is tier for x in ports
        ]
        return ports[alike]

    def ends(self, port: int) -> tuple[int, ...]:
        """The ends of a port's link: the host's first, else in the order of their names."""
        known = self._ends
        if (ends := known.get(port)) is None:
            if len(known) > _ENDS_KEPT:
                known.clear()
            ends = known[port] = self._ordered(int(port), self.far.item(port))
        return ends

    @cached_property
    def _ends(self) -> dict[int, tuple[int, ...]]:
        return {}

    def _ordered(self, near: int, far: int) -> tuple[int, ...]:
        if near == far:
            return (near,)
        if (on_host := self.on_host.item(near)) == self.on_host.item(far):
            return (far, near) if self.ports[far][:2] < self.ports[near][:2] else (near, far)
        return (near, far) if on_host else (far, near)

    def end_ports(self, port: int) -> tuple[Port, ...]:
        return tuple([self.ports[end] for end in self.ends(port)])

    def reaches_host(self, port: int) -> bool:
        """Whether either end of its link is on a host."""
        return bool(self.on_host.item(port) or self.on_host.item(self.far.item(port)))

    def link_name(self, port: int) -> str:
        return " ↔ ".join([str(self.ports[end]) for end in self.ends(port)])

    def circuit(self, port: int) -> Circuit | None:
        cable = self.cables.get(self.link_of.item(port))
        return cable.circuit if cable else None

    def cable_name(self, port: int) -> str:
        cable = self.cables.get(self.link_of.item(port))
        return f"cable {cable.cable}" if cable and cable.cable else "the cable"

    def details(self, port: int, known: Mapping[int, Details]) -> Details:
        """What the sources know of a port, with its rack and what the cable list adds."""
        details, rack = known.get(port, NO_DETAILS), self.nodes[self.node_of.item(port)].rack
        if (cable := self._as_listed(port, known)) and cable.module:
            own = details.module or Module()
            if own.is_same(cable.module) is not False:
                details = details._replace(module=own.over(cable.module))
        return details._replace(rack=rack) if rack else details

    def installed(self, port: int, known: Mapping[int, Details]) -> float | None:
        """When the cable list says that a port's link was installed."""
        cable = self._as_listed(port, known)
        return cable.installed if cable else None

    def _as_listed(self, port: int, known: Mapping[int, Details]) -> Link | None:
        """A link's row of the cable list, unless its modules show that the row is out of date."""
        cable = self.cables.get(self.link_of.item(port))
        if not (cable and cable.module):
            return cable
        modules = (known.get(end, NO_DETAILS).module for end in (port, self.far.item(port)))
        same = {each.is_same(cable.module) for each in modules if each}
        # A fibre has a transceiver at each end, and the list has room for one serial.
        return cable if True in same or False not in same else None

    def place(self, port: int) -> str:
        """A port as a technician would look for it."""
        rack, label = self.nodes[self.node_of.item(port)].rack, self.ports[port].label
        where = f"rack {rack}" if rack else ""
        if label:
            where += f"{', ' * bool(rack)}panel {label}"
        return f"{self.ports[port]} ({where})" if where else str(self.ports[port])


def name_pattern(name: str) -> str:
    """Replace a name's numbers by #. Nodes with the same pattern are taken to be built alike."""
    return re.sub(r"\d+", "#", re.sub(r"-[0-9a-f]{16}$", "", name.lower()))


def covered(wiring: Wiring, patterns: Sequence[str]) -> Bools:
    """Return both ends of every link that has an end whose name matches."""
    names = NodeSelector(patterns, ignore_case=True)
    if names.has_ports:
        named = np.array([names.matches_port(x.node, x.port) for x in wiring.ports], np.bool_)
    else:
        named = np.array([names.matches(x.name) for x in wiring.nodes], np.bool_)[wiring.node_of]
    ports: Bools = (named | named[wiring.far]) & wiring.current
    return ports
