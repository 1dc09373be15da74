"""Adaptive routing: packets are sprayed over every shortest path, and avoid the full ones."""

import numpy as np
from scipy.sparse import csr_array

from tests.oracles.flows.collectives import Flows
from tests.oracles.flows.network import NONE, CutOffError, Doubles, Indices, Network
from tests.oracles.flows.sharing import SprayedTraffic, Traffic

# A path one hop longer gets little until the shortest are full. Dragonflies have them; trees none.
_DETOUR_WEIGHT = 0.05


class AdaptiveRouting:
    def __init__(self, network: Network, capacity: Doubles) -> None:
        self._network, self._hops = network, network.hops(capacity)
        # Spraying makes parallel cables one wide channel, so the first stands for them all.
        live = network.trunks[capacity[network.trunks] > 0]
        ends = network.tail[live] * len(network.switches) + network.head[live]
        _, first, group = np.unique(ends, return_index=True, return_inverse=True)
        pooled = np.bincount(live[first][group], capacity[live], len(capacity))
        self.capacity: Doubles = np.where(network.between_switches, pooled, capacity)
        self._cables = np.bincount(live[first][group], minlength=len(capacity))
        self._exits = network.exits(live[first])
        self._stands_for = dict(zip(live.tolist(), live[first][group].tolist(), strict=True))

    def carry(self, flows: Flows) -> Traffic:
        network, channels = self._network, len(self.capacity)
        pinned = np.zeros(channels)
        np.add.at(pinned, network.uplink[flows.source], flows.demand)
        np.add.at(pinned, network.uplink[flows.destination] ^ 1, flows.demand)
        # Flows between the same two switches have the same choices, and merge.
        demand = np.zeros_like(self._hops)
        ends = network.switch_of[flows.source], network.switch_of[flows.destination]
        np.add.at(demand, ends, flows.demand)
        np.fill_diagonal(demand, 0)
        start, goal = np.nonzero(demand)
        if np.isinf(self._hops[start, goal]).any():
            raise CutOffError("no path is left between two of a job's adapters")
        if not len(start):
            return Traffic(pinned)
        return SprayedTraffic(pinned, demand[start, goal], *self._paths(start, goal))

    def shares(self, flows: Flows, channel: int) -> Doubles:
        """Return the share of each flow that takes a live channel, while none is full."""
        network = self._network
        if not network.between_switches[channel]:
            first, last = network.uplink[flows.source], network.uplink[flows.destination] ^ 1
            return 1.0 * ((first == channel) | (last == channel))
        shares, pooled = np.zeros_like(self._hops), self._stands_for[channel]
        ends = network.switch_of[flows.source], network.switch_of[flows.destination]
        shares[ends] = ends[0] != ends[1]
        if (pairs := np.nonzero(shares))[0].size:
            paths, flow, weight = self._paths(*pairs)
            taken = weight * (paths @ (np.arange(len(self.capacity)) == pooled))
            shares[pairs] = np.bincount(flow, taken) / np.bincount(flow, weight)
        return shares[ends] / self._cables[pooled]

    def _paths(self, start: Indices, goal: Indices) -> tuple[csr_array, Indices, Doubles]:
        """Grow every flow's paths a hop at a time. Return them, with their flows and weights."""
        head, shortest = self._network.head, self._hops[start, goal]
        flow, at, walked = np.arange(len(start)), start, np.empty((len(start), 0), np.intp)
        paths, flows, weights = [], [], []
        while len(flow):
            exits, length = self._exits[at], walked.shape[1] + 1
            left = self._hops[head[exits], goal[flow, None]]
            path, way = np.nonzero((exits != NONE) & (length + left <= shortest[flow, None] + 1))
            flow, walked = flow[path], np.column_stack([walked[path], exits[path, way]])
            at = head[walked[:, -1]]
            done = at == goal[flow]
            bias = np.where(length > shortest[flow[done]], _DETOUR_WEIGHT, 1)
            paths.append(walked[done])
            flows.append(flow[done])
            weights.append(self._cables[walked[done]].prod(axis=1) * bias)
            flow, at, walked = flow[~done], at[~done], walked[~done]
        crossed = np.concatenate(paths, axis=None)
        lengths = np.repeat(np.arange(len(paths)) + 1, [len(some) for some in paths])
        matrix = csr_array(
            (np.ones(len(crossed)), crossed, np.append(0, lengths.cumsum())),
            shape=(len(lengths), len(self.capacity)),
        )
        return matrix, np.concatenate(flows), np.concatenate(weights)
