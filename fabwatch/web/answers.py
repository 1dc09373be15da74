"""The API's answers about the cluster, one incident and one job."""

from typing import Any

from fabwatch.model.run import Run, verdict_on
from fabwatch.model.snapshot import Snapshot
from fabwatch.store.records import Records
from fabwatch.util.errors import NotFoundError
from fabwatch.util.units import iso_time

_PER_INCIDENT = ("jobs", "jobs_ended", "job_titles", "observed", "priced", "assumptions")


def impact(snapshot: Snapshot) -> dict[str, Any]:
    whole = snapshot.impact.to_json()
    return {
        "time": iso_time(snapshot.time),
        **{name: value for name, value in whole.items() if name not in _PER_INCIDENT},
        "unmatched_hosts": snapshot.unmatched_hosts,
        "nameless_adapters": snapshot.nameless_adapters,
    }


def incident(snapshot: Snapshot, number: int, records: Records | None = None) -> dict[str, Any]:
    live = (
        each.to_json() for each in (*snapshot.incidents, *snapshot.resolved) if each.id == number
    )
    if found := next(live, None) or (records and records.incident(number)):
        return found
    raise NotFoundError(f"there is no incident {number}")


def job(snapshot: Snapshot, name: str, records: Records | None = None) -> dict[str, Any]:
    """By its id or, failing that, the latest job with that title."""
    listed = (x for x in snapshot.schedule or () if x.end is not None and x.end <= snapshot.time)
    # Each knows more of a run than the one before it.
    stories = [Run(each, each.end).timeline_json() for each in listed if name in each.names]
    stories += records.runs(name) if records else []
    stories += [
        x.timeline_json() for x in (*snapshot.finished_jobs, *snapshot.jobs) if name in x.job.names
    ]
    runs = sorted(
        {(x["job"], x["start"]): x for x in stories}.values(), key=lambda x: x["start"] or ""
    )
    if not runs:
        reason = "it has not started, or ran before the daemon did"
        if snapshot.schedule is None:
            reason = "no scheduler is configured, or none has answered yet"
        raise NotFoundError(f"fabwatch has not seen job {name!r}: {reason}")
    chosen = min(reversed(runs), key=lambda run: run["job"] != name)["job"]
    runs = [run for run in runs if run["job"] == chosen]
    return {"job": chosen, **verdict_on(runs), "runs": runs}
