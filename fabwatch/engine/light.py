"""Each lane's optical power and laser bias, beside its own past."""

import numpy as np

from fabwatch.engine.outages.ledger import Ledger
from fabwatch.engine.port_arrays import PortArrays, column
from fabwatch.engine.readings import GaugeTrack, Readings
from fabwatch.model.arrays import Bools, Indices
from fabwatch.model.catalogue import split_lane
from fabwatch.model.rules import OpticsRule
from fabwatch.model.topology import Medium
from fabwatch.model.units import HOUR

RX, TX, BIAS = "rx_power_dbm", "tx_power_dbm", "bias_ma"
DARK_DBM = -30.0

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

    def take(self, value: str, gauge: GaugeTrack, usable: Bools, steady_db: float) -> None:
        level = gauge.value
        if value == BIAS:
            level = 10 * np.log10(np.maximum(level, np.float32(1e-3)))
        # A lane that was never lit is unused.
        self.sampled = usable & gauge.fresh & ((level > DARK_DBM) | ~np.isnan(self.baseline))
        starting = np.flatnonzero(self.sampled & (self.samples < _FIRST))
        if starting.size:  # Begin from a median, so that one bad read cannot set the baseline.
            self.first[starting, self.samples[starting]] = level[starting]
            self.samples[starting] += 1
            self.baseline[starting] = np.median(self.first[starting], axis=1)
        np.copyto(self.change, level - self.baseline, where=self.sampled)

        learning = self.sampled & (self.seconds < _LEARNING) & (np.abs(self.change) < steady_db)
        ports = np.flatnonzero(learning)
        self.samples[ports] += 1
        self.seconds[ports] += gauge.span[ports]
        self.baseline[ports] += self.change[ports] / self.samples[ports]
        # More light, or less bias, is a repair, and slowly becomes the standard to keep.
        better = self.change < -steady_db if value == BIAS else self.change > steady_db
        ports = np.flatnonzero(self.sampled & better)
        share = np.minimum(gauge.span[ports] / _RECOVERY, 0.1)
        self.baseline[ports] += self.change[ports] * share


class Light:
    def __init__(self, rule: OpticsRule, interval: float) -> None:
        self._rule, self._interval = rule, interval
        self.levels: dict[str, Level] = {}  # By gauge.

    def update(self, readings: Readings, ledger: Ledger, recabled: Indices) -> None:
        names = [name for name in readings.gauges if split_lane(name)[0] in (RX, TX, BIAS)]
        if not names:
            return
        wiring, up, rx = readings.wiring, readings.latest("up"), readings.latest(RX)
        # With no state to say otherwise, darkness is a link that is down.
        is_down = (up == 0) | (np.isnan(up) & (rx <= DARK_DBM))
        # Passive copper, and a module that could not be read, print zeros.
        no_sensor = (readings.latest("temperature_celsius") == 0) & ((rx == 0) | (rx <= DARK_DBM))
        usable = ~(is_down | is_down[wiring.far] | no_sensor | wiring.has_medium[Medium.COPPER])
        for name in names:
            level, gauge = self.levels.get(name) or Level(), readings.gauges[name]
            self.levels[name] = level
            level.fit(readings.size)
            level.forget(recabled)
            level.sampled = np.zeros_like(level.sampled)
            if gauge.sampled:
                # State is polled apart from light, so a bounce can show as darkness on a live link.
                settled = (gauge.value > DARK_DBM) | (
                    ledger.disturbed_at < gauge.at - self._interval
                )
                level.take(split_lane(name)[0], gauge, usable & settled, self._rule.changed_db)

    def changes(self, value: str, port: int) -> dict[int | None, float]:
        """By lane, in decibels from the baseline."""
        changes = {
            lane: float(level.change[port])
            for name, level in self.levels.items()
            for kind, lane in [split_lane(name)]
            if kind == value
        }
        return {lane: change for lane, change in changes.items() if not np.isnan(change)}
