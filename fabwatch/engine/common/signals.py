"""Smooths the counters that are normal in themselves: pause frames, ECN marks and CNPs."""

from functools import cached_property

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.common.statistics import smooth
from fabwatch.engine.ingest.counters import GAP_INTERVALS, CounterTrack
from fabwatch.engine.ingest.readings import LOAD_SMOOTHING, Readings
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import Floats, anywhere, smallest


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
        self, on_switch: PacketRates | None = None, on_host: PacketRates | None = None
    ) -> None:
        super().__init__()
        self._on_switch, self._on_host = on_switch, on_host

    def update(self, now: float, readings: Readings, track: CounterTrack) -> None:
        self._readings = readings
        vars(self).pop("share", None)
        self.add(now, readings, track)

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
