"""Durations, times and quantities, as people write and read them."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": MINUTE, "h": HOUR, "d": DAY}
_PART = re.compile(r"(\d+(?:\.\d+)?) ?(ns|us|ms|s|m|h|d) ?")


def parse_duration(value: object) -> float:
    """Seconds, from a number or from text such as "90s" or "1h30m"."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return float(value)
    if isinstance(value, str) and value and not _PART.sub("", value):
        return sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(value))
    raise ValueError(f'expected a duration such as "10s", "5m" or "2h", got {value!r}')


def duration_text(seconds: float) -> str:
    if seconds < 2 * MINUTE:
        return f"{seconds:.0f} s"
    if seconds < 2 * HOUR:
        return f"{seconds / MINUTE:.0f} min"
    if seconds < 2 * DAY:
        return f"{seconds / HOUR:.0f} h"
    return f"{seconds / DAY:.0f} days"


def iso_time(seconds: float) -> str:
    moment = datetime.fromtimestamp(round(seconds, 3), UTC)
    precision = "milliseconds" if moment.microsecond else "seconds"
    return moment.isoformat(timespec=precision).replace("+00:00", "Z")


def rounded(value: float, digits: int = 3) -> float | None:
    """A measurement cut to significant digits for JSON, in which unknown is null."""
    return float(f"{value:.{digits}g}") if math.isfinite(value) else None


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def parse_moment(text: str, now: float) -> float:
    """Unix seconds, an ISO 8601 time (in UTC unless it says otherwise), or a duration ago."""
    if re.fullmatch(r"\d{9,10}(\.\d+)?", text):
        return float(text)
    with suppress(ValueError):
        return now - parse_duration(text)
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise ValueError(
        f"expected a time such as 2026-01-31T14:00Z, or 6h for that long ago, got {text!r}"
    )
