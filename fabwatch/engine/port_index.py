"""Gives every port a lasting index, and merges what sources and the plan say about cabling."""

import re
from collections.abc import Iterable

import numpy as np

from fabwatch.model.arrays import Indices
from fabwatch.model.batch import Batch
from fabwatch.model.topology import Link, Node, Port, Role, Topology
from fabwatch.model.wiring import NO_PEER, Wiring

Selection = slice | Indices

_ADAPTER_NAME = re.compile(
    r"mlx\d|ib[\dops]|roce|bnxt_re|irdma|hfi1|efa|rdma|hca-|nic\d|eth\d+$|en[osp]\d", re.IGNORECASE
)


class PortIndex:
    def __init__(self) -> None:
        self._ports: list[Port] = []
        self._by_guid: dict[tuple[int, int | None], int] = {}
        self._by_name: dict[tuple[str, str], int] = {}
        self._selections: dict[str, tuple[tuple[Port, ...], Selection]] = {}
        self._discovered: dict[str, Topology] = {}
        self._plan: Topology | None = None
        self._job_hosts: set[str] = set()
        self._wiring: Wiring | None = None

    def learn_cabling(self, source: str, topology: Topology) -> None:
        if topology is not self._discovered.get(source):
            self._discovered[source] = topology
            for link in topology.links:
                self._index(link.a, rename=True)
                self._index(link.b, rename=True)
            self._wiring = None

    def learn_plan(self, plan: Topology | None) -> None:
        if plan is not self._plan:
            self._plan, self._wiring = plan, None

    def learn_hosts(self, names: Iterable[str]) -> None:
        """Whatever a job runs on is a host, even if no topology says so."""
        new = set(names) - self._job_hosts
        self._job_hosts |= new
        if self._wiring and any(n.role is None and n.name in new for n in self._wiring.nodes):
            self._wiring = None

    def select(self, batch: Batch) -> Selection:
        """Where a batch's rows go: a slice if they are in index order, which is much faster."""
        cached = self._selections.get(batch.source.name)
        if cached and (cached[0] is batch.ports or cached[0] == batch.ports):
            return cached[1]
        indices = np.fromiter(map(self._index, batch.ports), np.intp, len(batch.ports))
        selection: Selection = indices
        if indices.size and (np.diff(indices) == 1).all():
            selection = slice(int(indices[0]), int(indices[-1]) + 1)
        self._selections[batch.source.name] = batch.ports, selection
        return selection

    def wiring(self) -> Wiring:
        if self._wiring is None:
            self._wiring = self._build()
        return self._wiring

    def _index(self, port: Port, rename: bool = False) -> int:
        name = port.node, port.port
        if port.guid is None:
            index = self._by_name.get(name)
            return self._add(port) if index is None else index
        index = self._by_guid.get((port.guid, port.number))
        if index is None:
            index = self._by_name.get(name)
            if index is None or self._ports[index].guid is not None:
                index = self._add(port)  # A replaced device starts afresh under the old name.
            self._by_guid[port.guid, port.number] = index
            rename = True
        if rename:
            self._ports[index], self._by_name[name] = port, index
            self._wiring = None
        self._by_name.setdefault(name, index)
        return index

    def _add(self, port: Port) -> int:
        self._by_name[port.node, port.port] = len(self._ports)
        self._ports.append(port)
        self._wiring = None
        return len(self._ports) - 1

    def _build(self) -> Wiring:
        peers: dict[int, int] = {}
        cables: dict[int, Link] = {}
        for topology in self._discovered.values():
            for link in topology.links:
                self._connect(link, link._replace(speed_gbps=None), peers, cables)
        # What is seen overrules the plan, which adds its labels wherever the two agree.
        compared = bool(peers and self._plan and self._plan.links)
        misplaced = [
            (self._index(link.a), self._index(link.b))
            for link in (self._plan.links if self._plan else ())
            if not self._connect(link, link, peers, cables)
        ]
        peer = np.full(len(self._ports), NO_PEER, np.intp)
        peer[list(peers)] = list(peers.values())
        nodes = self._nodes()
        place = {name: index for index, name in enumerate(nodes)}
        current = [self._by_name[p.node, p.port] == i for i, p in enumerate(self._ports)]
        return Wiring(
            ports=tuple(self._ports),
            nodes=tuple(nodes.values()),
            node_of=np.array([place[port.node] for port in self._ports], np.intp),
            peer=peer,
            current=np.array(current, np.bool_),
            cables=cables,
            misplaced=tuple(misplaced) if compared else None,
        )

    def _connect(
        self, link: Link, cable: Link, peers: dict[int, int], cables: dict[int, Link]
    ) -> bool:
        a, b = self._index(link.a), self._index(link.b)
        if a == b or peers.get(a, b) != b or peers.get(b, a) != a:
            return False
        peers[a], peers[b] = b, a
        cables[min(a, b)] = cable
        return True

    def _nodes(self) -> dict[str, Node]:
        nodes = {port.node: Node(port.node) for port in self._ports}
        hosts = {port.node for port in self._ports if _ADAPTER_NAME.match(port.port)}
        for name in (hosts | self._job_hosts) & nodes.keys():
            nodes[name] = Node(name, Role.HOST)
        for topology in filter(None, (*self._discovered.values(), self._plan)):
            for node in topology.nodes:
                if old := nodes.get(node.name):
                    nodes[node.name] = Node(node.name, node.role or old.role, node.rack or old.rack)
        return nodes
