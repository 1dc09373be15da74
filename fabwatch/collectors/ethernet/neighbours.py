"""Reads this host's cabling from lldpd."""

from collections.abc import Callable, Mapping

from fabwatch.collectors import commands
from fabwatch.collectors.base import (
    Periodic,
)
from fabwatch.formats.ethernet.lldp import Neighbour, cabling, parse_lldp
from fabwatch.model.batch import Row
from fabwatch.model.topology import Topology
from fabwatch.util.errors import ParseError, SetupError, SourceError
from fabwatch.util.units import MINUTE, plural

_LLDP_EVERY = MINUTE
_LLDP_TIMEOUT = 3
# A link that has just come back is silent until the switch next speaks, and is the same cable.
_FORGET_AFTER = 10 * MINUTE


class Neighbours:
    """Remembers LLDP neighbours, because lldpd forgets one as soon as its link goes down."""

    def __init__(self, host: str, clock: Callable[[], float]) -> None:
        self._host, self._clock = host, clock
        self._timer = Periodic(clock, _LLDP_EVERY)
        self._known: dict[str, Neighbour] = {}
        # When each was last listed, or its link was down.
        self._confirmed_at: dict[str, float] = {}
        self._topology = cabling(host, {})
        self.note: str | None = None

    async def cabling(self, interfaces: Mapping[str, Row]) -> Topology:
        """Return the cabling, as the same object until something changes."""
        now = self._clock()
        self._confirmed_at |= {
            name: now for name, x in interfaces.items() if x.gauges.get("up") == 0
        }
        if not self._timer.is_due():
            return self._topology
        self._timer.restart()
        try:
            listed = await _query_lldp()
        except (SourceError, ParseError) as error:
            self.note = f"{'keeping the last' if self._known else 'no'} cabling from LLDP: {error}"
            return self._topology
        self._confirmed_at |= dict.fromkeys(listed, now)
        moved = set(listed.values())
        kept = {
            name: neighbour
            for name, neighbour in self._known.items()
            if neighbour not in moved and now - self._confirmed_at[name] < _FORGET_AFTER
        }
        self._known = {name: x for name, x in sorted((kept | listed).items()) if name in interfaces}
        self._confirmed_at = {name: self._confirmed_at[name] for name in self._known}
        by_port = {interfaces[name].port.port: x for name, x in self._known.items()}
        if (topology := cabling(self._host, by_port)) != self._topology:
            self._topology = topology
        self.note = f"LLDP names the far end of {len(by_port)} of {plural(len(interfaces), 'port')}"
        return self._topology


async def _query_lldp() -> dict[str, Neighbour]:
    try:
        tool = commands.find_tool("lldpctl", "lldpd")
    except SetupError:  # Debian lets only the group adm run it.
        raise SourceError("lldpctl is not installed, or this user may not run it") from None
    output = await commands.run(tool, "-f", "json", seconds=_LLDP_TIMEOUT)
    if output.status:
        # Its errors begin with the time, which would make each one look new.
        raise SourceError(f"lldpctl failed: {output.error_text.rpartition('] ')[2]}")
    return parse_lldp(output.stdout)
