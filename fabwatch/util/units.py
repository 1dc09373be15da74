"""Parses and formats durations, times and quantities."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0
WEEK = 7 * DAY
YEAR = 365.25 * DAY

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": MINUTE, "h": HOUR, "d": DAY}
_PART = re.compile(
    r"([0-9]{1,15}(?:\.[0-9]{1,15})?)\s?"
    r"(ns|us|ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s?"
)


def parse_duration(value: object) -> float:
    """Parse a number of seconds, or text such as "90s" or "1h30m"."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e20:
        return float(value)
    if isinstance(value, str) and (text := value.strip().lower()) and not _PART.sub("", text):
        return sum(
            float(number) * _SECONDS[unit if unit in _SECONDS else unit[0]]
            for number, unit in _PART.findall(text)
        )
    raise ValueError(f'expected a duration such as "10s", "5m" or "2h", got {value!r}')


def duration_text(seconds: float) -> str:
    if seconds < 2 * MINUTE:
        return f"{seconds:.0f} s"
    if seconds < 2 * HOUR:
        return f"{seconds / MINUTE:.0f} min"
    if seconds < 2 * DAY:
        return f"{seconds / HOUR:.0f} h"
    return f"{seconds / DAY:.0f} days"


@lru_cache(4096)  # A lasting fault is described with the same times in every step.
def iso_time(seconds: float) -> str:
    moment = datetime.fromtimestamp(round(seconds, 3), UTC)
    precision = "milliseconds" if moment.microsecond else "seconds"
    return moment.isoformat(timespec=precision).replace("+00:00", "Z")


def optional_time(seconds: float | None) -> str | None:
    return None if seconds is None else iso_time(seconds)


def rounded(value: float, digits: int = 3) -> float | None:
    """Round to significant digits for JSON. An unknown value becomes None."""
    return float(f"{value:.{digits}g}") if math.isfinite(value) else None


# With Unicode's line separators, and its marks that reorder a line.
_CONTROLS = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def printable(text: str) -> str:
    """Replace control characters, so that a name from a fabric or file cannot steer a terminal."""
    return text if text.isprintable() else _CONTROLS.sub("?", text)


def list_some(names: Sequence[str], limit: int = 5, separator: str = ", ") -> str:
    """Join the first few names, and say how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return separator.join(names[:limit]) + more
