"""A port's files in `/sys/class/infiniband`: read there, saved as text, or printed by `ibstat`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from fabwatch.formats.infiniband.ib_rates import state_gauges, with_logical_state
from fabwatch.formats.infiniband.transcript import lines, unreadable
from fabwatch.model.batch import Row
from fabwatch.model.catalogue import CounterAlias, lookup
from fabwatch.model.drivers import RDMA, RDMA_ADDED, RDMA_TRAFFIC, rdma_count
from fabwatch.model.topology import Port, adapter_port_name
from fabwatch.util.errors import ParseError

_TRAFFIC = ("port_xmit_data", "port_rcv_data", "port_xmit_packets", "port_rcv_packets")
_ERRORS = ("symbol_error", "link_error_recovery", "link_downed", "port_rcv_errors")
_OTHERS = (
    *("port_xmit_discards", "port_rcv_discards", "port_xmit_wait"),
    *("local_link_integrity_errors", "excessive_buffer_overrun_errors", "VL15_dropped"),
    *("port_rcv_switch_relay_errors", "port_xmit_constraint_errors", "port_rcv_constraint_errors"),
)

# Nothing else is opened: each read can be a command to the adapter's firmware.
_PORT_FILES = (
    *(f"counters/{name}" for name in (*_TRAFFIC, *_ERRORS, *_OTHERS)),
    *(f"counters_ext/{name}_64" for name in _TRAFFIC),
)
_HW_FILES = tuple(
    {x: None for table in (RDMA, RDMA_TRAFFIC, RDMA_ADDED) for row in table.values() for x in row}
)
COUNTER_FILES = (*_PORT_FILES, *(f"hw_counters/{x}" for x in _HW_FILES))
NETDEV, GID = "gid_attrs/ndevs/0", "gids/0"
STATE_FILES = ("state", "phys_state", "rate", "link_layer", "sm_lid")
LID_FILES = ("lid", "lid_mask_count")
DEVICE_FILES = ("node_guid", "sys_image_guid", "hca_type", "fw_ver")

_NO_STATE = ("", "<unknown>", "no state change", "???")
_RATE = re.compile(r"(\d{1,5}(?:\.\d+)?) Gb/sec(?: \((\d{1,2})X)?")
_NUMBER = re.compile(r"[0-9]{1,20}")
_LID = re.compile(r"0x[0-9a-fA-F]{1,4}|0|[1-9][0-9]{0,4}")
_NO_LID = 0xFFFF
_FILE = r"(?:(?:hw_)?counters|counters_ext)/\w{1,80}"
_HEADING = re.compile(r"=+ ([\w.-]{1,64}) port ([0-9]{1,3})[ =]*")
_ASSIGNED = re.compile(rf"({_FILE}) ?[=:](.*)")
_GREPPED = re.compile(
    r"(?:[\w./:-]{0,200}/)?([\w.-]{1,64})/ports/([0-9]{1,3})/"
    rf"({_FILE}|{NETDEV}|{GID}|\w{{1,40}}):(.*)"
)
_GREPPED_DEVICE = re.compile(
    rf"(?:[\w./:-]{{0,200}}/)?([\w.-]{{1,64}})/({'|'.join(DEVICE_FILES)}):(.*)"
)
DUMP_MARK = re.compile(
    rf"(?:^[ \t]*|/ports/[0-9]{{1,3}}/){_FILE} ?[=:]"
    rf"|/ports/[0-9]{{1,3}}/(?:{'|'.join(STATE_FILES)}):",
    re.MULTILINE,
)
_VALUE = re.compile(r"[0-9]{1,20}|N/A.*|")
_DEVICE = r"(?:CA:?|Infiniband device) '([^'\s]{1,64})'(?: port (\d{1,3}) status:)?"
IBSTAT_MARK = re.compile(rf"^[ \t]*{_DEVICE}[ \t]*$", re.MULTILINE)
_PORT = re.compile(r"Port (\d{1,3}):")
_IBSTAT_RATE = re.compile(r"\d{1,5}(\.\d+)?( Gb/sec.*| \(\w+\))?|invalid.*|unknown.*")
_AS_IN_SYSFS = {
    "state": "state",
    "physical state": "phys_state",
    "phys state": "phys_state",
    "rate": "rate",
    "sm lid": "sm_lid",
    "base lid": "lid",
    "link layer": "link_layer",
    "link_layer": "link_layer",
    "port guid": GID,
    "default gid": GID,
}
_DEVICE_KEYS = {
    "node guid": "node_guid",
    "system image guid": "sys_image_guid",
    "ca type": "hca_type",
    "firmware version": "fw_ver",
}


@dataclass(slots=True)
class Device:
    """An RDMA device, with the text of its sysfs files. Tools' output is put in the same form."""

    name: str
    files: dict[str, str] = field(default_factory=dict)
    ports: dict[int, dict[str, str]] = field(default_factory=dict)
    # Only sysfs itself gives the rest.
    address: str = ""  # On the PCI bus.
    is_virtual: bool = False
    manages_nvswitch: bool = False
    interfaces: dict[str, dict[str, str]] = field(default_factory=dict)  # Their files, by name.
    bond_legs: tuple[str, ...] = ()
    ipoib: dict[str, int] = field(default_factory=dict)  # Each interface's port.

    @property
    def guid(self) -> int | None:
        return parse_guid(self.files.get("node_guid", ""))


def is_infiniband(files: Mapping[str, str]) -> bool:
    """Whether a port is InfiniBand's. EFA's link layer is `Unknown`, and RoCE's `Ethernet`."""
    return files.get("link_layer", "InfiniBand").strip() in ("InfiniBand", "IB")


def parse_port(port: Port, files: Mapping[str, str]) -> Row:
    """Parse the port's readable files into a row, skipping counters that say N/A."""
    row = Row(port)
    for path in _PORT_FILES:
        text, alias = files.get(path, "").strip(), lookup(path.partition("/")[2])
        if alias and _NUMBER.fullmatch(text):
            narrow = row.counters.get(alias.value)
            if narrow is None or int(text) >= narrow[0]:  # mlx4's 64-bit versions can read 0.
                row.count(alias, int(text))
    texts = {name: files.get(f"hw_counters/{name}", "").strip() for name in _HW_FILES}
    counts = {name: int(text) for name, text in texts.items() if _NUMBER.fullmatch(text)}
    for value in RDMA | RDMA_TRAFFIC:
        if value not in row.counters and (count := rdma_count(value, counts)) is not None:
            row.count(CounterAlias(value), count)

    infiniband = is_infiniband(files)
    physical, logical = (files.get(name, "").partition(":")[2] for name in ("phys_state", "state"))
    # A driver with no physical state leaves it at 0, which each tool prints differently.
    if infiniband and physical.strip().lower() not in _NO_STATE:
        row.gauges = state_gauges(physical, logical)
    # RoCE calls any port without a link "Disabled", so only the logical state is used.
    elif logical.strip():
        row.gauges = {"up": float(logical.strip().upper() != "DOWN")}
        row.gauges = with_logical_state(row.gauges, logical if infiniband else "")
    lid = parse_lid(files.get("sm_lid", ""))
    if lid is not None and infiniband and row.gauges.get("up"):
        row.gauges["sm_lid"] = lid
    if row.gauges.get("up") != 0 and (rate := _RATE.match(files.get("rate", "").strip())):
        row.gauges["speed_gbps"] = float(rate[1])
        if rate[2] and infiniband:  # Other drivers make up a width to fit the speed.
            row.gauges["lanes"] = float(rate[2])
    return row


def parse_lid(text: str) -> int | None:
    """Parse a LID. It is 0 until a subnet manager has given one."""
    lid = _LID.fullmatch(text.strip())
    return int(lid[0], 0) % _NO_LID if lid else None


def parse_guid(text: str) -> int | None:
    """Parse a GUID, or the one that ends a GID."""
    digits = text.strip().removeprefix("0x").replace(":", "")
    is_valid = re.fullmatch(r"([0-9a-fA-F]{16}){1,2}", digits)
    return int(digits[-16:], 16) or None if is_valid else None


def parse_rdma_dump(text: str) -> list[Device]:
    """Parse `counters/NAME=VALUE` lines under `== DEVICE port N`, or what `grep -r .` prints."""
    devices: dict[str, Device] = {}
    port = None
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if heading := _HEADING.fullmatch(line):
            port = heading[1], int(heading[2])
            continue
        if grepped := _GREPPED.fullmatch(line):
            port, path, value = (grepped[1], int(grepped[2])), grepped[3], grepped[4].strip()
        elif assigned := _ASSIGNED.fullmatch(line):
            path, value = assigned[1], assigned[2].strip()
        else:
            if own := _GREPPED_DEVICE.fullmatch(line):
                devices.setdefault(own[1], Device(own[1])).files[own[2]] = own[3]
            continue
        if port is None:
            raise ParseError("a counter before any '== DEVICE port N' line", number)
        files = devices.setdefault(port[0], Device(port[0])).ports.setdefault(port[1], {})
        if path in files:  # Otherwise the next port's counters would be read as this port's.
            raise ParseError(f"{path} repeats for {port[0]}: is a heading missing?", number)
        if "counters" in path and not _VALUE.fullmatch(value):
            raise ParseError(f"{path}: expected a count, got {value[:40]!r}", number)
        files[path] = value
    if not any(device.ports for device in devices.values()):
        raise ParseError("no line gives a device, a port and a counter", 1)
    return list(devices.values())


def parse_ibstat(text: str) -> list[Device]:
    """Parse the output of ibstat or ibstatus."""
    devices: dict[str, Device] = {}
    device, files = None, None
    for number, line in lines(text):
        heading, port = IBSTAT_MARK.fullmatch(line), _PORT.fullmatch(line)
        if heading:
            device, files = devices.setdefault(heading[1], Device(heading[1])), None
        if device and (digits := (heading and heading[2]) or (port and port[1])):
            if int(digits) in device.ports:
                name = adapter_port_name(device.name, int(digits))
                raise ParseError(
                    f"{name} appears again; save each host and time in a file of its own", number
                )
            files = device.ports[int(digits)] = {}
        key, _, value = (part.strip() for part in line.partition(":"))
        key = key.lower()
        if device and key in _DEVICE_KEYS:
            device.files[_DEVICE_KEYS[key]] = value
        elif files is not None and (name := _AS_IN_SYSFS.get(key, "")):
            if (not value and name != GID) or (key == "rate" and not _IBSTAT_RATE.fullmatch(value)):
                raise unreadable(line, number)
            # ibstatus prints sysfs's files as they are; ibstat leaves out the codes and the unit.
            if "state" in key and ":" not in value:
                value = f": {value}"
            elif key == "rate" and "Gb/sec" not in value:
                value = f"{value.split()[0]} Gb/sec"  # FDR10 is named after its rate.
            files[name] = value
    return list(devices.values())
