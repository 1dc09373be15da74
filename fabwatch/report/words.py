"""Formats times, names and amounts for the reports and the commands."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from fabwatch.model.incident import IncidentJson
from fabwatch.model.topology import PortJson
from fabwatch.model.wording import number_text

UNKNOWN = "unknown"


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Sequence[int] = ()  # The columns to align right.


def seconds(iso_time: str) -> float:
    return datetime.fromisoformat(iso_time).timestamp()


def link_name(ports: Iterable[PortJson]) -> str:
    return " ↔ ".join(f"{port['node']}:{port['port']}" for port in ports)


def minute(iso_time: str) -> str:
    return f"{iso_time[:10]} {iso_time[11:16]} UTC"


def span_text(start: str, end: str) -> str:
    return f"{minute(start).removesuffix(' UTC')} to {minute(end)}"


def amount(value: float | None) -> str:
    return UNKNOWN if value is None else number_text(value)


def percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.01 else f"{share:.0%}"


def incident_times(incident: IncidentJson) -> str:
    resolved, began = incident["resolved_at"], incident["began_at"]
    when = f"{span_text(began, resolved)}, resolved" if resolved else f"since {minute(began)}"
    if incident["acknowledged"] and not resolved:
        when += f", acknowledged by {incident['acknowledged']['by'] or 'someone'}"
    if incident["silenced_until"] and not resolved:
        when += f", silenced until {minute(incident['silenced_until'])}"
    return when + (f", repair {incident['repair']['state']}" if incident["repair"] else "")


def left_out(count: int, listed: int, see: str = "--json") -> list[str]:
    return [f"And {count - listed:,} more: use {see} to see them all."] * (count > listed)
