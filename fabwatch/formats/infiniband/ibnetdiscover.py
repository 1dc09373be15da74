"""The output of `ibnetdiscover`, and ibdiagnet's dialect of it."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from fabwatch.formats.infiniband.ib_rates import LANE_GBPS
from fabwatch.formats.infiniband.transcript import lines, unreadable
from fabwatch.util.errors import ParseError

End = tuple[int, int]  # Node GUID and port number.

# Saved copies lose tabs, so no white space is required.
_ID = r'"([SHR])-([0-9a-fA-F]{1,16})"'
_NUMBER = r"\[(\d{1,3})\]\s*(?:\[ext (\d{1,3})\])?\s*(?:\(([0-9a-fA-F]{1,16})\))?\s*"
_NODE = re.compile(rf'(?:Switch|Ca|Rt)\s*(\d{{1,3}})\s*{_ID}\s*(?:#[^"]*"(.*)"(.*))?')
_ATTRIBUTE = re.compile(r"(devid|sysimgguid)=0x([0-9a-fA-F]{1,16})")
_PORT = re.compile(rf"{_NUMBER}{_ID}{_NUMBER}(?:#(.*))?")
_DAMAGED = r'\[\d+\].*"|(Switch|Ca)\s*\d'
_LID = re.compile(r"\blid (\d{1,5})\b(?:\s+lmc ([1-7])\b)?")
_RATE = re.compile(r"\b(\d{1,2})x(\w+)")
MARK = re.compile(r'^[ \t]*(?:Switch|Ca|Rt)\s*\d+\s*"[SHR]-', re.MULTILINE)
_ORIGIN = re.compile(r"# Initiated from node ([0-9a-fA-F]{1,16}) port ([0-9a-fA-F]{1,16})")
AGGREGATION_NODE = "Aggregation Node"
INSIDE_SWITCH = re.compile(rf"{AGGREGATION_NODE}|^MF\d+;.*/U\d/RT$")  # Or an XDR chip's router.


class Device(NamedTuple):
    description: str
    is_switch: bool
    ports: int = 0  # The port count, or 0 if unknown, as when only a neighbour names the device.
    device_id: int = 0
    system_guid: int = 0  # The boards of a chassis share one.


class Cable(NamedTuple):
    far: End
    lanes: int | None
    speed_gbps: float | None


@dataclass(slots=True)
class Discovery:
    devices: dict[int, Device] = field(default_factory=dict)
    cables: dict[End, Cable] = field(default_factory=dict)  # Under both ends.
    lids: dict[End, int] = field(default_factory=dict)  # A switch's is under port 0.
    port_guids: dict[End, int] = field(default_factory=dict)  # Adapters only.
    labels: dict[End, str] = field(default_factory=dict)  # As printed.
    lmcs: dict[End, int] = field(default_factory=dict)  # Keyed like `lids`, where it is not 0.

    def lid(self, end: End) -> int:
        """Return a port's LID, or 0 if the subnet manager has given it no unicast address."""
        lid = self.lids.get((end[0], 0) if self.devices[end[0]].is_switch else end, 0)
        return lid if lid < 0xC000 else 0

    def add(self, other: "Discovery") -> None:
        """Add the scan of another plane."""
        self.devices = (
            other.devices | self.devices | {x: y for x, y in other.devices.items() if y.ports}
        )
        self.cables |= other.cables
        self.lids |= other.lids
        self.port_guids |= other.port_guids
        self.labels |= other.labels
        self.lmcs |= other.lmcs

    def drop_aggregation_nodes(self) -> set[End]:
        """Remove SHARP aggregation nodes and routers, and return the switch ports that led to them.

        They look like adapters, but are inside the switch and have no cable.
        """
        internal = {guid for guid, x in self.devices.items() if INSIDE_SWITCH.search(x.description)}
        inner = {end for end, cable in self.cables.items() if cable.far[0] in internal}
        self.devices = {guid: each for guid, each in self.devices.items() if guid not in internal}
        self.cables = {
            end: cable
            for end, cable in self.cables.items()
            if end[0] not in internal and end not in inner
        }
        return inner


def parse_ibnetdiscover(text: str) -> Discovery:
    found = Discovery()
    guid = None
    attributes: dict[str, int] = {}  # They come before their node's line.
    for number, line in lines(text):
        if match := _PORT.match(line):
            if guid is None:
                raise ParseError("a port comes before any Switch or Ca line", number)
            _add_port(found, guid, match)
        elif match := _ATTRIBUTE.match(line):
            attributes[match[1]] = int(match[2], 16)
        elif match := _NODE.match(line):
            guid = int(match[3], 16)
            model = attributes.pop("devid", 0), attributes.pop("sysimgguid", 0)
            found.devices[guid] = Device(match[4] or "", match[2] == "S", int(match[1]), *model)
            if match[2] == "S" and (lid := _LID.search(match[5] or "")):
                _add_lid(found, (guid, 0), lid)
        elif re.match(r'(Switch|Ca)\s*\d.*"' if guid is None else _DAMAGED, line):
            raise unreadable(line, number)
    if not found.devices:
        raise ParseError("no Switch or Ca line: this is not the output of ibnetdiscover", 1)
    found.drop_aggregation_nodes()
    return found


def parse_origin(text: str) -> tuple[int, int]:
    """Return the node GUID and the port GUID that the scan started from, or zeros."""
    origin = _ORIGIN.search(text)
    return (int(origin[1], 16), int(origin[2], 16)) if origin else (0, 0)


def _add_lid(found: Discovery, end: End, match: re.Match[str]) -> None:
    found.lids[end] = int(match[1])
    if match[2]:
        found.lmcs[end] = int(match[2])


def _add_port(found: Discovery, guid: int, match: re.Match[str]) -> None:
    port, external, port_guid = match.groups()[:3]
    far_type, far_guid, far_port, far_external, far_port_guid, comment = match.groups()[3:]
    near, far = (guid, int(port)), (int(far_guid, 16), int(far_port))
    found.labels |= {end: text for end, text in ((near, external), (far, far_external)) if text}
    before, _, rest = (comment or "").partition('"')
    description, _, after = rest.rpartition('"')
    found.devices.setdefault(far[0], Device(description, far_type == "S"))
    if lid := _LID.search(before):
        _add_lid(found, near, lid)
    if lid := _LID.search(after):
        found.lids.setdefault((far[0], 0) if far_type == "S" else far, int(lid[1]))
    for end, text in ((near, port_guid), (far, far_port_guid)):
        if text and not found.devices[end[0]].is_switch:
            found.port_guids[end] = int(text, 16)
    lanes = speed = None
    if rate := _RATE.search(after):
        lanes = int(rate[1])
        speed = lanes * LANE_GBPS[rate[2]] if rate[2] in LANE_GBPS else None
    found.cables[near] = Cable(far, lanes, speed)
    found.cables.setdefault(far, Cable(near, lanes, speed))
