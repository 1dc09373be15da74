"""Keeps acknowledgements in force from when they are stored until the engine has them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fabwatch.model.controls import Command
from fabwatch.model.incident import Event, Incident
from fabwatch.model.snapshot import Snapshot


class Acknowledgements:
    """An acknowledgement waits for no step, so a step that is under way returns without it."""

    def __init__(self) -> None:
        self.pending: dict[int, Incident] = {}  # By id, as they are shown.

    @property
    def commands(self) -> tuple[Command, ...]:
        """The input that tells the engine of them."""
        incidents = self.pending.values()
        return tuple(Command("ack", x.id, x.acknowledged) for x in incidents if x.acknowledged)

    def add(self, snapshot: Snapshot, acknowledged: Incident) -> Snapshot:
        self.pending[acknowledged.id] = acknowledged
        return _with_incidents(snapshot, {acknowledged.id: acknowledged})

    def apply(self, snapshot: Snapshot, events: list[Event]) -> tuple[Snapshot, list[Event]]:
        """Add those that a step's results lack, and forget the others."""
        if not self.pending:
            return snapshot, events
        known = *(event.incident for event in events), *snapshot.resolved, *snapshot.incidents
        latest = {each.id: each for each in known if each.id in self.pending}
        self.pending = pending = {
            number: replace(each, acknowledged=self.pending[number].acknowledged)
            for number, each in latest.items()
            if _still_applies(self.pending[number], each)
        }
        events = [
            Event(x.type, replace(x.incident, acknowledged=shown.acknowledged))
            if (shown := pending.get(x.incident.id))
            else x
            for x in events
        ]
        return _with_incidents(snapshot, pending), events


def _still_applies(shown: Incident, latest: Incident) -> bool:
    """An acknowledgement ends when its incident escalates or reopens, as it does in the engine."""
    has_reopened = shown.resolved_at is not None and latest.resolved_at is None
    is_missing = latest.acknowledged != shown.acknowledged
    return is_missing and latest.severity is shown.severity and not has_reopened


def _with_incidents(snapshot: Snapshot, changed: Mapping[int, Incident]) -> Snapshot:
    def updated(incidents: Sequence[Incident]) -> tuple[Incident, ...]:
        return tuple([changed.get(each.id, each) for each in incidents])

    incidents, resolved = updated(snapshot.incidents), updated(snapshot.resolved)
    return replace(snapshot, incidents=incidents, resolved=resolved)
