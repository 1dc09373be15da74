"""From snapshots' totals to increments, each with the time that it was counted from.

A snapshot does not say when a port was read, so that is inferred. A counter that no port had a
sample of is the very array that it was before. And a live link always carries something, so when
its traffic stands still and then moves, the increment belongs to the whole of the still time.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from fabwatch.store.history.columns import COUNTERS
from fabwatch.util.arrays import Bools, Doubles, Floats, grown
from fabwatch.util.units import HOUR

MAX_STILL = 2 * HOUR  # A port that is still for longer is idle, not waiting to be read.

_FEC = ("uncorrected_codewords",)  # Often from another source than the traffic, and a slower one.
# The counters that always move on a live link, and those that are read with them.
_READ_TOGETHER = {
    ("tx_bytes", "rx_bytes"): tuple(name for name in COUNTERS if name not in _FEC),
    ("rx_bits", "corrected_bits"): _FEC,
}
# Times a port's usual gap between samples, before stillness is taken for zero. By then the engine
# has said whether the port is silent.
_PATIENCE = 3.5

NEEDED = frozenset(name for beats, rest in _READ_TOGETHER.items() for name in (*beats, *rest))


class _Pulse:
    """When each port's counters last moved."""

    def __init__(self) -> None:
        self._moved_at: Doubles = np.zeros(0)
        self._told_at: Doubles = np.zeros(0)  # Its increments up to here have been given out.
        self._gap: Floats = np.zeros(0, np.float32)

    def update(
        self, now: float, beat: Bools, moved: Bools, silent: Bools, new: Bools
    ) -> tuple[Bools, float | Doubles]:
        """The ports that were not read now, and when the others were read before."""
        moved_at = self._moved_at = grown(self._moved_at, len(beat), now)
        told_at = self._told_at = grown(self._told_at, len(beat), now)
        gap = self._gap = grown(self._gap, len(beat), 0)
        np.copyto(moved_at, now, where=new)  # Its index may have been another port's.
        np.copyto(gap, 0, where=new)
        still = now - moved_at
        unread = ~moved & (silent | (still < np.minimum(_PATIENCE * gap, MAX_STILL)))
        before = np.where(beat, np.maximum(moved_at, told_at - MAX_STILL), told_at)
        np.copyto(gap, still, where=beat)
        np.copyto(moved_at, now, where=moved)
        np.copyto(told_at, now, where=~unread)
        return unread, before


class Increments:
    def __init__(self) -> None:
        self._totals: dict[str, Doubles] = {}
        self._sampled_at: dict[str, float] = {}
        self._pulses = {beats: _Pulse() for beats in _READ_TOGETHER}

    def any_sampled(self, totals: Mapping[str, Doubles]) -> bool:
        return any(total is not self._totals.get(name) for name, total in totals.items())

    def take(
        self, now: float, totals: Mapping[str, Doubles], down: Bools, silent: Bools
    ) -> Iterator[tuple[str, Floats, Doubles]]:
        """Each sampled counter's increments and their starts, both NaN for an unread port."""
        for beats, counters in _READ_TOGETHER.items():
            sampled = [
                name
                for name in dict.fromkeys((*beats, *counters))
                if name in totals and totals[name] is not self._totals.get(name)
            ]
            if not sampled:
                continue
            new = self._never_read((*beats, *counters), len(down))
            deltas = {name: self._subtract(name, totals[name]) for name in sampled}
            beat, moved = np.zeros_like(down), down & ~silent  # A down link truly carries nothing.
            for name, delta in deltas.items():
                moved |= delta > 0
                if name in beats:
                    beat |= delta > 0
            unread, before = self._pulses[beats].update(now, beat, moved, silent, new)
            for name, delta in deltas.items():
                last, self._sampled_at[name] = self._sampled_at.get(name), now
                if name in counters and last is not None:
                    starts = np.minimum(before, last)
                    missing = unread | np.isnan(delta)
                    delta[missing] = starts[missing] = np.nan
                    yield name, delta, starts

    def _never_read(self, names: Iterable[str], ports: int) -> Bools:
        never = np.ones(ports, np.bool_)
        for name in self._totals.keys() & names:
            never[: len(self._totals[name])] &= np.isnan(self._totals[name])
        return never

    def _subtract(self, name: str, total: Doubles) -> Floats:
        old = grown(self._totals.get(name, total[:0]), len(total), np.nan)
        self._totals[name] = total
        delta: Floats = np.subtract(total, old, out=np.empty(len(total), np.float32))
        delta[delta < 0] = np.nan  # The engine has gone back to a checkpoint.
        return delta
