"""Compares each lane's optical power, laser bias and OSNR with its own baseline."""

import math
from functools import reduce

import numpy as np

from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.common.statistics import add_where
from fabwatch.engine.ingest.claims.gauges import DARK_DBM as DARK_DBM
from fabwatch.engine.ingest.gauges import GaugeTrack
from fabwatch.engine.ingest.link_downs.log import LinkDownLog
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.catalogue import split_lane
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Medium
from fabwatch.util.arrays import Bools, Floats, Indices, anywhere, which
from fabwatch.util.units import HOUR

RX, TX, BIAS, OSNR = "rx_power_dbm", "tx_power_dbm", "bias_ma", "osnr_db"

_FIRST = 3
_LEARNING, _RECOVERY = HOUR, 6 * HOUR


class Level(PortArrays):
    """One value of one lane, or of the whole port. Bias is in decibels too."""

    baseline = column(np.float32, np.nan)
    change = column(np.float32, np.nan)  # As of the last sample taken while the link was up.
    first = column(np.float32, np.nan, _FIRST)
    samples = column(np.int32, 0)
    seconds = column(np.float32, 0)
    sampled = column(np.bool_, False)  # In this step.

    def add(
        self, value: str, gauge: GaugeTrack, usable: Bools, dark: Indices, steady_db: float
    ) -> None:
        level = gauge.value
        if value == BIAS:
            level = np.maximum(level, np.float32(1e-3))
            level = np.multiply(np.log10(level, out=level), 10, out=level)
            dark = which(level <= DARK_DBM)
        self.sampled = usable & gauge.fresh
        if value == OSNR:  # A module that has not measured it gives 0.
            self.sampled &= level > 0
        if dark.size:  # A lane that was never lit is unused.
            self.sampled[dark] &= ~np.isnan(self.baseline[dark])
        young = self.sampled & (self.seconds < _LEARNING)
        if is_learning := anywhere(young):
            self._start(which(young & (self.samples < _FIRST)), level)
        change, unsampled = level - self.baseline, which(~self.sampled)
        change[unsampled] = self.change[unsampled]
        self.change = change
        if is_learning:
            learning = young & (change < steady_db) & (change > -steady_db)
            self.samples += learning
            add_where(self.seconds, gauge.span, learning)
            moved = self.samples.astype(np.float32)
            moved[unsampled] = 1
            add_where(self.baseline, np.divide(change, moved, out=moved), learning)
        # More light, or less bias, is a repair, and slowly becomes the new baseline.
        better = self.change < -steady_db if value == BIAS else self.change > steady_db
        if anywhere(better):
            ports = which(self.sampled & better)
            share = np.minimum(gauge.span[ports] / _RECOVERY, 0.1)
            self.baseline[ports] += self.change[ports] * share

    def _start(self, ports: Indices, level: Floats) -> None:
        """Start the baselines from a median, so that one bad read cannot set them."""
        if ports.size:
            self.first[ports, self.samples[ports]] = level[ports]
            self.samples[ports] += 1
            self.baseline[ports] = np.median(self.first[ports], axis=1)


class OpticalLevels(Part):
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self.levels: dict[str, Level] = {}  # By gauge.
        self._of_value: dict[str, list[Level]] = {}

    def sync_state(self, codec: StateCodec) -> None:
        codec.parts("levels", str, self.levels, lambda _: Level())

    def erase(self, ports: Indices) -> None:
        for level in self.levels.values():
            level.erase(ports)

    @property
    def rx_baseline(self) -> Floats | None:
        return self.levels[RX].baseline if RX in self.levels else None

    def update(self, readings: Readings, down_log: LinkDownLog, renewed: Indices) -> None:
        names = [name for name in readings.gauges if split_lane(name)[0] in (RX, TX, BIAS, OSNR)]
        if not names:
            return
        usable = _usable(readings)
        self._of_value = {}
        for name in names:
            level, gauge = self.levels.get(name) or Level(), readings.gauges[name]
            self.levels[name] = level
            self._of_value.setdefault(split_lane(name)[0], []).append(level)
            level.fit(readings.size)
            level.forget(renewed)
            if not gauge.sampled:
                level.sampled.fill(False)
                continue
            settled = usable
            if (dark := which(gauge.value <= DARK_DBM)).size:
                # State is polled apart from light, so a bounce can show as darkness on a live link.
                settled = usable.copy()
                settled[dark] &= down_log.disturbed_at[dark] < gauge.at[dark] - self._interval
            steady_db = readings.rules.every.optics.changed_db
            level.add(split_lane(name)[0], gauge, settled, dark, steady_db)

    def worst(self, value: str, ports: Indices) -> list[float]:
        """Return the change of each port's worst lane, in decibels. NaN if no lane is known."""
        if not (changes := [level.change[ports] for level in self._of_value.get(value, ())]):
            return [math.nan] * len(ports)
        worst: list[float] = reduce(np.fmax if value == BIAS else np.fmin, changes).tolist()
        return worst


def _usable(readings: Readings) -> Bools:
    wiring, rx, down = readings.wiring, readings.latest(RX), readings.down
    usable = ~wiring.has_medium[Medium.COPPER]
    # With no state to say otherwise, darkness is a link that is down.
    if anywhere(dark := rx <= DARK_DBM):
        down = np.concatenate([down, which(dark & np.isnan(readings.latest("up")))])
    # Passive copper, and a module that could not be read, print zeros.
    if anywhere(cold := readings.latest("temperature_celsius") == 0):
        usable &= ~(cold & (dark | (rx == 0)))
    if down.size:
        usable[down] = usable[wiring.far[down]] = False
    return usable
