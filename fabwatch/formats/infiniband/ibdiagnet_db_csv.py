"""`ibdiagnet2.db_csv`: tables between START_NAME and END_NAME, each with a header row."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

from fabwatch.formats.infiniband.ib_rates import LANE_GBPS, LANES, rate_gauges, with_logical_state
from fabwatch.formats.infiniband.ibnetdiscover import Device, End
from fabwatch.formats.infiniband.scan import Scan, count
from fabwatch.model.catalogue import lookup, normalize_name
from fabwatch.model.topology import Details, Module
from fabwatch.util.errors import ParseError

DB_CSV_MARK = re.compile(r"^START_(?:NODES|PORTS|LINKS|PM_INFO)[ \t,]*$", re.MULTILINE)
_CELL = re.compile(r'(?:^|,)(?:"(.*?)"(?=,|$)|([^,]*))')  # Quotes inside quotes are not doubled.
_INTEGER = re.compile(r"0x[0-9a-fA-F]{1,16}|[0-9]{1,20}")
_MAX_ROW = 1 << 16
_UNKNOWN = ("", "N/A", "NA", "ERR", "-1")
_SWITCH, _DISABLED, _LINKED = 2, 3, (5, 6)
# A byte each for the first speeds, the extended ones, the vendor's, and the second extension.
_SPEEDS = {1: "SDR", 2: "DDR", 4: "QDR", 1 << 16: "FDR10", 1 << 24: "XDR"} | {
    1 << bit: name for bit, name in enumerate(("FDR", "EDR", "HDR", "NDR"), 8)
}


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
    scan = Scan(has_node_guids=True)
    for section, read in _SECTIONS.items():
        for record in _records(text, section):
            read(scan, record)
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
            gauges["max_speed_gbps"] = widest * fastest
    scan.row(end).gauges = gauges


def _fastest(mask: int | None) -> float | None:
    return max((LANE_GBPS[x] for bit, x in _SPEEDS.items() if (mask or 0) & bit), default=None)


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
    module = Module(record.text("vendor"), record.text("pn"), record.text("sn"))
    if any(module):
        scan.row(record.end(scan)).details = Details(module)


_lookup = lru_cache(maxsize=1024)(lookup)
_SECTIONS: dict[str, Callable[[Scan, _CsvRow], None]] = {
    "NODES": _node,
    "PORTS": _port,
    "LINKS": _link,
    "PM_INFO": _counters,
    "CABLE_INFO": _module,
}
