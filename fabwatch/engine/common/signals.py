"""Smooths the counters that are normal in themselves: pause frames, ECN marks and CNPs."""

from functools import cached_property

import numpy as np

from fabwatch.engine.common.peers import CLASSES, by_class, peer_classes
from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.common.statistics import smooth
from fabwatch.engine.ingest.counters import GAP_INTERVALS, CounterTrack
from fabwatch.engine.ingest.readings import LOAD_SMOOTHING, Readings
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Floats, anywhere, smallest, which


class SmoothedRate(PortArrays):
    """One counter's rate per second. It is NaN where the counter is unknown, stuck or overdue."""

    rate = column(np.float32, np.nan)

    def add(self, now: float, readings: Readings, track: CounterTrack) -> None:
        self.fit(readings.size)
        if track.sampled:
            smooth(self.rate, track.delta / track.span, track.span, LOAD_SMOOTHING)
        if smallest(track.at) < now - GAP_INTERVALS * smallest(readings.spacing):
            self.rate[now - track.at > GAP_INTERVALS * readings.spacing] = np.nan
        if anywhere(track.saturated):
            self.rate[track.saturated] = np.nan


class PacketRates(SmoothedRate):
    """The packets a second that each port sends or receives."""

    def __init__(self, rules: Rules, direction: str) -> None:
        super().__init__()
        self._direction, self._packet_bytes = direction, rules.impact.packet_bytes

    def update(self, now: float, readings: Readings) -> None:
        self.fit(readings.size)
        if track := readings.counters.get(f"{self._direction}_packets"):
            self.add(now, readings, track)

    def or_from_bytes(self, readings: Readings) -> Floats:
        """Return the rates, estimated from the load where packets are not counted."""
        sent = readings.smooth_load * readings.bit_rate / np.float32(8 * self._packet_bytes)
        estimate = sent if self._direction == "tx" else sent[readings.wiring.far]
        return np.where(np.isnan(self.rate), estimate, self.rate)


class Signal(SmoothedRate):
    """A counter whose rate is no fault, but may show where traffic backs up.

    `on_switch` and `on_host` are the packets that it is a share of, at each sort of port.
    """

    _readings: Readings

    def __init__(
        self,
        rules: Rules,
        floor: float,
        on_switch: PacketRates | None = None,
        on_host: PacketRates | None = None,
    ) -> None:
        super().__init__()
        self._rules, self._floor = rules, floor
        self._on_switch, self._on_host = on_switch, on_host
        self._usual = np.full(CLASSES, np.nan)  # By class: the busy ports' median.
        self._learnt_at = -np.inf

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._usual = np.array(codec.value("usual", list[float], self._usual.tolist()))

    def update(self, now: float, readings: Readings, track: CounterTrack) -> None:
        self._readings = readings
        vars(self).pop("share", None)
        vars(self).pop("unusual", None)
        self.add(now, readings, track)
        if track.sampled and not 0 <= now - self._learnt_at < self._rules.rates.window:
            self._learn(min(abs(now - self._learnt_at), self._rules.rates.learn_for))
            self._learnt_at = now

    @cached_property
    def share(self) -> Floats:
        """The count per packet, or NaN."""
        readings = self._readings
        if not (self._on_switch and self._on_host):
            return np.full(self.size, np.nan, np.float32)
        packets = self._on_switch.or_from_bytes(readings)
        if self._on_host is not self._on_switch:
            on_host = self._on_host.or_from_bytes(readings)
            packets = np.where(readings.wiring.on_host, on_host, packets)
        share: Floats = np.minimum(self.rate / np.maximum(packets, 1), 1)
        return share

    @cached_property
    def unusual(self) -> Bools:
        """The ports whose rate is over the floor, and far above what their peers usually count."""
        unusual: Bools = self.rate > self._floor
        if (ports := which(unusual)).size:
            usual = self._usual[peer_classes(self._readings.wiring)[ports]]
            unusual[ports[self.rate[ports] < self._rules.rates.times_usual * usual]] = False
        return unusual

    def _learn(self, seconds: float) -> None:
        """Follow the peers' median: up slowly, so that a rise on all of them stands out."""
        readings, rule = self._readings, self._rules.rates
        busy = which(~(readings.smooth_load <= self._rules.impact.busy) & ~np.isnan(self.rate))
        for each, ports in by_class(readings.wiring, busy, rule.peers):
            rates, usual = np.sort(self.rate[ports]), self._usual.item(each)
            median = rates.item((len(rates) - 1) // 2)
            lag = 4 * rule.memory if median > usual else rule.learn_for
            moved = usual + (median - usual) * seconds / max(seconds + lag, 1)
            self._usual[each] = median if np.isnan(usual) else moved
