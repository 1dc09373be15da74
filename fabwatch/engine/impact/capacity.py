"""Computes a fabric's bisection bandwidth, and each switch's oversubscription."""

import numpy as np

from fabwatch.engine.impact.paths import Paths
from fabwatch.util.arrays import Doubles, Floats


def bisection_gbps(paths: Paths, gbps: Floats) -> float:
    """The most that one half of the hosts can send to the other.

    The worst of all halvings cannot be found in reasonable time. This one keeps the hosts of a leaf
    together, which in a tree is the worst.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import maximum_flow

    wiring, (ports, source, target) = paths.wiring, paths.edges
    size, host_of = len(wiring.nodes), wiring.node_of[paths.adapters]
    by_name = np.argsort(np.argsort([node.name for node in wiring.nodes]))
    first_leaf = np.full(size, size)
    np.minimum.at(first_leaf, host_of, by_name[paths.leaf_of])
    hosts = np.unique(host_of)
    hosts = hosts[np.lexsort((by_name[hosts], first_leaf[hosts]))]
    sends = np.isin(host_of, hosts[: len(hosts) // 2])
    start, end = size, size + 1
    rows = np.concatenate([source, np.where(sends, start, paths.leaf_of)])
    columns = np.concatenate([target, np.where(sends, paths.leaf_of, end)])
    rates = gbps[np.concatenate([ports, paths.adapters])].round().astype(np.int32)
    graph = coo_array((rates, (rows.astype(np.int32), columns.astype(np.int32))), (size + 2,) * 2)
    return float(maximum_flow(graph.tocsr(), start, end).flow_value)


def oversubscription(paths: Paths, gbps: Floats) -> Doubles:
    """Divide each node's bandwidth towards the hosts by its uplinks'. NaN for a top switch."""
    wiring, (ports, source, _) = paths.wiring, paths.edges
    size, down = len(wiring.nodes), wiring.climb[ports] < 0
    below = np.bincount(paths.leaf_of, gbps[paths.adapters], size)
    below = below + np.bincount(source[down], gbps[ports[down]], size)
    above = np.bincount(source[~down], gbps[ports[~down]], size)
    has_uplinks = np.bincount(source[~down], minlength=size) > 0
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(has_uplinks, below / above, np.nan)
