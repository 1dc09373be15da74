"""Cleans up names from spreadsheets and terminals. A ValueError says what was expected."""

import re
import unicodedata
from collections.abc import Callable

from fabwatch.formats.tables.number_text import PLACEHOLDERS

FORMULA = re.compile(r"'*[=+@\t\r-]")

_UNSEEN = re.compile(r"[\0\u200b\ufeff]|\x1b\[[0-9;]*m")  # Padding, and a terminal's colours.
_FAILED_FORMULA = re.compile(r"#(?:N/A|NAME\?|(?:REF|VALUE|DIV/0|NUM|NULL|SPILL)!)")
_WHOLE = re.compile(r"[0-9]{1,15}\.00?|[1-9](?:\.[0-9]{1,9})?[eE]\+0[0-9]")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[,. \u202f][0-9]{3})+")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = re.compile(
    rf"\d\d?(?:-|\. ?| ){_MONTH}(?:-\d\d)?|{_MONTH}[- ]\d\d|\d\d?([/.-])\d\d?\1(?:19|20)\d\d"
    r"|(?:19|20)\d\d-\d\d-\d\d(?:[T ].*)?|\d\d:\d\d:00",
    re.IGNORECASE,
)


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
