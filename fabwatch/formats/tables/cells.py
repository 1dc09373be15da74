"""Converts a table's cells to names, numbers, counts and times, rejecting ambiguous ones."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabwatch.formats.tables import cell_text
from fabwatch.formats.tables.cell_text import PLACEHOLDERS, Quantity, cleaned, read_number
from fabwatch.formats.tables.columns import Column
from fabwatch.model.batch import MISSING
from fabwatch.model.catalogue import normalize_name
from fabwatch.util import arrow
from fabwatch.util.arrays import Counts, Doubles, Indices
from fabwatch.util.errors import ParseError
from fabwatch.util.units import plural

_UNSUPPORTED = MISSING - np.uint64(1)  # How ibdiagnet marks a counter that a device lacks.
_EXACT = 2.0**53  # Floats hold every whole number below this.
_LAST_SECOND = 1e11  # Later "seconds" are milliseconds, microseconds or nanoseconds.
# Dates as a spreadsheet's count of days, as 20260131, and with minutes or seconds after that.
_DATES_AS_NUMBERS = (44_000, 50_000), (2e7, 2.1e7), (2e11, 2.1e11), (2e13, 2.1e13)
_ANY = Quantity()
_PLACEHOLDERS, _MISSING = arrow.texts(PLACEHOLDERS), arrow.to_arrow(np.array([MISSING]))[0]

_Value = TypeVar("_Value")


def texts(column: Column, read: Callable[[str], str | None] = str) -> list[str | None]:
    """Return a column's texts, with None for empty cells. `read` converts each one."""
    place, distinct = names(column, read)
    return [distinct[at] for at in place.tolist()]


def names(
    column: Column, read: Callable[[str], str | None] = str
) -> tuple[Indices, list[str | None]]:
    """Return each row's index into a short list of names, and that list, which may repeat one."""
    return _each(column, as_text(column), lambda text: read(cleaned(text)), None)


def read_each(
    column: Column, read: Callable[[str], _Value | None], warnings: list[str] | None
) -> list[_Value | None]:
    """Read each cell. With `warnings`, a bad one is unknown, and is no error."""
    try:
        place, distinct = _distinct(_known(as_text(column)))
    except ParseError as error:
        if warnings is None:
            raise
        warnings.append(f"{error}; the column is left unknown")
        return [None] * len(column.lines)
    found: list[_Value | None] = []
    bad: dict[str, list[int]] = {}  # By what was expected.
    for at, text in enumerate(distinct.to_pylist()):
        try:
            found.append(None if text is None else read(cleaned(text)))
        except ValueError as error:
            found.append(None)
            bad.setdefault(str(error), []).append(at)
    for expected, places in bad.items():
        first, *others = np.flatnonzero(np.isin(place, places)).tolist()
        if warnings is None:
            raise column.error(first, expected)
        more = f", and on {plural(len(others), 'more line')}" * bool(others)
        warnings.append(f"{column.error(first, expected)}; left unknown here{more}")
    return [found[at] for at in place.tolist()]


def reworded(column: Column, words: Mapping[str, str]) -> Column:
    """Replace the cells that are among `words`, in any case. An empty meaning is unknown."""
    meanings = {word.strip().casefold(): meaning or None for word, meaning in words.items()}
    typed = as_text(column).to_pylist()
    meant = [text and meanings.get(text.casefold(), text) for text in typed]
    return replace(column, cells=pa.array(meant, pa.string()))


def numbers(column: Column, quantity: Quantity = _ANY) -> Doubles:
    """Return a column's numbers, with NaN for unknown ones."""
    cells = column.cells
    if not is_number(cells):
        cells = as_text(column)
    if (values := _cast(cells, pa.float64())) is not None:
        plain = arrow.to_numpy(values, np.float64)
        if is_number(cells) or not _holds(cells, cell_text.AMBIGUOUS, abs(plain) < 1000):
            return plain
    place, distinct = _each(column, _known(cells), _number_reader(column, quantity), np.nan)
    return np.array(distinct, np.float64)[place]


def counts(column: Column, unit: float = 1) -> Counts:
    """Return running totals in multiples of `unit`, exact to 64 bits, with MISSING for unknown."""
    cells, total = column.cells, "a running total of 0 or more"
    if unit == 1 and (exact := _cast(cells, pa.uint64())) is not None:
        known = exact.fill_null(_MISSING) if exact.null_count else exact
        return _supported(arrow.to_numpy(known, np.uint64))
    quantity = Quantity(whole=unit == 1)
    values = numbers(column, quantity) / unit
    _reject_rows(column, (values < 0) | (values > 2.0**64), total)
    raw = np.where(values < 2.0**64, values, 0).round().astype(np.uint64)
    raw[~(values < 2.0**64)] = MISSING
    if unit == 1 and pa.types.is_string(cells.type):
        if _holds(cells, cell_text.ROUNDED, values > 1e11):
            row = pc.index(pc.match_substring_regex(cells, cell_text.ROUNDED), True).as_py()
            raise column.error(row, "every digit of a total (a spreadsheet has rounded it)")
        read, large = _number_reader(column, quantity), np.flatnonzero(values >= _EXACT)
        exact = [
            min(int(read(text)), int(MISSING))
            for text in cells.take(arrow.to_arrow(large)).to_pylist()
        ]
        raw[large] = np.array(exact, np.uint64)
    return _supported(raw)


def _supported(raw: Counts) -> Counts:
    unsupported = raw == _UNSUPPORTED
    return np.where(unsupported, MISSING, raw) if unsupported.any() else raw


def times(column: Column) -> Doubles:
    """Return Unix seconds, with NaN for unknown times. A time with no zone is UTC."""
    cells = column.cells
    if pa.types.is_timestamp(cells.type):
        seconds = _seconds(cells)
    elif is_number(cells):
        seconds = _from_numbers(column, numbers(column))
    else:
        seconds = _from_text(column)
    _reject_rows(column, (seconds < 0) | (seconds >= _LAST_SECOND), cell_text.EXPECTED_TIME)
    return seconds


def _from_text(column: Column) -> Doubles:
    cells, origin = as_text(column), column.origin
    place, distinct = _distinct(cells)
    for zone in ("UTC", None):
        if (stamps := _cast(distinct, pa.timestamp("us", zone))) is not None:
            return _seconds(stamps)[place]
    if (values := _cast(distinct, pa.float64())) is not None:
        return _from_numbers(column, arrow.to_numpy(values, np.float64)[place])

    def read(text: str) -> float:
        with suppress(ValueError):
            if re.search(r"\d", text):
                return read_number(text, _ANY, origin.decimal_mark, origin.localised)
        return cell_text.read_time(text, origin.day_first)

    place, seconds = _each(column, _known(cells), read, np.nan)
    return _from_numbers(column, np.array(seconds, np.float64)[place])


def _from_numbers(column: Column, values: Doubles) -> Doubles:
    known = ~np.isnan(values)
    for low, high in _DATES_AS_NUMBERS:
        inside = (values >= low) & (values < high)
        # A time counted from 0 passes through these too, but does not start there.
        if inside.any() and (inside == known).all() and _is_first_part(column, known):
            _reject_rows(
                column, known, f"{cell_text.EXPECTED_TIME}, not a date written as a number"
            )
    for _ in range(3):
        if (finer := values >= _LAST_SECOND).any():
            values = np.where(finer, values / 1000, values)
    return values


def _is_first_part(column: Column, known: Any) -> bool:
    sample = column.origin.sample.get(normalize_name(column.name))
    return sample is not None and bool(pc.is_in(column.cells[int(known.argmax())], sample).as_py())


def _seconds(stamps: Any) -> Doubles:
    per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[stamps.type.unit]
    ticks: Doubles = arrow.to_numpy(stamps.cast(pa.int64()), np.int64).astype(np.float64)
    return ticks / float(per_second)


def _number_reader(column: Column, quantity: Quantity) -> Callable[[str], float]:
    origin = column.origin
    return lambda text: read_number(text, quantity, origin.decimal_mark, origin.localised)


def _each(
    column: Column, cells: Any, read: Callable[[str], _Value], unknown: _Value
) -> tuple[Indices, list[_Value]]:
    """Apply `read` once to each distinct cell. Its ValueError must say what was expected."""
    place, distinct = _distinct(cells)
    values: list[_Value] = []
    try:
        for text in distinct.to_pylist():
            values.append(unknown if text is None else read(text))
    except ValueError as error:
        raise column.error(int((place == len(values)).argmax()), str(error)) from None
    return place, values


def _distinct(cells: Any) -> tuple[Indices, Any]:
    """Return each row's index among the distinct cells, and those cells."""
    encoded = arrow.combined(pc.dictionary_encode(cells, null_encoding="encode"))
    return arrow.to_numpy(encoded.indices, np.int32).astype(np.intp), encoded.dictionary


def is_number(cells: Any) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    return any(is_kind(cells.type) for is_kind in kinds)


def as_text(column: Column) -> Any:
    try:
        return column.cells.cast(pa.string())
    except pa.ArrowException:
        raise column.error(0, "text or a number") from None


def _known(cells: Any) -> Any:
    return arrow.with_nulls(cells, pc.is_in(cells, _PLACEHOLDERS))


def _cast(cells: Any, kind: Any) -> Any:
    """Cast the cells to a type, or return None if any known cell cannot be cast."""
    if cells.type == kind:
        return cells
    if pa.types.is_string(cells.type):
        cells = _known(cells)
    with suppress(pa.ArrowException):
        for few in (1, 100):  # Failing cells are slow, so try a few before the whole column.
            cells.slice(0, few).cast(kind, safe=kind != pa.float64())
        return cells.cast(kind, safe=kind != pa.float64())
    return None


def _holds(cells: Any, pattern: str, among: Any) -> bool:
    chosen = cells.filter(arrow.to_arrow(among))
    return bool(pc.any(pc.match_substring_regex(chosen, pattern)).as_py())


def _reject_rows(column: Column, bad: np.ndarray[Any, Any], expected: str) -> None:
    if bad.any():
        raise column.error(int(bad.argmax()), expected)
