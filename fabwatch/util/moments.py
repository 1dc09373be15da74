"""Parses the times that people type, such as "tue 14:00" or "6h"."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

from fabwatch.util.schedule import moment_of, parse_clock, parse_weekday, parse_zone
from fabwatch.util.units import parse_duration

_DAY_AND_TIME = re.compile(
    r"(?P<day>[a-z]++|\d{4}-\d\d-\d\d)? ?(?P<clock>\d\d?:\d\d)? ?(?P<zone>[a-z]\S*)?", re.IGNORECASE
)
_DAYS_AHEAD = {"yesterday": -1, "today": 0, "tomorrow": 1}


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
