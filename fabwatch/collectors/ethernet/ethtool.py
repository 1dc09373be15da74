"""Collects this host's Ethernet ports and modules from `ethtool` and sysfs."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from fabwatch.collectors import commands
from fabwatch.collectors.base import (
    Collector,
    CollectorContext,
    CollectorSettings,
    Periodic,
)
from fabwatch.collectors.ethernet.interfaces import Interface, InterfaceFinder
from fabwatch.collectors.ethernet.neighbours import Neighbours
from fabwatch.collectors.sysfs import this_host
from fabwatch.formats.ethernet.ethtool import (
    is_known_driver,
    parse_fec,
    parse_interface,
    parse_link,
    parse_statistics,
)
from fabwatch.formats.ethernet.module import parse_module
from fabwatch.formats.infiniband.host_ports import unknown_drivers_warning
from fabwatch.formats.module_facts import version
from fabwatch.model.address_table import host_addresses
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.catalogue import CounterAlias
from fabwatch.model.settings import ConfigPath, Period
from fabwatch.model.source_health import Exclusion
from fabwatch.model.topology import Module, Node, Role, Topology
from fabwatch.util.errors import ParseError, SourceError
from fabwatch.util.tasks import DaemonThreadExecutor

ROOT = Path("/sys/class/net")
_RANK = 0  # ethtool reads the physical port, while sysfs sees only RDMA traffic.
_MAX_CONCURRENT = 4
_TIMEOUT = 10


class EthtoolSettings(CollectorSettings):
    type: Literal["ethtool"] = "ethtool"  # This host's Ethernet ports.
    root: ConfigPath = ROOT  # The sysfs folder that lists the interfaces.
    host: str | None = None  # This host's name. The default is its short name.
    # Names or patterns to watch. The default is the physical interfaces, or else all.
    interfaces: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()  # Names or patterns of interfaces or RDMA devices to leave out.
    lldp: bool = True  # Whether to ask lldpd for the cabling.
    modules: bool = True  # Whether to read the optical modules, and the adapters' firmware.
    modules_every: Period = 60.0  # The time between two reads of a module.

    def build(self, name: str, context: CollectorContext) -> Collector:
        return EthtoolCollector(name, self, context)


class EthtoolCollector(Collector):
    def __init__(self, name: str, settings: EthtoolSettings, context: CollectorContext) -> None:
        self.source = SourceInfo(name, _RANK)
        self._settings, self._clock = settings, context.clock
        self._host = settings.host or this_host()
        self._topology = Topology((Node(self._host, Role.HOST),), ())
        self._neighbours = Neighbours(self._host, self._clock) if settings.lldp else None
        self._modules = Modules(self._clock, settings.modules_every, _TIMEOUT)
        self._reader = DaemonThreadExecutor()
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT)
        self._has_statistics: set[str] = set()
        self._finder = InterfaceFinder(
            settings.root, self._host, settings.interfaces, settings.exclude
        )
        self._unknown_drivers: dict[str, str] = {}  # By interface.
        self.exclusion = Exclusion.on_host(self._host, settings.exclude)

    async def collect(self) -> Batch:
        tool = commands.find_tool("ethtool", "ethtool")
        interfaces = await self._reader.call(self._finder.read)
        self.exclusion = self._finder.exclusion
        if not interfaces:
            raise SourceError(f"{self._settings.root} holds no Ethernet interface to watch")
        read = await asyncio.gather(*(self._read(tool, *each) for each in interfaces.items()))
        rows, time = dict(zip(interfaces, read, strict=True)), self._clock()
        if self._settings.modules:
            self._modules.start_if_due(tool, list(rows))
            if self._is_only_sweep:
                await self._modules.refresh.wait(_TIMEOUT)
            self._modules.add_to(rows)
        if self._neighbours:
            self._topology = await self._neighbours.cabling(rows)
        notes = self._neighbours.note if self._neighbours else None, self._modules.note
        unknown = {name: x for name, x in self._unknown_drivers.items() if name in interfaces}
        self.note = "; ".join(filter(None, (*notes, unknown_drivers_warning(unknown)))) or None
        return Batch.from_rows(self.source, time, read, self._topology)

    async def close(self) -> None:
        await self._modules.refresh.close()

    async def _read(self, tool: str, name: str, interface: Interface) -> Row:
        queries = ("-S", name), ("-I", "--show-fec", name), (name,)
        counted, fec, settings = await asyncio.gather(*(self._query(tool, *x) for x in queries))
        if statistics := parse_statistics(counted):
            self._has_statistics.add(name)
            self._unknown_drivers.pop(name, None)
            if interface.port.is_host_device and not is_known_driver(statistics):
                self._unknown_drivers[name] = interface.driver
        # The kernel's counts differ from the driver's, so they cannot replace them.
        if failed := not statistics and name in self._has_statistics:
            interface.state.pop("carrier_down_count", None)
        row = parse_interface(interface.port, statistics, interface.state)
        row.addresses = host_addresses(interface.pci, [name])
        for value, count in interface.rdma_counters.items():
            row.count(CounterAlias(value), count)
        with suppress(ParseError):
            if not failed:
                _add_fec(row, parse_fec(fec))
        with suppress(ParseError):
            gauges, reason = parse_link(settings)
            if gauges.get("up") == row.gauges.get("up", gauges.get("up")):  # Else it just changed.
                row.gauges = gauges | row.gauges
                row.details = row.details._replace(down_reason=reason)
        row.gauges["ethernet"] = float(not interface.is_slingshot)
        return row

    async def _query(self, *argv: str) -> str:
        """Run ethtool and ignore its exit status, which is an error if any part is unsupported."""
        async with self._slots:
            try:
                return (await commands.run(*argv, seconds=_TIMEOUT)).stdout
            except SourceError:
                return ""


def _add_fec(row: Row, counts: dict[str, int]) -> None:
    for value, count in counts.items():
        if value not in row.counters:
            row.count(CounterAlias(value), count)


class Modules:
    """Reads the modules and the firmware in the background, because their bus is slow."""

    def __init__(self, clock: Callable[[], float], every: float, seconds: float) -> None:
        self.refresh, self._seconds = Periodic(clock, every), seconds
        # By interface:
        self._known: dict[str, tuple[Module, frozenset[int | None]]] = {}  # With its lit lanes.
        self._unreported: dict[str, dict[str, float]] = {}
        self._errors: dict[str, str] = {}
        self._firmware: dict[str, str | None] = {}  # The adapter's.

    @property
    def note(self) -> str | None:
        return next(iter(self._errors.values()), None)

    def add_to(self, rows: Mapping[str, Row]) -> None:
        """Add the modules to a sweep. Each reading is added once, or it would count as several."""
        for name in rows.keys() & self._firmware.keys():
            rows[name].details = rows[name].details._replace(firmware=self._firmware[name])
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
            with suppress(SourceError):
                about = (await commands.run(tool, "-i", name, seconds=self._seconds)).stdout
                line = about.partition("firmware-version:")[2].partition("\n")[0]
                self._firmware[name] = version(line)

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
