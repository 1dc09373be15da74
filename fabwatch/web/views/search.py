"""The page's search: nodes, links, jobs and incidents, by any name that fabwatch prints."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fabwatch.model.names import Named, find
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wording import job_text
from fabwatch.store.records import Records
from fabwatch.util.errors import InputError
from fabwatch.util.units import plural
from fabwatch.web.requests import IncidentsQuery, SearchQuery
from fabwatch.web.views import incidents
from fabwatch.web.views.lists import known_runs

_FIRST = 10  # Of each type, until one type is chosen.
_GUID = re.compile(r"(?:0x|[sh]-)?([0-9a-f]{4,16})")  # ibnetdiscover writes S-0002c9...

_Matches = Iterator[tuple[str, str, str]]  # The name to ask for, the one to show, and a detail.


def search(snapshot: Snapshot, query: SearchQuery, records: Records | None) -> dict[str, Any]:
    """Find things by a part of a name, with exact matches first, and count each type."""
    text, named, found, totals = query.q.strip(), None, [], {}
    with suppress(InputError):  # A name with two meanings is still a part of each.
        named = find(snapshot, text)
    finders = {
        "node": _nodes(snapshot, text, named),
        "link": _links(snapshot, text, named),
        "job": _jobs(snapshot, text, records),
    }
    for kind in [query.type] if query.type else finders if text else ():
        matches = list(finders[kind])
        totals[kind] = len(matches)
        found += [
            {"type": kind, "name": name, "title": label, "detail": detail}
            for name, label, detail in matches[query.rows if query.type else slice(_FIRST)]
        ]
    if text and not query.type:
        wanted = _incident_filters(snapshot, text, named)
        asked = IncidentsQuery(state="all", limit=_FIRST).model_copy(update=wanted)
        listed = incidents.listed(snapshot, asked, records)
        totals["incident"] = listed["total"]
        found += [{"type": "incident", "name": str(x["id"]), **x} for x in listed["incidents"]]
        return {"found": found, "totals": totals, "filters": wanted}
    return {"found": found, "totals": totals}


def _incident_filters(snapshot: Snapshot, text: str, named: Named | None) -> dict[str, str]:
    """Choose the filter that finds the incidents of what the text names."""
    wiring = snapshot.wiring
    if named and named.type == "rack":
        return {"rack": named.name}
    if named and len(named.nodes) == 1:
        return {"node": wiring.nodes[named.nodes[0]].name}
    if named and len(links := named.links(wiring)) == 1:
        return {"link": str(wiring.ports[links[0]])}
    number = re.fullmatch(r"(?:incident )?#?([0-9]{1,15})", text.lower())
    return {"q": f"#{number[1]}" if number else text}


def _guids(snapshot: Snapshot, text: str) -> dict[int, int]:
    """Find the ports whose own GUID, or whose node's, has these digits."""
    if not (digits := _GUID.fullmatch(text.lower().replace(":", ""))):
        return {}
    pairs = zip(snapshot.wiring.ports, snapshot.addresses.port_guids.tolist(), strict=False)
    return {
        index: guid
        for index, (port, own) in enumerate(pairs)
        for guid in (own, port.guid)
        if guid and digits[1] in f"{guid:016x}"
    }


def _nodes(snapshot: Snapshot, text: str, named: Named | None) -> _Matches:
    wiring, part, exact = snapshot.wiring, text.lower(), set(named.nodes if named else ())
    guids = {wiring.ports[port].node: guid for port, guid in _guids(snapshot, text).items()}
    matching = [
        index
        for index, node in enumerate(wiring.nodes)
        if index in exact or part in node.name.lower() or node.name in guids
    ]
    for index in sorted(matching, key=lambda index: index not in exact):
        name, role, where, *_ = wiring.nodes[index]
        facts = role, where and f"rack {where}", name in guids and f"{guids[name]:#018x}"
        yield name, name, ", ".join(each for each in facts if each)


def _links(snapshot: Snapshot, text: str, named: Named | None) -> _Matches:
    wiring, part, found = snapshot.wiring, text.lower(), dict[int, str]()
    if named and not named.nodes:
        found |= dict.fromkeys(named.links(wiring), "")
    name, colon, start = part.partition(":")
    if colon and (node := wiring.find_node(name)) is not None:
        for port in wiring.ports_of(node).tolist():
            own, label = wiring.ports[port].port, wiring.ports[port].label
            if own.lower().startswith(start) or (label and label.lower().startswith(start)):
                found[int(wiring.link_of[port])] = f"panel {label}" if label else ""
    labels = [(x.cable, link) for link, x in wiring.cables.items() if x.cable]
    for label, link in sorted((x for x in labels if part in x[0].lower()), key=lambda x: len(x[0])):
        found[link] = f"cable {label}"
    listed = [(link, x.module) for link, x in wiring.cables.items() if x.module]
    for port, module in (*listed, *((x, y.module) for x, y in list(snapshot.details.items()))):
        if module and (fact := next(_containing(part, module.serial, module.part), None)):
            found[int(wiring.link_of[port])] = f"module {fact}"
    for link, detail in found.items():
        yield str(wiring.ports[wiring.ends(link)[0]]), wiring.link_name(link), detail


def _containing(part: str, *texts: str | None) -> Iterator[str]:
    return (text for text in texts if text and part in text.lower())


def _jobs(snapshot: Snapshot, text: str, records: Records | None) -> _Matches:
    """The store has too many jobs to read, so it is asked only for a whole id or title."""
    name = text.removeprefix("job ")
    part, stored = name.lower(), records.jobs_named(name) if records else []
    found = {job: (title, gpus, False) for job, _, title, gpus in stored}
    ended = ((x, False) for x in snapshot.schedule or () if (x.end or math.inf) <= snapshot.time)
    runs = ((x.job, x.running) for x in known_runs(snapshot))
    for job, is_running in sorted((*ended, *runs), key=lambda x: x[1]):  # A running run counts.
        if any(part in each.lower() for each in job.names):
            found[job.name] = job.title, job.gpus, is_running
    for each in sorted(found, key=lambda x: (x.lower() != part, not found[x][2])):
        title, gpus, is_running = found[each]
        state = "running" if is_running else "ended"
        yield each, job_text(each, title), f"{plural(gpus, 'GPU')}, {state}"
