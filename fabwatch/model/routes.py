"""The switches' own forwarding tables."""

from dataclasses import dataclass
from typing import NamedTuple

from fabwatch.util.arrays import Bytes

NO_ROUTE = 255


class ForwardingTable(NamedTuple):
    switch: str
    guid: int | None
    out_port: Bytes  # By destination address. 0 is the switch itself.


@dataclass(frozen=True, eq=False)
class Routes:
    """All switches' forwarding tables. A source returns the same object until they change."""

    tables: tuple[ForwardingTable, ...]
