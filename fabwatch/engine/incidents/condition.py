"""Measures how well a port works, to compare it before and after someone has worked on it."""

import math
from typing import NamedTuple

from fabwatch.engine.detectors.degraded import SAME_SPEED
from fabwatch.engine.ingest.optical_levels import RX
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.kinds import Kind
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import Indices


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
