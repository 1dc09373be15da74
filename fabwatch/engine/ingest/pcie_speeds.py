"""Keeps an idle GPU's PCIe link at the speed that it last had under load.

An idle GPU lowers its PCIe generation, and its source reports the speed that it could have.
"""

from collections.abc import Mapping

import numpy as np

from fabwatch.model.catalogue import PCIE_LANE_GBPS
from fabwatch.util.arrays import Bools, Floats

_LANE_GBPS = np.array([np.nan, *PCIE_LANE_GBPS.values(), np.nan])  # By generation.


def speeds_under_load(
    gauges: Mapping[str, Floats], last_gbps: Floats, last_lanes: Floats, renewed: Bools
) -> Floats:
    """Return a batch's speeds. A link that was `renewed` has no last speed to keep."""
    reported, lanes = gauges["speed_gbps"], gauges["lanes"]
    generation = np.fmin(gauges["pcie_generation"], len(_LANE_GBPS) - 1).astype(np.intp)
    current = lanes * _LANE_GBPS.take(generation, mode="clip")
    last = lanes * last_gbps / last_lanes
    is_idle = (reported > current) & (last < reported) & ~renewed
    return np.where(is_idle, np.maximum(last, current), reported).astype(np.float32)
