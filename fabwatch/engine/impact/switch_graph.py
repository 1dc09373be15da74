"""The switches as a graph, in which parallel links are one edge."""

import numpy as np
from numpy.typing import NDArray

from fabwatch.util.arrays import Bools, Indices, ranges

UNREACHED = 127

Hops = NDArray[np.int8]

_SEARCHES_PER_BLOCK = 64  # One search for each bit of a word.


class SwitchGraph:
    """A graph on the wiring's nodes. `source` and `target` list each link in both directions."""

    def __init__(self, nodes: int, source: Indices, target: Indices) -> None:
        pairs, self._edge_of = np.unique(source * nodes + target, return_inverse=True)
        self._source, self._target = np.divmod(pairs, max(nodes, 1))
        self._switches, self._first_edge = np.unique(self._source, return_index=True)
        self._rank = np.full(nodes, -1, np.intp)
        self._rank[self._switches] = np.arange(len(self._switches))
        self._blocks: dict[int, Hops] = {}

    def hops_from(self, node: int) -> Hops:
        """Return the number of hops from this node to every node."""
        hops = np.full(len(self._rank), UNREACHED, np.int8)
        if (rank := int(self._rank[node])) >= 0:
            block, row = divmod(rank, _SEARCHES_PER_BLOCK)
            if block not in self._blocks:
                self._blocks[block] = self._search(block * _SEARCHES_PER_BLOCK)
            hops[self._switches] = self._blocks[block][row]
        hops[node] = 0
        return hops

    def neighbours(self, nodes: Indices) -> Indices:
        ranks = self._rank[nodes]
        ranks = ranks[ranks >= 0]
        ends = np.append(self._first_edge[1:], len(self._target))
        return self._target[ranges(self._first_edge[ranks], ends[ranks])]

    def components(self, up: Bools) -> Indices:
        """Return each node's connected component, given which links are up."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        alive, size = np.zeros(len(self._source), np.bool_), len(self._rank)
        alive[self._edge_of[up]] = True
        alive &= self._source < self._target
        ends = self._source[alive], self._target[alive]
        graph = coo_array((np.ones(len(ends[0])), ends), shape=(size, size))
        return connected_components(graph, directed=False)[1].astype(np.intp)

    def _search(self, first: int) -> Hops:
        count = min(_SEARCHES_PER_BLOCK, len(self._switches) - first)
        reached = np.zeros(len(self._switches), "<u8")
        reached[first : first + count] = np.uint64(1) << np.arange(count, dtype=np.uint64)
        hops = np.full((len(reached), _SEARCHES_PER_BLOCK), UNREACHED, np.int8)
        front, neighbour = reached, self._rank[self._target]
        for hop in range(UNREACHED):
            bits = np.unpackbits(front.view(np.uint8), bitorder="little")
            hops[bits.view(np.bool_).reshape(hops.shape)] = hop
            front = np.bitwise_or.reduceat(front[neighbour], self._first_edge) & ~reached
            if not front.any():
                break
            reached = reached | front
        return np.ascontiguousarray(hops.T)
