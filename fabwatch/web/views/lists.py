"""The page's lists: a node's links, the jobs, actions and silences."""

import re
from itertools import islice
from typing import Any

from fabwatch.model.actions import ActionState
from fabwatch.model.run import Run
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.errors import NotFoundError
from fabwatch.util.units import rounded
from fabwatch.web.requests import NodeQuery, PageQuery
from fabwatch.web.views.incidents import brief, ports_at_fault
from fabwatch.web.views.link import value_at
from fabwatch.web.views.states import link_state, measures

_MAX_RELATED = 50
_DIGITS = re.compile(r"([0-9]{1,18})")


def natural(name: str) -> list[str | int]:
    """Return a sort key that puts leaf2 before leaf10."""
    return [int(x) if odd % 2 else x for odd, x in enumerate(_DIGITS.split(name.lower()))]


def find_node(wiring: Wiring, name: str) -> int:
    if (found := wiring.find_node(name)) is None:
        raise NotFoundError(f"no switch or host is named {name!r}")
    return found


def node(snapshot: Snapshot, query: NodeQuery) -> dict[str, Any]:
    wiring = snapshot.wiring
    index = find_node(wiring, query.name)
    ports = sorted(wiring.ports_of(index).tolist(), key=lambda x: natural(wiring.ports[x].port))
    own = set(ports)
    faults = [(port, x) for port, x in ports_at_fault(snapshot.incidents) if port in own]
    at_fault = dict(faults)
    findings = (
        (x, y) for x in snapshot.incidents for y in x.findings if not y.kind.traits.blind_spot
    )
    faults += [(port, x) for x, y in findings for port in own.intersection(y.affected_ports)]
    worst = dict(reversed(faults))
    columns = {x: snapshot.gauges.get(x) for x in ("up", "enabled", "speed_gbps")}
    columns |= measures(snapshot)

    def row(port: int) -> dict[str, Any]:
        peer, cable = int(wiring.peer[port]), wiring.cables.get(int(wiring.link_of[port]))
        fault = worst.get(port)
        severity = fault.severity if fault and port in at_fault else "affected"
        return {
            **wiring.ports[port].to_json(),
            "state": link_state(snapshot, port),
            "ignored": snapshot.rules.ignores((port,)),
            "peer": None if peer == NO_PEER else wiring.ports[peer].to_json(),
            "cable": cable.cable if cable else None,
            **{name: rounded(value_at(column, port), 4) for name, column in columns.items()},
            "incident": fault and {"id": fault.id, "kind": fault.kind, "severity": severity},
        }

    incidents = {incident.id: incident for _, incident in faults}.values()
    jobs = (run.job.name for run in snapshot.jobs if run.running and index in run.hosts)
    return {
        **wiring.nodes[index]._asdict(),
        "ports": [row(port) for port in ports[query.rows]],
        "total": len(ports),
        "incidents": [brief(each) for each in islice(incidents, _MAX_RELATED)],
        "incidents_total": len(incidents),
        "jobs": list(jobs),
    }


def jobs(snapshot: Snapshot, query: PageQuery) -> dict[str, Any]:
    """List running jobs, the worst hit first, and then ended jobs, the latest first."""

    def order(run: Run) -> tuple[float, ...]:
        if run.ended is None:
            return 0, -run.cost.gpus_lost.expected, -run.job.gpus
        return 1, -run.ended

    runs = sorted(known_runs(snapshot), key=order)
    return {
        "jobs": [
            run.to_json() | {"verdict": run.verdict.blame, "effect": run.verdict.effect}
            for run in runs[query.rows]
        ],
        "total": len(runs),
        "has_scheduler": snapshot.schedule is not None,
    }


def actions(snapshot: Snapshot) -> dict[str, Any]:
    """List the actions that are in effect, and those that wait: the blocked ones last."""
    waiting = [x for x in snapshot.actions if x.is_waiting]
    waiting.sort(key=lambda x: (x.state is ActionState.BLOCKED, -x.would_have_saved.expected))
    return {
        "in_effect": [x.to_json() for x in snapshot.actions if x.in_effect],
        "waiting": [x.to_json() for x in waiting],
    }


def known_runs(snapshot: Snapshot) -> list[Run]:
    return list({x.job.key: x for x in (*snapshot.finished_jobs, *snapshot.jobs)}.values())
