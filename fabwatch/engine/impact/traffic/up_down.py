"""Checks that leaves keep a route that goes up and then down, which is all that a tree uses."""

import numpy as np

from fabwatch.engine.impact.traffic.paths import Paths
from fabwatch.util.arrays import Bools, Counts, Indices, which

_PER_SEARCH = 64  # One leaf for each bit of a word.


def lost_route(paths: Paths, up: Bools, removed: Bools) -> tuple[int, int] | None:
    """Return two leaves that have a common switch above them now, and would have none."""
    wiring, (ports, lower, _) = paths.wiring, paths.edges
    before = (wiring.climb[ports] > 0) & up[ports]
    after = before & ~removed[ports]
    if np.array_equal(before, after):
        return None
    in_use = up[paths.adapters] & ~removed[paths.adapters]
    leaves = np.unique(paths.leaf_of[in_use])
    # Only leaves below a removed link can lose a route. Those with the same parents are alike.
    marks = np.zeros(len(wiring.nodes), np.uint64)
    marks[lower[before & ~after]] = 1
    _spread(paths, marks, before, upward=False)
    parents: dict[tuple[bytes, ...], int] = {}
    for leaf in leaves[marks[leaves] > 0].tolist():
        own = wiring.ports_of(leaf)
        own = own[(wiring.climb[own] > 0) & up[own]]
        sets = (np.unique(wiring.node_of[wiring.far[x]]) for x in (own, own[~removed[own]]))
        parents.setdefault(tuple(x.tobytes() for x in sets), leaf)
    starts = np.fromiter(parents.values(), np.intp)
    for block in np.split(starts, range(_PER_SEARCH, len(starts), _PER_SEARCH)):
        lost = (_reached(paths, block, before) & ~_reached(paths, block, after))[leaves]
        if (rows := which(lost > 0)).size:
            return block.item(int(lost[rows[0]]).bit_length() - 1), leaves.item(rows[0])
    return None


def _reached(paths: Paths, leaves: Indices, usable: Bools) -> Counts:
    """Return, for each node, a bit for each of these leaves that has a route to it."""
    marks = np.zeros(len(paths.wiring.nodes), np.uint64)
    marks[leaves] = np.uint64(1) << np.arange(len(leaves), dtype=np.uint64)
    _spread(paths, marks, usable, upward=True)
    _spread(paths, marks, usable, upward=False)
    return marks


def _spread(paths: Paths, marks: Counts, usable: Bools, upward: bool) -> None:
    _, lower, upper = (each[usable] for each in paths.edges)
    level = paths.wiring.levels[lower]
    source, target = (lower, upper) if upward else (upper, lower)
    for each in sorted(which(np.bincount(level + 1) > 0).tolist(), reverse=not upward):
        edges = which((level == each - 1) & (marks > 0)[source])
        np.bitwise_or.at(marks, target[edges], marks[source[edges]])
