"""Checks whether a link has recovered: whether it is read, is up, and works as well as before."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fabwatch.engine.detectors.slow_links import SAME_SPEED
from fabwatch.engine.ingest.counters import GAP_INTERVALS, CounterTrack
from fabwatch.engine.ingest.gauges import GaugeTrack
from fabwatch.engine.ingest.optical_levels import RX
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import Indices
from fabwatch.util.units import iso_time

_LOGGED = ("up", "enabled")  # All that a log of events gives.
_GAUGE_MAX_AGE = 20  # Intervals, for a port that has no counters to show its period.


class Condition(NamedTuple):
    """A port's speed, raw BER and received light. NaN is unknown."""

    gbps: float = math.nan
    raw_ber: float = math.nan
    rx_dbm: float = math.nan


def conditions(readings: Readings, ports: Indices) -> dict[int, Condition]:
    columns = readings.working_gbps, readings.latest("raw_ber"), readings.latest(RX)
    rows = zip(*(each[ports].tolist() for each in columns), strict=True)
    return dict(zip(ports.tolist(), map(Condition._make, rows), strict=True))


def worsening(rules: Rules, before: Condition, now: Condition) -> tuple[Kind, str] | None:
    """Say how a link that is up has got worse, if it has. Unknown values are not compared."""
    if now.gbps == 0:
        return None
    if now.gbps < before.gbps * SAME_SPEED:
        return Kind.DEGRADED, f"runs at {now.gbps:g} of {before.gbps:g} Gb/s"
    if now.rx_dbm <= before.rx_dbm - rules.optics.fade_db:
        return Kind.OPTICS, f"receives {now.rx_dbm:.1f} dBm, and used to get {before.rx_dbm:.1f}"
    if now.raw_ber >= max(before.raw_ber, rules.ber_drift.floor) * 10**rules.ber_drift.rise_decades:
        return Kind.BER_DRIFT, f"has a raw BER of {now.raw_ber:.1e}, and had {before.raw_ber:.1e}"
    return None


class Visibility:
    """Finds why a link may hide a fault. Each `why_*` returns a clause, or None if all is well."""

    def __init__(self, now: float, interval: float, readings: Readings) -> None:
        self._now, self._interval, self._readings = now, interval, readings
        self.wiring, self.rules = readings.wiring, readings.rules

    def last_seen(self, port: int) -> float:
        gauges = self._readings.gauges.values()
        return float(max([self._readings.heard.item(port), *(x.at.item(port) for x in gauges)]))

    def is_seen(self, port: int) -> bool:
        """Whether the port is being read at its usual pace."""
        readings = self._readings
        if (heard := readings.heard.item(port)) > -math.inf:
            every = readings.heard_every.item(port)
            usual = max(every if every < math.inf else 0, self._interval)
            oldest = self._now - GAP_INTERVALS * usual
            return heard >= oldest or self.last_seen(port) >= oldest
        given = [name for name, x in readings.gauges.items() if x.at.item(port) > -math.inf]
        if given and all(name in _LOGGED for name in given):
            return True  # A log is silent until something changes.
        return self.last_seen(port) >= self._now - _GAUGE_MAX_AGE * self._interval

    def is_older(self, port: int, time: float) -> bool:
        """Whether the port is polled, and was last read before then."""
        return self._readings.heard.item(port) > -math.inf and self.last_seen(port) < time

    def is_gone(self, port: int, forget_after: float) -> bool:
        """Whether the port was replaced, excluded or ignored, or has been unread for that long."""
        current = self.wiring.current[port] and not self._readings.are_ignored((port,))
        current = current and not self._readings.rules.ignores((port,))
        return not (current and self._readings.seen_since(port, self._now - forget_after))

    def why_unseen(self, ends: Sequence[int]) -> str | None:
        """Check that at least one of these ends of a link is being read."""
        if any(map(self.is_seen, ends)):
            return None
        wiring, last = self.wiring, max(map(self.last_seen, ends))
        name = wiring.ports[ends[0]] if len(ends) == 1 else wiring.link_name(ends[0])
        if last == -math.inf:
            return f"{name} has never been read"
        return f"{name} has not been read since {iso_time(round(last))}"

    def why_stale(self, port: int, since: float) -> str | None:
        """Check that light and BER were read since then. They are read less often than state."""
        readings = self._readings
        measures: dict[str, list[GaugeTrack | CounterTrack | None]] = {
            "light": [readings.gauges.get(RX)],
            "raw BER": [readings.gauges.get("raw_ber"), readings.counters.get("corrected_bits")],
        }
        for measure, tracks in measures.items():
            read = max((x.at.item(port) for x in tracks if x), default=-math.inf)
            if -math.inf < read < since:
                name = self.wiring.ports[port]
                return f"the {measure} of {name} has not been read since {iso_time(round(read))}"
        return None

    def why_not_up(self, port: int) -> str | None:
        readings, ends = self._readings, list(self.wiring.ends(port))
        if port in readings.isolated:
            state = "isolated"
        elif (readings.latest("enabled")[ends] == 0).any():
            state = "disabled"
        elif readings.working_gbps[port] > 0:
            return None
        else:
            state = "trained but not Active" if readings.not_down[ends].all() else "down"
        return f"{self.wiring.link_name(port)} is {state}"

    def why_untestable(self, port: int, counts_downs: bool = False) -> str | None:
        """Check that a link is read and up and, with `counts_downs`, that it counts downs."""
        readings, ends = self._readings, self.wiring.ends(port)
        if reason := self.why_unseen(ends) or self.why_not_up(port):
            return reason
        downs = readings.counters.get("link_downs")
        if counts_downs and downs and all(downs.saturated[x] for x in ends if self.is_seen(x)):
            return f"{self.wiring.link_name(port)} has a full counter of link downs"
        return None
