"""Reads suspect links between sweeps, and reports one that goes down or comes back on its own.

Part of a reboot or of a switch's failure would look like a bad cable. So a change is reported only
if every other link of its two nodes answers and is unchanged. The sweep finds all the rest.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

import numpy as np

from fabwatch.collectors.infiniband.direct import DirectReader
from fabwatch.collectors.infiniband.inventory import Targets
from fabwatch.formats.infiniband.ibnetdiscover import End
from fabwatch.model.batch import MISSING, Batch, QuickBatch
from fabwatch.model.topology import Port
from fabwatch.util.arrays import Bools, Counts, Floats, Indices, which

MAX_LINKS = 128
_SHARED_CAUSE = 3  # Links that change at once.
_MAX_TRIES = 3  # For one link between two sweeps. Routes take a moment to heal.
_CONFIRM_AFTER = 10.0  # Seconds. By default, the engine judges a link that has been down this long.
_TOGETHER = 60.0  # Seconds. By default, a host's downs that are this close may be one outage.
_KEPT = ("link_downs", "tx_bytes")  # Traffic shows a reset where the downs were 0 already.
_STATES = ("up", "active", "enabled")


class SuspectReader:
    """Compares one set of targets with what the engine was last told of them."""

    def __init__(self, reader: DirectReader, targets: Targets, clock: Callable[[], float]) -> None:
        self._reader, self.targets, self._clock = reader, targets, clock
        self._counts: dict[str, Counts] = {x: np.full(len(targets), MISSING) for x in _KEPT}
        self._confirm_at: dict[int, float] = {}  # By row, for the links that were reported down.
        self._changed_at = np.full(len(targets), -np.inf)  # When its link was last seen to change.
        self.reported: list[End] = []  # The ends of the link in the latest batch.

    def record_sweep(self, batch: Batch) -> None:
        self._source, downs = batch.source, batch.counters["link_downs"]
        rose = which((downs.raw != MISSING) & (downs.raw > self._counts["link_downs"]))
        self._changed_at[rose] = self._changed_at[self.targets.far[rose]] = self._clock()
        for name, counts in self._counts.items():
            np.copyto(counts, raw := batch.counters[name].raw, where=raw != MISSING)
        down = _is_down(batch.gauges)  # A sweep reads the state of every link that is down.
        self._down, self._is_full = down | down[self.targets.far], downs.raw == downs.ceiling
        self._is_silent = downs.raw == MISSING
        self._tries = self._is_silent * np.uint8(_MAX_TRIES)
        self._confirm_at = {row: at for row, at in self._confirm_at.items() if self._down[row]}

    async def read(self, suspects: Iterable[Port]) -> Batch | None:
        """Ask the switch of each suspect link. Return a batch if one link has changed."""
        if not (rows := self._choose(suspects)).size:
            return None
        downs = (await self._reader.counters_of(self.targets, rows, False))["link_downs"].raw
        self._tries[rows[downs == MISSING]] += 1
        rows, downs = rows[downs != MISSING], downs[downs != MISSING]
        changed = downs != self._counts["link_downs"][rows]
        # No count shows a link's return, and a full counter shows nothing.
        if (asked := which(self._down[rows] | self._is_full[rows])).size:
            state = await self._reader.states_of(self.targets, rows[asked])
            changed[asked] |= (_is_down(state) != self._down[rows[asked]]) & ~np.isnan(state["up"])
        now = self._clock()
        overdue = [row for row in rows.tolist() if self._confirm_at.get(row, np.inf) <= now]
        candidates = [*rows[changed].tolist(), *overdue]
        if not candidates or np.count_nonzero(changed) >= _SHARED_CAUSE:
            return None
        if not (batch := await self._read_around(row := candidates[0], row in overdue)):
            self._tries[row] += 1
        return batch

    @cached_property
    def _rows(self) -> dict[tuple[int | None, int | None], int]:
        return {end: row for row, end in enumerate(self.targets.ends)}

    def _choose(self, suspects: Iterable[Port]) -> Indices:
        """Return one switch port of each of the first suspect links that are worth asking."""
        targets, chosen = self.targets, dict[int, None]()
        for port in suspects:
            if (row := self._rows.get((port.guid, port.number))) is not None:
                ends = sorted((row, targets.far.item(row)))
                row = ends[0] if targets.on_switch[ends[0]] else ends[1]
                if targets.on_switch[row] and self._tries[row] < _MAX_TRIES:
                    chosen[row] = None
            if len(chosen) == MAX_LINKS:
                break
        return np.array(list(chosen), np.intp)

    async def _read_around(self, row: int, is_overdue: bool) -> Batch | None:
        """Read a link and the other links of its two nodes. Return None unless it alone changed."""
        targets, reader, far = self.targets, self._reader, self.targets.far
        ends, began = np.unique([row, far[row]]), self._clock()
        names = {targets.ports[end].node for end in ends}
        rows = np.array([x for x, port in enumerate(targets.ports) if port.node in names])
        # A driver's reload takes a host's links in turn, so each would seem to change alone.
        on_same_host = np.setdiff1d(rows[~targets.on_switch[rows]], ends)
        if np.any(self._changed_at[on_same_host] > began - _TOGETHER):
            return None
        state = await reader.states_of(targets, np.array([row]))
        down = self._down.copy()
        down[ends] = is_down = _is_down(state)[0]
        rows = np.union1d(rows, far[rows])
        is_asked = ~(down | self._is_silent)  # The others would only time out.
        is_asked[ends] = (targets.on_switch[ends] | ~is_down) & (targets.lids[ends] > 0)
        rows = rows[is_asked[rows]]
        is_own = np.isin(rows, ends)
        counters = await reader.counters_of(targets, rows, True)
        state = await reader.states_of(targets, rows[is_own])
        for name, before in self._counts.items():
            raw = counters[name].raw
            if np.any((raw == MISSING) | (raw < before[rows])):
                return None
        downs = counters["link_downs"]
        rose = downs.raw > self._counts["link_downs"][rows]
        is_news = is_overdue or is_down != self._down[row] or rose[is_own].all()
        is_steady = (_is_down(state) == is_down).all() and not np.isnan(state["up"]).any()
        if rose[~is_own].any() or not (is_news and is_steady):
            return None

        now = self._clock()
        self._changed_at[ends], self.reported = now, [targets.ends[end] for end in ends]
        self._confirm_at.pop(row, None)
        if is_down and not is_overdue:
            self._confirm_at[row] = now + _CONFIRM_AFTER
        self._down, self._counts["link_downs"][rows] = down, downs.raw
        gauges = {name: np.full(len(rows), np.nan, np.float32) for name in state}
        for name in _STATES if is_down else state:  # A link that is training has no speed yet.
            gauges[name][is_own] = state[name]
        ports, time = tuple(targets.ports[x] for x in rows.tolist()), (began + now) / 2
        return QuickBatch(self._source, ports, time, {"link_downs": downs}, gauges)


def _is_down(state: Mapping[str, Floats]) -> Bools:
    down: Bools = (state["up"] == 0) | (state["active"] == 0)
    return down
