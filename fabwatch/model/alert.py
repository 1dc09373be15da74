"""The alerts that receivers are sent. They hold plain JSON, so that they can be queued on disk."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any

from fabwatch.model.actions import ActionJson
from fabwatch.model.controls import Remark
from fabwatch.model.finding import Severity
from fabwatch.model.incident import IncidentJson
from fabwatch.model.json_types import SchemaOf
from fabwatch.model.wording import ActionRow
from fabwatch.util.units import iso_time


class AlertType(StrEnum):
    OPENED = "opened"
    ESCALATED = "escalated"
    ACKNOWLEDGED = "acknowledged"
    RESOLVED = "resolved"
    REPORT = "report"  # Of an action, a repair that held, a wider fault or a window's end.
    TEST = "test"


@dataclass(frozen=True, slots=True)
class Alert:
    id: str  # The same in every attempt to send it.
    type: AlertType
    time: float
    fabric: str
    # None in a test, and in a window's report. It is stored and loaded without validation, so an
    # alert that another release queued keeps its fields.
    incident: Annotated[IncidentJson, SchemaOf(dict[str, Any])] | None = None
    text: tuple[str, ...] = ()  # The title and then the lines of a report or a test.
    url: str | None = None  # Where the page shows it.
    was: Severity | None = None  # The severity that this receiver was last sent.
    notes: tuple[Remark, ...] = ()  # People's latest comments on the incident, oldest first.
    action: Annotated[ActionJson, SchemaOf(dict[str, Any])] | None = None  # In its report.
    action_rows: tuple[ActionRow, ...] = ()  # For people: what to run, and what is done or blocked.
    place: dict[str, str] = field(default_factory=dict)  # The incident's `place_labels`.
    owner: str | None = None  # The user whom it is for, in the report of a job that was killed.

    def to_json(self) -> dict[str, Any]:
        return {
            "event": self.type,
            "event_id": self.id,
            "time": iso_time(self.time),
            "fabric": self.fabric,
            "incident": self.incident,
            "text": "\n".join(self.text) or None,
            "url": self.url,
            "action": self.action,
            "notes": [note.to_json() for note in self.notes],
        }
