"""Collects switches' ports, modules and cabling from gNMI subscriptions that stay open."""

import asyncio
import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fabwatch.collectors.base import Collector, CollectorContext
from fabwatch.collectors.gnmi.settings import SwitchSettings
from fabwatch.formats.gnmi.paths import Leaf, PathTable, best_text, is_counter
from fabwatch.formats.gnmi.ports import (
    by_port,
    cabling,
    far_end,
    names_by_alias,
    parse_port,
    untied_modules,
)
from fabwatch.formats.targets import Target, host_of, parse_targets
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.source_health import DeadTarget, Exclusion, SourceHealth
from fabwatch.model.topology import Medium, Port, Topology
from fabwatch.util.errors import SetupError, SourceError
from fabwatch.util.hostnames import matches_any, short_host
from fabwatch.util.tasks import DaemonThreadExecutor, cancel
from fabwatch.util.units import MINUTE, list_some, plural

if TYPE_CHECKING:
    from fabwatch.collectors.gnmi.connection import Switch

_RANK = 1
PORT = 9339  # Assigned to gNMI, though few vendors use it.
_CONNECT_GRACE = 5
MANAGEMENT = re.compile(r"management|mgmt|(re\d:)|eth0$|(em|fxp|me|meth)\d", re.IGNORECASE)
# Management ports, and interfaces with no cable on a switch that does not give their type.
_NOT_FABRIC = re.compile(
    rf"{MANAGEMENT.pattern}|lo(opback)?\d*$|vlan|vxlan|irb|null|tunnel"
    r"|port-?channel|bundle|bond|(ae|lag)\d|.*\.\d+$",
    re.IGNORECASE,
)
_CABLED_TYPES = re.compile(r"ethernet|infiniband|other|^$", re.IGNORECASE)
_SAME_ROUND = 1.5  # Intervals.
_FORGET_AFTER = 10 * MINUTE


class GnmiSettings(SwitchSettings):
    def build(self, name: str, context: CollectorContext) -> Collector:
        return GnmiCollector(name, self, context)


class GnmiCollector(Collector):
    def __init__(self, name: str, settings: GnmiSettings, context: CollectorContext) -> None:
        self.source = SourceInfo(name, _RANK)
        self.settings, self._context = settings, context
        self._fabric = Fabric(self.source, settings, context.interval)
        self._switches: list[Switch] = []
        self._changed = asyncio.Event()
        self._reader = DaemonThreadExecutor()

    @property
    def names(self) -> Mapping[Target, str]:
        """The name of each switch that has answered."""
        return self._fabric.names

    async def collect(self) -> Batch:
        if not self._switches:
            await self._connect()
        live = [switch for switch in self._switches if switch.live]
        self.note = self._describe(live) if live else None
        if not live:
            raise SourceError(f"no switch answers: {self._failures()}")
        updates = {
            switch.target: SwitchUpdates(switch.leaves.latest(), switch.last_update)
            for switch in live
        }
        batch = await self._reader.call(lambda: self._fabric.batch(updates))
        if untied := self._fabric.untied:
            self.note = f"{self.note}; no interface claims {list_some(untied, 3)}"
        if not batch.ports:
            raise SourceError(f"no port to watch: {self.note}; check vendor, origin and exclude")
        return batch

    def describe(self, health: SourceHealth) -> SourceHealth:
        names, exclude = self.names, self.settings.exclude
        self.exclusion = Exclusion(exclude, exclude, frozenset(names.values()))
        dead = tuple(
            DeadTarget(
                str(x.target),
                names.get(x.target) or host_of(str(x.target)),
                x.failing_since,
                x.error or "connecting",
            )
            for x in self._switches
            if not x.live
        )
        health = super().describe(health)
        return replace(health, targets=len(self._switches), failing=len(dead), dead_targets=dead)

    async def close(self) -> None:
        tasks, self._switches = [switch.task for switch in self._switches], []
        await cancel(*tasks)

    async def _connect(self) -> None:
        settings = self.settings
        targets = dict.fromkeys(
            target
            for text in settings.targets
            for target in parse_targets(text, PORT)
            if not matches_any(settings.exclude, target.host, host_of(str(target)))
        )
        if not targets:
            raise SetupError("every switch in targets is excluded")
        switch, table = import_connection().Switch, PathTable(settings.path)
        self._switches = [
            switch(target, settings, table, self._context, self._changed.set) for target in targets
        ]
        while not any(x.live for x in self._switches) and self._connecting():
            await self._next_change()
        with suppress(TimeoutError):
            async with asyncio.timeout(min(_CONNECT_GRACE, self._context.interval)):
                while self._connecting():
                    await self._next_change()

    def _connecting(self) -> bool:
        return any(not x.live and not x.error for x in self._switches)

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _describe(self, live: list["Switch"]) -> str:
        note = f"subscribed to {len(live):,} of {len(self._switches):,} switches"
        if len(live) < len(self._switches):
            note += f"; not to {self._failures()}"
        if refusing := [switch for switch in live if switch.refused]:
            paths = sorted({path for switch in refusing for path in switch.refused})
            where = list_some([str(switch.target) for switch in refusing], 3)
            note += f"; {plural(len(paths), 'path')} refused by {where}: {list_some(paths, 3)}"
        return note

    def _failures(self) -> str:
        dead = (switch for switch in self._switches if not switch.live)
        return list_some([f"{x.target} ({x.error or 'connecting'})" for x in dead])


def import_connection() -> ModuleType:
    # gRPC would print a line for each failed handshake, and for each command that is run.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        return import_module("fabwatch.collectors.gnmi.connection")
    except ImportError as error:
        raise SetupError(
            f"gNMI needs {error.name or 'gRPC'}: install it with pip install 'fabwatch[gnmi]'"
        ) from None


class SwitchUpdates(NamedTuple):
    leaves: list[Leaf]
    last: float  # When its latest message came.


class Fabric:
    """Turns the switches' latest values into one batch, with their cabling."""

    def __init__(self, source: SourceInfo, settings: SwitchSettings, interval: float) -> None:
        self._source, self._settings, self._interval = source, settings, interval
        self._stated: dict[Target, str] = {}
        self.names: dict[Target, str] = {}  # Replaced whole, since another thread reads it.
        self.untied: list[str] = []  # Modules whose readings go unused.
        self._aliases: dict[str, dict[str, str]] = {}  # By switch.
        self._ends: dict[Port, Port] = {}
        self._confirmed_at: dict[Port, float] = {}
        self._media: dict[Port, Medium] = {}
        self._topology = Topology((), ())

    def batch(self, switches: Mapping[Target, SwitchUpdates]) -> Batch:
        for target, updates in switches.items():
            stated = short_host(best_text(updates.leaves, "hostname"))
            self._stated[target] = stated or self._stated.get(target) or host_of(str(target))
        uses = Counter(self._stated.values())
        # Switches that share a name, such as the factory's, are named by their addresses.
        names = {x: name if uses[name] == 1 else str(x) for x, name in self._stated.items()}
        self.names = names
        self._aliases |= {names[x]: names_by_alias(y.leaves) for x, y in switches.items()}
        rows, times, untied = [], [], list[str]()
        reported: dict[Port, Port] = {}
        for target, updates in switches.items():
            ports = by_port(updates.leaves)
            untied += (f"{names[target]}:{x}" for x in untied_modules(updates.leaves, ports))
            for name, leaves in sorted(ports.items()):
                if self._is_watched(port := Port(names[target], name), leaves):
                    rows.append(row := parse_port(port, leaves))
                    times.append(self._sampled_at(leaves, updates.last))
                    self._record_far_end(row, leaves, updates.last, reported)
        self.untied = sorted(untied)
        # Old neighbours are kept, because a switch forgets one as soon as its link goes down.
        taken = {*reported, *reported.values()}
        kept = {
            near: far
            for near, far in self._ends.items()
            if reported.get(near) == far or reported.get(far) == near or not {near, far} & taken
        }
        self._ends = kept | reported
        topology = cabling(dict.fromkeys(names.values()), self._ends, self._media)
        if topology != self._topology:
            self._topology = topology
        batch = Batch.from_rows(self._source, 0, rows, self._topology)
        return replace(batch, time=np.array(times, np.float64))

    def _is_watched(self, port: Port, leaves: list[Leaf]) -> bool:
        return not (
            _NOT_FABRIC.match(port.port)
            or not _CABLED_TYPES.search(best_text(leaves, "type"))
            or matches_any(self._settings.exclude, port.node, port.port, str(port))
        )

    def _sampled_at(self, leaves: list[Leaf], last: float) -> float:
        """Return when a port's counters arrived. Unchanged counters count as sent just now."""
        counted = max((leaf.heard for leaf in leaves if is_counter(leaf)), default=last)
        return counted if counted > last - _SAME_ROUND * self._interval else last

    def _record_far_end(
        self, row: Row, leaves: list[Leaf], now: float, reported: dict[Port, Port]
    ) -> None:
        port, module = row.port, row.details.module
        if module and module.medium:
            self._media[port] = module.medium
        far = far_end(leaves, outlived=max(self._interval, MINUTE) / 2)
        if far:
            known = self._aliases.get(far.node) or self._settings.adapters
            reported[port] = far._replace(port=known.get(far.port, far.port))
        if far or row.gauges.get("up") == 0:
            self._confirmed_at[port] = now
        elif port in self._ends and now - self._confirmed_at[port] > _FORGET_AFTER:
            del self._ends[port]
