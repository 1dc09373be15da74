"""Gives every port a lasting index, and merges what sources and the plan say about cabling."""

import math
from collections.abc import Collection, Iterable

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.model.batch import Batch
from fabwatch.model.plan_names import match_ports, with_names
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Link, Node, Port, Role, Topology
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Bools, Indices, which
from fabwatch.util.units import DAY

_RETENTION = 7 * DAY  # A host that is back from repair within this still has its baselines.
Selection = slice | Indices


class RetiredPorts:
    """The ports that have left the fabric, and the indices that they leave free for new ones."""

    def __init__(self) -> None:
        self.retired: dict[int, float] = {}  # When each port left.
        # Readers that subtract one snapshot from another must see an index empty before it is
        # given away, so it waits here until the next release.
        self._emptied: list[int] = []
        self._free: list[int] = []

    def sync_state(self, codec: StateCodec) -> None:
        ports = codec.value("retired", set[int], set(self.retired))
        times = codec.pairs("retired_at", int, float, self.retired)
        # A port that was stored without a time gets one at the next `update`.
        self.retired = {port: times.get(port, math.inf) for port in ports}
        self._emptied = codec.value("emptied", list[int], self._emptied)
        self._free = codec.value("free", list[int], self._free)

    @property
    def vacant(self) -> set[int]:
        return {*self._emptied, *self._free}

    def update(self, now: float, gone: Iterable[int]) -> bool:
        """Record all the ports that are gone now. Return whether any of them is new."""
        before = self.retired
        self.retired = {port: min(before.get(port, now), now) for port in set(gone) - self.vacant}
        return bool(self.retired.keys() - before.keys())

    def reactivate(self, ports: Iterable[int]) -> bool:
        back = self.retired.keys() & ports
        for port in back:
            del self.retired[port]
        return bool(back)

    def release_indices(self, now: float, needed: Collection[int]) -> list[int]:
        """Free the indices that the last call emptied. Return those that are emptied now."""
        self._free = sorted(self.vacant, reverse=True)
        overdue = (port for port, since in self.retired.items() if now - since >= _RETENTION)
        self._emptied = [port for port in overdue if port not in needed]
        for port in self._emptied:
            del self.retired[port]
        return self._emptied

    def pop_free(self) -> int | None:
        return self._free.pop() if self._free else None


def ports_at(selection: Selection, rows: Indices) -> Indices:
    """Return the ports of some of a selection's rows. The result may be `rows` itself."""
    if isinstance(selection, slice):
        return rows + selection.start if selection.start else rows
    return selection[rows]


def block_of(selection: Selection, rows: slice) -> Selection:
    """Return the ports of a run of a selection's rows."""
    if isinstance(selection, slice):
        return slice(selection.start + rows.start, selection.start + rows.stop)
    return selection[rows]


class PortIndex(Part):
    def __init__(self) -> None:
        self._ports: list[Port] = []
        self._by_guid: dict[tuple[int, int | None], int] = {}
        self._by_name: dict[tuple[str, str], int] = {}
        self._retired_ports = RetiredPorts()
        self._conflicting: set[int] = set()  # Ends of links that another link overruled.
        self._other_names: dict[tuple[str, str], int] = {}  # Names that `_ports` does not imply.
        self._previous_holders: dict[tuple[str, str], int] = {}  # Of names, since the last step.
        self._selections: dict[str, tuple[tuple[Port, ...], Selection]] = {}
        self._discovered: dict[str, Topology] = {}
        self._given: dict[str, Topology] = {}
        self._plan: Topology | None = None
        self._plan_names: dict[Port, Port] = {}  # The reported ports that the plan's names mean.
        self._switching: frozenset[tuple[str, str]] = frozenset()
        self._circuit_ports: dict[tuple[str, str], int] = {}
        self.switching: Indices = np.zeros(0, np.intp)  # The same ports, in the latest wiring.
        self._job_hosts: set[str] = set()
        self._busy_hosts: set[str] = set()  # Of the latest jobs.
        self._wiring: Wiring | None = None

    def sync_state(self, codec: StateCodec) -> None:
        ports = codec.rows("ports", Port, self._ports, self._wiring)
        discovered = {
            source: _sync_topology(codec.within(f"seen/{source}"), self._discovered.get(source))
            for source in codec.value("sources", list[str], list(self._discovered))
        }
        plan = _sync_topology(codec.within("plan"), self._plan)
        self._plan_names = codec.pairs("plan_names", Port, Port, self._plan_names)
        self._retired_ports.sync_state(codec)
        if codec.loading:
            self._ports, self._discovered = list(ports), discovered
            self._plan = plan if plan.nodes or plan.links else None
            self._wiring, vacant = None, self._retired_ports.vacant
            for index, port in enumerate(self._ports):
                if index in vacant:
                    continue
                self._by_name[port.node, port.port] = index
                if port.guid is not None:
                    self._by_guid[port.guid, port.number] = index
        self._other_names = codec.pairs("names", tuple[str, str], int, self._other_names)
        self._by_name |= self._other_names

    def find(self, port: Port) -> int:
        """Return a port's index, adding the port if it is new."""
        return self._index(port)

    def get(self, port: Port) -> int | None:
        """Return a port's index without adding it. The plan's name for it will do."""
        if port.guid is not None:
            return self._by_guid.get((port.guid, port.number))
        return self._by_name.get(self._plan_names.get(port, port)[:2])

    def learn_ports(self, ports: Iterable[Port]) -> None:
        """Add ports that no source reads, or bring them back."""
        if self._retired_ports.reactivate([self._index(port) for port in ports]):
            self._wiring = None

    def learn_cabling(self, source: str, topology: Topology, down: Iterable[int] = ()) -> None:
        """Replace a source's cabling. Links that are `down` stay, as a scan cannot see them."""
        if topology is not self._given.get(source):
            self._given[source] = topology
            self._discovered[source] = self._with_down_links(source, topology, set(down))
            for link in topology.links:
                self._index(link.a, rename=True)
                self._index(link.b, rename=True)
            self._wiring = None

    def retire(self, now: float, stale: Bools) -> None:
        """Drop the cabling and ports of sources that are gone. `stale` ports are long unread."""
        for source in self._discovered.keys() - self._given.keys():
            links = self._discovered[source].links
            if all(stale[self._index(port)] for link in links for port in link[:2]):
                del self._discovered[source]
                self._wiring = None
        self._job_hosts = self._busy_hosts | self._job_hosts & self.wiring().node_index.keys()
        alone = self.wiring().peer[: len(stale)] == NO_PEER
        gone = which(stale & alone & ~self.is_read()[: len(stale)])
        if self._retired_ports.update(now, gone.tolist()):
            self._wiring = None

    def release_indices(self, now: float, needed: Iterable[int]) -> Indices:
        """Forget the ports that left long ago and are not `needed`, and return their indices."""
        emptied = self._retired_ports.release_indices(now, self._conflicting.union(needed))
        for index in emptied:
            port = self._ports[index]
            if port.guid is not None:
                self._by_guid.pop((port.guid, port.number), None)
        if gone := set(emptied):
            for name in (*(self._ports[index][:2] for index in gone), *self._other_names):
                if self._by_name.get(name) in gone:
                    del self._by_name[name]
            self._other_names = {x: at for x, at in self._other_names.items() if at not in gone}
        return np.array(emptied, np.intp)

    def learn_plan(
        self, plan: Topology | None, switching: frozenset[tuple[str, str]] = frozenset()
    ) -> None:
        """Take the plan, and its names for the ports whose cross-connects have just changed."""
        if plan is not self._plan or switching != self._switching:
            self._plan, self._switching, self._wiring = plan, switching, None

    def learn_hosts(self, names: Iterable[str]) -> None:
        """Mark the nodes that jobs run on as hosts, even if no topology says so."""
        self._busy_hosts = set(names)
        new = self._busy_hosts - self._job_hosts
        self._job_hosts |= new
        if self._wiring and any(n.role is None and n.name in new for n in self._wiring.nodes):
            self._wiring = None

    def select(self, batch: Batch) -> Selection:
        """Return the indices of a batch's ports: as a slice if possible, which is much faster."""
        if batch.is_quick:  # It says nothing of which ports its source reads.
            return np.fromiter(map(self._index, batch.ports), np.intp, len(batch.ports))
        cached = self._selections.get(batch.source.name)
        if cached and (cached[0] is batch.ports or cached[0] == batch.ports):
            return cached[1]
        indices = np.fromiter(map(self._index_read, batch.ports), np.intp, len(batch.ports))
        self._follow_renames(batch, indices)
        if self._retired_ports.retired and self._retired_ports.reactivate(indices.tolist()):
            self._wiring = None
        selection: Selection = indices
        if indices.size and (np.diff(indices) == 1).all():
            selection = slice(int(indices[0]), int(indices[-1]) + 1)
        self._selections[batch.source.name] = batch.ports, selection
        return selection

    def wiring(self) -> Wiring:
        if self._wiring is None:
            self._wiring = self._build()
        return self._wiring

    def pop_replaced(self, old: Wiring) -> list[tuple[int, int]]:
        """Return the old and the new index for each name in `old` that another port has taken."""
        holders, self._previous_holders = self._previous_holders, {}
        return [
            (index, self._by_name[name])
            for name, index in holders.items()
            if index < len(old) and old.ports[index][:2] == name and self._by_name[name] != index
        ]

    def _with_down_links(self, source: str, topology: Topology, down: set[int]) -> Topology:
        if not down or not (old := self._discovered.get(source)):
            return topology
        cabled = {self._index(port) for link in topology.links for port in link[:2]}
        ends = ((link, {self._index(link.a), self._index(link.b)}) for link in old.links)
        cabled.update(self._circuit_ports.values())  # The plan says where these lead.
        kept = tuple(link for link, both in ends if both & down and not both & cabled)
        names = {port.node for link in kept for port in link[:2]}
        nodes = tuple(node for node in old.nodes if node.name in names)
        return Topology(nodes + topology.nodes, topology.links + kept) if kept else topology

    def _index(self, port: Port, rename: bool = False) -> int:
        name = port.node, port.port
        if port.guid is None:
            index = self._by_name.get(name)
            return self._add(port) if index is None else index
        index, holder = self._by_guid.get((port.guid, port.number)), self._by_name.get(name)
        if holder is not None and holder != index and (rename or index is None):
            self._previous_holders.setdefault(name, holder)
        if index is None:
            index = holder
            if index is None or self._ports[index].guid is not None:
                index = self._add(port)  # A replaced device starts afresh under the old name.
            self._by_guid[port.guid, port.number] = index
            rename = True
        if rename and (self._ports[index] != port or self._by_name.get(name) != index):
            if (old := self._ports[index][:2]) != name and self._by_name.get(old) == index:
                self._other_names[old] = index
            self._ports[index], self._wiring = port, None
        if self._by_name.get(name) != index and (rename or name not in self._by_name):
            self._by_name[name] = self._other_names[name] = index
        return index

    def _index_read(self, port: Port) -> int:
        """Index a port that a source reads. Its type overrules one from a plan or a checkpoint."""
        index = self._index(port)
        if port.guid is not None and self._has_moved(index, port[:2]):
            self._index(port, rename=True)
        if self._ports[index].type is not port.type:
            self._ports[index], self._wiring = self._ports[index]._replace(type=port.type), None
        return index

    def _follow_renames(self, batch: Batch, indices: Indices) -> None:
        """Give a device today's name, unless another source or the cabling has one for it."""
        pairs = zip(batch.ports, indices.tolist(), strict=True)
        renamed = {at: x for x, at in pairs if x.guid is not None and x[:2] != self._ports[at][:2]}
        if renamed:
            others = (x for name, (x, _) in self._selections.items() if name != batch.source.name)
            cabled = (link[:2] for each in self._discovered.values() for link in each.links)
            in_use = {(x.guid, *x[:2]) for ports in (*others, *cabled) for x in ports}
            for index, port in renamed.items():
                if (port.guid, *self._ports[index][:2]) not in in_use:
                    self._index(port, rename=True)

    def _has_moved(self, index: int, name: tuple[str, str]) -> bool:
        """Whether a device was put back or changed slots. A source's own name for it is neither."""
        if self._by_name.get(self._ports[index][:2]) != index:
            return True
        holder = self._ports[at := self._by_name[name]]
        return at != index and holder.guid is not None and holder[:2] == name

    def _add(self, port: Port) -> int:
        name, self._wiring = (port.node, port.port), None
        if (index := self._retired_ports.pop_free()) is None:
            index = len(self._ports)
            self._ports.append(port)
            self._other_names.pop(name, None)
        else:
            # Of two ports with one name, `_ports` implies that the later has it.
            self._ports[index], self._other_names[name] = port, index
        self._by_name[name] = index
        return index

    def _build(self) -> Wiring:
        peers: dict[int, int] = {}
        cables: dict[int, Link] = {}
        # What a source has said since the restart comes before what is only remembered.
        sources = sorted(self._discovered, key=lambda source: source not in self._given)
        seen = [(link, source) for source in sources for link in self._discovered[source].links]
        plan = self._as_reported(self._plan or Topology((), ()), (link for link, _ in seen))
        if self.switching.size:  # Discovery lags behind a new cross-connect.
            stale = set(self.switching.tolist())
            seen = [x for x in seen if stale.isdisjoint(map(self._index, x[0][:2]))]
        is_read = self.is_read()
        if len(self._discovered) > 1:
            # A switch knows a host's port by its interface, and the host by its RDMA device.
            seen.sort(
                key=lambda x: not (is_read[self._index(x[0].a)] and is_read[self._index(x[0].b)])
            )
        overruled: set[int] = set()
        accepted: dict[str, list[int]] = {source: [] for source in sources}
        for link, source in seen:
            if (lead := self._connect(link, link._replace(speed_gbps=None), peers, cables)) is None:
                overruled.update(map(self._index, link[:2]))
            else:
                accepted[source].append(lead)
        # What is seen overrules the plan, which adds its labels wherever the two agree.
        compared = bool(peers and plan.links)
        misplaced = [
            (self._index(link.a), self._index(link.b))
            for link in plan.links
            if self._connect(link, link, peers, cables) is None
        ]
        peer = np.full(len(self._ports), NO_PEER, np.intp)
        peer[list(peers)] = list(peers.values())
        is_read, owners = self.is_read(), list(self._ports)  # The plan may have added ports.
        # A name in the plan got an index of its own if no source had answered yet.
        misnamed = []
        for written, meant in self._plan_names.items():
            if (index := self._by_name.get(written[:2])) is not None and not is_read[index]:
                misnamed.append(index)
                owners[index] = meant
        nodes = self._nodes(owners, plan)
        place = {name: index for index, name in enumerate(nodes)}
        current = [self._by_name.get((p.node, p.port)) == i for i, p in enumerate(self._ports)]
        self._conflicting = overruled.union(*misplaced)
        for port in overruled.union(self._retired_ports.retired, misnamed):
            current[port] &= port in peers or bool(is_read[port])
        circuits = {self._index(x): y.circuit for y in plan.links if y.circuit for x in y[:2]}
        return Wiring(
            ports=tuple(self._ports),
            nodes=tuple(nodes.values()),
            node_of=np.array([place[port.node] for port in owners], np.intp),
            peer=peer,
            current=np.array(current, np.bool_),
            cables=cables,
            misplaced=tuple(misplaced) if compared else None,
            discovered={source: np.array(x, np.intp) for source, x in accepted.items()},
            circuit_ports=dict.fromkeys(self._circuit_ports.values()) | circuits,
        )

    def _as_reported(self, plan: Topology, seen: Iterable[Link]) -> Topology:
        """Rename the plan's ports. Earlier matches count until the sources have answered."""
        read = (self._ports[index] for index in which(self.is_read()).tolist())
        cabled = (self._ports[self._index(port)] for link in seen for port in link[:2])
        earlier = self._plan_names.values()
        self._plan_names = match_ports(plan, [*earlier, *read, *cabled]) if plan.links else {}
        names = self._plan_names
        self._circuit_ports = {x[:2]: self._index(names.get(x, x)) for x in plan.circuit_ports}
        switching = self._switching.intersection(self._circuit_ports)
        self.switching = np.array(sorted(map(self._circuit_ports.__getitem__, switching)), np.intp)
        return with_names(plan, names)

    def is_read(self) -> Bools:
        is_read = np.zeros(len(self._ports), np.bool_)
        for _, selection in self._selections.values():
            is_read[selection] = True
        return is_read

    def _connect(
        self, link: Link, cable: Link, peers: dict[int, int], cables: dict[int, Link]
    ) -> int | None:
        """Add a link and return its lead port, or None if an end already leads elsewhere."""
        a, b = self._index(link.a), self._index(link.b)
        if a == b or peers.get(a, b) != b or peers.get(b, a) != a:
            return None
        peers[a], peers[b] = b, a
        cables[min(a, b)] = cable
        return min(a, b)

    def _nodes(self, ports: list[Port], plan: Topology) -> dict[str, Node]:
        nodes = {port.node: Node(port.node) for port in ports}
        hosts = {port.node for port in ports if port.is_host_device}
        for name in (hosts | self._job_hosts) & nodes.keys():
            nodes[name] = Node(name, Role.HOST)
        for topology in (*self._discovered.values(), plan):
            for node in topology.nodes:
                if old := nodes.get(node.name):
                    role, rack = node.role or old.role, node.rack or old.rack
                    nameless, chassis = node.nameless or old.nameless, node.chassis or old.chassis
                    nodes[node.name] = Node(node.name, role, rack, nameless, chassis)
        return nodes


def _sync_topology(codec: StateCodec, topology: Topology | None) -> Topology:
    nodes, links = (topology.nodes, topology.links) if topology else ((), ())
    return Topology(
        tuple(codec.rows("nodes", Node, nodes, topology)),
        tuple(codec.rows("links", Link, links, topology)),
    )
