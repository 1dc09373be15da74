"""Ports, nodes and the cables between them."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from ipaddress import IPv6Address
from typing import Annotated, NamedTuple, NotRequired, cast

from typing_extensions import TypedDict

from fabwatch.model.address_table import NO_ADDRESSES, AddressTable
from fabwatch.model.json_types import Doc, SchemaOf


class Role(StrEnum):
    HOST = "host"
    SWITCH = "switch"


class Tier(StrEnum):
    SCALE_UP = "scale-up"
    SCALE_OUT = "scale-out"
    SCALE_ACROSS = "scale-across"
    FRONT_END = "front-end"


class PortType(StrEnum):
    """The sort of link that a port has, as its source states it."""

    NETWORK = "network"  # A switch's port, or any interface that is not known to be an adapter's.
    ADAPTER = "adapter"  # The network port of a host's adapter.
    NVLINK = "nvlink"
    PCIE = "pcie"


class Medium(StrEnum):
    COPPER = "copper"
    OPTICAL = "optical"
    COHERENT = "coherent"


class ModuleJson(TypedDict, total=False):
    vendor: str
    part: str
    serial: str
    medium: Annotated[str, SchemaOf(Medium)]
    firmware: str
    length_m: Annotated[float, Doc("Of the cable. It is not a transceiver's reach.")]
    made: Annotated[str, Doc("The month of manufacture, as in 2025-03.")]


class DetailsJson(TypedDict, total=False):
    module: ModuleJson
    down_reason: str
    gpu: str
    rack: str
    firmware: Annotated[str, Doc("Of its adapter or switch.")]


class PortJson(DetailsJson):
    node: str
    port: str
    guid: NotRequired[str]
    label: NotRequired[Annotated[str, Doc("On the front panel, where that differs from `port`.")]]


class CableJson(TypedDict):
    a: PortJson
    b: Annotated[PortJson | None, Doc("Null where the far end is unknown.")]
    speed_gbps: float | None
    tier: NotRequired[Annotated[str, SchemaOf(Tier)]]
    medium: NotRequired[Annotated[str, SchemaOf(Medium)]]
    cable: NotRequired[str]
    circuit: NotRequired[Annotated[str, Doc("The circuit switch and its ports, in words.")]]


class Port(NamedTuple):
    node: str
    port: str
    guid: int | None = None  # The node GUID. With `number` it is the identity, since names change.
    number: int | None = None
    label: str | None = None  # On the front panel, where that differs from `port`.
    type: PortType = PortType.NETWORK

    def __str__(self) -> str:
        return f"{self.node}:{self.port}"

    @property
    def identity(self) -> str:
        return str(self) if self.guid is None else f"{self.guid:#018x}:{self.number}"

    @property
    def is_host_device(self) -> bool:
        """Whether it belongs to an adapter or a GPU, which only a host has."""
        return self.type is not PortType.NETWORK

    def to_json(self) -> PortJson:
        port: PortJson = {"node": self.node, "port": self.port}
        if self.guid is not None:
            port["guid"] = f"{self.guid:#018x}"
        if self.label:
            port["label"] = self.label
        return port


_CONVENTIONAL_NAMES = re.compile(
    r"(?P<nvlink>gpu\d+/link(s|\d+)$)"
    r"|(?P<pcie>.+/pcie$)"
    r"|(?P<adapter>(?i:mlx\d|ib[\dops]|roce|bnxt_re|irdma|hfi1|efa|rdma|hca-|nic\d|eth\d+$"
    r"|ionic|cxi\d|hsn\d|mt\d+_pci|(?:[\da-f]{4}:)?[\da-f]{2}:[\da-f]{2}\.\d$"
    r"|en[osp]\d|gpu\d+/))"
)


def port_from_name(node: str, name: str) -> Port:
    """Make a port whose type is guessed from its name. Only for formats that state no type."""
    match = _CONVENTIONAL_NAMES.match(name)
    return Port(node, name, type=PortType(match.lastgroup or "") if match else PortType.NETWORK)


def link_name(ends: Iterable[Port]) -> str:
    return " ↔ ".join(map(str, ends))


def link_key(ends: Iterable[Port]) -> str:
    """Identify a link by its ends, in either order. These keys are stored."""
    return " ".join(sorted(port.identity for port in ends))


class Module(NamedTuple):
    """What is plugged into a port: a transceiver, or one end of a cable."""

    vendor: str | None = None
    part: str | None = None
    serial: str | None = None
    medium: Medium | None = None
    firmware: str | None = None
    length_m: float | None = None  # Of the cable. It is not a transceiver's reach.
    made: str | None = None  # The month of manufacture, as in 2025-03.

    @property
    def has_serial(self) -> bool:
        """Whether its serial is more than "N/A" or zeros."""
        return bool(self.serial and re.search("[1-9]", self.serial))

    def over(self, other: "Module") -> "Module":
        """Take from `other` the facts that this one lacks."""
        own = self._replace(serial=None) if other.has_serial and not self.has_serial else self
        return Module._make(x or y for x, y in zip(own, other, strict=True))

    def is_same(self, other: "Module") -> bool | None:
        """Compare by serial, or else by part. None if neither settles it."""
        if self.has_serial and other.has_serial:
            return _plain(self.serial) == _plain(other.serial)
        short, long = sorted((_plain(self.part), _plain(other.part)), key=len)
        return None if long.startswith(short) else False  # A part may have a revision after it.

    def to_json(self) -> ModuleJson:
        return cast(ModuleJson, {name: x for name, x in self._asdict().items() if x})


def _plain(text: str | None) -> str:
    """Drop what people and spreadsheets do not keep: case, punctuation and leading zeros."""
    return re.sub(r"[\W_]", "", (text or "").lower()).lstrip("0")


class Details(NamedTuple):
    """What a source knows of a port besides its readings. None keeps the earlier value."""

    module: Module | None = None
    down_reason: str | None = None  # Why its link last went down, in the device's words.
    gpu: str | None = None  # The GPU that an adapter serves.
    rack: str | None = None
    firmware: str | None = None  # Of its adapter or switch.

    def over(self, older: "Details") -> "Details":
        new, old = self.module, older.module
        if new and old:
            unsettled = not (new.serial and old.serial) or new.serial == old.serial
            same = new.is_same(old)
            new = new.over(old) if same or (same is None and unsettled) else new
        return Details(
            new or old,
            self.down_reason or older.down_reason,
            self.gpu or older.gpu,
            self.rack or older.rack,
            self.firmware or older.firmware,
        )

    def to_json(self) -> DetailsJson:
        if not any(self):
            return {}
        known = self._asdict() | {"module": self.module and self.module.to_json()}
        return cast(DetailsJson, {name: value for name, value in known.items() if value})


NO_DETAILS = Details()


class Node(NamedTuple):
    name: str
    role: Role | None = None
    rack: str | None = None
    nameless: bool = False  # An adapter that nothing ties to a host.
    chassis: str | None = None  # The director switch that it is a board of.


class Circuit(NamedTuple):
    """A cross-connect of an optical circuit switch. The switch passes light and sees no frames."""

    switch: str
    port_a: str
    port_b: str
    start: float | None = None
    end: float | None = None

    def __str__(self) -> str:
        return f"ports {self.port_a} and {self.port_b} of circuit switch {self.switch}"

    @property
    def span(self) -> tuple[float, float]:
        return self.start or -math.inf, self.end or math.inf


class Link(NamedTuple):
    a: Port
    b: Port
    speed_gbps: float | None = None  # As planned in a plan, as trained in a discovery.
    tier: Tier | None = None
    medium: Medium | None = None
    cable: str | None = None
    circuit: Circuit | None = None
    module: Module | None = None  # As the cable list has it.
    installed: float | None = None

    def to_json(self) -> CableJson:
        known = {"tier": self.tier, "medium": self.medium, "cable": self.cable}
        known["circuit"] = self.circuit and str(self.circuit)
        ends = {"a": self.a.to_json(), "b": self.b.to_json(), "speed_gbps": self.speed_gbps}
        return cast(CableJson, ends | {name: x for name, x in known.items() if x is not None})


@dataclass(frozen=True, slots=True)
class Topology:
    """Nodes and cables, each listed once. A source returns the same object until one changes."""

    nodes: tuple[Node, ...]
    links: tuple[Link, ...]
    circuit_ports: tuple[Port, ...] = ()  # Those with a fibre to a circuit switch, in use or not.
    # The LIDs and GUIDs that a scan shows. The table's ports are positions in `addressed`.
    addresses: AddressTable = field(default_factory=lambda: NO_ADDRESSES, compare=False, repr=False)
    addressed: tuple[Port, ...] = field(default=(), compare=False, repr=False)

    def with_addresses(self, lids: Mapping[Port, int], guids: Mapping[Port, int]) -> "Topology":
        """Add the LIDs and port GUIDs of saved output."""
        ports = tuple(dict.fromkeys((*lids, *guids)))
        table = AddressTable.from_subnet(
            [guids.get(x) or x.guid or 0 for x in ports],
            [lids.get(x, 0) for x in ports],
            [0] * len(ports),
            [0 if x.is_host_device else (x.number or 0) % 256 for x in ports],
        )
        return replace(self, addresses=table, addressed=ports)

    def at(self, time: float) -> "Topology":
        """Leave out the cross-connects of other times."""
        if not self.circuit_ports:
            return self
        spans = (x.circuit.span if x.circuit else (-math.inf, math.inf) for x in self.links)
        held = (x for x, (start, end) in zip(self.links, spans, strict=True) if start <= time < end)
        return replace(self, links=tuple(held))


class HostEntry(NamedTuple):
    """A row of the hosts table, which maps an adapter's GUID or address to its host."""

    host: str
    device: str | None = None
    rack: str | None = None


class HostsTable(dict[int, HostEntry]):
    """The hosts table by node or port GUID, and in `addresses` by IP address or GID."""

    def __init__(self) -> None:
        self.addresses: dict[IPv6Address, HostEntry] = {}


def adapter_port_name(device: str, number: int) -> str:
    return device if number == 1 else f"{device}/{number}"
