"""Follows the errors that get past FEC at each port, and holds them to its limits."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.episodes import Episodes
from fabwatch.engine.common.port_arrays import Part, column
from fabwatch.engine.common.port_rows import PortRows
from fabwatch.engine.common.statistics import poisson_lower
from fabwatch.engine.detectors.error_growth import Growth
from fabwatch.engine.detectors.ethernet_errors import EthernetErrors
from fabwatch.engine.ingest.counters import Change
from fabwatch.engine.ingest.port_index import Selection
from fabwatch.engine.ingest.readings import ErrorSample
from fabwatch.engine.step import Step
from fabwatch.model.kinds import Kind
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import NO_PORTS, Bools, Floats, Indices, anywhere, largest, which
from fabwatch.util.units import MINUTE, duration_text, plural, rounded

_MEMORY_SAMPLES = 12
CLEAR_SHARE = 0.5  # Of the limit.
_ENDED_SHARE = 0.1  # Of a burst. Fewer errors than this in a minute end it.
_SATURATION_FACTOR = 100  # Times the limit. At this rate one sample is enough.
_CODEWORD_ERRORS = 16  # The fewest wrong bits in a codeword that RS(544, 514) cannot correct.

_ALL: Selection = slice(None)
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


class Excess(NamedTuple):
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


class Runs(PortRows):
    """The current runs of errors of one measure, as exponentially decaying sums."""

    errors = column(np.float32, 0)
    worst = column(np.float32, 0)  # The largest sample among them.
    bits = column(np.float32, 0)
    total = column(np.float32, 0)  # What a counter has counted, with no decay.
    recent = column(np.float32, 0)  # The errors of about the last minute, up to a burst's.
    samples = column(np.int32, 0)
    since = column(np.float64, np.nan)
    last = column(np.float64, np.nan)
    warned = column(np.bool_, False)
    is_final = column(np.bool_, False)  # The run is one sample from a final source.

    def __init__(self, measure: _Measure) -> None:
        super().__init__()
        self._measure, self._ports = measure, 0
        self._bursts = Episodes(lambda rules: rules.link_errors.recurs)
        self._growth = Growth()

    def parts(self) -> dict[str, Part]:
        return {"bursts": self._bursts, "growth": self._growth}

    def sync_state(self, codec: StateCodec) -> None:
        """The stored columns have a row for every port."""
        Part.sync_state(self, codec)
        self._ports, stored = codec.value("size", int, self._ports), {}
        for name in sorted(self._initial.keys() - {"port"}):
            values = self._initial[name].repeat(self._ports)
            values[self.port] = getattr(self, name)
            stored[name] = codec.array(name, values)
        if codec.loading:
            ports = which(stored["samples"] > 0)
            self.append(ports, **{name: values[ports] for name, values in stored.items()})

    def update(self, step: Step, ethernet: EthernetErrors) -> Iterator[Excess]:
        measure, self._ports = self._measure, step.readings.size
        if step.renewed.size:
            self.erase(step.renewed)
        self._bursts.expire(step.rules, step.now, step.renewed)
        counter = step.readings.sampled(measure.counter)
        is_printed = measure.gauge in step.readings.gauges
        moved = counter.moved if counter else NO_PORTS
        is_needed = self.size or moved.size or is_printed
        if is_needed and (sample := step.readings.errors(measure.counter, measure.gauge)):
            sample = ethernet.without_excused(measure.counter, sample)
            if step.is_final:
                self._add_final(step, sample)
            else:  # A printed ratio can stand for a fraction of an error.
                self._add(step, sample, which(sample.errors >= 0.5) if is_printed else moved)
        elif measure.limit == "symbol" and counter:
            self._growth.add(step, moved, None)
        self._bursts.excuse(step.down_log.disturbed_at)
        yield from self._recurring(step)
        yield from self._climbing(step)
        if self.size:
            yield from self._judge(step)

    def _add(self, step: Step, whole: ErrorSample, erring: Indices) -> None:
        if erring.size:
            self.rows_for(erring)
        elif not self.size:
            return
        ports, rows = self.port, _ALL
        sample = _part(whole, ports)
        if len(steady := which(step.steady(sample, ports))) < self.size:
            ports, rows, sample = ports[steady], steady, _part(sample, steady)
        errors, bits, span, at = sample
        rule, hit = step.rules.at(ports).link_errors, errors >= 0.5
        if self._measure.limit == "symbol":
            new = which(hit & ~self.warned[rows])
            self._growth.add(step, ports[new], _part(sample, new) if new.size else None)
        is_counted = self._is_counted(step, ports, errors)
        if erring.size or largest(self.recent) > 0 or self._bursts.ongoing:
            self._add_bursts(step, ports, rows, sample, is_counted)
        if erring.size:
            self.since[rows] = np.where(self.samples[rows] == 0, at - span, self.since[rows])
            self.last[rows] = np.where(hit, at, self.last[rows])
            self.samples[rows] += hit
        fade = np.exp(-span / np.maximum(rule.memory, _MEMORY_SAMPLES * span))
        self.errors[rows] = self.errors[rows] * fade + errors
        self.total[rows] += errors * is_counted
        self.worst[rows] = np.maximum(self.worst[rows] * fade, errors)
        self.bits[rows] = self.bits[rows] * fade + bits
        counter = step.readings.sampled(self._measure.counter)
        if counter and anywhere(counter.saturated[ports]):
            limit = _SATURATION_FACTOR * step.readings.limits(self._measure.limit)[ports]
            is_flood = self.errors[rows] / self.bits[rows] > limit
            self.warned[rows] |= is_flood & (counter.change[ports] == Change.SATURATED)
        over = self.samples == 0
        over[rows] |= at - self.last[rows] > np.maximum(rule.quiet, rule.samples * span)
        self.drop(over)

    def _add_bursts(
        self,
        step: Step,
        ports: Indices,
        rows: Selection,
        sample: ErrorSample,
        counted: Bools | bool,
    ) -> None:
        """Find bursts. Their size does not depend on how many samples they are spread over."""
        errors, bits, span, at = sample
        if counted is not True:  # Take a printed ratio's codewords, so that one is no burst.
            wrong_bits = np.where(counted, np.float32(1), np.float32(_CODEWORD_ERRORS))
            errors, bits = np.divide(errors, wrong_bits), np.divide(bits, wrong_bits)
        level = errors + self.recent[rows] * np.exp(span / -MINUTE)
        allowed = step.readings.limits(self._measure.limit)[ports] * bits / span * MINUTE
        size = np.maximum(allowed, step.rules.at(ports).link_errors.burst_errors)
        self.recent[rows] = np.minimum(level, size) * (level >= 1)
        if self._bursts.ongoing:
            self._bursts.end(set(ports[level < _ENDED_SHARE * size].tolist()).__contains__)
        warned = self.warned[rows]
        for x in which((level >= size) & (errors > 0)).tolist():
            burst = at.item(x), span.item(x), errors.item(x), warned.item(x)
            self._bursts.add(step.rules, ports.item(x), *burst)

    def _is_counted(self, step: Step, ports: Indices, errors: Floats) -> Bools | bool:
        """Whether a counter gave each of these ports' errors, and not only a printed ratio."""
        if self._measure.gauge not in step.readings.gauges:
            return True
        counter = step.readings.counters.get(self._measure.counter)
        return counter.delta[ports] == errors if counter else False

    def _count_text(self, row: int) -> str:
        total, seconds = round(self.total.item(row)), self.last.item(row) - self.since.item(row)
        if total + 1 < self.errors.item(row) or not total:  # Some of the run was not counted.
            return ""
        return f"{plural(total, self._measure.label[:-1])} in {duration_text(seconds)}"

    def _add_final(self, step: Step, sample: ErrorSample) -> None:
        """Make one sample a whole run. A high count makes up for the lack of other samples."""
        self.drop(~np.isnan(sample.errors[self.port]))
        # Training makes errors, but so much time passed that they count if the link flapped.
        flapped = [port for x in step.findings if x.kind is Kind.FLAP for port in x.ports]
        counts = step.steady(sample)
        counts[flapped] = True
        ports = which(counts & (sample.errors >= step.rules.every.link_errors.samples))
        rows, (errors, bits, span, at) = self.rows_for(ports), _part(sample, ports)
        self.errors[rows], self.bits[rows] = errors, bits
        self.since[rows], self.last[rows] = at - span, at
        self.samples[rows], self.is_final[rows] = step.rules.at(ports).link_errors.samples, True
        self.total[rows] = errors * self._is_counted(step, ports, errors)

    def _judge(self, step: Step) -> Iterator[Excess]:
        rule, measure = step.rules.at(self.port).link_errors, self._measure
        limits, ratios = step.readings.limits(measure.limit)[self.port], self.errors / self.bits
        notices = limits * (rule.notice_share if measure.limit == "symbol" else CLEAR_SHARE)
        near = which(((self.samples >= rule.samples) & (ratios > notices)) | self.warned)
        if not near.size:
            return
        # Without the worst sample, one burst and two stray errors cannot look like a rate.
        lower_bounds = poisson_lower(self.errors[near] - self.worst[near]) / self.bits[near]
        counter = step.readings.counters.get(measure.counter)
        for row, sure in zip(near.tolist(), lower_bounds.tolist(), strict=True):
            port, limit, ratio = self.port.item(row), limits.item(row), ratios.item(row)
            rules, is_final = step.rules.of(port), self.is_final.item(row)
            # One sample with only a few errors may be a single burst.
            is_proven = self.errors.item(row) >= rules.audit.errors or not is_final
            if self.warned.item(row):
                warns = ratio > limit * CLEAR_SHARE
            else:
                warns = sure > limit and is_proven
            self.warned[row] = warns
            if not (warns or sure > (notices.item(row) if measure.limit == "symbol" else limit)):
                continue
            since, last, samples = self.since.item(row), self.last.item(row), self.samples.item(row)
            apart = max((last - since) / samples, step.readings.spacing.item(port))
            is_blind = bool(counter and counter.saturated.item(port))
            yield Excess(
                warns=warns,
                over=ratio / limit if limit else np.inf,
                port=port,
                ratio=ratio,
                limit=limit,
                since=since,
                label=measure.label,
                # The sums fade slowly, but traffic suffers only while errors are still coming.
                ongoing=is_blind or step.now - last <= rules.link_errors.samples * apart,
                is_final=is_final,
                counted=self._count_text(row),
                evidence={
                    "measure": measure.counter,
                    "lower_bound": rounded(sure),
                    "samples_with_errors": 1 if is_final else samples,
                },
            )

    def _recurring(self, step: Step) -> Iterator[Excess]:
        label = self._measure.label
        for port, bursts in self._bursts.recurring.items():
            bits = step.readings.bit_rate.item(port) * (bursts.last - bursts.since)
            pattern = f"had bursts of {label} {bursts.text}, {bursts.total:,.0f} in all"
            evidence = {"errors": round(bursts.total), **bursts.evidence}
            yield self._pattern(step, port, bursts.total / bits, bursts.since, pattern, evidence)

    def _climbing(self, step: Step) -> Iterator[Excess]:
        for port, climb in list(self._growth.climbing.items()):
            (row,), (has_run,) = self.find(np.array([port]))
            ratio = float(self.errors[row] / max(self.bits[row], 1)) if has_run else 0
            share = step.rules.of(port).link_errors.notice_share
            notice = step.readings.limits("symbol")[port] * share
            if not has_run or self.warned[row] or ratio < notice * CLEAR_SHARE:
                self._growth.forget(np.array([port]))
                continue
            pattern = (
                f"had {self._count_text(row) or self._measure.label}, at a rate that climbs"
                f" tenfold in about {duration_text(climb.tenfold)}"
            )
            evidence = {"tenfold_minutes": round(climb.tenfold / MINUTE)}
            yield self._pattern(step, port, ratio, climb.since, pattern, evidence)

    def _pattern(
        self, step: Step, port: int, ratio: float, since: float, pattern: str, facts: _Evidence
    ) -> Excess:
        measure = self._measure
        limit = step.readings.limits(measure.limit).item(port)
        evidence = {"measure": measure.counter, **facts}
        excess = Excess(True, ratio / limit, port, ratio, limit, since, measure.label, evidence)
        return excess._replace(pattern=pattern)


def _part(sample: ErrorSample, rows: Indices) -> ErrorSample:
    return ErrorSample(sample.errors[rows], sample.bits[rows], sample.span[rows], sample.at[rows])
