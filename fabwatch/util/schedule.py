"""Parses days, times of day and time zones, and weekly schedules such as "Mon-Fri 09:00-18:00"."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

_DAYS = "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"
_GROUPS = {"daily": "mon-sun", "weekdays": "mon-fri", "weekends": "sat-sun"}
_WHOLE_DAY = 24 * 60
_SCHEDULE = re.compile(
    r"(?P<days>[a-z,-]+)(?: (?P<start>[\d:]+)-(?P<end>[\d:]+))?(?: (?P<zone>[a-z]\S*))?",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class Schedule:
    """The same hours on some days of each week. Hours past midnight belong to the day before."""

    days: frozenset[int]  # Monday is 0.
    start: int  # Minutes after midnight.
    end: int  # Over 24 hours if it is on the next day.
    zone: tzinfo = UTC

    def __str__(self) -> str:
        runs: list[list[str]] = []
        for day in sorted(self.days):
            if day - 1 not in self.days:
                runs.append([])
            runs[-1][1:] = [_DAYS[day][:3].title()]
        days = "daily" if len(self.days) == len(_DAYS) else ",".join(map("-".join, runs))
        end = self.end - _WHOLE_DAY * (self.end > _WHOLE_DAY)
        hours = "-".join(f"{x // 60:02}:{x % 60:02}" for x in (self.start, end))
        return f"{days} {hours} {self.zone}"

    @property
    def is_always(self) -> bool:
        return len(self.days) == len(_DAYS) and self.end - self.start == _WHOLE_DAY

    def holds_at(self, time: float) -> bool:
        return self.span_from(time)[0] <= time

    def span_from(self, time: float) -> tuple[float, float]:
        """Return the start and end of the occurrence that holds at `time`, or else of the next."""
        spans = _spans(self, datetime.fromtimestamp(time, self.zone).date())
        return next(span for span in spans if time < span[1])


@lru_cache(256)
def _spans(schedule: Schedule, today: date) -> list[tuple[float, float]]:
    """List the occurrences round a day. Whole days in a row are one occurrence."""
    spans: list[tuple[float, float]] = []
    for day in (today + timedelta(x) for x in range(-7, 16)):
        if day.weekday() in schedule.days:
            start, end = (moment_of(day, x, schedule.zone) for x in (schedule.start, schedule.end))
            if spans and spans[-1][1] == start:
                start = spans.pop()[0]
            spans += [(start, end)] if start < end else []
    return spans


def moment_of(day: date, minutes: int, zone: tzinfo) -> float:
    """Return when the zone's clocks first reach a time of day, or jump over it."""
    wall = datetime(day.year, day.month, day.day, tzinfo=zone) + timedelta(minutes=minutes)
    skipped = range(int(wall.replace(fold=1).timestamp()), int(wall.timestamp()))
    passed = bisect_left(skipped, wall, key=lambda x: datetime.fromtimestamp(x, zone))
    return wall.timestamp() - len(skipped) + passed


def parse_schedule(text: str) -> Schedule:
    """Parse "DAYS [HH:MM-HH:MM] [ZONE]". The defaults are the whole day, and UTC."""
    tidy = re.sub(r" ?([,-]) ?", r"\1", " ".join(text.replace("\N{EN DASH}", "-").split()))
    if not (match := _SCHEDULE.fullmatch(tidy)):
        raise ValueError(
            'expected days, hours and a time zone, such as "Mon-Fri 09:00-18:00 Europe/Berlin" or'
            f' "daily 22:00-06:00", got {text!r}'
        )
    days = set[int]()
    for part in match["days"].lower().split(","):
        one, dash, other = _GROUPS.get(part, part).partition("-")
        first, last = parse_weekday(one), parse_weekday(other if dash else one)
        days |= {(first + x) % 7 for x in range((last - first) % 7 + 1)}
    start, end = parse_clock(match["start"] or "00:00"), parse_clock(match["end"] or "24:00")
    if start in (end, _WHOLE_DAY):
        raise ValueError(f"{text!r} has no length; a whole day is 00:00-24:00")
    end += _WHOLE_DAY * (end < start)
    return Schedule(frozenset(days), start, end, parse_zone(match["zone"] or "UTC"))


def parse_weekday(text: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(text) >= 3 and name.startswith(text.lower()):
            return number
    raise ValueError(f"expected a day such as Tue or tuesday, got {text!r}")


def parse_clock(text: str) -> int:
    """Parse a time of day into minutes after midnight."""
    if not re.fullmatch(r"([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00", text):
        raise ValueError(f"expected a time of day from 00:00 to 24:00, got {text!r}")
    return int(text[:-3]) * 60 + int(text[-2:])


def parse_zone(name: str) -> tzinfo:
    try:
        return UTC if name.upper() in ("UTC", "Z") else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"expected a time zone such as UTC or Europe/Oslo, got {name!r}") from None
