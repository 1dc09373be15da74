"""Reads the switches' forwarding tables in the background, since dump_fts is slow."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import numpy as np

from fabwatch.collectors import commands
from fabwatch.collectors.base import Periodic
from fabwatch.collectors.infiniband.diags import Tools
from fabwatch.collectors.infiniband.inventory import Targets
from fabwatch.collectors.infiniband.local_port import Routes as DirectedRoutes
from fabwatch.collectors.infiniband.local_port import route_text
from fabwatch.formats.infiniband.dump_fts import TABLE_START, parse_dump_fts, unread_switches
from fabwatch.formats.infiniband.ibnetdiscover import End
from fabwatch.model.routes import NO_ROUTE, Dump, ForwardingTable, Routes
from fabwatch.util.arrays import Indices, which
from fabwatch.util.errors import ParseError, SourceError

_REROUTING = 20  # Seconds. A dump begun sooner after a change may show the old routes.
# The fabric is left alone for this many times as long as a dump took: normally, and after a change.
_REST, _REST_AFTER_CHANGE = 100, 10
_MAX_RECHECKED = 16  # Switches at a time.
_PIECE = 4 << 20  # The whole output can be a gigabyte, so it is parsed as it comes.

log = logging.getLogger(__name__)

_Tables = dict[int | None, ForwardingTable]


class RouteReader:
    def __init__(
        self,
        tools: Tools,
        clock: Callable[[], float],
        every: float,
        min_gap: float,
        timeout: float,
    ) -> None:
        self._tools, self._clock, self._timeout = tools, clock, timeout
        self.refresh, self._every, self._min_gap = Periodic(clock, every), every, min_gap
        self.recheck = Periodic(clock, _REROUTING)
        self._targets: Targets | None = None
        self._next_allowed_at = self._settled_at = -math.inf
        self._has_suspects = self._has_unknown_cable = self._needs_scan = False
        self.uncabled: set[End] = set()  # The ports with no known cable that routes lead into.
        self._lock = asyncio.Lock()
        self.dump = Dump(Routes(()), {}, -math.inf, is_steady=False)
        self.note = "forwarding tables not read yet"

    def expect_change(self) -> None:
        self._settled_at = self._clock() + _REROUTING

    def pop_needs_scan(self) -> bool:
        """Whether a dump has ended that routes over a cable which no scan has seen."""
        needs_scan, self._needs_scan = self._needs_scan, False
        return needs_scan

    def latest(self, targets: Targets, is_scanning: bool = False) -> Routes | None:
        """Return the last routes without waiting, as the same object until a table changes."""
        if self._targets is not None and targets is not self._targets:
            self.expect_change()
        self._targets = targets
        is_torn = bool(self.dump.routes.tables) and not self.dump.is_steady
        is_stale = is_torn or self._has_unknown_cable or self.refresh.started_at < self._settled_at
        if (
            self.refresh.is_due(after=0 if is_stale else None)
            and self._clock() >= self._next_allowed_at
            and not (is_scanning and self._has_unknown_cable)
        ):
            self.refresh.start(self._refresh(targets))
        return self.dump.routes if self.dump.routes.tables else None

    def watch(self, targets: Targets, dead: Indices, paths: DirectedRoutes) -> None:
        """Keep reading the few switches that route into these rows, however large the fabric is."""
        tables = {table.guid: table for table in self.dump.routes.tables} if dead.size else {}
        suspects = {
            guid: self.dump.read_at[tables[guid].switch]
            for guid, number in (targets.ends[row] for row in dead.tolist())
            if guid in tables and (guid, 0) in paths and number in tables[guid].out_port
        }
        if not self._has_suspects:
            self.recheck.restart()
        self._has_suspects = bool(suspects)
        if suspects and self.recheck.is_due():
            oldest = sorted(suspects, key=suspects.__getitem__)[:_MAX_RECHECKED]
            self.recheck.start(self._recheck(targets, [paths[x, 0] for x in oldest]))

    async def close(self) -> None:
        await self.refresh.close()
        await self.recheck.close()

    async def _refresh(self, targets: Targets) -> None:
        began = self.refresh.started_at
        try:
            await self._store(await self._dump(), targets, began, is_whole=True)
            self.note = _note(self.dump, targets)
            routes, lids = self.dump.routes, np.unique(targets.lids[targets.lids > 0])
            self.uncabled = await asyncio.to_thread(_uncabled, routes, targets)
            is_unknown = bool(await asyncio.to_thread(_uncabled, routes, targets, lids))
            self._has_unknown_cable = self._needs_scan = is_unknown
        except SourceError as error:
            kept = "keeping the last" if self.dump.routes.tables else "no"
            if (note := f"{kept} forwarding tables: {error}") != self.note:
                log.warning("%s", note)
            self.note = note
            async with self._lock:  # No switch answered this dump, so its old table proves nothing.
                self.dump = self.dump._replace(began_at=began)
        finally:
            took = (now := self._clock()) - began
            self._next_allowed_at = now + max(self._min_gap, _REST_AFTER_CHANGE * took)
            self.refresh.every = max(self._every, _REST * took)

    async def _recheck(self, targets: Targets, paths: list[bytes]) -> None:
        began, fresh = self.recheck.started_at, _Tables()
        for path in paths:
            # A switch that fails keeps its old time, which says that it was not read.
            with suppress(SourceError, ParseError):
                output = await self._tools.run("ibroute", "-n", "-a", "--Direct", route_text(path))
                if not output.status and not output.stderr:
                    fresh |= {x.guid: x for x in parse_dump_fts(output.stdout).tables}
        await self._store(fresh, targets, began, is_whole=False)

    async def _store(self, fresh: _Tables, targets: Targets, began: float, is_whole: bool) -> None:
        async with self._lock:
            self.dump = await asyncio.to_thread(_merge, self.dump, fresh, targets, began, is_whole)

    async def _dump(self) -> _Tables:
        # Without -a, some builds leave out the entries for ports numbered 128 and above.
        process = await self._tools.start("dump_fts", "-n", "-a")
        assert process.stdout
        assert process.stderr
        stderr_task = asyncio.create_task(process.stderr.read())
        tables: _Tables = {}
        try:
            async for text in self._pieces(process.stdout):
                routes = await asyncio.to_thread(parse_dump_fts, text)
                tables |= {table.guid: table for table in routes.tables}
            async with asyncio.timeout(self._timeout):
                stderr, status = (await stderr_task).decode(errors="replace"), await process.wait()
        except TimeoutError:
            raise SourceError(f"dump_fts was silent for {self._timeout:g} s") from None
        except ParseError as error:
            raise SourceError(f"dump_fts: {error}") from None
        finally:
            stderr_task.cancel()
            await commands.end(process)
        for guid in unread_switches(stderr):
            tables.pop(guid, None)
        if status or not tables:
            reason = commands.Output(status, "", stderr).error_text if status or stderr else None
            raise SourceError(f"dump_fts failed: {reason or 'it found no switch'}")
        return tables

    async def _pieces(self, output: asyncio.StreamReader) -> AsyncIterator[str]:
        """Yield a few whole tables at a time. A dump can take minutes: only silence times out."""
        held = bytearray()
        while True:
            async with asyncio.timeout(self._timeout):
                if not (data := await output.read(_PIECE)):
                    break
            held += data
            if len(held) > _PIECE and (cut := held.rfind(TABLE_START.encode())) > 0:
                yield held[:cut].decode(errors="replace")
                del held[:cut]
        if TABLE_START.encode() in held:
            yield held.decode(errors="replace")


def _merge(before: Dump, fresh: _Tables, targets: Targets, began: float, is_whole: bool) -> Dump:
    """Merge in the tables of a reading. A switch that was silent, or read later, keeps its last."""
    old = {table.guid: table for table in before.routes.tables}
    times = {guid: before.read_at[table.switch] for guid, table in old.items()}
    fresh = {guid: x for guid, x in fresh.items() if times.get(guid, began) <= began}
    known, times = old | fresh, times | dict.fromkeys(fresh, began)
    names = _switches(targets)
    tables = tuple(known[x]._replace(switch=name) for x, name in names.items() if x in known)
    unchanged = len(tables) == len(old) and all(_same(x, old.get(x.guid)) for x in tables)
    return Dump(
        before.routes if unchanged else Routes(tables),
        {table.switch: times[table.guid] for table in tables},
        began if is_whole else before.began_at,
        unchanged and (is_whole or before.is_steady),
    )


def _uncabled(routes: Routes, targets: Targets, lids: Indices | None = None) -> set[End]:
    """Find the ports with no known cable, a new one or a dead one, that these LIDs leave by."""
    used = set[End]()
    for table in routes.tables:
        out = table.out_port[slice(1, None) if lids is None else lids[lids < len(table.out_port)]]
        used |= {
            (table.guid or 0, x) for x in which(np.bincount(out) > 0).tolist() if 0 < x < NO_ROUTE
        }
    return used - {targets.ends[x] for x in which(targets.far != np.arange(len(targets))).tolist()}


def _switches(targets: Targets) -> dict[int | None, str]:
    on_switch = zip(targets.ports, targets.on_switch.tolist(), strict=True)
    return {port.guid: port.node for port, is_switch in on_switch if is_switch}


def _note(dump: Dump, targets: Targets) -> str:
    read = sum(time >= dump.began_at for time in dump.read_at.values())
    note = f"forwarding tables of {read} of {len(_switches(targets))} switches read"
    kept = len(dump.read_at) - read
    last = next((len(x.out_port) - 1 for x in dump.routes.tables if x.omits_last), None)
    omitted = f", without LID {last}, which dump_fts leaves out" * bool(last)
    return note + f", and the last kept for {kept}" * bool(kept) + omitted


def _same(new: ForwardingTable, old: ForwardingTable | None) -> bool:
    return bool(old and old.switch == new.switch and np.array_equal(old.out_port, new.out_port))
