"""Finds the subnet managers and reads their states."""

import asyncio
import logging
import time

from fabwatch.collectors.base import Periodic
from fabwatch.collectors.infiniband.diags import Tools
from fabwatch.collectors.infiniband.inventory import STATE_SWEEPS, Targets
from fabwatch.formats.infiniband.smpquery import parse_manager_lids, parse_port_lids, parse_sminfo
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.subnet import Manager, ManagerState
from fabwatch.util.errors import SourceError

_TIMEOUT = "--timeout", "300"  # Milliseconds, for each of three tries.
_MAX_MANAGERS = 16
_NO_ANSWER = "failed: query"

log = logging.getLogger(__name__)


class ManagerReader:
    def __init__(self, tools: Tools, interval: float) -> None:
        self._tools, self._interval = tools, interval
        self.refresh = Periodic(time.monotonic, 0)
        self._is_pending = False  # A poll has started, and its answer has not been returned.
        self._answer: list[Manager] | None = None
        self._lids: set[int] = set()  # Only a master can list them, so they are remembered.
        self._turn = 0
        self._error: str | None = None

    def sync_state(self, codec: StateCodec) -> None:
        self._lids = codec.value("managers", set[int], self._lids)

    async def read(
        self, targets: Targets, flagged: set[int], in_init: bool
    ) -> tuple[Manager, ...] | None:
        """Return the managers that answer, or None if the poll failed or is still running.

        `flagged` are the LIDs that advertise a manager, which the master may not have noticed yet.
        `in_init` says that this node's own port is in Init.
        """
        if not self._is_pending:
            self.refresh.start(self._poll(targets, set(flagged), in_init))
        await self.refresh.wait(self._interval / 2 if self._turn else None)
        self._is_pending = self.refresh.is_running
        if self._is_pending or self._answer is None:
            return None
        return tuple(each._replace(node=targets.node_at(each.lid)) for each in self._answer)

    async def _poll(self, targets: Targets, flagged: set[int], in_init: bool) -> None:
        self._answer = None
        try:
            read = self._read_by_route(targets, flagged) if in_init else self._read(flagged)
            self._answer, self._error = await read, None
        except SourceError as error:
            if str(error) != self._error:
                log.warning("cannot ask the subnet managers: %s", error)
            self._error = str(error)
        self._turn += 1

    async def _read(self, flagged: set[int]) -> list[Manager]:
        first = await self._query()  # The one that configured this node's port.
        has_master = first is not None and first.state is ManagerState.MASTER
        listed: set[int] = set()
        if not has_master or self._turn % STATE_SWEEPS == 0:
            listed = parse_manager_lids((await self._tools.run("saquery", *_TIMEOUT, "-s")).stdout)
        asked = {first.lid} if first else set()
        self._lids = (listed or self._lids) | asked
        found = [first]
        for lid in sorted((self._lids | flagged) - asked)[:_MAX_MANAGERS]:
            found.append(await self._query(str(lid)))
        managers = sorted({each.guid: each for each in found if each}.values())
        if listed and not any(each.state is ManagerState.MASTER for each in managers):
            raise SourceError("a master answers saquery, but not sminfo")
        return managers

    async def _read_by_route(self, targets: Targets, flagged: set[int]) -> list[Manager]:
        """Query the managers by directed route, because a port in Init cannot reach any LID."""
        output = await self._tools.run("smpquery", "--Direct", "portinfo", "0")
        own, named = parse_port_lids(output.stdout)
        routes, managers = await asyncio.to_thread(targets.routes_from, own), []
        for lid in sorted(routes.keys() & (self._lids | flagged | {named}))[:_MAX_MANAGERS]:
            if manager := await self._query("--Direct", routes[lid]):
                managers.append(manager._replace(lid=lid))
        return sorted(managers)

    async def _query(self, *address: str) -> Manager | None:
        # Never pass an argument after the address: sminfo would then set the manager's state.
        output = await self._tools.run("sminfo", *_TIMEOUT, *address)
        manager = parse_sminfo(output.stdout)
        if not manager and _NO_ANSWER not in output.stdout + output.stderr:
            raise SourceError(f"sminfo: {output.error_text}")
        return manager
