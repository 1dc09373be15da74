"""One sweep's worth of a trace's rows, as batches."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fabwatch.model.batch import MISSING, Batch, Counter, Source
from fabwatch.model.topology import Details, Port
from fabwatch.model.trace import Trace
from fabwatch.util.arrays import Bools, Doubles, anywhere

_SOURCE = Source("trace")

# Value names, each with the rows that hold it.
_Held = dict[str, Bools | slice]


def repeats_at(rows: Trace) -> float:
    """Find the first time at which any port has a later second sample of a value."""
    soonest = math.inf
    if rows.time[0] < rows.time[-1] and _has_a_port_twice(rows):
        first = np.empty(rows.port.max() + 1)
        for known, _ in rows.names_by_rows():
            port, time = rows.port[known], rows.time[known]
            first[port[::-1]] = time[::-1]
            soonest = time[time > first[port]].min(initial=soonest)
    return soonest


def batches(
    rows: Trace, ports: tuple[Port, ...], details: Mapping[int, Details]
) -> Iterator[Batch]:
    if len(rows.port) == len(ports) and not anywhere(rows.port[1:] <= rows.port[:-1]):
        names = rows.names()
        counters = {name: each for name, each in rows.counters.items() if name in names}
        gauges = {name: each for name, each in rows.gauges.items() if name in names}
        yield Batch(_SOURCE, ports, rows.time, counters, gauges, details=details)
        return

    def by_port(values: Any, which: Bools | slice, unknown: Any) -> Any:
        column = np.full(len(ports), unknown, values.dtype)
        column[rows.port[which]] = values[which]
        return column

    groups = _read_together(rows, len(ports)) if _has_a_port_twice(rows) else None
    if not groups:
        time = by_port(rows.time, slice(None), rows.time[-1])
        groups = [(time, dict.fromkeys(rows.names(), slice(None)))]
    for time, held in groups:
        counters, gauges = {}, {}
        for name, which in held.items():
            if x := rows.counters.get(name):
                counters[name] = Counter(by_port(x.raw, which, MISSING), x.scale, x.ceiling)
            else:
                gauges[name] = by_port(rows.gauges[name], which, np.nan)
        yield Batch(_SOURCE, ports, time, counters, gauges, details=details)


def _has_a_port_twice(rows: Trace) -> bool:
    return bool(np.bincount(rows.port).max() > 1)


def _read_together(rows: Trace, ports: int) -> list[tuple[Doubles, _Held]]:
    """Group values by their sample times, since a batch has only one time for each port."""
    groups: list[tuple[Doubles, _Held]] = []
    for known, names in rows.names_by_rows():
        time = np.full(ports, np.nan)
        time[rows.port[known]] = rows.time[known]
        for shared, held in groups:
            if not (abs(shared - time) > 0).any():
                np.fmax(shared, time, out=shared)
                held |= dict.fromkeys(names, known)
                break
        else:
            groups.append((time, dict.fromkeys(names, known)))
    return [(np.nan_to_num(time, nan=np.nanmax(time)), held) for time, held in groups]
