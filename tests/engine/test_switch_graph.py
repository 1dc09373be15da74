import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fabwatch.engine.impact.traffic.paths import SwitchGraph


@pytest.mark.parametrize("links", [0, 20, 60, 100, 400])
def test_components_are_scipys(links):
    random, nodes = np.random.default_rng(links), 100
    ends, up = random.integers(nodes, size=(2, links)), random.random(links) < 0.8
    graph = SwitchGraph(nodes, ends.ravel(), ends[::-1].ravel())
    ours = graph.components(np.tile(up, 2))
    matrix = coo_array((np.ones(up.sum()), tuple(ends[:, up])), shape=(nodes, nodes))
    theirs = connected_components(matrix, directed=False)[1]
    assert np.array_equal(ours, theirs)
