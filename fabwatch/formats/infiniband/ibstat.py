"""The output of `ibstat` and `ibstatus`."""

import re
from dataclasses import dataclass, field

from fabwatch.formats.infiniband.sysfs import parse_guid, parse_port
from fabwatch.formats.infiniband.transcript import lines, unreadable
from fabwatch.model.batch import Row
from fabwatch.model.topology import Port, PortType, adapter_port_name
from fabwatch.util.errors import ParseError

_DEVICE = r"(?:CA:?|Infiniband device) '([^'\s]{1,64})'(?: port (\d{1,3}) status:)?"
MARK = re.compile(rf"^[ \t]*{_DEVICE}[ \t]*$", re.MULTILINE)
_PORT = re.compile(r"Port (\d{1,3}):")
_RATE = re.compile(r"\d{1,5}(\.\d+)?( Gb/sec.*| \(\w+\))?|invalid.*|unknown.*")
_AS_IN_SYSFS = {
    "state": "state",
    "physical state": "phys_state",
    "phys state": "phys_state",
    "rate": "rate",
    "sm lid": "sm_lid",
    "link layer": "link_layer",
    "link_layer": "link_layer",
}


@dataclass(slots=True)
class _Host:
    name: str
    device: str = ""
    node_guid: int | None = None
    port: Port | None = None
    files: dict[Port, dict[str, str]] = field(default_factory=dict)


def parse_ibstat(text: str, host: str) -> tuple[list[Row], dict[Port, int]]:
    """Return the ports and their port GUIDs."""
    found = _Host(host)
    for number, line in lines(text):
        _read_line(found, line, number)
    rows, port_guids = [], dict[Port, int]()
    for port, files in found.files.items():
        guid = parse_guid(files.get("guid", "")) if files.get("link_layer") != "Ethernet" else None
        rows.append(parse_port(port._replace(guid=port.guid or guid), files))
        port_guids |= {rows[-1].port: guid} if guid else {}
    # Cloned or virtual devices can share a GUID, and are still different ports.
    if len({row.port.identity for row in rows}) < len(rows):
        for row in rows:
            row.port = row.port._replace(guid=None)
        return rows, {}
    return rows, port_guids


def _read_line(host: _Host, line: str, number: int) -> None:
    device, port = MARK.fullmatch(line), _PORT.fullmatch(line)
    if device:
        host.device, host.node_guid, host.port = device[1], None, None
    if host.device and (digits := (device and device[2]) or (port and port[1])):
        name = adapter_port_name(host.device, int(digits))
        host.port = Port(host.name, name, host.node_guid, int(digits), type=PortType.ADAPTER)
        if any(each[:2] == host.port[:2] for each in host.files):
            raise ParseError(
                f"{host.port.port} appears again; save each host and time in a file of its own",
                number,
            )
        host.files[host.port] = {}
    key, _, value = (part.strip() for part in line.partition(":"))
    key = key.lower()
    if key == "node guid":
        host.node_guid = parse_guid(value.removeprefix("0x"))
    elif host.port and key in ("port guid", "default gid"):
        host.files[host.port]["guid"] = value.replace(":", "")[-16:]
    elif host.port and key in _AS_IN_SYSFS:
        if not value or (key == "rate" and not _RATE.fullmatch(value)):
            raise unreadable(line, number)
        # ibstatus prints sysfs's files as they are; ibstat leaves out the codes and the unit.
        if "state" in key and ":" not in value:
            value = f": {value}"
        elif key == "rate" and "Gb/sec" not in value:
            value = f"{value.split()[0]} Gb/sec"  # FDR10 is named after its rate.
        host.files[host.port][_AS_IN_SYSFS[key]] = value
