"""The one-line lists of `ibnetdiscover --ports` and `--list`, `ibswitches` and `ibhosts`."""

import re

from fabwatch.formats.infiniband.ib_rates import LANE_GBPS, rate_gauges
from fabwatch.formats.infiniband.ibnetdiscover import Device
from fabwatch.formats.infiniband.scan import Scan
from fabwatch.formats.infiniband.transcript import GUID, lines, unreadable

_END = rf"(SW|CA|RT)\s+(\d{{1,5}})\s+(\d{{1,3}})\s+{GUID}"
PORTS_MARK = re.compile(r"^[ \t]*(?:SW|CA|RT)[ \t]+\d+[ \t]+\d+[ \t]+0x", re.MULTILINE)
_NEAR = re.compile(rf"{_END}\s+(?:(\d{{1,2}})x|\?+)\s+(\S+)\s+(.*)")
_FAR = re.compile(rf"- {_END}\s+\( '(.*?)' - '(.*)' \)")
NODE_LIST_MARK = re.compile(
    r"^[ \t]*(?:Switch|Ca|Rt|Router)[ \t]*: 0x[0-9a-fA-F]+ ports ", re.MULTILINE
)
_LISTED_NODE = re.compile(rf'(\w+)\s*: {GUID} ports (\d{{1,3}}) [^"]*"(.*)"')


def parse_port_report(text: str) -> Scan:
    scan = Scan()
    for number, line in lines(text):
        if not PORTS_MARK.match(line):
            continue
        near = _NEAR.fullmatch(line)
        far = near and _FAR.fullmatch(near[7])
        if not near or (not far and re.match(r"-( |$)", near[7])):
            raise unreadable(line, number)
        end = int(near[4], 16), int(near[3])
        description = far[5] if far else near[7].removeprefix("'").removesuffix("'")
        scan.add_device(end, description, int(near[2]), near[1] == "SW")
        # The rate that is printed for a port with no peer means nothing.
        scan.row(end).gauges = {"up": float(bool(far))}
        if far:
            scan.row(end).gauges |= rate_gauges(int(near[5] or 0), LANE_GBPS.get(near[6]))
            far_end = int(far[4], 16), int(far[3])
            scan.add_device(far_end, far[6], int(far[2]), far[1] == "SW")
            scan.connect(end, far_end)
    scan.count_ports()
    return scan


def parse_node_list(text: str) -> Scan:
    scan = Scan(has_node_guids=True)
    for number, line in lines(text):
        if NODE_LIST_MARK.match(line):
            if not (match := _LISTED_NODE.match(line)):
                raise unreadable(line, number)
            device = Device(match[4], match[1] == "Switch", int(match[3]))
            scan.fabric.devices[int(match[2], 16)] = device
    return scan
