"""Skips the ports of a switch whose all-ports sum shows that none of their counters has moved.

Counters only rise, so a sum that stands still covers every port. But a cleared counter can cancel
another's rise, and a switch can leave something out, so no port is skipped twice in a row.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

import numpy as np

from fabwatch.collectors.infiniband.inventory import Targets
from fabwatch.formats.infiniband.ib_mad import Attribute, parse_narrow
from fabwatch.formats.infiniband.port_counters import ALL_PORTS
from fabwatch.util.arrays import Bools, Bytes, Counts, Indices

_MIN_PORTS = 3  # It takes two sums to skip the ports once.

Query = Callable[[Attribute, Targets, Bools], Awaitable[tuple[Bools, Bytes]]]


class SummedReader:
    """Reads one attribute of one set of targets, sweep after sweep."""

    def __init__(self, attribute: Attribute, targets: Targets) -> None:
        self._attribute, self._targets = attribute, targets
        self._all_ports = replace(targets, numbers=np.full(len(targets), ALL_PORTS))
        _, self._first_rows, self._node = np.unique(targets.lids, True, True)
        self._data = np.zeros((len(targets), attribute.value[2]), np.uint8)  # The last replies.
        self._values = parse_narrow(attribute, self._data)[0]
        self._sums = self._values[:, self._first_rows]
        self._may_skip = np.zeros(len(targets), np.bool_)
        # By node. Half of them start a sweep later, so that every sweep takes as long.
        self._is_quiet = np.zeros(len(self._first_rows), np.bool_)
        self._is_turn = np.arange(len(self._first_rows)) % 2 == 0

    async def read(self, query: Query, wanted: Bools, has_sums: Bools) -> tuple[Bools, Bytes]:
        """Return which ports are known, and their data. A skipped port's traffic is stale."""
        node, first_rows = self._node, self._first_rows
        may_skip, self._may_skip = self._may_skip, np.zeros_like(wanted)  # A query may raise.
        has_sums = has_sums & wanted & self._targets.on_switch
        if not has_sums.any():
            return await query(self._attribute, self._targets, wanted)
        is_due = self._is_quiet & (self._count(has_sums) >= _MIN_PORTS)
        asked = np.zeros_like(wanted)
        asked[first_rows[is_due & (self._is_turn | (self._count(may_skip) > 0))]] = True
        # The sums come first: a rise between the two readings must show in the next sum.
        is_summed, data = await query(self._attribute, self._all_ports, asked)
        is_summed = is_summed[first_rows]
        sums, ceilings = parse_narrow(self._attribute, data[first_rows])
        is_same = is_summed & (sums == self._sums).all(axis=0)
        skipped = may_skip & has_sums & is_same[node]

        answered, data = await query(self._attribute, self._targets, wanted & ~skipped)
        data[skipped] = self._data[skipped]
        values = parse_narrow(self._attribute, data)[0]
        # A sum proves nothing if it is full, or less than its ports add up to.
        is_sound = is_summed & ((sums < ceilings) & (sums >= self._add(values))).all(axis=0)
        self._may_skip = answered & is_sound[node]
        self._is_quiet = self._count((values != self._values).any(axis=0)) == 0
        self._data, self._values, self._sums, self._is_turn = data, values, sums, ~self._is_turn
        return answered | skipped, data

    def forget(self, rows: Indices) -> None:
        """Do not skip these ports next time. They were read apart, so old data could be a fall."""
        self._may_skip[rows] = False

    def _count(self, rows: Bools) -> Counts:
        return np.bincount(self._node[rows], minlength=len(self._first_rows)).astype(np.uint64)

    def _add(self, values: Counts) -> Counts:
        return np.array([np.bincount(self._node, row) for row in values], np.uint64)
