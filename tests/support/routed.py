"""A fabric of any shape with shortest-path forwarding tables, for tests to damage."""

from collections import Counter
from functools import cached_property

import numpy as np

from fabwatch.engine.ingest.addresses import book_from_files
from fabwatch.engine.routes.check import iter_check
from fabwatch.model.routes import NO_ROUTE, ForwardingTable, Routes
from fabwatch.model.topology import Link, Node, Port, Role, Topology


def check_routes(*arguments):
    pieces = iter_check(*arguments)
    try:
        while True:
            next(pieces)
    except StopIteration as done:
        return done.value


def fat_tree(hosts=(4, 4, 4), spines=2, trunks=1, prefix=""):
    """Return cables as pairs of nodes. Leaves are l0.., spines s0.. and hosts h0.."""
    leaves = [f"l{prefix}{at}" for at, count in enumerate(hosts) for _ in range(count)]
    up = [(x, f"s{prefix}{at}") for x in dict.fromkeys(leaves) for at in range(spines)]
    return [(x, f"h{prefix}{at}") for at, x in enumerate(leaves)] + sorted(up * trunks)


def ring(size):
    return [(f"l{at}", x) for at in range(size) for x in (f"h{at}", f"l{(at + 1) % size}")]


class Routed:
    """Ports are numbered in the order of `cables`. Hosts have the first LIDs."""

    def __init__(self, cables, lmc=0):
        used, self.peer, self.down = Counter(), {}, set()
        for a, b in cables:
            used.update((a, b))
            self.peer |= {(a, used[a]): (b, used[b]), (b, used[b]): (a, used[a])}
        self.hosts = [x for x in used if x[0] == "h"]
        self.switches = [x for x in used if x[0] != "h"]
        self.lid = {x: at << lmc for at, x in enumerate(self.hosts + self.switches, 1)}
        self.out = {x: np.full((len(used) + 1) << lmc, NO_ROUTE, np.uint8) for x in self.switches}
        load = Counter()
        for goal, lid in self.lid.items():
            hops, queue = {goal: 0}, [goal]
            for near in queue:
                beyond = {self.peer[near, x + 1][0] for x in range(used[near])} - hops.keys()
                hops |= dict.fromkeys(beyond, hops[near] + 1)
                queue += beyond
            for switch in hops.keys() & self.out.keys():
                ends = [(switch, x + 1) for x in range(used[switch])]
                ways = [x for x in ends if hops[self.peer[x][0]] < hops[switch]] or [(switch, 0)]
                for offset in range(1 << lmc if goal in self.hosts else 1):
                    load[way := min(ways, key=load.__getitem__)] += 1
                    self.out[switch][lid + offset] = way[1]

    def route(self, switch, host, number):
        self.out[switch][self.lid[host]] = number
        return self

    def unplug(self, *ends):
        for end in ends:
            del self.peer[self.peer.pop(end)]
        return self

    @cached_property
    def wiring(self):
        def port(end):
            return Port(end[0], "mlx5_0" if end[0][0] == "h" else str(end[1]))

        names = dict.fromkeys(name for name, _ in self.peer)
        nodes = tuple(Node(x, Role.HOST if x[0] == "h" else Role.SWITCH) for x in names)
        links = tuple(Link(port(a), port(b)) for a, b in self.peer.items() if a < b)
        return book_from_files(Topology(nodes, links), None).wiring

    def check(self, *, lids=True, states=True, **table):
        ports, down = self.wiring.ports, {f"{name}:{number}" for name, number in self.down}
        up = np.float32([str(x) not in down if states else np.nan for x in ports])
        known = np.array([self.lid[x.node] for x in ports]) if lids else None
        tables = tuple(ForwardingTable(x, None, out, **table) for x, out in self.out.items())
        return check_routes(self.wiring, Routes(tables), up, known, 3)

    def faults(self, **options):
        """Return each fault's problem, hops, source hosts and destination hosts, as words."""
        nodes, ports = self.wiring.nodes, self.wiring.ports
        return [
            (
                fault.problem,
                " ".join(f"{nodes[x.switch].name}:{x.number}" for x in fault.hops),
                *(
                    " ".join(sorted(ports[x].node for x in each))
                    for each in (fault.sources, fault.destinations)
                ),
            )
            for fault in self.check(**options).faults
        ]

    def cabling_csv(self):
        ends = (self.wiring.ports[x] for link in self.wiring.links for x in self.wiring.ends(link))
        rows = (f"{a.node},{a.port},{b.node},{b.port}\n" for a, b in zip(ends, ends, strict=True))
        return "node_a,port_a,node_b,port_b\n" + "".join(rows)

    def dump_fts(self):
        text = ""
        for switch, out in self.out.items():
            lids = np.flatnonzero(out != NO_ROUTE)
            text += f"Unicast lids [0x0-{len(out) - 1:#x}] of switch Lid {self.lid[switch]}"
            text += f" guid {self.lid[switch]:#018x} ({switch}):\n"
            text += "".join(f"{x:#06x} {out[x]:03} \n" for x in lids)
            text += f"{len(lids)} valid lids dumped \n"
        return text
