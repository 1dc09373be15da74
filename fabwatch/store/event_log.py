"""The append-only `events` table: what happened to incidents, silences and the fabric, in order.

An incident's entries commit together with its row, and incidents are restored from those rows, so
a crash cannot repeat them. The fabric is restored from the checkpoint, which can be older than the
database. The engine then reports a logged change again, and `EventLog` leaves it out.
"""

import json
import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from fabwatch.model.controls import Remark, Silence
from fabwatch.model.event_log import NOTE_TYPES, EntryType, LogEntry
from fabwatch.model.incident import Incident
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.state_codec import StateCodec, encode
from fabwatch.model.topology import Port
from fabwatch.store.database import Database, Row
from fabwatch.util.units import DAY

_REPLAY_WINDOW = DAY  # After a restore, the slowest source has reported again within this time.
_MAX_NOTES = 5
_CABLING = (EntryType.LINK_ADDED, EntryType.LINK_REMOVED, EntryType.LINK_RECABLED)

_States = dict[Hashable, Any]

# A fabric change belongs to an incident's life by its time. If the clock has jumped, its place
# among the incident's own entries still shows that.
_TIMELINE = """
SELECT id, record FROM events WHERE incident = ?1
UNION ALL
SELECT id, record FROM events WHERE +incident IS NULL AND id IN (
    SELECT event FROM event_ports WHERE port IN (SELECT value FROM json_each(?2))
) AND (
    at BETWEEN ?3 AND ?4 OR (
        id > (SELECT min(id) FROM events WHERE incident = ?1)
        AND (?5 OR id < (
            SELECT max(id) FROM events WHERE incident = ?1 AND type NOT LIKE 'silence%'
        ))
    )
)
ORDER BY id"""

# An entry that follows a recent one only seems old: the clock was behind when it was written.
# Nothing that is on a stored incident's timeline expires.
_EXPIRED = """
at < ?1
AND id < coalesce((SELECT min(id) FROM events WHERE at BETWEEN ?1 AND ?2), id + 1)
AND NOT EXISTS (SELECT 1 FROM incidents WHERE incidents.id = events.incident)
AND (incident IS NOT NULL OR NOT EXISTS (
    SELECT 1 FROM event_ports AS own
    JOIN event_ports AS same USING (port)
    JOIN events AS other ON other.id = same.event
    JOIN incidents ON incidents.id = other.incident
    WHERE own.event = events.id AND incidents.began_at <= events.at
))"""

# People's notes and the merges, on some incidents and on those that they absorbed.
_WITH_ABSORBED = """
WITH RECURSIVE wanted(number) AS (
    SELECT value FROM json_each(?1)
    UNION
    SELECT json_extract(record, '$.after.absorbed') FROM events JOIN wanted ON incident = number
    WHERE type = 'merged' AND json_valid(record)
)
SELECT id, record FROM events
WHERE incident IN wanted AND type IN (SELECT value FROM json_each(?2)) ORDER BY id"""


class RecentNotes:
    """People's latest comments on each incident that can still alert, oldest first.

    They are kept in memory, so that an alert never waits for a query.
    """

    def __init__(self, entries: Iterable[LogEntry] = ()) -> None:
        self.by_incident: dict[int, tuple[Remark, ...]] = {}
        for entry in entries:
            self.add(entry)

    def add(self, entry: LogEntry) -> None:
        if entry.incident is None:
            return
        notes = list(self.by_incident.get(entry.incident, ()))
        if entry.type in NOTE_TYPES and entry.text:
            # A script that repeats one comment must not push out the others.
            notes = [x for x in notes if (x.by, x.comment) != (entry.by, entry.text)]
            notes.append(Remark(entry.time, entry.by, entry.text))
        elif absorbed := (entry.after or {}).get("absorbed"):
            notes = sorted([*notes, *self.by_incident.get(absorbed, ())], key=lambda x: x.at)
        if notes:
            self.by_incident[entry.incident] = tuple(notes[-_MAX_NOTES:])

    def update(self, snapshot: Snapshot) -> None:
        """Add a step's notes, and forget the incidents that can no longer reopen."""
        for entry in snapshot.log_entries:
            self.add(entry)
        live = {each.id for each in (*snapshot.incidents, *snapshot.resolved)}
        self.by_incident = {x: notes for x, notes in self.by_incident.items() if x in live}


class EventLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._logged: _States = {}  # The results of the fabric changes that may be reported again.
        self._replay_after = 0  # The id of the last entry that the checkpoint reflects.
        self._replay_until: float | None = None
        self.notes = RecentNotes()

    def sync_state(self, codec: StateCodec) -> None:
        """Save or load the checkpoint's place in the log. To save, commit every entry first."""
        if not codec.loading and self._replay_until is None:
            self._logged, self._replay_after = {}, self._database.last("id", "events") or 0
        self._replay_after = codec.value("last_id", int, 0 if codec.loading else self._replay_after)

    def resume(self, now: float) -> None:
        """Find the fabric changes that were logged after the checkpoint that was just loaded."""
        query = (
            "SELECT record FROM events WHERE id > ? AND (+incident IS NULL OR +type = 'log_line')"
            " ORDER BY id"
        )
        entries = self._database.records(LogEntry, query, self._replay_after)
        stored = {key: state for entry in entries for key, state in _states(entry).items()}
        # Those in memory are newer, and on a full disk they are not in the database yet.
        self._logged = stored | self._logged
        self._replay_until = now + _REPLAY_WINDOW if self._logged else None

    def load_notes(self, incidents: Iterable[int]) -> None:
        """Read these incidents' notes. Those in memory stay, since a full disk may lack them."""
        stored = RecentNotes(self._notes_and_merges(incidents).values())
        self.notes.by_incident = stored.by_incident | self.notes.by_incident

    def rows_for(self, now: float, entries: Iterable[LogEntry]) -> list[Row]:
        """Build the rows for a step's entries, without the fabric changes that are logged."""
        if self._replay_until and now >= self._replay_until:
            self._replay_until = None
        return [entry_row(entry) for entry in map(self._unless_logged, entries) if entry]

    def append(self, entry: LogEntry) -> None:
        self._database.write(*entry_row(entry))

    def acknowledged(self, incident: Incident, remark: Remark) -> None:
        entry = LogEntry(
            remark.at,
            EntryType.ACKNOWLEDGED,
            incident.id,
            ports=incident.ports,
            by=remark.by,
            text=remark.comment,
        )
        self.notes.add(entry)
        self.append(entry)

    def silence_added(self, now: float, silence: Silence) -> None:
        names = "starts", "ends", "kinds", "nodes", "maintenance", *["every"] * bool(silence.every)
        entry = LogEntry(
            now,
            EntryType.SILENCE_ADDED,
            silence.incident,
            silence.id,
            by=silence.remark.by,
            text=silence.remark.comment,
            after={name: getattr(silence, name) for name in names},
        )
        self.notes.add(entry)
        self.append(entry)

    def silence_ended(self, now: float, silence: Silence, by: str | None) -> None:
        entry = LogEntry(
            now,
            EntryType.SILENCE_ENDED,
            silence.incident,
            silence.id,
            by=by,
            before={"ends": silence.ends},
            after={"ends": now},
        )
        self.append(entry)

    def prune(self, oldest: float, now: float) -> None:
        self._database.remove_where("events", _EXPIRED, oldest, now)

    def timeline(self, number: int) -> list[LogEntry]:
        """Return an incident's entries, its ports' changes and the notes that it absorbed."""
        database = self._database
        own = database.records(
            LogEntry, "SELECT record FROM events WHERE incident = ? ORDER BY id", number
        )
        stored = database.records(Incident, "SELECT record FROM incidents WHERE id = ?", number)
        if not stored:
            return own
        (incident,) = stored
        ports = _identities(port for each in (incident, *own) for port in each.ports)
        life = incident.began_at, incident.resolved_at or math.inf, incident.resolved_at is None
        entries = dict(database.decoded_rows(LogEntry, _TIMELINE, number, ports, *life))
        notes = self._notes_and_merges([number]).items()
        entries |= {x: entry for x, entry in notes if entry.type in NOTE_TYPES and entry.text}
        return [entries[x] for x in sorted(entries)]

    def _notes_and_merges(self, incidents: Iterable[int]) -> dict[int, LogEntry]:
        values = json.dumps(list(incidents)), json.dumps([*NOTE_TYPES, EntryType.MERGED])
        return dict(self._database.decoded_rows(LogEntry, _WITH_ABSORBED, *values))

    def _unless_logged(self, entry: LogEntry) -> LogEntry | None:
        states = _states(entry)
        logged = {key: self._logged[key] for key in states if key in self._logged}
        self._logged |= states
        if not (logged and self._replay_until):
            return entry
        if logged == states:
            return None
        # It has changed once more. The engine's `before` may be the checkpoint's, which is stale.
        return replace(entry, before=logged.get(_subject(entry), entry.before))


def entry_row(entry: LogEntry) -> Row:
    values = {"at": entry.time, "type": entry.type, "incident": entry.incident}
    texts = {"ports": _identities(entry.ports), "record": encode(LogEntry, entry)}
    return Row("events", {}, values | texts)


def _identities(ports: Iterable[Port]) -> str:
    return json.dumps(sorted({port.identity for port in ports}))


def _subject(entry: LogEntry) -> Hashable:
    of = (entry.after or {}).get("of")  # Whose firmware. A switch may have gained a port since.
    names = (port.node if of == "switch" else str(port) for port in entry.ports)
    return entry.type, of, frozenset(names)  # A new adapter has new identities.


def _states(entry: LogEntry) -> _States:
    """Return the state in which a fabric change leaves each thing that it touches."""
    if entry.type is EntryType.LOG_LINE:  # Logs are read again from the checkpoint's positions.
        return {(entry.incident, entry.time, entry.text): True}
    if entry.incident is not None or entry.silence is not None:
        return {}
    before, after = entry.before or {}, entry.after or {}
    if entry.type in _CABLING:
        link = None if entry.type is EntryType.LINK_REMOVED else _identities(entry.ports)
        return {("link", port.identity): link for port in entry.ports}
    if entry.type is EntryType.MODULE_REPLACED:
        return {("module", str(each["port"])): each for each in after.get("modules", ())}
    if entry.type is EntryType.MASTER_CHANGED:
        return {("master", x.get("guid") or x.get("lid")): x is after for x in (before, after)}
    return {_subject(entry): after}
