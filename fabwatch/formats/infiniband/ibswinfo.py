"""The output of `ibswinfo`, which reads an unmanaged switch's own sensors."""

import re

from fabwatch.formats.infiniband.scan import Scan
from fabwatch.formats.infiniband.transcript import GUID, lines, unreadable

_MARK = re.compile(r"^[ \t]*GUID +\| 0x", re.MULTILINE)
_STATUSES = ("status", "DC power")


def recognise(text: str) -> bool:
    return bool(_MARK.search(text)) and "part number" in text


def parse_ibswinfo(text: str) -> Scan:
    """Parse a switch's sensors. The temperature is given to port 0, the switch itself."""
    scan, description, supply = Scan(has_node_guids=True), "", ""
    row, previous = None, ""
    for number, line in lines(text):
        key, bar, value = (part.strip() for part in line.partition("|"))
        if not bar:
            supply = ""
            description = previous if line.startswith("===") and previous else description
            previous = "" if line.startswith(("===", "---")) else line
        elif key == "GUID":
            if not (guid := re.fullmatch(GUID, value)):
                raise unreadable(line, number)
            scan.add_device((int(guid[1], 16), 0), description, 0, is_switch=True)
            row = scan.row((int(guid[1], 16), 0))
        elif key == "temperature (C)" and row:
            if not re.fullmatch(r"-?[0-9]{1,3}", value):
                raise unreadable(line, number)
            row.gauges["temperature_celsius"] = float(value)
        elif key.endswith(_STATUSES):
            supply = key.split()[0] if key.startswith("PSU") else supply
            if value != "OK":
                part = key if key.startswith(supply) else f"{supply} {key}"
                scan.warnings.append(f"the switch reports {part} {value}")
    return scan
