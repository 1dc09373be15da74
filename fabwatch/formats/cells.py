"""A table's cells as names, numbers, counts and times. Nothing doubtful is guessed."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fabwatch.formats.table import Column, without_placeholders
from fabwatch.model.arrays import Counts, Doubles, Indices
from fabwatch.model.batch import MISSING

_UNSUPPORTED = MISSING - np.uint64(1)  # How ibdiagnet marks a counter that a device lacks.
_LAST_SECOND = 1e11  # Later "seconds" are milliseconds, microseconds or nanoseconds.
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_WORDS = {"true": "1", "yes": "1", "up": "1", "false": "0", "no": "0", "down": "0"}
_NUMBER = "a number, with a decimal point and no thousands separator"


def _is_text(cells: Any) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def _as_text(column: Column) -> Any:
    try:
        return column.cells.cast(pa.string())
    except pa.ArrowException:
        raise column.error(0, "text or a number") from None


def texts(column: Column) -> list[str | None]:
    return list(_as_text(column).to_pylist())


def names(column: Column) -> tuple[Indices, list[str]]:
    """Each row's place in the list of distinct names."""
    cells = _as_text(column)
    distinct = pc.unique(cells)
    return np.asarray(pc.index_in(cells, distinct), np.intp), distinct.to_pylist()


def numbers(column: Column) -> Doubles:
    """NaN where unknown."""
    try:
        return np.asarray(column.cells.cast(pa.float64(), safe=False), np.float64)
    except pa.ArrowException:
        cells = pd.Series(without_placeholders(_as_text(column)).to_pylist(), dtype=object)
    cells = cells.map(lambda cell: _WORDS.get(cell.lower(), cell), na_action="ignore")
    values = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64)
    _refuse(column, np.isnan(values) & cells.notna().to_numpy(), _NUMBER)
    return values


def counts(column: Column, unit: float = 1) -> Counts:
    """Running totals in multiples of `unit`: exact to 64 bits, and MISSING where unknown."""
    cells = column.cells
    for attempt in range(2 if unit == 1 else 0):
        try:
            cells = without_placeholders(cells) if attempt and _is_text(cells) else cells
            raw = np.asarray(
                cells.cast(pa.uint64()).fill_null(pa.scalar(int(MISSING), pa.uint64()))
            )
            return np.where(raw == _UNSUPPORTED, MISSING, raw)
        except pa.ArrowException:
            continue
    values = numbers(column) / unit
    _refuse(column, (values < 0) | (values >= 2.0**64), "a running total of 0 or more")
    raw = np.nan_to_num(values).round().astype(np.uint64)
    if unit == 1 and _is_text(cells):  # One "12.0" must not round the column's large integers.
        whole = pc.match_substring_regex(cells, r"^[0-9]{1,20}$").fill_null(False)
        raw[np.asarray(whole)] = np.asarray(cells.filter(whole).cast(pa.uint64()))
    return np.where(np.isnan(values), MISSING, raw)


def times(column: Column) -> Doubles:
    """Unix seconds, and NaN where unknown. An ISO time with no zone is UTC."""
    cells = column.cells
    if pa.types.is_timestamp(cells.type):
        per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[cells.type.unit]
        seconds = np.asarray(cells.cast(pa.int64()).cast(pa.float64(), safe=False)) / per_second
    else:
        cells = _as_text(column)
        distinct = pc.unique(cells)
        seconds = _parse_times(without_placeholders(distinct).to_pylist())
        seconds = seconds[np.asarray(pc.index_in(cells, distinct), np.intp)]
    _refuse(
        column,
        (seconds < 0) | (seconds >= _LAST_SECOND),
        "Unix seconds, or an ISO 8601 time such as 2026-01-31T14:00:00Z",
    )
    return np.asarray(seconds, np.float64)


def _parse_times(distinct: list[str | None]) -> Doubles:
    """Infinite where a time cannot be read."""
    text = pd.Series(distinct, dtype=object)
    seconds = pd.to_numeric(text, errors="coerce").to_numpy(np.float64, copy=True)
    for _ in range(3):
        seconds[seconds >= _LAST_SECOND] /= 1000
    iso = np.array([bool(each and _ISO_DATE.match(each)) for each in distinct], np.bool_)
    if iso.any():
        stamps = text[iso].str.replace(r" ?UTC$", "Z", regex=True)
        moments = pd.to_datetime(stamps, format="ISO8601", utc=True, errors="coerce")
        seconds[iso] = (moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
    seconds[np.isnan(seconds) & text.notna().to_numpy()] = np.inf
    return seconds


def _refuse(column: Column, bad: np.ndarray[Any, Any], expected: str) -> None:
    if bad.any():
        raise column.error(int(bad.argmax()), expected)
