"""Chooses the ports whose state must be queried now, ahead of the regular rotation."""

from collections.abc import Mapping

import numpy as np

from fabwatch.collectors.infiniband.inventory import STATE_SWEEPS, Targets
from fabwatch.model.batch import MISSING, Counter
from fabwatch.util.arrays import Bools, Floats

_LINK_COUNTERS = ("link_downs", "link_recoveries")
_STATE = ("up", "active", "speed_gbps", "lanes")
_MISSES = 3  # Datagrams get lost.


class StateWatch:
    def __init__(self, targets: Targets, before: "StateWatch | None" = None) -> None:
        self.targets, self.turn = targets, 0
        size = len(targets)
        self._counts = np.full((len(_LINK_COUNTERS), size), MISSING)
        self._state = np.full((len(_STATE), size), np.nan, np.float32)
        self._answered = np.ones(size, np.bool_)
        self._misses = np.zeros(size, np.int32)  # Sweeps in a row.
        self._unsettled = np.ones(size, np.bool_)  # Never asked, or changed when last asked.
        self._fell_silent = self._bounced = False
        self.link_changed = False  # In the last sweep, some link went down or came up.
        if before:  # New cabling is no reason to ask the whole fabric again.
            old = {port.identity: row for row, port in enumerate(before.targets.ports)}
            rows = np.array([old.get(port.identity, -1) for port in targets.ports], np.intp)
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
    def _out_of_service(self) -> Bools:
        out: Bools = (self._state[0] == 0) | (self._state[1] == 0)
        return out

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
        self._fell_silent = bool(np.any(self._answered & ~answered & self.reachable))
        self._misses = (self._misses + 1) * (~answered & self.reachable)
        self._counts, self._answered = np.where(known, counts, self._counts), answered
        either_end: Bools = (urgent | urgent[self.targets.far]) & self.reachable
        return either_end

    def record(self, gauges: Mapping[str, Floats]) -> bool:
        """Record the states that were read, and return whether the cabling may have changed."""
        unknown = np.full(len(self.targets), np.nan, np.float32)
        state = np.array([gauges.get(name, unknown) for name in _STATE])
        differs = (state != self._state) & ~np.isnan(state) & ~np.isnan(self._state)
        self._unsettled = differs.any(axis=0)  # A second sample confirms a change.
        self.link_changed = self._bounced or bool(differs[:2].any())
        self._state = np.where(np.isnan(state), self._state, state)
        self.turn = (self.turn + 1) % STATE_SWEEPS
        # A link that comes up may lead somewhere new, and a silent node may have a new address.
        return self._fell_silent or bool(np.any(differs[:2] & (state[:2] == 1)))
