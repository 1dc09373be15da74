"""Names for InfiniBand nodes and ports, from descriptions that repeat, change and mislead."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator

from fabwatch.formats.infiniband.ibnetdiscover import Discovery, End
from fabwatch.formats.infiniband.panel import MANAGED_SWITCH, chassis_names, panel_labels
from fabwatch.formats.infiniband.planes import find_planes, internal_ends, switch_chips
from fabwatch.model.address_table import AddressTable
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import (
    HostEntry,
    Link,
    Node,
    Port,
    PortType,
    Role,
    Topology,
    adapter_port_name,
)
from fabwatch.util.errors import ParseError
from fabwatch.util.hostnames import short_host

_FACTORY = re.compile(r"Mellanox Technologies|ConnectX|^MT\d{4}|^(localhost|\(none\))(\W|$)|^$")
_AS_SHIPPED = re.compile(r"MT\d+ .*Mellanox Technologies")
_ENTRY = re.compile(r'(0[xX][0-9a-fA-F]{1,16})(?:\s++(?:"([^"]*)"|([^#"]*+)))?\s*+(?:#.*)?')


def _compile(text: object) -> object:
    if not isinstance(text, str):
        return text
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    if "host" not in pattern.groupindex:
        raise ValueError(r"it needs a group named host, as in '(?P<host>gpu\d+)'")
    if unknown := sorted(pattern.groupindex.keys() - {"host", "device"}):
        raise ValueError(f"unknown group {unknown[0]!r}; the groups are host and device")
    return pattern


HostPattern = Annotated[re.Pattern[str], BeforeValidator(_compile)]


class _Name(NamedTuple):
    node: str
    device: str = ""  # Empty for a switch.
    real: bool = True
    rack: str | None = None


class Namer:
    """Names nodes from the hosts table, or else the name map, the pattern or the description."""

    def __init__(
        self,
        name_map: Mapping[int, str] | None = None,
        hosts: Mapping[int, HostEntry] | None = None,
        pattern: re.Pattern[str] | None = None,
    ) -> None:
        self._name_map, self.hosts, self._pattern = name_map or {}, hosts or {}, pattern
        self._last_real: dict[int, _Name] = {}

    def sync_state(self, codec: StateCodec) -> None:
        self._last_real = codec.pairs("names", int, _Name, self._last_real)

    def name(
        self, found: Discovery, uncabled: Iterable[End] = ()
    ) -> tuple[Topology, dict[End, Port]]:
        """Name every node and port. A device without a GUID is keyed by its negated LID.

        The planes of an XDR port all get the same `Port`, and their switch's chips the same node.
        """
        chips = switch_chips(found)
        first_chip = {guid: next(filter(None, guids)) for guid, guids in chips.items()}
        devices = {x: y for x, y in found.devices.items() if first_chip.get(x, x) == x}
        listed = {
            end[0]: self.hosts[guid] for end, guid in found.port_guids.items() if guid in self.hosts
        }
        names = {}
        for guid, device in devices.items():
            if device.is_switch:
                name = _switch_name(self._name_map.get(guid, device.description))
            else:
                name = self._adapter(
                    guid, device.description, self.hosts.get(guid, listed.get(guid))
                )
            # An adapter shows its factory name for as long as its host is booting.
            names[guid] = name if name.real else self._last_real.get(guid, name)
        self._last_real = {guid: name for guid, name in names.items() if name.real}

        unique, chassis = _node_names(names), chassis_names(devices)
        nodes, ports, internal = {}, {}, internal_ends(found, chips)
        ends = [end for end in dict.fromkeys((*found.cables, *uncabled)) if end not in internal]
        for guid in dict.fromkeys((*(first_chip.get(guid, guid) for guid, _ in ends), *names)):
            name, node = names[guid], unique[guid]
            role = Role.HOST if name.device else Role.SWITCH
            # No scheduler knows a host by a name with a GUID in it.
            nameless = role is Role.HOST and node != name.node
            nodes[node] = Node(node, role, name.rack, nameless, chassis.get(guid))
        labels, planes = panel_labels(found, ends), find_planes(found, ends)
        for end, plane in planes.items():
            # An adapter's label would be that of one plane.
            if (label := labels.pop(end, None)) and found.devices[end[0]].is_switch:
                labels[plane.port] = label
        for end in ends:
            guid, number = whole = planes[end].port if end in planes else end
            owner = first_chip.get(guid, guid)
            adapter = names[owner].device
            port = adapter_port_name(adapter, number) if adapter else str(number)
            if owner != guid:  # The second half of a split XDR port.
                port += f"/{chips[guid].index(guid) + 1}"
            port_type = PortType.ADAPTER if adapter else PortType.NETWORK
            known = guid if guid >= 0 else None
            ports[end] = Port(unique[owner], port, known, number, labels.get(whole), port_type)
        links: dict[object, Link] = {}
        crossed = {end for end, plane in planes.items() if plane.is_crossed}
        mixed = {ports[end] for end in crossed}
        for end, (far, _, gbps) in found.cables.items():
            if end < far and end not in internal and crossed.isdisjoint((end, far)):
                key: object = end
                if end in planes:  # Its speed is known only if every plane's chip was seen.
                    key = frozenset((ports[end], ports[far]))
                    is_seen = None not in (*chips.get(end[0], ()), *chips.get(far[0], ()))
                    is_seen &= mixed.isdisjoint((ports[end], ports[far]))
                    others = links[key].speed_gbps if key in links else 0
                    gbps = gbps + others if is_seen and gbps and others is not None else None
                links[key] = Link(ports[end], ports[far], gbps)
        addressed = _addresses(found, list(ports)), tuple(ports.values())
        return Topology(tuple(nodes.values()), tuple(links.values()), (), *addressed), ports

    def possible_names(self, description: str) -> tuple[str, str]:
        """Return the names that a description would give a switch and a host, without any GUID."""
        return _switch_name(description).node, self._adapter(0, description, None).node

    def adapter_port(self, guid: int, description: str) -> Port:
        """Name an adapter's first port, for a source that lists no cables."""
        name = self._adapter(guid, description, None)
        return Port(name.node, name.device, guid, type=PortType.ADAPTER)

    def _adapter(self, guid: int, description: str, entry: HostEntry | None) -> _Name:
        name = self._by_pattern(description) or _adapter_name(description)
        if guid in self._name_map:
            mapped = _adapter_name(self._name_map[guid])
            name = mapped._replace(device=mapped.device or name.device)
        if entry:
            name = _Name(entry.host, entry.device or name.device, rack=entry.rack)
        # With no device name, the GUID keeps a host's adapters apart.
        return name._replace(device=name.device or (_tag(guid) if name.real else "hca"))

    def _by_pattern(self, description: str) -> _Name | None:
        text = " ".join(description.split())
        match = self._pattern.search(text) if self._pattern else None
        # A loose pattern must not make one host of every adapter with a factory name.
        if not match or _AS_SHIPPED.fullmatch(text) or _FACTORY.search(match["host"] or ""):
            return None
        device = match.groupdict().get("device") or text[match.end("host") :].partition(" ")[2]
        return _Name(short_host(match["host"]), device)


def switch_names(descriptions: Mapping[int, str]) -> dict[int, str]:
    """Name switches by GUID, for a source that lists no cables."""
    return _node_names({guid: _switch_name(text) for guid, text in descriptions.items()})


def _addresses(found: Discovery, ends: list[End]) -> AddressTable:
    switches = {guid for guid, device in found.devices.items() if device.is_switch}
    return AddressTable.from_subnet(
        [found.port_guids.get(end, max(end[0], 0)) for end in ends],
        [found.lid(end) for end in ends],
        [found.lmcs.get((end[0], 0) if end[0] in switches else end, 0) for end in ends],
        [number if guid in switches and number < 256 else 0 for guid, number in ends],
    )


def _tag(guid: int) -> str:
    return f"{guid:016x}" if guid >= 0 else f"lid{-guid}"


def _node_names(names: Mapping[int, _Name]) -> dict[int, str]:
    uses = Counter((name.node, name.device) for name in names.values())
    return {
        guid: f"{name.node}-{_tag(guid)}"
        if uses[name.node, name.device] > 1 or (name.device and not name.real)
        else name.node
        for guid, name in names.items()
    }


def _switch_name(description: str) -> _Name:
    text = " ".join(description.split())
    if managed := MANAGED_SWITCH.fullmatch(text):
        return _Name(managed[1] + (managed[2] or managed[3] or ""))
    return _Name(text or "switch", real=not _FACTORY.search(text))


def _adapter_name(description: str) -> _Name:
    text = " ".join(description.split())
    host, _, device = text.partition(" ")
    if not _FACTORY.search(text):
        return _Name(short_host(host), device)
    if host.startswith("localhost"):
        return _Name("localhost", device, real=False)
    return _Name(text or "adapter", real=False)


def parse_node_name_map(text: str) -> dict[int, str]:
    names = {}
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip()
        if line and not line.startswith("#"):
            match = _ENTRY.fullmatch(line)
            if not match:
                raise ParseError(f'expected 0xGUID "name", got {line[:80]!r}', number)
            if name := (match[2] or match[3] or "").strip():
                names[int(match[1], 16)] = name
    return names
