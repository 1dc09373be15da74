"""Finds a rate of errors that climbs over hours.

The test for a climb compares likelihoods of the times at which errors came, given their number.
At a steady rate those times are uniform, whatever the rate. The likelihood ratio of any one curve
then has a mean of 1, so it exceeds x with a chance of at most 1/x (Markov's inequality). The
threshold shares `growth_chance` among all curves, and all the tests of a link in a day.
"""

import math
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import column
from fabwatch.engine.common.port_rows import PortLog
from fabwatch.engine.ingest.readings import ErrorSample
from fabwatch.engine.step import Step
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Doubles, Floats, Indices, largest, which
from fabwatch.util.units import DAY, MINUTE

_TEST_EVERY = MINUTE
_MAX_ROWS = 200_000  # With more, the memory gets shorter.
_MAX_SPAN = 15 * MINUTE  # A longer sample does not say when its errors came.
_MIN_ERRORS = 40
_MAX_MEAN_AGE = 0.4  # Of the time watched. It is a half at a steady rate.
_OVER_A_STEP = 3.0  # A curve must fit better than any one step up does, by this log likelihood.
# The curves: the time in which the rate grows by a factor of e, and the share of steady errors.
_SCALES = np.tile(np.geomspace(15, 240, 9) * MINUTE, 3)[:, None]
_STEADY = np.repeat([0.01, 0.1, 0.4], 9)[:, None]
_TRIES_A_DAY = len(_SCALES) * DAY / _TEST_EVERY * 4  # A link has two ends, each with two counters.


class Climb(NamedTuple):
    since: float
    tenfold: float  # Seconds.


class Growth(PortLog):
    """A row for each recent sample with errors, in which to find rates that climb."""

    at = column(np.float64, np.nan)
    span = column(np.float32, 0)
    errors = column(np.float32, 0)

    def __init__(self) -> None:
        super().__init__()
        self._since: float | None = None  # The rows are complete from then on.
        self._tested_at = -math.inf
        self.climbing: dict[int, Climb] = {}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._since = codec.value("since", float | None, self._since)
        self.climbing = codec.value("climbing", dict[int, Climb], self.climbing)

    def forget(self, ports: Indices) -> None:
        super().forget(ports)
        if ports.size and self.climbing:
            for port in self.climbing.keys() & ports.tolist():
                del self.climbing[port]

    def add(self, step: Step, ports: Indices, sample: ErrorSample | None) -> None:
        """Add the samples of any ports that have errors and no warning yet."""
        self._since = self._since or step.now
        if sample and (brief := which(sample.span <= _MAX_SPAN)).size:
            errors, _, span, at = sample
            self.append(ports[brief], at=at[brief], span=span[brief], errors=errors[brief])
        if self.size and step.now - self._tested_at >= _TEST_EVERY - 1e-3:
            longest = max(each.link_errors.growth_memory for each in step.rules.classes)
            self._since = max(self._since, step.now - longest)
            if self.size > _MAX_ROWS:
                self._since = max(self._since, self.at.item(-_MAX_ROWS))
            self.drop(self.at <= _start(step, self.port, self._since))
            if largest(self.at) > self._tested_at and self.errors.sum() >= _MIN_ERRORS:
                self._test(step, self._since)
            self._tested_at = step.now

    def _test(self, step: Step, earliest: float) -> None:
        ports = np.array(sorted(set(self.port.tolist())), np.intp)
        owner = ports.searchsorted(self.port)
        errors = np.bincount(owner, self.errors)
        mean_age = np.bincount(owner, self.errors * (step.now - self.at)) / errors
        watched = step.now - _start(step, ports, earliest)
        suspect = (errors >= _MIN_ERRORS) & (mean_age < _MAX_MEAN_AGE * watched)
        suspect &= np.bincount(owner, self.at > self._tested_at) > 0
        for port in set(ports[suspect].tolist()) - self.climbing.keys():
            rule = step.rules.of(port).link_errors
            needed = math.log(_TRIES_A_DAY / rule.growth_chance)
            since = max(earliest, step.now - rule.growth_memory)
            rows = which(self.port == port)[::-1]
            end, span = self.at.item(rows[0]), self.span[rows]
            fit = fit_growth(end - self.at[rows] + span / 2, span, self.errors[rows], end - since)
            allowed = step.readings.limits("symbol")[port] * step.readings.bit_rate[port]
            is_curve = fit.over_steady >= needed and fit.over_step >= _OVER_A_STEP
            if is_curve and fit.rate >= rule.growth_share * allowed:
                began = max(since, end - fit.scale * math.log(max(fit.rate * fit.scale, 1)))
                self.climbing[port] = Climb(began, fit.scale * math.log(10))


def _start(step: Step, ports: Indices, earliest: float) -> Doubles:
    """Return the time from which each port's errors count."""
    start: Doubles = np.maximum(earliest, step.now - step.rules.at(ports).link_errors.growth_memory)
    return start


class GrowthFit(NamedTuple):
    rate: float  # Errors a second, now.
    scale: float  # Seconds in which the rate grows by a factor of e.
    over_steady: float  # The log likelihood ratio against a steady rate.
    over_step: float  # The same against the best-fitting rate that changes once.


def fit_growth(age: Doubles, span: Floats, errors: Floats, watched: float) -> GrowthFit:
    """Fit an exponential climb to the samples that had errors, the latest first.

    `age` is of the middle of each sample. All `watched` seconds had no other errors.
    """
    total = float(errors.sum())
    at_end = (1 - _STEADY) / (_SCALES * -np.expm1(-watched / _SCALES))
    density = _STEADY / watched + at_end * np.exp(-age / _SCALES)
    likelihoods = np.log(density) @ errors
    best = int(likelihoods.argmax())

    cut = np.minimum(age + span / 2, 0.999 * watched)
    after = errors.cumsum(dtype=np.float64)
    before = np.maximum(total - after, 1e-9)
    steps = after * np.log(after / total / cut) + before * np.log(before / total / (watched - cut))
    # Errors that come in clusters are fewer independent events than their count says.
    cluster = max(1.0, float(errors @ (errors - total * density[best] * span)) / total)
    return GrowthFit(
        rate=total * float(_STEADY[best, 0] / watched + at_end[best, 0]),
        scale=_SCALES.item(best),
        over_steady=(likelihoods.item(best) + total * math.log(watched)) / cluster,
        over_step=float(likelihoods[best] - steps.max()) / cluster,
    )
