"""The output of `ibswitches`, `ibhosts`, `ibnodes` and `ibnetdiscover --list`."""

import re

from fabwatch.formats.infiniband.ibnetdiscover import Device
from fabwatch.formats.infiniband.scan import Scan
from fabwatch.formats.infiniband.transcript import GUID, lines, unreadable

_START = re.compile(r"^[ \t]*(?:Switch|Ca|Rt|Router)[ \t]*: 0x[0-9a-fA-F]+ ports ", re.MULTILINE)
_NODE = re.compile(rf'(\w+)\s*: {GUID} ports (\d{{1,3}}) [^"]*"(.*)"')


def recognise(text: str) -> bool:
    return bool(_START.search(text))


def parse_node_list(text: str) -> Scan:
    scan = Scan(has_node_guids=True)
    for number, line in lines(text):
        if _START.match(line):
            if not (match := _NODE.match(line)):
                raise unreadable(line, number)
            device = Device(match[4], match[1] == "Switch", int(match[3]))
            scan.fabric.devices[int(match[2], 16)] = device
    return scan
