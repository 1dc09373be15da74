"""The columns of history, and how rows in memory are sorted, merged and downsampled."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fabwatch.model.catalogue import CHARTED
from fabwatch.util.arrays import Bools, Indices
from fabwatch.util.arrow import to_arrow, to_numpy
from fabwatch.util.units import DAY, HOUR, MINUTE

# A row holds each counter's increment, from its own `since` to the row's time.
COUNTERS = tuple(CHARTED)
# These move in every sample, so they hardly compress.
NOISY_COUNTERS = tuple(name for name, each in CHARTED.items() if each.unit)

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
    """One grade of history. A port with an incident is kept at the next finer grade."""

    name: str
    seconds: float  # 0: every sample.
    share: float  # Of the budget, once that is tight.


GRADES = (
    Resolution("full", 0, 0.5),
    Resolution("5m", 5 * MINUTE, 0.2),
    Resolution("1h", HOUR, 0.15),
    Resolution("1d", DAY, 0.15),
)


# Times are in seconds, and unknown is NaN. A column of which nothing is known may be left out.
Columns = dict[str, NDArray[Any]]


def unknown(name: str, rows: int) -> NDArray[Any]:
    return np.full(rows, np.nan, np.float64 if name in TIMES else np.float32)


def locate(identities: pa.Array, identity: str) -> slice:
    """Find a port's rows among sorted identities."""
    first = bisect_left(identities, identity, key=pa.StringScalar.as_py)
    return slice(first, bisect_right(identities, identity, first, key=pa.StringScalar.as_py))


def join(parts: Sequence[Columns]) -> Columns:
    return {
        name: np.concatenate(
            [part[name] if name in part else unknown(name, len(part["time"])) for part in parts]
        )
        for name in dict.fromkeys(name for part in parts for name in part)
    }


@dataclass(frozen=True, slots=True)
class Rows:
    identities: pa.Array
    names: pa.Array
    columns: Columns

    def __len__(self) -> int:
        return len(self.identities)

    def __getitem__(self, rows: slice) -> "Rows":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Rows(self.identities[rows], self.names[rows], columns)

    @classmethod
    def concatenate(cls, parts: Sequence["Rows"]) -> "Rows":
        return cls(
            pa.concat_arrays([part.identities for part in parts]),
            pa.concat_arrays([part.names for part in parts]),
            join([part.columns for part in parts]),
        )

    def labelled(self, rows: Indices, columns: Columns) -> "Rows":
        """Build rows from these columns, with the ports at these indices."""
        chosen = to_arrow(rows)
        return Rows(self.identities.take(chosen), self.names.take(chosen), columns)

    def sorted(self) -> "Rows":
        coded = self.identities.dictionary_encode()
        rank = to_numpy(pc.sort_indices(coded.dictionary), np.intp).argsort()
        order = np.lexsort((self.columns["time"], rank[to_numpy(coded.indices, np.int32)]))
        return self.labelled(order, {name: x[order] for name, x in self.columns.items()})

    def downsampled(self, grade: int) -> "Rows":
        if not grade:
            return self
        incident = self.columns["incident"]
        width = np.where(incident, GRADES[grade - 1].seconds, GRADES[grade].seconds)
        bucket = self.columns["time"] // np.maximum(width, 0.001)
        begins: Bools = np.ones(len(self), np.bool_)
        begins[1:] = (bucket[1:] != bucket[:-1]) | (incident[1:] != incident[:-1])
        if len(self) > 1:
            new_port = pc.not_equal(self.identities[1:], self.identities[:-1])
            begins[1:] |= to_numpy(new_port, np.bool_)
        firsts = np.flatnonzero(begins)
        if len(firsts) == len(self):
            return self
        columns = {name: _combine(name, x, firsts) for name, x in self.columns.items()}
        return self.labelled(firsts, columns)


def _combine(name: str, values: NDArray[Any], firsts: Indices) -> NDArray[Any]:
    if name == "incident":
        return values[firsts]
    if choose := GAUGES.get(name) or TIMES.get(name):
        return choose.reduceat(values, firsts)
    missing = np.isnan(values)
    sums = np.add.reduceat(np.where(missing, 0, values), firsts, dtype=np.float64)
    return np.where(np.logical_and.reduceat(missing, firsts), np.nan, sums).astype(np.float32)


def merge(streams: Iterable[Iterator[Rows]]) -> Iterator[Rows]:
    """Merge sorted streams, holding one block of each. No block may split a port's rows."""
    heads = {stream: head for stream in streams if (head := next(stream, None))}
    while heads:
        last = min(head.identities[-1].as_py() for head in heads.values())
        parts = []
        for stream, head in list(heads.items()):
            if cut := locate(head.identities, last).stop:
                parts.append(head[:cut])
                if rest := head[cut:] or next(stream, None):
                    heads[stream] = rest
                else:
                    del heads[stream]
        yield Rows.concatenate(parts).sorted() if len(parts) > 1 else parts[0]


def regroup(blocks: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Yield blocks of about this size, without splitting a port's rows."""
    held: list[Rows] = []
    for block in blocks:
        held.append(block)
        if sum(map(len, held)) >= size:
            rows = Rows.concatenate(held)
            while len(rows) >= size:
                cut = locate(rows.identities, rows.identities[size - 1].as_py()).stop
                yield rows[:cut]
                rows = rows[cut:]
            held = [rows] if rows else []
    if held:
        yield Rows.concatenate(held)
