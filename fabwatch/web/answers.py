"""Builds the API's lists, and its responses for the cluster, an incident, a job and a period."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, cast

import numpy as np

from fabwatch.engine.coverage import live_gaps
from fabwatch.model.api import (
    ClusterImpactJson,
    CoverageJson,
    HealthJson,
    IncidentDetailJson,
    IncidentPageJson,
    JobDetailJson,
    JobPageJson,
    LinkJson,
    LinkPageJson,
    LogEntryJson,
    PageJson,
    ReceiverJson,
    SilencePageJson,
    SourcePageJson,
    SubnetPageJson,
)
from fabwatch.model.controls import Silence, SilenceJson
from fabwatch.model.event_log import LogEntry
from fabwatch.model.incident import Incident, IncidentJson
from fabwatch.model.json_types import rounded_known
from fabwatch.model.names import find, links_of
from fabwatch.model.period import ReportJson
from fabwatch.model.run import Run, worst_verdict
from fabwatch.model.snapshot import DaemonHealth, Snapshot
from fabwatch.model.topology import Link, PortJson
from fabwatch.store.incident_filter import IncidentFilter
from fabwatch.store.records import Document, Records
from fabwatch.util.errors import FabwatchError, InputError, NotFoundError
from fabwatch.util.units import DAY, iso_time, rounded
from fabwatch.web import requests
from fabwatch.web.requests import IncidentsQuery, ListQuery

_DEFAULT_PERIOD = 7 * DAY


def incidents(
    snapshot: Snapshot,
    query: IncidentsQuery,
    records: Records | None = None,
    to_json: Callable[[Incident], Any] = Incident.to_json,
) -> IncidentPageJson:
    found, total = matching_incidents(snapshot, query, records)
    listed = [to_json(each) if isinstance(each, Incident) else each for each in found]
    return {"incidents": listed, **page(snapshot, query, total)}


def matching_incidents(
    snapshot: Snapshot, query: IncidentsQuery, records: Records | None
) -> tuple[list[Incident | IncidentJson], int]:
    """Return a page of incidents, and their total. The store has more of the resolved ones."""
    wanted, state = _incident_filter(snapshot, query), query.state
    records = records if state in ("resolved", "all") else None
    recent = () if records or state == "unresolved" else snapshot.resolved
    live = [
        each
        for each in (*snapshot.incidents, *recent)
        if state in ("all", "unresolved", each.state, each.repair and each.repair.state)
        and wanted.matches(each)
    ]
    found, total = list[Incident | IncidentJson](live[query.rows]), len(live)
    if records:
        rest = slice(*(max(x - len(live), 0) for x in (query.offset, query.rows.stop)))
        stored, count = records.resolved(wanted, rest)
        fresh = {each.id: each for each in snapshot.resolved}  # A repair's progress is newer here.
        found, total = found + [fresh.get(each["id"], each) for each in stored], total + count
    if not total:
        _require_known(snapshot, wanted)
    return found, total


def _incident_filter(snapshot: Snapshot, query: IncidentsQuery) -> IncidentFilter:
    given = {"since": query.since, "until": query.until}
    times = {name: requests.moment(name, x, snapshot.time) for name, x in given.items() if x}
    if times.get("since", -math.inf) >= times.get("until", math.inf):
        raise InputError("since must be before until")
    node, rack = query.node.strip(), query.rack.strip().removeprefix("rack ")
    if node and (known := find(snapshot, f"node {node}") or find(snapshot, node)):
        if known.type != "node":
            raise InputError(f"{node!r} is a {known.type}, and no switch or host")
        node = snapshot.wiring.ports[known.ports[0]].node
    links = set(links_of(snapshot, query.link.strip())) if query.link else set()
    if len(links) > 1:
        raise InputError(f"{query.link!r} has several links; give it as the node or the rack")
    port = "".join(str(snapshot.wiring.ports[link]) for link in links)
    return IncidentFilter(query.severity, query.kind, node, rack, port, query.q, **times)


def _require_known(snapshot: Snapshot, wanted: IncidentFilter) -> None:
    """Refuse a mistyped name, for which an empty list would read as good news."""
    if wanted.node and wanted.node not in snapshot.wiring.node_index:
        raise NotFoundError(f"no switch or host is named {wanted.node!r}")
    if wanted.rack and not find(snapshot, f"rack {wanted.rack}"):
        raise NotFoundError(f"no rack is named {wanted.rack!r}")


def links(snapshot: Snapshot, query: ListQuery) -> LinkPageJson:
    every = snapshot.wiring.links
    return {
        "links": [link(snapshot, each) for each in every[query.rows].tolist()],
        **page(snapshot, query, len(every)),
        "unseen": len(snapshot.unseen_links),
        "ignored": len(snapshot.ignored_links),
    }


def jobs(snapshot: Snapshot, query: ListQuery) -> JobPageJson:
    runs = [run for run in snapshot.jobs if run.running]
    return {"jobs": [x.to_json() for x in runs[query.rows]], **page(snapshot, query, len(runs))}


def sources(snapshot: Snapshot, query: ListQuery) -> SourcePageJson:
    listed = [each.to_json() for each in snapshot.sources[query.rows]]
    return {"sources": listed, **page(snapshot, query, len(snapshot.sources))}


def coverage(snapshot: Snapshot) -> CoverageJson:
    links = len(snapshot.wiring.links)
    return {"time": iso_time(snapshot.time), "links": links, "cannot_show": live_gaps(snapshot)}


def subnets(snapshot: Snapshot, query: ListQuery) -> SubnetPageJson:
    listed = [each.to_json() for each in snapshot.subnets[query.rows]]
    return {"subnets": listed, **page(snapshot, query, len(snapshot.subnets))}


def silence(snapshot: Snapshot, silence: Silence, now: float) -> SilenceJson:
    incidents = snapshot.incidents if silence.holds_at(now) else ()
    return silence.to_json(now, (x.id for x in incidents if silence.id in x.silenced_by))


def silences(snapshot: Snapshot, query: ListQuery) -> SilencePageJson:
    listed = [
        silence(snapshot, each, snapshot.time) for each in snapshot.silences[::-1][query.rows]
    ]
    return {"silences": listed, **page(snapshot, query, len(snapshot.silences))}


def page(snapshot: Snapshot, query: ListQuery, total: int) -> PageJson:
    next_offset = query.rows.stop if query.rows.stop < total else None
    return {"total": total, "next_offset": next_offset, "time": iso_time(snapshot.time)}


def link(snapshot: Snapshot, lead: int) -> LinkJson:
    wiring, gauges, ends = snapshot.wiring, snapshot.gauges, list(snapshot.wiring.ends(lead))

    def lowest(name: str) -> float | None:
        return rounded(float(np.fmin.reduce(gauges[name][ends])), 6) if name in gauges else None

    a, b = wiring.ports[ends[0]], wiring.ports[ends[-1]]
    answer: LinkJson = {
        **cast(LinkJson, wiring.cables.get(lead, Link(a, b)).to_json()),
        "a": port(snapshot, ends[0]),
        "b": port(snapshot, ends[1]) if len(ends) == 2 else None,
        "speed_gbps": lowest("speed_gbps"),
        "up": lowest("up"),
        "active": lowest("active"),
        "lanes": lowest("lanes"),
        "ignored": snapshot.rules.ignores(ends),
    }
    if installed := wiring.installed(lead, snapshot.details):
        answer["installed"] = iso_time(installed)
    return answer


def port(snapshot: Snapshot, index: int) -> PortJson:
    wiring = snapshot.wiring
    return {**wiring.ports[index].to_json(), **wiring.details(index, snapshot.details).to_json()}


def health(daemon: DaemonHealth) -> HealthJson:
    return {
        "version": daemon.version,
        "fabric": daemon.fabric,
        "interval": daemon.interval,
        "step_seconds": daemon.step_seconds,
        "receivers": [cast(ReceiverJson, asdict(each)) for each in daemon.receivers],
        "trouble": daemon.storage_error,
        "history_bytes": daemon.history_bytes,
    }


def impact(snapshot: Snapshot) -> ClusterImpactJson:
    whole = snapshot.impact
    return {
        "time": iso_time(snapshot.time),
        "gpus_affected": whole.gpus_affected,
        "gpus_at_risk": whole.gpus_at_risk,
        "utilization_loss": whole.utilization_loss.to_json(),
        **whole.cost.to_json(),
        "gpus_stranded": whole.gpus_stranded,
        "gpu_hours_stranded": rounded_known(whole.gpu_hours_stranded, 7),
        "unmatched_hosts": snapshot.unmatched_hosts,
        "nameless_adapters": snapshot.nameless_adapters,
    }


def find_incident(snapshot: Snapshot, number: int | None) -> Incident | None:
    """Find an incident that is unresolved, or that can still reopen."""
    return next((x for x in (*snapshot.incidents, *snapshot.resolved) if x.id == number), None)


def incident(snapshot: Snapshot, number: int, records: Records | None = None) -> IncidentJson:
    if live := find_incident(snapshot, number):
        return live.to_json()
    if records and (stored := records.incident(number)):
        return stored
    raise NotFoundError(f"there is no incident {number}")


def incident_detail(snapshot: Snapshot, number: int, records: Records) -> IncidentDetailJson:
    changes = records.changes.before(find_incident(snapshot, number) or number)
    return {**incident(snapshot, number, records), **changes, "timeline": timeline(number, records)}


def timeline(number: int, records: Records) -> list[LogEntryJson] | None:
    """Return None if the log cannot be read, so that a live incident can still be shown."""
    try:
        return [
            _entry_json(each) for each in sorted(records.timeline(number), key=lambda x: x.time)
        ]
    except FabwatchError:
        return None


def _entry_json(entry: LogEntry) -> LogEntryJson:
    before, after = (
        values and {x: iso_time(y) if x in ("starts", "ends") else y for x, y in values.items()}
        for values in (entry.before, entry.after)
    )
    return {
        "time": iso_time(entry.time),
        "type": entry.type,
        "by": entry.by,
        "text": entry.text,
        "incident": entry.incident,
        "silence": entry.silence,
        # An incident's own entries would each repeat its ports, which may be thousands.
        "ports": [] if entry.incident else [each.to_json() for each in entry.ports],
        "before": before,
        "after": after,
    }


def job(snapshot: Snapshot, name: str, records: Records | None = None) -> JobDetailJson:
    """Find a job by its id or, if none has that id, the latest job with that title."""
    ended = (x for x in snapshot.schedule or () if x.end is not None and x.end <= snapshot.time)
    listed = [Run(each, each.end) for each in ended if name in each.names]
    watched = [x for x in (*snapshot.finished_jobs, *snapshot.jobs) if name in x.job.names]
    starts = [each[:2] for each in records.jobs_named(name)] if records else []
    starts += [(x.job.name, x.job.start or 0) for x in (*listed, *watched)]
    chosen, _ = max(reversed(starts), key=lambda x: (x[0] == name, x[1]), default=(name, 0))
    # The scheduler, the store and the engine each know more of a run than the one before.
    found = [x.timeline_json() for x in listed if x.job.name == chosen]
    found += records.runs(chosen) if records else []
    found += [x.timeline_json() for x in watched if x.job.name == chosen]
    runs = sorted({x["start"]: x for x in found}.values(), key=lambda x: x["start"] or "")
    if not runs:
        reason = "it has not started, or ran before the daemon did"
        if snapshot.schedule is None:
            reason = "no scheduler is configured, or none has answered yet"
        raise NotFoundError(f"fabwatch has not seen job {name!r}: {reason}")
    return {"job": chosen, **worst_verdict(runs), "runs": runs}


def report(
    snapshot: Snapshot,
    health: DaemonHealth,
    records: Records,
    period: Mapping[str, str],
    analyse: Callable[..., ReportJson],
) -> ReportJson:
    start, end = requests.period(period, snapshot.time, _DEFAULT_PERIOD)
    live = [each.to_json() for each in (*snapshot.resolved, *snapshot.incidents)]
    actions = records.actions_between(start, math.nextafter(end, math.inf))
    known = latest_totals(snapshot), live, actions, snapshot.impact.cost.price
    return analyse("report:report", start, end, health.fabric, *known, storage_warnings(health))


def latest_totals(snapshot: Snapshot) -> list[Document]:
    """Until its first step, a daemon shows an empty snapshot, which has none."""
    return [snapshot.running_totals()] if snapshot.tally.seen_seconds else []


def storage_warnings(health: DaemonHealth) -> list[str]:
    error = health.storage_error
    return [f"{error}, so the latest events may be missing."] if error else []
