"""Reads the times that logs give, most of which lack a zone or a year."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
# How far ahead a line may seem to be, from a wrong clock or zone, and still be of this year.
_MAX_AHEAD = 26 * 3600.0
_JUST_WRITTEN = 600.0  # Seconds.
_YEARS_BACK = 8  # The longest wait for a 29 February.
# Hours from UTC. Names that several zones share, such as CST and IST, are taken as local.
_ZONES = {"Z": 0, "UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "KST": 9}
_ZONES |= {"EDT": -4, "EST": -5, "CDT": -5, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8}

# ISO 8601, or a month's name with the year before, within, after or missing.
TIME = (
    r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) )?"
    r"(?:(?P<date>\d{4}[-/]\d\d[-/]\d\d)[T ]"
    rf"|(?:(?P<year1>\d{{4}}) )?(?P<month>{'|'.join(_MONTHS)}) {{1,2}}(?P<day>\d\d?) {{1,2}}"
    r"(?:(?P<year2>\d{4}) )?)"
    r"(?P<clock>\d\d:\d\d:\d\d)(?:(?:[.,]| (?=\d{6} \[))(?P<fraction>\d{1,9}))?"
    r"(?P<zone>Z| (?:UTC|GMT|[A-Z]{1,2}[SDE]T)\b| ?[+-]\d\d:?\d\d\b)?(?: (?P<year3>\d{4})(?=\]))?"
)
_TIME = re.compile(TIME, re.ASCII)


def time_in(text: str, now: float, zone: tzinfo | None) -> float | None:
    return read_time(found, now, zone) if (found := _TIME.match(text)) else None


def read_time(found: re.Match[str], now: float, zone: tzinfo | None) -> float | None:
    """Convert a match of `TIME` to Unix seconds, or to None if there is no such date.

    A time with no zone is in `zone`, or else local. One with no year is the latest up to `now`.
    """
    if date := found["date"]:
        year, month, day = date[:4], int(date[5:7]), int(date[8:])
    else:
        year = found["year1"] or found["year2"] or found["year3"]
        month, day = _MONTHS.index(found["month"]) + 1, int(found["day"])
    hour, minute, second = map(int, found["clock"].split(":"))
    latest = int(year) if year else datetime.fromtimestamp(now + _MAX_AHEAD, UTC).year + 1
    for each in range(latest, latest - (1 if year else _YEARS_BACK + 2), -1):
        try:
            within = read_zone((found["zone"] or "").strip()) or zone
            moment = datetime(each, month, day, hour, minute, second, tzinfo=within)
            time = moment.timestamp()
            if abs(now - time - 3600) < _JUST_WRITTEN:  # The clocks may have gone back an hour.
                time = moment.replace(fold=1).timestamp()
        except (ValueError, OverflowError):
            continue
        if year or time <= now + _MAX_AHEAD:
            return plausible(time + float(f"0.{found['fraction'] or 0}"))
    return None


def plausible(time: float) -> float | None:
    return time if 0 <= time < 2**33 else None


def read_zone(text: str) -> tzinfo | None:
    if not text.startswith(("+", "-")):
        return timezone(timedelta(hours=_ZONES[text])) if text in _ZONES else None
    offset = timedelta(hours=int(text[1:3]), minutes=int(text[-2:]))
    return timezone(-offset if text[0] == "-" else offset)
