"""The trace table: `time`, `node`, `port`, then any values."""

import re
from collections.abc import Callable
from dataclasses import replace
from math import isnan, nan
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabwatch.formats.tables import cell_text, cells
from fabwatch.formats.tables.cell_text import PLACEHOLDERS, SPEED, Quantity
from fabwatch.formats.tables.columns import Column, ParsedTable, skipped
from fabwatch.model.batch import MISSING, Counter
from fabwatch.model.catalogue import (
    CounterAlias,
    is_ethernet_counter,
    lookup,
    normalize_name,
    priority_part,
)
from fabwatch.model.topology import Module, port_from_name
from fabwatch.model.trace import ModuleColumn, Trace
from fabwatch.util.arrays import Doubles, Floats, Indices
from fabwatch.util.arrow import to_arrow, to_numpy
from fabwatch.util.errors import ParseError

REQUIRED = ("time", "node", "port")
MAX_ROWS = 200_000_000  # For a trace that is read into memory whole.

_MODULE = tuple(map(normalize_name, ("module_vendor", "module_part", "module_serial")))
_NANOSECOND = 1e-9
_SMALL = Quantity(usual=999)
_SEPARATOR = (
    to_arrow(np.array([0xFF], np.uint8)).view(pa.binary(1)).cast(pa.binary())[0]
)  # No UTF-8.

_Item = TypeVar("_Item")
_STATE_COLUMNS = ("state", "portstate", "linkstate", "logicalstate", "physstate", "physicalstate")
_GAUGES = ("up", "active", "enabled")
_WORDS = {
    (1, 1, 1): "active act activedefer",
    (1, 0, 1): "init ini initialize initializing armed arm",
    (1, nan, 1): "up linkup linkerrorrecovery",
    (0, nan, 1): "polling",
    (0, nan, 0): "disabled",
    (0, nan, nan): "down dwn sleep portconfigurationtraining lowerlayerdown",
}
_STATES = {word: state for state, words in _WORDS.items() for word in words.split()}
# What stands around the word in "4: ACTIVE", "PORT_ACTIVE (4)" and "Active/LinkUp".
_AROUND = re.compile(r"^port_|/.*|[^a-z]")


def parse_trace(table: ParsedTable) -> Trace:
    parser = TraceParser()
    return parser.finished(parser.parse(table))


def expected_type(name: str) -> Any:
    if (alias := lookup(name)) is None:
        return None
    return pa.uint64() if alias.is_counter and _unit(alias) == 1 else pa.float64()


class TraceParser:
    """Parses the parts of one table in turn, and gives a port the same number in all."""

    def __init__(self) -> None:
        self._ports = _Interner(port_from_name, cell_text.name, cell_text.port_name)
        self._modules = _Interner(Module, *[cell_text.optional_name] * len(_MODULE))
        self._chosen: dict[str, tuple[CounterAlias, str]] = {}  # For each value, its column.
        self._added: dict[str, str] = {}  # Further priorities' columns, and the one they add to.
        self._warnings: dict[str, None] = {}
        self._states = StateReader()

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)

    def parse(self, table: ParsedTable) -> Trace:
        """Parse one part into arrays. Call `finished` on it after the last part.

        A later part may add ports, or a better column for a value.
        """
        time = cells.times(table.require("time"))
        if np.isnan(time).any():
            raise table.columns["time"].error(int(np.isnan(time).argmax()), "a time")
        port = self._ports.number(table.require("node"), table.require("port"))
        self._choose_columns(table := self._states.as_gauges(table))
        counters, gauges = {}, {}
        for alias, name in self._chosen.values():
            if name not in table.columns:  # A part may have no state in words.
                continue
            if alias.is_counter:
                raw = cells.counts(table.columns[name], unit := _unit(alias))
                for other in (x for x, to in self._added.items() if to == name):
                    more = cells.counts(table.columns[other])
                    raw = np.where((raw == MISSING) | (more == MISSING), MISSING, raw + more)
                counters[name] = Counter(raw, alias.scale * unit, alias.ceiling)
            else:
                gauges[name] = _gauge(alias.value, table.columns[name])
        named = [x.raw != MISSING for name, x in counters.items() if is_ethernet_counter(name)]
        if named and "ethernet" not in gauges:
            gauges["ethernet"] = np.where(np.any(named, 0), np.float32(1), np.float32(nan))
            self._chosen["ethernet"] = CounterAlias("ethernet"), "ethernet"
        trace = Trace((), time, port, counters, gauges, self._module_of_rows(table), ())
        return trace.in_time_order()

    def finished(self, part: Trace) -> Trace:
        """Complete a result of `parse` with ports and value names, once every part is parsed."""
        if not self._chosen:
            raise ParseError(
                "no column holds a known value, such as link_downs, tx_bytes or raw_ber"
            )
        named = {value: name for value, (_, name) in self._chosen.items()}
        return Trace(
            self._ports.items(),
            part.time,
            part.port,
            {value: part.counters[x] for value, x in named.items() if x in part.counters},
            {value: part.gauges[x] for value, x in named.items() if x in part.gauges},
            part.modules and ModuleColumn(part.modules.place, self._modules.items()),
            self.warnings,
        )

    def _choose_columns(self, table: ParsedTable) -> None:
        chosen: dict[str, tuple[CounterAlias, str]] = {}
        warnings, self._added = [], {}
        for name, column in table.columns.items():
            alias = lookup(name)
            if alias is None:
                warnings += [] if name in (*REQUIRED, *_MODULE) else [skipped(column.name)]
            elif alias.value in chosen and _is_part(name) and _is_part(chosen[alias.value][1]):
                self._added[name] = chosen[alias.value][1]
            elif alias.value in chosen:
                # Of two columns for one counter, prefer the wider, which does not saturate.
                pair = sorted(
                    [chosen[alias.value], (alias, name)], key=lambda x: (-x[0].bits, x[0].rank)
                )
                chosen[alias.value] = pair[0]
                kept, other = (table.columns[name].name for _, name in pair)
                warnings.append(f"skipped the column {other!r}, which repeats {kept!r}")
            else:
                chosen[alias.value] = alias, name
        self._chosen |= chosen
        self._warnings |= dict.fromkeys(warnings + table.warnings)

    def _module_of_rows(self, table: ParsedTable) -> ModuleColumn | None:
        columns = [table.columns.get(name) for name in _MODULE]
        if not any(columns):
            return None
        unknown = Column("", pa.nulls(len(table.lines)), table.lines, table.origin)
        return ModuleColumn(self._modules.number(*(x or unknown for x in columns)), ())


class _Interner(Generic[_Item]):
    """Numbers each distinct combination of several columns, in order of first appearance."""

    def __init__(self, make: Callable[..., _Item], *readers: Callable[[str], str | None]) -> None:
        self._make, self._readers = make, readers
        self._numbers: dict[tuple[str | None, ...], int] = {}
        self._items: tuple[_Item, ...] = ()
        # Each combination as it was written, and its number. Only a new one is read in Python.
        self._written, self._number_of = pa.nulls(0, pa.binary()), np.zeros(0, np.intp)

    def number(self, *columns: Column) -> Indices:
        texts = (cells.as_text(x).cast(pa.binary()) for x in columns)
        written = pc.binary_join_element_wise(*texts, _SEPARATOR, null_handling="replace")
        if (places := pc.index_in(written, self._written)).null_count:
            self._add(pc.unique(written.filter(places.is_null())), written, columns)
            places = pc.index_in(written, self._written)
        numbers: Indices = self._number_of[to_numpy(places, np.int32)]
        return numbers

    def _add(self, new: Any, written: Any, columns: tuple[Column, ...]) -> None:
        is_first = np.zeros(len(written), np.bool_)
        is_first[to_numpy(pc.index_in(new, written), np.int32)] = True
        rows, lines = to_arrow(is_first), columns[0].lines[is_first]
        firsts = (replace(x, cells=x.cells.filter(rows), lines=lines) for x in columns)
        keys = zip(*map(cells.texts, firsts, self._readers), strict=True)
        numbers = [self._numbers.setdefault(key, len(self._numbers)) for key in keys]
        self._written = pa.concat_arrays([self._written, new])
        self._number_of = np.concatenate([self._number_of, numbers])

    def items(self) -> tuple[_Item, ...]:
        if len(self._items) < len(self._numbers):
            self._items = tuple(self._make(*key) for key in self._numbers)
        return self._items


def _is_part(name: str) -> bool:
    """Whether a column counts only some priorities. Under fabwatch's own name it counts all."""
    return (alias := priority_part(name)) is not None and name != normalize_name(alias.value)


def _unit(alias: CounterAlias) -> float:
    return _NANOSECOND if alias.value.endswith("_seconds") and alias.scale == 1 else 1


def _gauge(name: str, column: Column) -> Floats:
    values = cells.numbers(column, SPEED if name.endswith("_gbps") else _SMALL)
    low, high, expected = -np.inf, 1e30, "a finite number"
    if name in ("up", "enabled"):
        low, high, expected = 0, 1, "1 or 0"
    elif "_ber" in name:
        low, high, expected = 0, 1, "a ratio from 0 to 1"
    bad = (values < low) | (values > high)
    if bad.any():
        raise column.error(int(bad.argmax()), expected)
    # Modules print no light as -inf or as -40 dBm.
    floor = -40 if "_dbm" in name else -1e30
    return np.maximum(values, floor, out=np.empty(len(values), np.float32))


class StateReader:
    """Converts columns of states in words, such as Active or Polling, to gauges, part by part."""

    def __init__(self) -> None:
        self._is_state: dict[str, bool] = {}  # By column, once its words have decided it.
        self._given: set[tuple[str, str]] = set()  # Each column, with a gauge that it gives.

    def as_gauges(self, table: ParsedTable) -> ParsedTable:
        """Replace the columns of states. Where they disagree, the worse state holds."""
        columns = dict(table.columns)
        # A column named "active" could mean in use, or a bond's active leg, so it is skipped.
        if flag := columns.pop("active", None):
            table.warnings.append(skipped(flag.name))
        read = {}
        for name in ("up", *_STATE_COLUMNS):
            if name in columns and (states := self._read(table, name)) is not None:
                del columns[name]
                read[name] = states
        for at, gauge in enumerate(_GAUGES):
            if values := [x[at] for name, x in read.items() if (name, gauge) in self._given]:
                values += [cells.numbers(columns[gauge])] if gauge in columns else []
                worst = to_arrow(lowest := np.fmin.reduce(values), np.isnan(lowest))
                columns[gauge] = Column(gauge, worst, table.lines, table.origin)
        return replace(table, columns=columns)

    def _read(self, table: ParsedTable, name: str) -> Doubles | None:
        """Return an array with a row for each gauge, or None if the column holds no port states."""
        column = table.columns[name]
        if not self._is_state.get(name, pa.types.is_string(column.cells.type)):
            return None
        place, texts = cells.names(column)
        states = [_STATES.get(_AROUND.sub("", (text or "").lower())) for text in texts]
        odd = [
            x for x, y in zip(texts, states, strict=True) if x and not y and x not in PLACEHOLDERS
        ]
        # Slurm's nodes and BGP's sessions share some of the words.
        if name == "state" and odd and not self._is_state.setdefault(name, False) and any(states):
            table.warnings.append(
                f"{odd[0][:40]!r} is not a port state; to read its column, name it port_state"
            )
        if any(states):
            self._is_state.setdefault(name, True)
        if not self._is_state.get(name):
            return None
        known = list(filter(None, states))
        self._given.add((name, "up"))
        if any(not isnan(active) for _, active, _ in known):
            self._given.add((name, "active"))
        if any(enabled == 0 for _, _, enabled in known):
            self._given.add((name, "enabled"))
        values = np.array([x or (nan,) * 3 for x in states], np.float64).reshape(-1, 3).T[:, place]
        if name == "up":  # It also takes 1, 0, yes and no.
            other = np.isnan(values[0])
            rest = replace(column, cells=column.cells.filter(other), lines=column.lines[other])
            values[0, other] = cells.numbers(rest)
        elif odd:
            table.warnings.append(f"took {odd[0][:40]!r} in the column {column.name!r} as unknown")
        values[1:][np.isnan(values[1:]) & (values[0] == 1)] = 1
        return values
