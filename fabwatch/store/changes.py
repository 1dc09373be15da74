"""Finds the changes in the event log: to the fabric, and by maintenance windows and actions."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast, get_args

from fabwatch.model.actions import ActionVerb
from fabwatch.model.changes import ChangeJson, ChangeType, LatestChangesJson
from fabwatch.model.controls import Remark, Silence
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.incident import Incident
from fabwatch.model.topology import Port
from fabwatch.store.database import Reader
from fabwatch.util.errors import FabwatchError
from fabwatch.util.hostnames import NodeSelector, short_host
from fabwatch.util.units import DAY, iso_time, list_some

JUST_BEFORE = DAY  # How far before an incident's onset a change is shown with it.
ROUNDING = 5e-4  # Seconds. A time that was printed must select its own change.

_MAX_LATEST = 20
_UNKNOWN: LatestChangesJson = {"changes": None, "changes_total": None}
_LISTED = "IN (SELECT value FROM json_each(?))"
_FOUND = f"""
SELECT at, type, id FROM events WHERE type {_LISTED} AND at BETWEEN ? AND ? {{}}
AND CASE WHEN json_valid(record) THEN
    type != 'action' OR json_extract(record, '$.after.state') IN ('done', 'ended')
END"""
# A drain has a host, and no ports.
_IN_SCOPE = f"""AND (
    +id IN (SELECT event FROM event_ports WHERE port {_LISTED})
    OR CASE WHEN type = 'action' AND json_valid(record) THEN
        json_extract(record, '$.after.target') {_LISTED}
    END
)"""
_WINDOWS = """
SELECT record FROM events WHERE type = 'silence_added' AND CASE WHEN json_valid(record) THEN
    json_extract(record, '$.after.maintenance')
    AND json_extract(record, '$.after.ends') >= ? AND json_extract(record, '$.after.starts') <= ?
END"""
_STORED_ENDS = " UNION ".join(
    f"SELECT {x}_identity, {x}_node, {x}_port FROM links WHERE {x}_identity NOT NULL AND ("
    f"{x}_node IN names OR {x}_node || ':' || {x}_port IN names OR {x}_rack IN names"
    f" OR {x}_serial IN names OR cable IN names)"
    for x in "ab"
)

Scope = Collection[tuple[str, str, str]]  # Each port's identity, node and name.


class Found(NamedTuple):
    time: float
    type: ChangeType
    source: int | ChangeJson  # Its id in the event log, or a window's start or end.


class ChangeLog:
    """Queries the event log for changes. Every method blocks."""

    def __init__(self, database: Reader) -> None:
        self._database = database

    def scope(self, ports: Iterable[Port], names: Collection[str] = ()) -> Scope:
        """Add the ports that some names have stood for, such as an old adapter's, to others."""
        query = f"WITH names AS (SELECT value FROM json_each(?)) {_STORED_ENDS}"
        stored = self._database.rows(query, json.dumps([*names])) if names else ()
        return {*((x.identity, x.node, x.port) for x in ports), *stored}

    def find(
        self, start: float, end: float, scope: Scope | None, is_open: bool = False
    ) -> list[Any]:
        """Return the fields of `Found` for each change, in no order. Few records are decoded."""
        start, end = start - ROUNDING, end + ROUNDING
        values: list[object] = [
            json.dumps(get_args(ChangeType)),
            start,
            math.inf if is_open else end,
        ]
        if scope is not None:
            hosts = {name for _, node, _ in scope for name in (node, short_host(node))}
            values += json.dumps([identity for identity, *_ in scope]), json.dumps([*hosts])
        logged = self._database.rows(_FOUND.format("" if scope is None else _IN_SCOPE), *values)
        return logged + [x for x in self._windows(start, end, scope) if start <= x.time <= end]

    def describe(self, sources: Sequence[int | ChangeJson]) -> list[ChangeJson | None]:
        """Describe each change. A damaged one gives None."""
        ids = json.dumps([x for x in sources if isinstance(x, int)])
        query = f"SELECT id, record FROM events WHERE id {_LISTED}"
        known = {
            x: _change(entry) for x, entry in self._database.decoded_rows(LogEntry, query, ids)
        }
        return [known.get(x) if isinstance(x, int) else x for x in sources]

    def latest(
        self, start: float, end: float, ports: Iterable[Port], onset: float | None = None
    ) -> LatestChangesJson:
        """List what changed on some ports. A speed that changes from `onset` on is a symptom."""
        try:
            found = [Found(*x) for x in self.find(start, end, self.scope(ports))]
            if onset is not None:
                found = [x for x in found if x.type != "speed_changed" or x.time < onset]
            found.sort(key=lambda x: x.time)
            described = self.describe([x.source for x in found[: -_MAX_LATEST - 1 : -1]])
        except FabwatchError:  # A live incident or link must still be shown.
            return _UNKNOWN
        total = len(found) - described.count(None)
        return {"changes": list(filter(None, described)), "changes_total": total}

    def before(self, incident: Incident | int) -> LatestChangesJson:
        """List what changed on the ports of a live incident, or of a stored one by its id."""
        if isinstance(incident, int):
            query = "SELECT record FROM incidents WHERE id = ?"
            stored = self._database.records(Incident, query, incident)
            return self.before(stored[0]) if stored else _UNKNOWN
        # Its onset is an estimate, and modules are read slowly, so go on until it opened.
        onset = min(incident.began_at, incident.opened_at)
        return self.latest(onset - JUST_BEFORE, incident.opened_at, incident.ports, onset)

    def _windows(self, start: float, end: float, scope: Scope | None) -> Iterator[Found]:
        database = self._database
        added = database.records(LogEntry, _WINDOWS, start, end)
        ids = json.dumps([entry.silence for entry in added])
        query = f"SELECT record FROM silences WHERE id {_LISTED}"
        stored = {x.id: x for x in database.records(Silence, query, ids)}
        query = "SELECT record FROM events WHERE type = 'silence_ended' AND at BETWEEN ? AND ?"
        ended_by = {x.silence: x.by for x in database.records(LogEntry, query, start, end)}
        for entry in added:
            window = stored.get(entry.silence) or _as_planned(entry)
            names = NodeSelector(window.patterns, ignore_case=True)
            is_elsewhere = scope is not None and not any(names.matches_port(*x[1:]) for x in scope)
            if is_elsewhere or window.starts >= window.ends:  # Or cancelled before it began.
                continue
            verdict = window.report and window.report.verdict
            yield _edge(window, "maintenance_started", entry.by, entry.text)
            yield _edge(window, "maintenance_ended", ended_by.get(window.id), verdict)


def _as_planned(entry: LogEntry) -> Silence:
    plan = entry.after or {}
    nodes = tuple(plan.get("nodes", ()))
    return Silence(0, plan["starts"], plan["ends"], Remark(entry.time), nodes=nodes, patterns=nodes)


def _edge(window: Silence, type: ChangeType, by: str | None, note: str | None) -> Found:
    verb = type.removeprefix("maintenance_")
    time = window.starts if verb == "started" else window.ends
    change: ChangeJson = {
        "time": iso_time(time),
        "type": type,
        "text": _sentence(f"Maintenance of {list_some(window.nodes)} {verb}", note),
        "by": by,
        "ports": [],
        "before": None,
        "after": {
            "silence": window.id or None,
            "nodes": list(window.nodes),
            "starts": iso_time(window.starts),
            "ends": iso_time(window.ends),
        },
        "incident": None,
    }
    return Found(time, type, change)


def _change(entry: LogEntry) -> ChangeJson | None:
    text, after = entry.text or "", entry.after or {}
    if entry.type is EntryType.ACTION:
        if after.get("verb") not in list(ActionVerb):  # It is from a newer fabwatch.
            return None
        was = "was" if after.get("state") == "done" else "is no longer"
        text = _sentence(f"{after.get('target')} {was} {ActionVerb(after['verb']).past}", text)
    return {
        "time": iso_time(entry.time),
        "type": cast(ChangeType, entry.type.value),
        "text": text,
        "by": entry.by,
        "ports": [port.to_json() for port in entry.ports],
        "before": entry.before,
        "after": entry.after,
        "incident": entry.incident,
    }


def _sentence(text: str, note: str | None) -> str:
    return f"{text}: {note.rstrip('.')}." if note else f"{text}."
