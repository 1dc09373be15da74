"""Static routing: one path to each adapter, from the tables that a subnet manager would write."""

import numpy as np

from fabwatch.model.routes import NO_ROUTE, ForwardingTable, Routes
from tests.oracles.flows.collectives import Flows
from tests.oracles.flows.network import NONE, Bools, CutOffError, Doubles, Indices, Network
from tests.oracles.flows.sharing import Traffic


class StaticRouting:
    """Shortest paths, each switch sending an adapter by the exit that carries the fewest so far.

    On a whole fat tree that comes to d-mod-k. Speeds play no part, so a slow link keeps its routes.
    """

    def __init__(
        self, network: Network, capacity: Doubles, before: "StaticRouting | None" = None
    ) -> None:
        """Entries of `before` stay for as long as they lie on a shortest path."""
        self._network, self.capacity = network, capacity
        shape = len(network.uplink), len(network.switches)
        # Both by adapter and switch: the channel, and whether any host's traffic comes that way.
        self._exit: Indices = before._exit.copy() if before else np.full(shape, NONE)
        self._busy: Bools = before._busy.copy() if before else np.zeros(shape, np.bool_)
        if not before or not capacity.all():
            self._route()

    def carry(self, flows: Flows) -> Traffic:
        network, load = self._network, np.zeros(len(self.capacity))
        channel, destination, demand = network.uplink[flows.source], *flows[1:]
        while len(channel):
            if (channel == NONE).any():
                raise CutOffError("no route is left between two of a job's adapters")
            load += np.bincount(channel, demand, len(load))
            onward = network.head[channel] != NONE
            destination, demand = destination[onward], demand[onward]
            channel = self._exit[destination, network.head[channel[onward]]]
        return Traffic(load)

    def routes(self) -> Routes:
        """Addresses count from 1. A switch whose links are all down has no table."""
        network = self._network
        number = np.full(len(self.capacity) + 1, NO_ROUTE, np.uint8)  # NONE reads the last.
        for channel in np.flatnonzero(network.tail != NONE).tolist():
            port = network.senders[channel]
            if not (port.port.isdecimal() and 0 < int(port.port) < NO_ROUTE):
                raise ValueError(f"{port}: forwarding tables need ports numbered 1 to 254")
            number[channel] = int(port.port)
        tables = np.insert(number[self._exit.T], 0, NO_ROUTE, axis=1)
        alive = sorted(set(network.tail[self.capacity > 0].tolist()) - {NONE})
        return Routes(tuple(ForwardingTable(network.switches[s], None, tables[s]) for s in alive))

    def _route(self) -> None:
        network, hops = self._network, self._network.hops(self.capacity)
        exits = network.exits(network.trunks[self.capacity[network.trunks] > 0])
        switches, leaves = np.arange(len(exits)), np.unique(network.switch_of)
        # Idle entries are left out of the count, or each tier would repeat the choice below it.
        carried = np.bincount(self._exit[self._busy], minlength=len(self.capacity))
        for leaf in leaves:
            away = hops[:, leaf]
            nearer = (exits != NONE) & (away[network.head[exits]] < away[:, None])
            adapters, reaches = np.flatnonzero(network.switch_of == leaf), nearer.any(axis=1)
            kept = ((self._exit[adapters, :, None] == exits) & nearer).any(axis=2)
            down = network.uplink[adapters] ^ 1
            kept[:, leaf] = self._exit[adapters, leaf] == down
            self._exit[adapters, leaf] = down
            senders = leaves[reaches[leaves]]
            for adapter, keep in zip(adapters, kept, strict=True):
                if keep.all():
                    continue
                row, busy = self._exit[adapter], self._busy[adapter]
                keep[leaf] = True
                carried[row[busy]] -= 1
                quietest = np.where(nearer, carried[exits], np.inf).argmin(axis=1)
                row[~keep] = np.where(reaches, exits[switches, quietest], NONE)[~keep]
                busy[:], at = False, senders
                while len(at):
                    busy[at] = True
                    at = network.head[row[at]]
                    at = at[at != leaf]
                carried[row[busy]] += 1
        self._exit[self.capacity[network.uplink] == 0] = NONE
