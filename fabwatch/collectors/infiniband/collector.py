"""Collects every switch and adapter port of an InfiniBand fabric, from one management node."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import Field

from fabwatch.collectors.base import Collector, CollectorContext
from fabwatch.collectors.infiniband.diags import DiagsReader, Tools
from fabwatch.collectors.infiniband.direct import DirectReader
from fabwatch.collectors.infiniband.discovery import FabricSettings
from fabwatch.collectors.infiniband.forwarding import RouteReader
from fabwatch.collectors.infiniband.inventory import Targets
from fabwatch.collectors.infiniband.managers import ManagerReader
from fabwatch.collectors.infiniband.states import StateWatch
from fabwatch.collectors.infiniband.suspects import SuspectReader
from fabwatch.collectors.infiniband.worker import Limits
from fabwatch.formats.infiniband.ibnetdiscover import End
from fabwatch.formats.infiniband.plane_values import PlaneCombiner
from fabwatch.model.batch import MISSING, Batch, SourceInfo
from fabwatch.model.settings import Period
from fabwatch.model.source_health import Exclusion, SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.subnet import has_master
from fabwatch.model.topology import Port
from fabwatch.util.errors import SetupError, SourceError
from fabwatch.util.units import MINUTE, plural

_RANK = 1
_FAILURES_BEFORE_FALLBACK = 3
_RETRY_DIRECT_AFTER = 30 * MINUTE
_SILENT = "the fabric does not answer; is this node's own link up?"
_NO_COMMANDS = "the infiniband-diags commands cannot read every plane of a multi-plane XDR adapter"

log = logging.getLogger(__name__)


class InfinibandSettings(FabricSettings):
    type: Literal["infiniband"] = "infiniband"  # A whole InfiniBand fabric, in band.
    # Whether to send datagrams directly or run commands. `auto` uses the first that works.
    method: Literal["auto", "direct", "commands"] = "auto"
    library: str = "libibumad.so.3"  # The name or absolute path of libibumad.
    # The most datagrams that may be unanswered at once.
    in_flight: int = Field(default=32, ge=1, le=256)
    # The most datagrams that may be unanswered by one switch.
    in_flight_per_switch: int = Field(default=4, ge=1, le=256)
    query_timeout: Period = Field(default=0.25, ge=0.001, le=60)  # The timeout of a datagram.
    retries: int = Field(default=3, ge=0, le=10)  # How often a datagram is retried.
    # `auto` reads the switches' routes to check them. With `true`, costs follow them as well.
    forwarding_tables: bool | Literal["auto"] = "auto"

    def build(self, name: str, context: CollectorContext) -> Collector:
        return InfinibandCollector(name, self, context)


class InfinibandCollector(Collector):
    def __init__(self, name: str, settings: InfinibandSettings, context: CollectorContext) -> None:
        self.source = SourceInfo(name, _RANK)
        self._method, self._clock = settings.method, context.clock
        m_key = settings.m_key()
        self.tools = tools = Tools(settings.device, settings.port, settings.timeout, m_key)
        self.discoverer = settings.discoverer(tools, context, context.plan)
        self._managers = ManagerReader(tools, context.interval)
        self.exclusion = Exclusion(names=settings.exclude)
        limits = Limits(
            settings.in_flight,
            settings.in_flight_per_switch,
            round(settings.query_timeout * 1000),
            settings.retries,
        )
        self._direct = DirectReader(settings.library, settings.device, settings.port, limits, m_key)
        self._diags = DiagsReader(tools, self.discoverer.cache)
        self._routes: RouteReader | None = None
        if settings.forwarding_tables:
            self._routes = RouteReader(
                tools,
                context.clock,
                settings.discover_every,
                settings.discover_at_most_every,
                settings.timeout,
            )
        self._follows_routes, self._timeout = settings.forwarding_tables is True, settings.timeout
        self._had_master = False
        self._watch: StateWatch | None = None
        self._combiner = PlaneCombiner()
        self._failures, self._awaits_manager = 0, False
        self._fell_back: tuple[float, str] | None = None  # When, and why.
        self._suspects = context.suspects
        self._between_sweeps: SuspectReader | None = None
        self.written: set[End] = set()  # These have changed, so the next sweep reads them.

    async def collect(self) -> Batch:
        if self._watch:
            disabled = self._watch.disabled
            suspects = {(x.guid, x.number) for x in self._suspects()} if disabled else set()
            self.discoverer.inventory.isolated = frozenset(x for x in disabled if x in suspects)
        if self._routes and self._routes.pop_needs_scan():
            self.discoverer.suspects_change = True
        targets = await self.discoverer.targets()
        # On XDR, subnet management datagrams may not arrive by LID.
        is_directed = bool(self.tools.pair or targets.planes.index)
        if self._direct.pair != self.tools.pair:
            await self._direct.close()
        self._direct.pair = self.tools.pair
        self._direct.routes = self.discoverer.routes if is_directed else None
        self._direct.detours = self.discoverer.routes
        reader = await self._choose_reader()
        try:
            batch = await self._sweep(reader, targets)
        except SourceError as error:
            self._failures += 1
            if reader is self._direct and self._failures >= _FAILURES_BEFORE_FALLBACK:
                self._fall_back(
                    "direct datagrams got no answer" if str(error) == _SILENT else error
                )
            raise
        if self._failures > _FAILURES_BEFORE_FALLBACK:
            self._fell_back = None  # The commands failed too, so datagrams were not at fault.
        self._failures = 0
        self.reads_suspects = reader is self._direct and not is_directed and bool(batch.counters)
        if self.reads_suspects:
            if not self._between_sweeps or self._between_sweeps.targets is not targets:
                self._between_sweeps = SuspectReader(self._direct, targets, self._clock)
            self._between_sweeps.record_sweep(batch)
        flagged = self._direct.manager_lids
        routes = self.discoverer.routes if is_directed or self._awaits_manager else None
        assert self._watch
        self._managers.detours = self.discoverer.routes if self._watch.has_misses else None
        direct = self._direct if reader is self._direct else None
        if (managers := await self._managers.read(targets, flagged, routes, direct)) is not None:
            self._record_master(has_master(managers))
        batch = replace(self._combiner.combine(targets.planes, batch), managers=managers)
        how = "by direct datagrams" if direct else "by the infiniband-diags commands"
        why = f", since {self._fell_back[1]}" if self._fell_back else ""
        self.note = f"reading {plural(len(targets.topology.links), 'link')} {how}{why}"
        if not batch.counters:
            self.note = "reading only ports' states: no subnet manager has made this node Active"
        if fec := batch.counters.get("corrected_bits"):
            self.note += f"; raw BER of {np.count_nonzero(fec.raw != MISSING):,} ports by datagram"
        self.note = "; ".join([self.note, *targets.planes.warnings()])
        if is_directed and self._managers.error:
            self.note += f"; cannot ask the subnet managers: {self._managers.error}"
        if self._routes and (self._follows_routes or not is_directed):
            latest = self._routes.latest(targets, self.discoverer.refresh.is_running)
            if self._is_only_sweep:
                await self._routes.refresh.wait(self._timeout / 2)
            if not is_directed:  # Each XDR plane has tables of its own, and a dump shows only one.
                # No scan shows a disabled port, so its state is read once routes lead into it.
                if self.discoverer.inventory.add_routed(self._routes.uncabled):
                    if self._is_only_sweep:
                        await self.discoverer.relist()
                        self._watch = None
                        return await self.collect()
                    self.discoverer.suspects_change = True
                self._routes.watch(targets, self._watch.dead_ends, self.discoverer.routes)
                batch = replace(batch, dump=self._routes.dump)
            batch = replace(batch, routes=latest if self._follows_routes else None)
            self.note += f"; {self._routes.note}"
        return batch

    async def read_suspects(self, suspects: Iterable[Port]) -> Batch | None:
        assert self._between_sweeps
        if batch := await self._between_sweeps.read(suspects):
            # If its counters are cleared, nothing else makes the next sweep read this link's state.
            self.written.update(self._between_sweeps.reported)
        return batch

    def _record_master(self, answers: bool) -> None:
        if self._had_master and not answers and self._managers.detours:
            # The directed route to it may cross the same dead link, so scan for another at once.
            self.discoverer.refresh.restart(-math.inf)
        if self._routes and answers and not self._had_master and self._routes.dump.read_at:
            self._routes.expect_change()
        self._had_master = answers

    def describe(self, health: SourceHealth) -> SourceHealth:
        health = super().describe(health)
        if not (watch := self._watch):
            return health
        nodes = len(np.unique(watch.targets.lids[watch.targets.lids > 0])) or 1
        failing = nodes if self._awaits_manager else watch.silent_lids
        # Only a single sweep adds these. The daemon has counted them from an earlier scan.
        unknown = self.discoverer.unanswered if self._is_only_sweep else 0
        return replace(health, targets=nodes + unknown, failing=failing + unknown)

    def sync_state(self, codec: StateCodec) -> None:
        self._managers.sync_state(codec)
        self.discoverer.inventory.sync_state(codec)

    async def close(self) -> None:
        await self._direct.close()
        await self._managers.refresh.close()
        await self.discoverer.close()
        if self._routes:
            await self._routes.close()
        self.tools.close()

    async def _choose_reader(self) -> DirectReader | DiagsReader:
        if self.tools.pair:
            if self._method == "commands":
                raise SetupError(f'{_NO_COMMANDS}; use method = "direct"')
            self._fell_back = None
            await self._direct.open()
            return self._direct
        if self._fell_back and self._clock() - self._fell_back[0] > _RETRY_DIRECT_AFTER:
            self._fell_back = None
        if self._method != "commands" and not self._fell_back:
            try:
                await self._direct.open()
                return self._direct
            except SourceError as error:
                if self._method == "direct":
                    raise SetupError(f'{error}; method = "auto" would use the commands') from None
                self._fall_back(error)
        await self._direct.close()
        return self._diags

    def _fall_back(self, error: SourceError | str) -> None:
        if self._method == "auto" and not self.tools.pair:
            log.warning(
                "%s: %s; falling back to the infiniband-diags commands", self.source.name, error
            )
            self._fell_back = self._clock(), str(error)

    async def _sweep(self, reader: DirectReader | DiagsReader, targets: Targets) -> Batch:
        if self._watch is None or self._watch.targets is not targets:
            self._watch = StateWatch(targets, self._watch)
        watch, began = self._watch, self._clock()
        watch.expect_change(self.written)
        self.written = set()
        counters = await reader.counters(targets, watch.reachable)
        time = (began + self._clock()) / 2
        answered = np.logical_or.reduce([each.raw != MISSING for each in counters.values()])
        # This node's own port answers even when the fabric does not.
        is_silent = np.count_nonzero(answered) <= (len(targets) - len(targets.excluded) > 2)
        waited, self._awaits_manager = self._awaits_manager, False
        if is_silent:
            self.discoverer.suspects_change = True
            if not await self._diags.own_port_awaits_manager():
                raise SourceError(_SILENT)
            # With no subnet manager there are no LIDs, but a scan does not need them.
            self._awaits_manager, nobody = True, np.zeros(len(targets), np.bool_)
            gauges = await self._diags.states(targets, nobody, watch.turn if waited else 0)
            counters = {}
        else:
            urgent = targets.planes.whole_ports(watch.urgent(counters)) & watch.reachable
            gauges = await reader.states(targets, urgent, watch.turn)
        # A directed route may have led over the link that changed.
        if watch.record(gauges) or (watch.link_changed and self._direct.routes is not None):
            self.discoverer.suspects_change = True
        if self._routes and watch.link_changed:
            self._routes.expect_change()
        return Batch(self.source, targets.ports, time, counters, gauges, targets.topology)
