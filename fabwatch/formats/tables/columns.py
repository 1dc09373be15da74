"""A table in memory: named columns, and where each row came from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fabwatch.formats.tables import cell_text
from fabwatch.formats.tables.containers.part import SHEET_ROWS
from fabwatch.model.catalogue import normalize_name
from fabwatch.util.arrays import Indices
from fabwatch.util.errors import ParseError

_LABEL = re.compile(r"(port|node|rack)[ab]?|job|nodes|host|name|cable|comment|module.*")


@dataclass(frozen=True)
class Origin:
    """The conventions of a table's file. The first part decides them for all parts."""

    sample: Mapping[str, Any]  # The first part's cells, by normalized name.
    localised: bool
    sheets: Sequence[str]
    rows: int = 0  # In the whole file, if it says.

    @cached_property
    def decimal_mark(self) -> str | None:
        marks = [mark for mark, proof in cell_text.PROOFS.items() if self._holds(proof)]
        return marks[0] if len(marks) == 1 else None

    @cached_property
    def day_first(self) -> bool | None:
        day, month = self._holds(cell_text.DAY_FIRST), self._holds(cell_text.MONTH_FIRST)
        return None if day == month else day

    def place(self, line: int) -> str:
        if not self.sheets:
            return f"line {line}"
        return f"sheet {self.sheets[line // SHEET_ROWS]!r}, row {line % SHEET_ROWS}"

    def error(self, message: str, line: int) -> ParseError:
        return ParseError(f"{self.place(line)}: {message}")

    def _holds(self, pattern: str) -> bool:
        """Search the text columns for a pattern, except names such as port 1.1."""
        return any(
            pc.any(pc.match_substring_regex(cells, pattern)).as_py()
            for name, cells in self.sample.items()
            if pa.types.is_string(cells.type) and not _LABEL.fullmatch(name)
        )


@dataclass(frozen=True, slots=True)
class Column:
    name: str  # As typed.
    cells: Any  # A pyarrow array. Unknown is null.
    lines: Indices
    origin: Origin

    def alone(self) -> Origin:
        """The conventions that this column shows by itself."""
        return Origin({"": self.cells}, self.origin.localised, self.origin.sheets)

    def error(self, row: int, expected: str) -> ParseError:
        try:
            cell = self.cells.slice(row, 1).cast(pa.string())[0].as_py()
        except pa.ArrowException:
            cell = str(self.cells.type)
        found = "nothing" if cell is None else repr(cell[:80])
        message = f"{self.name}: expected {expected}, got {found}"
        return self.origin.error(message, int(self.lines[row]))


@dataclass(frozen=True, slots=True)
class ParsedTable:
    columns: Mapping[str, Column]  # By normalized name.
    lines: Indices
    origin: Origin
    warnings: list[str] = field(default_factory=list)  # What had to be left out.

    def require(self, name: str) -> Column:
        column = self.columns[normalize_name(name)]
        if column.cells.null_count:
            raise column.error(pc.index(column.cells.is_null(), True).as_py(), "a value")
        return column

    def skip(self, line: int, reason: str) -> None:
        self.warnings.append(f"{self.origin.place(line)}: skipped, since {reason}")

    def left_out(self, known: Sequence[str]) -> list[str]:
        """Return the warnings from parsing, plus one for each column that is not `known`."""
        normalized = set(map(normalize_name, known))
        unknown = [
            skipped(each.name) for name, each in self.columns.items() if name not in normalized
        ]
        return unknown + self.warnings


def skipped(name: str) -> str:
    return f"skipped the unknown column {name!r}"
