"""Reads counters and port states with management datagrams, sent from a worker process."""

import asyncio
import pickle
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from dataclasses import replace
from typing import Any

import numpy as np

from fabwatch.collectors import commands
from fabwatch.collectors.infiniband import worker
from fabwatch.collectors.infiniband.inventory import STATE_SWEEPS, Targets
from fabwatch.collectors.infiniband.local_port import DevicePair, Routes
from fabwatch.collectors.infiniband.sums import SummedReader
from fabwatch.collectors.infiniband.worker import Limits
from fabwatch.formats.infiniband import ib_mad
from fabwatch.formats.infiniband.ib_mad import Attribute
from fabwatch.formats.infiniband.planes import PLANES
from fabwatch.model.batch import Counter
from fabwatch.model.subnet import Manager, has_master
from fabwatch.util.arrays import Bools, Bytes, Floats, Indices
from fabwatch.util.errors import SourceError

_NOT_QUERIED = 0xFF
_START_TIMEOUT = 20
_CHUNK = 16384  # Queries in one request: few enough that a long silence means a hang.


class DirectReader:
    def __init__(
        self, library: str, device: str | None, port: int | None, limits: Limits, m_key: int
    ) -> None:
        self._opening, self._limits = (library, device, port, limits, m_key), limits
        self._process: Process | None = None
        self.pair: DevicePair | None = None
        self.routes: Routes | None = None  # If given, PortInfo goes by these instead of by LID.
        self.detours: Routes = {}  # For a switch that does not answer PortInfo by LID.
        self._targets: Targets | None = None
        self._capabilities: Bytes = np.zeros(0, np.uint8)
        self.manager_lids: set[int] = set()  # The ports that advertise a subnet manager.
        self._master_lids: set[int] = set()  # Those that the switches named in the last sweep.

    async def open(self) -> None:
        if self._process is None:
            # -P: a folder named fabwatch in the working directory must not be imported.
            argv = sys.executable, "-P", "-m", worker.__name__
            self._process = await commands.start(*argv, stdin=PIPE, stderr=DEVNULL)
            await self._call_worker((*self._opening, self.pair), _START_TIMEOUT)

    async def close(self) -> None:
        process, self._process = self._process, None
        if process:
            assert process.stdin
            process.stdin.close()
            await commands.end(process)

    async def counters(self, targets: Targets, wanted: Bools) -> dict[str, Counter]:
        await self._learn_capabilities(targets, wanted)
        wanted = wanted & (self._capabilities != _NOT_QUERIED)
        narrow = wanted & (self._capabilities & ib_mad.WIDE_ERRORS == 0)
        wide = wanted & (self._capabilities & ib_mad.WIDE_TRAFFIC != 0)
        has_sums = self._capabilities & ib_mad.HAS_SUMS != 0
        counters = ib_mad.parse_counters(
            self._capabilities,
            # Without 64-bit counters, this reply is needed for its traffic.
            await self._errors.read(self._query, narrow, has_sums & wide),
            await self._query(Attribute.PORT_COUNTERS_EXTENDED, targets, wide),
        )
        if (fec := wanted & (self._capabilities & ib_mad.HAS_FEC != 0)).any():
            counters |= ib_mad.parse_fec(*await self._fec.read(self._query, fec, has_sums))
        return counters

    async def states(self, targets: Targets, urgent: Bools, turn: int) -> dict[str, Floats]:
        """Query the urgent ports now, and every port once in `STATE_SWEEPS` sweeps."""
        # Both ends of a cable are queried in the same sweep, so that their states agree.
        cables = np.minimum(np.arange(len(targets)), targets.far)
        cables = cables[targets.planes.first_rows][targets.planes.port_of]
        due = cables % STATE_SWEEPS == turn % STATE_SWEEPS
        answered, data = await self._query(Attribute.PORT_INFO, targets, urgent | due, self.routes)
        switches = np.flatnonzero(answered & targets.on_switch)
        # A route into a dead port can cut off the very switch that has that port.
        silent = (urgent | due) & ~answered & targets.on_switch
        if self.routes is None and silent.any():
            late, again = await self._query(Attribute.PORT_INFO, targets, silent, self.detours)
            answered[late], data[late] = True, again[late]
        self._record_managers(targets, answered & ~targets.on_switch, data)
        once = np.zeros(len(targets), np.bool_)
        once[switches[np.unique(targets.lids[switches], True)[1]]] = True
        port_0 = replace(targets, numbers=np.zeros_like(targets.numbers))
        own = await self._query(Attribute.PORT_INFO, port_0, once, self.routes)
        self._record_managers(targets, *own)
        self._master_lids = ib_mad.parse_master_lids(own[1][own[0]])
        return ib_mad.parse_port_info(answered, data)

    async def counters_of(
        self, targets: Targets, rows: Indices, traffic: bool
    ) -> dict[str, Counter]:
        """Query a few rows of the last sweep for their errors, and for their traffic if asked."""
        few, abilities = targets.only(rows), self._capabilities[rows]
        self._errors.forget(rows)
        known, has_wide = abilities != _NOT_QUERIED, abilities & ib_mad.WIDE_ERRORS != 0
        wide = has_wide | (traffic & (abilities & ib_mad.WIDE_TRAFFIC != 0))
        return ib_mad.parse_counters(
            abilities,
            await self._query(Attribute.PORT_COUNTERS, few, known & ~has_wide),
            await self._query(Attribute.PORT_COUNTERS_EXTENDED, few, known & wide),
        )

    async def states_of(self, targets: Targets, rows: Indices) -> dict[str, Floats]:
        """Query the states of a few rows, by LID."""
        few, every = targets.only(rows), np.ones(len(rows), np.bool_)
        return ib_mad.parse_port_info(*await self._query(Attribute.PORT_INFO, few, every))

    async def confirms(self, targets: Targets, managers: list[Manager]) -> bool:
        """Whether these managers answer as they did, and every switch still names their master."""
        lids = [each.lid for each in managers]
        rows = np.array([np.argmax(targets.lids == lid) for lid in lids])
        masters = {each.lid for each in managers if has_master([each])}
        if len(masters) != 1 or masters != self._master_lids or list(targets.lids[rows]) != lids:
            return False
        few, every = targets.only(rows), np.ones(len(rows), np.bool_)
        answered, data = await self._query(Attribute.SM_INFO, few, every)
        found = list(map(ib_mad.parse_sm_info, lids, map(bytes, data)))
        return bool(answered.all()) and found == managers

    def _record_managers(self, targets: Targets, answered: Bools, data: Bytes) -> None:
        if self.manager_lids:
            self.manager_lids.difference_update(targets.lids[answered].tolist())
        self.manager_lids.update(targets.lids[answered & ib_mad.parse_is_manager(data)].tolist())

    async def _learn_capabilities(self, targets: Targets, wanted: Bools) -> None:
        if targets is not self._targets:
            self._targets = targets
            self._capabilities = np.full(len(targets), _NOT_QUERIED, np.uint8)
            self._errors = SummedReader(Attribute.PORT_COUNTERS, targets)
            self._fec = SummedReader(Attribute.PORT_EXTENDED_SPEEDS_COUNTERS, targets)
        unknown = np.flatnonzero(wanted & (self._capabilities == _NOT_QUERIED))
        if unknown.size:
            _, first, device = np.unique(targets.lids[unknown], True, True)
            asked = np.zeros(len(targets), np.bool_)
            asked[unknown[first]] = True
            answered, data = await self._query(Attribute.CLASS_PORT_INFO, targets, asked)
            abilities = np.where(answered, ib_mad.parse_abilities(data), _NOT_QUERIED)
            self._capabilities[unknown] = abilities[unknown[first]][device]

    async def _query(
        self, attribute: Attribute, targets: Targets, ask: Bools, by: Routes | None = None
    ) -> tuple[Bools, Bytes]:
        answered = np.zeros(len(targets), np.bool_)
        data = np.zeros((len(targets), attribute.value[2]), np.uint8)
        rows, limits = np.flatnonzero(ask & (targets.lids > 0)), self._limits
        routes = None
        if by is not None:
            known = {row: targets.route(row, by) for row in rows.tolist()}
            routes = [route for route in known.values() if route is not None]
            rows = rows[np.array([route is not None for route in known.values()], np.bool_)]
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK]
            lids = targets.lids[chunk]
            # The timeout allows for every node being dead.
            rounds = 4 * len(np.unique(lids)) / limits.in_flight + 4 * (PLANES if routes else 1)
            seconds = 10 + rounds * limits.timeout_ms * (limits.retries + 1) / 1000
            await self.open()
            request = attribute, lids, targets.numbers[chunk], routes and routes[start:][:_CHUNK]
            answered[chunk], data[chunk] = await self._call_worker(request, seconds)
        return answered, data

    async def _call_worker(self, request: object, seconds: float) -> Any:
        """Send the worker a request. Any failure ends it, and the next query starts a new one."""
        process = self._process
        assert process
        assert process.stdin
        assert process.stdout
        try:
            async with asyncio.timeout(seconds):
                process.stdin.write(worker.frame(request))
                await process.stdin.drain()
                (length,) = worker.LENGTH.unpack(
                    await process.stdout.readexactly(worker.LENGTH.size)
                )
                answer = pickle.loads(await process.stdout.readexactly(length))
            if isinstance(answer, SourceError):
                raise answer
        except BaseException as error:
            await self.close()
            if isinstance(error, TimeoutError):
                raise SourceError("libibumad hung") from None
            if isinstance(error, EOFError | ConnectionError):
                raise SourceError(f"libibumad crashed (status {process.returncode})") from None
            raise
        return answer
