"""Tables, saved in the ways that users save them."""

import csv
import io
import json

import openpyxl
import pandas as pd

from fabwatch.formats.tables import trace
from fabwatch.formats.tables.table import parse_table


def parsed(format, parse, content):
    """What a table parser makes of text or bytes, and its warnings."""
    required = trace.REQUIRED if format is trace else format.required
    table = parse_table(content.encode() if isinstance(content, str) else content, required)
    return parse(table), table.warnings


def workbook(change=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def json_lines(text):
    """An empty cell has no key."""
    rows = csv.DictReader(io.StringIO(text))
    return "".join(json.dumps({k: v for k, v in row.items() if v}) + "\n" for row in rows).encode()


def parquet(text):
    frame = pd.read_csv(io.StringIO(text), dtype_backend="pyarrow", dtype={"port": str})
    return frame.to_parquet(row_group_size=70)
