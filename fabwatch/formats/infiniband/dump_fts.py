"""Unicast forwarding tables, from `dump_fts`, `ibroute` or OpenSM's `opensm-lfts.dump`."""

import re

import numpy as np

from fabwatch.formats.infiniband.ib_names import switch_names
from fabwatch.model.wiring import NO_ROUTE, ForwardingTable, Routes
from fabwatch.util.arrays import Bytes, Indices
from fabwatch.util.errors import ParseError

TABLE_START = "Unicast lids ["

HEADER = re.compile(
    r"Unicast lids \[\w+-(0x[0-9a-f]{1,4}|[0-9]{1,5})\] of switch .*?guid 0x([0-9a-f]{1,16})"
    r"(?: \((?:'(.*)'|(.*))\))?:[ \t\r]*"
    r"(?:\s*Lid\s+Out\s+Destination\s+Port\s+Info)?"
)
_TABLE_END = " lids dumped"
_TOTAL = re.compile(r"\s*([0-9]{1,5})( valid)?")
_UNREAD = re.compile(r"SubnGet\(LFT\) failed on switch .* Node GUID 0x([0-9a-f]{1,16})")

_ENTRY_WIDTH = len("0x001f 033 ")  # What follows names the destination, and is not needed.
_DIGIT = np.full(256, 99, np.uint8)
_DIGIT[list(b"0123456789abcdef")] = range(16)


def parse_dump_fts(text: str) -> Routes:
    """Parse each switch's forwarding table. If a switch has several, the last is used."""
    if failure := _UNREAD.search(text):
        raise _error("dump_fts could not read a table; run it again", text, failure.start())
    descriptions, tables, position = {}, {}, 0
    while header := HEADER.search(text, position):
        _check_between_tables(text, position, header.start())
        guid = int(header[2], 16)
        descriptions[guid] = header[3] or header[4] or ""
        tables[guid], position = _table(text, header)
    _check_between_tables(text, position, len(text))
    if not tables:
        raise ParseError("no 'Unicast lids' line: this is not the output of dump_fts or ibroute")
    names = switch_names(descriptions)
    return Routes(tuple(ForwardingTable(names[x], x, table) for x, table in tables.items()))


def unread_switches(stderr: str) -> set[int]:
    """Find the switches whose tables are wrong.

    For a block that it cannot read, dump_fts repeats the previous one and still exits with 0.
    """
    return {int(guid, 16) for guid in _UNREAD.findall(stderr)}


def _table(text: str, header: re.Match[str]) -> tuple[Bytes, int]:
    """Return a table's out ports, and the position in the text where it ends."""
    end = text.find(_TABLE_END, header.end())
    last_line = text.rfind("\n", header.end(), max(end, 0)) + 1
    total = _TOTAL.fullmatch(text, last_line, end) if last_line else None
    if not total:
        raise _error("this table is cut short: it has no 'lids dumped' line", text, header.start())
    lids, ports = _entries(text, header.end(), last_line)
    top = int(header[1], 16 if header[1].startswith("0x") else 10)
    if np.any(np.diff(lids) <= 0) or np.any(lids > top):
        raise _error(
            "this table's addresses are out of order or out of range", text, header.start()
        )
    # Without "valid", OpenSM gives its highest address here, and no count.
    if total[2] and int(total[1]) != len(lids):
        raise _error(f"{total[1]} entries were dumped, but {len(lids)} are here", text, end)
    table = np.full(top + 1, NO_ROUTE, np.uint8)
    table[lids] = ports
    return table, end + len(_TABLE_END)


def _entries(text: str, begin: int, end: int) -> tuple[Indices, Indices]:
    """Parse a table's LIDs and ports with NumPy, since a large fabric has tens of millions."""
    body = text[begin:end].encode("ascii", errors="replace")  # One byte for each character.
    data = np.frombuffer(body + b"\n" * _ENTRY_WIDTH, np.uint8)
    starts = np.flatnonzero(data[: len(body)] == ord("\n")) + 1
    starts = starts[(data[starts] != ord("\n")) & (data[starts] != ord("\r"))]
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
    return lids, ports


def _number(digits: Bytes, base: int) -> Indices:
    number = np.zeros(digits.shape[1], np.intp)
    for digit in digits:
        number = number * base + digit
    return number


def _check_between_tables(text: str, begin: int, end: int) -> None:
    """Raise if the text between two tables holds part of a damaged unicast table."""
    for mark in (TABLE_START, _TABLE_END):
        if (at := text.find(mark, begin, end)) >= 0:
            raise _error("a table's 'Unicast lids' line is damaged or missing", text, at)


def _error(message: str, text: str, position: int) -> ParseError:
    return ParseError(message, text.count("\n", 0, position) + 1)
