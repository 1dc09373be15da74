"""Users' tables (CSV, JSON Lines, Parquet and Excel) as named columns with line numbers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabwatch.formats.tables.columns import Column, Origin, ParsedTable
from fabwatch.formats.tables.containers import delimited, json_lines, parquet, part, workbook
from fabwatch.formats.tables.containers.part import Aliased, TablePart, Types, read_lines
from fabwatch.formats.text import Content, open_content, text_stream
from fabwatch.model.catalogue import normalize_name
from fabwatch.util.arrays import Bools
from fabwatch.util.arrow import combined, to_arrow, to_numpy, with_nulls
from fabwatch.util.errors import ParseError

MAX_BYTES = 8 << 30  # In memory. Parquet can hold far more than its own size.
MAX_ROWS = 20_000_000  # Of a table whose rows become objects.
MEASURE_ABOVE = 256 << 20  # Bytes of cells. A larger table is measured before it is kept.
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)

_Named = dict[str, tuple[str, Any]]  # By normalized name: the header as typed, and the cells.


def parse_table(data: Content, required: Sequence[str], max_rows: int = MAX_ROWS) -> ParsedTable:
    """Read a table whole. One that is over a limit is refused before it fills memory."""
    parts: list[ParsedTable] = []
    size = 0
    for each in limited_parts(data, required, max_rows):
        size += _size(each)
        if size > MEASURE_ABOVE:
            parts.clear()
        else:
            parts.append(each)
    parts = parts or list(limited_parts(data, required, max_rows))
    lines = np.concatenate([each.lines for each in parts])
    columns = {
        name: replace(column, cells=_joined(parts, name, column.cells.type), lines=lines)
        for name, column in parts[-1].columns.items()
    }
    warnings = dict.fromkeys(warning for each in parts for warning in each.warnings)
    return ParsedTable(columns, lines, parts[0].origin, list(warnings))


def limited_parts(data: Content, required: Sequence[str], max_rows: int) -> Iterator[ParsedTable]:
    rows = size = 0
    with open_content(data) as stream:
        for each in parse_parts(stream, required):
            rows, size = rows + len(each.lines), size + _size(each)
            if max(rows, each.origin.rows) > max_rows:
                raise ParseError(f"over the limit of {max_rows:,} rows; split it")
            if size > MAX_BYTES:
                limit = f"{MAX_BYTES >> 30} GiB"
                raise ParseError(f"its cells are over the limit of {limit}; split it")
            yield each


def _size(table: ParsedTable) -> int:
    return table.lines.nbytes + sum(int(column.cells.nbytes) for column in table.columns.values())


def parse_parts(
    stream: Any, required: Sequence[str], types: Types = lambda _: None, first: int | None = None
) -> Iterator[ParsedTable]:
    """Yield a table of any size as small tables. The stream must support `peek`.

    `first` sets the approximate size in characters of a text file's first part.
    """
    origin = None
    for each in _parts(stream, required, types, first or part.PART_CHARACTERS):
        named, warnings = _named(each, required)
        starts = origin is None
        cells = {key: column for key, (_, column) in named.items()}
        if starts and each.sample:
            written = dict(zip(map(normalize_name, each.names), each.sample, strict=True))
            cells = {
                x: y if y.type == pa.string() else _trimmed(written[x]) for x, y in cells.items()
            }
        origin = origin or Origin(cells, each.localised, each.sheets, each.file_rows)
        table = _table(named, each.lines, origin, warnings)
        keep = data_rows(table, required, starts)
        if not keep.all():
            kept = to_arrow(keep)
            named = {key: (name, column.filter(kept)) for key, (name, column) in named.items()}
            table = _table(named, each.lines[keep], origin, warnings)
        yield table


def needs_seeking(stream: Any) -> bool:
    """Tell whether the stream is Parquet or a workbook, which need random access."""
    return bool(stream.peek(4).startswith((parquet.MARK, workbook.MARK)))


def _parts(stream: Any, required: Sequence[str], types: Types, first: int) -> Iterator[TablePart]:
    start = stream.peek(4)
    if start.startswith(parquet.MARK):
        yield from parquet.parts(stream, required)
    elif start.startswith(workbook.MARK):
        yield workbook.read(stream, required)
    elif start.startswith(workbook.OLD_MARK):
        raise ParseError("an .xls workbook, or one with a password; save it as plain .xlsx or CSV")
    else:
        with text_stream(stream, start) as text:
            block = read_lines(text, first, 1)
            if json_lines.recognise(block):
                yield from json_lines.parts(block, text, required)
            else:
                yield from delimited.parts(block, text, required, types)


def _named(part: TablePart, required: Sequence[str]) -> tuple[_Named, list[str]]:
    named: _Named = {}
    keys: Sequence[str | None] = list(map(normalize_name, part.names))
    warnings = list(part.warnings)
    if isinstance(required, Aliased):
        place, clashes = Origin({}, False, part.sheets).place(part.header_line), list[str]()
        try:
            keys = required.keys(part.names, clashes)
        except ParseError as error:
            raise ParseError(f"{place}: {error}") from None
        warnings += (f"{place}: {each}" for each in clashes)
    columns = zip(keys, part.names, map(_trimmed, part.columns), strict=True)
    for at, (key, name, cells) in enumerate(columns):
        if key in named:
            raise ParseError(f"the header has two columns named {name!r}; remove one")
        if key:
            named[key] = name.strip(), cells
        elif key == "" and at and cells.null_count < len(cells):  # The first is pandas' index.
            warnings.append(f"skipped column {at + 1}, which has values but no name")
    return named, warnings


def _table(named: _Named, lines: Any, origin: Origin, warnings: list[str]) -> ParsedTable:
    columns = {key: Column(name, cells, lines, origin) for key, (name, cells) in named.items()}
    return ParsedTable(columns, lines, origin, warnings)


def _trimmed(cells: Any) -> Any:
    """Return the cells as one array, with text trimmed and blanks as null."""
    cells = combined(cells)
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    if cells.type not in (pa.null(), pa.string(), pa.large_string(), pa.string_view()):
        return cells
    cells = cells.cast(pa.string())
    # As signed bytes, all that is not ASCII is less than a space too.
    if np.frombuffer(cells.buffers()[2] or b"", np.int8).min(initial=127) <= ord(" "):
        cells = pc.utf8_trim_whitespace(cells)
    blank = to_numpy(pc.binary_length(cells), np.int32) == 0
    return with_nulls(cells, to_arrow(blank)) if blank.any() else cells


def _joined(parts: Sequence[ParsedTable], name: str, kind: Any) -> Any:
    return pa.chunked_array(
        each.columns[name].cells if name in each.columns else pa.nulls(len(each.lines), kind)
        for each in parts
    )


def data_rows(table: ParsedTable, required: Sequence[str], starts: bool) -> Bools:
    """Select the rows that hold data, and not blanks, units, totals, notes or headers.

    `starts` is true for the first part of a file.
    """
    filled = np.zeros(len(table.lines), np.int32)
    needed = [table.columns[normalize_name(name)].cells for name in required]
    if any(cells.null_count for cells in needed):
        for column in table.columns.values():
            filled += to_numpy(column.cells.is_valid(), np.bool_)
        keep: Bools = filled > 0
    else:
        keep = np.ones(len(table.lines), np.bool_)
    keep[list(_headers(table, required[0]))] = False
    rows = np.flatnonzero(keep)
    for row in sorted({*rows[:1].tolist(), *rows[-1:].tolist(), *np.flatnonzero(filled == 1)}):
        if reason := _skip_reason(_row_texts(table, row), required, starts and row == rows[0]):
            table.skip(int(table.lines[row]), reason)
            keep[row] = False
    return keep


def _skip_reason(cells: dict[str, str], required: Sequence[str], is_first: bool) -> str | None:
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
        header = [normalize_name(each.name) for each in table.columns.values()]
        names = list(map(normalize_name, _row_texts(table, row).values()))
        if names == header:
            yield row
        elif sum(text in header for text in names) > 1:
            message = "a second header, with other columns; give each table its own file"
            raise table.origin.error(message, int(table.lines[row]))


def _row_texts(table: ParsedTable, row: int) -> dict[str, str]:
    return {name: _text(column.cells[row]) for name, column in table.columns.items()}


def _text(cell: Any) -> str:
    if not cell.is_valid:
        return ""
    return str(cell.as_py()) if pa.types.is_string(cell.type) else "0"
