"""Users' tables (CSV, TSV, JSON Lines and Parquet) as named columns with line numbers."""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fabwatch.formats.text import to_utf8
from fabwatch.model.arrays import Indices
from fabwatch.model.catalogue import fold
from fabwatch.model.errors import ParseError

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 1 << 16  # Bytes. A title or notes may come first.
_UNKNOWN = ["", "N/A", "n/a", "NA", "NaN", "nan", "null", "NULL", "None", "#N/A", "-"]


class NoHeaderError(ParseError):
    """The data is not a table with the wanted columns."""


@dataclass(frozen=True, slots=True)
class Column:
    name: str  # As typed.
    cells: Any  # A pyarrow array. Unknown is null.
    lines: Indices

    def error(self, row: int, expected: str) -> ParseError:
        cell = self.cells[row].as_py()
        found = "nothing" if cell is None else repr(str(cell)[:80])
        return ParseError(f"{self.name}: expected {expected}, got {found}", int(self.lines[row]))


@dataclass(frozen=True, slots=True)
class Table:
    columns: Mapping[str, Column]  # By folded name.
    lines: Indices
    warnings: list[str] = field(default_factory=list)  # What its parser had to leave out.

    def require(self, name: str) -> Column:
        column = self.columns[fold(name)]
        if column.cells.null_count:
            raise column.error(pc.index(column.cells.is_null(), True).as_py(), "a value")
        return column

    def left_out(self, known: Sequence[str]) -> list[str]:
        """Once it has been parsed: the warnings, with one for each unknown column."""
        folded = set(map(fold, known))
        unknown = [skipped(each.name) for name, each in self.columns.items() if name not in folded]
        return unknown + self.warnings


def skipped(name: str) -> str:
    return f"skipped the unknown column {name!r}"


def parse_table(data: bytes, required: Sequence[str]) -> Table:
    wanted = set(map(fold, required))
    if data.startswith(b"PAR1"):
        names, arrays, lines = _parquet(data)
    elif (data := to_utf8(data))[:_HEADER_WITHIN].lstrip().startswith(b"{"):
        names, arrays, lines = _json_lines(data)
    else:
        names, arrays, lines = _delimited(data, required)
    if not wanted <= set(map(fold, names)):
        raise _no_header(required, names)

    arrays = [_tidy(array) for array in arrays]
    if all(array.null_count for array in arrays):
        filled = np.logical_or.reduce([np.asarray(array.is_valid()) for array in arrays])
        arrays, lines = [array.filter(filled) for array in arrays], lines[filled]
    columns: dict[str, Column] = {}
    for name, array in zip(names, arrays, strict=True):
        if fold(name) in columns:
            raise ParseError(f"there are two columns named {name!r}; remove one")
        if fold(name):
            columns[fold(name)] = Column(name.strip(), array, lines)
    return Table(columns, lines)


_Raw = tuple[list[str], list[Any], Indices]


def _no_header(required: Sequence[str], found: Sequence[str]) -> NoHeaderError:
    lacking = [name for name in required if fold(name) not in map(fold, found)]
    return NoHeaderError(
        f"no column named {', '.join(lacking)}; the header needs {', '.join(required)}"
    )


def _tidy(array: Any) -> Any:
    if pa.types.is_dictionary(array.type) or pa.types.is_null(array.type):
        array = array.cast(pa.string())
    if not (pa.types.is_string(array.type) or pa.types.is_large_string(array.type)):
        return array
    array = pc.utf8_trim_whitespace(array)
    blank = pc.equal(array, "")
    return pc.if_else(blank, None, array) if pc.any(blank).as_py() else array


def without_placeholders(cells: Any) -> Any:
    """Text cells with N/A and its like made null. Not for names, which are kept as typed."""
    return pc.if_else(pc.is_in(cells, pa.array(_UNKNOWN, cells.type)), None, cells)


def _parquet(data: bytes) -> _Raw:
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(pa.BufferReader(data)).read()
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ParseError(f"damaged Parquet: {str(error).splitlines()[0]}") from None
    return table.column_names, table.columns, np.arange(1, len(table) + 1)


def _json_lines(data: bytes) -> _Raw:
    rows: list[dict[str, object]] = []
    lines = []
    for number, line in enumerate(data.splitlines(), 1):
        if line.strip():
            try:
                # Numbers stay text, so that none is rounded on the way.
                row = json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                kind = ParseError if rows else NoHeaderError
                raise kind("expected one whole JSON object on each line", number)
            rows.append(row)
            lines.append(number)
    names = list(dict.fromkeys(name for row in rows for name in row))
    arrays = [pa.array([_json_cell(row.get(name)) for row in rows], pa.string()) for name in names]
    return names, arrays, np.array(lines, np.intp)


def _json_cell(value: object) -> bytes | None:
    text = ",".join(map(str, value)) if isinstance(value, list) else value
    return None if text is None else str(text).encode(errors="replace")


def _delimited(data: bytes, required: Sequence[str]) -> _Raw:
    wanted = set(map(fold, required))
    start = 0
    closest: list[str] = []
    for number, line in enumerate(data[:_HEADER_WITHIN].splitlines(keepends=True), 1):
        start += len(line)
        for delimiter in _DELIMITERS:
            names = [
                name.strip(' "\r\n') for name in line.decode(errors="replace").split(delimiter)
            ]
            if wanted <= set(map(fold, names)):
                return names, *_cells(memoryview(data)[start:], delimiter, len(names), number + 1)
            closest = max(closest, names, key=lambda each: len(wanted & set(map(fold, each))))
    raise _no_header(required, closest)


def _cells(body: memoryview, delimiter: str, width: int, first: int) -> tuple[list[Any], Indices]:
    names = [str(index) for index in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(body)),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        return table.columns, np.arange(first, first + len(table))
    except pa.ArrowInvalid:  # Ragged rows, which the slow reader can pad or point to.
        numbered = list(_ragged_rows(bytes(body).decode(), delimiter, width, first))
        arrays = [pa.array([row[at] for _, row in numbered], pa.string()) for at in range(width)]
        return arrays, np.array([number for number, _ in numbered], np.intp)


def _ragged_rows(
    text: str, delimiter: str, width: int, first: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            number = first + reader.line_num - 1
            if any(cell.strip() for cell in row[width:]):
                raise ParseError(
                    f"{len(row)} cells under {width} headers;"
                    f" put quotes around any cell that holds {delimiter!r}",
                    number,
                )
            yield number, row + [""] * (width - len(row))
    except csv.Error as error:
        raise ParseError(str(error), first + reader.line_num - 1) from None
