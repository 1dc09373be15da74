"""Reads what changes slowly on a host's Ethernet ports: LLDP neighbours and modules."""

from collections.abc import Callable, Mapping

from fabwatch.collectors import commands
from fabwatch.collectors.periodic import Periodic
from fabwatch.formats.ethernet.lldp import Neighbour, cabling, parse_lldp
from fabwatch.formats.ethernet.module import parse_module
from fabwatch.model.batch import Row
from fabwatch.model.topology import Module, Topology
from fabwatch.util.errors import ParseError, SetupError, SourceError
from fabwatch.util.units import MINUTE, plural

_EVERY = MINUTE
_TIMEOUT = 3
# A link that has just come back is silent until the switch next speaks, and is the same cable.
_FORGET_AFTER = 10 * MINUTE


class Neighbours:
    """Remembers LLDP neighbours, because lldpd forgets one as soon as its link goes down."""

    def __init__(self, host: str, clock: Callable[[], float]) -> None:
        self._host, self._clock = host, clock
        self._timer = Periodic(clock, _EVERY)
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
            listed = await _query()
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


async def _query() -> dict[str, Neighbour]:
    try:
        tool = commands.find_tool("lldpctl", "lldpd")
    except SetupError:  # Debian lets only the group adm run it.
        raise SourceError("lldpctl is not installed, or this user may not run it") from None
    output = await commands.run(tool, "-f", "json", seconds=_TIMEOUT)
    if output.status:
        # Its errors begin with the time, which would make each one look new.
        raise SourceError(f"lldpctl failed: {output.error_text.rpartition('] ')[2]}")
    return parse_lldp(output.stdout)


class Modules:
    def __init__(self, clock: Callable[[], float], every: float, seconds: float) -> None:
        self.refresh, self._seconds = Periodic(clock, every), seconds
        # By interface:
        self._known: dict[str, tuple[Module, frozenset[int | None]]] = {}  # With its lit lanes.
        self._unreported: dict[str, dict[str, float]] = {}
        self._errors: dict[str, str] = {}

    @property
    def note(self) -> str | None:
        return next(iter(self._errors.values()), None)

    def add_to(self, rows: Mapping[str, Row]) -> None:
        """Add the modules to a sweep. Each reading is added once, or it would count as several."""
        for name in rows.keys() & self._known.keys():
            rows[name].gauges |= self._unreported.pop(name, {})
            rows[name].details = rows[name].details._replace(module=self._known[name][0])

    def start_if_due(self, tool: str, interfaces: list[str]) -> None:
        if self.refresh.is_due():
            self._errors = {x: text for x, text in self._errors.items() if x in interfaces}
            self.refresh.start(self._read_all(tool, interfaces))

    async def _read_all(self, tool: str, interfaces: list[str]) -> None:
        for name in interfaces:  # One at a time: a read can hold a lock that the sweep needs.
            try:
                await self._read(tool, name)
                self._errors.pop(name, None)
            except (SourceError, ParseError) as error:
                self._errors[name] = f"cannot read the module in {name}: {error}"

    async def _read(self, tool: str, name: str) -> None:
        output = await commands.run(tool, "-m", name, seconds=self._seconds)
        if reading := parse_module(output.stdout):
            before, lit = self._known.get(name, (None, frozenset()))
            lit = reading.lit | lit if before == reading.module else reading.lit
            self._known[name] = reading.module, lit
            self._unreported[name] = reading.gauges(lit)
        elif "not permitted" in output.stderr:
            raise SourceError("that needs root or CAP_NET_ADMIN")
        elif "0x0000:" in output.stdout:
            raise SourceError("this ethtool prints it only as hex")
        # Any other failure is an empty cage, or a port that has none.
