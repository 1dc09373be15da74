"""The page's lists: a node's links, the jobs, actions, silences and the results of a search."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from fabwatch.model.actions import ActionState
from fabwatch.model.names import links_of
from fabwatch.model.run import Run
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.model.wording import job_text
from fabwatch.util.errors import InputError, NotFoundError
from fabwatch.util.units import plural, rounded
from fabwatch.web.requests import NodeQuery, PageQuery, SearchQuery
from fabwatch.web.views.incidents import brief, ports_at_fault, title
from fabwatch.web.views.link import value_at
from fabwatch.web.views.states import link_state, measures

_MAX_RELATED = 50
_MAX_FOUND = 25  # For each type of object that a search finds.
_DIGITS = re.compile(r"([0-9]{1,18})")
_HEX = re.compile(r"(?:0x)?([0-9a-f]{4,16})")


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
        "ports": [row(port) for port in ports[query.rows]],
        "total": len(ports),
        "incidents": [brief(each) for each in islice(incidents, _MAX_RELATED)],
        "jobs": list(islice(jobs, _MAX_RELATED)),
    }


def jobs(snapshot: Snapshot, query: PageQuery) -> dict[str, Any]:
    """List running jobs, the worst hit first, and then ended jobs, the latest first."""

    def order(run: Run) -> tuple[float, ...]:
        if run.ended is None:
            return 0, -run.cost.gpus_lost.expected, -run.job.gpus
        return 1, -run.ended

    runs = sorted(_known_runs(snapshot), key=order)
    return {
        "jobs": [
            run.to_json() | {"verdict": run.verdict.blame, "effect": run.verdict.effect}
            for run in runs[query.rows]
        ],
        "total": len(runs),
        "has_scheduler": snapshot.schedule is not None,
    }


def silences(snapshot: Snapshot, query: PageQuery) -> dict[str, Any]:
    """List silences, the ended ones last. Each names its incident, if that is still in memory."""
    about = {each.key: each for each in (*reversed(snapshot.resolved), *snapshot.incidents)}
    ordered = sorted(snapshot.silences, key=lambda x: (x.ends <= snapshot.time, -x.id))
    rows = []
    for silence in ordered[query.rows]:
        incident = about.get(silence.key or "")
        named = incident and {"id": incident.id, "title": title(incident)}
        rows.append(silence.to_json(snapshot.time) | {"incident": named})
    return {"silences": rows, "total": len(ordered)}


def actions(snapshot: Snapshot) -> dict[str, Any]:
    """List the actions that are in effect, and those that wait: the blocked ones last."""
    waiting = [x for x in snapshot.actions if x.is_waiting]
    waiting.sort(key=lambda x: (x.state is ActionState.BLOCKED, -x.would_have_saved.expected))
    return {
        "in_effect": [x.to_json() for x in snapshot.actions if x.in_effect],
        "waiting": [x.to_json() for x in waiting[:_MAX_RELATED]],
        "waiting_total": len(waiting),
    }


def _known_runs(snapshot: Snapshot) -> list[Run]:
    return list({x.job.key: x for x in (*snapshot.finished_jobs, *snapshot.jobs)}.values())


def search(snapshot: Snapshot, query: SearchQuery) -> dict[str, Any]:
    """Find nodes, links, jobs and incidents by a part of a name, with exact matches first."""
    wanted, found, more = query.q.strip().lower(), [], False
    for kind, finder in _FINDERS.items():
        matches = list(islice(finder(snapshot, wanted), _MAX_FOUND + 1))
        more |= len(matches) > _MAX_FOUND
        found += [
            {"type": kind, "name": name, "title": label, "detail": detail}
            for name, label, detail in matches[:_MAX_FOUND]
        ]
    return {"found": found, "more": more}


_Matches = Iterator[tuple[str, str, str]]  # The name to ask for, the one to show, and a detail.


def _incidents(snapshot: Snapshot, text: str) -> _Matches:
    for each in snapshot.incidents:
        words = f"{title(each)} {each.cable or ''} {each.kind}".lower()
        if text.removeprefix("#") == str(each.id) or text in words:
            yield str(each.id), title(each), f"#{each.id}, {each.severity} {each.kind}"


def _nodes(snapshot: Snapshot, text: str) -> _Matches:
    wiring, guids = snapshot.wiring, {}
    if digits := _HEX.fullmatch(text.replace(":", "")):
        owners = {port.guid: port.node for port in wiring.ports if port.guid is not None}
        guids = {name: guid for guid, name in owners.items() if digits[1] in f"{guid:016x}"}
    exact = wiring.find_node(text)
    matching = [
        index
        for index, node in enumerate(wiring.nodes)
        if index == exact
        or text in node.name.lower()
        or text == (node.rack or "").lower()
        or node.name in guids
    ]
    for index in sorted(matching, key=lambda index: index != exact):
        name, role, rack, *_ = wiring.nodes[index]
        facts = role, rack and f"rack {rack}", name in guids and f"{guids[name]:#018x}"
        yield name, name, ", ".join(each for each in facts if each)


def _links(snapshot: Snapshot, text: str) -> _Matches:
    wiring, found = snapshot.wiring, dict[int, str]()
    if ":" in text:
        with suppress(InputError):
            found |= dict.fromkeys(links_of(snapshot, text), "")
        if (node := wiring.find_node(text.partition(":")[0])) is not None:
            for port in wiring.ports_of(node).tolist():
                if wiring.ports[port].port.lower().startswith(text.partition(":")[2]):
                    found[int(wiring.link_of[port])] = ""
    labels = [(x.cable, link) for link, x in wiring.cables.items() if x.cable]
    for label, link in sorted((x for x in labels if text in x[0].lower()), key=lambda x: len(x[0])):
        found[link] = f"cable {label}"
    for port, details in list(snapshot.details.items()):
        if (serial := details.module and details.module.serial) and text in serial.lower():
            found[int(wiring.link_of[port])] = f"module {serial}"
    for link, detail in found.items():
        yield str(wiring.ports[wiring.ends(link)[0]]), wiring.link_name(link), detail


def _jobs(snapshot: Snapshot, text: str) -> _Matches:
    runs = {
        x.job.name: x for x in _known_runs(snapshot) if any(text in n.lower() for n in x.job.names)
    }
    for run in sorted(runs.values(), key=lambda x: (x.job.name.lower() != text, not x.running)):
        job, state = run.job, "running" if run.running else "ended"
        yield job.name, job_text(job.name, job.title), f"{plural(job.gpus, 'GPU')}, {state}"


_FINDERS = {"node": _nodes, "link": _links, "job": _jobs, "incident": _incidents}
