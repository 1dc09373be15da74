"""Works out when a source's values were really read, where its timestamps are wrong.

A source that is polled more often than it refreshes gives old values under new timestamps. Its
traffic counters stand still, and then leap. A port's period is learnt when a leap is more than the
link could carry since the last poll, or when two leaps come after equal waits.
"""

from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.model.batch import MISSING, Batch
from fabwatch.util.arrays import (
    Bools,
    Counts,
    Doubles,
    Floats,
    Indices,
    anywhere,
    largest,
    which,
)

# Counters that move in every sample of a working link, and the bits that one count stands for.
_WITNESSES = (
    (("tx_bytes", "rx_bytes"), 8),
    (("tx_packets", "rx_packets"), 8 * 64),
    (("rx_bits",), 1),
    (("corrected_bits",), 1),
)
_MIN_LEAP = 10_000  # Counts. Less is a keep-alive on an idle link, or a stray error.
_INSTANT = 0.1  # Seconds. It covers the rounding of `still_for`.
_JITTER = 0.1  # Of a period, on top of one poll.
_LINE_MARGIN = 1.25
_SLOW_SHARE = 0.25  # If this share of a source's ports have a period, its idle ones have one too.


class Dates(NamedTuple):
    """When the values of one batch were really read."""

    repeats: Doubles | None = None  # By row: the time of a value that is the same as the last.
    # The ports whose earlier repeats were taken for idle samples, and when those were read.
    leapt: tuple[Indices, Doubles] | None = None
    still: Bools | None = None  # By row: it has not moved of late, so it is idle or a repeat.
    stuck: Bools | None = None  # By row: it has not moved for longer than any refresh takes.


class Refreshes(PortArrays):
    """One source's refreshes."""

    witness = column(np.uint64, 0)
    moved_at = column(np.float64, -np.inf)
    still_for = column(np.float32, 0)  # As of the latest poll.
    period = column(np.float32, 0)  # Negative for a wait that has been seen only once.
    frozen = column(np.bool_, False)  # It stands still, though its link is not idle.

    def __init__(self, longest: float) -> None:
        super().__init__()
        self._longest = longest

    def gone_back(self, batch: Batch, rows: Selection, nodes: Indices) -> Bools | None:
        """Return the rows of the nodes whose clocks went back while their counters went on."""
        if not anywhere(earlier := batch.time < self.moved_at[rows]):
            return None
        witness = _witness(batch)[0]
        went_on = earlier & (witness > self.witness[rows]) & (witness != MISSING)
        earlier = batch.time < self.moved_at[rows] + self.still_for[rows]
        return earlier & np.isin(nodes[rows], nodes[rows][went_on])

    def add(self, batch: Batch, rows: Selection, bit_rate: float) -> Dates:
        witness, bits = _witness(batch)
        is_plain = (witness != self.witness[rows]) & (witness != MISSING)
        is_plain &= (batch.time > self.moved_at[rows]) & (self.still_for[rows] == 0)
        is_plain &= self.period[rows] == 0
        others = which(~is_plain)
        ports = ports_at(rows, others)
        kept = self.witness[ports], self.moved_at[ports]
        self.witness[rows], self.moved_at[rows] = witness, batch.time
        if not others.size:
            return Dates()
        self.witness[ports], self.moved_at[ports] = kept
        known = witness[others] != MISSING
        if not (others := others[known]).size:
            return Dates()
        size, time = len(witness), batch.time
        at = time[others] if isinstance(time, np.ndarray) else np.full(len(others), time)
        dates = self._add_others(ports[known], witness[others], at, bit_rate / bits, size)
        repeats = None
        if dates.repeats is not None:
            repeats = np.full(size, time, np.float64)
            repeats[others] = dates.repeats
        still, stuck = (_by_row(x, others, size) for x in (dates.still, dates.stuck))
        return Dates(repeats, dates.leapt, still, stuck)

    def _add_others(
        self, ports: Indices, witness: Counts, time: Doubles, line_rate: float, batch_size: int
    ) -> Dates:
        """Add the ports that stand still, or did, or have a period."""
        moved_at, still_for, period = (
            self.moved_at[ports],
            self.still_for[ports],
            self.period[ports],
        )
        gained, waited = witness - self.witness[ports], time - moved_at
        polled = waited > still_for + _INSTANT
        moved, poll = polled & ((gained != 0) | (waited == np.inf)), waited - still_for
        if not anywhere(moved) and largest(period) <= 0:  # Idle or down, as most of them are.
            self.still_for[ports[polled]] = waited[polled]
            return Dates(None, None, polled & (waited <= self._longest), waited > self._longest)
        leapt = repeats = None
        if (late := which(moved & (still_for > 0))).size:
            is_leap = (gained[late] >= _MIN_LEAP) & (gained[late] < MISSING // 2)
            is_proven = is_leap & (gained[late] > line_rate * poll[late] * _LINE_MARGIN)
            slow = np.count_nonzero(period > 0) + np.count_nonzero(is_proven)
            is_proven |= slow > _SLOW_SHARE * batch_size
            was = period[late]
            period[late] = self._learn(was, waited[late], poll[late], is_leap, is_proven)
            is_longer = period[late] > np.maximum(was, 0) * (1 + _JITTER) + poll[late] * (was > 0)
            if (new := late[is_longer]).size:
                leapt = ports[new], time[new] - period[new]
        if (thawed := which(moved & self.frozen[ports])).size:
            since = np.full(len(ports), np.nan)
            if leapt is not None:
                since[new] = leapt[1]
            since[thawed], period[thawed], self.frozen[ports[thawed]] = moved_at[thawed], 0, False
            leapt = ports[~np.isnan(since)], since[~np.isnan(since)]
        period[moved & (still_for == 0)] = 0
        if (same := which(~moved & (period > 0))).size:
            # An unchanged value is an idle sample once its refresh is overdue.
            every = period[same]
            overdue = waited[same] - np.minimum(poll[same] + _JITTER * every, every / 2)
            repeats = time.astype(np.float64)
            repeats[same] = moved_at[same] + np.maximum(overdue // every, 0) * every
        self.period[ports] = period
        self.still_for[ports] = np.where(moved, 0, np.where(polled, waited, still_for))
        self.witness[ports[moved]], self.moved_at[ports[moved]] = witness[moved], time[moved]
        still = polled & ~moved & (waited <= self._longest)
        return Dates(repeats, leapt, still, ~moved & (waited > self._longest))

    def _learn(
        self, period: Floats, waited: Doubles, poll: Doubles, is_leap: Bools, is_proven: Bools
    ) -> Doubles:
        """Return the periods of ports that have moved after standing still."""
        is_short, is_known = waited <= self._longest, period > 0
        is_regular = is_known | ((period < 0) & (abs(waited + period) <= poll + _JITTER * waited))
        # A port that was idle has waited for many periods, so the source's others know better.
        known = self.period[self.period > 0] if anywhere(is_proven) else period[:0]
        usual = np.median(known) if known.size else self._longest
        return np.select(
            [
                is_short & is_leap & (is_regular | is_proven),
                is_known,
                is_proven,
                is_short & is_leap,
            ],
            [waited, period, np.minimum(waited, usual), -waited],
            0,
        )


def _by_row(flags: Bools | None, rows: Indices, size: int) -> Bools | None:
    if flags is None or not anywhere(flags):
        return None
    by_row = np.zeros(size, np.bool_)
    by_row[rows] = flags
    return by_row


def has_witness(batch: Batch) -> bool:
    return any(name in batch.counters for names, _ in _WITNESSES for name in names)


def _witness(batch: Batch) -> tuple[Counts, float]:
    """Return a sum that moves whenever a port's values are new, and the link's bits in a count."""
    names, bits = next(x for x in _WITNESSES if not batch.counters.keys().isdisjoint(x[0]))
    counters = [batch.counters[name] for name in names if name in batch.counters]
    per_count = bits * counters[0].scale / len(counters)
    if "corrected_bits" not in names and (
        corrected := batch.counters.get("corrected_bits")
    ):  # It moves on idle links too.
        counters.append(corrected)
    first, *others = (each.raw for each in counters)
    if not others:
        return first, per_count
    total = first + others[0]
    for raw in others[1:]:
        total += raw
    unknown = which(first == MISSING)
    for raw in others if unknown.size else ():
        unknown = unknown[raw[unknown] == MISSING]
    total[unknown] = MISSING
    return total, per_count
