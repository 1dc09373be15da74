"""Builds the text of an alert, or of a digest of several. It is the same for every receiver."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import starmap
from urllib.parse import quote, urldefrag

from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.controls import Remark, RemarkJson
from fabwatch.model.finding import Severity
from fabwatch.model.incident import IncidentJson
from fabwatch.model.kinds import Kind
from fabwatch.model.topology import PortJson
from fabwatch.model.wording import (
    ActionRow,
    brief_cost_text,
    cost_text,
    shared_part,
    summed_cost_text,
)
from fabwatch.util.units import duration_text, iso_time, list_some, plural
from fabwatch_exporters.receivers.escaping import cut, escape_mentions, pastable

LINK_TEXT = "Open in fabwatch"
MAX_LINE = 600
_MAX_TITLE, _MAX_SUMMARY, _MAX_URL, _MAX_AUTHOR = 150, 200, 500, 40
_MAX_NOTE, _MAX_NOTE_IN_DIGEST = 300, 100  # Short enough that notes leave room for the advice.
_STATES = (*reversed(Severity), "resolved", "closed", "merged")
_COMMAND = re.compile(r"(Undo|Reset): (fabwatch .*)", re.DOTALL)  # A line of a report.


class CommandLine(str):
    """`LABEL: COMMAND`, which is never cut or escaped in a way that would spoil a paste."""


@dataclass(frozen=True, slots=True)
class Message:
    """An alert's text, as lines with no mentions or links. A receiver escapes its own markup."""

    title: str
    head: tuple[str, ...]
    items: tuple[str, ...]  # A list whose end may be left out.
    tone: str  # A severity, or "resolved".
    url: str | None
    left_out: int = 0

    @classmethod
    def create(
        cls, title: str, head: Sequence[str], items: Sequence[str], tone: str, url: str | None
    ) -> "Message":
        url = quote(url or "", safe="%/:?#[]@=&+,;", errors="replace")  # It must not end a link.
        return cls(
            cut(escape_mentions(title), _MAX_TITLE),
            _lines(head),
            _lines(items),
            tone,
            url if 0 < len(url) <= _MAX_URL else None,
        )

    @property
    def lines(self) -> tuple[str, ...]:
        more = (f"… and {self.left_out:,} more.",) if self.left_out else ()
        return (*self.head, *self.items, *more)

    @property
    def headline(self) -> str:
        return ". ".join([self.title, *self.lines[:1]])

    def first(self, count: int) -> "Message":
        return replace(self, items=self.items[:count], left_out=len(self.items[count:]))

    def narrowed(self, width: int) -> "Message":
        return replace(self, head=tuple(cut(line, width) for line in self.head))


def message(alert: Alert) -> Message:
    incident = alert.incident
    if incident is None or alert.type in (AlertType.REPORT, AlertType.TEST):
        title, *lines = alert.text or (alert.type.title(),)
        head = [title] if len(title) >= _MAX_TITLE else []
        title = title if alert.fabric in title.split() else f"{title} ({alert.fabric})"
        return Message.create(title, head, list(map(_report_item, lines)), "info", alert.url)
    state = alert.type if alert.type is AlertType.ACKNOWLEDGED else _state(incident)
    tone = {"merged": "info", "closed": "info"}.get(_state(incident), _state(incident))
    rose = alert.type is AlertType.ESCALATED and state == incident["severity"]
    kind = Kind(incident["kind"]).traits.label
    title = f"{f'Now {state}' if rose else state.title()}: {kind} on {alert.fabric}"
    lines = [incident["summary"], _where(incident), *_status_lines(incident, alert.notes)]
    items = list(map(_row_line, alert.action_rows))
    return Message.create(f"{title} (incident {incident['id']})", lines, items, tone, alert.url)


def _row_line(row: ActionRow) -> str:
    if row.is_command and (command := pastable(row.text)) and len(command) <= MAX_LINE:
        return CommandLine(f"{row.label}: {command}")
    return f"{row.label}: {'see the page' if row.is_command else row.text}"


def _report_item(line: str) -> str:
    found = _COMMAND.fullmatch(line)
    return _row_line(ActionRow(found[1], found[2], is_command=True)) if found else line


def _state(incident: IncidentJson) -> str:
    """Return "merged", "resolved", "closed" (recovery was not seen), or else the severity."""
    if incident.get("merged_into") is not None:
        return "merged"
    if incident["state"] != "resolved":
        return incident["severity"]
    return "closed" if incident.get("unverified") else "resolved"


def _repair_failed(incident: IncidentJson) -> bool:
    repair = incident.get("repair")
    return incident["state"] != "resolved" and repair is not None and repair["state"] == "failed"


def _lines(texts: Sequence[str]) -> tuple[str, ...]:
    lines = (x if isinstance(x, CommandLine) else cut(escape_mentions(x), MAX_LINE) for x in texts)
    return tuple(line for line in lines if line)


def _status_lines(incident: IncidentJson, notes: Sequence[Remark]) -> Iterator[str]:
    if (whole := incident.get("merged_into")) is not None:
        yield f"Other links share this fault, so it continues as part of incident {whole}."
        return
    ongoing = incident["state"] != "resolved"
    if not ongoing and (resolved_at := incident["resolved_at"]):
        opened, ended = map(datetime.fromisoformat, (incident["opened_at"], resolved_at))
        yield f"It was open for {duration_text((ended - opened).total_seconds())}."
    remarks: dict[str, RemarkJson | None] = {}
    if _repair_failed(incident):
        remarks["The repair{by} did not hold"] = incident["repair"]
    if incident["state"] == "acknowledged":
        remarks["Acknowledged{by}"] = incident.get("acknowledged")
    quoted = {(each.get("by"), each.get("comment")) for each in remarks.values() if each}
    for note in notes if ongoing else ():
        if (note.by, note.comment) not in quoted:
            line = f"Note{_author(note)} ({iso_time(round(note.at))}): {note.comment}"
            yield cut(line, _MAX_NOTE)
    yield from starmap(_remark, remarks.items())
    if not Kind(incident["kind"]).traits.blind_spot:
        yield f"Cost: {cost_text(incident['impact'], ongoing)}"
    elif ongoing:  # A blind spot has no known cost, so its cause is given instead.
        yield f"Cause: {incident['cause']}"
    if ongoing:
        yield f"Action: {incident['action']}"


def _remark(words: str, remark: RemarkJson | None) -> str:
    by, comment = (remark.get("by"), remark.get("comment")) if remark else (None, None)
    return words.format(by=f" by {by}" if by else "") + (f" ({comment})." if comment else ".")


def _author(note: Remark) -> str:
    return f" from {cut(note.by, _MAX_AUTHOR)}" if note.by else ""


def _where(incident: IncidentJson) -> str:
    ports, cable = incident["ports"], incident.get("cable")
    if len(ports) > 2:
        racks = sorted({rack for port in ports if (rack := port.get("rack"))})
        inside = f" in rack{'s' * (len(racks) > 1)} {list_some(racks, 4)}" if racks else ""
        place = plural(len(ports), "port") + inside if racks or cable else ""
    else:
        ends = [_end(port) for port in ports]
        already_said = not cable and all(end in incident["summary"] for end in ends)
        place = "" if already_said else (" and " if shared_part(incident) else " ↔ ").join(ends)
    known = [each for each in (place, cable and f"cable {cable}") if each]
    return f"Where: {', '.join(known)}" if known else ""


def _end(port: PortJson) -> str:
    places = {"rack": port.get("rack"), "panel": port.get("label")}
    notes = ", ".join(f"{word} {place}" for word, place in places.items() if place)
    return f"{port['node']}:{port['port']}" + (f" ({notes})" if notes else "")


def digest(alerts: Sequence[Alert]) -> Message:
    """List each incident's latest state, the costliest first. A single alert is shown in full."""
    latest: dict[int, Alert] = {}
    reports = []
    for alert in alerts:
        if alert.incident is None or alert.type in (AlertType.REPORT, AlertType.TEST):
            reports.append(alert)
        else:
            latest[alert.incident["id"]] = alert
    if len(latest) + len(reports) == 1:
        return message(alerts[-1])

    incidents = sorted((x.incident for x in latest.values() if x.incident), key=_urgency)
    ongoing = [each for each in incidents if each["state"] != "resolved"]
    # A report is sent only once and needs attention, so it goes before resolved incidents.
    items = [_digest_line(each, latest[each["id"]].notes) for each in ongoing]
    items += (line for report in reports for line in _report_lines(report))
    items += map(_digest_line, incidents[len(ongoing) :])
    worst = max((Severity(x["severity"]) for x in ongoing), key=lambda x: x.level, default=None)
    counts = (len(incidents), "incident"), (len(reports), "report")
    subject = " and ".join(plural(count, noun) for count, noun in counts if count)
    return Message.create(
        f"{subject} on {alerts[-1].fabric}",
        _totals(incidents) if incidents else (),
        items,
        worst or ("resolved" if incidents else "info"),
        next((urldefrag(x.url).url for x in reversed(alerts) if x.url), None),
    )


def _urgency(incident: IncidentJson) -> tuple[float, ...]:
    """Return a sort key like `Incident.urgency`, with resolved incidents last."""
    impact, severity = incident["impact"], Severity(incident["severity"])
    return (
        incident["state"] == "resolved",
        severity is Severity.INFO,
        -impact["gpus_lost"]["expected"],
        -impact["gpu_hours_lost"]["expected"],
        -severity.level,
        -impact["gpus_stranded"],
        -impact["gpus_at_risk"],
        incident["id"],
    )


def _totals(incidents: Sequence[IncidentJson]) -> tuple[str, str]:
    states = Counter(map(_state, incidents))
    counts = ", ".join(f"{states[state]:,} {state}" for state in _STATES if states[state])
    return f"{counts}.", f"Cost: {summed_cost_text([each['impact'] for each in incidents])}"


def _digest_line(incident: IncidentJson, notes: Sequence[Remark] = ()) -> str:
    state = _state(incident)
    parts = [
        cut(incident["summary"], _MAX_SUMMARY),
        incident.get("cable") and f"cable {incident['cable']}",
        incident["state"] == "acknowledged" and "acknowledged",
        _repair_failed(incident) and "the repair did not hold",
        state == "merged" and f"now part of incident {incident['merged_into']}",
        brief_cost_text(incident["impact"], ongoing=incident["state"] != "resolved"),
        *(cut(f"note{_author(x)}: {x.comment}", _MAX_NOTE_IN_DIGEST) for x in notes),
    ]
    return f"• {state.title()}: {'; '.join(part for part in parts if part)}"


def _report_lines(alert: Alert) -> list[str]:
    title, *lines = alert.text or (alert.type.title(),)
    words = " ".join(line for line in lines if not _COMMAND.fullmatch(line))
    commands = map(_report_item, filter(_COMMAND.fullmatch, lines))
    return [f"• {title}" + (f": {words}" if words else ""), *commands]
