"""The lists of the JSON API."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fabwatch.model.incident import Incident
from fabwatch.model.run import Run
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.subnet import Subnet
from fabwatch.model.topology import Link
from fabwatch.store.records import Document, Records
from fabwatch.util.errors import InputError
from fabwatch.util.units import iso_time, rounded

PAGE, MAX_PAGE = 5000, 10_000
_STATES = ("unresolved", "open", "acknowledged", "resolved", "all")


class Query(NamedTuple):
    name: str
    state: str
    offset: int
    limit: int


def parse_query(name: str, parameters: Mapping[str, str]) -> Query:
    state = parameters.get("state", "unresolved")
    if state not in _STATES:
        raise InputError(f"state must be one of {', '.join(_STATES)}")
    offset = _whole(parameters, "offset", 0, 0, 10**9)
    return Query(name, state, offset, _whole(parameters, "limit", PAGE, 1, MAX_PAGE))


def listing(snapshot: Snapshot, query: Query, records: Records | None = None) -> dict[str, Any]:
    """With `records`, resolved incidents come from there, and reach back beyond a day."""
    items, to_json = LISTS[query.name](snapshot, query)
    end, stored, total = query.offset + query.limit, list[Document](), 0
    if records and query.name == "incidents" and query.state in ("resolved", "all"):
        items = [each for each in items if each.resolved_at is None]
        skipped = max(query.offset - len(items), 0)
        stored, total = records.resolved(skipped, max(end - len(items), 0) - skipped)
    total += len(items)
    return {
        query.name: [*map(to_json, items[query.offset : end]), *stored],
        "total": total,
        "next_offset": end if end < total else None,
        "time": iso_time(snapshot.time),
    } | ({"unseen": len(snapshot.unseen_links)} if query.name == "links" else {})


def _whole(parameters: Mapping[str, str], name: str, default: int, low: int, high: int) -> int:
    text = parameters.get(name, str(default))
    if not (text.isdecimal() and len(text) < 11 and low <= int(text) <= high):
        raise InputError(f"{name} must be a whole number from {low} to {high}")
    return int(text)


_Listing = tuple[Sequence[Any], Callable[[Any], dict[str, Any]]]


def _incidents(snapshot: Snapshot, query: Query) -> _Listing:
    if query.state == "unresolved":
        return snapshot.incidents, Incident.to_json
    every = (*snapshot.incidents, *snapshot.resolved)
    return [each for each in every if query.state in (each.state, "all")], Incident.to_json


def _links(snapshot: Snapshot, query: Query) -> _Listing:
    wiring, gauges = snapshot.wiring, snapshot.gauges

    def to_json(link: int) -> dict[str, Any]:
        ends = list(wiring.ends(link))
        a, b = wiring.ports[ends[0]], wiring.ports[ends[-1]]
        known = {
            name: rounded(float(np.fmin.reduce(gauges[name][ends])), 6) if name in gauges else None
            for name in ("up", "active", "speed_gbps", "lanes")
        }
        described = wiring.cables.get(link, Link(a, b))._replace(a=a, b=b).to_json()
        for side, end in zip("ab", ends, strict=False):
            described[side] |= wiring.details(end, snapshot.details).to_json()
        return described | known | ({} if len(ends) == 2 else {"b": None})

    return wiring.links.tolist(), to_json


LISTS: Mapping[str, Callable[[Snapshot, Query], _Listing]] = {
    "incidents": _incidents,
    "links": _links,
    "jobs": lambda snapshot, _: ([x for x in snapshot.jobs if x.running], Run.to_json),
    "sources": lambda snapshot, _: (snapshot.sources, SourceHealth.to_json),
    "subnets": lambda snapshot, _: (snapshot.subnets, Subnet.to_json),
    "silences": lambda snapshot, _: (snapshot.silences[::-1], lambda x: x.to_json(snapshot.time)),
}
