"""Switches' forwarding tables, and when a live fabric's were read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fabwatch.model.topology import (
    Port,
)
from fabwatch.util.arrays import Bytes

NO_ROUTE = 255
HIGH_PORT = 128  # Without -a, some builds of dump_fts take a port from here on to be invalid.


class ForwardingTable(NamedTuple):
    switch: str
    guid: int | None
    out_port: Bytes  # By destination address. 0 is the switch itself.
    # Whom the dump says that each address belongs to: an adapter's port, with its port GUID, or
    # None for a switch. The tables of a subnet share one mapping.
    owners: Mapping[int, Port | None] | None = None
    has_planes: bool = False  # Each cable has four port numbers, as on an XDR Q3200.
    omits_last: bool = False  # The tool left out the last address's entry, whatever it is.
    omits_high: bool = False  # The tool may have left out the entries for `HIGH_PORT` and above.


@dataclass(frozen=True, eq=False)
class Routes:
    """All switches' forwarding tables. A source returns the same object until they change."""

    tables: tuple[ForwardingTable, ...]
    warnings: tuple[str, ...] = ()  # About a saved file.


class Dump(NamedTuple):
    """A live fabric's tables. A source returns the same object until it has read one again."""

    routes: Routes
    read_at: Mapping[str, float]  # By switch: when the last reading that it answered began.
    began_at: float  # Of the last dump of all switches. One read before then did not answer it.
    is_steady: bool  # That dump changed no table, nor has any reading since, so none is torn.
