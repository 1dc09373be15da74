"""The trace table: `time`, `node`, `port`, then any values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fabwatch.formats import cells
from fabwatch.formats.table import Column, Table, skipped
from fabwatch.model.arrays import Bools, Doubles, Floats, Indices
from fabwatch.model.batch import MISSING, Counter
from fabwatch.model.catalogue import Spelling, lookup
from fabwatch.model.errors import ParseError
from fabwatch.model.topology import Port

REQUIRED = ("time", "node", "port")

_NANOSECOND = 1e-9
_PART = "modulepart"


@dataclass(frozen=True, slots=True)
class Trace:
    """Rows in time order. Every column has one cell per row."""

    ports: tuple[Port, ...]
    time: Doubles
    port: Indices  # Into `ports`.
    counters: Mapping[str, Counter]
    gauges: Mapping[str, Floats]
    parts: tuple[str | None, ...] | None  # By port: its module's latest part number.
    warnings: Sequence[str]

    def known(self, name: str) -> Bools:
        """Which rows hold this value."""
        if name in self.counters:
            return np.not_equal(self.counters[name].raw, MISSING)
        return ~np.isnan(self.gauges[name])


def parse_trace(table: Table) -> Trace:
    time = cells.times(table.require("time"))
    if np.isnan(time).any():
        raise table.columns["time"].error(int(np.isnan(time).argmax()), "a time")
    node, node_names = cells.names(table.require("node"))
    number, port_names = cells.names(table.require("port"))
    port, pairs = pd.factorize(node * len(port_names) + number)
    ports = tuple(
        Port(node_names[pair // len(port_names)], port_names[pair % len(port_names)])
        for pair in pairs.tolist()
    )
    order = slice(None) if (np.diff(time) >= 0).all() else np.argsort(time, kind="stable")
    columns, warnings = _value_columns(table)
    counters, gauges = {}, {}
    for spelling, column in columns:
        if spelling.is_counter:
            unit = _NANOSECOND if spelling.value.endswith("_seconds") else 1
            raw = cells.counts(column, unit)[order]
            counters[spelling.value] = Counter(raw, spelling.scale * unit, spelling.ceiling)
        else:
            gauges[spelling.value] = _gauge(spelling.value, column)[order]
    parts = None
    if modules := table.columns.get(_PART):
        named = pd.Series(cells.texts(modules), index=port, dtype=object).iloc[order].dropna()
        latest = dict(zip(named.index, named, strict=True))
        parts = tuple(map(latest.get, range(len(ports))))
    return Trace(ports, time[order], port[order], counters, gauges, parts, warnings)


def _value_columns(table: Table) -> tuple[list[tuple[Spelling, Column]], list[str]]:
    chosen: dict[str, tuple[Spelling, Column]] = {}
    warnings = []
    for name, column in table.columns.items():
        spelling = lookup(name)
        if spelling is None:
            warnings += [] if name in (*REQUIRED, _PART) else [skipped(column.name)]
        elif spelling.value in chosen:
            # Two names for one counter: the wider is the one that does not stick.
            pair = [chosen[spelling.value], (spelling, column)]
            chosen[spelling.value], (_, other) = sorted(pair, key=lambda each: -each[0].bits)
            kept = chosen[spelling.value][1].name
            warnings.append(f"skipped the column {other.name!r}, which repeats {kept!r}")
        else:
            chosen[spelling.value] = spelling, column
    if not chosen:
        raise ParseError("no column holds a known value, such as link_downs, tx_bytes or raw_ber")
    return list(chosen.values()), warnings


def _gauge(name: str, column: Column) -> Floats:
    values = cells.numbers(column)
    low, high, expected = -np.inf, 1e30, "a finite number"
    if name in ("up", "enabled"):
        low, high, expected = 0, 1, "1 or 0"
    elif "_ber" in name:
        low, high, expected = 0, 1, "a ratio from 0 to 1"
    bad = (values < low) | (values > high)
    if bad.any():
        raise column.error(int(bad.argmax()), expected)
    # Modules print no light as -inf or as -40 dBm.
    return np.maximum(values, -40 if "_dbm" in name else -1e30).astype(np.float32)
