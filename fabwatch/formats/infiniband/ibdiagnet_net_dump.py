"""`ibdiagnet2.net_dump`, with each switch's cables, and `.net_dump_ext`, with each port's BER."""

import re
from contextlib import suppress

from fabwatch.formats.infiniband.ib_rates import LANE_GBPS, nominal, rate_gauges, with_logical_state
from fabwatch.formats.infiniband.ibnetdiscover import End
from fabwatch.formats.infiniband.panel import port_number, shows_split
from fabwatch.formats.infiniband.scan import Scan
from fabwatch.formats.infiniband.transcript import GUID, lines, unreadable

NET_DUMP_MARK = re.compile(r": (?:IB#|#IB) *:[^\n]{0,100}: PhysSta")
_NODE = re.compile(rf'"(.*)", [^,]*, {GUID}, LID (\d{{1,5}})')
_NUMBER = re.compile(r"[0-9]{1,5}")
_RATIOS = {"Raw BER": "raw_ber", "Effective BER": "effective_ber"}

_Cells = dict[str, str]


def parse_net_dump(text: str) -> Scan:
    scan, node, columns = Scan(), None, list[str]()
    cabled: list[tuple[End, int, _Cells]] = []
    for number, line in lines(text):
        if NET_DUMP_MARK.search(line):
            columns = [name.strip().replace("#IB", "IB#") for name in line.split(":")]
        elif match := _NODE.match(line):
            node = match
        elif columns and line.count(":") > 1 and not line.startswith("#"):
            # The last column is a description, which can hold colons.
            parts = line.split(":", len(columns) - 1)
            cells = {name: part.strip() for name, part in zip(columns, parts, strict=False)}
            own = re.fullmatch(GUID, cells.get("GUID", ""))
            far = re.fullmatch(GUID, cells.get("Neighbor Guid", ""))
            whole = len(parts) == len(columns) or cells.get("Sta") == "DOWN"
            if not (whole and _NUMBER.fullmatch(cells.get("IB#", ""))):
                raise unreadable(line, number)
            if own:
                end = int(own[1], 16), int(cells["IB#"])
                description = _unquoted(cells.get("Node Desc", ""))
                scan.add_device(end, description, _lid(cells.get("LID")), cells.get("Ty") == "SW")
            elif node:
                end = int(node[2], 16), int(cells["IB#"])
                scan.add_device(end, node[1], int(node[3]))
            else:
                raise unreadable(line, number)
            scan.row(end).gauges = _gauges(cells)
            if cells.get("#") not in (None, "", "N/A"):
                scan.fabric.labels[end] = cells["#"]
            cabled += [(end, int(far[1], 16), cells)] if far else []
    _connect(scan, cabled)
    scan.count_ports()
    return scan


def _connect(scan: Scan, cabled: list[tuple[End, int, _Cells]]) -> None:
    """Connect the cabled ports. The file identifies a neighbour's port by its label."""
    labels = scan.fabric.labels
    numbers = {(guid, label): number for (guid, number), label in labels.items()}
    split = {guid for _, guid, cells in cabled if shows_split(cells.get("N#", ""))}
    for near, guid, cells in cabled:
        label = cells.get("N#", "")
        far = guid, numbers.get((guid, label)) or port_number(label, guid in split) or 1
        description = _unquoted(cells.get("Neighbor Description", ""))
        scan.add_device(far, description, _lid(cells.get("NLID")))
        labels.setdefault(far, label)
        scan.connect(near, far)


def _gauges(cells: _Cells) -> dict[str, float]:
    physical = cells.get("PhysSta", "").upper()
    gauges = {"up": float(physical.startswith("LINK")), "enabled": float("DIS" not in physical)}
    gauges = with_logical_state(gauges, cells.get("Sta", ""))
    if not gauges["up"]:
        return gauges
    if width := re.fullmatch(r"(\d{1,2})x", cells.get("LWA", "")):
        speed = cells.get("LSA", "")
        is_number = re.fullmatch(r"\d{1,3}(\.\d+)?", speed)
        lane_gbps = nominal(float(speed)) if is_number else LANE_GBPS.get(speed)
        gauges |= rate_gauges(int(width[1]), lane_gbps)
    for column, name in _RATIOS.items():
        with suppress(ValueError):
            if 0 <= (ratio := float(cells.get(column, ""))) <= 1:
                gauges[name] = ratio
    return gauges


def _lid(cell: str | None) -> int:
    match = _NUMBER.match(cell or "")
    return int(match[0]) if match else 0


def _unquoted(cell: str) -> str:
    return cell.removeprefix('"').removesuffix('"')
