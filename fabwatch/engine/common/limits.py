"""The error limits that apply to each port."""

import numpy as np

from fabwatch.model.rules import Rules
from fabwatch.model.rules.by_link import LinkRules
from fabwatch.model.topology import Medium
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Floats, Indices

_PAM4_FROM = 200


def error_limits(
    rules: LinkRules,
    wiring: Wiring,
    gbps: Floats,
    lanes: Floats,
    measure: str,
    ports: Indices | slice = slice(None),
) -> Floats:
    """Return the "raw", "effective" or "symbol" BER limits, the most lenient where in doubt."""
    limits, every = np.empty_like(gbps[ports], np.float32), np.arange(len(wiring))[ports]
    for own, chosen in rules.split(ports):
        limits[chosen] = _limits(own, wiring, gbps, lanes, measure, every[chosen])
    return limits


def _limits(
    rules: Rules, wiring: Wiring, gbps: Floats, lanes: Floats, measure: str, ports: Indices
) -> Floats:
    known = sorted(rules.technology.values(), key=lambda each: each.lane_gbps)
    speeds = gbps[ports]
    lane_gbps = speeds / lanes[ports]
    row = np.array([each.lane_gbps for each in known], np.float32).searchsorted(lane_gbps, "right")
    # A port of 200 Gb/s or more has no slow lanes, however many it has.
    unknown = np.isnan(lane_gbps)
    row[unknown] += 1 + (speeds[unknown] >= _PAM4_FROM)

    def by_row(limit: str) -> Floats:
        """Look up a table: too slow; each technology; lanes unknown; the same on a fast port."""
        own = [getattr(each, limit) or each.effective for each in known]
        fast = [x for x, each in zip(own, known, strict=True) if each.lane_gbps]
        return np.array([0, *own, max(own, default=0), max(fast, default=0)], np.float32)[row]

    if measure == "effective":
        return np.where(wiring.is_ethernet[ports], by_row("effective_ethernet"), by_row(measure))
    if measure != "raw":
        return by_row(measure)
    on_copper = wiring.has_medium[Medium.COPPER][ports]
    result = np.where(on_copper, by_row("raw_copper"), by_row("raw_optical"))
    result[wiring.has_medium[Medium.COHERENT][ports]] = rules.coherent.raw
    return result
