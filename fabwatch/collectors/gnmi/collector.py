"""Collects switches' ports, modules and cabling from gNMI subscriptions that stay open."""

import asyncio
import os
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from fabwatch.collectors.base import Collector, CollectorContext
from fabwatch.collectors.gnmi.fabric import Fabric, SwitchUpdates
from fabwatch.collectors.gnmi.settings import SwitchSettings
from fabwatch.formats.gnmi.paths import PathTable
from fabwatch.formats.targets import host_of, parse_targets
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.source_health import DeadTarget, Exclusion, SourceHealth
from fabwatch.util.errors import SetupError, SourceError
from fabwatch.util.hostnames import matches_any
from fabwatch.util.tasks import cancel
from fabwatch.util.threads import DaemonThreadExecutor
from fabwatch.util.units import list_some, plural

if TYPE_CHECKING:
    from fabwatch.collectors.gnmi.connection import Switch

_RANK = 1
_PORT = 9339  # Assigned to gNMI, though few vendors use it.
_CONNECT_GRACE = 5


class GnmiSettings(SwitchSettings):
    def build(self, name: str, context: CollectorContext) -> Collector:
        return GnmiCollector(name, self, context)


class GnmiCollector(Collector):
    def __init__(self, name: str, settings: GnmiSettings, context: CollectorContext) -> None:
        self.source = SourceInfo(name, _RANK)
        self._settings, self._context = settings, context
        self._fabric = Fabric(self.source, settings, context.interval)
        self._switches: list[Switch] = []
        self._changed = asyncio.Event()
        self._reader = DaemonThreadExecutor()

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
        if not batch.ports:
            raise SourceError(f"no port to watch: {self.note}; check vendor, origin and exclude")
        return batch

    def describe(self, health: SourceHealth) -> SourceHealth:
        names, exclude = self._fabric.names, self._settings.exclude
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
        settings = self._settings
        targets = dict.fromkeys(
            target
            for text in settings.targets
            for target in parse_targets(text, _PORT)
            if not matches_any(settings.exclude, target.host, host_of(str(target)))
        )
        if not targets:
            raise SetupError("every switch in targets is excluded")
        switch, table = _switch_class(), PathTable(settings.path)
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


def _switch_class() -> type["Switch"]:
    # gRPC would print a line for each failed handshake, and for each command that is run.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        from fabwatch.collectors.gnmi.connection import Switch
    except ImportError as error:
        raise SetupError(
            f"gNMI needs {error.name or 'gRPC'}: install it with pip install 'fabwatch[gnmi]'"
        ) from None
    return Switch
