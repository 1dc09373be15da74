"""Learns how much a fabric's busy ports normally wait, in whatever tick the devices count."""

import numpy as np

from fabwatch.model.rules import CongestionRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Floats, which
from fabwatch.util.units import HOUR, MINUTE

BUSY = 0.05  # Of line rate.

_MIN_BUSY = 16
_MAX_SAMPLED = 4096
_MIN_LOAD = 0.25  # A stalled port sends little, which must not bring its threshold to zero.
_RISES_IN, _FALLS_IN = 3 * HOUR, 20 * MINUTE  # Slowly, so that a spreading tree stands out.


class UsualStall:
    """The usual stall per unit of load, since waiting grows with traffic."""

    def __init__(self, rule: CongestionRule) -> None:
        self._rule = rule
        self._median_and_tail: Floats | None = None
        self.load = 0.0  # The busy ports' median.

    def sync_state(self, codec: StateCodec) -> None:
        self.load = codec.value("load", float, self.load)
        known = np.zeros(0, np.float32) if self._median_and_tail is None else self._median_and_tail
        known = codec.array("median_and_tail", known)
        self._median_and_tail = known if known.size else None

    def update(self, stall: Floats, load: Floats, congested: Bools, interval: float) -> Floats:
        """Return the stall above which each port stands out."""
        some = slice(None, None, len(stall) // _MAX_SAMPLED | 1)
        busy = which((load[some] > BUSY) & ~np.isnan(stall[some]) & ~congested[some])
        if (count := len(busy)) >= _MIN_BUSY:
            loads = load[some][busy]
            waits = stall[some][busy] / loads
            loads.sort()
            waits.sort()
            self.load, now = loads.item(count // 2), waits[[count // 2, count * 99 // 100]]
            usual = now if self._median_and_tail is None else self._median_and_tail
            weight = interval / (interval + np.where(now > usual, _RISES_IN, _FALLS_IN))
            self._median_and_tail = (usual + (now - usual) * weight).astype(np.float32)
        if self._median_and_tail is None:
            return np.zeros_like(stall)
        rule, (median, tail) = self._rule, self._median_and_tail
        # A tree that predates fabwatch is itself the tail, so the threshold needs a cap.
        threshold = max(rule.times_tail * tail, rule.times_usual * median)
        threshold = min(threshold, rule.most_times_usual * median)
        thresholds: Floats = np.fmax(load, np.float32(_MIN_LOAD)) * np.float32(threshold)
        return thresholds
