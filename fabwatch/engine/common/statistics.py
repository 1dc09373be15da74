"""The small statistics that detectors share."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.model.estimate import Range
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import (
    Bools,
    Doubles,
    Floats,
    Indices,
    anywhere,
    has_nan,
    smallest,
    union,
    which,
)

_EXACT_BELOW = 1000


def poisson_lower(counts: Floats) -> Floats:
    """The lower end of the exact 95 % interval for the mean behind each count."""
    lower = (counts - 1.96 * np.sqrt(counts)).astype(np.float32)
    if (small := which(counts < _EXACT_BELOW)).size:
        from scipy.special import gammaincinv  # Slow to import, and a healthy run never needs it.

        lower[small] = gammaincinv(np.maximum(counts[small], 1e-3), 0.025)
    return lower


def theil_sen(times: Doubles, values: Doubles) -> Range:
    """Return the median slope and its 95 % interval. scipy.stats takes a second to import."""
    apart = times[:, None] - times
    slopes = np.sort((values[:, None] - values)[apart > 0] / apart[apart > 0])
    count, pairs = len(times), len(slopes)
    reach = 1.96 * (count * (count - 1) * (2 * count + 5) / 18) ** 0.5
    low, high = max(round((pairs - reach) / 2) - 1, 0), min(round((pairs + reach) / 2), pairs - 1)
    median = (slopes[(pairs - 1) // 2] + slopes[pairs // 2]) / 2
    return Range(float(slopes[low]), float(median), float(slopes[high]))


def smooth(average: Floats, sample: Floats, span: Floats | np.float32, seconds: float) -> None:
    """Move an exponential average, in place. A NaN sample leaves it alone."""
    weight = np.asarray(span * (-1 / seconds))
    step = average - sample
    step *= np.expm1(weight, out=weight)
    if has_nan(step):
        step[np.isnan(step)] = 0
        starting = which(np.isnan(average) & ~np.isnan(sample))
        average[starting] = sample[starting]
    average += step


def add_where(total: NDArray[Any], values: NDArray[Any], where: Bools) -> None:
    """Add in place where the mask is true. If it mostly is, this beats NumPy's `where=`."""
    others = which(~where)
    kept = total[others]
    total += values
    total[others] = kept


def copy_where(target: NDArray[Any], values: NDArray[Any] | float, where: Bools) -> None:
    if (others := which(~where)).size:
        kept = target[others]
        target[:] = values
        target[others] = kept
    else:
        target[:] = values


class Persistence(PortArrays):
    """Whether a condition has held for long enough, and in enough samples.

    A port gains credit while the condition holds, and loses it while it does not. This is a CUSUM
    on the sign alone, so a spike or a dropout counts only for its duration, however large it is.
    """

    credit = column(np.float32, 0)
    active = column(np.bool_, False)
    since = column(np.float64, np.nan)

    def __init__(self, hold: float = 0, samples: int = 1) -> None:
        super().__init__()
        self.needs(hold, samples)

    def needs(self, hold: float, samples: int, clear_hold: float = 0) -> Self:
        """Set what it takes. Each may be an array by port, as `LinkRules.every` gives."""
        self._needed = hold, samples, clear_hold
        return self

    @cached_property
    def held(self) -> Indices:
        """The ports that have credit."""
        return which(self.credit > 0)

    @property
    def active_ports(self) -> Indices:
        held = self.held
        return held[self.active[held]] if held.size else held

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        vars(self).pop("held", None)

    def forget(self, ports: Indices) -> None:
        if ports.size:
            super().forget(ports)
            vars(self).pop("held", None)

    def update(
        self,
        holds: Indices,
        judged: Bools,
        span: Floats | float,
        at: Doubles | float,
        clears: Callable[[Indices], Bools] | None = None,
        is_final: bool = False,
    ) -> None:
        """Add credit at the ports that it `holds` for, and take it from the other `judged` ones.

        An active port loses credit only where `clears` is true, which gives hysteresis.
        If the sample `is_final`, it decides alone.
        """
        self.fit(len(judged))
        if not (held := self.held).size and not holds.size:
            return
        if held.tobytes() == holds.tobytes() and smallest(self.credit[held]) >= 1:
            return
        every = union(held, holds)
        rising = np.zeros(len(every), np.bool_)
        rising[every.searchsorted(holds)] = True
        fails, active = judged[every], self.active[every]
        if clears and anywhere(active):
            fails = np.where(active, clears(every), fails)
        if not (some := which(rising | fails)).size:
            return
        ports, rising, active = every[some], rising[some], active[some]
        credit = self.credit[ports]
        seconds = span[ports] if isinstance(span, np.ndarray) else np.float32(span)
        hold, samples, clear_hold = (
            x[ports] if isinstance(x, np.ndarray) else x for x in self._needed
        )
        needed = np.where(active & ~rising & (clear_hold > 0), clear_hold, hold)
        share = np.minimum(seconds / np.maximum(needed, 1e-3), 1 / samples)
        if is_final:
            share = np.ones_like(share)
        began = (at[ports] if isinstance(at, np.ndarray) else np.float64(at)) - seconds
        self.since[ports] = np.where(credit == 0, began, self.since[ports])
        credit = np.minimum(credit + np.where(rising, share, -share), 1)
        credit[credit < 1e-5] = 0
        self.credit[ports] = credit
        self.active[ports] = np.where(active, credit > 0, credit > 0.999)
        self.held = every[self.credit[every] > 0]

    def force(self, ports: Indices) -> None:
        if ports.size:
            self.credit[ports], self.active[ports] = 1, True
            self.held = union(self.held, np.sort(ports))
