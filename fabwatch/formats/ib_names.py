"""Names for InfiniBand nodes and ports, from descriptions that repeat, change and mislead."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from fabwatch.formats.ibnetdiscover import Discovery, End
from fabwatch.model.topology import HostEntry, Link, Node, Port, Role, Topology, adapter_port_name

# "MF0;leaf01:MQM9700/U1", or "MF0;core1:CS7500/L01/U1" for a board of a director.
_MANAGED_SWITCH = re.compile(r"MF\d+;([^:]+):[^/]*(?:(/[LS]\d+/U\d+)|/.*)?")
_FACTORY = re.compile(r"Mellanox Technologies|ConnectX|^MT\d{4}|^(localhost|\(none\))(\W|$)|^$")
_ADDRESS = re.compile(r"[\d.]+")


class _Name(NamedTuple):
    node: str
    device: str = ""  # Empty for a switch.
    real: bool = True
    rack: str | None = None


class Namer:
    """The hosts table comes first, then the node name map, then a node's own description."""

    def __init__(
        self,
        name_map: Mapping[int, str] | None = None,
        hosts: Mapping[int, HostEntry] | None = None,
    ) -> None:
        self._name_map, self._hosts = name_map or {}, hosts or {}
        self._last_real: dict[int, _Name] = {}

    def name(self, found: Discovery) -> tuple[Topology, dict[End, Port]]:
        listed = {
            end[0]: self._hosts[guid]
            for end, guid in found.port_guids.items()
            if guid in self._hosts
        }
        names = {}
        for guid, device in found.devices.items():
            if device.is_switch:
                name = _switch_name(self._name_map.get(guid, device.description))
            else:
                name = self._adapter(
                    guid, device.description, self._hosts.get(guid, listed.get(guid))
                )
            # An adapter shows its factory name for as long as its host is booting.
            names[guid] = name if name.real else self._last_real.get(guid, name)
        self._last_real = {guid: name for guid, name in names.items() if name.real}

        uses = Counter((name.node, name.device) for name in names.values())
        nodes, ports = {}, {}
        for end in found.cables:
            guid, number = end
            name = names[guid]
            node = name.node
            if uses[name.node, name.device] > 1 or (name.device and not name.real):
                node = f"{node}-{guid:016x}"
            nodes[node] = Node(node, Role.HOST if name.device else Role.SWITCH, name.rack)
            port = adapter_port_name(name.device, number) if name.device else str(number)
            ports[end] = Port(node, port, guid, number)
        links = (
            Link(ports[end], ports[cable.far], cable.speed_gbps)
            for end, cable in found.cables.items()
            if end < cable.far
        )
        return Topology(tuple(nodes.values()), tuple(links)), ports

    def _adapter(self, guid: int, description: str, entry: HostEntry | None) -> _Name:
        name = _adapter_name(description)
        if guid in self._name_map:
            mapped = _adapter_name(self._name_map[guid])
            name = mapped._replace(device=mapped.device or name.device)
        if entry:
            name = _Name(entry.host, entry.device or name.device, rack=entry.rack)
        # With no device name, the GUID keeps a host's adapters apart.
        return name._replace(device=name.device or (f"{guid:016x}" if name.real else "hca"))


def short_host(name: str) -> str:
    return name if _ADDRESS.fullmatch(name) else name.partition(".")[0] or name


def _switch_name(description: str) -> _Name:
    text = " ".join(description.split())
    if managed := _MANAGED_SWITCH.fullmatch(text):
        return _Name(managed[1] + (managed[2] or ""))
    return _Name(text or "switch", real=not _FACTORY.search(text))


def _adapter_name(description: str) -> _Name:
    text = " ".join(description.split())
    host, _, device = text.partition(" ")
    if not _FACTORY.search(text):
        return _Name(short_host(host), device)
    if host.startswith("localhost"):
        return _Name("localhost", device, real=False)
    return _Name(text or "adapter", real=False)
