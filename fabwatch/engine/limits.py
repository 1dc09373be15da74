"""The error limits that apply to each port."""

import numpy as np

from fabwatch.engine.readings import Readings
from fabwatch.model.arrays import Floats, Indices
from fabwatch.model.rules import Rules
from fabwatch.model.topology import Medium
from fabwatch.model.wiring import Wiring

_PAM4_FROM = 200


def limits(rules: Rules, readings: Readings, measure: str, ports: Indices) -> Floats:
    return error_limits(
        rules, readings.wiring, readings.gbps, readings.latest("lanes"), measure, ports
    )


def error_limits(
    rules: Rules, wiring: Wiring, gbps: Floats, lanes: Floats, measure: str, ports: Indices
) -> Floats:
    """For "raw", "effective" or "symbol". What is unknown gets the most lenient limit."""
    media = {medium: mask[ports] for medium, mask in wiring.has_medium.items()}
    lane_gbps = gbps[ports] / lanes[ports]
    result = np.zeros(len(ports), np.float32)
    unknown = np.isnan(lane_gbps)
    for technology in sorted(rules.technology.values(), key=lambda each: each.lane_gbps):
        if measure == "raw":
            limit = np.where(media[Medium.COPPER], technology.raw_copper, technology.raw_optical)
        else:
            limit = np.full(len(ports), getattr(technology, measure))
        result = np.where(lane_gbps >= technology.lane_gbps, limit, result)
        # A port of 200 Gb/s or more has no slow lanes, however many it has.
        could_be = unknown & ~((gbps[ports] >= _PAM4_FROM) & (technology.lane_gbps == 0))
        result = np.where(could_be, np.maximum(result, limit), result)
    if measure == "raw":
        result[media[Medium.COHERENT]] = rules.coherent.raw
    return result.astype(np.float32)


def strictest_raw(rules: Rules) -> float:
    return min(min(each.raw_copper, each.raw_optical) for each in rules.technology.values())
