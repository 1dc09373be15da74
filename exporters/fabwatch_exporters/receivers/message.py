"""Builds the text of an alert, which is the same for every receiver."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from urllib.parse import quote

from fabwatch.model.alert import Alert, AlertType
from fabwatch.model.controls import RemarkJson
from fabwatch.model.incident import IncidentJson
from fabwatch.model.kinds import Kind
from fabwatch.model.topology import PortJson
from fabwatch.model.wording import cost_text
from fabwatch.util.units import duration_text, list_some, plural
from fabwatch_exporters.receivers.escaping import cut, escape_mentions

LINK_TEXT = "Open in fabwatch"
MAX_LINE = 600
_MAX_TITLE, _MAX_URL = 150, 500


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
        return Message.create(title, head, lines, "info", alert.url)
    state = alert.type if alert.type is AlertType.ACKNOWLEDGED else state_of(incident)
    tone = {"merged": "info", "closed": "info"}.get(state_of(incident), state_of(incident))
    rose = alert.type is AlertType.ESCALATED and state == incident["severity"]
    kind = Kind(incident["kind"]).traits.label
    title = f"{f'Now {state}' if rose else state.title()}: {kind} on {alert.fabric}"
    lines = [incident["summary"], _where(incident), *_status_lines(incident)]
    return Message.create(f"{title} (incident {incident['id']})", lines, (), tone, alert.url)


def state_of(incident: IncidentJson) -> str:
    """Return "merged", "resolved", "closed" (recovery was not seen), or else the severity."""
    if incident.get("merged_into") is not None:
        return "merged"
    if incident["state"] != "resolved":
        return incident["severity"]
    return "closed" if incident.get("unverified") else "resolved"


def repair_failed(incident: IncidentJson) -> bool:
    repair = incident.get("repair")
    return incident["state"] != "resolved" and repair is not None and repair["state"] == "failed"


def _lines(texts: Sequence[str]) -> tuple[str, ...]:
    lines = (cut(escape_mentions(text), MAX_LINE) for text in texts)
    return tuple(line for line in lines if line)


def _status_lines(incident: IncidentJson) -> Iterator[str]:
    if (whole := incident.get("merged_into")) is not None:
        yield f"Other links share this fault, so it continues as part of incident {whole}."
        return
    ongoing = incident["state"] != "resolved"
    if not ongoing and (resolved_at := incident["resolved_at"]):
        opened, ended = map(datetime.fromisoformat, (incident["opened_at"], resolved_at))
        yield f"It was open for {duration_text((ended - opened).total_seconds())}."
    if repair_failed(incident):
        yield _remark("The repair{by} did not hold", incident["repair"])
    if incident["state"] == "acknowledged":
        yield _remark("Acknowledged{by}", incident.get("acknowledged"))
    if not Kind(incident["kind"]).traits.blind_spot:
        yield f"Cost: {cost_text(incident['impact'], ongoing)}"
    elif ongoing:  # A blind spot has no known cost, so its cause is given instead.
        yield f"Cause: {incident['cause']}"
    if ongoing:
        yield f"Action: {incident['action']}"


def _remark(words: str, remark: RemarkJson | None) -> str:
    by, comment = (remark.get("by"), remark.get("comment")) if remark else (None, None)
    return words.format(by=f" by {by}" if by else "") + (f" ({comment})." if comment else ".")


def _where(incident: IncidentJson) -> str:
    ports, cable = incident["ports"], incident.get("cable")
    if len(ports) > 2:
        racks = sorted({rack for port in ports if (rack := port.get("rack"))})
        inside = f" in rack{'s' * (len(racks) > 1)} {list_some(racks, 4)}" if racks else ""
        place = plural(len(ports), "port") + inside if racks or cable else ""
    else:
        ends = [_end(port) for port in ports]
        already_said = not cable and all(end in incident["summary"] for end in ends)
        place = "" if already_said else " ↔ ".join(ends)
    known = [each for each in (place, cable and f"cable {cable}") if each]
    return f"Where: {', '.join(known)}" if known else ""


def _end(port: PortJson) -> str:
    places = {"rack": port.get("rack"), "panel": port.get("label")}
    notes = ", ".join(f"{word} {place}" for word, place in places.items() if place)
    return f"{port['node']}:{port['port']}" + (f" ({notes})" if notes else "")
