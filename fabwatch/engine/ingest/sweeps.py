"""The usual batch of a small fabric: every port, and nothing out of the ordinary."""

from typing import NamedTuple

import numpy as np

from fabwatch.engine.ingest.port_index import Selection
from fabwatch.util.arrays import Bools, Doubles, Floats, largest, smallest

BLOCK = 32768  # Rows whose working arrays fit in a core's cache.


class Sweep(NamedTuple):
    """Its columns share their timing, so that is worked out once.

    A column that the sweep numbered `previous` filled has nothing to check but its values.
    """

    number: int
    previous: int
    at: Doubles
    span: Floats
    max_span: float
    all_ports: Bools


class Sweeps:
    def __init__(self) -> None:
        self._latest: dict[str, Sweep] = {}  # By source.
        self._count = 0

    def match(
        self, source: str, rows: Selection, time: float | Doubles, ports: int
    ) -> Sweep | None:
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
