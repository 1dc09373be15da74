"""Incidents, link events, finished jobs, totals and silences, as rows."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fabwatch.model.controls import RepairState, Silence
from fabwatch.model.incident import Event, Incident
from fabwatch.model.job import RunKey
from fabwatch.model.run import Run
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.state_codec import encode
from fabwatch.model.topology import Port
from fabwatch.runtime.failures import Failures
from fabwatch.store.database import Database, Row
from fabwatch.store.link_events import LinkEvents, link_name
from fabwatch.util.units import DAY, HOUR, MINUTE

KEPT_FOR = 397 * DAY  # 13 months, so that any month can be set beside the same one a year before.
_REFRESHED_EVERY = 5 * MINUTE

Document = dict[str, Any]


class Records:
    """`json` columns hold what the API gives. `record` columns are for taking up work again."""

    def __init__(self, database: Database, failures: Failures | None = None) -> None:
        self._database, self._failures = database, failures or Failures()
        self.bounces = LinkEvents(database)
        self._refreshed_at = self._pruned_at = -math.inf
        self._runs: dict[RunKey, object] = {}

    def rows_for(
        self, snapshot: Snapshot, events: Sequence[Event], refresh: bool = False
    ) -> list[Row]:
        """What there is to store of a step. It can take a second, and any one thread may ask.

        Open incidents change in every step, so between events they are written now and then.
        """
        now, rows = snapshot.time, list[Row]()
        changed = {event.incident.id: event.incident for event in events}
        if refresh or abs(now - self._refreshed_at) >= _REFRESHED_EVERY:
            self._refreshed_at = now
            changed |= {incident.id: incident for incident in snapshot.incidents}
            changed |= {x.id: x for x in snapshot.resolved if _is_on_test(x)}
            with self._failures.catch("storing totals"):
                totals = json.dumps(snapshot.running_totals())
                rows.append(("totals", (math.ceil(now / HOUR) * HOUR, totals)))
        for incident in changed.values():
            with self._failures.catch("storing an incident"):
                rows.append(_incident_row(now, incident))
        with self._failures.catch("storing link events"):
            rows += (("link_events", row) for row in self.bounces.rows(now, snapshot.bounces))
        rows += self._run_rows(run for run in snapshot.jobs if not run.running and run.job.nodes)
        return rows

    def put(self, age_limit: float, rows: Iterable[Row]) -> None:
        """Rows are pruned by their age at that time."""
        for table, row in rows:
            self._database.put(table, *row)
        if abs(age_limit - self._pruned_at) >= DAY:
            self._pruned_at, oldest = age_limit, age_limit - KEPT_FOR
            # One that ended under a clock that had gone back seems to end before it began.
            self._database.delete_where("incidents", "resolved AND max(at, began_at) < ?", oldest)
            for table in ("link_events", "runs", "totals", "silences"):
                self._database.delete_where(table, "at < ?", oldest)

    def put_incident(self, now: float, incident: Incident) -> None:
        table, row = _incident_row(now, incident)
        self._database.put(table, *row)

    def put_silence(self, silence: Silence) -> None:
        self._database.put("silences", silence.id, silence.ends, encode(Silence, silence))

    def silences(self, ending_after: float) -> list[Silence]:
        query = "SELECT record FROM silences WHERE at > ?"
        return self._database.records(Silence, query, ending_after)

    def last_id(self, table: str) -> int:
        return self._database.last("id", table) or 0

    def live_incidents(self, resolved_after: float) -> list[Incident]:
        """Those that are unresolved, can reopen or test a repair, in the order of their ends."""
        testing = "json_extract(json, '$.repair.state') = 'testing'"
        query = f"SELECT record FROM incidents WHERE NOT resolved OR at > ? OR {testing}"
        found = self._database.records(Incident, f"{query} ORDER BY at, id", resolved_after)
        return [incident for incident in found if incident.merged_into is None]

    def incident(self, number: int) -> Document | None:
        return next(iter(self._documents("incidents WHERE id = ?", number)), None)

    def resolved(self, offset: int, limit: int) -> tuple[list[Document], int]:
        """A page, the latest first, and how many there are."""
        which = "incidents WHERE resolved = 1"
        page = self._documents(f"{which} ORDER BY at DESC, id LIMIT ? OFFSET ?", limit, offset)
        return page, sum(count for (count,) in self._database.rows(f"SELECT count(*) FROM {which}"))

    def incidents_between(self, start: float, end: float) -> list[Document]:
        return self._documents(
            "incidents WHERE began_at < ? AND (at >= ? OR NOT resolved) ORDER BY id", end, start
        )

    def incidents_of(self, key: str) -> list[Document]:
        return self._documents("incidents WHERE key = ? ORDER BY id DESC", key)

    def link_events(self, start: float, end: float, ends: Sequence[Port] = ()) -> list[Document]:
        """Of one link, or of all."""
        which, link = ("link = ? AND", [link_name(ends)]) if ends else ("", [])
        return self._documents(
            f"link_events WHERE {which} at >= ? AND at < ? ORDER BY at", *link, start, end
        )

    def runs(self, name: str) -> list[Document]:
        """Those with that id, alias or title: the latest hundred."""
        which = "runs WHERE job = ?1 OR alias = ?1 OR title = ?1 ORDER BY at DESC LIMIT 100"
        return self._documents(which, name)

    def totals(self, start: float, end: float) -> list[Document]:
        """The running totals, as of the end of each hour. They start again if state is lost."""
        return self._documents("totals WHERE at >= ? AND at <= ? ORDER BY at", start, end)

    def _documents(self, which: str, *values: object) -> list[Document]:
        return self._database.records(Document, f"SELECT json FROM {which}", *values)

    def _run_rows(self, runs: Iterable[Run]) -> Iterator[Row]:
        """A fault can be tied to a job for some minutes after its end."""
        before, self._runs = self._runs, {}
        for run in runs:
            job = run.job
            with self._failures.catch("storing a job"):
                story = job, run.cost, run.verdict, len(run.exposures), run.bounces
                self._runs[job.key] = story
                if story != before.get(job.key):
                    names = job.name, job.start or 0, job.alias, job.title
                    yield "runs", (*names, run.ended, json.dumps(run.timeline_json()))


def _is_on_test(incident: Incident) -> bool:
    return bool(incident.repair and incident.repair.state is RepairState.TESTING)


def _incident_row(now: float, incident: Incident) -> Row:
    findings = tuple(replace(each, harm=None, members=()) for each in incident.findings)
    return "incidents", (
        *(incident.id, incident.key, incident.began_at),
        *(incident.resolved_at or now, incident.resolved_at is not None),
        json.dumps(incident.to_json()),
        encode(Incident, replace(incident, findings=findings)),
    )
