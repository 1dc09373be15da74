"""Follows a job's flows through the switches' own forwarding tables."""

import re
from collections import Counter

import numpy as np

from fabwatch.engine.impact.paths import Paths
from fabwatch.engine.impact.workloads import partners
from fabwatch.model.routes import NO_ROUTE, Routes
from fabwatch.model.rules import Pattern
from fabwatch.util.arrays import Bytes, Indices, which

_NONE = -1
_MAX_HOPS = 16
_MAX_FLOWS = 2_000_000  # Past this, an all-to-all is sampled.
_MAX_UNROUTED_SHARE = 0.1


class Forwarding:
    def __init__(self, paths: Paths, routes: Routes) -> None:
        self._paths, wiring = paths, paths.wiring
        by_guid = dict(zip((port.guid for port in wiring.ports), wiring.node_of, strict=True))
        addresses = max((len(table.out_port) for table in routes.tables), default=0)
        # The last row is for a switch with no table, and the last column for no address.
        self._out = np.full((len(routes.tables) + 1, addresses + 1), NO_ROUTE, np.uint8)
        self._port = np.full((len(self._out), NO_ROUTE + 1), _NONE, np.intp)
        self._row = np.full(len(wiring.nodes), _NONE, np.intp)
        self._address = np.full(len(wiring), _NONE, np.intp)
        self._routed = np.zeros(len(wiring), np.bool_)
        for row, table in enumerate(routes.tables):
            node = by_guid.get(table.guid) if table.guid else None
            node = wiring.node_index.get(table.switch) if node is None else node
            if node is not None:
                self._learn(row, node, table.out_port)

    def knows(self, link: int) -> bool:
        """Whether the tables route over a link. A link that is down is in no table."""
        return bool(self._routed[link] or self._routed[self._paths.wiring.far[link]])

    def loads(self, hosts: Indices, pattern: Pattern) -> dict[int, float] | None:
        """Return each port's load, in adapters. None if the tables do not fit the fabric."""
        wiring, rails = self._paths.wiring, self._rails(hosts)
        steps = partners(pattern, len(hosts), max(8, _MAX_FLOWS // max(rails.size, 1)))
        source = np.tile(rails.ravel(), len(steps))
        target = np.concatenate([np.roll(rails, -step, axis=0).ravel() for step in steps])
        paired = (source != _NONE) & (target != _NONE) & (source != target)
        port, target = source[paired], target[paired]
        flows, arrived, counts = len(port), 0, Counter[int]()
        for _ in range(_MAX_HOPS):
            used, times = np.unique(port, return_counts=True)
            counts.update(dict(zip(used.tolist(), times.tolist(), strict=True)))
            arrived += int(np.count_nonzero(wiring.far[port] == target))
            row = self._row[wiring.node_of[wiring.far[port]]]
            port = self._port[row, self._out[row, self._address[target]]]
            port, target = port[port != _NONE], target[port != _NONE]
        if not flows or arrived < flows * (1 - _MAX_UNROUTED_SHARE):
            return None
        return {port: count / len(steps) for port, count in counts.items()}

    def _learn(self, row: int, node: int, out_port: Bytes) -> None:
        wiring = self._paths.wiring
        self._row[node], self._out[row, : len(out_port)] = row, out_port
        for port in wiring.ports_of(node).tolist():
            name = wiring.ports[port].port
            if name.isdecimal() and 0 < int(name) < NO_ROUTE:
                self._port[row, int(name)] = port
        ports = self._port[row, out_port]
        self._routed[ports[ports != _NONE]] = True
        # An address belongs to the adapter that its last switch sends it to.
        last = which((ports != _NONE) & wiring.on_host[wiring.far[ports]])[::-1]
        self._address[wiring.far[ports[last]]] = last

    def _rails(self, hosts: Indices) -> Indices:
        """Return the hosts' adapters, with a row for each host and a column for each rail."""
        wiring = self._paths.wiring

        def natural(port: int) -> str:
            return re.sub(r"\d+", lambda number: number[0].zfill(8), wiring.ports[port].port)

        own = [
            sorted(ports[self._address[ports] != _NONE].tolist(), key=natural)
            for ports in map(wiring.ports_of, hosts.tolist())
        ]
        width = max(map(len, own), default=0)
        return np.array([each + [_NONE] * (width - len(each)) for each in own], np.intp)
