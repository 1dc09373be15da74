"""A trace's columns of states in words, such as Active, Init or Polling, as `up` and `active`."""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fabwatch.formats.tables import cells
from fabwatch.formats.tables.columns import Column, Table
from fabwatch.formats.tables.number_text import PLACEHOLDERS
from fabwatch.model.arrays import Doubles
from fabwatch.model.catalogue import fold

_STATE_COLUMNS = ("state", "portstate", "linkstate", "logicalstate", "physstate", "physicalstate")
# The words for each pair of `up` and `active`.
_WORDS = {
    (1, 1): "active act activedefer",
    (1, 0): "init ini initialize initializing armed arm",
    (1, math.nan): "up linkup linkerrorrecovery",
    (0, math.nan): "down dwn polling disabled sleep portconfigurationtraining lowerlayerdown",
}
_STATES = {word: state for state, words in _WORDS.items() for word in words.split()}
_UNKNOWN = math.nan, math.nan


class StateReader:
    """Reads the parts of one table in turn."""

    def __init__(self) -> None:
        self._is_logical: set[str] = set()  # The columns that have held a logical state.

    def as_gauges(self, table: Table) -> Table:
        """Replace the columns of states. Where they disagree, the worse state holds."""
        columns = dict(table.columns)
        ups, actives = [], []
        for name in ("up", *_STATE_COLUMNS):
            if name in columns and (found := self._read(table, name)):
                del columns[name]
                ups.append(found[0])
                actives += [found[1]] if name in self._is_logical else []
        for name, values in (("up", ups), ("active", actives)):
            if values:
                values += [cells.numbers(columns[name])] if name in columns else []
                worst = pa.array(np.fmin.reduce(values), from_pandas=True)
                columns[name] = Column(name, worst, table.lines, table.origin)
        return replace(table, columns=columns)

    def _read(self, table: Table, name: str) -> tuple[Doubles, Doubles] | None:
        column = table.columns[name]
        if name not in self._is_logical and not pa.types.is_string(column.cells.type):
            return None
        place, texts = cells.names(column)
        # sysfs and ibstatus put a code first, as in "4: ACTIVE".
        states = [_STATES.get(fold(text or "").lstrip("0123456789")) for text in texts]
        if name not in self._is_logical and not any(states):
            return None
        if any(state and not math.isnan(state[1]) for state in states):
            self._is_logical.add(name)
        up, active = np.array([state or _UNKNOWN for state in states], np.float64).reshape(-1, 2).T
        other = np.array([state is None for state in states], np.bool_)[place]
        up, active = up[place], active[place]
        if name == "up":  # It also takes 1, 0, yes and no.
            rest = replace(column, cells=column.cells.filter(other), lines=column.lines[other])
            up[other] = cells.numbers(rest)
        elif odd := [
            x for x, y in zip(texts, states, strict=True) if x and not y and x not in PLACEHOLDERS
        ]:
            table.warnings.append(f"took {odd[0][:40]!r} in the column {column.name!r} as unknown")
        return up, np.where(np.isnan(active) & (up == 1), 1, active)
