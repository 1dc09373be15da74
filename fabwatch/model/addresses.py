"""Turns the names and addresses in a log line into a node and a port. It never guesses."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabwatch.model.address_table import (
    MAX_LMC,
    MULTICAST_LIDS,
    AddressTable,
    AddressType,
    hashed,
    parse_ip,
    parse_pci,
)
from fabwatch.model.log_line import Endpoint
from fabwatch.model.plan_names import find_port
from fabwatch.model.topology import HostEntry, HostsTable, Port, PortType
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Bools, Counts, Indices, which

PLAN = ""  # The source name of a saved scan's addresses, which any live source overrules.

_MAX_CACHED = 10_000
_LOCAL_BIT = 1 << 57  # IPoIB flips it in a port's GUID, to make the link-local address.
_DEFAULT_PREFIX = 0xFE80 << 48
# "MF0;leaf01:MQM9700/U1", or "MF0;core1:CS7500/L01/U1" for a board of a director.
_SWITCH = re.compile(r"MF\d+;([^:]+):[^/]*(/.*)?")
_INTERFACE = re.compile(r"([a-z]{2,}|(?=\d+/)) ?(\d[\d/:]*)")
_ABBREVIATIONS = {"fh": "fourhundred", "th": "twohundred", "tf": "twentyfive", "eh": "eighthundred"}


class Location(NamedTuple):
    """Indices into a `Wiring`."""

    node: int
    port: int | None = None


@dataclass(frozen=True, eq=False)
class AddressBook:
    """An immutable view of every known address. Its lookups are built on first use."""

    wiring: Wiring
    tables: Mapping[str, AddressTable] = field(default_factory=dict)  # By source.
    hosts: HostsTable = field(default_factory=HostsTable)
    _found: dict[object, Location | None] = field(default_factory=dict, init=False, repr=False)

    def locate(self, endpoint: Endpoint, near: Location | None = None) -> Location | None:
        """Find an endpoint's node, and its port if that is certain.

        `near` is where the line was written, such as the manager's port. It picks the subnet of a
        LID, and is the start of a directed route. An `ip` gives only a node, since a job's sockets
        need not use the adapter that its traffic does. A `gid` gives the port.
        """
        if len(self._found) >= _MAX_CACHED:
            self._found.clear()
        if (found := self._found.get((endpoint, near), ...)) is ...:
            found = self._found[endpoint, near] = self._locate(endpoint, near)
        return found

    def named(self, endpoint: Endpoint, near: Location | None = None) -> Endpoint:
        """Fill in the known names, even of a host that only the hosts table has."""
        node, port = endpoint.node, None
        if found := self.locate(endpoint, near):
            node = self.wiring.nodes[found.node].name
            port = None if found.port is None else self.wiring.ports[found.port].port
        if port is None and (entry := next(self._entries(endpoint), None)):
            if found is None:
                node, port = entry.host, entry.device
            elif self.wiring.find_node(entry.host) == found.node:
                port = entry.device
        return endpoint._replace(node=node or None, port=port or endpoint.port)

    def device_ports(self, node: int, pci: str) -> list[int]:
        """Return the ports of a GPU or an adapter function, with its PCIe link if that is read.

        A bridge's address gives the PCIe link below it.
        """
        own = self._at_pci(node, AddressType.PCI, pci)
        card = self._at_pci(node, AddressType.PCI, pci.partition(".")[0])
        below = self._at_pci(node, AddressType.BRIDGE, pci)
        return sorted({*own, *filter(self.wiring.is_pcie, card + below)})

    def last_hop(self, start: Location, path: tuple[int, ...]) -> int | None:
        """Return the port by which a directed route, such as (1, 35), takes its last step."""
        wiring, port = self.wiring, None
        node: int | None = start.node
        for number in path[1:] if path[:1] == (0,) else path:
            if node is None:
                return None
            if not wiring.is_host[node]:
                port = self._numbered(node, number)
            else:  # No route passes through a host.
                port = start.port if port is None else None
            if port is None:
                return None
            node = None if wiring.peer[port] == NO_PEER else wiring.node_of.item(wiring.peer[port])
        return port

    @cached_property
    def lids(self) -> Indices:
        """Each port's base LID, or 0. A switch's ports share one. On XDR it is one plane's."""
        return self._column(AddressType.LID).astype(np.intp)

    @cached_property
    def port_guids(self) -> Counts:
        """Each port's GUID, or 0. A switch's ports have its node GUID."""
        return self._column(AddressType.GUID)

    @cached_property
    def subnets(self) -> Mapping[str, Bools]:
        """The ports of each source that scans a subnet. LIDs are unique only within one."""
        masks = {}
        for source, table in self.tables.items():
            if table.number.any():
                masks[source] = np.zeros(len(self.wiring), np.bool_)
                masks[source][table.port] = True
        return masks

    @cached_property
    def _live(self) -> list[AddressTable]:
        return [table for source, table in self.tables.items() if source != PLAN]

    @cached_property
    def node_guids(self) -> Counts:
        return np.fromiter((x.guid or 0 for x in self.wiring.ports), np.uint64, len(self.wiring))

    def _column(self, type: AddressType) -> Counts:
        column = np.zeros(len(self.wiring), np.uint64)
        for source in sorted(self.tables, key=lambda x: (x != PLAN, x in self.subnets)):
            table = self.tables[source]
            rows = which(table.type == type)[::-1]  # The first row of a port is written last.
            column[table.port[rows]] = table.value[rows]
        return column

    def _locate(self, endpoint: Endpoint, near: Location | None) -> Location | None:
        """The most lasting clue decides the node. Any clue that agrees may add the port."""
        clues = filter(None, self._clues(endpoint, near))
        if not (first := next(clues, None)) or first.port is not None:
            return first
        if (port := self._port(first.node, endpoint)) is not None:
            return Location(first.node, port)
        return next((x for x in clues if x.node == first.node and x.port is not None), first)

    def _clues(self, endpoint: Endpoint, near: Location | None) -> Iterator[Location | None]:
        port = endpoint.port or ""
        if endpoint.guid:
            yield self._by_guid(endpoint.guid, port)
        if endpoint.node:
            yield self._by_name(endpoint.node, port)
        if endpoint.gid:
            yield self._by_ip(endpoint.gid)
        for text in filter(None, (endpoint.node, endpoint.ip)):
            yield (found := self._by_ip(text)) and Location(found.node)
        for entry in self._entries(endpoint):
            if (node := self.wiring.find_node(entry.host)) is not None:
                yield Location(node, self._named(node, entry.device) if entry.device else None)
        if endpoint.ip and not parse_ip(endpoint.ip):
            yield self._by_name(endpoint.ip, "")
        # With a GUID that is not known, the LID's known holder is some other device.
        if endpoint.lid and not endpoint.guid:
            yield self._by_lid(endpoint.lid, port, near)
        last = self.last_hop(near, endpoint.path) if near and endpoint.path else None
        if last is not None and self.wiring.peer[last] != NO_PEER:
            yield Location(self.wiring.node_of.item(self.wiring.peer[last]))

    def _entries(self, endpoint: Endpoint) -> Iterator[HostEntry]:
        if endpoint.guid and endpoint.guid in self.hosts:
            yield self.hosts[endpoint.guid]
        for text, is_gid in ((endpoint.gid, True), (endpoint.ip, False), (endpoint.node, False)):
            if address := parse_ip(text or ""):
                by_guid = map(self.hosts.get, _guids_in(int(address)))
                for entry in filter(None, (self.hosts.addresses.get(address), *by_guid)):
                    yield entry if is_gid else HostEntry(entry.host)

    def _by_name(self, name: str, port: str) -> Location | None:
        """Find a node by its name or its description."""
        name, wiring = " ".join(name.split()), self.wiring
        if switch := _SWITCH.fullmatch(name):
            names = switch[1] + (switch[2] or ""), switch_name(name), switch[1]
            found = map(wiring.find_node, names)
            return next((Location(x) for x in found if x is not None), None)
        host, _, device = name.partition(" ")
        if name in wiring.node_index or not device:
            return None if (node := wiring.find_node(name)) is None else Location(node)
        if (node := wiring.find_node(host)) is None or not wiring.is_host[node]:
            return None
        return Location(node, self._named(node, f"{device}/{port}" if port.isdecimal() else device))

    def _by_ip(self, text: str) -> Location | None:
        if not (address := parse_ip(text)):
            return None
        if ports := self._ports(x.find(AddressType.IP, hashed(address.packed)) for x in self._live):
            return self._one(ports)
        return next(filter(None, (self._by_guid(x, "") for x in _guids_in(int(address)))), None)

    def _by_guid(self, guid: int, port: str) -> Location | None:
        if not 0 < guid < 2**64:
            return None
        rows = AddressTable.join([x.find(AddressType.GUID, guid) for x in self.tables.values()])
        if (found := self._among(rows, port)) and (found.port is not None or rows.number.any()):
            return found
        ports = which((self.node_guids == np.uint64(guid)) & self.wiring.current).tolist()
        if not (found := self._one(ports)) or not self.wiring.is_host[found.node]:
            return found and Location(found.node)
        if port.isdecimal():
            ports = [x for x in ports if str(self.wiring.ports[x].number) == port]
        return self._one(ports) or Location(found.node)

    def _by_lid(self, lid: int, port: str, near: Location | None) -> Location | None:
        if not 0 < lid < MULTICAST_LIDS:
            return None
        found = {}
        for source, table in self.tables.items():
            rows = table.find(AddressType.LID, max(lid - 2**MAX_LMC, 0) + 1, lid)
            held = lid - rows.value.astype(np.intp) < 1 << rows.lmc.astype(np.intp)
            found[source] = rows[held & self._in_subnet(rows.port, near)]
        saved = found.pop(PLAN, None)
        rows = AddressTable.join(list(found.values()))
        if not rows and saved:
            rows = saved[~self._has_live_lid[saved.port]]
        # A host that went silent still claims a LID that a scan now shows elsewhere.
        for source in found.keys() & self.subnets.keys():
            if found[source]:
                is_confirmed = np.isin(rows.port, found[source].port)
                rows = rows[is_confirmed | ~self.subnets[source][rows.port]]
        return self._among(rows, port)

    @cached_property
    def _has_live_lid(self) -> Bools:
        known = np.zeros(len(self.wiring), np.bool_)
        for table in self._live:
            known[table.port[table.type == AddressType.LID]] = True
        return known

    def _in_subnet(self, ports: NDArray[np.int32], near: Location | None) -> Bools:
        """Rule out the ports that only a scan of another subnet has."""
        ours, theirs = np.zeros((2, len(ports)), np.bool_)
        if near is None:
            return ~theirs
        own = self.wiring.ports_of(near.node) if near.port is None else [near.port]
        is_ours = {source: mask[own].any() for source, mask in self.subnets.items()}
        for source, mask in self.subnets.items() if any(is_ours.values()) else ():
            (ours if is_ours[source] else theirs)[mask[ports]] = True
        possible: Bools = ours if ours.any() else ~theirs
        return possible

    def _among(self, rows: AddressTable, port: str) -> Location | None:
        """Pick from the rows of one address: an adapter's port, or all those of a switch chip."""
        found = self._one(self._ports([rows]))
        if not found or not rows.number.any():
            return found
        numbered = rows[rows.number.astype(str) == port]
        return self._one(self._ports([numbered])) or Location(found.node)

    def _ports(self, tables: Iterable[AddressTable]) -> list[int]:
        ports = {port for table in tables for port in table.port.tolist()}
        return sorted(port for port in ports if self.wiring.current[port])

    def _one(self, ports: list[int]) -> Location | None:
        if len(nodes := set(self.wiring.node_of[ports].tolist())) != 1:
            return None
        return Location(nodes.pop(), ports[0] if len(ports) == 1 else None)

    def _port(self, node: int, endpoint: Endpoint) -> int | None:
        ports, name = self.wiring.ports, endpoint.port
        if name and (port := self._named(node, name)) is not None:
            return port
        pci, is_pcie = endpoint.pci or "", self.wiring.is_pcie
        found = [x for x in self._at_pci(node, AddressType.PCI, pci) if not is_pcie(x)]
        found += filter(is_pcie, self._at_pci(node, AddressType.BRIDGE, pci))
        if any(ports[x].type is PortType.NVLINK for x in found):
            found = [x for x in found if ports[x].port.rpartition("/")[2] == name]
        elif name and (number := re.search(r"(?:^|[:/])(\d+)$", name)):
            found = [x for x in found if str(ports[x].number or 1) == number[1]]
        return found[0] if len(found) == 1 else None

    def _at_pci(self, node: int, type: AddressType, pci: str) -> list[int]:
        span = parse_pci(pci)
        return self._on_node(node, type, span[0], span[-1]) if span else []

    def _on_node(self, node: int, type: AddressType, first: int, last: int) -> list[int]:
        rows = (table.find(type, first, last) for table in self._live)
        return self._ports(x[self.wiring.node_of[x.port] == node] for x in rows)

    def _numbered(self, node: int, number: int) -> int | None:
        ports = self.wiring.ports
        own: list[int] = self.wiring.ports_of(node).tolist()
        return next((x for x in own if ports[x].port == str(number)), None)

    def _named(self, node: int, name: str) -> int | None:
        wiring = self.wiring
        own: dict[Port, int] = {wiring.ports[x]: x for x in wiring.ports_of(node).tolist()}
        if exact := [index for port, index in own.items() if port.port == name]:
            return exact[0]
        if wiring.is_host[node]:
            key = hashed(name.replace(":", "/").removesuffix("/1").encode(errors="replace"))
            if found := self._on_node(node, AddressType.NAME, key, key):
                return found[0] if len(found) == 1 else None
        elif name.isdecimal() and any(port.number for port in own):
            return None  # It is a port's number, though another port's label may read the same.
        if port := find_port(name, own):
            return own[port]
        found = [x for port, x in own.items() if _abbreviates(name, port.port)]
        return found[0] if len(found) == 1 and not wiring.is_host[node] else None


def switch_name(description: str) -> str:
    """Return the name in a managed switch's description. Any other stays as it is."""
    switch = _SWITCH.fullmatch(description)
    return switch[1] + (switch[2] or "").removesuffix("/U1") if switch else description


def _guids_in(address: int) -> tuple[int, ...]:
    """Return the GUIDs that an address may be made from. A subnet may have its own prefix."""
    prefix, guid = divmod(address, 2**64)
    if prefix == _DEFAULT_PREFIX:
        return guid, guid ^ _LOCAL_BIT
    return (guid,) if prefix and guid >> 32 else ()


def _abbreviates(one: str, other: str) -> bool:
    """Whether two names are of one interface, as 0/0/8, Hu0/0/8 and HundredGigE0/0/8 are."""
    a, b = _INTERFACE.fullmatch(one.lower()), _INTERFACE.fullmatch(other.lower())
    if not (a and b and a[2] == b[2]):
        return False
    short, long = sorted((a[1], b[1]), key=len)
    return long.startswith(_ABBREVIATIONS.get(short, short))
