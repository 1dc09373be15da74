"""Rows below a table's header that hold no data: blanks, units, totals, notes, the header again."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabwatch.formats.tables.columns import ParsedTable
from fabwatch.model.catalogue import normalize_name
from fabwatch.util.arrays import Bools

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)


def data_rows(table: ParsedTable, required: Sequence[str], starts: bool) -> Bools:
    """Select the rows that hold data. `starts` is true for the first part of a file."""
    filled = np.zeros(len(table.lines), np.int32)
    needed = [table.columns[normalize_name(name)].cells for name in required]
    if any(cells.null_count for cells in needed):
        for column in table.columns.values():
            filled += np.asarray(column.cells.is_valid())
        keep: Bools = filled > 0
    else:
        keep = np.ones(len(table.lines), np.bool_)
    keep[list(_headers(table, required[0]))] = False
    rows = np.flatnonzero(keep)
    for row in sorted({*rows[:1].tolist(), *rows[-1:].tolist(), *np.flatnonzero(filled == 1)}):
        if reason := _reason(_texts(table, row), required, starts and row == rows[0]):
            table.skip(int(table.lines[row]), reason)
            keep[row] = False
    return keep


def _reason(cells: dict[str, str], required: Sequence[str], is_first: bool) -> str | None:
    written = list(filter(None, cells.values()))
    if len(written) == 1 and written[0].startswith(("#", "```")):
        return "it is a note"
    if not written or all(cells[normalize_name(name)].strip("-:") for name in required):
        return None
    if _TOTAL.fullmatch(written[0]):
        return "it holds totals"
    if is_first and not re.search(r"\d", "".join(written)):
        return "it holds units, not data"
    return None


def _headers(table: ParsedTable, name: str) -> Iterator[int]:
    """Yield the rows that repeat the header, as in files that were concatenated."""
    column = table.columns[normalize_name(name)]
    if not pa.types.is_string(column.cells.type):
        return
    for row in pc.indices_nonzero(pc.ends_with(column.cells, column.name)).to_pylist():
        names = {key: normalize_name(text) for key, text in _texts(table, row).items()}
        if all(key == text for key, text in names.items()):
            yield row
        elif sum(text in table.columns for text in names.values()) > 1:
            message = "a second header, with other columns; give each table its own file"
            raise table.origin.error(message, int(table.lines[row]))


def _texts(table: ParsedTable, row: int) -> dict[str, str]:
    return {name: _text(column.cells[row]) for name, column in table.columns.items()}


def _text(cell: Any) -> str:
    if not cell.is_valid:
        return ""
    return str(cell.as_py()) if pa.types.is_string(cell.type) else "0"
