"""The log lines that fabwatch recognises, and what each is about."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from fabwatch.util.units import optional_time


class Origin(StrEnum):
    """Who wrote a line."""

    KERNEL = auto()  # With the host's own services, such as the NVSwitch fabric manager.
    MANAGER = auto()  # OpenSM or UFM.
    SWITCH = auto()
    SCHEDULER = auto()
    JOB = auto()  # A user's program, which can print anything.


class LineType(StrEnum):
    """What a line says. The values are stored and published, so rename none."""

    LINK_DOWN = auto()
    LINK_UP = auto()
    LINK_INIT = auto()  # Trained, and waiting for the subnet manager.
    LINK_CHANGED = auto()  # Trap 128, which names neither the port nor the direction.
    ADMIN_DOWN = auto()
    ADMIN_UP = auto()
    FLAP_PROTECTION = auto()  # The switch keeps a flapping port down until a person clears it.
    LINK_ERROR = auto()  # Such as a loss of signal or FEC lock, or traps 129 to 131.
    PFC_STORM = auto()
    PFC_STORM_ENDED = auto()
    MODULE_UNPLUGGED = auto()
    MODULE_PLUGGED = auto()
    MODULE_ERROR = auto()
    MODULE_HOT = auto()
    ADAPTER_HOT = auto()
    FIRMWARE_HUNG = auto()
    FIRMWARE_ERROR = auto()
    PCIE_POWER = auto()
    PCIE_SLOW = auto()
    PCIE_ERROR = auto()
    PCIE_FATAL = auto()
    GPU_LOST = auto()
    GPU_RECOVERY = auto()  # Xid 154, which follows another Xid.
    NVLINK_ERROR = auto()
    NVLINK_FATAL = auto()
    PORT_REMOVED = auto()  # The manager lost sight of it, by its own link or one further up.
    PORT_DISCOVERED = auto()
    NO_ANSWER = auto()
    MANAGER_STATE = auto()
    SWEEP_FAILED = auto()
    DUPLICATE_GUID = auto()
    ROUTES_CONFIGURED = auto()  # `reason` is the routing engine.
    ROUTING_FALLBACK = auto()
    NO_ROUTE = auto()
    RETRY_EXCEEDED = auto()
    FLUSH_ERROR = auto()  # It follows another error on the same connection.
    MEMORY_ERROR = auto()  # A bad address, key or request, which is no fault of a link.
    RECEIVER_NOT_READY = auto()
    REREGISTRATION = auto()
    NODE_FAILED = auto()
    NODE_REBOOTED = auto()
    BOOTED = auto()  # The kernel's first line. It ends faults, and is not listed as an event.
    JOB_CANCELLED = auto()  # It names the batch host, which need not be the one that failed.
    ADDRESS = auto()  # A host's own address, by which its peers' errors name it.
    PROCESS_DIED = auto()  # Of something else than the network, such as a lack of memory.
    JOB_TIMEOUT = auto()


# These say nothing of a link, but help to judge a job's log.
CONTEXT = frozenset({LineType.ADDRESS, LineType.PROCESS_DIED, LineType.JOB_TIMEOUT})


class Endpoint(NamedTuple):
    """A node or a port as a line gives it, which may be by an address alone."""

    node: str | None = None
    port: str | None = None  # An interface, an RDMA device, a port number, or `link3` of a GPU.
    pci: str | None = None  # Such as 0000:41:00.0.
    guid: int | None = None  # Of a node or a port.
    lid: int | None = None
    ip: str | None = None
    gid: str | None = None
    path: tuple[int, ...] = ()  # A directed route from the subnet manager, without its leading 0.

    def node_text(self) -> str | None:
        """Name the node, or else give every address that the line has for it."""
        addresses = (
            self.ip,
            self.lid and f"LID {self.lid}",
            self.guid and f"0x{self.guid:016x}",
            self.path and f"path {','.join(map(str, (0, *self.path)))}",
        )
        return self.node or _words(*addresses)

    def port_text(self) -> str | None:
        """Name the port. An NVLink's number means little without its device's PCI address."""
        if self.port and not self.port.startswith("link"):
            return self.port
        return _words(self.pci, self.port) or self.gid

    def text(self) -> str | None:
        return _words(self.node_text(), self.port_text())


def _words(*parts: object) -> str | None:
    return " ".join(str(part) for part in parts if part) or None


@dataclass(frozen=True, slots=True)
class LogLine:
    type: LineType
    origin: Origin
    text: str  # Cut to a limit, without control characters.
    at: Endpoint
    peer: Endpoint | None = None
    time: float | None = None  # None if the line has no date.
    uptime: float | None = None  # Seconds since boot, from a kernel's prefix.
    reason: str | None = None  # In the device's own words.
    code: int | None = None  # An Xid, a trap or a completion status.
    job: str | None = None
    count: int = 1  # How many lines it stands for, in a storm.
    last_time: float | None = None  # Of the last of those.
    year_is_guessed: bool = False

    def to_json(self) -> dict[str, object]:
        """Give the first six fields always, and the others where the line has them."""
        always = {
            "time": optional_time(self.time),
            "node": self.at.node_text(),
            "port": self.at.port_text(),
            "type": self.type.value,
            "peer": self.peer.text() if self.peer else None,
            "text": self.text,
        }
        others = {
            "origin": self.origin.value,
            "reason": self.reason,
            "code": self.code,
            "pci": self.at.pci,
            "lid": self.at.lid,
            "guid": self.at.guid and f"0x{self.at.guid:016x}",
            "gid": self.at.gid,
            "job": self.job,
            "uptime": self.uptime,
            "count": self.count,
            "last_time": optional_time(self.last_time),
        }
        return always | {key: value for key, value in others.items() if value is not None}


def events(lines: Iterable[LogLine]) -> Iterator[LogLine]:
    """Yield the lines that say something about a link."""
    return (line for line in lines if line.type is not LineType.BOOTED)
