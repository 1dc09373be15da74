"""What a row of history holds, and how rows combine into a coarser one."""

from typing import NamedTuple

import numpy as np

from fabwatch.util.units import DAY, HOUR, MINUTE

# A row holds each counter's increment, from its own `since` to the row's time.
COUNTERS = (
    "tx_bytes",
    "rx_bytes",
    "tx_stall_seconds",
    "link_downs",
    "link_transitions",
    "symbol_errors",
    "rx_errors",
    "uncorrected_codewords",
)

# A row holds each gauge's worst value.
GAUGES: dict[str, np.ufunc] = {
    "up": np.fmin,
    "speed_gbps": np.fmin,
    "raw_ber": np.fmax,
    "effective_ber": np.fmax,
    "rx_power_dbm": np.fmin,
    "tx_power_dbm": np.fmin,
    "temperature_celsius": np.fmax,
}


def since(counter: str) -> str:
    return f"{counter}_since"


TIMES: dict[str, np.ufunc] = {"time": np.fmax, "since": np.fmin}
TIMES |= {since(name): np.fmin for name in COUNTERS}


class Resolution(NamedTuple):
    """A resolution. Ports with an incident keep that of the grade before."""

    name: str
    seconds: float  # 0: every sample.
    share: float  # Of the budget, once that is tight.


GRADES = (
    Resolution("full", 0, 0.5),
    Resolution("5m", 5 * MINUTE, 0.2),
    Resolution("1h", HOUR, 0.15),
    Resolution("1d", DAY, 0.15),
)
