"""`ibdiagnet2.pm`: every port's counters, in hexadecimal."""

import re

from fabwatch.formats.infiniband.ibnetdiscover import AGGREGATION_NODE
from fabwatch.formats.infiniband.scan import Scan, count
from fabwatch.formats.infiniband.transcript import GUID, lines, unreadable
from fabwatch.model.catalogue import lookup

PM_MARK = re.compile(r"Port=\S{1,30} Lid=0x[0-9a-fA-F]+ GUID=0x")
_HEADER = re.compile(
    rf"Port=(\d{{1,3}}) Lid=0x([0-9a-fA-F]{{1,4}}) GUID={GUID} Device=(\d{{1,5}}) Port Name=(.*)"
)
_NAME = re.compile(r"([^/]+)/((?:[LS]\d+/)?[^/]+)/(.+)")  # System, node and port.
_NAMELESS = re.compile(r"[SH][0-9a-f]{16}")
_AGGREGATION_NODE_ID = 0xCF09
_FIRST_SWITCH_ID = 0xA000  # Adapters' device IDs are all lower.
_UNKNOWN = ("NA", "N/A", "ERR", "-1")


def parse_pm(text: str) -> Scan:
    scan, row = Scan(), None
    for number, line in lines(text):
        name, _, value = line.partition("=")
        if header := _HEADER.fullmatch(line):
            end, device_id = (int(header[3], 16), int(header[1])), int(header[4])
            is_switch = device_id >= _FIRST_SWITCH_ID
            description, label = _described(header[5], is_switch)
            if device_id == _AGGREGATION_NODE_ID:
                description = AGGREGATION_NODE
            scan.add_device(end, description, int(header[2], 16), is_switch)
            scan.fabric.labels |= {end: label} if label != str(end[1]) and label else {}
            row = scan.row(end)
        elif name == "Port":
            raise unreadable(line, number)
        elif row and (alias := lookup(name)) and value not in _UNKNOWN:
            if not re.fullmatch(GUID, value):
                raise unreadable(line, number)
            count(row, alias, int(value, 16))
    return scan


def _described(port_name: str, is_switch: bool) -> tuple[str, str]:
    """Recover a node's description and a port's label from the name that ibdiagnet gave it."""
    if not (match := _NAME.fullmatch(port_name)):
        return port_name, ""
    system, node, label = match[1], match[2], match[3].removeprefix("P")
    if _NAMELESS.fullmatch(system):
        return "", label
    if is_switch:
        return f"MF0;{system}:/{node}", label
    return f"{system} {re.sub(r'^U(?=[0-9]+$)', 'HCA-', node)}", label
