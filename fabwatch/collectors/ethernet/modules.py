"""Reads this host's Ethernet modules in the background, because their bus is slow."""

from collections.abc import Callable, Mapping

from fabwatch.collectors import commands
from fabwatch.collectors.periodic import Periodic
from fabwatch.formats.ethernet.module import parse_module
from fabwatch.model.batch import Row
from fabwatch.model.topology import Module
from fabwatch.util.errors import ParseError, SourceError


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
