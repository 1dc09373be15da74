"""Judges each receiver's samples of raw BER against its baseline."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.episodes import Episodes, Recurrence
from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.common.statistics import Persistence, copy_where, poisson_lower, smooth
from fabwatch.engine.detectors.ber_model import Baseline, Trend
from fabwatch.engine.ingest.readings import ErrorSample
from fabwatch.engine.step import Step
from fabwatch.model.rules.by_link import LinkRules
from fabwatch.model.rules.links import BerDriftRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools, Floats, Indices, anywhere, has_nan, which
from fabwatch.util.units import DAY, MINUTE

_SMOOTHING = 2 * MINUTE
_SPARSE_SAMPLES = 12
_LASTING = 7 * DAY  # Longer than the weekly cycle of load and heat.
_MAX_MEDIAN_SAMPLE = 4096
_LARGE_FLEET = 100
_MIN_SWITCHES = 3  # A rise on only two switches could come from one bundle of cables.
_SPIKE_ERRORS = 100  # On a spotless link, one cluster of wrong bits is decades above the baseline.
_MAX_WARMING = 25  # Degrees. More warming than this is a fault, and excuses no rise.


class Drift(NamedTuple):
    warns: bool
    rise: float
    port: int
    lane: int | None
    recurs: Recurrence | None = None


class Receivers(PortArrays):
    """The state of every port's receiver, or of one lane of each. Levels are log10."""

    excess = column(np.float32, np.nan)  # The latest sample over the baseline.
    rise = column(np.float32, np.nan)  # `excess`, smoothed, less the ambient rise.
    level = column(np.float32, np.nan)  # The level at the last elevated sample.
    calm_at = column(np.float64, np.nan)
    jumps = column(np.int32, 0)

    def __init__(self, lane: int | None) -> None:
        super().__init__()
        self._lane = lane
        self._counter = "corrected_bits" + ("" if lane is None else f"_lane{lane}")
        self.baseline = Baseline()
        self.risen, self.noticed, self._improved = Persistence(), Persistence(), Persistence()
        self.episodes = Episodes(lambda x: x.ber_drift.recurs)  # Their sizes are levels.
        # The large ones, while few other ports have any.
        self._rare = Episodes(lambda x: x.ber_drift.rare_recurs)
        self.trends: dict[int, Trend] = {}
        self.fleet_rise = 0.0  # While BER rises all over, the rise that a tenth have reached.

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self.trends = codec.value("trends", dict[int, Trend], self.trends)
        self.fleet_rise = codec.value("fleet_rise", float, self.fleet_rise)

    def parts(self) -> dict[str, PortArrays]:
        return {
            "baseline": self.baseline,
            "risen": self.risen,
            "noticed": self.noticed,
            "improved": self._improved,
            "episodes": self.episodes,
            "rare": self._rare,
        }

    @property
    def recurring(self) -> dict[int, Recurrence]:
        return self._rare.recurring | self.episodes.recurring

    def update(self, step: Step, sample: ErrorSample | None) -> None:
        for part in (self, self.baseline, self.risen, self.noticed, self._improved):
            part.fit(len(step.wiring))
            part.forget(step.relearnt)
        for part in (self, self.risen, self.noticed):
            part.forget(step.renewed)
        self.calm_at[step.renewed] = step.now
        for episodes in (self.episodes, self._rare):
            episodes.expire(step.rules, step.now, step.renewed)
        if (retrained := step.down_log.retrained).size:
            calm = retrained[~(self.risen.active | self.noticed.active)[retrained]]
            calm = calm[~np.isin(calm, list(self.recurring))]
            self.baseline.relearn(step.rules, calm, self._was_healthy(step, calm))
        if sample:
            self._add_sample(step, sample)
            for episodes in (self.episodes, self._rare):
                episodes.excuse(step.down_log.disturbed_at)

    def drifts(self, step: Step) -> Iterator[Drift]:
        recurring, lane = self.recurring, self._lane
        for port in {*which(self.risen.active | self.noticed.active).tolist(), *recurring}:
            warns, baseline = bool(self.risen.active[port]), self.baseline.level.item(port)
            recurs, rule = recurring.get(port), step.rules.of(port).ber_drift
            if recurs and not (warns and self.rise[port] >= rule.rise_decades):
                yield Drift(True, recurs.peak - baseline, port, lane, recurs)
            else:
                yield Drift(warns, self.level.item(port) - baseline, port, lane)

    def is_full(self, step: Step, port: int) -> bool:
        counter = step.readings.counters.get(self._counter)
        return bool(counter and counter.saturated[port])

    def _add_sample(self, step: Step, sample: ErrorSample) -> None:
        rule, steady = step.rules.every.ber_drift, step.steady(sample)
        self.risen.needs(rule.hold, rule.samples, rule.clear_hold)
        self.noticed.needs(rule.baseline_period, _SPARSE_SAMPLES, rule.clear_hold)
        self._improved.needs(rule.relearn_after, _SPARSE_SAMPLES, rule.clear_hold)
        level = np.log10((sample.errors + np.float32(0.5)) / sample.bits)
        # The gain that fills a counter is only a lower bound, so it says nothing unless it is high.
        if (filled := self._just_filled(step, sample)).size:
            steady[filled] &= (level - self.baseline.level > rule.clear_decades)[filled]
        level[~steady] = np.nan
        excess = level - self.baseline.level.astype(np.float32)
        copy_where(self.excess, excess, steady)
        celsius = step.readings.latest("temperature_celsius")
        rise = excess - self._ambient_rise(step, celsius)
        self.baseline.allow_for_retraining(rise)
        judged = ~np.isnan(rise)

        # With few errors, only the lower confidence bound counts as evidence of a rise.
        high = which(rise > rule.clear_decades)
        earlier = self.level[filled]
        if high.size:
            errors = sample.errors[high]
            rise[high] += np.log10(np.maximum(poisson_lower(errors), 1e-3) / (errors + 0.5))
            now, span = level[high], sample.span[high]
            before = np.where(np.isnan(self.level[high]), now, self.level[high])
            self.level[high] = before + (now - before) * (span / (span + _SMOOTHING / 2))
        smooth(self.rise, np.maximum(rise, -1), sample.span, _SMOOTHING)
        if filled.size:
            self._judge_filled(step, filled, rise, sample, earlier)
        calm = steady & ~((self.rise > rule.clear_decades / 2) | self.risen.active)
        copy_where(self.calm_at, sample.at, calm)

        self._judge(rule, rise, judged, sample)
        self._add_episodes(step, high, rise, level, sample)
        is_low = excess < -rule.rise_decades
        self._improved.update(is_low, judged, sample.span, sample.at)
        if (better := which(self._improved.active)).size:
            # A return to a healthy level is no drift, so that level stays the baseline for longer.
            lasting = sample.at[better] - self._improved.since[better] >= _LASTING
            adopted = (lasting | ~self._was_healthy(step, better)) & is_low[better]
            self._improved.forget(better[adopted])
            self.baseline.forget(better[adopted])
        suspect = self.risen.credit > 0
        self.baseline.learn(step.rules, steady & ~suspect, sample, celsius)
        self.baseline.age(rule, step.now, self.rise, suspect | self.noticed.active)
        self._adopt_first_levels(step.rules, level, sample)
        self._update_trends(rule, steady, level, sample)

    def _just_filled(self, step: Step, sample: ErrorSample) -> Indices:
        counter = step.readings.sampled(self._counter)
        if not (counter and anywhere(counter.saturated)):
            return np.zeros(0, np.intp)
        return which(counter.saturated & (sample.errors == counter.delta))

    def _judge_filled(
        self, step: Step, ports: Indices, rise: Floats, sample: ErrorSample, earlier: Floats
    ) -> None:
        """Decide now on the counters that a rise has filled, since no more samples will come.

        One raised reading may be a spike, and is only noticed. A second is a warning.
        """
        for port, level in zip(ports.tolist(), earlier.tolist(), strict=True):
            rule, episodes = step.rules.of(port).ber_drift, self.episodes
            at, span, spacing = sample.at[port], sample.span[port], step.readings.spacing[port]
            recent = (episodes.port == port) & (episodes.last > at - span - rule.clear_hold)
            rising = self.risen.since[port] if self.risen.credit[port] else np.inf
            since = episodes.began[recent].min(initial=rising)
            is_second = since < at - span and rise[port] > rule.clear_decades
            if is_second:
                self.level[port] = np.fmax(self.level[port], level)
            elif rise[port] >= rule.rise_decades:
                # A sudden gain is held for a reading, and then comes in one sample with the next.
                since = at - span
                is_second = span > 1.5 * spacing and since - self.calm_at[port] < spacing / 2
            else:
                continue
            (self.risen if is_second and at - since >= MINUTE else self.noticed).force(
                np.array([port])
            )

    def _was_healthy(self, step: Step, ports: Indices) -> Bools:
        """Whether the baseline is low enough for drift to warn before the BER reaches its limit."""
        limit = np.log10(step.readings.limits("raw")[ports])
        rule = step.rules.at(ports).ber_drift
        healthy: Bools = self.baseline.level[ports] + rule.rise_decades < limit
        return healthy

    def _judge(self, rule: BerDriftRule, rise: Floats, judged: Bools, sample: ErrorSample) -> None:
        risen, noticed = rise >= rule.rise_decades, rise >= rule.notice_decades
        noticed &= ~self.baseline.learning
        for persistence, holds in ((self.risen, risen), (self.noticed, noticed)):
            persistence.update(
                holds, judged, sample.span, sample.at, lambda x: (rise < rule.clear_decades)[x]
            )
        jumped = rise >= rule.jump_decades
        if (ports := which(jumped | (self.jumps > 0))).size:
            counted = (self.jumps[ports] + 1) * jumped[ports]
            self.jumps[ports] = np.where(judged[ports], counted, self.jumps[ports])
            self.risen.force(ports[(self.jumps >= rule.samples)[ports]])

    def _add_episodes(
        self, step: Step, high: Indices, rise: Floats, level: Floats, sample: ErrorSample
    ) -> None:
        rule = step.rules.every.ber_drift
        # A sample far below the baseline is a dropout, which does not show that all is well.
        for episodes in (self.episodes, self._rare):
            episodes.end(lambda x: (rise < rule.clear_decades)[x] & (self.excess[x] > -2))
        if high.size and (ports := high[(rise >= rule.rise_decades)[high]]).size:
            at, span = sample.at[ports], sample.span[ports]
            lasts = at - self.risen.since[ports] >= np.maximum(MINUTE, 1.5 * span)
            is_spike = (rise >= rule.spike_decades)[ports] & (sample.errors[ports] >= _SPIKE_ERRORS)
            up = lasts | is_spike
            ports = ports[up]
            self.episodes.add(
                step.rules, ports, at[up], span[up], level[ports], self.risen.active[ports]
            )
            large = ports[(rise >= rule.jump_decades)[ports]]
            if large.size and self._are_episodes_rare(rule):
                self._rare.add(
                    step.rules, large, sample.at[large], sample.span[large], level[large]
                )

    def _are_episodes_rare(self, rule: BerDriftRule) -> bool:
        watched = int(np.count_nonzero(~np.isnan(self.baseline.level)))
        others = len({*self.episodes.port.tolist()} - self.recurring.keys()) - 1
        return watched >= rule.fleet_ports and others <= rule.rare_share * watched

    def _adopt_first_levels(self, rules: LinkRules, level: Floats, sample: ErrorSample) -> None:
        """Learn again the ports that read no errors at all, and now read what their peers do.

        Some devices give 0 until they have measured a BER.
        """
        rule, ports = rules.every.ber_drift, which(self.risen.active)
        ports = ports[self.baseline.is_floored(rules, ports) & ~np.isnan(level[ports])]
        if not ports.size or len(fleet := _fleet(level)) < rule.fleet_ports:
            return
        if np.nanmedian(sample.errors) >= 1:
            ports = ports[(level < np.median(fleet) + rule.jump_decades)[ports]]
            for part in (self, *self.parts().values()):
                part.forget(ports)

    def _ambient_rise(self, step: Step, celsius: Floats) -> Floats | np.float32:
        """Return the rise that heat explains: what most ports share, or the module's own."""
        rule = step.rules.every.ber_drift
        shared = np.float32(np.minimum(self._shared_rise(step), rule.fleet_decades))
        warming = np.minimum(celsius - self.baseline.celsius, _MAX_WARMING)
        if not anywhere(is_warm := warming > rule.warming_celsius):
            return shared
        own = np.maximum(warming * np.float32(rule.decades_per_degree), shared)
        return np.where(is_warm, own, shared)

    def _shared_rise(self, step: Step) -> float:
        """Return the rise that most ports share. It is the fabric's, so no override applies."""
        rule = step.rules.base.ber_drift
        fleet, shared = _fleet(self.excess), 0.0
        if len(fleet) >= rule.fleet_ports:
            shared = max(shared, fleet[(len(fleet) - 1) // 2])
        if len(fleet) >= _LARGE_FLEET:  # Heat does not affect copper, which can be half the links.
            shared = max(shared, fleet[len(fleet) * 7 // 10] - rule.clear_decades / 2)
        tenth = fleet.item((len(fleet) - 1) * 9 // 10) if len(fleet) else 0.0
        is_general = shared > rule.clear_decades / 2 or (
            tenth > rule.clear_decades and self._has_risen_all_over(rule, step.wiring)
        )
        self.fleet_rise = tenth if is_general else 0.0
        if shared >= rule.jump_decades:  # The cooling has failed, so the usual link must warn.
            shared = rule.jump_decades - rule.rise_decades
        return shared

    def _has_risen_all_over(self, rule: BerDriftRule, wiring: Wiring) -> bool:
        risen = which(self.excess > rule.clear_decades)
        switch = np.where(wiring.on_host, wiring.node_of[wiring.far], wiring.node_of)
        read = np.unique(switch[~np.isnan(self.excess)])
        needed = max(len(read) / 2, _MIN_SWITCHES)
        is_many = len(np.unique(wiring.link_of[risen])) >= rule.fleet_ports
        return is_many and len(np.unique(switch[risen])) >= needed

    def _update_trends(
        self, rule: BerDriftRule, steady: Bools, level: Floats, sample: ErrorSample
    ) -> None:
        suspects = which((self.rise > rule.clear_decades) | self.risen.active)
        self.trends = {port: self.trends.get(port) or Trend() for port in suspects.tolist()}
        for port in suspects[steady[suspects]].tolist():
            self.trends[port].add(float(sample.at[port]), float(level[port]))


def _fleet(values: Floats) -> Floats:
    """Return the known values in order, or a sample of them if they are many."""
    values = values[:: len(values) // _MAX_MEDIAN_SAMPLE | 1]
    return np.sort(values[~np.isnan(values)] if has_nan(values) else values)
