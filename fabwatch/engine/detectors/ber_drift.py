"""Detects a raw BER that has risen above the link's own baseline."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.episodes import Episodes, Recurrence
from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.common.statistics import Persistence, copy_where, poisson_lower, smooth
from fabwatch.engine.detectors.ber_model import Baseline, Trend
from fabwatch.engine.detectors.fec_histogram import Histograms
from fabwatch.engine.ingest.readings import ErrorSample
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.rules.links import BerDriftRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, has_nan, which
from fabwatch.util.units import DAY, HOUR, MINUTE, duration_text, rounded

_SMOOTHING = 2 * MINUTE
_SPARSE_SAMPLES = 12
_LASTING = 7 * DAY  # Longer than the weekly cycle of load and heat.
_MAX_MEDIAN_SAMPLE = 4096
_LARGE_FLEET = 100
_SPIKE_ERRORS = 100  # On a spotless link, one cluster of wrong bits is decades above the baseline.
_MAX_WARMING = 25  # Degrees. More warming than this is a fault, and excuses no rise.


class _Drift(NamedTuple):
    warns: bool
    rise: float
    port: int
    lane: int | None
    recurs: Recurrence | None = None


class _Receivers(PortArrays):
    """The state of every port's receiver, or of one lane of each. Levels are log10."""

    excess = column(np.float32, np.nan)  # The latest sample over the baseline.
    rise = column(np.float32, np.nan)  # `excess`, smoothed, less the ambient rise.
    level = column(np.float32, np.nan)  # The level at the last elevated sample.
    calm_at = column(np.float64, np.nan)
    jumps = column(np.int32, 0)

    def __init__(self, rule: BerDriftRule) -> None:
        super().__init__()
        self._rule = rule
        self.baseline = Baseline(rule)
        self.risen = Persistence(rule.hold, rule.samples, rule.clear_hold)
        self.noticed = Persistence(rule.baseline_period, _SPARSE_SAMPLES, rule.clear_hold)
        self._improved = Persistence(rule.relearn_after, _SPARSE_SAMPLES, rule.clear_hold)
        self.episodes = Episodes(rule.recurs)  # Their sizes are levels.
        self.trends: dict[int, Trend] = {}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self.trends = codec.value("trends", dict[int, Trend], self.trends)

    def parts(self) -> dict[str, Part]:
        return {
            "baseline": self.baseline,
            "risen": self.risen,
            "noticed": self.noticed,
            "improved": self._improved,
            "episodes": self.episodes,
        }

    def update(self, step: Step, sample: ErrorSample | None) -> None:
        for part in (self, self.baseline, self.risen, self.noticed, self._improved):
            part.fit(len(step.wiring))
            part.forget(step.relearnt)
        for part in (self, self.risen, self.noticed):
            part.forget(step.renewed)
        self.calm_at[step.renewed] = step.now
        self.episodes.expire(step.now, step.renewed)
        if (retrained := step.down_log.retrained).size:
            calm = retrained[~(self.risen.active | self.noticed.active)[retrained]]
            calm = calm[~np.isin(calm, list(self.episodes.recurring))]
            self.baseline.relearn(calm, self._was_healthy(step, calm))
        if sample:
            self._add_sample(step, sample)
            self.episodes.excuse(step.down_log.disturbed_at)

    def drifts(self, lane: int | None) -> Iterator[_Drift]:
        recurring = self.episodes.recurring
        for port in {*which(self.risen.active | self.noticed.active).tolist(), *recurring}:
            warns, baseline = bool(self.risen.active[port]), self.baseline.level.item(port)
            recurs = recurring.get(port)
            if recurs and not (warns and self.rise[port] >= self._rule.rise_decades):
                yield _Drift(True, recurs.peak - baseline, port, lane, recurs)
            else:
                yield _Drift(warns, self.level.item(port) - baseline, port, lane)

    def _add_sample(self, step: Step, sample: ErrorSample) -> None:
        rule, steady = self._rule, step.steady(sample)
        level = np.log10((sample.errors + np.float32(0.5)) / sample.bits)
        level[~steady] = np.nan
        excess = level - self.baseline.level.astype(np.float32)
        copy_where(self.excess, excess, steady)
        celsius = step.readings.latest("temperature_celsius")
        rise = excess - self._ambient_rise(celsius)
        self.baseline.allow_for_retraining(rise)
        judged = ~np.isnan(rise)

        # With few errors, only the lower confidence bound counts as evidence of a rise.
        high = which(rise > rule.clear_decades)
        if high.size:
            errors = sample.errors[high]
            rise[high] += np.log10(np.maximum(poisson_lower(errors), 1e-3) / (errors + 0.5))
            now, span = level[high], sample.span[high]
            before = np.where(np.isnan(self.level[high]), now, self.level[high])
            self.level[high] = before + (now - before) * (span / (span + _SMOOTHING / 2))
        smooth(self.rise, np.maximum(rise, -1), sample.span, _SMOOTHING)
        calm = steady & ~((self.rise > rule.clear_decades / 2) | self.risen.active)
        copy_where(self.calm_at, sample.at, calm)

        self._judge(rise, judged, sample)
        self._add_episodes(high, rise, level, sample)
        self._improved.update(excess < -rule.rise_decades, judged, sample.span, sample.at)
        if (better := which(self._improved.active)).size:
            # A return to a healthy level is no drift, so that level stays the baseline for longer.
            lasting = sample.at[better] - self._improved.since[better] >= _LASTING
            adopted = (lasting | ~self._was_healthy(step, better)) & (
                excess[better] < -rule.rise_decades
            )
            self._improved.forget(better[adopted])
            self.baseline.forget(better[adopted])
        suspect = self.risen.credit > 0
        self.baseline.learn(steady & ~suspect, sample, celsius)
        self.baseline.age(step.now, self.rise, suspect | self.noticed.active)
        self._update_trends(steady, level, sample)

    def _was_healthy(self, step: Step, ports: Indices) -> Bools:
        """Whether the baseline is low enough for drift to warn before the BER reaches its limit."""
        limit = np.log10(step.readings.limits("raw")[ports])
        healthy: Bools = self.baseline.level[ports] + self._rule.rise_decades < limit
        return healthy

    def _judge(self, rise: Floats, judged: Bools, sample: ErrorSample) -> None:
        rule = self._rule
        risen, noticed = rise >= rule.rise_decades, rise >= rule.notice_decades
        noticed &= ~self.baseline.learning
        for persistence, holds in ((self.risen, risen), (self.noticed, noticed)):
            persistence.update(
                holds, judged, sample.span, sample.at, lambda x: rise[x] < rule.clear_decades
            )
        jumped = rise >= rule.jump_decades
        if (ports := which(jumped | (self.jumps > 0))).size:
            counted = (self.jumps[ports] + 1) * jumped[ports]
            self.jumps[ports] = np.where(judged[ports], counted, self.jumps[ports])
            self.risen.force(ports[self.jumps[ports] >= rule.samples])

    def _add_episodes(
        self, high: Indices, rise: Floats, level: Floats, sample: ErrorSample
    ) -> None:
        rule = self._rule
        # A sample far below the baseline is a dropout, which does not show that all is well.
        self.episodes.end(lambda x: (rise[x] < rule.clear_decades) & (self.excess[x] > -2))
        if high.size and (ports := high[rise[high] >= rule.rise_decades]).size:
            at, span = sample.at[ports], sample.span[ports]
            lasts = at - self.risen.since[ports] >= np.maximum(MINUTE, 1.5 * span)
            is_spike = (rise[ports] >= rule.spike_decades) & (sample.errors[ports] >= _SPIKE_ERRORS)
            up = lasts | is_spike
            ports = ports[up]
            self.episodes.add(ports, at[up], span[up], level[ports], self.risen.active[ports])

    def _ambient_rise(self, celsius: Floats) -> Floats | np.float32:
        """Return the rise that heat explains: what most ports share, or the module's own."""
        rule = self._rule
        fleet = self.excess[:: len(self.excess) // _MAX_MEDIAN_SAMPLE | 1]
        fleet = np.sort(fleet[~np.isnan(fleet)] if has_nan(fleet) else fleet)
        shared = 0.0
        if len(fleet) >= rule.fleet_ports:
            shared = max(shared, fleet[(len(fleet) - 1) // 2])
        if len(fleet) >= _LARGE_FLEET:  # Heat does not affect copper, which can be half the links.
            shared = max(shared, fleet[len(fleet) * 7 // 10] - rule.clear_decades / 2)
        shared = min(shared, rule.fleet_decades)
        warming = np.minimum(celsius - self.baseline.celsius, _MAX_WARMING)
        if not (warm := which(warming > rule.warming_celsius)).size:
            return np.float32(shared)
        context = np.full(self.size, shared, np.float32)
        context[warm] = np.maximum(warming[warm] * rule.decades_per_degree, shared)
        return context

    def _update_trends(self, steady: Bools, level: Floats, sample: ErrorSample) -> None:
        suspects = which((self.rise > self._rule.clear_decades) | self.risen.active)
        self.trends = {port: self.trends.get(port) or Trend() for port in suspects.tolist()}
        for port in suspects[steady[suspects]].tolist():
            self.trends[port].add(float(sample.at[port]), float(level[port]))


class BerDriftDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._lanes: dict[int | None, _Receivers] = {}
        self._histograms = Histograms(rules)

    @property
    def baseline(self) -> Doubles | None:
        """The baselines of whole ports, not of lanes, as log10."""
        return self._lanes[None].baseline.level if None in self._lanes else None

    def sync_state(self, codec: StateCodec) -> None:
        codec.parts("lanes", int | None, self._lanes, lambda _: _Receivers(self._rules.ber_drift))
        self._histograms.sync_state(codec.within("histograms"))

    def erase(self, ports: Indices) -> None:
        for part in (*self._lanes.values(), self._histograms):
            part.erase(ports)

    def update(self, step: Step) -> Iterator[Finding]:
        samples = step.readings.raw_ber
        for lane in samples.keys() - self._lanes.keys():
            self._lanes[lane] = _Receivers(self._rules.ber_drift)
        drifts = []
        for lane, receivers in self._lanes.items():
            receivers.update(step, samples.get(lane))
            drifts += [x for x in receivers.drifts(lane) if not math.isnan(x.rise)]
        drifts.sort(key=lambda drift: drift[:2])
        self._histograms.update(step)
        found = {
            link: self._finding(step, link, drift)
            for link, drift in {int(step.wiring.link_of[x.port]): x for x in drifts}.items()
        }
        for link, finding in self._histograms.findings(step).items():
            if link not in found or found[link].severity is Severity.INFO:
                found[link] = finding
        yield from found.values()

    def _finding(self, step: Step, link: int, drift: _Drift) -> Finding:
        wiring, receivers, port = step.wiring, self._lanes[drift.lane], drift.port
        baseline, recurs = receivers.baseline.level.item(port), drift.recurs
        level = baseline + drift.rise
        limit = step.readings.limits("raw").item(port)
        trend = None if recurs else receivers.trends.get(port)
        left = trend.seconds_until(level, math.log10(limit)) if trend else None
        floored = baseline < math.log10(self._rules.ber_drift.floor) + 0.01
        lane = "" if drift.lane is None else f" on lane {drift.lane}"
        summary = (
            f"{wiring.link_name(link)} has a raw BER of {'up to ' * bool(recurs)}{10**level:.1e}"
            f"{lane}, {'at least ' * floored}{10**drift.rise:,.0f} times its baseline"
        )
        if recurs:
            summary += f"; it rose {recurs.text}"
        if left:
            summary += (
                f"; it reaches the limit in {duration_text(left.low)} to {duration_text(left.high)}"
            )
        remedies = at_port(wiring, port, Verb.CLEAN_AND_RESEAT, Verb.REPLACE_CABLE)
        return Finding(
            kind=Kind.BER_DRIFT,
            severity=Severity.WARNING if drift.warns else Severity.INFO,
            subject=step.subject(link),
            ports=wiring.ends(link),
            began_at=recurs.since if recurs else float(receivers.calm_at[port]),
            summary=summary,
            cause=(
                f"The signal into {wiring.ports[port]} is getting worse:"
                " a poor connector, a damaged cable or an ageing module."
            ),
            remedies=remedies
            if drift.warns
            else (Remedy(Verb.WATCH, remedies[0].target, "the BER rises further"),),
            evidence={
                "receiver": str(wiring.ports[port]),
                "lane": drift.lane,
                "raw_ber": rounded(10**level),
                "baseline_ber": rounded(10**baseline),
                "rise_decades": rounded(drift.rise),
                "limit": rounded(limit),
                "hours_to_limit": (left * (1 / HOUR)).to_json() if left else None,
                **self._histograms.evidence(port),
                **(recurs.evidence if recurs else {}),
            },
            magnitude=drift.rise,
            harm=TrafficEffect((link,)),
        )
