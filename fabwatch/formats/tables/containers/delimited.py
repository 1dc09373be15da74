"""CSV, with commas, tabs, semicolons or bars between its cells."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fabwatch.formats.tables.cell_text import PLACEHOLDERS
from fabwatch.formats.tables.containers import part
from fabwatch.formats.tables.containers.part import TablePart, Types, lacking, no_header, read_lines
from fabwatch.util.arrays import Indices
from fabwatch.util.arrow import texts, with_nulls
from fabwatch.util.errors import ParseError

_SEPARATORS = ",\t;|"
_HEADER_CHARACTERS = 1 << 17
# How much of a long table is sampled to find the plain numeric columns.
_TRIED_CHARACTERS = 1 << 16
_LINES_IN_A_ROW = 100  # A quoted cell may hold line breaks.

csv.field_size_limit(part.MAX_LINE)


def parts(
    block: bytes, text: io.TextIOWrapper, required: Sequence[str], types: Types
) -> Iterator[TablePart]:
    """Yield the parts of a CSV file. `block` is its first lines, and `text` is the rest."""
    names, separator, above = _header(
        block[: 4 * _HEADER_CHARACTERS].decode(errors="ignore"), required
    )
    block, first = b"".join(block.split(b"\n", above)[above:]), above + 1
    expected = {at: kind for at, name in enumerate(names) if (kind := types(name))}
    needed = next(x for x in range(len(names) + 1) if not lacking(required, names[:x]))
    typed: dict[int, Any] = {}  # Reading numbers directly is quicker, once they prove plain.
    sample: Sequence[Any] = ()
    if len(block) > 16 * _TRIED_CHARACTERS and expected:
        start = block[: block.rfind(b"\n", 0, _TRIED_CHARACTERS) + 1]
        if sample := _regular(start, separator, len(names), {}) or ():
            typed = _plain(sample, expected, separator)
    while True:
        block = _with_quotes_closed(block, text, first)
        columns = _regular(block, separator, len(names), typed) if typed else None
        if columns is None and (columns := _regular(block, separator, len(names), {})):
            typed = expected = _plain(columns, expected, separator)
        warnings: list[str] = []
        if columns is None:
            columns, lines = _irregular(
                block.decode(), separator, len(names), needed, first, warnings
            )
        else:
            lines = np.arange(first, first + len(columns[0]))
        localised = separator == ";"
        yield TablePart(names, columns, lines, localised, (), warnings, sample, header_line=above)
        first = int(lines[-1]) + 1 if len(lines) else first
        if not (block := read_lines(text, part.PART_CHARACTERS, first)):
            return


def _header(block: str, required: Sequence[str]) -> tuple[list[str], str, int]:
    """Find the header, and return its names, its separator and its last line number."""
    lines = block[:_HEADER_CHARACTERS].split("\n")[: part.HEADER_WITHIN]
    tried: list[tuple[int, list[str]]] = []
    for at, line in enumerate(lines):
        # The first name may be wrapped, which leaves its line with a quote and no separator.
        for separator in (each for each in _SEPARATORS if each in line or '"' in line):
            below = (each + "\n" for each in lines[at : at + _LINES_IN_A_ROW])
            reader = csv.reader(below, delimiter=separator, skipinitialspace=True)
            if not lacking(required, names := next(reader)):
                return names, separator, at + reader.line_num
            tried.append((at + 1, names))
    raise no_header(required, tried)


def _with_quotes_closed(block: bytes, text: io.TextIOWrapper, first: int) -> bytes:
    """Extend a block with more lines until it no longer ends inside a quoted cell."""
    quotes = block.count(b'"') if b'"' in block else 0
    more: list[bytes] = []
    while quotes % 2 and len(more) < _LINES_IN_A_ROW:
        more.append(read_lines(text, 0, first))
        quotes += more[-1].count(b'"')
    return b"".join([block, *more])


def _regular(block: bytes, separator: str, width: int, typed: dict[int, Any]) -> list[Any] | None:
    """Parse a block quickly. Return None unless each line is a full row of the given types."""
    quoted = b'"' in block
    if quoted and (block.count(b'"') % 2 or b' "' in block):
        return None
    types = {str(at): typed.get(at, pa.string()) for at in range(width)}
    # Arrow's threads let go of their input late, and abort if it is Python's and Python is exiting.
    copy = pa.allocate_buffer(len(block))
    memoryview(copy).cast("B")[:] = block
    try:
        table = pyarrow.csv.read_csv(
            copy,
            pyarrow.csv.ReadOptions(column_names=list(types)),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=quoted, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=types, null_values=["", *PLACEHOLDERS]
            ),
        )
    except pa.ArrowInvalid:
        return None
    if quoted and len(table) != block.count(b"\n", 0, -1) + 1:
        return None
    return list(table.columns)


def _plain(columns: Sequence[Any], expected: dict[int, Any], separator: str) -> dict[int, Any]:
    """Return the expected types that the columns can be cast to without ambiguity, as in 1.600."""
    plain, ambiguous = {}, separator == ";"
    for at, kind in expected.items():
        cells = columns[at]
        with suppress(pa.ArrowInvalid):
            with_nulls(cells, pc.is_in(cells, texts(["", *PLACEHOLDERS]))).cast(kind)
            plain[at] = kind
        ambiguous = ambiguous or (
            at not in plain and pc.any(pc.match_substring(cells, ",")).as_py()
        )
    return {at: kind for at, kind in plain.items() if not ambiguous or pa.types.is_integer(kind)}


def _irregular(
    block: str, separator: str, width: int, needed: int, first: int, warnings: list[str]
) -> tuple[list[Any], Indices]:
    """Parse a block slowly, padding short rows. A last row needs at least `needed` cells."""
    part.check_cells(block.count("\n"), width, first)
    written = io.StringIO(block if block.endswith("\n") else block + "\n").readlines()
    reader = csv.reader(written, delimiter=separator, skipinitialspace=True)
    rows, lines, start = [], [], 0
    for row in reader:
        if any("\n" in cell for cell in row):
            _check_quotes(written[start : reader.line_num], separator, first + start)
        if any(cell.strip() for cell in row[width:]):
            raise ParseError(
                f"{len(row)} cells under {width} headers;"
                f" put quotes around any cell that holds {separator!r}",
                first + start,
            )
        rows.append((row + [""] * width)[:width])
        start = reader.line_num
        lines.append(first + start - 1)
    if block and not block.endswith("\n") and len(row) < width and any(map(str.strip, row)):
        is_note, reason = row[0].startswith(("#", "`")), "it has too few cells and no newline"
        if not is_note and not any(rows[-1][max(needed - 1, 0) :]):
            rows.pop()
            warnings.append(f"skipped line {lines.pop()}: {reason}; is the file cut off?")
        elif len(row) > 1:
            warnings.append(f"line {lines[-1]}: {reason}; is the file cut off?")
    columns = [pa.array([row[at] for row in rows], pa.string()) for at in range(width)]
    return columns, np.array(lines, np.intp)


def _check_quotes(lines: Sequence[str], separator: str, first: int) -> None:
    """Raise if a quote is left open, since it would swallow the rows below it."""
    try:
        next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise ParseError("a quote opens a cell, and none closes it; add one", first) from None
