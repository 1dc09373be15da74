"""Compares a job's measured throughput with the estimate of its loss."""

import statistics
from collections import deque

from fabwatch.model.cost import Observation
from fabwatch.model.estimate import Range
from fabwatch.model.job import Measure

_BASELINE_SAMPLES, _RECENT_SAMPLES, _MIN_SAMPLES = 240, 12, 3  # Samples.
_TOLERANCE = 0.02  # Of throughput. A smaller difference counts as agreement.
_STANDARD_ERRORS = 3


class PaceRecord:
    """The usual and the recent samples of one measure of one job."""

    def __init__(self, job: str, measure: Measure) -> None:
        self._job, self._measure = job, measure
        self._usual: deque[tuple[float, float]] = deque(maxlen=_BASELINE_SAMPLES)
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_SAMPLES)
        self._slowed_since: float | None = None

    def add(self, time: float, value: float) -> None:
        if len(self._recent) == _RECENT_SAMPLES and self._slowed_since is None:
            self._usual.append(self._recent[0])
        self._recent.append((time, value))

    def follow(self, slowed_since: float | None) -> None:
        """Set when the job's present loss began. Later samples stay out of its baseline."""
        if slowed_since is None and self._slowed_since is not None:
            self._recent.clear()
        elif slowed_since is not None and self._slowed_since is None:
            samples = [*self._usual, *self._recent]
            self._usual = deque((x for x in samples if x[0] < slowed_since), _BASELINE_SAMPLES)
            self._recent = deque((x for x in samples if x[0] >= slowed_since), _RECENT_SAMPLES)
        self._slowed_since = slowed_since

    def compare(self, estimate: Range) -> Observation | None:
        if min(len(self._usual), len(self._recent)) < _MIN_SAMPLES:
            return None
        usual, recent = ([value for _, value in each] for each in (self._usual, self._recent))
        before, now = statistics.median(usual), statistics.fmean(recent)
        timed = self._measure is Measure.STEP_SECONDS
        if before <= 0 or (timed and now <= 0):
            return None
        loss = 1 - (before / now if timed else now / before)
        spread = 1.4826 * statistics.median(abs(value - before) for value in usual) / before
        noise = spread * (1 / len(usual) + 1 / len(recent)) ** 0.5
        slack = _TOLERANCE + _STANDARD_ERRORS * noise
        agrees = estimate.low - slack <= loss <= estimate.high + slack
        return Observation(self._job, self._measure, before, now, loss, estimate, agrees)
