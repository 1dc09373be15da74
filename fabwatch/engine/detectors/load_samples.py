"""Paces the detectors that compare loads. What they find builds slowly, and is never urgent."""

import weakref

import numpy as np

from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.step import Step
from fabwatch.util.arrays import Bools, Floats, anywhere
from fabwatch.util.units import MINUTE


class LoadSamples:
    """Says, at most once a minute, which ports' loads are new."""

    fresh: Bools  # Measured since the sample before.
    known: Bools  # Not overdue.
    spans: Floats  # The seconds that each port's sample stands for.

    def __init__(self) -> None:
        self.taken_at = -np.inf
        self._taken_in: weakref.ref[Step] | None = None

    def take(self, step: Step) -> bool:
        """Take a sample if one is due, and return whether this step has one."""
        if self._taken_in and self._taken_in() is step:
            return True
        if 0 <= step.now - self.taken_at < 0.99 * MINUTE or not anywhere(step.readings.loaded):
            return False
        measured_at = step.placement.measured_at
        self.spans = np.maximum(step.readings.spacing, np.float32(MINUTE))
        self.known = step.now - measured_at <= GAP_INTERVALS * self.spans
        self.fresh = self.known & (measured_at > min(self.taken_at, step.now - step.interval / 2))
        self.taken_at, self._taken_in = step.now, weakref.ref(step)
        return True

    def is_known(self, step: Step, port: int) -> bool:
        span = max(step.readings.spacing.item(port), MINUTE)
        return bool(step.now - step.placement.measured_at.item(port) <= GAP_INTERVALS * span)
