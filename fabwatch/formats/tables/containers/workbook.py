"""Excel workbooks. The visible sheets that have the header are one table."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from datetime import date, time
from itertools import islice
from typing import IO, Any

import numpy as np
import pyarrow as pa

from fabwatch.formats.tables.containers.part import (
    HEADER_WITHIN,
    SHEET_ROWS,
    TablePart,
    lacking,
    no_header,
)
from fabwatch.model.catalogue import normalize_name
from fabwatch.util.errors import ParseError
from fabwatch.util.units import list_some

MARK = b"PK\x03\x04"
OLD_MARK = b"\xd0\xcf\x11\xe0"  # .xls, and any workbook with a password.
MAX_UNZIPPED = 512 << 20
MAX_CELLS = 20_000_000

_MAX_COLUMNS = 1000
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+[0-9]+:[A-Z]+[0-9]+)""")
_UNCALCULATED = re.compile(
    rb'<c r="([A-Z]+[0-9]+)"(?: s="[0-9]+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)

_Rows = dict[int, list[Any]]  # By number.


def read(stream: IO[bytes], required: Sequence[str]) -> TablePart:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of the features that openpyxl lacks.
            sheets = dict(_sheets(stream, required))
    except ParseError:
        raise
    except Exception as error:  # On a damaged file, openpyxl raises whatever it runs into.
        reason = str(error).partition("\n")[0][:80]
        raise ParseError(f"not a whole .xlsx workbook ({reason}); save it as one") from None
    # A sheet with fabwatch's own headers may have been made from one with an inventory's.
    own = {x: y for x, y in sheets.items() if not lacking([*required], map(str, y[min(y)]))}
    others = [x for x in sheets if own and x not in own]
    notes = [f"skipped the sheets with other headers: {list_some(others)}"] * bool(others)
    sheets = own or sheets
    header_line = min(next(iter(sheets.values())))
    names: dict[tuple[str, int], str] = {}
    records, lines = [], []
    for place, rows in enumerate(sheets.values()):
        header = [_text(cell) or "" for cell in rows.pop(min(rows))]
        normalized = list(map(normalize_name, header))
        keys = [(name, normalized[:at].count(name)) for at, name in enumerate(normalized)]
        names |= zip(keys, header, strict=True)
        records += [dict(zip(keys, row, strict=True)) for row in rows.values()]
        lines += [place * SHEET_ROWS + number for number in rows]
    columns = [_column([record.get(key) for record in records]) for key in names]
    notes += [f"read these sheets as one table: {list_some(list(sheets))}"] * (len(sheets) > 1)
    return TablePart(
        list(names.values()),
        columns,
        np.array(lines, np.intp),
        True,
        list(sheets),
        notes,
        header_line=header_line,
    )


def _sheets(stream: IO[bytes], required: Sequence[str]) -> Iterator[tuple[str, _Rows]]:
    """Yield the title and rows of each visible sheet that has the header, from the header down."""
    import openpyxl

    _check_size(zipfile.ZipFile(stream))
    book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
    visible: list[Any] = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    closest: list[str] = []
    room = MAX_CELLS
    for sheet in visible:
        sheet.reset_dimensions()  # Some programs write wrong ones.
        top = sheet.iter_rows(max_row=HEADER_WITHIN, max_col=_MAX_COLUMNS, values_only=True)
        for number, row in enumerate(top, 1):
            names = [cell for cell in row if isinstance(cell, str)]
            closest = min(closest, names, key=lambda each: len(lacking(required, each)))
            if len(names) > 1 and not lacking(required, names):
                width = max(at for at, cell in enumerate(row, 1) if cell is not None)
                rows = _rows(sheet, number, width, room)
                room -= len(rows) * width
                yield sheet.title, rows
                break
    if room == MAX_CELLS:
        raise no_header(required, [(None, closest)])


def _check_size(archive: zipfile.ZipFile) -> None:
    """Count cells in the XML, which takes seconds where openpyxl would take minutes."""
    # zipfile never gives more of a member than its listed size.
    if sum(member.file_size for member in archive.infolist()) > MAX_UNZIPPED:
        raise ParseError(f"over the limit of {MAX_UNZIPPED >> 20} MiB unzipped; save it as CSV")
    cells = 0
    for member in archive.infolist():
        with archive.open(member) as xml:
            while chunk := xml.read(1 << 20):
                cells += chunk.count(b"</c>")
    if cells > MAX_CELLS:
        raise _too_many_cells()


def _too_many_cells() -> ParseError:
    return ParseError(f"over the limit of {MAX_CELLS:,} cells; save it as CSV")


def _rows(sheet: Any, header: int, width: int, room: int) -> _Rows:
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    rows: _Rows = {}
    below = sheet.iter_rows(min_row=header, max_col=width, values_only=True)
    for number, row in enumerate(islice(below, SHEET_ROWS - header), header):
        if row.count(None) < len(row):
            rows[number] = list(row)
        if len(rows) * width > room:
            raise _too_many_cells()
    # openpyxl's read-only mode reports neither uncalculated formulas nor merged cells.
    with sheet._get_source() as source:
        xml = source.read()
    for cell in map(bytes.decode, _UNCALCULATED.findall(xml)):
        row_number, column = coordinate_to_tuple(cell)
        if row_number in rows and column <= width:
            raise ParseError(
                f"sheet {sheet.title!r}, cell {cell}: a formula with no result;"
                " open the workbook in a spreadsheet and save it"
            )
    # A cell that is merged downwards, such as a switch beside its ports, holds for each row.
    for cells in _MERGED.findall(xml):
        left, top, _, bottom = (each or 0 for each in range_boundaries(cells.decode()))
        if top > header and top in rows and left <= width:
            for number in filter(rows.__contains__, range(top, min(bottom, SHEET_ROWS) + 1)):
                rows[number][left - 1] = rows[top][left - 1]
    return rows


def _column(cells: list[Any]) -> Any:
    """Build a column, keeping numbers as numbers, since as text they could be ambiguous."""
    if all(x is None or (type(x) in (int, float) and abs(x) < 1e15) for x in cells):
        whole = all(x is None or x == int(x) for x in cells)
        return pa.array(cells, pa.float64()).cast(pa.int64() if whole else pa.float64())
    return pa.array(map(_text, cells), pa.string())


def _text(cell: object) -> str | None:
    if isinstance(cell, date | time):
        return cell.isoformat()
    return None if cell is None else str(cell)
