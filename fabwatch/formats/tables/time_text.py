"""Dates and times as people, spreadsheets and `date` write them."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime

EXPECTED = "Unix seconds, or an ISO 8601 time such as 2026-01-31T14:00:00Z"

# The dates that can only be read day first, and month first. pyarrow searches for them.
DAY_FIRST = r"^(?:1[3-9]|2[0-9]|3[01])[/-](?:0?[1-9]|1[0-2])[/-][0-9]{4}"
MONTH_FIRST = r"^(?:0?[1-9]|1[0-2])[/-](?:1[3-9]|2[0-9]|3[01])[/-][0-9]{2}"

_MONTHS = "january february march april may june july august september october november december"
_MONTH = {name[:n]: at for at, name in enumerate(_MONTHS.split(), 1) for n in (3, 4, None)}
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_CLOCK = re.compile(
    r"(?:t|\b)(?P<hour>[0-9]{1,2}):(?P<rest>[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?)"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)? ?(?P<offset>[+-][0-9]{2}(?::?[0-9]{2})?)?(?: utc)?"
)
_MAX_LENGTH = 80  # Characters.


def read_time(text: str, day_first: bool | None) -> float:
    """Parse a time to Unix seconds, in UTC by default. A ValueError says what was expected.

    `day_first` says how to read 01/02/2026, if the table's other dates reveal the order.
    """
    if len(text) > _MAX_LENGTH:
        raise ValueError(EXPECTED)
    with suppress(ValueError):
        return _seconds(text)
    text = _WEEKDAY.sub("", unicodedata.normalize("NFKC", text).lower())
    time = "00:00"
    if clock := _CLOCK.search(text):
        hour = int(clock["hour"])
        if clock["half"] and hour <= 12:
            hour = hour % 12 + 12 * (clock["half"] == "pm")
        time = f"{hour:02}:{clock['rest']}{clock['offset'] or ''}"
        text = f"{text[: clock.start()]} {text[clock.end() :]}"
    year, month, day = _date(text.strip(" ,"), day_first)
    with suppress(ValueError):
        return _seconds(f"{year:04}-{month:02}-{day:02}T{time}")
    raise ValueError(EXPECTED)


def _seconds(iso: str) -> float:
    moment = datetime.fromisoformat(iso)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _date(text: str, day_first: bool | None) -> tuple[int, int, int]:
    words = re.split(r"[ ,./-]+", text)
    numbers = [word for word in words if word.isdecimal()]
    months = [_MONTH[word] for word in words if word in _MONTH]
    if len(words) > 3 and len(numbers) + len(months) == 3:
        raise ValueError("a time whose zone, if it has one, is UTC or an offset such as +01:00")
    if len(words) != 3 or len(numbers) + len(months) != 3 or len(months) > 1:
        raise ValueError(EXPECTED)
    short = len(numbers[-1]) == 2 and len(numbers[0]) != 4
    year = int(numbers.pop(0 if (leads := len(numbers[0]) == 4) else -1)) + 2000 * short
    if months:
        return year, months[0], int(numbers[0])
    first, second = map(int, numbers)
    if leads:
        return year, first, second
    if "." in text:
        return year, second, first
    # 26/01/02 may start with its year, too.
    if day_first is False or (first == second and not short):
        return year, first, second
    if day_first and not short:
        return year, second, first
    raise ValueError("a date whose day and month cannot be mistaken, such as 2026-01-31 14:00")
