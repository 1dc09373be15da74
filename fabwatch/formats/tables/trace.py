"""The trace table: `time`, `node`, `port`, then any values."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from fabwatch.formats.tables import cells, name_text
from fabwatch.formats.tables.columns import Column, ParsedTable, skipped
from fabwatch.formats.tables.number_text import SPEED, Quantity
from fabwatch.formats.tables.states import StateReader
from fabwatch.model.batch import Counter
from fabwatch.model.catalogue import CounterAlias, lookup, normalize_name
from fabwatch.model.topology import Module, port_from_name
from fabwatch.model.trace import ModuleColumn, Trace
from fabwatch.util.arrays import Floats, Indices
from fabwatch.util.errors import ParseError

REQUIRED = ("time", "node", "port")
MAX_ROWS = 200_000_000  # For a trace that is read into memory whole.

_MODULE = tuple(map(normalize_name, ("module_vendor", "module_part", "module_serial")))
_NANOSECOND = 1e-9
_SMALL = Quantity(usual=999)

_Item = TypeVar("_Item")
_Names = tuple[Indices, Sequence[str | None]]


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
        self._ports, self._modules = _Interner(port_from_name), _Interner(Module)
        self._chosen: dict[str, tuple[CounterAlias, str]] = {}  # For each value, its column.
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
        port = self._ports.number(
            cells.names(table.require("node"), name_text.name),
            cells.names(table.require("port"), name_text.port_name),
        )
        self._choose_columns(table := self._states.as_gauges(table))
        counters, gauges = {}, {}
        for alias, name in self._chosen.values():
            if name not in table.columns:  # A part may have no state in words.
                continue
            if alias.is_counter:
                raw = cells.counts(table.columns[name], unit := _unit(alias))
                counters[name] = Counter(raw, alias.scale * unit, alias.ceiling)
            else:
                gauges[name] = _gauge(alias.value, table.columns[name])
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
        warnings = []
        for name, column in table.columns.items():
            alias = lookup(name)
            if alias is None:
                warnings += [] if name in (*REQUIRED, *_MODULE) else [skipped(column.name)]
            elif alias.value in chosen:
                # Of two columns for one counter, prefer the wider, which does not saturate.
                pair = sorted([chosen[alias.value], (alias, name)], key=lambda x: -x[0].bits)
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
        unknown: _Names = np.zeros(len(table.lines), np.intp), [None]
        names = (cells.names(x, name_text.optional_name) if x else unknown for x in columns)
        return ModuleColumn(self._modules.number(*names), ())


class _Interner(Generic[_Item]):
    """Numbers each distinct combination of several columns, in order of first appearance."""

    def __init__(self, make: Callable[..., _Item]) -> None:
        self._make = make
        self._numbers: dict[tuple[str | None, ...], int] = {}
        self._items: tuple[_Item, ...] = ()

    def number(self, *columns: _Names) -> Indices:
        combined = columns[0][0]
        for place, names in columns[1:]:
            combined, distinct = pd.factorize(combined * len(names) + place)
        row = np.empty(len(distinct), np.intp)  # One that holds each combination.
        row[combined] = np.arange(len(combined))
        parts = (np.array(names, object)[place[row]].tolist() for place, names in columns)
        keys = zip(*parts, strict=True)
        numbers = [self._numbers.setdefault(key, len(self._numbers)) for key in keys]
        return np.array(numbers, np.intp)[combined]

    def items(self) -> tuple[_Item, ...]:
        if len(self._items) < len(self._numbers):
            self._items = tuple(self._make(*key) for key in self._numbers)
        return self._items


def _unit(alias: CounterAlias) -> float:
    return _NANOSECOND if alias.value.endswith("_seconds") else 1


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
