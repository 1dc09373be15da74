"""The small statistics that detectors share."""

import numpy as np

from fabwatch.engine.port_arrays import PortArrays, column
from fabwatch.model.arrays import Bools, Doubles, Floats, Indices

_EXACT_BELOW = 1000


def poisson_lower(counts: Floats) -> Floats:
    """The lower end of the exact 95 % interval for the mean behind each count."""
    lower = (counts - 1.96 * np.sqrt(counts)).astype(np.float32)
    small = counts < _EXACT_BELOW
    if small.any():
        from scipy.special import gammaincinv  # Slow to import, and a healthy run never needs it.

        lower[small] = gammaincinv(np.maximum(counts[small], 1e-3), 0.025)
    return lower


def smooth(average: Floats, sample: Floats, span: Floats, seconds: float) -> None:
    """Move an exponential average, in place. A NaN sample leaves it alone."""
    np.copyto(average, sample, where=np.isnan(average))
    step = (average - sample) * np.expm1(span * np.float32(-1 / seconds))
    np.add(average, step, out=average, where=~np.isnan(step))


class Persistence(PortArrays):
    """Whether a condition has held for long enough, and in enough samples.

    Time for it adds credit and time against takes it away. This is a CUSUM on the sign alone, so
    neither a spike nor a dropout, however large, counts for more than its duration.
    """

    credit = column(np.float32, 0)
    active = column(np.bool_, False)
    since = column(np.float64, np.nan)

    def __init__(self, hold: float, samples: int, clear_hold: float | None = None) -> None:
        super().__init__()
        self._samples = samples
        self._hold = max(hold, 1e-3)
        self._clear_hold = max(clear_hold or hold, 1e-3)

    def update(self, holds: Bools, fails: Bools, span: Floats, at: Doubles) -> None:
        self.fit(len(holds))
        ports = np.flatnonzero(holds | (fails & (self.credit > 0)))
        if not ports.size:
            return
        rising, credit, active = holds[ports], self.credit[ports], self.active[ports]
        needed = np.where(active & ~rising, self._clear_hold, self._hold)
        share = np.minimum(span[ports] / needed, 1 / self._samples)
        starting = ports[credit == 0]
        self.since[starting] = at[starting] - span[starting]
        credit = np.minimum(credit + np.where(rising, share, -share), 1)
        credit[credit < 1e-5] = 0
        self.credit[ports] = credit
        self.active[ports] = np.where(active, credit > 0, credit > 0.999)

    def force(self, ports: Indices) -> None:
        self.credit[ports], self.active[ports] = 1, True
