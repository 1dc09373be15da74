"""Names the addresses in a job's log, and lists the events on its suspects' links."""

from fabwatch.model.api import NamesJson, SuspectLinkJson, SuspectLinksJson
from fabwatch.model.log_line import Endpoint
from fabwatch.model.snapshot import Snapshot
from fabwatch.report.text import seconds
from fabwatch.util.errors import InputError
from fabwatch.util.units import iso_time
from fabwatch.web.requests import NamesQuery, SuspectsQuery
from fabwatch.web.routing import Backend

_MAX_LINKS = 64
_MAX_EVENTS = 20  # For each link.


def names(snapshot: Snapshot, query: NamesQuery) -> NamesJson:
    found = [snapshot.addresses.named(_endpoint(text)) for text in query.end]
    return {"names": [{"node": x.node, "port": x.port} for x in found]}


def _endpoint(text: str) -> Endpoint:
    node, port, ip, gid, lid, *extra = [x or None for x in text.split(",")] + [None] * 4
    if any(extra) or (lid and not (lid.isdecimal() and len(lid) < 10)):
        raise InputError("end must be NODE,PORT,IP,GID,LID, any of which may be empty")
    return Endpoint(node, port, ip=ip, gid=gid, lid=int(lid) if lid else None)


def links(snapshot: Snapshot, backend: Backend, query: SuspectsQuery) -> SuspectLinksJson:
    wiring, records = snapshot.wiring, backend.records
    end = snapshot.time + 1 if query.until is None else query.until
    start = end - query.seconds
    ports: list[int] = []
    for endpoint in map(_endpoint, query.end):
        if not (found := snapshot.addresses.locate(endpoint)):
            continue
        if found.port is not None:
            ports.append(found.port)
        elif wiring.is_host[found.node]:
            ports += [x for x in wiring.ports_of(found.node).tolist() if not wiring.inside_host[x]]
    # The store is some minutes behind the snapshot.
    incidents = {each["id"]: each for each in records.incidents_between(start, end)}
    for live in (*snapshot.resolved, *snapshot.incidents):
        if not set(live.ports).isdisjoint(wiring.ports[x] for y in ports for x in wiring.ends(y)):
            incidents[live.id] = live.to_json()
    during = [
        x
        for x in incidents.values()
        if seconds(x["began_at"]) < end
        and not (x["resolved_at"] and seconds(x["resolved_at"]) < start)
    ]

    def link(port: int) -> SuspectLinkJson:
        ends = [wiring.ports[x] for x in wiring.ends(port)]
        own = {x[:2] for x in ends}
        on_it = [x for x in during if any((y["node"], y["port"]) in own for y in x["ports"])]
        return {
            "ports": [x.to_json() for x in ends],
            "was_read": any(x["values"] for x in backend.history.series(ends, start, end, 1)),
            "is_down": end > snapshot.time and wiring.link_of[port] in snapshot.down_links,
            "bounces": records.link_events(start, end, ends)[-_MAX_EVENTS:],
            "incidents": [
                {"id": x["id"], "kind": x["kind"], "summary": x["summary"]}
                for x in on_it[-_MAX_EVENTS:]
            ],
        }

    listed = [link(x) for x in list(dict.fromkeys(ports))[:_MAX_LINKS]]
    return {"time": iso_time(snapshot.time), "links": listed}
