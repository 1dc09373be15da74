"""The hosts table, for adapters whose descriptions do not name their host."""

import re

from fabwatch.formats import rows
from fabwatch.formats.table import Table
from fabwatch.model.topology import HostEntry

REQUIRED = ("guid", "host")
OPTIONAL = ("device", "rail", "rack")

_GUID = re.compile(r"(?:0x)?([0-9a-f]{1,16})", re.IGNORECASE)


def parse_hosts(table: Table) -> dict[int, HostEntry]:
    """By node or port GUID."""
    hosts = rows.required(table, "host")
    entries = map(HostEntry, hosts, rows.texts(table, "device"), rows.texts(table, "rack"))
    by_guid: dict[int, HostEntry] = {}
    for row, (text, entry) in enumerate(zip(rows.required(table, "guid"), entries, strict=True)):
        match = _GUID.fullmatch(text.replace(":", ""))
        if not match:
            raise table.columns["guid"].error(row, "a GUID such as 0x0002c90300000050")
        if by_guid.setdefault(int(match[1], 16), entry) != entry:
            raise table.columns["guid"].error(row, "each GUID only once")
    return by_guid
