"""Each receiver's own normal raw BER, as log10."""

import numpy as np

from fabwatch.engine.port_arrays import PortArrays, column
from fabwatch.engine.readings import ErrorSample
from fabwatch.model.arrays import Bools, Floats, Indices
from fabwatch.model.rules import BerDriftRule
from fabwatch.model.units import DAY, HOUR

_BUCKETS = 12
_ENOUGH_TO_START = 3


class Baseline(PortArrays):
    """The median of a dozen buckets, each of which is all its errors over all its bits.

    Pooling suits small counts, and the median ignores a bucket that holds a spike. Once learnt,
    the baseline all but stands still, so that no ramp is absorbed.
    """

    level = column(np.float64, np.nan)  # A float32 would round the slow ageing away.
    ceiling = column(np.float32, np.inf)  # The most that retraining may raise it to.
    celsius = column(np.float32, np.nan)
    buckets = column(np.float32, np.nan, _BUCKETS)
    filled = column(np.uint8, 0)
    seconds = column(np.float32, 0)
    errors = column(np.float32, 0)
    bits = column(np.float32, 0)

    def __init__(self, rule: BerDriftRule) -> None:
        super().__init__()
        self._rule = rule
        self._aged_at: float | None = None

    @property
    def learning(self) -> Bools:
        return self.filled < _BUCKETS

    def learn(self, usable: Bools, sample: ErrorSample, celsius: Floats) -> None:
        ports = np.flatnonzero(usable & self.learning)
        if not ports.size:
            return
        self.errors[ports] += sample.errors[ports]
        self.bits[ports] += sample.bits[ports]
        self.seconds[ports] += sample.span[ports]
        due = (self.filled[ports] + 0.99) * self._rule.baseline_period / _BUCKETS
        ports = ports[self.seconds[ports] >= due]
        ratio = np.maximum((self.errors[ports] + 0.5) / self.bits[ports], self._rule.floor)
        self.buckets[ports, self.filled[ports]] = np.log10(ratio)
        self.filled[ports] += 1
        self.errors[ports] = self.bits[ports] = 0
        ports = ports[self.filled[ports] >= _ENOUGH_TO_START]
        if ports.size:
            ordered, filled = np.sort(self.buckets[ports]), self.filled[ports].astype(np.intp)
            rows = np.arange(len(ports))
            median = (ordered[rows, (filled - 1) // 2] + ordered[rows, filled // 2]) / 2
            self.level[ports] = np.minimum(median, self.ceiling[ports])
            self.celsius[ports] = celsius[ports]
            done = ports[~self.learning[ports]]
            highest = self.level[done] + self._rule.retrain_decades
            self.ceiling[done] = np.minimum(self.ceiling[done], highest)

    def relearn(self, ports: Indices) -> None:
        """Start again, with the old level in force meanwhile."""
        if ports.size:
            self.buckets[ports] = np.nan
            self.filled[ports] = self.seconds[ports] = self.errors[ports] = self.bits[ports] = 0

    def age(self, now: float, rise: Floats, healthy: Bools) -> None:
        if self._aged_at is None:
            self._aged_at = now
        if now - self._aged_at >= HOUR:
            most = self._rule.ageing_decades_per_day * min(now - self._aged_at, DAY) / DAY
            moved = np.where(healthy, np.clip(np.nan_to_num(rise), -most, most), 0)
            self.level = np.maximum(self.level + moved, np.log10(self._rule.floor))
            self.ceiling += moved
            self._aged_at = now
