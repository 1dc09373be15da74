"""A tool's saved output, with whatever its standard error added."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from fabwatch.util.errors import ParseError
from fabwatch.util.units import plural

GUID = r"0x([0-9a-fA-F]{1,16})"

_MAX_LINE = 4096  # No tool prints one this long, and it bounds the cost of a pattern.
_TOOL_ERROR = re.compile(
    r"ib(?:warn|panic): \[\d+\] "
    r"|(?:(?:^|/(?:build|home|root|tmp|usr|var)\w*)/\S{0,200}/|\.{0,2}/?libibnetdisc/|src/|^)"
    r"(?:query_smp|ibnetdisc)\.c:\d+; "
)
_GENERATED = re.compile(r"generated on \w{3} (\w{3} +\d{1,2} \d\d:\d\d:\d\d \d{4})")
_STAMPED = re.compile(
    r"(?:# Timestamp|Running timestamp) *: ([\d-]{10} [\d:]{8}) \S{1,9} ([+-]\d{4})"
)


def split_tool_errors(text: str) -> tuple[str, list[str]]:
    """Separate the tool's error lines from its output, keeping line numbers.

    With `2>&1`, an error can land in the middle of a line.
    """
    if ".c:" not in text and "ibwarn" not in text and "ibpanic" not in text:
        return text, []
    kept, tool_errors, begun = [], [], ""
    for line in text.split("\n"):
        if match := _TOOL_ERROR.search(line, 0, _MAX_LINE):
            begun += line[: match.start()]
            tool_errors.append(line[match.start() :])
            kept.append("")
        else:
            kept.append(begun + line)
            begun = ""
    return "\n".join(kept) + begun, tool_errors


def tool_error_warnings(tool_errors: list[str]) -> list[str]:
    if not tool_errors:
        return []
    count, first = plural(len(tool_errors), "error"), tool_errors[0][:160]
    return [f"the tool reported {count}, so some ports may be missing. The first: {first}"]


def lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip()[:_MAX_LINE]:
            yield number, line


def unreadable(line: str, number: int) -> ParseError:
    return ParseError(f"cannot read {line[:80]!r}", number)


def taken_at(text: str) -> float | None:
    """Read the time from an ibnetdiscover header (taken as UTC) or an ibdiagnet header."""
    with suppress(ValueError, OverflowError):
        if match := _STAMPED.search(text):
            return datetime.fromisoformat(match[1] + match[2]).timestamp()
        if match := _GENERATED.search(text):
            return datetime.strptime(match[1], "%b %d %H:%M:%S %Y").replace(tzinfo=UTC).timestamp()
    return None
