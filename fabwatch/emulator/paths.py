"""The links that a job's traffic takes, and how parallel links share it."""

import math

import numpy as np

from fabwatch.emulator.fabric import EmulatedFabric
from fabwatch.util.arrays import Doubles, Indices
from fabwatch.util.units import MINUTE

# How unevenly parallel links share traffic, as the deviation of a share's logarithm.
_ADAPTIVE_SPREAD, _HASHED_SPREAD, _HASHED_BURSTS = 0.03, 0.3, 0.3
_BURST_TIME = 2 * MINUTE


class Pools:
    """Spreads each pool's traffic over its links, by adaptive routing or by hashing flows."""

    def __init__(self, fabric: EmulatedFabric, hashed: bool, random: np.random.Generator) -> None:
        self._hashed, self._random = hashed, random
        self.upward = np.flatnonzero(fabric.pool >= 0)
        self.pool = fabric.pool[self.upward]
        self.count = int(fabric.pool.max()) + 1
        self._way_back = _next_in_trunk(fabric, self.upward)
        self._bursts = np.zeros(len(self.upward))
        self.rehash()

    def rehash(self) -> None:
        """Draw the links' shares again, as when a job brings new flows."""
        spread = _HASHED_SPREAD if self._hashed else _ADAPTIVE_SPREAD
        self._shares = self._random.lognormal(0, spread, len(self.upward))

    def spread(self, through: Doubles, usable: Doubles, seconds: float) -> Doubles:
        """Return what each port sends of its pool's traffic. `usable` weights the ports."""
        shares, load = self._shares, np.zeros(len(usable))
        if self._hashed:
            kept = math.exp(-seconds / _BURST_TIME)
            fresh = self._random.normal(0, _HASHED_BURSTS * math.sqrt(1 - kept**2), len(shares))
            self._bursts = self._bursts * kept + fresh
            shares = shares * np.exp(self._bursts)
        # As much comes down a trunk as goes up it, on other links, so switches conserve traffic.
        for ends, drawn in ((self.upward, shares), (self.upward ^ 1, shares[self._way_back])):
            share = usable[ends] * drawn
            pooled = np.bincount(self.pool, share, self.count)
            load[ends] = (through / np.maximum(pooled, 1e-9))[self.pool] * share
        return load

    def totals(self, counts: Doubles) -> Doubles:
        """Sum the ports' counts by pool: one row for the way up, and one for the way down."""
        ways = (self.upward, self.upward ^ 1)
        return np.array([np.bincount(self.pool, counts[ends], self.count) for ends in ways], float)


def _next_in_trunk(fabric: EmulatedFabric, upward: Indices) -> Indices:
    """Map each link to the next one between the same two switches, and the last to the first."""
    nodes, links = fabric.wiring.node_of, np.arange(len(upward))
    trunks = nodes[upward] * len(nodes) + nodes[upward ^ 1]
    _, first, trunk = np.unique(trunks, return_index=True, return_inverse=True)
    following: Indices = np.where(trunks == np.append(trunks[1:], -1), links + 1, first[trunk])
    return following


class Paths:
    """One job's traffic. Half goes round a ring on each rail, and half to all the rail's hosts."""

    def __init__(self, fabric: EmulatedFabric, hosts: Indices, rails: Indices, pools: int) -> None:
        self.adapters = fabric.adapters(hosts)[:, rails]  # By host and rail.
        self._others = max(len(hosts) - 1, 1)
        self._stages: list[tuple[Indices, Doubles]] = []  # Each adapter's pool, and its use of it.
        self.leaving = np.zeros(pools)  # What the adapters send into each pool, in links' worth.
        self.crossing = np.zeros(pools)  # The same, for one direction of the pool.
        for stage in fabric.stages:
            domain = stage.domain[hosts][:, rails]
            group = domain * len(rails) + np.arange(len(rails))
            inside = np.bincount(group.ravel())[group]
            outside = len(hosts) - inside
            # A ring leaves a domain once.
            use = 0.5 * (outside > 0) / inside + 0.5 * outside / self._others
            self._stages.append((stage.pool[domain], use))
            leaving = np.bincount(stage.pool[domain].ravel(), use.ravel(), pools)
            self.leaving += leaving
            # A pool that several domains share carries their traffic in both its directions.
            self.crossing += leaving / np.clip(np.bincount(stage.pool, minlength=pools), 1, 2)

    def senders(self, counts: Doubles, by_pool: Doubles) -> Doubles:
        """Share out counts of packets among the adapters that sent them, by host and rail.

        `counts` is by the port that packets left. `by_pool` is the same by way and pool, for
        each link's worth of traffic.
        """
        arriving = counts[self.adapters ^ 1]
        own = counts[self.adapters] + 0.5 * np.roll(arriving, -1, axis=0)
        from_others = 0.5 * arriving
        for pool, use in self._stages:
            own += by_pool[0, pool] * use
            from_others += by_pool[1, pool] * use
        shared: Doubles = own + np.maximum(from_others.sum(0) - from_others, 0) / self._others
        return shared
