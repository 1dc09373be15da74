"""Reads the switches' forwarding tables in the background, since dump_fts is slow."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable

import numpy as np

from fabwatch.collectors import commands
from fabwatch.collectors.base import Periodic
from fabwatch.collectors.infiniband.diags import Tools
from fabwatch.collectors.infiniband.inventory import Targets
from fabwatch.formats.infiniband.dump_fts import TABLE_START, parse_dump_fts, unread_switches
from fabwatch.model.wiring import ForwardingTable, Routes
from fabwatch.util.errors import ParseError, SourceError

_REROUTING = 20  # Seconds. A dump begun sooner after a change may show the old routes.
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
        self.refresh, self._min_gap = Periodic(clock, every), min_gap
        self._targets: Targets | None = None
        self._routes: Routes | None = None
        self._next_allowed_at = self._settled_at = -math.inf
        self.note = "forwarding tables not read yet"

    def expect_change(self) -> None:
        self._settled_at = self._clock() + _REROUTING

    def latest(self, targets: Targets) -> Routes | None:
        """Return the last routes without waiting, as the same object until a table changes."""
        if self._targets is not None and targets is not self._targets:
            self.expect_change()
        self._targets = targets
        is_stale = self.refresh.started_at < self._settled_at
        if (
            self.refresh.is_due(after=0 if is_stale else None)
            and self._clock() >= self._next_allowed_at
        ):
            self.refresh.start(self._refresh(targets))
        return self._routes

    async def _refresh(self, targets: Targets) -> None:
        try:
            fresh = await self._dump()
            self._routes, self.note = await asyncio.to_thread(_merge, self._routes, fresh, targets)
        except SourceError as error:
            note = f"{'keeping the last' if self._routes else 'no'} forwarding tables: {error}"
            if note != self.note:
                log.warning("%s", note)
            self.note = note
        finally:
            # However slow a dump is, the fabric is left alone for half of the time.
            now = self._clock()
            self._next_allowed_at = now + max(self._min_gap, now - self.refresh.started_at)

    async def _dump(self) -> _Tables:
        process = await self._tools.start("dump_fts", "-n")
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


def _merge(before: Routes | None, fresh: _Tables, targets: Targets) -> tuple[Routes | None, str]:
    """Merge new tables into the routes, and add a note. A silent switch keeps its last table."""
    on_switch = zip(targets.ports, targets.on_switch.tolist(), strict=True)
    names = {port.guid: port.node for port, is_switch in on_switch if is_switch}
    old = {table.guid: table for table in before.tables} if before else {}
    known = old | fresh
    tables = tuple(known[x]._replace(switch=name) for x, name in names.items() if x in known)
    note = f"forwarding tables of {len(names.keys() & fresh.keys())} of {len(names)} switches read"
    if kept := len(names.keys() & old.keys() - fresh.keys()):
        note += f", and the last kept for {kept}"
    unchanged = len(tables) == len(old) and all(_same(x, old.get(x.guid)) for x in tables)
    return before if unchanged else Routes(tables), note


def _same(new: ForwardingTable, old: ForwardingTable | None) -> bool:
    return bool(old and old.switch == new.switch and np.array_equal(old.out_port, new.out_port))
