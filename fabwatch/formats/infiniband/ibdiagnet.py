"""The files that ibdiagnet writes: `ibdiagnet2.db_csv`, `.net_dump`, `.net_dump_ext` and `.pm`."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

from fabwatch.formats.infiniband.ib_rates import (
    LANE_GBPS,
    LANES,
    SPEED_CODES,
    is_plane,
    nominal,
    rate_gauges,
    with_logical_state,
)
from fabwatch.formats.infiniband.ibnetdiscover import AGGREGATION_NODE, Device, End
from fabwatch.formats.infiniband.panel import QUANTUM_3, port_number, shows_split
from fabwatch.formats.infiniband.planes import plane_of_chip
from fabwatch.formats.infiniband.scan import Scan, count
from fabwatch.formats.infiniband.transcript import GUID, lines, unreadable
from fabwatch.formats.module_facts import is_one_piece, metres, month, version
from fabwatch.model.catalogue import lookup, normalize_name
from fabwatch.model.topology import Details, Module
from fabwatch.util.errors import ParseError

DB_CSV_MARK = re.compile(r"^START_(?:NODES|PORTS|LINKS|PM_INFO)[ \t,]*$", re.MULTILINE)
_CELL = re.compile(r'(?:^|,)(?:"(.*?)"(?=,|$)|([^,]*))')  # Quotes inside quotes are not doubled.
_INTEGER = re.compile(r"0x[0-9a-fA-F]{1,16}|[0-9]{1,20}")
_NO_CONNECTOR = "35"  # The code for a cable whose fibre cannot be unplugged from its ends.
_MAX_ROW = 1 << 16
_UNKNOWN = ("", "N/A", "NA", "ERR", "-1")
_SWITCH, _DISABLED, _LINKED = 2, 3, (5, 6)
NET_DUMP_MARK = re.compile(r": (?:IB#|#IB) *:[^\n]{0,100}: PhysSta")
_NODE = re.compile(rf'"(.*)", [^,]*, {GUID}, LID (\d{{1,5}})')
_NUMBER = re.compile(r"[0-9]{1,5}")
_RATIOS = {"Raw BER": "raw_ber", "Effective BER": "effective_ber"}

_Cells = dict[str, str]
PM_MARK = re.compile(r"Port=\S{1,30} Lid=0x[0-9a-fA-F]+ GUID=0x")
_PM_HEADER = re.compile(
    rf"Port=(\d{{1,3}}) Lid=0x([0-9a-fA-F]{{1,4}}) GUID={GUID} Device=(\d{{1,5}}) Port Name=(.*)"
)
_NAME = re.compile(r"([^/]+)/((?:[LS]\d+/)?[^/]+)/(.+)")  # System, node and port.
_LAST_CHIPS = re.compile(r"Port Name=([^/\n]+)/U[34]/")  # A Q3200 has only two.
_NAMELESS = re.compile(r"[SH][0-9a-f]{16}")
_AGGREGATION_NODE_ID = 0xCF09
_FIRST_SWITCH_ID = 0xA000  # Adapters' device IDs are all lower.
_PM_UNKNOWN = ("NA", "N/A", "ERR", "-1")


class _CsvRow:
    def __init__(self, cells: Mapping[str, str], line: int) -> None:
        self.cells, self._line = cells, line

    def text(self, name: str) -> str | None:
        text = self.cells.get(name, "").strip()
        return None if text in _UNKNOWN else text

    def number(self, name: str) -> int | None:
        text = self.text(name)
        if text and not _INTEGER.fullmatch(text):
            raise ParseError(f"expected a number for {name}, got {text[:40]!r}", self._line)
        return int(text, 16 if text.startswith("0x") else 10) if text else None

    def required(self, name: str) -> int:
        if (number := self.number(name)) is None:
            raise ParseError(f"this row has no {name}", self._line)
        return number

    def end(self, scan: Scan, suffix: str = "") -> End:
        column = "portnumber" if "portnumber" in self.cells else f"portnum{suffix}"
        end = self.required(f"nodeguid{suffix}"), self.required(column)
        if end[0] not in scan.fabric.devices or not scan.fabric.devices[end[0]].ports:
            scan.add_device(end, "", 0)
        return end


def parse_db_csv(text: str) -> Scan:
    """Parse the tables between START_NAME and END_NAME, each with a header row."""
    scan = Scan(has_node_guids=True)
    for section, read in _SECTIONS.items():
        for record in _records(text, section):
            read(scan, record)
    with suppress(ParseError):  # Nothing else depends on this table.
        firmware = dict(map(_firmware, _records(text, "NODES_INFO")))
        for (guid, _), row in scan.rows.items():
            row.details = row.details._replace(firmware=firmware.get(guid))
    return scan


def _records(text: str, section: str) -> Iterator[_CsvRow]:
    if not (start := re.search(rf"^START_{section}[ \t,]*$", text, re.MULTILINE)):
        return
    first = text.count("\n", 0, start.start()) + 1
    end = text.find(f"\nEND_{section}", start.end())
    if end < 0:
        raise ParseError(f"the file is cut short: there is no END_{section}", first)
    columns: list[str] = []
    for number, line in enumerate(text[start.end() : end].split("\n"), first):
        if not line.strip() or line.startswith("#"):
            continue
        cells = line.split(",")
        if '"' in line and len(line) < _MAX_ROW:
            cells = [quoted or plain for quoted, plain in _CELL.findall(line.strip())]
        if not columns:
            columns = [normalize_name(cell) for cell in cells]
        elif len(cells) < len(columns):
            raise ParseError(f"expected {len(columns)} cells, got {len(cells)}", number)
        else:
            yield _CsvRow(dict(zip(columns, cells, strict=False)), number)


def _node(scan: Scan, record: _CsvRow) -> None:
    scan.fabric.devices[record.required("nodeguid")] = Device(
        record.text("nodedesc") or "",
        record.number("nodetype") == _SWITCH,
        *(record.number(name) or 0 for name in ("numports", "deviceid", "systemimageguid")),
    )


def _port(scan: Scan, record: _CsvRow) -> None:
    end, fabric = record.end(scan), scan.fabric
    is_switch = fabric.devices[end[0]].is_switch
    if (lid := record.number("lid")) and not (is_switch and end[1]):
        fabric.lids[end] = lid
        if lmc := (record.number("lmc") or 0) % 8:
            fabric.lmcs[end] = lmc
    if (port_guid := record.number("portguid")) and not is_switch:
        fabric.port_guids[end] = port_guid
    if not end[1] or (state := record.number("portphystate")) is None:
        return
    gauges = {"up": float(state in _LINKED), "enabled": float(state != _DISABLED)}
    gauges = with_logical_state(gauges, str(record.number("portstate")))
    if gauges["up"]:
        lanes = LANES.get(record.number("linkwidthactv") or 0)
        gauges |= rate_gauges(lanes, _fastest(record.number("linkspeedactv")))
        widths = record.number("linkwidthen") or 0
        widest = max((n for bit, n in LANES.items() if widths & bit and n <= 4), default=0)
        if widest and (fastest := _fastest(record.number("linkspeeden"))):
            gauges["max_speed_gbps"] = fastest if is_plane(lanes, fastest) else widest * fastest
    scan.row(end).gauges = gauges


def _fastest(mask: int | None) -> float | None:
    return max((LANE_GBPS[x] for bit, x in SPEED_CODES.items() if (mask or 0) & bit), default=None)


def _link(scan: Scan, record: _CsvRow) -> None:
    near, far = record.end(scan, "1"), record.end(scan, "2")
    scan.row(near).gauges.setdefault("up", 1)
    scan.connect(near, far)


def _counters(scan: Scan, record: _CsvRow) -> None:
    row = scan.row(record.end(scan))
    for name in record.cells:
        if (alias := _lookup(name)) and (raw := record.number(name)) is not None:
            count(row, alias, raw)


def _module(scan: Scan, record: _CsvRow) -> None:
    text = record.text
    is_cable = is_one_piece(text("typedesc") or "") or text("connector") == _NO_CONNECTOR
    length = metres(text("lengthcopperoractive")) if is_cable else None
    facts = version(text("fwversion")), length, month(text("datecode"))
    module = Module(text("vendor"), text("pn"), text("sn"), None, *facts)
    if any(module):
        scan.row(record.end(scan)).details = Details(module)


def _firmware(record: _CsvRow) -> tuple[int, str | None]:
    numbers = (record.number(f"fwinfoextended{x}") for x in ("major", "minor", "subminor"))
    return record.required("nodeguid"), version(".".join(str(x or 0) for x in numbers))


_lookup = lru_cache(maxsize=1024)(lookup)
_SECTIONS: dict[str, Callable[[Scan, _CsvRow], None]] = {
    "NODES": _node,
    "PORTS": _port,
    "LINKS": _link,
    "PM_INFO": _counters,
    "CABLE_INFO": _module,
}


def parse_net_dump(text: str) -> Scan:
    """Parse each switch's cables, or from `.net_dump_ext` each port's BER."""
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
            scan.row(end).gauges = _net_dump_gauges(cells)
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
        description = _unquoted(cells.get("Neighbor Description", ""))
        number = numbers.get((guid, label)) or port_number(label, guid in split)
        plane = plane_of_chip(scan.fabric.devices[near[0]].description)
        if plane and not description.startswith("MF") and not (label.isdecimal() and label != "1"):
            number = plane  # An adapter's planes can share one label.
        far = guid, number or 1
        scan.add_device(far, description, _lid(cells.get("NLID")))
        labels.setdefault(far, label)
        scan.connect(near, far)


def _net_dump_gauges(cells: _Cells) -> dict[str, float]:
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


def parse_pm(text: str) -> Scan:
    """Parse every port's counters, which are in hexadecimal."""
    scan, row, four_chips = Scan(), None, set(_LAST_CHIPS.findall(text))
    for number, line in lines(text):
        name, _, value = line.partition("=")
        if header := _PM_HEADER.fullmatch(line):
            end, device_id = (int(header[3], 16), int(header[1])), int(header[4])
            is_switch = device_id >= _FIRST_SWITCH_ID
            description, label = _described(header[5], is_switch)
            if device_id == QUANTUM_3 and header[5].partition("/")[0] in four_chips:
                description = description.replace(":/", ":Q3400/")
            if device_id == _AGGREGATION_NODE_ID:
                description = AGGREGATION_NODE
            scan.add_device(end, description, int(header[2], 16), is_switch)
            scan.fabric.labels |= {end: label} if label != str(end[1]) and label else {}
            row = scan.row(end)
        elif name == "Port":
            raise unreadable(line, number)
        elif row and (alias := lookup(name)) and value not in _PM_UNKNOWN:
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
