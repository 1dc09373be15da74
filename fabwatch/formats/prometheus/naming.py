"""Names the hosts, ports and cables in exporters' series, and in fabwatch's own."""

import re
from collections import defaultdict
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
from fabwatch.formats.prometheus.meanings import NVLINK_ENDING, Kind
from fabwatch.formats.targets import host_of
from fabwatch.model.topology import (
    Link,
    Port,
    PortType,
    Topology,
    adapter_port_name,
    port_from_name,
)
from fabwatch.util.hostnames import short_host

ALL_LINKS = "/links"

_PORT_TYPES = {"rdma": PortType.ADAPTER, "nvlink": PortType.NVLINK, "pcie": PortType.PCIE}
# Twelve hexadecimal digits are a container's id.
_NOT_A_HOST = re.compile(r"^(localhost|\(none\)|[0-9a-f]{12})$|exporter")
# Interfaces with no cable of their own. IPoIB's only repeats the RDMA port.
_VIRTUAL = re.compile(
    r"lo$|ib[\dops]|veth|docker|br[-\d_]|virbr|vnet|cali|cni|flannel|cilium|lxc|kube-|nodelocal"
    r"|tun|tap|vxlan|genev|gre|erspan|sit\d|ip6|ip_vti|ifb|bond|team|dummy|ovs-|wg\d|usb|enx|vlan"
    r"|podman|tailscale|idrac|.*\.\d+$|en.*v\d+$"
)
# The `hca_type` of an mlx5 virtual function, which is its PCI device number in decimal.
_VIRTUAL_FUNCTIONS = {f"MT{x}" for x in (0x1014, 0x1016, 0x1018, 0x101A, 0x101C, 0x101E, 0xA2D3)}
_NUMBER = re.compile(r"[0-9]{1,3}")
_GUID = re.compile(r"(?:0x)?([0-9a-fA-F]{1,16})")
_NOWHERE = (0, 0)


class HostNames:
    """Names each scraped host by the name that it reports, or else by its address."""

    def __init__(self, adapters: Mapping[str, str]) -> None:
        self._adapters = adapters
        self._stated: dict[str, str] = {}  # Kept, since one scrape can lack it.
        self._by_address: dict[str, set[str]] = {}
        self._rdma: set[tuple[str, str]] = set()
        self._virtual: set[tuple[str, str]] = set()

    def learn(self, series: Iterable[tuple[str, SeriesKey]]) -> None:
        virtual, has_physical = set[tuple[str, str]](), set[str]()
        for instance, (name, labels) in series:
            if name == "node_uname_info" or name.startswith("DCGM_"):
                self._stated |= {instance: stated} if (stated := _stated(dict(labels))) else {}
            elif name == "node_infiniband_physical_state_id":
                device = dict(labels).get("device", "")
                self._rdma |= {(instance, device)} if device.startswith("roce") else set()
            elif name == "node_infiniband_info":
                if dict(labels).get("hca_type") in _VIRTUAL_FUNCTIONS:
                    virtual.add((instance, dict(labels).get("device", "")))
                else:
                    has_physical.add(instance)
        # Virtual functions come and go with their pods, so they are skipped unless a host has
        # nothing else, as in a virtual machine.
        self._virtual = {each for each in virtual if each[0] in has_physical}
        self._by_address = defaultdict(set)
        for instance, stated in self._stated.items():
            self._by_address[host_of(instance)].add(stated)

    def host(self, instance: str) -> str:
        if stated := self._stated.get(instance):
            return stated
        address = host_of(instance)
        beside = self._by_address.get(address, set())
        return min(beside) if len(beside) == 1 else address

    def port(self, kind: Kind, instance: str, name: str, labels: Mapping[str, str]) -> Port | None:
        if not (port := self._port_name(kind, instance, name, labels)):
            return None
        if kind == "netdev":  # These series do not say whether an interface is an adapter's.
            return port_from_name(self.host(instance), port)
        return Port(self.host(instance), port, type=_PORT_TYPES[kind])

    def _port_name(
        self, kind: Kind, instance: str, name: str, labels: Mapping[str, str]
    ) -> str | None:
        device, number = labels.get("device"), labels.get("port", "1")
        if kind == "rdma":
            is_port = _NUMBER.fullmatch(number) and (instance, device) not in self._virtual
            return adapter_port_name(device, int(number)) if device and is_port else None
        if kind == "netdev":
            return self._interface(instance, device) if device else None
        gpu = f"gpu{labels['gpu']}" if _NUMBER.fullmatch(labels.get("gpu", "")) else None
        if kind == "pcie":
            return gpu and f"{gpu}/pcie"
        ending = NVLINK_ENDING.search(name)
        link = labels.get("nvlink") or (ending and ending[1])
        owner = labels.get("nvswitch") if "NVSWITCH" in name else gpu
        return owner and (f"{owner}/link{link}" if link else owner + ALL_LINKS)

    def _interface(self, instance: str, device: str) -> str | None:
        if device in self._adapters:
            return self._adapters[device]
        if _VIRTUAL.match(device):
            return None
        # udev names both after the slot: enp24s0f0np0 is rocep24s0f0.
        twin = re.sub(r"^en(\w+?)(?:np\d+)?$", r"roce\1", device)
        return twin if (instance, twin) in self._rdma else device


def _stated(labels: Mapping[str, str]) -> str | None:
    name = short_host(
        labels.get("nodename") or labels.get("Hostname") or labels.get("hostname", "")
    )
    return None if _NOT_A_HOST.search(name) else name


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
