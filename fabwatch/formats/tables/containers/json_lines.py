"""JSON Lines: one object a row."""

import json
import re
from collections.abc import Iterator, Sequence
from io import TextIOWrapper
from typing import Any

import numpy as np
import pyarrow as pa

from fabwatch.formats.tables.containers import part
from fabwatch.formats.tables.containers.part import (
    NoHeaderError,
    TablePart,
    lacking,
    no_header,
    read_lines,
)
from fabwatch.util.errors import ParseError

_MAX_KEYS = 1000
_START = re.compile(r"\s*+(?:(?://|#|```).*\n\s*+)*+(?:\[\s*+)?\{")
_ONE_A_LINE = "expected one whole JSON object on each line, with no comma or comment"

# Numbers stay text, so that none is rounded on the way.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode


def recognise(block: bytes) -> bool:
    return b"{" in block and bool(_START.match(block.decode()))


def parts(block: bytes, text: TextIOWrapper, required: Sequence[str]) -> Iterator[TablePart]:
    """Yield the parts of a file. `block` is its first lines, and `text` is the rest.

    Each part also has the keys of the parts before it.
    """
    keys: dict[str, Any] = {}
    first = 1
    while block:
        rows, lines = [], []
        for number, line in enumerate(block.decode().split("\n"), first):
            if not line.strip():
                continue
            if (row := _object(line)) is None:
                if keys and not lacking(required, keys):
                    raise ParseError(_ONE_A_LINE, number)
                has_keys = all(f'"{name}"'.encode() in block for name in required)
                nearly = has_keys and not line.lstrip().startswith("{")
                raise NoHeaderError(f"{_ONE_A_LINE}; jq -c '.[]' splits an array", number, nearly)
            keys |= row
            if len(keys) > _MAX_KEYS:
                raise ParseError(f"more than the limit of {_MAX_KEYS:,} different keys", number)
            rows.append(row)
            lines.append(number)
        if lacking(required, keys):
            raise no_header(required, [(min(lines, default=first), list(keys))])
        part.check_cells(len(rows), len(keys), first)
        names = [key.encode(errors="replace").decode() for key in keys]
        columns = [_column([row.get(key) for row in rows]) for key in keys]
        yield TablePart(names, columns, np.array(lines, np.intp))
        first = number
        block = read_lines(text, part.PART_CHARACTERS, first)


def _object(line: str) -> dict[str, object] | None:
    try:
        row = _decode(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def _column(values: list[object]) -> Any:
    try:
        return pa.array(values, pa.string())
    except (pa.ArrowException, UnicodeError):
        return pa.array(map(_cell, values), pa.string())


def _cell(value: object) -> bytes | None:
    text = ",".join(map(str, value)) if isinstance(value, list) else value
    return None if text is None else str(text).encode(errors="replace")
