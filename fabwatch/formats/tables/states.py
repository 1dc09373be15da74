"""A trace's columns of states in words, such as Active, Init or Polling, as gauges."""

import re
from dataclasses import replace
from math import isnan, nan

import numpy as np
import pyarrow as pa

from fabwatch.formats.tables import cells
from fabwatch.formats.tables.columns import Column, ParsedTable, skipped
from fabwatch.formats.tables.number_text import PLACEHOLDERS
from fabwatch.util.arrays import Doubles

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


class StateReader:
    """Converts state columns to gauges, one part of a table at a time."""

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
                worst = pa.array(np.fmin.reduce(values), from_pandas=True)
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
