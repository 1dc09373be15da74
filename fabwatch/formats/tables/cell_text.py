"""Numbers, times and names as people, spreadsheets and terminals write them.

A ValueError says what was expected.
"""

import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

PLACEHOLDERS = (
    *("N/A", "n/a", "NA", "#N/A", "NaN", "nan", "null", "NULL", "None"),
    *("-", "--", "\N{EN DASH}", "\N{EM DASH}"),
)

# These three are also searched for by pyarrow, in whole columns.
AMBIGUOUS = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"  # 1.234: a fraction, or over a thousand?
# Excel saves a long number in a CSV file as it shows it, with six digits.
ROUNDED = r"^[1-9][.,][0-9]{4}[1-9]E\+1[1-9]$"
_PROOF = (
    r"^[+-]?(?:(?:0?|[0-9]{4,})D[0-9]+|[0-9]+D(?:[0-9]{1,2}|[0-9]{4,})|[0-9]+D[0-9]+[eE][+-]?[0-9]+"
    r"|[1-9][0-9]{0,2}(?:T[0-9]{3})+(?:T[0-9]{3}|D[0-9]+))$"
)
# For each decimal mark, the numbers that can only be read with it.
PROOFS = {
    ".": _PROOF.replace("D", r"\.").replace("T", ","),
    ",": _PROOF.replace("D", ",").replace("T", r"\."),
}

_WORDS = {"true": 1, "yes": 1, "up": 1, "false": 0, "no": 0, "down": 0}
_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_PLAIN = re.compile(r"[+-]?(?:(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)")
_GROUPED_NUMBER = re.compile(
    r"([+-]?[1-9][0-9]{0,2}([., '])[0-9]{3}(?:\2[0-9]{3})*)(?!\2)([.,][0-9]+)?"
)
_MAX_LENGTH = 400  # Characters.
_NUMBER = "a number such as 12, -0.5 or 1e-9"
_ONE_WAY = (
    "a number that reads only one way (leave out a thousands separator, or add a 0 to decimals)"
)
EXPECTED_TIME = "Unix seconds, or an ISO 8601 time such as 2026-01-31T14:00:00Z"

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
_MAX_TIME_LENGTH = 80  # Characters.
FORMULA = re.compile(r"'*[=+@\t\r-]")

_UNSEEN = re.compile(r"[\0\u200b\ufeff]|\x1b\[[0-9;]*m")  # Padding, and a terminal's colours.
_FAILED_FORMULA = re.compile(r"#(?:N/A|NAME\?|(?:REF|VALUE|DIV/0|NUM|NULL|SPILL)!)")
_WHOLE = re.compile(r"[0-9]{1,15}\.00?|[1-9](?:\.[0-9]{1,9})?[eE]\+0[0-9]")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[,. \u202f][0-9]{3})+")
_MONTH_NAME = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = re.compile(
    rf"\d\d?(?:-|\. ?| ){_MONTH_NAME}(?:-\d\d)?|{_MONTH_NAME}[- ]\d\d"
    r"|\d\d?([/.-])\d\d?\1(?:19|20)\d\d"
    r"|(?:19|20)\d\d-\d\d-\d\d(?:[T ].*)?|\d\d:\d\d:00",
    re.IGNORECASE,
)


class Quantity(NamedTuple):
    """What is known of a column's numbers before they are read."""

    whole: bool = False
    usual: float = float("inf")  # An ambiguous number is assumed to be no larger than this.
    units: Mapping[str, float] = {}  # What may follow a number, in lower case, and its factor.


_BIT_RATES = ("", "b", "be", "bps", "b/s", "bit/s")
SPEED = Quantity(
    usual=10_000,
    units={prefix + rate: gbps for prefix, gbps in (("g", 1), ("t", 1000)) for rate in _BIT_RATES},
)


def read_number(text: str, quantity: Quantity, mark: str | None, localised: bool) -> float:
    """Parse a number. `mark` is the table's decimal mark, if its other numbers reveal one.

    A whole number is exact. A ValueError says what was expected.
    """
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS).lower()
    if text in _WORDS:
        return _WORDS[text]
    if len(text) > _MAX_LENGTH:
        raise ValueError(_NUMBER)
    factor: float = 1
    if unit := max(filter(text.endswith, quantity.units), key=len, default=None):
        text, factor = text.removesuffix(unit).rstrip(), quantity.units[unit]
    if re.match(AMBIGUOUS, text):
        text = _disambiguate(
            text, quantity._replace(usual=quantity.usual / factor), mark, localised
        )
    elif grouped := _GROUPED_NUMBER.fullmatch(text):
        text = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
    elif re.fullmatch(r"0x[0-9a-f]{1,16}", text):
        return int(text, 16)
    if not _PLAIN.fullmatch(text):
        raise ValueError(_NUMBER)
    whole = re.fullmatch(r"\+?([0-9]{1,20})(?:[.,]0*)?", text)
    return (int(whole[1]) if whole else float(text.replace(",", "."))) * factor


def _disambiguate(text: str, quantity: Quantity, mark: str | None, localised: bool) -> str:
    separator, thousands = text[-4], text[:-4] + text[-3:]
    too_large = abs(int(thousands)) > quantity.usual
    if mark == separator or (too_large and not mark):
        return text
    if mark and not too_large:
        return thousands
    if not mark and not localised and quantity.whole == (separator == ","):
        return thousands if quantity.whole else text
    raise ValueError(_ONE_WAY)


def read_time(text: str, day_first: bool | None) -> float:
    """Parse a time to Unix seconds, in UTC by default. A ValueError says what was expected.

    `day_first` says how to read 01/02/2026, if the table's other dates reveal the order.
    """
    if len(text) > _MAX_TIME_LENGTH:
        raise ValueError(EXPECTED_TIME)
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
    raise ValueError(EXPECTED_TIME)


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
        raise ValueError(EXPECTED_TIME)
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


def cleaned(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        if "\N{REPLACEMENT CHARACTER}" in text:
            raise ValueError('UTF-8 text (save the file as "CSV UTF-8")')
        text = _UNSEEN.sub("", text)
        text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text


def name(text: str) -> str:
    """Return a name as typed, except that 7.0 from a numeric column becomes 7."""
    if not text or _FAILED_FORMULA.fullmatch(text):
        raise ValueError("a name")
    if _WHOLE.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    return unicodedata.normalize("NFKC", text) if text.isdecimal() else text


def job_name(text: str) -> str:
    """Return a job's name, without the thousands separators that a spreadsheet may add to an id."""
    return re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else name(text)


def optional_name(text: str, read: Callable[[str], str] = name) -> str | None:
    return None if text in PLACEHOLDERS else read(text)


def port_name(text: str) -> str:
    if _DATE.fullmatch(text):
        raise ValueError(
            "a port, not the date that a spreadsheet made of one"
            " (format the column as text, and type it again)"
        )
    return name(text)
