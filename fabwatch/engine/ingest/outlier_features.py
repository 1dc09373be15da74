"""Slow averages of each port's measures, on which the watch list compares it with its peers."""

from collections.abc import Mapping

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.statistics import smooth
from fabwatch.engine.step import Step
from fabwatch.model.rules.links import OutlierRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Floats, grown

_SAMPLES_IN_AN_AVERAGE = 6
_LOWEST_BER = 1e-13


class OutlierFeatures(Part):
    def __init__(self, rule: OutlierRule) -> None:
        self._rule = rule
        self._averages: dict[str, Floats] = {}
        self._sampled_at = -np.inf
        self._due_at: float | None = None
        self.published: Mapping[str, Floats] = {}  # A new object each time a comparison is due.

    def sync_state(self, codec: StateCodec) -> None:
        self._due_at = codec.value("due_at", float | None, self._due_at)
        for name in codec.value("measures", list[str], list(self._averages)):
            average = self._averages.get(name, np.zeros(0, np.float32))
            self._averages[name] = codec.array(name, average)
        if codec.loading and self._due_at is not None:
            self._due_at -= self._rule.every  # The watch list is not stored, so it is due now.

    def update(self, step: Step) -> None:
        rule = self._rule
        if self._due_at is None:
            self._due_at = step.now + rule.average_over
        if step.renewed.size:
            for average in self._averages.values():
                average[step.renewed[step.renewed < len(average)]] = np.nan
        apart = rule.average_over / _SAMPLES_IN_AN_AVERAGE
        if step.now - self._sampled_at >= 0.99 * apart:
            self._sample(step, np.float32(min(step.now - self._sampled_at, rule.average_over)))
            self._sampled_at = step.now
        if step.now >= self._due_at:
            self._due_at = step.now + rule.every
            self.published = {name: each.copy() for name, each in self._averages.items()}

    def _sample(self, step: Step, span: np.float32) -> None:
        latest, far = step.readings.latest, step.wiring.far
        lit = step.readings.not_down & step.readings.not_down[far]
        measures = {
            "raw_ber": np.log10(np.maximum(latest("raw_ber"), _LOWEST_BER)),
            "rx_power_dbm": -latest("rx_power_dbm"),
            "tx_power_dbm": -latest("tx_power_dbm"),
            "bias_ma": latest("bias_ma"),
            "temperature_celsius": latest("temperature_celsius"),
        }
        for name, values in measures.items():
            if name in self._averages or not np.isnan(values).all():
                average = grown(self._averages.get(name, values[:0]), len(values), np.nan)
                sample = np.where(lit, values, np.float32(np.nan))
                smooth(average, sample, span, self._rule.average_over)
                self._averages[name] = average
