"""The fabric as columns, indexed by port. A port's index never shifts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fabwatch.model.arrays import Bools, Floats, Indices
from fabwatch.model.topology import Link, Medium, Node, Port, Role

NO_PEER = -1


@dataclass(frozen=True, eq=False)
class Wiring:
    """Immutable: a change of cabling makes a new one. A port with no peer is a one-ended link."""

    ports: tuple[Port, ...]
    nodes: tuple[Node, ...]
    node_of: Indices
    peer: Indices
    current: Bools  # False once another port has taken this one's name.
    cables: Mapping[int, Link]  # By lead port. Their speed is the plan's.
    # The ends of planned cables that discovery contradicts. None if there is nothing to compare.
    misplaced: tuple[tuple[int, int], ...] | None = None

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
    def is_host(self) -> Bools:
        """By node."""
        return np.array([node.role is Role.HOST for node in self.nodes], np.bool_)

    @cached_property
    def on_host(self) -> Bools:
        return self.is_host[self.node_of]

    @cached_property
    def planned_gbps(self) -> Floats:
        speeds = np.full(len(self), np.nan, np.float32)
        speeds[list(self.cables)] = [cable.speed_gbps or np.nan for cable in self.cables.values()]
        return speeds[self.link_of]

    @cached_property
    def has_medium(self) -> Mapping[Medium, Bools]:
        masks = {medium: np.zeros(len(self), np.bool_) for medium in Medium}
        for link, cable in self.cables.items():
            if cable.medium:
                masks[cable.medium][link] = True
        return {medium: mask[self.link_of] for medium, mask in masks.items()}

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

    def parallel(self, port: int) -> Indices:
        """The cabled ports of its node that lead the same way, itself included."""
        ports = self.ports_of(self.node_of[port])
        alike: Bools = (self.climb[ports] == self.climb[port]) & (self.peer[ports] != NO_PEER)
        return ports[alike]

    def ends(self, port: int) -> tuple[int, ...]:
        """The ends of a port's link: the host's first, else in the order of their names."""
        ends = {int(port), int(self.far[port])}
        return tuple(sorted(ends, key=lambda end: (not self.on_host[end], self.ports[end][:2])))

    def link_name(self, port: int) -> str:
        return " ↔ ".join(str(self.ports[end]) for end in self.ends(port))

    def cable_name(self, port: int) -> str:
        cable = self.cables.get(int(self.link_of[port]))
        return f"cable {cable.cable}" if cable and cable.cable else "the cable"

    def place(self, port: int) -> str:
        """A port as a technician would look for it."""
        rack = self.nodes[self.node_of[port]].rack
        return f"{self.ports[port]}" + (f" (rack {rack})" if rack else "")


def name_pattern(name: str) -> str:
    """Nodes whose names differ only in their numbers are taken to be built alike."""
    return re.sub(r"\d+", "#", re.sub(r"-[0-9a-f]{16}$", "", name.lower()))
