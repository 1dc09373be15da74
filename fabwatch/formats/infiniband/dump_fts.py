"""Unicast forwarding tables, from `dump_fts`, `ibroute`, `opensm-lfts.dump` or an `.fdbs` file."""

import re
import textwrap
from collections import defaultdict

import numpy as np

from fabwatch.formats.infiniband.ib_names import Namer, switch_names
from fabwatch.formats.infiniband.planes import ONE_CHIP
from fabwatch.formats.text import HEAD_BYTES
from fabwatch.model.routes import HIGH_PORT, NO_ROUTE, ForwardingTable, Routes
from fabwatch.model.topology import Port
from fabwatch.util.arrays import Bytes, Indices
from fabwatch.util.errors import ParseError
from fabwatch.util.units import list_some

TABLE_START = "Unicast lids ["

HEADER = re.compile(
    r"Unicast lids \[(\w+)-(0x[0-9a-f]{1,4}|[0-9]{1,5})\] of switch .*?guid 0x([0-9a-f]{1,16})"
    r"(?: \((?:'(.*)'|(.*))\))?:.*"
    r"(?:\s*Lid\s+Out\s+Destination\s+Port\s+Info)?"
)
_BY_DUMP_FTS = "slid 0; dlid 0;"  # ibroute gives a LID, or 65535 for these.
_TABLE_END = " lids dumped"
_TOTAL = re.compile(r"\s*([0-9]{1,5})( valid)?")
_UNREAD = re.compile(r"SubnGet\(LFT\) failed on switch .* Node GUID 0x([0-9a-f]{1,16})")
_OWNER = re.compile(r"(Switch )?portguid 0x([0-9a-f]{1,16})(?:: '(.*)')?")

FDBS_HEADER = re.compile(r"dump_ucast_routes: Switch 0x([0-9a-fA-F]{1,16})")
_FDBS_ENTRY = re.compile(r"^0x([0-9a-fA-F]{4}) : (\d{3}|UNREACHABLE)", re.MULTILINE)

_BLOCK = 64  # A switch gives this many entries in one answer.
_ENTRY_WIDTH = len("0x001f 033 ")  # What follows names the destination.
_DIGIT = np.full(256, 99, np.uint8)
_DIGIT[list(b"0123456789abcdef")] = _DIGIT[list(b"0123456789ABCDEF")] = range(16)
_STARTS_NO_ENTRY = np.isin(np.arange(256), list(b"\n\r#"))
_EDITED = "the table of {} does not match its count of entries: it was edited, or lines were lost"


class _Owners:
    """Whom each LID belongs to. Every table of a subnet repeats it, so each LID is read once."""

    def __init__(self) -> None:
        self.ports: dict[int, Port | None] = {}
        self._guids = np.zeros(1 << 16, np.uint64)

    def read(self, body: bytes, lids: Indices, starts: Indices) -> "_Owners":
        """Add a table's words. Return the object that has them, a new one for another subnet."""
        is_known = self._guids[lids] > 0
        for at in np.flatnonzero(is_known)[:1].tolist():
            if (match := _owner(body, starts[at])) and int(match[2], 16) != self._guids[lids[at]]:
                return _Owners().read(body, lids, starts)
        namer = Namer()
        for lid, start in zip(lids[~is_known].tolist(), starts[~is_known].tolist(), strict=True):
            if match := _owner(body, start):
                self._guids[lid] = guid = int(match[2], 16)
                if match[3] is None and lid - 1 in self.ports and self._guids[lid - 1] == guid:
                    self.ports[lid] = self.ports[lid - 1]  # A further LID of an LMC above 0.
                else:
                    self.ports[lid] = None if match[1] else namer.adapter_port(guid, match[3] or "")
        return self


def _owner(body: bytes, start: int) -> re.Match[str] | None:
    return _OWNER.search(body[start : body.find(b"\n", start)].decode())


def parse_dump_fts(text: str) -> Routes:
    """Parse each switch's forwarding table. If a switch has several, the last whole one is used."""
    text = text.replace("\xa0", " ")
    if f"  {TABLE_START}" in text[:HEAD_BYTES]:  # Indented, as in a ticket.
        text = textwrap.dedent(text)
    if TABLE_START not in text and FDBS_HEADER.search(text):
        return _parse_fdbs(text)
    headers, unread, owners = list(HEADER.finditer(text)), unread_switches(text), _Owners()
    if not headers:
        raise ParseError("no 'Unicast lids' line: this is not the output of dump_fts or ibroute")
    descriptions = {int(x[3], 16): x[4] or x[5] or "" for x in headers}
    names, tables, warnings = switch_names(descriptions), {}, defaultdict[str, list[str]](list)
    for header, limit in zip(headers, [*(x.start() for x in headers[1:]), len(text)], strict=True):
        guid, end = int(header[3], 16), text.find(_TABLE_END, header.end(), limit)
        last_line = text.rfind("\n", header.end(), max(end, 0)) + 1
        total = _TOTAL.fullmatch(text, last_line, end) if last_line else None
        if guid in unread:
            warnings["dump_fts could not read the table of {}"].append(names[guid])
        elif not total or header[1] not in ("0x0", "0x1", "0", "1"):
            warnings["the table of {} is cut short"].append(names[guid])
        else:
            body = text[header.end() : last_line].encode("ascii", errors="replace")  # Same length.
            lids, ports, starts = _entries(body, text, header.end())
            # Without "valid", OpenSM gives its highest address here, and no count.
            if total[2] and int(total[1]) != len(lids):
                warnings[_EDITED].append(names[guid])
            if is_named := b"portguid" in body:
                owners = owners.read(body, lids, starts)
            table = _table(text, header, lids, ports)
            # dump_fts and ibroute stop one block short if the highest LID is the first of a block.
            is_short = header[1] == "0x0" and len(table) % _BLOCK == 1 and table[-1] == NO_ROUTE
            tables[guid] = ForwardingTable(
                names[guid],
                guid,
                table,
                owners.ports if is_named else None,
                has_planes=bool(ONE_CHIP.fullmatch(descriptions[guid])),
                omits_last=bool(is_short and len(table) > 1),
                omits_high=bool(
                    total[2] and _BY_DUMP_FTS in header[0] and (ports < HIGH_PORT).all()
                ),
            )
    said = tuple(message.format(list_some(each)) for message, each in warnings.items())
    if not tables:
        raise _error(f"{said[0]}; dump the tables again", text, headers[0].start())
    if max(text.count(TABLE_START), text.count(_TABLE_END)) > len(headers):
        said += ("a table's 'Unicast lids' line is damaged or missing",)
    return Routes(tuple(tables.values()), said)


def _parse_fdbs(text: str) -> Routes:
    """Parse OpenSM's or ibdiagnet's list, which names no switch and marks no table's end."""
    tables, parts = {}, FDBS_HEADER.split(text)
    for guid, body in zip((int(x, 16) for x in parts[1::2]), parts[2::2], strict=True):
        if "PLFT_NUM: 1" in body:
            raise ParseError("it has several private tables for a switch; save dump_fts instead")
        ports = {
            int(x, 16): int(y) if y.isdecimal() else NO_ROUTE for x, y in _FDBS_ENTRY.findall(body)
        }
        out_port = np.full(max(ports, default=0) + 1, NO_ROUTE, np.uint8)
        out_port[list(ports)] = np.minimum(list(ports.values()), NO_ROUTE)
        tables[guid] = ForwardingTable(f"{guid:#018x}", guid, out_port)
    *others, last = tables.values()
    if others and len(last.out_port) < min(len(table.out_port) for table in others):
        return Routes(tuple(others), (f"the table of {last.switch} is cut short",))
    return Routes(tuple(tables.values()))


def unread_switches(stderr: str) -> set[int]:
    """Find the switches whose tables are wrong.

    For a block that it cannot read, dump_fts repeats the previous one and still exits with 0.
    """
    return {int(guid, 16) for guid in _UNREAD.findall(stderr)}


def _table(text: str, header: re.Match[str], lids: Indices, ports: Indices) -> Bytes:
    top = int(header[2], 16 if header[2].startswith("0x") else 10)
    if np.any(lids > top) or np.any(np.bincount(lids) > 1):
        raise _error("this table's addresses are repeated or out of range", text, header.start())
    table = np.full(top + 1, NO_ROUTE, np.uint8)
    table[lids] = ports
    return table


def _entries(body: bytes, text: str, begin: int) -> tuple[Indices, Indices, Indices]:
    """Parse a table's LIDs, ports and line starts with NumPy: a fabric has tens of millions."""
    data = np.frombuffer(body + b"\n" * _ENTRY_WIDTH, np.uint8)
    starts = np.flatnonzero(data[: len(body)] == ord("\n")) + 1
    starts = starts[~_STARTS_NO_ENTRY[data[starts]]]
    columns = np.lib.stride_tricks.sliding_window_view(data, _ENTRY_WIDTH)[starts].T
    lid_digits, port_digits = _DIGIT[columns[2:6]], _DIGIT[columns[7:10]]
    lids, ports = _number(lid_digits, 16), _number(port_digits, 10)
    valid = (columns[0] == ord("0")) & (columns[1] == ord("x")) & (columns[6] == ord(" "))
    valid &= (columns[10] <= ord(" ")) & (ports <= NO_ROUTE)
    for digits, base in ((lid_digits, 16), (port_digits, 10)):
        for digit in digits:
            valid &= digit < base
    if not valid.all():
        at = begin + int(starts[valid.argmin()])
        line = text[at : at + 80].partition("\n")[0]
        raise _error(f"expected an entry such as '0x001f 033', got {line!r}", text, at)
    return lids, ports, starts


def _number(digits: Bytes, base: int) -> Indices:
    number = np.zeros(digits.shape[1], np.intp)
    for digit in digits:
        number = number * base + digit
    return number


def _error(message: str, text: str, position: int) -> ParseError:
    return ParseError(message, text.count("\n", 0, position) + 1)
