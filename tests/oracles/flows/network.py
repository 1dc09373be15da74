"""A topology as a directed graph. Link i is two channels, 2i and 2i + 1, one each way."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path

from fabwatch.model.topology import Role, Topology

Bools = NDArray[np.bool_]
Doubles = NDArray[np.float64]
Indices = NDArray[np.intp]

NONE = -1


class CutOffError(ValueError):
    """Two adapters of a job have no path between them, so it aborts rather than slows."""


class Network:
    """Adapters are numbered by switch and port, as a subnet manager walks them."""

    def __init__(self, topology: Topology) -> None:
        hosts = {node.name for node in topology.nodes if node.role is Role.HOST}
        self.switches = [node.name for node in topology.nodes if node.name not in hosts]
        place = {name: index for index, name in enumerate(self.switches)}
        for link in topology.links:
            if not link.speed_gbps or {link.a.node, link.b.node} <= hosts:
                raise ValueError(f"{link.a} to {link.b}: a link needs a speed and a switch")
        self.senders = [port for link in topology.links for port in (link.a, link.b)]
        self.speed: Doubles = np.array([link.speed_gbps for link in topology.links], float).repeat(
            2
        )
        self.tail: Indices = np.array([place.get(port.node, NONE) for port in self.senders])
        self.head: Indices = self.tail[np.arange(len(self.tail)) ^ 1]
        self.between_switches = (self.tail != NONE) & (self.head != NONE)

        by_port = sorted(range(len(self.tail)), key=lambda c: _natural(self.senders[c].port))
        uplinks = [channel ^ 1 for channel in by_port if self.head[channel] == NONE]
        self.uplink: Indices = np.array(sorted(uplinks, key=lambda c: self.head[c]), np.intp)
        self.switch_of: Indices = self.head[self.uplink]
        adapter_on = {channel: adapter for adapter, channel in enumerate(self.uplink.tolist())}
        self._adapters: dict[str, list[int]] = {host: [] for host in hosts}
        for channel in by_port:
            if channel in adapter_on:
                self._adapters[self.senders[channel].node].append(adapter_on[channel])
        self.trunks: Indices = np.array([c for c in by_port if self.between_switches[c]], np.intp)

    def adapters(self, hosts: Sequence[str]) -> Indices:
        """Return the hosts' adapters by host and rail, on the rails that they all have."""
        for host in hosts:
            if not self._adapters.get(host):
                raise ValueError(f"{host} is not a host with an adapter on this fabric")
        rails = min(len(self._adapters[host]) for host in hosts)
        return np.array([self._adapters[host][:rails] for host in hosts])

    def capacity(self, remaining: Mapping[int, float]) -> Doubles:
        """Return Gb/s by channel, given the share of capacity left on some links."""
        capacity = self.speed.copy()
        for link, share in remaining.items():
            if not (0 <= 2 * link < len(capacity) and 0 <= share <= 1):
                raise ValueError(f"link {link} at {share}: expected a link's index and 0 to 1")
            capacity[2 * link : 2 * link + 2] *= share
        return capacity

    def hops(self, capacity: Doubles) -> Doubles:
        """Count the hops between each pair of switches, or infinity. Hosts do not forward."""
        live = self.trunks[capacity[self.trunks] > 0]
        graph = csr_array(
            (capacity[live], (self.tail[live], self.head[live])), shape=(len(self.switches),) * 2
        )
        return shortest_path(graph, unweighted=True)

    def reaches(self, capacity: Doubles, up_down: bool) -> Bools:
        """Return whether each adapter has a route to each other one.

        With `up_down` a route climbs, may cross one link between switches of a level, and descends.
        """
        linked = np.isfinite(self.hops(capacity))
        if up_down:
            level = self.hops(self.speed)[self.switch_of].min(axis=0)
            live = self.trunks[capacity[self.trunks] > 0]
            step = np.eye(len(level))
            step[self.tail[live], self.head[live]] = 1
            climb = step * (level[:, None] < level) + np.eye(len(level))
            above = np.linalg.matrix_power(climb, int(level.max()))
            linked = above @ (step * (level[:, None] == level)) @ above.T > 0
        is_up = capacity[self.uplink] > 0
        return linked[np.ix_(self.switch_of, self.switch_of)] & is_up & is_up[:, None]

    def exits(self, channels: Indices) -> Indices:
        """Arrange channels in one row for each switch that they leave, padded with NONE."""
        channels = channels[np.argsort(self.tail[channels], kind="stable")]
        tails = self.tail[channels]
        column = np.arange(len(tails)) - np.searchsorted(tails, tails)
        exits = np.full((len(self.switches), column.max(initial=0) + 1), NONE)
        exits[tails, column] = channels
        return exits


def _natural(name: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
