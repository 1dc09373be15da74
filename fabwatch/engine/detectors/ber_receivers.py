"""Judges each receiver's samples of raw BER against its baseline."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.episodes import Episodes, Recurrence
from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.common.statistics import Persistence, poisson_lower, smooth
from fabwatch.engine.detectors.ber_model import Baseline, Trend
from fabwatch.engine.ingest.readings import ErrorSample
from fabwatch.engine.step import Step
from fabwatch.model.rules.by_link import LinkRules
from fabwatch.model.rules.links import BerDriftRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import NO_PORTS, Bools, Floats, Indices, anywhere, union, which, without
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
        self._jumping = NO_PORTS  # The ports that may have `jumps`.
        self.trends: dict[int, Trend] = {}
        self.fleet_rise = 0.0  # While BER rises all over, the rise that a tenth have reached.

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._jumping = which(self.jumps > 0)
        self.trends = codec.value("trends", dict[int, Trend], self.trends)
        self.fleet_rise = codec.value("fleet_rise", float, self.fleet_rise)

    def parts(self) -> dict[str, Part]:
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
            part.fit(step.readings.size)
            part.forget(step.relearnt)
        if step.renewed.size:
            for part in (self, self.risen, self.noticed):
                part.forget(step.renewed)
            self.calm_at[step.renewed] = step.now
        for episodes in (self.episodes, self._rare):
            episodes.expire(step.rules, step.now, step.renewed)
        if (retrained := step.down_log.retrained).size:
            calm = retrained[~(self.risen.active[retrained] | self.noticed.active[retrained])]
            calm = without(calm, np.array(list(self.recurring), np.intp))
            self.baseline.relearn(step.rules, calm, self._was_healthy(step, calm))
        if sample:
            self._add_sample(step, sample)
            for episodes in (self.episodes, self._rare):
                episodes.excuse(step.down_log.disturbed_at)

    def drifts(self, step: Step) -> Iterator[Drift]:
        recurring, lane = self.recurring, self._lane
        for port in {
            *union(self.risen.active_ports, self.noticed.active_ports).tolist(),
            *recurring,
        }:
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
        level = sample.errors + 0.5
        level /= sample.bits
        np.log10(level, out=level)
        # The gain that fills a counter is only a lower bound, so it says nothing unless it is high.
        if (filled := self._just_filled(step, sample)).size:
            steady[filled] &= (level - self.baseline.level > rule.clear_decades)[filled]
        level[unsteady := which(~steady)] = np.nan
        excess = self.baseline.level.astype(np.float32)
        np.subtract(level, excess, out=excess)
        low = which(excess < -rule.rise_decades)
        excess[unsteady] = self.excess[unsteady]
        self.excess = excess
        celsius = step.readings.latest("temperature_celsius")
        rise = self._over_ambient(step, celsius)
        rise[unsteady] = np.nan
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
        raised = union(which(self.rise > rule.clear_decades / 2), self.risen.active_ports)
        restless = np.concatenate((unsteady, raised))
        calm_at = self.calm_at[restless]
        self.calm_at[:] = sample.at
        self.calm_at[restless] = calm_at

        self._judge(step.rules, rise, judged, sample)
        self._add_episodes(step, high, rise, level, sample)
        self._improved.update(low, judged, sample.span, sample.at)
        if (better := self._improved.active_ports).size:
            # A return to a healthy level is no drift, so that level stays the baseline for longer.
            lasting = sample.at[better] - self._improved.since[better] >= _LASTING
            adopted = np.intersect1d(better[lasting | ~self._was_healthy(step, better)], low)
            self._improved.forget(adopted)
            self.baseline.forget(adopted)
        usable = steady.copy()
        usable[self.risen.held] = False
        self.baseline.learn(step.rules, usable, sample, celsius)
        self.baseline.age(
            rule, step.now, self.rise, union(self.risen.held, self.noticed.active_ports)
        )
        self._adopt_first_levels(step.rules, level, sample)
        self._update_trends(step, union(raised, self.risen.active_ports), level, sample)

    def _just_filled(self, step: Step, sample: ErrorSample) -> Indices:
        counter = step.readings.sampled(self._counter)
        if not (counter and anywhere(counter.saturated)):
            return NO_PORTS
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
            own = episodes.by_port.get(port, ())
            rising = self.risen.since[port] if self.risen.credit[port] else np.inf
            since = min([rising, *(x.began for x in own if x.last > at - span - rule.clear_hold)])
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

    def _judge(self, rules: LinkRules, rise: Floats, judged: Bools, sample: ErrorSample) -> None:
        rule = rules.every.ber_drift
        least = np.minimum(np.minimum(rule.rise_decades, rule.notice_decades), rule.jump_decades)
        ports = union(which(rise >= np.float32(least)), self._jumping)
        if not (ports.size or self.risen.held.size or self.noticed.held.size):
            return
        own, here = rise[ports], rules.at(ports).ber_drift
        noticed = ports[(own >= here.notice_decades) & self.baseline.is_learnt(ports)]
        for each, holds in ((self.risen, ports[own >= here.rise_decades]), (self.noticed, noticed)):
            each.update(
                holds,
                judged,
                sample.span,
                sample.at,
                lambda x: rise[x] < rules.at(x).ber_drift.clear_decades,
            )
        if anywhere(jumped := own >= here.jump_decades) or self._jumping.size:
            jumps = self.jumps[ports]
            self.jumps[ports] = jumps = np.where(judged[ports], (jumps + 1) * jumped, jumps)
            self._jumping = ports[jumps > 0]
            self.risen.force(ports[(jumps >= here.samples) & (self.risen.credit[ports] < 1)])

    def _add_episodes(
        self, step: Step, high: Indices, rise: Floats, level: Floats, sample: ErrorSample
    ) -> None:
        rules, large = step.rules, []

        def is_well(port: int) -> bool:
            """A sample far below the baseline is a dropout, which does not show that."""
            is_low = rise.item(port) < rules.of(port).ber_drift.clear_decades
            return is_low and self.excess.item(port) > -2

        self.episodes.end(is_well)
        self._rare.end(is_well)
        for port in high[rise[high] >= rules.at(high).ber_drift.rise_decades].tolist():
            rule, own = rules.of(port).ber_drift, rise.item(port)
            at, span = sample.at.item(port), sample.span.item(port)
            lasts = at - self.risen.since.item(port) >= max(MINUTE, 1.5 * span)
            if lasts or (own >= rule.spike_decades and sample.errors.item(port) >= _SPIKE_ERRORS):
                episode = port, at, span, level.item(port)
                self.episodes.add(rules, *episode, self.risen.active.item(port))
                if own >= rule.jump_decades:
                    large.append(episode)
        if large and self._are_episodes_rare(rules.every.ber_drift):
            for episode in large:
                self._rare.add(rules, *episode)

    def _are_episodes_rare(self, rule: BerDriftRule) -> bool:
        watched = self.size - int(np.count_nonzero(np.isnan(self.baseline.level)))
        others = len(self.episodes.by_port.keys() - self.recurring.keys()) - 1
        return watched >= rule.fleet_ports and others <= rule.rare_share * watched

    def _adopt_first_levels(self, rules: LinkRules, level: Floats, sample: ErrorSample) -> None:
        """Learn again the ports that read no errors at all, and now read what their peers do.

        Some devices give 0 until they have measured a BER.
        """
        rule, ports = rules.every.ber_drift, self.risen.active_ports
        if not ports.size:
            return
        ports = ports[self.baseline.is_floored(rules, ports) & ~np.isnan(level[ports])]
        if not ports.size or len(fleet := _fleet(level)) < rule.fleet_ports:
            return
        if np.nanmedian(sample.errors) >= 1:
            ports = ports[(level < np.median(fleet) + rule.jump_decades)[ports]]
            if ports.size:
                self.erase(ports)

    def _over_ambient(self, step: Step, celsius: Floats) -> Floats:
        """Return `excess`, less what heat explains: what most ports share, or the module's own."""
        rule = step.rules.every.ber_drift
        shared = np.float32(np.minimum(self._shared_rise(step), rule.fleet_decades))
        rise: Floats = self.excess - shared
        if (warm := which(celsius - self.baseline.celsius > rule.warming_celsius)).size:
            rule = step.rules.at(warm).ber_drift
            warming = np.minimum(celsius[warm] - self.baseline.celsius[warm], _MAX_WARMING)
            own = warming * np.float32(rule.decades_per_degree) * (warming > rule.warming_celsius)
            rise[warm] = np.minimum(rise[warm], self.excess[warm] - own)
        return rise

    def _shared_rise(self, step: Step) -> float:
        """Return the rise that most ports share. It is the fabric's, so no override applies."""
        rule = step.rules.base.ber_drift
        fleet, shared = _fleet(self.excess), 0.0
        if len(fleet) >= rule.fleet_ports:
            shared = max(shared, fleet.item((len(fleet) - 1) // 2))
        if len(fleet) >= _LARGE_FLEET:  # Heat does not affect copper, which can be half the links.
            shared = max(shared, fleet.item(len(fleet) * 7 // 10) - rule.clear_decades / 2)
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
        self, step: Step, ports: Indices, level: Floats, sample: ErrorSample
    ) -> None:
        if ports.size:
            is_high = self.rise[ports] > step.rules.at(ports).ber_drift.clear_decades
            ports = ports[is_high | self.risen.active[ports]]
        self.trends = {port: self.trends.get(port) or Trend() for port in ports.tolist()}
        for port, trend in self.trends.items():
            if not math.isnan(level.item(port)):
                trend.add(sample.at.item(port), level.item(port))


def _fleet(values: Floats) -> Floats:
    """Return the known values in order, or a sample of them if they are many."""
    values = values[:: len(values) // _MAX_MEDIAN_SAMPLE | 1]
    ordered = values.copy()
    ordered.sort()
    return ordered[: ordered.searchsorted(np.nan)]
