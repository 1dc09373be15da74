"""Every port's latest values and increments, as detectors read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fabwatch.engine.increments import GAP_INTERVALS, Change, CounterTrack
from fabwatch.engine.port_arrays import PortArrays, column
from fabwatch.engine.port_index import Selection
from fabwatch.model.arrays import Bools, Doubles, Floats
from fabwatch.model.batch import Batch, Source
from fabwatch.model.catalogue import split_lane
from fabwatch.model.rules import Rules
from fabwatch.model.wiring import Wiring

_ONLY_WHILE_UP = frozenset({"speed_gbps", "max_speed_gbps", "lanes"})
_STATE = _ONLY_WHILE_UP | {"up", "enabled"}
_STATE_LASTS = 20  # Intervals. A fabric's ports are asked once in six.
_FALL_ON_RESTART = ("tx_bytes", "rx_bytes", "rx_bits", "link_downs", "link_transitions")
_SOURCES_PER_RANK = 1 << 20


class GaugeTrack(PortArrays):
    value = column(np.float32, np.nan)  # The last one known.
    at = column(np.float64, -np.inf)
    span = column(np.float32, np.nan)  # NaN unless the latest step had a sample.

    def __init__(self, ports: int, interval: float) -> None:
        super().__init__(ports)
        self._interval = interval
        self.sampled = False

    @property
    def fresh(self) -> Bools:
        return ~np.isnan(self.span)

    def begin_step(self) -> None:
        if self.sampled:
            self.span.fill(np.nan)
            self.sampled = False

    def take(self, rows: Selection, values: Floats, time: float | Doubles) -> None:
        if not self.sampled:
            self.value = self.value.copy()  # The last snapshot holds the old one.
            self.sampled = True
        span = time - self.at[rows]
        span[np.isinf(span)] = self._interval
        fresh = ~np.isnan(values) & (span > 0)
        if fresh.all():
            self.value[rows], self.at[rows], self.span[rows] = values, time, span
            return
        ports = np.arange(self.size)[rows][fresh]
        self.value[ports], self.span[ports] = values[fresh], span[fresh]
        self.at[ports] = time if isinstance(time, float | int) else time[fresh]


@dataclass(frozen=True, slots=True)
class ErrorSample:
    """Errors among bits, for the ports that had a sample in this step. The others are NaN."""

    errors: Floats
    bits: Floats
    span: Floats
    at: Doubles


class Readings(PortArrays):
    heard = column(np.float64, -np.inf)  # When any counter of the port was last read.
    heard_every = column(np.float32, np.inf)
    reset_after = column(np.float64, -np.inf)  # Its counters last started again between...
    reset_by = column(np.float64, -np.inf)  # ...these two times.
    _raw_ber = column(np.float32, np.nan)  # The latest, whether printed or derived.

    wiring: Wiring

    def __init__(self, rules: Rules, interval: float) -> None:
        super().__init__()
        self._rules, self._interval = rules, interval
        self._sources: dict[Source, int] = {}
        self._parts_given: dict[Source, object] = {}
        self.parts: dict[int, str] = {}  # Replaced, never changed in place.
        self.counters: dict[str, CounterTrack] = {}
        self.gauges: dict[str, GaugeTrack] = {}

    def take(self, wiring: Wiring, batches: Sequence[tuple[Batch, Selection]]) -> None:
        """Begin a step with these batches."""
        self.wiring = wiring
        self.fit(len(wiring))
        tracks: list[CounterTrack | GaugeTrack] = [*self.counters.values(), *self.gauges.values()]
        for track in tracks:
            track.fit(self.size)
            track.begin_step()
        for derived in ("gbps", "load", "raw_ber"):
            vars(self).pop(derived, None)
        for batch, rows in batches:
            self._take_counters(batch, rows)
            if "up" in batch.gauges:
                self._gauge("up").take(rows, batch.gauges["up"], batch.time)
        for batch, rows in batches:
            self._take_gauges(batch, rows)
            if batch.parts and batch.parts is not self._parts_given.get(batch.source):
                self._parts_given[batch.source] = batch.parts
                given = zip(np.arange(self.size)[rows].tolist(), batch.parts, strict=True)
                self.parts = self.parts | {port: part for port, part in given if part}
        if sample := self.raw_ber.get(None):
            ratio = sample.errors / sample.bits
            self._raw_ber = np.where(np.isnan(ratio), self._raw_ber, ratio)

    def sampled(self, name: str) -> CounterTrack | None:
        """A counter, if any port had a sample of it in this step."""
        track = self.counters.get(name)
        return track if track and track.sampled else None

    def rate(self, name: str) -> Floats | None:
        track = self.sampled(name)
        return track.delta / track.span if track else None

    def latest(self, name: str) -> Floats:
        """A gauge's last known values."""
        if name == "raw_ber":
            return self._raw_ber
        track = self.gauges.get(name)
        return track.value if track else np.full(self.size, np.nan, np.float32)

    def current_gauges(self, now: float) -> dict[str, Floats]:
        """For readers, who must not take a silent port's last state for its present one."""
        gauges = {name: self.latest(name) for name in (*self.gauges, "raw_ber")}
        for name in _STATE & self.gauges.keys():
            stale = self.gauges[name].at < now - _STATE_LASTS * self._interval
            if stale.any():
                gauges[name] = np.where(stale, np.float32(np.nan), gauges[name])
        if up := self.gauges.get("up"):
            down = np.flatnonzero(gauges["up"] == 0)
            far = self.wiring.far[down]
            if (unreachable := far[up.at[far] < up.at[down]]).size:
                gauges["up"] = gauges["up"].copy()
                gauges["up"][unreachable] = 0
        return gauges

    def last_seen(self, port: int) -> float:
        """When any source last said anything about the port."""
        return float(max([self.heard[port], *(gauge.at[port] for gauge in self.gauges.values())]))

    def was_silent(self, port: int) -> bool:
        """Whether the port's last reset came after missed samples, as it does in a reboot."""
        return bool(self.reset_by[port] > self.reset_after[port] + GAP_INTERVALS * self._interval)

    @cached_property
    def gbps(self) -> Floats:
        """The speed as trained, by this end, the other or the plan."""
        own = self.latest("speed_gbps")
        if not np.isnan(own).any():
            return own
        known = np.where(np.isnan(own), own[self.wiring.far], own)
        return np.where(np.isnan(known), self.wiring.planned_gbps, known)

    def bit_rate(self) -> Floats:
        rate = self.gbps * np.float32(1e9)
        rate[np.isnan(rate)] = self._rules.link_errors.assumed_gbps * 1e9
        return rate

    @cached_property
    def load(self) -> Floats:
        """The share of its line rate that each port sent in this step, by either end's count."""
        sent, received = self.rate("tx_bytes"), self.rate("rx_bytes")
        if sent is None:
            sent = np.full(self.size, np.nan, np.float32)
        if received is not None and (unknown := np.isnan(sent)).any():
            sent = np.where(unknown & (self.wiring.peer >= 0), received[self.wiring.far], sent)
        load: Floats = np.minimum(sent * 8 / self.bit_rate(), np.float32(1))
        return load

    @cached_property
    def raw_ber(self) -> dict[int | None, ErrorSample]:
        """By lane, and under None for the whole port."""
        names = (split_lane(name) for name in (*self.counters, *self.gauges))
        lanes = {lane for value, lane in names if value in ("corrected_bits", "raw_ber")}
        samples = {}
        for lane in lanes:
            suffix = "" if lane is None else f"_lane{lane}"
            if sample := self.errors("corrected_bits" + suffix, "raw_ber" + suffix):
                samples[lane] = sample
        return samples

    def errors(self, counter_name: str, gauge_name: str = "") -> ErrorSample | None:
        """Errors from a counter or, for a port that lacks it, from a printed ratio."""
        counter, gauge = self.sampled(counter_name), self.gauges.get(gauge_name)
        gauge = gauge if gauge and gauge.sampled else None
        if not counter and not gauge:
            return None
        rate = self.bit_rate()
        if (measured := self.rate("rx_bits")) is not None:
            rate = np.where(measured > 0, measured, rate)
        if split_lane(counter_name)[1] is not None:
            rate /= np.nan_to_num(self.latest("lanes"), nan=4)
        if not gauge:
            assert counter
            return ErrorSample(counter.delta, rate * counter.span, counter.span, counter.at)
        errors, span, at = gauge.value * rate * gauge.span, gauge.span, gauge.at
        if known := self.counters.get(counter_name):
            use = (known.at > at - GAP_INTERVALS * self._interval) & ~known.saturated
            errors, span = np.where(use, known.delta, errors), np.where(use, known.span, span)
            at = np.where(use, known.at, at)
        return ErrorSample(errors, rate * span, span, at)

    def _take_counters(self, batch: Batch, rows: Selection) -> None:
        if not batch.counters:
            return
        source = self._sources.setdefault(
            batch.source, batch.source.rank * _SOURCES_PER_RANK + len(self._sources) + 1
        )
        answered = np.zeros(len(batch.ports), np.bool_)
        for name, counter in batch.with_derived(self._rules.congestion.wait_tick).items():
            if name not in self.counters:
                self.counters[name] = CounterTrack(self.size, self._interval)
            answered |= self.counters[name].take(rows, counter, batch.time, source)
        heard = self.heard[rows]
        now_heard = np.where(answered, np.maximum(batch.time, heard), heard)
        for name in _FALL_ON_RESTART:
            if name in batch.counters:
                fell = (self.counters[name].change[rows] == Change.RESET) & (now_heard > heard)
                if fell.any():
                    ports = np.arange(self.size)[rows][fell]
                    self.reset_after[ports], self.reset_by[ports] = heard[fell], now_heard[fell]
        later = now_heard > heard
        self.heard_every[rows] = np.where(later, batch.time - heard, self.heard_every[rows])
        self.heard[rows] = now_heard

    def _take_gauges(self, batch: Batch, rows: Selection) -> None:
        for name, values in batch.gauges.items():
            if name in _ONLY_WHILE_UP:  # A down port's speed and width mean nothing.
                meaningless = (self.latest("up")[rows] == 0) | (values <= 0)
                values = np.where(meaningless, np.float32(np.nan), values)
            if name != "up":
                self._gauge(name).take(rows, values, batch.time)

    def _gauge(self, name: str) -> GaugeTrack:
        if name not in self.gauges:
            self.gauges[name] = GaugeTrack(self.size, self._interval)
        return self.gauges[name]
