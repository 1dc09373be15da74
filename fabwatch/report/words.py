"""Words that the reports and the commands share."""

from collections.abc import Sequence
from typing import NamedTuple

from fabwatch.model.wording import range_text
from fabwatch.report.documents import Document

UNKNOWN = "unknown"


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Sequence[int] = ()  # The columns to align right.


def minute(iso_time: str) -> str:
    return f"{iso_time[:10]} {iso_time[11:16]} UTC"


def span_text(start: str, end: str) -> str:
    return f"{minute(start).removesuffix(' UTC')} to {minute(end)}"


def amount(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return range_text(dict.fromkeys(("low", "expected", "high"), value))


def percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.01 else f"{share:.0%}"


def incident_times(incident: Document) -> str:
    resolved, began = incident["resolved_at"], incident["began_at"]
    when = f"{span_text(began, resolved)}, resolved" if resolved else f"since {minute(began)}"
    if incident["state"] == "acknowledged":
        when += f", acknowledged by {incident['acknowledged']['by'] or 'someone'}"
    if incident["silenced_until"] and not resolved:
        when += f", silenced until {minute(incident['silenced_until'])}"
    return when + (f", repair {incident['repair']['state']}" if incident["repair"] else "")


def left_out(count: int, shown: int, see: str = "--json") -> list[str]:
    return [f"And {count - shown:,} more: use {see} to see them all."] * (count > shown)
