"""Finds nodes, links, jobs and incidents by a part of any name that they go by."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from fabwatch.engine.impact.what_if import links_of
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wording import job_text
from fabwatch.util.errors import NotFoundError
from fabwatch.util.units import plural
from fabwatch.web.views.incidents import title
from fabwatch.web.views.lists import known_runs

MAX_FOUND = 25  # For each type of object.

_HEX = re.compile(r"(?:0x)?([0-9a-f]{4,16})")


def search(snapshot: Snapshot, text: str) -> dict[str, Any]:
    """Search every type of object. Within a type, exact matches come first."""
    wanted, found, more = text.strip().lower(), [], False
    for kind, finder in _FINDERS.items():
        matches = list(islice(finder(snapshot, wanted), MAX_FOUND + 1))
        more |= len(matches) > MAX_FOUND
        found += [
            {"type": kind, "name": name, "title": label, "detail": detail}
            for name, label, detail in matches[:MAX_FOUND]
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
        with suppress(NotFoundError):
            found |= dict.fromkeys(links_of(wiring, text), "")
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
        x.job.name: x for x in known_runs(snapshot) if any(text in n.lower() for n in x.job.names)
    }
    for run in sorted(runs.values(), key=lambda x: (x.job.name.lower() != text, not x.running)):
        job, state = run.job, "running" if run.running else "ended"
        yield job.name, job_text(job.name, job.title), f"{plural(job.gpus, 'GPU')}, {state}"


_FINDERS = {"node": _nodes, "link": _links, "job": _jobs, "incident": _incidents}
