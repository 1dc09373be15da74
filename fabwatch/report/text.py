"""Lines for a terminal: tables, headings and incidents."""

from collections.abc import Iterable
from typing import NamedTuple

from fabwatch.model.incident import IncidentJson
from fabwatch.model.wording import cost_text
from fabwatch.report import words

MAX_SHOWN = 50

_STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "bold"}


class Line(NamedTuple):
    """A line of output. If `text` wraps, its later lines are indented to the end of `lead`."""

    text: str = ""
    style: str = ""
    lead: str = ""
    lead_style: str = "dim"


def table_lines(table: words.Table) -> list[Line]:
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


def incident_lines(incident: IncidentJson, ongoing: bool = True) -> list[Line]:
    title = f"{incident['severity'].upper()} {incident['kind']}  "
    when = f"#{incident['id']}, {words.incident_times(incident)}"
    cost = cost_text(incident["impact"], ongoing and not incident["resolved_at"])
    rows = {"Cost:": cost, "Cause:": incident["cause"], "Action:": incident["action"]}
    return [
        Line(),
        Line(when, "dim", title, _STYLES.get(incident["severity"], "")),
        Line(incident["summary"], lead="  "),
        *(Line(text, lead=f"  {label:8}") for label, text in rows.items()),
    ]


def indented(texts: Iterable[str], style: str = "") -> list[Line]:
    return [Line(text, style, "  ") for text in texts]
