"""Builds a batch from one capture, filling in the zeros that its tool leaves out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fabwatch.model.batch import MISSING, Batch, Counter, Source
from fabwatch.model.topology import Port
from fabwatch.offline.captures.given import Saved
from fabwatch.offline.inspection.contents import Contents
from fabwatch.util.arrays import Bools, Indices


def as_batch(saved: Saved, source: Source, ever_listed: Iterable[Port]) -> Batch:
    """Build a capture's batch. `ever_listed` are the ports in any capture by the same tool."""
    batch = saved.contents.values or Batch(source, (), saved.time)
    # Port 0 is a switch's own, and has no link.
    own = {port: row for row, port in enumerate(batch.ports) if port.number != 0}
    ports = tuple(ever_listed if saved.contents.zeros else own)
    rows = np.array([own.get(port, -1) for port in ports], np.intp)
    counters = {name: _rows_of(counter, rows) for name, counter in batch.counters.items()}
    _fill_zeros(counters, saved.contents, ports, rows >= 0)
    gauges = {name: np.append(x, np.float32(np.nan))[rows] for name, x in batch.gauges.items()}
    details = {at: batch.details[x] for at, x in enumerate(rows.tolist()) if x in batch.details}
    return Batch(source, ports, saved.time, counters, gauges, details=details)


def _rows_of(counter: Counter, rows: Indices) -> Counter:
    """Select rows of a counter. Row -1 gives an unknown value."""
    ceiling = np.broadcast_to(np.asarray(counter.ceiling, np.uint64), counter.raw.shape)
    raw, ceiling = (np.append(each, MISSING)[rows] for each in (counter.raw, ceiling))
    return Counter(raw, counter.scale, ceiling)


def _fill_zeros(
    counters: dict[str, Counter], contents: Contents, ports: Sequence[Port], listed: Bools
) -> None:
    """Set to zero the counters that the tool omits when they are zero."""
    if not (zeros := contents.zeros):
        return
    nodes = {port.node for port in contents.ports}
    vouched = listed | np.array(
        [(zeros.everywhere or x.node in nodes) and not _among(x, zeros.failed) for x in ports],
        np.bool_,
    )
    for spelling in zeros.counters:
        counter = counters.get(spelling.value) or Counter(np.full(len(ports), MISSING))
        counters[spelling.value] = replace(
            counter, raw=np.where(vouched & (counter.raw == MISSING), np.uint64(0), counter.raw)
        )


def _among(port: Port, names: Sequence[str]) -> bool:
    """Tell whether a port's node is named, allowing for the GUID that a duplicate name gets."""
    return port.node in names or port.node.rpartition("-")[0] in names
