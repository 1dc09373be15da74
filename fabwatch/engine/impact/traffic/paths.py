"""Finds each link's role in a fabric of any shape, from shortest paths between its switches."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fabwatch.model.topology import Tier
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Bools, Bytes, Indices, ranges, which
from fabwatch.util.memoize import memoized

Hops = NDArray[np.int8]

_UNREACHED = 127
_SEARCHES_PER_BLOCK = 64  # One search for each bit of a word.
_STARTS_TRIED = 8
_SEARCHES_KEPT = 256

_Found = TypeVar("_Found")


class SwitchGraph:
    """A graph on the wiring's nodes. `source` and `target` list each link in both directions."""

    def __init__(self, nodes: int, source: Indices, target: Indices) -> None:
        pairs, self._edge_of = np.unique(source * nodes + target, return_inverse=True)
        self._source, self._target = np.divmod(pairs, max(nodes, 1))
        self._switches, self._first_edge = np.unique(self._source, return_index=True)
        self._rank = np.full(nodes, -1, np.intp)
        self._rank[self._switches] = np.arange(len(self._switches))

    def hops_from(self, node: int) -> Hops:
        """Return the number of hops from this node to every node."""
        hops = np.full(len(self._rank), _UNREACHED, np.int8)
        if (rank := int(self._rank[node])) >= 0:
            block, row = divmod(rank, _SEARCHES_PER_BLOCK)
            hops[self._switches] = self._search(block * _SEARCHES_PER_BLOCK)[row]
        hops[node] = 0
        return hops

    def neighbours(self, nodes: Indices) -> Indices:
        ranks = self._rank[nodes]
        ranks = ranks[ranks >= 0]
        ends = np.append(self._first_edge[1:], len(self._target))
        return self._target[ranges(self._first_edge[ranks], ends[ranks])]

    def components(self, up: Bools) -> Indices:
        """Return the number of each node's connected component, given which links are up.

        scipy.sparse can do this, but takes a third of a second to import.
        """
        alive, root = np.zeros(len(self._source), np.bool_), np.arange(len(self._rank))
        alive[self._edge_of[up]] = True
        alive &= self._source < self._target
        one, other = self._source[alive], self._target[alive]
        while (apart := one != other).any():
            one, other = one[apart], other[apart]
            np.minimum.at(root, np.maximum(one, other), np.minimum(one, other))
            while (root != (above := root[root])).any():
                root = above
            one, other = root[one], root[other]
        return np.unique(root, return_inverse=True)[1]

    @memoized
    def _search(self, first: int) -> Hops:
        """Search breadth first from a block of switches at once. Return a row for each."""
        count = min(_SEARCHES_PER_BLOCK, len(self._switches) - first)
        reached = np.zeros(len(self._switches), "<u8")
        reached[first : first + count] = np.uint64(1) << np.arange(count, dtype=np.uint64)
        hops = np.full((len(reached), _SEARCHES_PER_BLOCK), _UNREACHED, np.int8)
        front, neighbour = reached, self._rank[self._target]
        for hop in range(_UNREACHED):
            bits = np.unpackbits(front.view(np.uint8), bitorder="little")
            hops[bits.view(np.bool_).reshape(hops.shape)] = hop
            front = np.bitwise_or.reduceat(front[neighbour], self._first_edge) & ~reached
            if not front.any():
                break
            reached = reached | front
        return np.ascontiguousarray(hops.T)


@dataclass(frozen=True, eq=False)
class Cut:
    """Links that all traffic out of a set of leaves must take, and which it can be spread over."""

    inside: Bytes  # By host: its adapters on those leaves.
    ports: Indices  # The links' inner ends.


class Trunk(NamedTuple):
    """A link between switches."""

    near: Cut  # Around the nearest leaves: a leaf's uplinks, or a block's links to the core.
    wide: Cut  # Around every leaf on its side. In a regular tree this equals `near`.
    ends: tuple[int, int]  # The switches, that on the side of the cuts first.
    direct: bool  # It joins two leaves, as in a dragonfly or a torus.


class Paths:
    """Shortest paths between switches. Hosts, NVLink and front-end links are on no path."""

    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self._cuts: dict[tuple[bytes, int], Cut] = {}
        self._searches: dict[object, Any] = {}

    def without(
        self, search: Callable[["Paths", Bools, Bools], _Found], up: Bools, removed: Bools
    ) -> _Found:
        """Run a search for what removing some ports does, or recall what it found before.

        Every new fault has the others assessed again, mostly with the same links up.
        """
        key = search, np.packbits(up).tobytes(), which(removed).tobytes()
        if key not in (known := self._searches):
            if len(known) >= _SEARCHES_KEPT:
                known = self._searches = {}
            known[key] = search(self, up, removed)
        found: _Found = known[key]
        return found

    @cached_property
    def _in_fabric(self) -> Bools:
        wiring = self.wiring
        apart = wiring.has_tier[Tier.SCALE_UP] | wiring.has_tier[Tier.FRONT_END]
        return wiring.current & ~apart

    @cached_property
    def adapters(self) -> Indices:
        """Hosts' ports that are cabled to a switch."""
        return which(self.is_adapter)

    @cached_property
    def leaf_of(self) -> Indices:
        """The leaf of each of `adapters`."""
        return self.wiring.node_of[self.wiring.far[self.adapters]]

    @cached_property
    def is_trunk(self) -> Bools:
        wiring = self.wiring
        on_switch = ~wiring.on_host
        cabled: Bools = wiring.peer != NO_PEER
        return self._in_fabric & on_switch & on_switch[wiring.far] & cabled

    @cached_property
    def edges(self) -> tuple[Indices, Indices, Indices]:
        """Each port between switches, its node, and its peer's."""
        ports = which(self.is_trunk)
        return ports, self.wiring.node_of[ports], self.wiring.node_of[self.wiring.far[ports]]

    @cached_property
    def graph(self) -> SwitchGraph:
        return SwitchGraph(len(self.wiring.nodes), *self.edges[1:])

    @cached_property
    def is_adapter(self) -> Bools:
        on_host = self.wiring.on_host
        return self._in_fabric & on_host & ~on_host[self.wiring.far]

    def adapters_of(self, hosts: Indices) -> Indices:
        ports = self.wiring.ports_of_all(hosts)
        return ports[self.is_adapter[ports]]

    @cached_property
    def _is_leaf(self) -> Bools:
        return np.bincount(self.leaf_of, minlength=len(self.wiring.nodes)) > 0

    @memoized
    def trunk(self, link: int) -> Trunk | None:
        """Describe a link between switches, or None if no shortest path between leaves uses it."""
        if not self.is_trunk[link]:
            return None
        return self._between(*sorted(self.wiring.node_of[[link, self.wiring.far[link]]].tolist()))

    def joins(self, trunk: Trunk, leaves: Indices) -> bool:
        """Whether a trunk lies on a shortest path between two of these leaves."""
        to_end, from_far = map(self.graph.hops_from, trunk.ends)
        lean = to_end[leaves] - from_far[leaves]
        near, beyond = leaves[lean < 0], leaves[lean > 0]
        if not near.size or not beyond.size:
            return False
        # In a tree the first will do, and in any shape the nearest are the likeliest.
        starts = near[np.argsort(to_end[near], kind="stable")[:_STARTS_TRIED]].tolist()
        return any(
            (self.graph.hops_from(start)[beyond] - from_far[beyond] == to_end[start] + 1).any()
            for start in starts
        )

    @memoized
    def cuts_above(self, node: int) -> list[Cut]:
        """Return the cuts on the way from a leaf to the top of the fabric."""
        wiring, cuts = self.wiring, list[Cut]()
        while True:
            ports = wiring.ports_of(node)
            ports = ports[self.is_trunk[ports] & (wiring.climb[ports] >= 0)]
            if not ports.size:
                return cuts
            port = int(ports[wiring.climb[ports].argmax()])
            if trunk := self.trunk(port):
                cuts.append(trunk.near)
            if not wiring.climb[port]:
                return cuts
            node = int(wiring.node_of[wiring.far[port]])

    @memoized
    def _between(self, one: int, other: int) -> Trunk | None:
        # A shortest path can use the link only between a leaf nearer one end and a leaf nearer
        # the other.
        sides, hops = [], {end: self.graph.hops_from(end) for end in (one, other)}
        for end, far in ((one, other), (other, one)):
            leaves = which(self._is_leaf & (hops[end] < hops[far]))
            if not leaves.size:
                return None
            sides.append((int(hops[end][leaves].min()), len(leaves), end, leaves))
        (depth, _, end, leaves), (far_depth, _, far, _) = sorted(sides, key=lambda x: x[:3])
        near = self._cut(leaves[hops[end][leaves] == depth], depth)
        return Trunk(near, self._cut(leaves, depth), (end, far), far_depth == 0)

    def _cut(self, leaves: Indices, depth: int) -> Cut:
        key, wiring = (leaves.tobytes(), depth), self.wiring
        if key not in self._cuts:
            within, front = np.zeros(len(wiring.nodes), np.bool_), leaves
            within[leaves] = True
            for _ in range(depth):
                front = np.unique(self.graph.neighbours(front))
                front = front[~within[front]]
                within[front] = True
            ports = wiring.ports_of_all(front)
            leaving = self.is_trunk[ports] & ~within[wiring.node_of[wiring.far[ports]]]
            below = wiring.far[wiring.ports_of_all(leaves)]
            hosts = wiring.node_of[below[self.is_adapter[below]]]
            inside = np.bincount(hosts, minlength=len(within)).clip(max=255).astype(np.uint8)
            self._cuts[key] = Cut(inside, np.sort(ports[leaving]))
        return self._cuts[key]
