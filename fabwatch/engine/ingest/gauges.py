"""Tracks one gauge of every port."""

from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.ingest.sweeps import Sweep, unsampled
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, is_same, largest, which


class GaugeTiming(NamedTuple):
    """A gauge's columns after a batch."""

    at: Doubles
    span: Floats
    fresh: Bools
    taken: Bools  # By row.
    skipped: Indices  # The other rows.


class GaugeTrack(PortArrays):
    """One gauge of every port. Its arrays are replaced, never changed in place."""

    value = column(np.float32, np.nan)  # The last known value.
    at = column(np.float64, -np.inf)
    fresh = column(np.bool_, False)  # It had a sample in the latest step.
    span = column(np.float32, np.nan)  # NaN unless it did.

    def __init__(self, ports: int, interval: float) -> None:
        super().__init__(ports)
        self._interval = interval
        self._setting = self._compared = self.value[:0]
        self.begin_step()

    @property
    def setting(self) -> Floats:
        """The values, as an array that stays the same object until one of them changes."""
        if self._compared is not self.value:
            if not is_same(self._setting, self.value):
                self._setting = self.value
            self._compared = self.value
        return self._setting

    def sync_state(self, codec: StateCodec) -> None:
        self.fit(codec.value("size", int, self.size))
        self.value, self.at = codec.array("value", self.value), codec.array("at", self.at)

    def begin_step(self) -> None:
        self.span, zeros = unsampled(self.size)
        self.fresh, self.sampled = zeros.view(np.bool_), False

    def add(self, sweep: Sweep[GaugeTiming], values: Floats) -> None:
        timing = sweep.timing(self, values == values, self.span)
        self.at, self.span, self.fresh, taken, skipped = timing
        self.value = sweep.merged(self.value, values.astype(np.float32), taken, skipped)
        self.sampled = True

    def retime(self, timing: GaugeTiming, ports: Indices) -> None:
        return None

    def time(self, sweep: Sweep[GaugeTiming], known: Bools) -> GaugeTiming:
        spans = sweep.since(self.at)
        if not largest(spans) < np.inf:
            spans[spans == np.inf] = self._interval
        taken = known & (spans > 0)
        skipped = which(~taken)
        at = sweep.times(self.at, taken, skipped)
        span = sweep.merged(self.span, spans, taken, skipped)
        return GaugeTiming(at, span, span > 0, taken, skipped)
