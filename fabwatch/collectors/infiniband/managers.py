"""Finds the subnet managers and reads their states."""

import logging
import time

from fabwatch.collectors.base import Periodic
from fabwatch.collectors.infiniband.diags import Tools
from fabwatch.collectors.infiniband.direct import DirectReader
from fabwatch.collectors.infiniband.inventory import STATE_SWEEPS, Targets
from fabwatch.collectors.infiniband.local_port import Routes, route_text
from fabwatch.formats.infiniband.smpquery import parse_manager_lid, parse_manager_lids, parse_sminfo
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.subnet import Manager, has_master
from fabwatch.util.arrays import which
from fabwatch.util.errors import SourceError

_TIMEOUT = "--timeout", "300"  # Milliseconds, for each of three tries.
_MAX_MANAGERS = 16
_NO_ANSWER = "failed: query"
_ONLY_SAQUERY = "a master answers saquery, but not sminfo"

log = logging.getLogger(__name__)


class ManagerReader:
    def __init__(self, tools: Tools, interval: float) -> None:
        self._tools, self._interval = tools, interval
        self.refresh = Periodic(time.monotonic, 0)
        self._is_pending = False  # A poll has started, and its answer has not been returned.
        self._answer: list[Manager] | None = None
        self._lids: set[int] = set()  # Only a master can list them, so they are remembered.
        self._turn = 0
        self.error: str | None = None
        self.detours: Routes | None = None  # Given while some LIDs do not answer.

    def sync_state(self, codec: StateCodec) -> None:
        self._lids = codec.value("managers", set[int], self._lids)

    async def read(
        self,
        targets: Targets,
        flagged: set[int],
        routes: Routes | None,
        direct: DirectReader | None,
    ) -> tuple[Manager, ...] | None:
        """Return the managers that answer, or None if the poll failed or is still running.

        `flagged` are the LIDs that advertise a manager, which the master may not have noticed yet.
        `routes` are given if no LID can be relied on: while this node's port is in Init, or on XDR.
        While `direct` confirms the last answer, the commands run only to list the managers.
        """
        if direct and not routes and await self._is_unchanged(direct, targets, flagged):
            self._turn += 1
        elif not self._is_pending:
            self.refresh.start(self._poll(targets, set(flagged), routes))
        await self.refresh.wait(self._interval / 2 if self._turn else None)
        self._is_pending = self.refresh.is_running
        if self._is_pending or self._answer is None:
            return None
        return tuple(each._replace(node=targets.node_at(each.lid)) for each in self._answer)

    async def _is_unchanged(
        self, direct: DirectReader, targets: Targets, flagged: set[int]
    ) -> bool:
        if self._is_pending or not (last := self._answer) or self._turn % STATE_SWEEPS == 0:
            return False
        try:
            is_all = self._lids | flagged == {each.lid for each in last}
            return is_all and await direct.confirms(targets, last)
        except SourceError as error:  # The counters have been read, so the sweep goes on.
            log.warning("cannot ask the subnet managers by datagram: %s", error)
            return False

    async def _poll(self, targets: Targets, flagged: set[int], routes: Routes | None) -> None:
        self._answer = None
        try:
            read = self._read_by_route(targets, flagged, routes) if routes else self._read(flagged)
            answer = await read
            if self.detours and not routes and not has_master(answer):
                # A route into a dead port can hide a master that runs.
                again = await self._read_by_route(targets, flagged, self.detours)
                answer = again if has_master(again) else answer
            self._answer, self.error = answer, None
        except SourceError as error:
            if str(error) != self.error:
                log.warning("cannot ask the subnet managers: %s", error)
            self.error = str(error)
        self._turn += 1

    async def _read(self, flagged: set[int]) -> list[Manager]:
        first = await self._query()  # The one that configured this node's port.
        listed: set[int] = set()
        if not (first and has_master([first])) or self._turn % STATE_SWEEPS == 0:
            listed = await self._list()
        asked = {first.lid} if first else set()
        self._lids = (listed or self._lids) | asked
        found = [first]
        for lid in sorted((self._lids | flagged) - asked)[:_MAX_MANAGERS]:
            found.append(await self._query(str(lid)))
        managers = sorted({each.guid: each for each in found if each}.values())
        if listed and not has_master(managers):
            raise SourceError(_ONLY_SAQUERY)
        return managers

    async def _read_by_route(
        self, targets: Targets, flagged: set[int], routes: Routes
    ) -> list[Manager]:
        output = await self._tools.run("smpquery", "--Direct", "portinfo", "0")
        if output.status:
            old = "; multi-plane XDR needs infiniband-diags 56 or later" if self._tools.pair else ""
            raise SourceError(f"smpquery: {output.error_text}{old}")
        named = parse_manager_lid(output.stdout)
        managers = []
        for lid in sorted((self._lids | flagged | {named}) - {0})[:_MAX_MANAGERS]:
            known = (targets.route(row, routes) for row in which(targets.lids == lid).tolist())
            if (route := next((x for x in known if x is not None), None)) is None:
                continue
            path, plane = route_text(route), route[0] if route else None
            if manager := await self._query("--Direct", path, plane=plane):
                managers.append(manager._replace(lid=lid))
        self._lids = self._lids | {each.lid for each in managers}
        if targets.planes.index and not has_master(managers) and await self._list():
            raise SourceError(_ONLY_SAQUERY)
        return sorted({each.guid: each for each in managers}.values())

    async def _list(self) -> set[int]:
        return parse_manager_lids((await self._tools.run("saquery", *_TIMEOUT, "-s")).stdout)

    async def _query(self, *address: str, plane: int | None = None) -> Manager | None:
        # Never pass an argument after the address: sminfo would then set the manager's state.
        output = await self._tools.run("sminfo", *_TIMEOUT, *address, plane=plane)
        manager = parse_sminfo(output.stdout)
        if not manager and _NO_ANSWER not in output.stdout + output.stderr:
            raise SourceError(f"sminfo: {output.error_text}")
        return manager
