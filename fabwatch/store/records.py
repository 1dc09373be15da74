"""Stores and queries incidents, link events, finished jobs, totals, silences and the event log."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator

from fabwatch.model.controls import Silence
from fabwatch.model.event_log import LogEntry
from fabwatch.model.incident import Event, Incident, IncidentJson
from fabwatch.model.job import RunKey
from fabwatch.model.kinds import Kind
from fabwatch.model.run import Bounce, BounceJson, Run, RunJson
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.state_codec import StateCodec, encode
from fabwatch.model.topology import Port, link_key
from fabwatch.runtime.failures import Failures
from fabwatch.store.actions import ActionLog
from fabwatch.store.changes import ChangeLog
from fabwatch.store.database import Database, Row
from fabwatch.store.event_log import EventLog
from fabwatch.store.incident_filter import IncidentFilter
from fabwatch.store.link_inventory import LinkInventory
from fabwatch.store.link_measures import LinkMeasures
from fabwatch.util.units import DAY, HOUR, MINUTE, iso_time

KEPT_FOR = 397 * DAY  # 13 months, so that a month can be compared with the same one a year ago.
_REFRESH_INTERVAL = 5 * MINUTE
_PRUNED_BY_AGE = "link_events", "runs", "totals", "silences", "links", "link_days", "link_measures"

Document = dict[str, Any]
_Counts = dict[tuple[str, float], int]  # By link and time, which is a link event's key.


def _check_kinds(incident: Document) -> Document:
    """Raise ValueError for a kind that only a newer fabwatch knows."""
    for each in (incident, *incident.get("findings", ())):
        Kind(dict(each).get("kind", ""))
    return incident


IncidentDocument = Annotated[Document, AfterValidator(_check_kinds)]


class Records:
    """Reads and writes the tables. Every read blocks, so call it from a thread.

    A `json` column holds what the API returns. A `record` column holds what a restart restores.
    """

    def __init__(self, database: Database, failures: Failures | None = None) -> None:
        self._database, self._failures = database, failures or Failures()
        self.bounces, self.event_log = LinkEvents(database), EventLog(database)
        self.actions = ActionLog(database, self.event_log)
        self.actions_between, self.reader = self.actions.between, database.reader
        self.links, self.changes = LinkInventory(database), ChangeLog(database)
        self._measures = LinkMeasures(database, self.links)
        self._refreshed_at = self._pruned_at = -math.inf
        self._runs: dict[RunKey, object] = {}

    def rows_for(self, snapshot: Snapshot, events: Sequence[Event]) -> list[Row]:
        """Build the rows that store one step. Call it once per step; it can take a second."""
        now, entries = snapshot.time, snapshot.log_entries
        changed = {event.incident.id: event.incident for event in events}
        # An incident's row must be as new as its log, or a restart would log its changes again.
        if logged := {entry.incident for entry in entries}:
            known = (*snapshot.resolved, *snapshot.incidents)
            changed |= {each.id: each for each in known if each.id in logged}
        rows = self._incident_rows(now, changed.values())
        with self._failures.catch("storing the event log"):
            rows += self.event_log.rows_for(now, entries)
        with self._failures.catch("storing link events"):
            rows += self.bounces.rows(now, snapshot.bounces)
        with self._failures.catch("storing the links"):
            rows += self.links.rows_for(snapshot)
            rows += self._measures.count_bounces(snapshot)
        if abs(now - self._refreshed_at) >= _REFRESH_INTERVAL:
            rows += self.refreshed_rows(snapshot, skip=changed)
        rows += self._run_rows(run for run in snapshot.jobs if not run.running and run.job.nodes)
        return rows

    def refreshed_rows(self, snapshot: Snapshot, skip: Collection[int] = ()) -> list[Row]:
        """Build the rows that change in every step, and so are written only now and then."""
        now = self._refreshed_at = snapshot.time
        live = (*snapshot.incidents, *(x for x in snapshot.resolved if x.is_testing_repair))
        rows = self._incident_rows(now, (each for each in live if each.id not in skip))
        with self._failures.catch("storing totals"):
            totals = {"json": json.dumps(snapshot.running_totals())}
            rows.append(Row("totals", {"at": math.ceil(now / HOUR) * HOUR}, totals))
        with self._failures.catch("storing the links"):
            rows += self._measures.sample(snapshot)
        return rows + self.links.unwritten_rows()

    def put(self, age_limit: float, rows: Iterable[Row]) -> None:
        for row in rows:
            self._database.write(*row)
        self.prune(age_limit)

    def prune(self, age_limit: float) -> None:
        """Once a day, remove the rows that are too old at time `age_limit`."""
        if abs(age_limit - self._pruned_at) >= DAY:
            self._pruned_at, oldest = age_limit, age_limit - KEPT_FOR
            # If the clock went back during an incident, it seems to end before it began.
            self._database.remove_where("incidents", "resolved AND max(at, began_at) < ?", oldest)
            for table in _PRUNED_BY_AGE:
                self._database.remove_where(table, "at < ?", oldest)
            self._measures.thin(age_limit)
            self._database.remove_where("actions", "NOT live AND at < ?", oldest)
            self.event_log.prune(oldest, age_limit)

    def put_incident(self, now: float, incident: Incident) -> None:
        self._database.write(*incident_row(now, incident))

    def put_silence(self, silence: Silence) -> None:
        # A schedule is loaded again however long the daemon was stopped.
        at = silence.ends if silence.resumes is None else math.inf
        values = {"at": at, "record": encode(Silence, silence)}
        self._database.write("silences", {"id": silence.id}, values)

    def timeline(self, incident_id: int) -> list[LogEntry]:
        """Return an incident's log, in order, with its silences and the changes to its ports."""
        return self.event_log.timeline(incident_id)

    def silences(self, ending_after: float) -> list[Silence]:
        query = "SELECT record FROM silences WHERE at > ?"
        return self._database.records(Silence, query, ending_after)

    def last_id(self, table: str) -> int:
        return self._database.last("id", table) or 0

    def live_incidents(self, resolved_after: float) -> list[Incident]:
        """Return the incidents that are unresolved, can reopen or are testing a repair."""
        testing = (
            "CASE WHEN json_valid(json) THEN json_extract(json, '$.repair.state') = 'testing' END"
        )
        query = f"SELECT record FROM incidents WHERE NOT resolved OR at > ? OR {testing}"
        found = self._database.records(Incident, f"{query} ORDER BY at, id", resolved_after)
        return [incident for incident in found if incident.merged_into is None]

    def incident(self, number: int) -> IncidentJson | None:
        return next(iter(self._incidents("id = ?", number)), None)

    def resolved(self, wanted: IncidentFilter, rows: slice) -> tuple[list[IncidentJson], int]:
        """Return a page of the matching resolved incidents, the latest first, and their number."""
        where, values = wanted.sql()
        query = f"SELECT id FROM incidents WHERE {where} ORDER BY at DESC, id"
        numbers = [number for (number,) in self._database.rows(query, *values)]
        page = "id IN (SELECT value FROM json_each(?)) ORDER BY at DESC, id"
        return self._incidents(page, json.dumps(numbers[rows])), len(numbers)

    def incidents_between(self, start: float, end: float) -> list[IncidentJson]:
        return self._incidents("began_at < ? AND (at >= ? OR NOT resolved) ORDER BY id", end, start)

    def incidents_of(self, key: str) -> list[IncidentJson]:
        return self._incidents("key = ? ORDER BY id DESC", key)

    def link_events(self, start: float, end: float, ends: Sequence[Port] = ()) -> list[BounceJson]:
        """Return the times that a link went down, or that any did if `ends` is empty."""
        which, link = ("link = ? AND", [link_key(ends)]) if ends else ("", [])
        return self._documents(
            f"link_events WHERE {which} at >= ? AND at < ? ORDER BY at", *link, start, end
        )

    def jobs_named(self, name: str) -> list[tuple[str, float, str | None, int]]:
        """Return the id, start, title and GPUs of each run with that id, alias or title."""
        return self._database.rows(
            "SELECT job, start, title, json_extract(json, '$.gpus') FROM runs"
            " WHERE (job = ?1 OR alias = ?1 OR title = ?1) AND json_valid(json) ORDER BY start",
            name,
        )

    def runs(self, job: str) -> list[RunJson]:
        """Return the finished runs of the job with that id."""
        return self._documents("runs WHERE job = ? ORDER BY at DESC", job)

    def _documents(self, which: str, *values: object) -> list[Any]:
        return self._database.records(Document, f"SELECT json FROM {which}", *values)

    def _incidents(self, where: str, *values: object) -> list[IncidentJson]:
        query = f"SELECT json FROM incidents WHERE {where}"
        return self._database.records(IncidentDocument, query, *values)

    def _incident_rows(self, now: float, incidents: Iterable[Incident]) -> list[Row]:
        rows = []
        for incident in incidents:
            with self._failures.catch("storing an incident"):
                rows.append(incident_row(now, incident))
        return rows

    def _run_rows(self, runs: Iterable[Run]) -> Iterator[Row]:
        """Yield the finished jobs that changed. A fault can be tied to one after it ends."""
        before, self._runs = self._runs, {}
        for run in runs:
            job = run.job
            with self._failures.catch("storing a job"):
                summary = job, run.cost, run.verdict, len(run.exposures), run.bounces
                self._runs[job.key] = summary
                if summary != before.get(job.key):
                    values = {"alias": job.alias, "title": job.title, "at": run.ended}
                    values["json"] = json.dumps(run.timeline_json())
                    yield Row("runs", {"job": job.name, "start": job.start or 0}, values)


def incident_row(now: float, incident: Incident) -> Row:
    findings = tuple(replace(each, harm=None, members=()) for each in incident.findings)
    values = {
        "key": incident.key,
        "began_at": incident.began_at,
        "at": incident.resolved_at or now,
        "resolved": incident.resolved_at is not None,
        "json": json.dumps(incident.to_json()),
        "record": encode(Incident, replace(incident, findings=findings)),
    }
    return Row("incidents", {"id": incident.id}, values)


class LinkEvents:
    """Stores each time that a link went down exactly once, even across a crash.

    Rows are committed before the checkpoint is written. After a crash, the engine finds the downs
    since that checkpoint again, as one increment, but only if a counter still shows them. So the
    stored rows stay, and their counts are subtracted from what the engine finds.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._last_row: int | None = None  # The last row that the checkpoint reflects.
        self._ahead: _Counts = {}  # Stored downs that the engine has not found again.
        self._subtracted: _Counts = {}  # Kept, because the engine can report a down twice.
        self._forget_at = math.inf

    def sync_state(self, codec: StateCodec) -> None:
        """Save or load the checkpoint's place in the table. To save, commit every row first."""
        last = None if codec.loading else self._database.last("rowid", "link_events") or 0
        self._last_row = codec.value("last_row", int | None, last)
        self._ahead = codec.pairs("ahead", tuple[str, float], int, self._ahead)
        self._subtracted = codec.pairs("taken_off", tuple[str, float], int, self._subtracted)

    def resume(self, now: float, saved_at: float, shift: float) -> None:
        """Find the rows that are newer than the checkpoint, and move their times by `shift`."""
        which = ("at", saved_at) if self._last_row is None else ("rowid", self._last_row)
        query = f"SELECT link, at, json FROM link_events WHERE {which[0]} > ? ORDER BY at DESC"
        rows = self._database.decoded_rows(dict[str, Any], query, which[1])
        for place, (link, at, document) in enumerate(rows):
            if shift:
                self._database.remove("link_events", {"link": link, "at": at})
                # A row may be from before the jump, or span it.
                at = next((x for x in (at + shift, at) if saved_at < x <= now), now - place / 1000)
                self._database.write(*_link_event_row(link, at, document | {"time": iso_time(at)}))
            self._ahead[link, at] = document.get("times", 0)
        self._forget_at = now + DAY

    def rows(self, now: float, bounces: Sequence[Bounce]) -> Iterator[Row]:
        if now >= self._forget_at:
            self._ahead, self._subtracted, self._forget_at = {}, {}, math.inf
        named = [(link_key(bounce.ports), bounce) for bounce in bounces]
        for link, bounce in named:  # These were pending in the checkpoint, and replace their rows.
            self._ahead.pop((link, bounce.at), None)
        stored: dict[str, list[float]] = {}
        for link, at in self._ahead if named else ():
            stored.setdefault(link, []).append(at)
        for link, bounce in named:
            times = bounce.times - self._subtracted.get((link, bounce.at), 0)
            for at in (each for each in stored.get(link, ()) if bounce.after < each < bounce.at):
                same = min(times, self._ahead[link, at])
                self._ahead[link, at] -= same
                times -= same
            if times < bounce.times:
                self._subtracted[link, bounce.at] = bounce.times - times
            if times:
                yield _link_event_row(link, bounce.at, bounce._replace(times=times).to_json())


def _link_event_row(link: str, at: float, document: Mapping[str, Any]) -> Row:
    return Row("link_events", {"link": link, "at": at}, {"json": json.dumps(document)})
