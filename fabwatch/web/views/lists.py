"""A node's links, the jobs and the silences."""

from itertools import islice
from typing import Any

from fabwatch.model.run import Run
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.errors import NotFoundError
from fabwatch.util.units import rounded
from fabwatch.web.views.incidents import brief, ports_at_fault, title
from fabwatch.web.views.layout import natural
from fabwatch.web.views.link import value_at
from fabwatch.web.views.states import link_state, measures

_MAX_RELATED = 50


def find_node(wiring: Wiring, name: str) -> int:
    if (found := wiring.find_node(name)) is None:
        raise NotFoundError(f"no switch or host is named {name!r}")
    return found


def node(snapshot: Snapshot, name: str, offset: int, limit: int) -> dict[str, Any]:
    wiring = snapshot.wiring
    index = find_node(wiring, name)
    ports = sorted(wiring.ports_of(index).tolist(), key=lambda x: natural(wiring.ports[x].port))
    own = set(ports)
    faults = [(port, x) for port, x in ports_at_fault(snapshot.incidents) if port in own]
    worst = dict(reversed(faults))
    columns = {x: snapshot.gauges.get(x) for x in ("up", "enabled", "speed_gbps")}
    columns |= measures(snapshot)

    def row(port: int) -> dict[str, Any]:
        peer, cable = int(wiring.peer[port]), wiring.cables.get(int(wiring.link_of[port]))
        fault = worst.get(port)
        return {
            **wiring.ports[port].to_json(),
            "state": link_state(snapshot, port),
            "peer": None if peer == NO_PEER else wiring.ports[peer].to_json(),
            "cable": cable.cable if cable else None,
            **{name: rounded(value_at(column, port), 4) for name, column in columns.items()},
            "incident": fault and {"id": fault.id, "kind": fault.kind, "severity": fault.severity},
        }

    incidents = {incident.id: incident for _, incident in faults}.values()
    jobs = (run.job.name for run in snapshot.jobs if run.running and index in run.hosts)
    return {
        **wiring.nodes[index]._asdict(),
        "ports": [row(port) for port in ports[offset : offset + limit]],
        "total": len(ports),
        "incidents": [brief(each) for each in islice(incidents, _MAX_RELATED)],
        "jobs": list(islice(jobs, _MAX_RELATED)),
    }


def jobs(snapshot: Snapshot, offset: int, limit: int) -> dict[str, Any]:
    """List running jobs, the worst hit first, and then ended jobs, the latest first."""

    def order(run: Run) -> tuple[float, ...]:
        if run.ended is None:
            return 0, -run.cost.gpus_lost.expected, -run.job.gpus
        return 1, -run.ended

    runs = sorted(known_runs(snapshot), key=order)
    return {
        "jobs": [
            run.to_json() | {"verdict": run.verdict.blame, "effect": run.verdict.effect}
            for run in runs[offset : offset + limit]
        ],
        "total": len(runs),
        "has_scheduler": snapshot.schedule is not None,
    }


def silences(snapshot: Snapshot, offset: int, limit: int) -> dict[str, Any]:
    """List silences, the ended ones last. Each names its incident, if that is still in memory."""
    about = {each.key: each for each in (*reversed(snapshot.resolved), *snapshot.incidents)}
    ordered = sorted(snapshot.silences, key=lambda x: (x.ends <= snapshot.time, -x.id))
    rows = []
    for silence in ordered[offset : offset + limit]:
        incident = about.get(silence.key or "")
        named = incident and {"id": incident.id, "title": title(incident)}
        rows.append(silence.to_json(snapshot.time) | {"incident": named})
    return {"silences": rows, "total": len(ordered)}


def known_runs(snapshot: Snapshot) -> list[Run]:
    return list({x.job.key: x for x in (*snapshot.finished_jobs, *snapshot.jobs)}.values())
