"""Follows the ports' states from sweep to sweep, and chooses those to query."""

from collections.abc import Mapping

import numpy as np

from fabwatch.collectors.infiniband.inventory import STATE_SWEEPS, Targets
from fabwatch.formats.infiniband.ibnetdiscover import End
from fabwatch.model.batch import MISSING, Counter
from fabwatch.util.arrays import Bools, Floats, Indices, which

_LINK_COUNTERS = ("link_downs", "link_recoveries")
_STATE = ("up", "active", "speed_gbps", "lanes", "enabled")
_MISSES = 3  # Datagrams get lost.
_STEADY = 30  # Sweeps in a row that a port must answer, before its silence is worth another scan.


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
