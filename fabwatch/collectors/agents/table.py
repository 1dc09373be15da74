"""Gathers many agents' readings of one kind into one batch, with a fixed row for each port."""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabwatch.formats.agent_report import BatchLayout, DecodedBatch
from fabwatch.model.address_table import AddressTable
from fabwatch.model.batch import MISSING, Batch, Counter, SourceInfo
from fabwatch.model.catalogue import lookup, split_lane
from fabwatch.model.topology import Details, Port, Topology
from fabwatch.util.arrays import Counts, Indices

_MAX_LANES = 16
_MAX_SCALES = 8
_POLLED_RANK = 100  # After every real counter.


class _Block:
    """Named columns over the table's rows, which grow by doubling."""

    def __init__(self, blank: np.generic, names: Sequence[Hashable] = ()) -> None:
        self._blank = blank
        self.names: dict[Any, int] = {name: index for index, name in enumerate(names)}
        self._values = np.full((0, 0), blank)

    def columns(self, names: Sequence[Hashable]) -> Indices:
        return np.array([self.names.setdefault(x, len(self.names)) for x in names], np.intp)

    def sized(self, rows: int) -> NDArray[Any]:
        old = self._values
        if old.shape[0] < len(self.names) or old.shape[1] < rows:
            room = old.shape[1] if old.shape[1] >= rows else max(rows, 2 * old.shape[1])
            self._values = np.full((len(self.names), room), self._blank)
            self._values[: old.shape[0], : old.shape[1]] = old
        return self._values

    def drain(self, rows: int) -> dict[Any, NDArray[Any]]:
        """Return the columns, and start again with blank ones."""
        values, self._values = self.sized(rows), np.full((0, 0), self._blank)
        return {name: values[index, :rows] for name, index in self.names.items()}


class Placement(NamedTuple):
    """Where the readings of one layout go. Each pair is the block's columns and the reading's."""

    layout: BatchLayout
    table: "Table"
    rows: slice | Indices
    counters: tuple[Indices, Indices]
    ceilings: tuple[Indices, Indices]
    gauges: tuple[Indices, Indices]


class Table:
    def __init__(self, source: SourceInfo) -> None:
        self._source = source
        self._rows: dict[tuple[str, str], int] = {}
        self._ports: list[Port] = []
        self._given_ports: tuple[Port, ...] | None = None
        self._scales: dict[str, list[float]] = {}
        self._counters, self._ceilings = _Block(MISSING), _Block(MISSING)
        self._gauges = _Block(np.float32(np.nan))
        self._time = _Block(np.float64(0), ["time"])
        self._downs = _Block(np.uint64(0), ["agent", "run", "counted", "total", "given"])
        self._details: dict[int, Details] = {}  # Only those that are new since the last batch.
        self._addresses: dict[tuple[int, str], AddressTable] = {}  # The same.
        self._topologies: dict[tuple[int, str], Topology] = {}
        self._topology: Topology | None = None
        self._has_changes = False

    def __len__(self) -> int:
        return len(self._ports)

    def place(self, agent: int, layout: BatchLayout) -> Placement:
        rows = [self._row(port) for port in layout.ports]
        self._details |= {rows[row]: details for row, details in layout.details.items()}
        self._addresses[agent, layout.source] = layout.addresses.renumbered(np.array(rows, np.intp))
        if layout.topology and layout.topology != self._topologies.get((agent, layout.source)):
            self._topologies[agent, layout.source], self._topology = layout.topology, None
        in_order = rows and rows == list(range(rows[0], rows[0] + len(rows)))
        counters = [
            (x.name, x.scale) if self._accepts(x.name, x.scale) else None for x in layout.counters
        ]
        narrow = [key for key, x in zip(counters, layout.counters, strict=True) if x.narrow]
        gauges = [name if _is_known(name, counter=False) else None for name in layout.gauges]
        return Placement(
            layout,
            self,
            slice(rows[0], rows[-1] + 1) if in_order else np.array(rows, np.intp),
            _columns(self._counters, counters),
            _columns(self._ceilings, narrow),
            _columns(self._gauges, gauges),
        )

    def put(
        self, place: Placement, reading: DecodedBatch, agent: int, run: int, offset: float
    ) -> None:
        """Store a reading over any earlier one. `offset` turns the agent's times into ours."""
        rows, size = place.rows, len(self)
        self._time.sized(size)[0, rows] = reading.time + offset
        for block, (ours, theirs), values in (
            (self._counters, place.counters, reading.counters),
            (self._ceilings, place.ceilings, reading.ceilings),
            (self._gauges, place.gauges, reading.gauges),
        ):
            if ours.size:
                block.sized(size)[ours if isinstance(rows, slice) else ours[:, None], rows] = (
                    values[theirs]
                )
        if "up" in reading.layout.gauges:
            self._add_downs(rows, reading.downs, agent, run)
        self._has_changes = True

    def drain(self) -> Iterator[Batch]:
        if not self._has_changes:
            return
        size, self._has_changes = len(self), False
        ports = self._given_ports = self._given_ports or tuple(self._ports)
        if self._topologies and not self._topology:
            each = self._topologies.values()
            nodes = dict.fromkeys(node for one in each for node in one.nodes)
            self._topology = Topology(tuple(nodes), tuple(x for one in each for x in one.links))
        time, gauges = self._time.drain(size)["time"], self._gauges.drain(size)
        ceilings, details, self._details = self._ceilings.drain(size), self._details, {}
        # A batch has one unit for a counter, so agents that count in another go in a further one.
        by_unit: dict[int, dict[str, Counter]] = {}
        for (name, scale), raw in self._counters.drain(size).items():
            counter = Counter(raw, scale, ceilings.get((name, scale), int(MISSING)))
            by_unit.setdefault(self._scales[name].index(scale), {})[name] = counter
        name, rank = self._source.name, self._source.rank
        addresses, self._addresses = AddressTable.join(list(self._addresses.values())), {}
        values = by_unit.pop(0, {}), gauges, self._topology, details
        yield Batch(self._source, ports, time, *values, addresses=addresses)
        for unit, counters in by_unit.items():
            yield Batch(SourceInfo(f"{name}/unit{unit}", rank), ports, time, counters)
        if "up" in gauges:
            polled = {"link_transitions": self._transitions(~np.isnan(gauges["up"]))}
            yield Batch(SourceInfo(f"{name}/polled", _POLLED_RANK + rank), ports, time, polled)

    def _row(self, port: Port) -> int:
        row = self._rows.setdefault((port.node, port.port), len(self._ports))
        if self._ports[row : row + 1] != [port]:
            self._ports[row : row + 1], self._given_ports = [port], None
        return row

    def _accepts(self, name: str, scale: float) -> bool:
        if not _is_known(name, counter=True):
            return False
        scales = self._scales.setdefault(name, [])
        if scale not in scales and len(scales) < _MAX_SCALES:
            scales.append(scale)
        return scale in scales

    def _add_downs(self, rows: slice | Indices, downs: Counts, agent: int, run: int) -> None:
        """Add to each port's total of link downs. It must not fall when an agent restarts."""
        agents, runs, counted, total, _ = self._downs.sized(len(self))
        if downs.any():
            before = np.where(runs[rows] == run, np.minimum(counted[rows], downs), np.uint64(0))
            is_ours = (agents[rows] == agent) | (agents[rows] == 0)
            total[rows] += (downs - before) * is_ours
        agents[rows], runs[rows], counted[rows] = agent, run, downs

    def _transitions(self, sampled: NDArray[np.bool_]) -> Counter:
        """Return the agents' count of link downs as a counter, to merge with other signals."""
        *_, total, given = self._downs.sized(len(self))[:, : len(self)]
        raw = np.where(sampled, 2 * total, MISSING)
        # The engine may remember a total from before this collector started. Marking the first
        # value as saturated lets the engine count a rise, but not read a fall as a reboot.
        ceiling = np.where(given == 0, raw, MISSING)
        given[sampled] = 1
        return Counter(raw, 1, ceiling)


def _columns(block: _Block, names: Sequence[Hashable]) -> tuple[Indices, Indices]:
    kept = [index for index, name in enumerate(names) if name]
    return block.columns([names[index] for index in kept]), np.array(kept, np.intp)


@lru_cache(4096)
def _is_known(name: str, counter: bool) -> bool:
    """Whether this daemon knows a value. A newer agent may send some that it does not."""
    alias = lookup(name)
    if not alias or (split_lane(name)[1] or 0) > _MAX_LANES:
        return False
    return alias.value == name and alias.is_counter == counter
