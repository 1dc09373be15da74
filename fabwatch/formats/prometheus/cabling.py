"""Names and cables, from infiniband_exporter's and fabwatch's own `_info` series."""

import re
from collections.abc import Iterable, Mapping

from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.ibnetdiscover import (
    AGGREGATION_NODE,
    Cable,
    Device,
    Discovery,
    End,
)
from fabwatch.formats.prometheus.exposition import SeriesKey
from fabwatch.model.topology import Link, Port, Topology, port_from_name

_GUID = re.compile(r"(?:0x)?([0-9a-fA-F]{1,16})")
_NUMBER = re.compile(r"[0-9]{1,3}")
_NOWHERE = (0, 0)


class Cabling:
    """Tracks cables. A down link has no series, so a cable stays until an end is seen elsewhere."""

    def __init__(self, namer: Namer) -> None:
        self._namer = namer
        self._devices: dict[int, Device] = {}
        self._peers: dict[End, End] = {}
        self._counted: set[End] = set()
        self._internal: set[End] = set()
        self._own: dict[Port, Link] = {}
        self._ports: dict[End, Port] = {}
        self.topology = Topology((), ())

    def learn(self, series: Iterable[SeriesKey]) -> None:
        """Update names and cables from the series. A later series overrides an earlier one."""
        for name, labels in series:
            if name == "fabwatch_link_info":
                self._learn_own(dict(labels))
            elif name.startswith("infiniband_"):
                self._learn_infiniband(name, dict(labels))
        devices = {x: y for x, y in self._devices.items() if AGGREGATION_NODE not in y.description}
        cables = {
            end: Cable(far, None, None)
            for end, far in sorted(self._peers.items())
            if end[0] in devices and far[0] in devices
        }
        counted = sorted(end for end in self._counted - self._internal if end[0] in devices)
        named, self._ports = self._namer.name(Discovery(devices, cables), counted)
        own = [link for end, link in sorted(self._own.items()) if end == link.a]
        self.topology = Topology(named.nodes, (*named.links, *own))

    def port(self, labels: Mapping[str, str]) -> Port | None:
        return self._ports.get(_end(labels.get("guid"), labels.get("port", "1")) or _NOWHERE)

    def _learn_infiniband(self, name: str, labels: Mapping[str, str]) -> None:
        is_switch = name.startswith("infiniband_switch_")
        near = _end(labels.get("guid"), labels.get("port", "1"))  # An adapter's rate has no port.
        if not near:
            return
        description = labels.get("switch" if is_switch else "hca")
        if description or near[0] not in self._devices:
            self._devices[near[0]] = Device(description or "", is_switch)
        if AGGREGATION_NODE in f"{self._devices[near[0]].description} {labels.get('uplink')}":
            self._internal.add(near)
        elif far := _end(labels.get("uplink_guid"), labels.get("uplink_port")):
            self._devices[far[0]] = Device(
                labels.get("uplink", ""), labels.get("uplink_type") == "SW"
            )
            for end in (near, far):
                self._peers.pop(self._peers.pop(end, _NOWHERE), None)
            self._peers |= {near: far, far: near}
        elif name.endswith("_total") or (not is_switch and "rate" in name):
            self._counted.add(near)

    def _learn_own(self, labels: Mapping[str, str]) -> None:
        near = own_port(labels)
        far = port_from_name(labels.get("peer_node", ""), labels.get("peer_port", ""))
        if near and far.node and far.port:
            for old in filter(None, (self._own.get(near), self._own.get(far))):
                self._own.pop(old.a, None)
                self._own.pop(old.b, None)
            self._own |= dict.fromkeys((near, far), Link(near, far, cable=labels.get("cable")))


def own_port(labels: Mapping[str, str]) -> Port | None:
    """Return the port of one of fabwatch's own series.

    Prometheus renames `node` to `exported_node` if the scrape has its own, as in Kubernetes.
    """
    node, port = labels.get("exported_node") or labels.get("node"), labels.get("port")
    return port_from_name(node, port) if node and port else None


def _end(guid: str | None, port: str | None) -> End | None:
    digits = _GUID.fullmatch(guid or "")
    if not (digits and int(digits[1], 16) and port and _NUMBER.fullmatch(port)):
        return None
    return int(digits[1], 16), int(port)
