"""The last known value of a gauge, and when it was read."""

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.engine.ingest.sweeps import Sweep
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Doubles, Floats, anywhere, has_nan, which


class GaugeTrack(PortArrays):
    """One gauge of every port."""

    value = column(np.float32, np.nan)  # The last known value.
    at = column(np.float64, -np.inf)
    span = column(np.float32, np.nan)  # NaN unless the latest step had a sample.

    def __init__(self, ports: int, interval: float) -> None:
        super().__init__(ports)
        self._interval = interval
        self._last_sweep = 0  # The sweep that gave every port its last sample, if one did.
        self._fresh: Bools | None = None
        self._setting = self._compared = self.value[:0]
        self.sampled = False

    @property
    def fresh(self) -> Bools:
        """The ports that had a sample in this step."""
        if self._fresh is None:
            self._fresh = ~np.isnan(self.span)
        return self._fresh

    @property
    def setting(self) -> Floats:
        """The values, as an array that stays the same object until one of them changes."""
        if self._compared is not self.value:
            # Compare the bits, so that NaN equals NaN.
            old, new = self._setting.view(np.uint32), self.value.view(np.uint32)
            if len(old) != len(new) or anywhere(old != new):
                self._setting = self.value
            self._compared = self.value
        return self._setting

    def sync_state(self, codec: StateCodec) -> None:
        self.fit(codec.value("size", int, self.size))
        self.value, self.at = codec.array("value", self.value), codec.array("at", self.at)

    def begin_step(self) -> None:
        self._fresh = None
        if self.sampled:
            self.span.fill(np.nan)
            self.sampled = False

    def add(
        self, rows: Selection, values: Floats, time: float | Doubles, sweep: Sweep | None
    ) -> None:
        if sweep and sweep.previous == self._last_sweep and not has_nan(values):
            self.value, self._fresh = values.astype(np.float32), sweep.all_ports
            self.span[:], self.at[:] = sweep.span, sweep.at
            self._last_sweep, self.sampled = sweep.number, True
            return
        if not self.sampled:
            self.value = self.value.copy()  # The last snapshot holds the old one.
            self.sampled = True
        span = (time - self.at[rows]).astype(np.float32)
        span[span == np.inf] = self._interval
        ports = ports_at(rows, which(np.isnan(values) | (span <= 0)))
        kept = self.value[ports], self.at[ports], self.span[ports]
        self.value[rows], self.at[rows], self.span[rows] = values, time, span
        self.value[ports], self.at[ports], self.span[ports] = kept
        self._last_sweep, self._fresh = sweep.number if sweep and not ports.size else 0, None
