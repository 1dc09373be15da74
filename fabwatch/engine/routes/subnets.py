"""Joins forwarding tables to the cabling, and follows routes through them."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from fabwatch.engine.impact.traffic.paths import Hops, SwitchGraph
from fabwatch.engine.routes.faults import NO_PORT, Hop
from fabwatch.model.routes import HIGH_PORT, NO_ROUTE, ForwardingTable, Routes
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Bools, Floats, Indices, which

# Where an entry leads, if not to another switch.
HOST, DEAD, MISSING, UNKNOWN = -1, -2, -3, -4

_BLOCK = 1 << 18  # Entries followed at once. This bounds memory, and they fit in the cache.
_PLANES = 4


def tables_by_node(wiring: Wiring, routes: Routes) -> dict[int, ForwardingTable]:
    """Find each table's switch, by GUID or else by name. Of an XDR switch, take the first chip."""
    ports = which(wiring.current & ~wiring.on_host).tolist()
    by_guid = {wiring.ports[x].guid: wiring.node_of.item(x) for x in ports if wiring.ports[x].guid}
    with_guid, tables = set(by_guid.values()), dict[int, ForwardingTable]()
    for table in sorted(routes.tables, key=lambda x: (x.guid not in by_guid, x.guid or 0)):
        node = by_guid.get(table.guid)
        if node is None:
            node = wiring.find_node(table.switch)
            if table.guid and node in with_guid:  # Another switch had this name.
                continue
        if node is not None and not wiring.is_host[node]:
            tables.setdefault(node, table)
    return tables


def ports_by_number(wiring: Wiring, node: int, table: ForwardingTable | None) -> Indices:
    """Return a switch's ports, indexed by the numbers that its table uses."""
    found = np.full(NO_ROUTE + 1, NO_PORT, np.intp)
    for index in wiring.ports_of(node).tolist():
        port = wiring.ports[index]
        number = port.number or (int(port.port) if port.port.isdecimal() else 0)
        is_other_chip = table and table.guid and port.guid and port.guid != table.guid
        if 0 < number < NO_ROUTE and not is_other_chip:
            found[number] = index
    return found


def _first_planes(ports: Indices) -> Indices:
    """Map each port number to that of its cable's first plane, by which the cabling names it."""
    first = np.arange(NO_ROUTE + 1)
    for number in range(1, NO_ROUTE):
        if ports[number] == NO_PORT and (number - 1) % _PLANES:
            first[number] = first[number - 1]
    return first


class Subnet:
    """Switches that are cabled together. Arrays have a row for each switch."""

    def __init__(
        self, wiring: Wiring, nodes: Indices, tables: Mapping[int, ForwardingTable], up: Floats
    ) -> None:
        self.wiring, self.nodes, self.up = wiring, nodes, up
        self.tables = [tables.get(node) for node in nodes.tolist()]
        self.row_of = np.full(len(wiring.nodes), -1, np.intp)
        self.row_of[nodes] = np.arange(len(nodes))
        self.port = np.stack([ports_by_number(wiring, x, tables.get(x)) for x in nodes.tolist()])
        self.cabled: Bools = (self.port != NO_PORT) & (wiring.peer[self.port] != NO_PEER)
        self.far = np.where(self.cabled, wiring.far[self.port], NO_PORT)
        self.to_host: Bools = self.cabled & wiring.on_host[self.far]
        dead = ~self.cabled | (up[self.port] == 0)
        far_row = self.row_of[wiring.node_of[self.far]]
        self.next = np.select([dead, self.to_host], [DEAD, HOST], far_row)
        self.adapters = np.unique(self.far[self.to_host])
        rows, numbers = np.nonzero(self.next >= 0)
        self.graph = SwitchGraph(len(nodes), *_both_ways(rows, self.next[rows, numbers]))
        # Hosts that no working cable joins to the largest part are not the routes' to reach.
        part = self.graph.components(np.ones(2 * len(rows), np.bool_))
        self.is_joined: Bools = part == np.bincount(part).argmax()
        self.sources = self.adapters[self.is_live(self.adapters)]
        self.weight = np.bincount(self.leaf(self.sources), minlength=len(nodes))
        self.next[:, 0], self.next[:, NO_ROUTE] = HOST, MISSING

        top = max(len(table.out_port) for table in self.tables if table)
        # LID 0 is no address, and the last column stands for every LID above the tables.
        self.out = np.full((len(nodes), top + 1), NO_ROUTE, np.uint8)
        for row, table in enumerate(self.tables):
            if table and not self._has_unnumbered_cable(row):
                self.out[row, 1 : len(table.out_port)] = table.out_port[1:]
                high = np.arange(HIGH_PORT, NO_ROUTE)
                if table.has_planes:
                    first = _first_planes(self.port[row])
                    self.out[row], high = first[self.out[row]], first[high]
                if table.omits_high and self.cabled[row, high].any():
                    self.next[row, NO_ROUTE] = UNKNOWN
            else:
                self.next[row] = UNKNOWN
        self.is_read: Bools = self.next[:, 0] != UNKNOWN
        self.is_whole: Bools = self.next[:, NO_ROUTE] != UNKNOWN  # An absent entry is no route.

    def _has_unnumbered_cable(self, row: int) -> bool:
        wiring = self.wiring
        ports = wiring.ports_of(self.nodes[row])
        named = (wiring.ports[x] for x in ports[wiring.peer[ports] != NO_PEER].tolist())
        return any(port.number is None and not port.port.isdecimal() for port in named)

    def __len__(self) -> int:
        return len(self.nodes)

    def leaf(self, adapters: Indices) -> Indices:
        return self.row_of[self.wiring.node_of[self.wiring.far[adapters]]]

    def is_live(self, adapters: Indices) -> Bools:
        live: Bools = (self.up[adapters] != 0) & self.is_joined[self.leaf(adapters)]
        return live

    def sources_on(self, leaves: Bools) -> Indices:
        return self.sources[leaves[self.leaf(self.sources)]]

    def hop(self, row: int, number: int) -> Hop:
        node = self.nodes.item(row)
        return Hop(node) if number == NO_ROUTE else Hop(node, number, self.port.item(row, number))

    @cached_property
    def distance(self) -> Hops:
        """Hops between every two switches, over working links."""
        return np.stack([self.graph.hops_from(row) for row in range(len(self))])

    def entries(self, lids: Indices) -> Indices:
        """Return each switch's entry for each LID, as `row * 256 + port number`, a row to a LID.

        They index `port`, `far` and `next` when those are flat.
        """
        numbers = self.out.take(lids, axis=1, mode="clip").T
        entries: Indices = np.add(numbers, np.arange(len(self)) << 8, order="C")
        return entries

    def blocks(self, count: int) -> Iterator[slice]:
        size = max(_BLOCK // len(self), 1)
        return (slice(start, start + size) for start in range(0, count, size))

    def follow(self, entries: Indices) -> tuple[Indices, Indices]:
        """Return each entry's next and last, as places in `entries` when that is flat.

        An entry that leads to no switch is its own next. In a loop, the last is one in the loop.
        """
        rows = self.next.take(entries)
        rows = np.where(rows >= 0, rows, np.arange(len(self)))
        last = following = (rows + np.arange(0, rows.size, len(self))[:, None]).ravel()
        for _ in range(len(self).bit_length()):  # Each round doubles the hops taken.
            before, last = last, last.take(last)
            if np.array_equal(before, last):
                break
        return following, last


def _both_ways(near: Indices, far: Indices) -> tuple[Indices, Indices]:
    return np.concatenate([near, far]), np.concatenate([far, near])
