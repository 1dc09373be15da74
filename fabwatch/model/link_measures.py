"""The measures of each link that are stored day by day, for the risk model to learn from."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fabwatch.util.arrays import Floats, Indices


class Scale(NamedTuple):
    """How a measure fits in one byte. It is stored, so it must not change."""

    lowest: float
    step: float


# Averages over some hours. Each is that of the link's worse end, unless it is named as the better.
# A change at the better end would not show in the worse end's value.
LEVELS = {
    "log_ber": Scale(-13, 0.05),
    "better_log_ber": Scale(-13, 0.05),
    "fec_tail": Scale(0, 0.25),  # The most wrong symbols in a codeword, in five minutes.
    "rx_dbm": Scale(-18, 0.1),
    "better_rx_dbm": Scale(-18, 0.1),
    "celsius": Scale(0, 0.5),
}
COUNTS = {"bounces": Scale(0, 1), "retrainings": Scale(0, 1)}  # In the day.
MEASURES = LEVELS | COUNTS


def of_links(
    by_port: Mapping[str, Floats], near: Indices, far: Indices
) -> Iterator[tuple[str, Floats]]:
    """Yield the measures of some links, from those of their ends."""
    for name, values in by_port.items():
        worse, better = (np.fmin, np.maximum) if name == "rx_dbm" else (np.fmax, np.minimum)
        ends = values[near], values[far]
        yield name, worse(*ends)
        if f"better_{name}" in LEVELS:
            yield f"better_{name}", better(*ends)
