"""One source's reading of many ports, as columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from fabwatch.model.address_table import NO_ADDRESSES, Address, AddressTable
from fabwatch.model.catalogue import FEC_BINS, CounterAlias
from fabwatch.model.log_line import LogLine
from fabwatch.model.routes import Dump, Routes
from fabwatch.model.subnet import Manager
from fabwatch.model.topology import NO_DETAILS, Details, Port, Topology
from fabwatch.util.arrays import Counts, Doubles, Floats, Indices

# No 64-bit counter ever gets this far, and devices themselves use all ones for "unsupported".
MISSING = np.uint64(2**64 - 1)


@dataclass(frozen=True, slots=True)
class Counter:
    """Running totals exactly as the device gave them, so that they subtract exactly."""

    raw: Counts
    scale: float = 1  # From the device's unit to the catalogue's.
    # Where the counter sticks, per port if widths differ. A value above it shows a wider counter.
    ceiling: int | Counts = int(MISSING)

    def part(self, rows: Indices) -> "Counter":
        ceiling = self.ceiling[rows] if isinstance(self.ceiling, np.ndarray) else self.ceiling
        return Counter(self.raw[rows], self.scale, ceiling)


@dataclass(slots=True)
class Row:
    """One port's values, for sources that have only a few ports."""

    port: Port
    counters: dict[str, tuple[int, CounterAlias]] = field(default_factory=dict)
    gauges: dict[str, float] = field(default_factory=dict)
    details: Details = NO_DETAILS
    addresses: Sequence[Address] = ()

    def count(self, alias: CounterAlias, raw: int) -> None:
        if 0 <= raw < int(MISSING):
            self.counters[alias.value] = raw, alias


class SourceInfo(NamedTuple):
    name: str
    rank: int = 0  # Where two sources see one counter, the lower rank is used.
    final: bool = False  # No more samples are coming, as with saved output, so nothing waits.


@dataclass(frozen=True, slots=True)
class Batch:
    """Columns in the order of `ports`. An unknown counter is MISSING, and an unknown gauge NaN.

    A large source passes the same `ports` object every time, so that its lookup is cached.
    """

    source: SourceInfo
    ports: tuple[Port, ...]
    time: float | Doubles
    counters: Mapping[str, Counter] = field(default_factory=dict)
    gauges: Mapping[str, Floats] = field(default_factory=dict)
    topology: Topology | None = None  # The cabling, from a source that can see it.
    details: Mapping[int, Details] = field(default_factory=dict)  # By row, for those with any.
    routes: Routes | None = None
    managers: tuple[Manager, ...] | None = None  # The subnet managers that answer, if it asked.
    is_last: bool = False  # It ends a trace, so no later reading can confirm an unusual one.
    lines: Sequence[LogLine] = ()  # From a log, in order. Each is given once.
    # Called once the batch has been consumed, so that a log's saved position never passes it.
    acknowledge: Callable[[], None] | None = None
    # What hosts know of their own ports, by row. A scan's addresses are in its topology.
    addresses: AddressTable = field(default_factory=lambda: NO_ADDRESSES)
    dump: Dump | None = None  # The tables to check. Only `routes` are used for prices.
    is_quick: ClassVar[bool] = False

    @classmethod
    def from_rows(
        cls, source: SourceInfo, time: float, rows: Sequence[Row], topology: Topology | None = None
    ) -> "Batch":
        counters, gauges = {}, {}
        for name in dict.fromkeys(name for row in rows for name in row.counters):
            raw = np.full(len(rows), MISSING)
            ceiling = raw.copy()
            for index, row in enumerate(rows):
                if name in row.counters:
                    raw[index], alias = row.counters[name]
                    ceiling[index] = alias.ceiling
            counters[name] = Counter(raw, alias.scale, ceiling)
        for name in dict.fromkeys(name for row in rows for name in row.gauges):
            gauges[name] = np.array([row.gauges.get(name, np.nan) for row in rows], np.float32)
        details = {index: row.details for index, row in enumerate(rows) if any(row.details)}
        ports = tuple(row.port for row in rows)
        addresses = AddressTable.from_ports(row.addresses for row in rows)
        return cls(source, ports, time, counters, gauges, topology, details, addresses=addresses)

    def with_derived(self, tick: float) -> Mapping[str, Counter]:
        """The counters, with stall time from PortXmitWait and corrected bits from a histogram."""
        counters = dict(self.counters)
        if ticks := counters.get("tx_wait_ticks"):
            counters.setdefault("tx_stall_seconds", Counter(ticks.raw, tick, ticks.ceiling))
        if FEC_BINS[1] in counters and "corrected_bits" not in counters:
            # A wrong symbol nearly always holds one wrong bit.
            first = counters[FEC_BINS[1]].raw
            symbols = first.copy()
            for wrong, name in enumerate(FEC_BINS[2:], 2):
                if name in counters:
                    raw = counters[name].raw
                    np.add(symbols, raw * np.uint64(wrong), out=symbols, where=raw != MISSING)
            symbols[first == MISSING] = MISSING
            counters["corrected_bits"] = Counter(symbols)
        return counters


class QuickBatch(Batch):
    """The states and downs of a few ports, which were read between their source's sweeps."""

    is_quick = True
