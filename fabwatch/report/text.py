"""Formats times, names and amounts, and lays out tables and incidents for a terminal."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from fabwatch.model.actions import ActionJson, BreakerJson
from fabwatch.model.incident import IncidentJson
from fabwatch.model.topology import PortJson
from fabwatch.model.wording import ActionRow, action_rows, breaker_rows, cost_text, number_text

UNKNOWN = "unknown"
MAX_SHOWN = 50

_MAX_LOG_LINES = 2
_STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "bold"}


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
    if not began:  # It is from a log with no dates.
        uptime = incident.get("uptime")
        return "at an unknown time" if uptime is None else f"{uptime:,.0f} s after boot"
    ending = "marked repaired" if is_on_trial(incident) else "resolved"
    when = f"{span_text(began, resolved)}, {ending}" if resolved else f"since {minute(began)}"
    if incident["acknowledged"] and not resolved:
        when += f", acknowledged by {incident['acknowledged']['by'] or 'someone'}"
    if incident["silenced_until"] and not resolved:
        when += f", silenced until {minute(incident['silenced_until'])}"
    return when + (f", repair {incident['repair']['state']}" if incident["repair"] else "")


def is_on_trial(incident: IncidentJson) -> bool:
    return bool((repair := incident["repair"]) and repair["state"] == "testing")


def left_out(count: int, listed: int, see: str = "--json") -> list[str]:
    return [f"And {count - listed:,} more: use {see} to see them all."] * (count > listed)


class Line(NamedTuple):
    """A line of output. If `text` wraps, its later lines are indented to the end of `lead`."""

    text: str = ""
    style: str = ""
    lead: str = ""
    lead_style: str = "dim"
    is_command: bool = False  # It is never wrapped, since a line break would spoil a paste.


def table_lines(table: Table) -> list[Line]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.rjust(width) if place in table.numbers else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
    return [Line(text, "" if place else "dim", "  ") for place, text in enumerate(lines)]


def heading(text: str) -> list[Line]:
    return [Line(), Line(text, "bold")]


def incident_lines(
    incident: IncidentJson, ongoing: bool = True, actions: Sequence[ActionJson] = ()
) -> list[Line]:
    title = f"{incident['severity'].upper()} {incident['kind']}  "
    when = f"#{incident['id']}, {incident_times(incident)}"
    cost = cost_text(incident["impact"], ongoing and not incident["resolved_at"])
    rows = {"Cost:": cost, "Cause:": incident["cause"], "Action:": incident["action"]}
    if (remark := incident["acknowledged"]) and remark["comment"] and not incident["resolved_at"]:
        rows = {"Note:": remark["comment"], **rows}
    if (repair := incident["repair"]) and is_on_trial(incident) and "summary" in repair:
        rows["Repair:"] = repair["summary"]
    logged: list[dict[str, str]] = next(
        filter(None, (x["evidence"].get("log") for x in incident["findings"])), []
    )
    return [
        Line(),
        Line(when, "dim", title, _STYLES.get(incident["severity"], "")),
        Line(incident["summary"], lead="  "),
        *(Line(text, lead=f"  {label:8}") for label, text in rows.items()),
        *action_lines(
            action_rows(incident, [x for x in actions if x["incident"] == incident["id"]])
        ),
        *(Line(x["text"], "dim", "  Log:    ") for x in logged[:_MAX_LOG_LINES]),
        *(Line(x, "dim", " " * 10) for x in left_out(len(logged), _MAX_LOG_LINES)),
    ]


def action_lines(rows: Iterable[ActionRow]) -> list[Line]:
    return [Line(x.text, lead=f"  {x.label + ':':8}", is_command=x.is_command) for x in rows]


def breaker_lines(breaker: BreakerJson) -> list[Line]:
    if not (rows := breaker_rows(breaker["reason"])):
        return []
    return [Line(f"{rows[0].label}: {rows[0].text}", "bold red"), *action_lines(rows[1:])]


def indented(texts: Iterable[str], style: str = "") -> list[Line]:
    return [Line(text, style, "  ") for text in texts]
