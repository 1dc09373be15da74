"""Models each receiver's raw BER, as log10: its normal level, and its trend while it rises."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.common.statistics import theil_sen
from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.engine.ingest.readings import ErrorSample
from fabwatch.model.estimate import Range
from fabwatch.model.rules.by_link import LinkRules
from fabwatch.model.rules.links import BerDriftRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Floats, Indices, anywhere, which
from fabwatch.util.units import DAY, HOUR, MINUTE

_BUCKETS = 12
_MIN_BUCKETS = 3
_MANY_ERRORS = 30  # Enough to give a ratio to within a tenth of a decade.
_FAR_APART = 3  # Times.
_MAX_POINTS = 96
_MIN_POINTS = 6
# BER wanders, and the wander is correlated, so a fit's own interval is too narrow. A trend must
# exceed this many decades over the time that it was watched.
_WANDER = 0.2
# A rising BER has gained the first, in decades, by when its trend says the second.
_GAIN, _OVERDUE = _WANDER / 4, _WANDER * 3 / 4


class Baseline(PortArrays):
    """A baseline per port: the median of a dozen buckets, each its errors divided by its bits.

    Pooling errors suits small counts, and the median ignores a bucket that holds a spike. Once
    learnt, the baseline moves very slowly, so that it does not absorb a slow rise.
    """

    level = column(np.float64, np.nan)  # A float32 would round the slow ageing away.
    ceiling = column(np.float32, np.inf)  # The most that retraining may raise it to.
    lowest = column(np.float32, -np.inf)  # The least that retraining may lower it to.
    celsius = column(np.float32, np.nan)
    buckets = column(np.float32, np.nan, _BUCKETS)
    filled = column(np.uint8, 0)
    seconds = column(np.float32, 0)
    errors = column(np.float32, 0)
    bits = column(np.float32, 0)

    def __init__(self) -> None:
        super().__init__()
        self._aged_at: float | None = None

    def is_learnt(self, ports: Indices) -> Bools:
        return self.filled[ports] >= _BUCKETS

    def is_floored(self, rules: LinkRules, ports: Indices | int) -> Bools:
        own = rules.of(ports) if isinstance(ports, int) else rules.at(ports)
        return _is_floor(own.ber_drift, self.level[ports])

    def allow_for_retraining(self, rise: Floats) -> None:
        """Until a retrained link has its new level, take half of the largest shift off its rise."""
        if anywhere(new := self.filled < _MIN_BUCKETS):
            ports = which(new & (self.ceiling < np.inf))
            rise[ports] -= (self.ceiling[ports] - self.level[ports]) / 2

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._aged_at = codec.value("aged_at", float | None, self._aged_at)

    def learn(self, rules: LinkRules, usable: Bools, sample: ErrorSample, celsius: Floats) -> None:
        if not anywhere(learning := usable & (self.filled < _BUCKETS)):
            return
        # At first that is every port, and later only the few that have retrained.
        rows = (
            which(learning) if 8 * np.count_nonzero(learning) < self.size else slice(0, self.size)
        )
        self._pool(rows, learning[rows], sample)
        period = rules.at(rows).ber_drift.baseline_period
        due = self.filled[rows] + np.float32(0.99)
        due *= np.float32(period / _BUCKETS)
        ports = ports_at(rows, which(learning[rows] & (self.seconds[rows] >= due)))
        if not ports.size:
            return
        floor = rules.at(ports).ber_drift.floor
        ratio = np.maximum((self.errors[ports] + 0.5) / self.bits[ports], floor)
        self.buckets[ports, self.filled[ports]] = np.log10(ratio)
        self.filled[ports] += 1
        self.errors[ports] = self.bits[ports] = 0
        ports = ports[self.filled[ports] >= _MIN_BUCKETS]
        if ports.size:
            ordered, filled = np.sort(self.buckets[ports]), self.filled[ports].astype(np.intp)
            rows = np.arange(len(ports))
            median = (ordered[rows, (filled - 1) // 2] + ordered[rows, filled // 2]) / 2
            lowest, upper = ordered[:, 0], ordered[rows, filled // 2]
            if (dips := which(lowest < upper - rules.at(ports).ber_drift.spike_decades)).size:
                rule = rules.at(ports[dips, None]).ber_drift  # A column, to go with the buckets.
                median[dips] = self._between_spells(rule, ports[dips], upper[dips], median[dips])
            self.level[ports] = np.clip(median, self.lowest[ports], self.ceiling[ports])
            self.celsius[ports] = celsius[ports]
            done = ports[self.is_learnt(ports)]
            highest = self.level[done] + rules.at(done).ber_drift.retrain_decades
            self.ceiling[done] = np.minimum(self.ceiling[done], highest)

    def _between_spells(
        self, rule: BerDriftRule, ports: Indices, high: Floats, median: Floats
    ) -> Floats:
        """Return the level that a BER has fallen to twice or more, far below `high`, or the median.

        Spells can touch most buckets, if samples are far apart. No errors at all is a dropout.
        """
        buckets = self.buckets[ports]
        is_half_dropouts = 2 * _is_floor(rule, buckets).sum(axis=1) == self.filled[ports]
        median = np.where(is_half_dropouts, high, median)
        low = (buckets < high[:, None] - rule.spike_decades) & ~_is_floor(rule, buckets)
        dips = low[:, 0] + (low[:, 1:] & ~low[:, :-1]).sum(axis=1)
        return np.where(dips > 1, np.where(low, buckets, -np.inf).max(axis=1), median)

    def _pool(self, rows: Selection, learning: Bools, sample: ErrorSample) -> None:
        """Add a sample to its bucket, by their geometric mean if their ratios are far apart.

        Otherwise a BER that is up for part of the time would become the baseline.
        """
        errors, bits, seconds = self.errors[rows], self.bits[rows], self.seconds[rows]
        counts, added = sample.errors[rows], sample.bits[rows]
        change = np.maximum(errors, 1)
        np.divide(counts, change, out=change)
        change *= bits / added
        is_apart = (change > _FAR_APART) | (change < 1 / _FAR_APART)
        apart = which(learning & is_apart & (errors >= _MANY_ERRORS))
        before = errors[apart], bits[apart], added[apart], counts[apart]
        others = which(~learning)
        for total, values in ((errors, counts), (bits, added), (seconds, sample.span[rows])):
            kept = total[others]
            total += values
            total[others] = kept
        self.errors[rows], self.bits[rows], self.seconds[rows] = errors, bits, seconds
        if apart.size:
            (errors, bits, added, counted), ports = before, ports_at(rows, apart)
            expected = errors * (added / bits)
            # No errors, where there should be many, is a dropout and changes nothing.
            factor = np.where(counted > 0, change[apart], 1) ** (added / (bits + added))
            sure = np.maximum(expected, counted) >= _MANY_ERRORS
            self.errors[ports[sure]] = ((errors + expected) * factor)[sure]

    def relearn(self, rules: LinkRules, ports: Indices, healthy: Bools) -> None:
        """Start learning again, and keep the old level in force meanwhile.

        A `healthy` level may fall only a little, or a return to it would look like drift.
        """
        if ports.size:
            first = ports[healthy & self.is_learnt(ports) & (self.lowest[ports] == -np.inf)]
            self.lowest[first] = self.level[first] - rules.at(first).ber_drift.clear_decades / 2
            self.buckets[ports] = np.nan
            self.filled[ports] = self.seconds[ports] = self.errors[ports] = self.bits[ports] = 0

    def age(self, rule: BerDriftRule, now: float, rise: Floats, suspects: Indices) -> None:
        if self._aged_at is None:
            self._aged_at = now
        if now - self._aged_at >= HOUR:
            max_change = rule.ageing_decades_per_day * min(now - self._aged_at, DAY) / DAY
            moved = np.clip(np.nan_to_num(rise), -max_change, max_change)
            moved[suspects] = 0
            self.level = np.maximum(self.level + moved, np.log10(rule.floor))
            self.ceiling += moved
            self.lowest += moved
            self._aged_at = now


def _is_floor(rule: BerDriftRule, levels: NDArray[Any]) -> Bools:
    is_floor: Bools = levels < np.log10(rule.floor) + 0.01
    return is_floor


@dataclass(slots=True)
class Trend:
    """One suspect port's log10 BER over time. The points thin out as the series grows."""

    times: list[float] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)
    spacing: float = 5 * MINUTE
    _slope: Range | None = None
    _fitted_to: float | None = None
    _sampled_at: float = 0.0
    _high: tuple[float, float] | None = None  # Its last high, and when it reached that.

    def add(self, time: float, level: float) -> None:
        self._sampled_at = time
        if self.times and time - self.times[-1] < 0.99 * self.spacing:
            return
        self.times.append(time)
        self.levels.append(level)
        if len(self.times) > _MAX_POINTS:
            self.times, self.levels = self.times[::2], self.levels[::2]
            self.spacing *= 2

    def seconds_until(self, level: float, limit: float) -> Range | None:
        """Return the time to the limit, or None unless the BER is below it and clearly rising."""
        if len(self.times) < _MIN_POINTS or level >= limit:
            return None
        if self._fitted_to != self.times[-1]:
            self._fitted_to, self._slope = self.times[-1], self._fit()
        slope = self._slope
        if not slope or self._has_stalled(level, slope.expected):
            return None
        return Range.across(lambda rate: (limit - level) / rate, slope)

    def _has_stalled(self, level: float, slope: float) -> bool:
        """Whether a new high is overdue. The fit needs many more points to show the same."""
        high, at = self._high or (-np.inf, self._sampled_at)
        is_overdue = slope * (self._sampled_at - at) > _OVERDUE
        if is_new := level > high + (_WANDER if is_overdue else _GAIN):
            self._high = level, self._sampled_at
        return is_overdue and not is_new

    def _fit(self) -> Range | None:
        times, levels = np.array(self.times) - self.times[0], np.array(self.levels)
        fit, wander = theil_sen(times, levels), _WANDER / times[-1]
        slowest, fastest = min(fit.low, fit.expected - wander), max(fit.high, fit.expected + wander)
        # A ramp that has levelled off is no longer on its way to the limit.
        lately = slice(len(times) * 2 // 3 - 1, None)
        if slowest > 0 and theil_sen(times[lately], levels[lately]).expected > slowest / 3:
            return Range(float(slowest), fit.expected, float(fastest))
        return None
