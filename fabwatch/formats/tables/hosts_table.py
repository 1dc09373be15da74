"""The hosts table, for adapters whose descriptions do not name their host."""

import re

import pyarrow as pa

from fabwatch.formats.tables import rows
from fabwatch.formats.tables.columns import ParsedTable
from fabwatch.model.topology import HostEntry

REQUIRED = ("guid", "host")
OPTIONAL = ("device", "rail", "rack")

_GUID = re.compile(r"(?:0x)?([0-9a-f]{1,16})", re.IGNORECASE)


def parse_hosts(table: ParsedTable) -> dict[int, HostEntry]:
    """Return the hosts by node or port GUID."""
    hosts = rows.required(table, "host")
    entries = map(HostEntry, hosts, rows.names(table, "device"), rows.names(table, "rack"))
    by_guid: dict[int, HostEntry] = {}
    for row, (guid, entry) in enumerate(zip(_guids(table), entries, strict=True)):
        if by_guid.setdefault(guid, entry) != entry:
            raise table.columns["guid"].error(row, "each GUID only once")
    return by_guid


def _guids(table: ParsedTable) -> list[int]:
    cells = table.require("guid").cells
    if pa.types.is_integer(cells.type) and not table.origin.sheets:  # From Parquet.
        return [guid % 2**64 for guid in cells.to_pylist()]
    return [int(digits, 16) for digits in rows.required(table, "guid", _hexadecimal)]


def _hexadecimal(text: str) -> str:
    match = _GUID.fullmatch(text.replace(":", ""))
    # Digits alone may be decimal, or what is left when a spreadsheet took them for a number.
    if not match or (text.isdecimal() and len(text) != 16):
        raise ValueError("a GUID such as 0x0002c90300000050")
    return match[1]
