"""A part of a table: some rows as they were written, whatever the file format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from io import TextIOWrapper
from typing import Any

from fabwatch.formats.text import with_plain_line_ends
from fabwatch.model.catalogue import normalize_name
from fabwatch.util.arrays import Indices
from fabwatch.util.errors import ParseError

PART_CHARACTERS = 8 << 20
MAX_LINE = 64 << 20  # A million hosts, each written out, fit in it.
MAX_PART_CELLS = 32 << 20  # Only rows that leave out most of their cells reach it.
HEADER_WITHIN = 1000  # Rows. A title or notes may come first.
# A workbook row's line number is its sheet's index times this, plus its row number.
SHEET_ROWS = 1 << 21

# The pyarrow type that a column is expected to have, by its name. None for text.
Types = Callable[[str], Any]


@dataclass(frozen=True, slots=True)
class TablePart:
    names: Sequence[str]
    columns: Sequence[Any]  # pyarrow arrays.
    lines: Indices
    # Whether the file is of a kind in which 1.600 is as likely to be 1600 as 1.6.
    localised: bool = False
    sheets: Sequence[str] = ()
    warnings: list[str] = field(default_factory=list)
    sample: Sequence[Any] = ()  # Each column's first cells as text, if it may have been converted.
    file_rows: int = 0  # In all its parts, if the file says.
    header_line: int = 1


class Aliased(tuple[str, ...], ABC):
    """The required columns of a table whose header may name its columns in other ways."""

    hint: str  # Ends the message about a missing column.

    @abstractmethod
    def found(self, names: Sequence[str]) -> set[str]:
        """Return the normalized columns that a header has."""

    @abstractmethod
    def keys(self, names: Sequence[str], warnings: list[str]) -> list[str | None]:
        """Return each header's normalized column, or None to leave it out."""


class NoHeaderError(ParseError):
    """The data is not a table with the wanted columns."""

    def __init__(
        self, message: str, line: int | None = None, nearly: bool = False, found: int = 0
    ) -> None:
        super().__init__(message, line)
        self.found = found  # How many of them it has.
        self.nearly = nearly  # The file seems intended as such a table.


def lacking(required: Sequence[str], names: Iterable[str]) -> list[str]:
    found = (
        required.found([*names])
        if isinstance(required, Aliased)
        else set(map(normalize_name, names))
    )
    return [name for name in required if normalize_name(name) not in found]


def no_header(
    required: Sequence[str], rows: Iterable[tuple[int | None, Sequence[str]]]
) -> NoHeaderError:
    """Build the error for a missing header, pointing to the row that comes closest."""
    gaps = ((lacking(required, names), line) for line, names in rows)
    absent, line = min(gaps, key=lambda gap: len(gap[0]), default=(list(required), 1))
    message = f"no column named {', '.join(absent)}; the header needs {', '.join(required)}"
    if len(absent) == len(required):
        message += ", with commas, semicolons or tabs between them"
    message += required.hint if isinstance(required, Aliased) else ""
    found = len(required) - len(absent)
    return NoHeaderError(message, line, found >= 2, found)


def check_cells(rows: int, columns: int, line: int) -> None:
    """Refuse a part whose short rows would fill memory once they are padded."""
    if rows * columns > MAX_PART_CELLS:
        message = f"{rows:,} rows leave out most of the {columns:,} columns; remove the unused ones"
        raise ParseError(message, line)


def read_lines(text: TextIOWrapper, characters: int, first: int) -> bytes:
    """Read whole lines as UTF-8, about `characters` in all. `first` is the first line's number."""
    source: Any = text.buffer if text.encoding == "utf-8" else text  # ASCII needs no decoding.
    start, rest = source.read(characters), source.readline(MAX_LINE)
    block: bytes = (start + rest).encode() if source is text else start + rest
    if len(rest) == MAX_LINE:
        message = f"longer than the limit of {MAX_LINE >> 20} MiB for a line"
        raise ParseError(message, first + block.count(b"\n", 0, -1))
    if block.isascii() and b"\r" not in block:
        return block
    return with_plain_line_ends(block.decode(errors="replace")).encode()
