"""The page's status, overview and views of incidents, with long lists cut short."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, get_args

from fabwatch.model.actions import Action, ActionState
from fabwatch.model.catalogue import CHARTED
from fabwatch.model.finding import Severity, Subject
from fabwatch.model.incident import Incident, IncidentJson
from fabwatch.model.kinds import Kind
from fabwatch.model.names import links_of
from fabwatch.model.snapshot import DaemonHealth, Snapshot
from fabwatch.model.source_health import SourceState
from fabwatch.model.wording import brief_cost_text, cost_text, part_text, shared_part
from fabwatch.store.records import Records
from fabwatch.util.errors import InputError
from fabwatch.util.units import iso_time, rounded
from fabwatch.web import answers
from fabwatch.web.published import stale_after
from fabwatch.web.requests import IncidentsQuery, IncidentViewQuery, OverviewQuery
from fabwatch.web.views.states import is_read, monitoring_gaps

MAX_PORTS = 400

_MAX_RESOLVED = 5
_PART_WORDS = {"the", *get_args(Subject.__annotations__["type"])}
_KINDS = {
    x: {"label": x.traits.label, "charts": x.traits.charts, "blind_spot": x.traits.blind_spot}
    for x in Kind
}
_COUNTERS = {name: asdict(each) for name, each in CHARTED.items()}


def status(snapshot: Snapshot, daemon: DaemonHealth, now: float, ready: bool) -> dict[str, Any]:
    """Build the status that the page polls. It fetches a view only for a new snapshot."""
    severities = Counter(incident.severity for incident in snapshot.incidents)
    return {
        "fabric": daemon.fabric,
        "time": iso_time(snapshot.time),
        "age_seconds": rounded(max(now - snapshot.time, 0), 6),
        "interval": daemon.interval,
        "stale_after_seconds": rounded(stale_after(daemon)),
        "ready": ready,
        "trouble": daemon.storage_error,
        "sources_failing": [x.name for x in snapshot.sources if x.state is SourceState.FAILING],
        "sources_partly_failing": [
            {"name": x.name, "failing": x.failing, "targets": x.targets}
            for x in snapshot.sources
            if x.state is SourceState.PARTLY_FAILING
        ],
        "subnets_failing": [x.summary for x in snapshot.subnets if x.is_sound is False],
        "failed_parts": snapshot.failed_parts,
        "receivers_failing": [receiver.name for receiver in daemon.receivers if receiver.error],
        "incidents": {severity: severities[severity] for severity in Severity},
        "silences": sum(silence.holds_at(now) for silence in snapshot.silences),
        "proposals": len(proposals(snapshot)),
        "kinds": _KINDS,
        "counters": _COUNTERS,
    }


def overview(snapshot: Snapshot, query: OverviewQuery) -> dict[str, Any]:
    """Build the overview. `query.which` filters by a severity or a kind, unless it is empty."""
    wiring, incidents = snapshot.wiring, snapshot.incidents
    chosen = [
        (rank, each)
        for rank, each in enumerate(incidents, 1)
        if query.which in ("", each.severity, each.kind)
    ]
    urgent = [each for each in incidents if each.severity is not Severity.INFO]
    cable = next((each for each in urgent if each.kind.traits.physical), None)
    impact: dict[str, Any] = dict(answers.impact(snapshot))
    proposed = proposals(snapshot)
    testing = [each for each in snapshot.resolved if each.is_testing_repair]
    resolved = [each for each in snapshot.resolved if not each.is_testing_repair]
    return {
        "time": impact.pop("time"),
        "impact": impact | {x: len(impact[x]) for x in ("unmatched_hosts", "nameless_adapters")},
        "gpus_in_jobs": sum(run.job.gpus for run in snapshot.jobs if run.running),
        "has_scheduler": snapshot.schedule is not None,
        "hosts": int(wiring.is_host.sum()),
        "switches": int((~wiring.is_host).sum()),
        "links": len(wiring.links),
        "links_read": int(is_read(snapshot)[wiring.links].sum()),
        "links_ignored": len(snapshot.ignored_links),
        "doubts": monitoring_gaps(snapshot),
        "pricing_failed": "pricing" in snapshot.failed_parts,
        "unpriced": sum(not x.impact.priced for x in urgent if not x.kind.traits.blind_spot),
        "kinds": Counter(incident.kind for incident in incidents),
        "first": _lead(snapshot, urgent[0]) if urgent else None,
        "first_cable": _lead(snapshot, cable) if cable else None,
        "breaker": snapshot.breaker.to_json(),
        "proposal": proposed[0].to_json() if proposed else None,
        "proposals": len(proposed),
        "incidents": [brief(x) | {"rank": rank} for rank, x in chosen[query.rows]],
        "total": len(chosen),
        "testing": [brief(each) for each in testing[:_MAX_RESOLVED]],
        "testing_total": len(testing),
        "resolved": [brief(each) for each in resolved[:_MAX_RESOLVED]],
        "resolved_total": len(resolved),
    }


def listed(snapshot: Snapshot, query: IncidentsQuery, records: Records | None) -> dict[str, Any]:
    found, total = answers.matching_incidents(snapshot, query, records)
    return {"incidents": list(map(brief, found)), "total": total, "has_stored": bool(records)}


def one_incident(snapshot: Snapshot, query: IncidentViewQuery, records: Records) -> dict[str, Any]:
    """Build an incident's view. `link` names its link, if it has one that still exists."""
    number = query.id
    live = answers.find_incident(snapshot, number)
    incident = live or answers.incident(snapshot, number, records)
    cut = _cut(incident, None if query.whole else MAX_PORTS)
    return cut | {
        "cost": cost_text(cut["impact"], cut["resolved_at"] is None),
        "link": _link_name(snapshot, cut["ports"]),
        "repairable": bool(live and live.is_repairable),
        "timeline": answers.timeline(number, records),
        **records.changes.before(live or number),
        "actions": [
            x.to_json()
            for x in snapshot.actions
            if x.incident == number and (x.is_waiting or x.in_effect)
        ],
    }


def proposals(snapshot: Snapshot) -> list[Action]:
    """List the actions that a person can approve, first the one that would have saved most."""
    proposed = (x for x in snapshot.actions if x.state is ActionState.PROPOSED and x.actuator)
    return sorted(proposed, key=lambda x: -x.would_have_saved.expected)


def brief(incident: Incident | IncidentJson) -> dict[str, Any]:
    if isinstance(incident, Incident):
        incident = replace(incident, affected_ports=(), findings=incident.findings[:1])
    cut = _cut(incident, 2)
    cost = brief_cost_text(cut["impact"], cut["resolved_at"] is None)
    kept = ("gpus_lost", "gpu_hours_lost", "gpus_at_risk", "gpus_stranded", "priced")
    dropped = ("findings", "affected_ports", "affected_ports_total", "commands")
    return {name: value for name, value in cut.items() if name not in dropped} | {
        "cost": cost,
        "impact": {name: cut["impact"].get(name) for name in kept},
    }


def _lead(snapshot: Snapshot, incident: Incident) -> dict[str, Any]:
    """Say where a fault of several links is, and with which of its cables to start."""
    wiring, ports = snapshot.wiring, incident.lead.ports
    links = list(dict.fromkeys(wiring.link_of[list(ports)].tolist()))
    if len(links) < 2:
        return brief(incident)
    sides = [{wiring.nodes[wiring.node_of[x]].rack for x in wiring.ends(y)} for y in links]
    racks = (set.intersection(*sides) - {None}) or set.union(*sides)
    start = answers.link(snapshot, links[0]) if incident.kind.traits.physical else None
    return brief(incident) | {"racks": sorted(filter(None, racks)), "start": start}


def title(incident: Incident | IncidentJson) -> str:
    if not isinstance(incident, Incident):  # A stored one no longer has its subject.
        ends, part = [f"{x['node']}:{x['port']}" for x in incident["ports"]], shared_part(incident)
        return _heading(part) if part else _title_of(ends)
    kind, name = incident.lead.subject
    if kind == "link":
        return _title_of([str(port) for port in incident.ports])
    if kind == "source" and incident.kind.traits.fabric_wide:
        return f"The {name}"
    return _heading(part_text(kind, name))


def _heading(part: str) -> str:
    """Capitalize a part's type, but not a node's name."""
    is_typed = part.partition(" ")[0] in _PART_WORDS
    return part[0].upper() + part[1:] if is_typed and " " in part else part


def ports_at_fault(incidents: Iterable[Incident]) -> Iterator[tuple[int, Incident]]:
    for incident in incidents:
        for finding in incident.findings:
            yield from ((port, incident) for port in finding.ports)


def _cut(incident: Incident | IncidentJson, limit: int | None) -> dict[str, Any]:
    """Return an incident's JSON and title, with the first of its ports and how many there are."""
    ports: Sequence[object]
    affected: Sequence[object]
    if isinstance(incident, Incident):
        ports, affected = incident.ports, incident.affected_ports
        lists = {x: getattr(incident, x)[:limit] for x in ("ports", "details", "affected_ports")}
        cut: dict[str, Any] = dict(replace(incident, **lists).to_json())
    else:
        ports, affected = incident["ports"], incident["affected_ports"]
        cut = {**incident, "ports": ports[:limit], "affected_ports": affected[:limit]}
    totals = {"ports_total": len(ports), "affected_ports_total": len(affected)}
    return cut | totals | {"title": title(incident)}


def _title_of(ports: list[str]) -> str:
    return " ↔ ".join(ports) if 0 < len(ports) <= 2 else "Several links" if ports else "Monitoring"


def _link_name(snapshot: Snapshot, ports: list[dict[str, Any]]) -> str | None:
    if not 0 < len(ports) <= 2:
        return None
    names = [f"{port['node']}:{port['port']}" for port in ports]
    try:
        links = {link for name in names for link in links_of(snapshot, f"port {name}")}
    except InputError:
        return None
    return names[0] if len(links) == 1 else None
