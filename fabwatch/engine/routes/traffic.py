"""Finds credit loops and uneven links, from the routes that traffic between hosts takes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fabwatch.engine.routes.faults import Flows, Problem, RouteFault
from fabwatch.engine.routes.subnets import Subnet
from fabwatch.util.arrays import Bools, Indices, which

_MIN_ROUTES = 4  # Fewer on a link are uneven by chance.
_OVER_EVEN = 1.5
_MOST = 0.7  # A missing cable puts some leaves out of a parallel link's reach.


class Traffic:
    """The use of each channel: a switch's out port, numbered as `Subnet.entries` does."""

    def __init__(self, net: Subnet, lids: Indices, adapters: Indices) -> None:
        self._net, self._lids, self._adapters = net, lids, adapters
        self._load = np.zeros(net.next.size, np.intp)
        self._trunks = which(net.next.ravel() >= 0)
        self._rank = np.zeros(net.next.size, np.intp)
        self._rank[self._trunks] = np.arange(len(self._trunks))
        # Whether a trunk's traffic goes on by each port number of the switch that it leads to.
        self._waits = np.zeros((len(self._trunks), 256), np.bool_)

    def add(self, entries: Indices, following: Indices, starts: Indices) -> None:
        """Take a block of routes, and the places in it where those that do not loop start."""
        seen = np.zeros(entries.size, np.bool_)
        while starts.size:
            seen[starts] = True
            reached = np.zeros(entries.size, np.bool_)
            reached[following.take(starts)] = True
            starts = which(reached & ~seen)
        used = which(seen & (following != np.arange(len(seen))))
        channels = entries.take(used)
        self._load += np.bincount(channels, minlength=len(self._load))
        onward = entries.take(following.take(used)) & 255
        self._waits.ravel()[(self._rank.take(channels) << 8) + onward] = True

    def credit_loops(self) -> Iterator[RouteFault]:
        """Find the cycles of channels that wait for each other. Those that touch are one fault."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import breadth_first_order, connected_components

        net, size = self._net, len(self._trunks)
        waiting, numbers = np.nonzero(self._waits)
        onward = (net.next.take(self._trunks[waiting]) << 8) + numbers
        waiting, onward = (x[net.next.take(onward) >= 0] for x in (waiting, onward))
        if not waiting.size:
            return
        graph = csr_array((np.ones(len(waiting)), (waiting, self._rank[onward])), (size, size))
        labels = connected_components(graph, connection="strong")[1]
        named = np.zeros(len(net), np.bool_)
        for label in which(np.bincount(labels) > 1).tolist():
            members = which(labels == label)
            if not named[self._trunks[members] >> 8].any():
                first = self._likeliest(members)
                order, before = breadth_first_order(graph, first)
                cycle = [int(order[np.isin(order, waiting[self._rank[onward] == first])][0])]
                while cycle[0] != first:
                    cycle.insert(0, int(before[cycle[0]]))
                yield self._fault(Problem.CREDIT_LOOP, self._trunks[cycle])
            named[self._trunks[members] >> 8] = True

    def _likeliest(self, members: Indices) -> int:
        """Choose a channel that turns traffic back up the tree, or else the least used."""
        net, channels = self._net, self._trunks[members]
        climb = net.wiring.climb[net.port.take(channels)]
        rows, numbers = np.nonzero(self._waits[members[climb < 0]])
        after_descent = (net.next.take(channels[climb < 0][rows]) << 8) + numbers
        turns = (climb > 0) & np.isin(channels, after_descent)
        return int(members[np.lexsort((self._load[channels], ~turns))[0]])

    def imbalances(self, ratio: float) -> Iterator[RouteFault]:
        """Find each switch's link with most routes, if it has `ratio` times its parallel links'."""
        net = self._net
        load, leaves = self._load.reshape(net.next.shape), net.leaf(self._adapters)
        least = np.where(net.next >= 0, load, load.max()).min(axis=1, keepdims=True)
        per_adapter = len(self._lids) / max(len(np.unique(self._adapters)), 1)
        suspect = (load >= max(_MIN_ROUTES * per_adapter, 1)) & (load >= ratio * least)
        sizes = np.bincount(leaves, minlength=len(net))
        for row in which(suspect.any(axis=1) & net.is_whole).tolist():
            numbers, out = which(net.next[row] >= 0), net.out[row].take(self._lids, mode="clip")
            # By port and leaf: whether it has routes there, and whether it is on a shortest path.
            serves = np.zeros((256, len(net)), np.bool_)
            serves[out, leaves] = True
            served = serves[numbers].astype(np.float32)
            shortest = net.distance[net.next[row, numbers]] < net.distance[row]
            shortest &= net.is_read[net.next[row, numbers], None]  # A silent switch may be dead.
            # A parallel link could take most of another's routes, by paths as short.
            parallel = served @ shortest.T > _MOST * served.sum(axis=1, keepdims=True)
            np.fill_diagonal(parallel, val=False)
            others = parallel / parallel.sum(axis=1, keepdims=True).clip(1)
            used, listed = load[row, numbers], np.bincount(out, minlength=256)[numbers]
            # ftree spreads each leaf's hosts from the first link on, so small leaves pile up there.
            even = served @ np.ceil(sizes / shortest.sum(axis=0).clip(1))
            over = suspect[row, numbers] & parallel.any(axis=1) & (listed >= _OVER_EVEN * even)
            # Engines even out the entries, and not the part of them that traffic takes.
            over &= (used >= ratio * (others @ used)) & (listed >= ratio * (others @ listed))
            if over.any():
                at = int((used * over).argmax())
                yield replace(
                    self._fault(Problem.IMBALANCE, (row << 8) + numbers[[at]]),
                    usual=float(others[at] @ used),
                )

    def _fault(self, problem: Problem, channels: Indices) -> RouteFault:
        """Describe some channels, with the traffic that takes the first."""
        net, (row, number) = self._net, divmod(int(channels[0]), 256)
        chosen = which(net.out[row].take(self._lids, mode="clip") == number)
        lids, flows = [], dict[bytes, tuple[Bools, list[int]]]()
        for block in net.blocks(len(chosen)):
            entries = net.entries(self._lids[chosen[block]])
            entries[:, row] = row << 8  # So that routes end here.
            ends = net.follow(entries)[1].reshape(entries.shape) % len(net)
            for at, mask in zip(chosen[block], (ends == row) & (net.weight > 0), strict=True):
                if mask.any():
                    lids.append(self._lids.item(at))
                    flows.setdefault(mask.tobytes(), (mask, []))[1].append(self._adapters[at])
        return RouteFault(
            problem,
            tuple(net.hop(*divmod(x, 256)) for x in channels.tolist()),
            tuple(Flows(net.sources_on(mask), np.unique(x)) for mask, x in flows.values()),
            tuple(lids),
        )
