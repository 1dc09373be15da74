"""Collects every switch and adapter port of an InfiniBand fabric, from one management node."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import Field

from fabwatch.collectors.base import Collector, CollectorContext
from fabwatch.collectors.infiniband.diags import DiagsReader, Tools
from fabwatch.collectors.infiniband.direct import DirectReader
from fabwatch.collectors.infiniband.discovery import FabricSettings
from fabwatch.collectors.infiniband.forwarding import RouteReader
from fabwatch.collectors.infiniband.inventory import STATE_SWEEPS, Targets
from fabwatch.collectors.infiniband.managers import ManagerReader
from fabwatch.collectors.infiniband.worker import Limits
from fabwatch.formats.infiniband.ibnetdiscover import End
from fabwatch.formats.infiniband.plane_values import PlaneCombiner
from fabwatch.model.batch import MISSING, Batch, Counter, SourceInfo
from fabwatch.model.settings import Period
from fabwatch.model.source_health import Exclusion, SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.subnet import has_master
from fabwatch.util.arrays import Bools, Floats, Indices, which
from fabwatch.util.errors import SetupError, SourceError
from fabwatch.util.units import MINUTE, plural

_RANK = 1
_FAILURES_BEFORE_FALLBACK = 3
_RETRY_DIRECT_AFTER = 30 * MINUTE

log = logging.getLogger(__name__)
_LINK_COUNTERS = ("link_downs", "link_recoveries")
_STATE = ("up", "active", "speed_gbps", "lanes", "enabled")
_MISSES = 3  # Datagrams get lost.
_STEADY = 30  # Sweeps in a row that a port must answer, before its silence is worth another scan.
_SILENT = "the fabric does not answer; is this node's own link up?"
_NO_COMMANDS = "the infiniband-diags commands cannot read every plane of a multi-plane XDR adapter"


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
        self._is_only_sweep = False
        self._suspects = context.suspects
        self.written: set[End] = set()  # An actuator changed these, so the next sweep reads them.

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
        flagged = self._direct.manager_lids
        routes = self.discoverer.routes if is_directed or self._awaits_manager else None
        assert self._watch
        self._managers.detours = self.discoverer.routes if self._watch.has_misses else None
        if (managers := await self._managers.read(targets, flagged, routes)) is not None:
            self._record_master(has_master(managers))
        batch = replace(self._combiner.combine(targets.planes, batch), managers=managers)
        how = (
            "by direct datagrams" if reader is self._direct else "by the infiniband-diags commands"
        )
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

    def expect_one_sweep(self) -> None:
        self._is_only_sweep = True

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


class StateWatch:
    """Chooses the ports whose state must be queried now, ahead of the regular rotation."""

    def __init__(self, targets: Targets, before: "StateWatch | None" = None) -> None:
        self.targets, self.turn = targets, 0
        size = len(targets)
        self._counts = np.full((len(_LINK_COUNTERS), size), MISSING)
        self._state = np.full((len(_STATE), size), np.nan, np.float32)
        self._answered = np.ones(size, np.bool_)
        self._misses = np.zeros(size, np.int32)  # Sweeps in a row.
        self._steady = np.full(size, _STEADY, np.int32)  # Answers in a row since it caused a scan.
        self._unsettled = np.ones(size, np.bool_)  # Never asked, or changed when last asked.
        self._fell_silent = self._bounced = False
        self.link_changed = False  # In the last sweep, some link went down or came up.
        if before:  # New cabling is no reason to ask the whole fabric again.
            old = {end: row for row, end in enumerate(before.targets.ends)}
            rows = np.array([old.get(end, -1) for end in targets.ends], np.intp)
            kept, rows, self.turn = rows >= 0, rows[rows >= 0], before.turn
            self._counts[:, kept] = before._counts[:, rows]
            self._state[:, kept] = before._state[:, rows]
            self._misses[kept] = before._misses[rows]
            self._answered[kept] = before._answered[rows]
            self._unsettled[kept] = before._unsettled[rows]

    @property
    def reachable(self) -> Bools:
        """The ports worth querying. An adapter whose link is down or in Init would time out."""
        reachable: Bools = self.targets.on_switch | ~self._out_of_service[self.targets.far]
        return reachable

    @property
    def silent_lids(self) -> int:
        """How many switches and adapters should answer, and have not for some sweeps."""
        lids, silent = self.targets.lids, self._misses >= _MISSES
        if not silent.any():
            return 0
        return len(np.setdiff1d(lids[silent & (lids > 0)], lids[~silent]))

    @property
    def has_misses(self) -> bool:
        return bool(self._misses.any())

    @property
    def disabled(self) -> list[End]:
        return [self.targets.ends[row] for row in which(self._state[4] == 0).tolist()]

    @property
    def dead_ends(self) -> Indices:
        """The switch ports that no route should use: of a dead trunk, or a disabled link."""
        far, on_switch, disabled = self.targets.far, self.targets.on_switch, self._state[4] == 0
        dead = disabled | (self._out_of_service & on_switch & on_switch[far])
        return which(on_switch & (dead | dead[far]))

    @property
    def _out_of_service(self) -> Bools:
        out: Bools = (self._state[0] == 0) | (self._state[1] == 0)
        return out

    def expect_change(self, ends: set[End]) -> None:
        if ends:
            self._unsettled |= np.array([end in ends for end in self.targets.ends])

    def urgent(self, counters: Mapping[str, Counter]) -> Bools:
        """Select both ends of each link that bounced, began or ceased to answer, or is down."""
        missing = np.full(len(self.targets), MISSING)
        counts = np.array([counters[x].raw if x in counters else missing for x in _LINK_COUNTERS])
        known = counts != MISSING
        # A counter that fell was cleared, which says nothing about the link.
        rose = known & (counts > self._counts)
        moved, self._bounced = rose.any(axis=0), bool(rose[0].any())
        answered = known.any(axis=0)
        urgent = moved | (answered != self._answered) | self._unsettled | self._out_of_service
        stuck = counters.get("link_downs")
        if stuck:  # A saturated counter has stopped, so only the port's state can show a bounce.
            urgent |= answered & (stuck.raw == stuck.ceiling)
        self._misses = (self._misses + 1) * (~answered & self.reachable)
        silent = (self._misses == _MISSES) & (self._steady >= _STEADY)
        self._fell_silent = bool(silent.any())
        waiting = (self._steady + 1) * answered
        self._steady = np.where((self._steady >= _STEADY) & ~silent, _STEADY, waiting)
        self._counts, self._answered = np.where(known, counts, self._counts), answered
        either_end: Bools = (urgent | urgent[self.targets.far]) & self.reachable
        return either_end

    def record(self, gauges: Mapping[str, Floats]) -> bool:
        """Record the states that were read, and return whether the cabling may have changed."""
        unknown = np.full(len(self.targets), np.nan, np.float32)
        state = np.array([gauges.get(name, unknown) for name in _STATE])
        differs = (state != self._state) & ~np.isnan(state) & ~np.isnan(self._state)
        self._unsettled = differs.any(axis=0)  # A second sample confirms a change.
        self.link_changed = self._bounced or bool(differs[[0, 1, 4]].any())
        self._state = np.where(np.isnan(state), self._state, state)
        self.turn = (self.turn + 1) % STATE_SWEEPS
        # A link that comes up may lead somewhere new, and a silent node may have a new address.
        return self._fell_silent or bool(np.any(differs[:2] & (state[:2] == 1)))
