"""Finds the values of gauges that cannot be true."""

from functools import lru_cache

import numpy as np

from fabwatch.model.catalogue import split_lane
from fabwatch.util.arrays import Floats, Indices, largest, smallest, which

DARK_DBM = -30.0
LIGHT = ("rx_power_dbm", "tx_power_dbm")

_NONE: Indices = np.zeros(0, np.intp)
_RANGES = {
    "raw_ber": (0, 0.5),  # A coin toss does no worse.
    "effective_ber": (0, 0.5),
    "rx_power_dbm": (-np.inf, 30),  # One watt.
    "tx_power_dbm": (-np.inf, 30),
    "lanes": (-np.inf, 64),
}
_COLDEST = -60


@lru_cache(1024)
def range_of(name: str, max_celsius: float) -> tuple[float, float] | None:
    value = split_lane(name)[0]
    return (_COLDEST, max_celsius) if value == "temperature_celsius" else _RANGES.get(value)


def outside(values: Floats, low: float, high: float) -> Indices:
    if largest(values) <= high and (low == -np.inf or smallest(values) >= low):
        return _NONE
    return which((values < low) | (values > high))
