"""Detects errors that get past FEC, and a raw BER that stays over its limit."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.common.statistics import Persistence, poisson_lower
from fabwatch.engine.detectors.error_history import Bursts, Growth
from fabwatch.engine.detectors.ethernet_errors import EthernetErrors
from fabwatch.engine.ingest.counters import Change
from fabwatch.engine.ingest.readings import ErrorSample
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Verb, at_port
from fabwatch.util.arrays import Floats, Indices, anywhere, largest, which
from fabwatch.util.units import MINUTE, duration_text, plural, rounded

_MEMORY_SAMPLES = 12
_CLEAR_SHARE = 0.5  # Of the limit.
_SATURATION_FACTOR = 100  # Times the limit. At this rate one sample is enough.
_CODEWORD_ERRORS = 16  # The fewest wrong bits in a codeword that RS(544, 514) cannot correct.

_Evidence = Mapping[str, object]


class _Measure(NamedTuple):
    counter: str
    gauge: str
    limit: str
    label: str


MEASURES = (
    _Measure("symbol_errors", "", "symbol", "symbol errors"),
    _Measure("rx_errors", "", "symbol", "bad packets"),
    _Measure("uncorrected_codewords", "effective_ber", "effective", "uncorrectable codewords"),
)


class _Excess(NamedTuple):
    warns: bool
    over: float  # Times the limit.
    port: int
    ratio: float
    limit: float
    since: float
    label: str  # Empty for raw BER.
    evidence: _Evidence
    ongoing: bool = False  # Errors are reaching packets now.
    is_final: bool = False
    counted: str = ""  # How many errors in how long, if a counter gave them.
    pattern: str = ""  # What is wrong, if that is not a ratio over the limit.


class _Runs(PortArrays):
    """Each port's current run of errors of one measure, as exponentially decaying sums."""

    errors = column(np.float32, 0)
    worst = column(np.float32, 0)  # The largest sample among them.
    bits = column(np.float32, 0)
    total = column(np.float32, 0)  # What a counter has counted, with no decay.
    samples = column(np.int32, 0)
    since = column(np.float64, np.nan)
    last = column(np.float64, np.nan)
    warned = column(np.bool_, False)
    is_final = column(np.bool_, False)  # The run is one sample from a final source.

    def __init__(self, measure: _Measure) -> None:
        super().__init__()
        self._measure = measure
        self._bursts = Bursts(measure.limit)
        self._growth = Growth()

    def parts(self) -> dict[str, Part]:
        return {"bursts": self._bursts, "growth": self._growth}

    def update(self, step: Step, ethernet: EthernetErrors) -> Iterator[_Excess]:
        self.fit(len(step.wiring))
        self.forget(step.renewed)
        self._bursts.expire(step.rules, step.now, step.renewed)
        self._growth.forget(step.renewed)
        if sample := step.readings.errors(self._measure.counter, self._measure.gauge):
            sample = ethernet.without_excused(self._measure.counter, sample)
            (self._add_final if step.is_final else self._add)(step, sample)
        self._bursts.excuse(step.down_log.disturbed_at)
        yield from self._recurring(step)
        yield from self._climbing(step)
        if anywhere(due := (self.samples >= step.rules.every.link_errors.samples) | self.warned):
            yield from self._judge(step, which(due))

    def _add(self, step: Step, sample: ErrorSample) -> None:
        erring = sample.errors >= 0.5  # A printed ratio can stand for a fraction of an error.
        ports = which(erring | (self.samples > 0))
        if ports.size:
            ports = ports[step.steady(sample)[ports]]
        if self._measure.limit == "symbol":
            self._growth.add_sample(step, sample, ports[erring[ports] & ~self.warned[ports]])
        if not ports.size:
            return
        self._bursts.add_sample(
            step, self._as_events(step, sample), ports, ports[self.warned[ports]]
        )
        errors, span, at = sample.errors[ports], sample.span[ports], sample.at[ports]
        rule, hit = step.rules.at(ports).link_errors, erring[ports]
        samples = self.samples[ports]
        if anywhere(starting := samples == 0):
            self.since[ports[starting]] = (at - span)[starting]
        self.last[ports] = last = np.where(hit, at, self.last[ports])
        self.samples[ports] = samples + hit
        fade = np.exp(-span / np.maximum(rule.memory, _MEMORY_SAMPLES * span))
        self.errors[ports] = self.errors[ports] * fade + errors
        self.total[ports] += self._counted(step, sample, ports)
        self.worst[ports] = np.maximum(self.worst[ports] * fade, errors)
        self.bits[ports] = self.bits[ports] * fade + sample.bits[ports]
        counter = step.readings.sampled(self._measure.counter)
        if counter and anywhere(counter.saturated):
            filled = ports[counter.change[ports] == Change.SATURATED]
            limit = step.readings.limits(self._measure.limit)[filled]
            self.warned[filled] |= (
                self.errors[filled] / self.bits[filled] > _SATURATION_FACTOR * limit
            )
        self.forget(ports[at - last > np.maximum(rule.quiet, rule.samples * span)])

    def _counted(self, step: Step, sample: ErrorSample, ports: Indices) -> Floats:
        """Return these ports' errors, but for those that only a printed ratio stands for."""
        errors, counter = sample.errors[ports], step.readings.counters.get(self._measure.counter)
        if self._measure.gauge not in step.readings.gauges:
            return errors
        return np.where(counter.delta[ports] == errors if counter else False, errors, np.float32(0))

    def _count_text(self, port: int) -> str:
        total, seconds = round(self.total.item(port)), self.last[port] - self.since[port]
        if total + 1 < self.errors[port] or not total:  # Some of the run was not counted.
            return ""
        return f"{plural(total, self._measure.label[:-1])} in {duration_text(seconds)}"

    def _as_events(self, step: Step, sample: ErrorSample) -> ErrorSample:
        """Turn a printed ratio's wrong bits into codewords, so that one codeword is no burst."""
        if self._measure.gauge not in step.readings.gauges:
            return sample
        counter = step.readings.counters.get(self._measure.counter)
        is_counted = counter.delta == sample.errors if counter else False
        size: Floats = np.where(is_counted, np.float32(1), np.float32(_CODEWORD_ERRORS))
        errors, bits = np.divide(sample.errors, size), np.divide(sample.bits, size)
        return sample._replace(errors=errors, bits=bits)

    def _add_final(self, step: Step, sample: ErrorSample) -> None:
        """Make one sample a whole run. A high count makes up for the lack of other samples."""
        enough = step.rules.every.link_errors.samples
        self.forget(which(~np.isnan(sample.errors)))
        # Training makes errors, but so much time passed that they count if the link flapped.
        flapped = [port for x in step.findings if x.kind is Kind.FLAP for port in x.ports]
        counts = step.steady(sample)
        counts[flapped] = True
        ports = which(counts & (sample.errors >= enough))
        self.errors[ports], self.bits[ports] = sample.errors[ports], sample.bits[ports]
        self.since[ports], self.last[ports] = (sample.at - sample.span)[ports], sample.at[ports]
        self.samples[ports], self.is_final[ports] = step.rules.at(ports).link_errors.samples, True
        self.total[ports] = self._counted(step, sample, ports)

    def _judge(self, step: Step, ports: Indices) -> Iterator[_Excess]:
        rule, measure = step.rules.at(ports).link_errors, self._measure
        limit = step.readings.limits(measure.limit)[ports]
        ratio = self.errors[ports] / self.bits[ports]
        notice = limit * (rule.notice_share if measure.limit == "symbol" else _CLEAR_SHARE)
        near = (ratio > notice) | self.warned[ports]
        if not anywhere(near):
            return
        ports, limit, ratio, notice = ports[near], limit[near], ratio[near], notice[near]
        rules = step.rules.at(ports)
        # Without the worst sample, one burst and two stray errors cannot look like a rate.
        sure = poisson_lower(self.errors[ports] - self.worst[ports]) / self.bits[ports]
        # One sample with only a few errors may be a single burst.
        is_proven = ~self.is_final[ports] | (self.errors[ports] >= rules.audit.errors)
        self.warned[ports] = np.where(
            self.warned[ports], ratio > limit * _CLEAR_SHARE, (sure > limit) & is_proven
        )
        reported = self.warned[ports] | (sure > (notice if measure.limit == "symbol" else limit))
        counter = step.readings.counters.get(measure.counter)
        blind = counter.saturated if counter else np.zeros(self.size, np.bool_)
        apart = (self.last[ports] - self.since[ports]) / self.samples[ports]
        timeout = rules.link_errors.samples * np.maximum(apart, step.readings.spacing[ports])
        for row in which(reported).tolist():
            port = int(ports[row])
            yield _Excess(
                warns=bool(self.warned[port]),
                over=float(ratio[row] / limit[row]),
                port=port,
                ratio=float(ratio[row]),
                limit=float(limit[row]),
                since=float(self.since[port]),
                label=measure.label,
                # The sums fade slowly, but traffic suffers only while errors are still coming.
                ongoing=bool(blind[port] or step.now - self.last[port] <= timeout[row]),
                is_final=bool(self.is_final[port]),
                counted=self._count_text(port),
                evidence={
                    "measure": measure.counter,
                    "lower_bound": rounded(float(sure[row])),
                    "samples_with_errors": 1 if self.is_final[port] else int(self.samples[port]),
                },
            )

    def _recurring(self, step: Step) -> Iterator[_Excess]:
        label = self._measure.label
        for port, bursts in self._bursts.recurring.items():
            bits = step.readings.bit_rate.item(port) * (bursts.last - bursts.since)
            pattern = f"had bursts of {label} {bursts.text}, {bursts.total:,.0f} in all"
            evidence = {"errors": round(bursts.total), **bursts.evidence}
            yield self._pattern(step, port, bursts.total / bits, bursts.since, pattern, evidence)

    def _climbing(self, step: Step) -> Iterator[_Excess]:
        for port, climb in list(self._growth.climbing.items()):
            ratio = float(self.errors[port] / max(self.bits[port], 1))
            share = step.rules.of(port).link_errors.notice_share
            notice = step.readings.limits("symbol")[port] * share
            if self.warned[port] or ratio < notice * _CLEAR_SHARE:
                self._growth.forget(np.array([port]))
                continue
            pattern = (
                f"had {self._count_text(port) or self._measure.label}, at a rate that climbs"
                f" tenfold in about {duration_text(climb.tenfold)}"
            )
            evidence = {"tenfold_minutes": round(climb.tenfold / MINUTE)}
            yield self._pattern(step, port, ratio, climb.since, pattern, evidence)

    def _pattern(
        self, step: Step, port: int, ratio: float, since: float, pattern: str, facts: _Evidence
    ) -> _Excess:
        measure = self._measure
        limit = step.readings.limits(measure.limit).item(port)
        evidence = {"measure": measure.counter, **facts}
        excess = _Excess(True, ratio / limit, port, ratio, limit, since, measure.label, evidence)
        return excess._replace(pattern=pattern)


class LinkErrorsDetector(Detector):
    def __init__(self) -> None:
        self._runs = [_Runs(measure) for measure in MEASURES]
        self._ethernet = EthernetErrors()
        self._raw = Persistence()

    def parts(self) -> dict[str, Part]:
        runs = {x.counter: each for x, each in zip(MEASURES, self._runs, strict=True)}
        return {"raw": self._raw, "ethernet": self._ethernet, **runs}

    def update(self, step: Step) -> Iterator[Finding]:
        self._ethernet.update(step)
        excesses = [excess for runs in self._runs for excess in runs.update(step, self._ethernet)]
        raw = {each.port: each for each in self._raw_over_limit(step)}
        excesses += raw.values()
        # One fault raises several counters, and can show at both ends. Report the worst.
        excesses.sort(key=lambda each: (each.warns, each.ongoing, bool(each.pattern), each.over))
        for link, excess in {int(step.wiring.link_of[x.port]): x for x in excesses}.items():
            yield _finding(step, link, excess, raw.get(excess.port, excess))

    def _raw_over_limit(self, step: Step) -> Iterator[_Excess]:
        self._raw.fit(len(step.wiring))
        self._raw.forget(step.renewed)
        latest = step.readings.latest("raw_ber")
        if sample := step.readings.raw_ber.get(None):
            self._update_raw(step, sample, latest)
        if step.is_final:  # A port's last sample may have come in an earlier step.
            over = latest > step.readings.limits("raw")
            self._raw.force(which(over & (self._raw.credit > 0) & step.readings.final))
        ports = which(self._raw.active)
        if ports.size:
            raw_limits = step.readings.limits("raw")[ports].tolist()
            for port, limit in zip(ports.tolist(), raw_limits, strict=True):
                ratio, since = float(latest[port]), float(self._raw.since[port])
                if ratio > limit * _CLEAR_SHARE:
                    evidence: dict[str, object] = {"measure": "raw_ber"}
                    yield _Excess(True, ratio / limit, port, ratio, limit, since, "", evidence)

    def _update_raw(self, step: Step, sample: ErrorSample, latest: Floats) -> None:
        high = latest > step.readings.limits("raw") * _CLEAR_SHARE
        if not anywhere(high) and not largest(self._raw.credit) > 0:
            return
        steady, over = step.steady(sample), np.zeros_like(latest)
        ports = which(steady & high)
        over[ports] = latest[ports] / step.readings.limits("raw")[ports]
        rule = step.rules.every.link_errors
        self._raw.needs(rule.raw_hold, rule.samples).update(
            over > 1,
            steady,
            sample.span,
            sample.at,
            lambda x: steady[x] & (over[x] <= _CLEAR_SHARE),
            step.is_final,
        )


def _finding(step: Step, link: int, excess: _Excess, raw: _Excess) -> Finding:
    wiring = step.wiring
    receiver = wiring.ports[excess.port]
    remedies = at_port(wiring, excess.port, Verb.CLEAN_AND_RESEAT, Verb.REPLACE_CABLE)
    watch = Remedy(Verb.WATCH, remedies[0].target, "the errors pass the limit")
    if excess.is_final:
        watch = Remedy(Verb.CAPTURE_AGAIN, watch.target)
    errors = f"had {excess.counted or excess.label}: a" if excess.label else "a raw"
    what = f"{errors} BER of {excess.ratio:.1e}, against a limit of {excess.limit:.0e}"
    also = "" if raw is excess else f", and a raw BER of {raw.ratio:.1e} at {receiver}"
    return Finding(
        kind=Kind.LINK_ERRORS,
        severity=Severity.WARNING if excess.warns else Severity.INFO,
        subject=step.subject(link),
        ports=wiring.ends(link),
        began_at=excess.since,
        summary=f"{wiring.link_name(link)} has {excess.pattern or what}{also}",
        cause=f"A poor signal into {receiver}: a dirty connector, or a damaged cable or module.",
        remedies=remedies if excess.warns else (watch,),
        evidence={
            **excess.evidence,
            "receiver": str(receiver),
            "ratio": rounded(excess.ratio),
            "limit": rounded(excess.limit),
        },
        magnitude=excess.over,
        harm=TrafficEffect(
            (link,), excess.since if excess.ongoing else None, error_ratio=excess.ratio
        ),
    )
