"""Forecasts when a rising BER will reach its limit."""

from dataclasses import dataclass, field

import numpy as np

from fabwatch.engine.common.statistics import theil_sen
from fabwatch.model.estimate import Range
from fabwatch.util.units import MINUTE

_MAX_POINTS = 96
_MIN_POINTS = 6
# BER wanders, and the wander is correlated, so a fit's own interval is too narrow. A trend must
# exceed this many decades over the time that it was watched.
_WANDER = 0.2


@dataclass(slots=True)
class Trend:
    """One suspect port's log10 BER over time. The points thin out as the series grows."""

    times: list[float] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)
    spacing: float = 5 * MINUTE
    _slope: Range | None = None
    _fitted_to: float | None = None

    def add(self, time: float, level: float) -> None:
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
        return Range.across(lambda rate: (limit - level) / rate, slope) if slope else None

    def _fit(self) -> Range | None:
        times, levels = np.array(self.times) - self.times[0], np.array(self.levels)
        fit, wander = theil_sen(times, levels), _WANDER / times[-1]
        slowest, fastest = min(fit.low, fit.expected - wander), max(fit.high, fit.expected + wander)
        # A ramp that has levelled off is no longer on its way to the limit.
        lately = slice(len(times) * 2 // 3 - 1, None)
        if slowest > 0 and theil_sen(times[lately], levels[lately]).expected > slowest / 3:
            return Range(float(slowest), fit.expected, float(fastest))
        return None
