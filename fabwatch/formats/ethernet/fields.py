"""The `name: value` lines that ethtool prints."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fabwatch.util.errors import ParseError


class TextField(NamedTuple):
    line: int
    name: str  # In lower case, with single spaces. Empty on a line that continues the last.
    value: str

    def broken(self, expected: str) -> ParseError:
        found = self.value[:40]
        return ParseError(f"{self.name[:60]}: expected {expected}, got {found!r}", self.line)

    def as_count(self) -> int:
        if not re.fullmatch(r"[0-9]{1,20}", self.value):
            raise self.broken("a count")
        return int(self.value)


def fields(text: str, first_line: int = 1) -> Iterator[TextField]:
    """Split each line into a name and a value at its first colon. Values can hold colons too."""
    for number, line in enumerate(text.split("\n"), first_line):
        name, colon, value = line.partition(":")
        if colon:
            yield TextField(number, " ".join(name.lower().split()), value.strip())
        elif line.strip():
            yield TextField(number, "", line.strip())
