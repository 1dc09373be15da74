"""Reads a small table's columns as Python values, with None for what is unknown."""

import math
from collections.abc import Callable
from enum import StrEnum
from typing import TypeVar

from fabwatch.formats.tables import cell_text, cells
from fabwatch.formats.tables.cell_text import Quantity
from fabwatch.formats.tables.columns import Column, ParsedTable
from fabwatch.model.catalogue import normalize_name
from fabwatch.util.arrays import Doubles

_Choice = TypeVar("_Choice", bound=StrEnum)


def required(
    table: ParsedTable, name: str, read: Callable[[str], str] = cell_text.name
) -> list[str]:
    return [text or "" for text in cells.texts(table.require(name), read)]


def texts(
    table: ParsedTable, name: str, read: Callable[[str], str | None] = str
) -> list[str | None]:
    column = table.columns.get(normalize_name(name))
    return cells.texts(column, read) if column else [None] * len(table.lines)


def names(
    table: ParsedTable, name: str, read: Callable[[str], str] = cell_text.name
) -> list[str | None]:
    return texts(table, name, lambda text: cell_text.optional_name(text, read))


def as_text(cell: str) -> str:
    """Escape a cell so that a spreadsheet will not run it as a formula. `texts` undoes this."""
    return f"'{cell}" if cell_text.FORMULA.match(cell) else cell


def numbers(
    table: ParsedTable, name: str, low: float, high: float = 1e9, quantity: Quantity | None = None
) -> list[float | None]:
    quantity = quantity or Quantity(usual=high, units={"%": 0.01} if high == 1 else {})
    values = _optional(table, name, lambda column: cells.numbers(column, quantity))
    for row, value in enumerate(values):
        if value is not None and not low <= value <= high:
            raise table.columns[normalize_name(name)].error(
                row, f"a number from {low:g} to {high:g}"
            )
    return values


def times(table: ParsedTable, name: str) -> list[float | None]:
    return _optional(table, name, cells.times)


def choices(table: ParsedTable, name: str, options: type[_Choice]) -> list[_Choice | None]:
    known = {normalize_name(option): option for option in options}
    typed = names(table, name)
    for row, text in enumerate(typed):
        if text and normalize_name(text) not in known:
            raise table.columns[normalize_name(name)].error(row, f"one of {', '.join(options)}")
    return [known[normalize_name(text)] if text else None for text in typed]


def _optional(
    table: ParsedTable, name: str, read: Callable[[Column], Doubles]
) -> list[float | None]:
    column = table.columns.get(normalize_name(name))
    values = read(column).tolist() if column else [math.nan] * len(table.lines)
    return [None if math.isnan(value) else value for value in values]
