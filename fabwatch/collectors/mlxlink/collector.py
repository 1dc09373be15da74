"""Collects raw BER, lanes, FEC histograms and modules, one port at a time in the background."""

from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import Field

from fabwatch.collectors import sysfs
from fabwatch.collectors.base import Collector, CollectorContext
from fabwatch.collectors.infiniband.diags import Tools
from fabwatch.collectors.infiniband.discovery import FabricSettings
from fabwatch.collectors.infiniband.inventory import Targets
from fabwatch.collectors.mlxlink.poller import Poller, RateLimit
from fabwatch.collectors.mlxlink.tool import ReachablePorts, Tool, find_command, in_band, local
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.settings import ConfigPath, Period
from fabwatch.model.source_health import SourceHealth
from fabwatch.util.errors import SourceError
from fabwatch.util.tasks import DaemonThreadExecutor
from fabwatch.util.units import MINUTE

_RANK = 4  # Its samples are the sparsest.
_POLL_TIMEOUT = 30
# A port may be polled only once an hour, so its state and downs are left to faster sources.
# The printed ratios are averages since the last clear; the counts give the present ones.
_LEFT_OUT = (
    *("up", "enabled", "link_downs", "link_recoveries", "symbol_errors"),
    *("raw_ber", "effective_ber"),
)


class MlxlinkSettings(FabricSettings):
    type: Literal["mlxlink"] = "mlxlink"  # Raw BER and modules of InfiniBand ports, in turn.
    # Whether to poll every port, or only this host's adapters.
    scope: Literal["fabric", "local"] = "fabric"
    # The command to run. The default is `mlxlink`, or else `mstlink`.
    command: tuple[str, ...] = ()
    # The most polls to start in a second.
    ports_per_second: float = Field(default=2, ge=0.001, le=1000)
    parallel: int = Field(default=4, ge=1, le=64)  # The most polls to run at once.
    revisit: Period = MINUTE  # The least time between two polls of a port.
    root: ConfigPath = sysfs.ROOT  # For `local`: the sysfs folder that lists the devices.
    host: str | None = None  # For `local`: this host's name, by default its short one.

    def build(self, name: str, context: CollectorContext) -> Collector:
        return MlxlinkCollector(name, self, context)


class MlxlinkCollector(Collector):
    def __init__(self, name: str, settings: MlxlinkSettings, context: CollectorContext) -> None:
        self.source = SourceInfo(name, _RANK)
        self._settings, self._context = settings, context
        self._tools = Tools(settings.device, settings.port, settings.timeout, settings.m_key())
        self._discoverer = settings.discoverer(self._tools, context)
        self._thread = DaemonThreadExecutor()
        self._targets: Targets | None = None
        self._reachable: ReachablePorts | None = None
        self._poller: Poller | None = None

    async def collect(self) -> Batch:
        """Return the readings since the last call. Only the first call waits, for one port."""
        settings = self._settings
        if self._poller is None:
            tool = Tool(find_command(settings.command), min(settings.timeout, _POLL_TIMEOUT))
            limit = RateLimit(settings.ports_per_second, settings.parallel, settings.revisit)
            self._poller = Poller(tool, limit, self._context.clock)
        poller, reachable = self._poller, await self._find_ports()
        if not reachable.targets:
            raise SourceError(f"none of the {reachable.ports:,} ports is one that mlxlink can read")
        if reachable is not self._reachable:
            self._reachable = reachable
            poller.set_targets(reachable.targets)
        poller.queue.prioritize(self._context.suspects())
        await poller.begin()
        self.note = poller.describe(reachable.ports)
        arrived = poller.drain()
        rows, times = [_sparse(row) for row, _ in arrived], np.array([at for _, at in arrived])
        return replace(Batch.from_rows(self.source, 0, rows, reachable.topology), time=times)

    def describe(self, health: SourceHealth) -> SourceHealth:
        health = super().describe(health)
        if not self._poller:
            return health
        return replace(health, targets=len(self._poller.queue), failing=self._poller.failing)

    async def close(self) -> None:
        if self._poller:
            await self._poller.close()
        await self._discoverer.close()
        self._tools.close()

    async def _find_ports(self) -> ReachablePorts:
        """Return the ports to poll, as the same object until something changes."""
        settings, known = self._settings, self._reachable
        if settings.scope == "local":
            host = settings.host or sysfs.this_host()
            found = await self._thread.call(lambda: local(settings.root, host, settings.exclude))
            return known if known and known == found else found
        targets = await self._discoverer.targets()
        if known and targets is self._targets:
            return known
        via = f",{settings.device},{settings.port or 1}" if settings.device else ""
        switches = dict(self._discoverer.switches)
        found = await self._thread.call(lambda: in_band(targets, switches, via))
        self._targets = targets
        return found


def _sparse(row: Row) -> Row:
    row.counters = {x: each for x, each in row.counters.items() if not x.startswith(_LEFT_OUT)}
    row.gauges = {x: each for x, each in row.gauges.items() if not x.startswith(_LEFT_OUT)}
    return row
