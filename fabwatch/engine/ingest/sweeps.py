"""A fast path for small fabrics, where a step's time goes on the number of NumPy calls.

A sweep is a batch that has every port of the fabric, in index order. All its counters and gauges
were read at the same times, so the time since the last sample is worked out once, here. A counter
or gauge whose last samples all came from the previous sweep can then skip its per-port checks.
Any other batch takes the general path, which gives the same results.
"""

from typing import NamedTuple

import numpy as np

from fabwatch.engine.ingest.port_index import Selection
from fabwatch.util.arrays import Bools, Doubles, Floats, largest, smallest

BLOCK = 32768  # Rows whose working arrays fit in a core's cache.


class Sweep(NamedTuple):
    number: int
    previous: int  # The number of the source's sweep just before this one, or -1.
    at: Doubles  # When each port was read.
    span: Floats  # Seconds since the previous sweep, by port.
    max_span: float
    all_ports: Bools  # All true. It is kept to save an allocation.


class Sweeps:
    def __init__(self) -> None:
        self._latest: dict[str, Sweep] = {}  # By source.
        self._count = 0

    def match(
        self, source: str, rows: Selection, time: float | Doubles, ports: int
    ) -> Sweep | None:
        """Return the batch's timing if it is a sweep of all the `ports`, or else None."""
        before = self._latest.pop(source, None)
        if not (isinstance(rows, slice) and 0 < rows.stop - rows.start == ports <= BLOCK):
            return None
        self._count += 1
        at = np.empty(ports)
        at[:] = time
        if not before or len(before.at) != ports:
            before = Sweep(-1, -1, at, np.zeros(0, np.float32), 0, np.ones(ports, np.bool_))
        span = (at - before.at).astype(np.float32)
        previous = before.number if smallest(span) > 0 else -1
        sweep = Sweep(self._count, previous, at, span, largest(span), before.all_ports)
        self._latest[source] = sweep
        return sweep
