"""The tree of ports that a lossless fabric blocks behind one bottleneck."""

import numpy as np

from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Doubles, Indices

_FADE = 0.85  # Each hop from the root waits a little less.
_BRANCHES = 2
_MAX_HOPS = 3.5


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
