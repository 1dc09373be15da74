"""Firmware versions, cable lengths and dates of manufacture, as devices and their tools print them.

Each is None where the text says nothing, since no reading depends on one.
"""

import re

_VERSION = re.compile(r"[^\s/,(]*[1-9][^\s/,(]*")
_THREE_NUMBERS = re.compile(r"[0-9]{1,6}[._][0-9]{1,6}[._][0-9]{1,6}")
_LENGTH = re.compile(r"([0-9]{1,4}(?:\.[0-9]{1,3})?) ?m?")
_DATES = tuple(
    re.compile(pattern.replace("Y", "(?P<year>[0-9]{2})").replace("M", "(?P<month>0[1-9]|1[0-2])"))
    for pattern in ("20Y-M-[0-3][0-9].*", "YM[0-3][0-9].{0,3}", "[0-3][0-9]_M_Y")
)  # ISO 8601, a module's own date code, and mlxlink's.
_MAX_TEXT = 64


def version(text: str | None) -> str | None:
    """Give a version one spelling: `28.39.0100 (MT_0000000838)` is 28.39.100."""
    if not (found := _VERSION.match((text or "").strip()[:_MAX_TEXT])):
        return None
    if _THREE_NUMBERS.fullmatch(found[0]):
        return ".".join(str(int(number)) for number in re.split("[._]", found[0]))
    return found[0]


def metres(text: str | None) -> float | None:
    found = _LENGTH.fullmatch((text or "").strip())
    return (float(found[1]) or None) if found else None


def is_one_piece(cable_type: str) -> bool:
    """Whether NVIDIA's words mean a cable. A transceiver gives its reach in place of a length."""
    return bool(re.search("copper|active", cable_type, re.IGNORECASE))


def month(text: str | None) -> str | None:
    found = next(filter(None, (each.fullmatch((text or "").strip()) for each in _DATES)), None)
    return f"20{found['year']}-{found['month']}" if found and found["year"] != "00" else None
