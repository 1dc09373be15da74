"""Parses and formats durations, times and quantities."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

from fabwatch.util.schedule import moment_of, parse_clock, parse_weekday, parse_zone

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0
WEEK = 7 * DAY
YEAR = 365.25 * DAY

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": MINUTE, "h": HOUR, "d": DAY}
_PART = re.compile(
    r"([0-9]{1,15}(?:\.[0-9]{1,15})?)\s?"
    r"(ns|us|ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s?"
)
_DAY_AND_TIME = re.compile(
    r"(?P<day>[a-z]++|\d{4}-\d\d-\d\d)? ?(?P<clock>\d\d?:\d\d)? ?(?P<zone>[a-z]\S*)?", re.IGNORECASE
)
_DAYS_AHEAD = {"yesterday": -1, "today": 0, "tomorrow": 1}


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


def parse_moment(text: str, now: float, after: float | None = None) -> float:
    """Parse Unix seconds, a duration, an ISO 8601 time, or a day or time such as "tue 14:00".

    A time is in UTC unless it names a zone. A duration is that long ago, and "22:00" is the latest
    such time. With `after`, a duration is that long from now, and "22:00" is the next after that.
    """
    if re.fullmatch(r"\d{9,10}(\.\d+)?", text):
        return float(text)
    with suppress(ValueError):
        return now + parse_duration(text) * (-1 if after is None else 1)
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    with suppress(ValueError, OverflowError):
        return _day_and_time(text, now, after)
    duration = "6h for that long ago" if after is None else "2h from now"
    raise ValueError(
        f"expected a time such as 2026-01-31T14:00Z, 22:00, tuesday, 'tue 14:00 Europe/Oslo', or"
        f" {duration}, got {text!r}"
    )


def _day_and_time(text: str, now: float, after: float | None) -> float:
    match = _DAY_AND_TIME.fullmatch(" ".join(text.split()))
    if not match or not (match["day"] or match["clock"]):
        raise ValueError(text)
    day, minutes = (match["day"] or "").lower(), parse_clock(match["clock"] or "00:00")
    zone = parse_zone(match["zone"] or "UTC")
    if day == "now" and not match["clock"]:
        return now
    if day in _DAYS_AHEAD:
        today = datetime.fromtimestamp(now, zone).date()
        return moment_of(today + timedelta(_DAYS_AHEAD[day]), minutes, zone)
    if day[:1].isdigit():
        return moment_of(date.fromisoformat(day), minutes, zone)
    near = datetime.fromtimestamp(now if after is None else after, zone).date()
    days = (near + timedelta(x) for x in range(-8, 9))
    times = [
        moment_of(x, minutes, zone) for x in days if not day or x.weekday() == parse_weekday(day)
    ]
    return (
        max(x for x in times if x <= now) if after is None else min(x for x in times if x > after)
    )
