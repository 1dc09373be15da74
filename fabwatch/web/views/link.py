"""Builds the response for one link: its state, its ends, its history and its incidents."""

import re
from typing import cast

import numpy as np

from fabwatch.engine.common.limits import error_limits
from fabwatch.model.api import HistoryJson, LinkDetailJson, LinkEndJson
from fabwatch.model.catalogue import COUNTERS
from fabwatch.model.incident import Incident, IncidentJson, incident_key
from fabwatch.model.kinds import Kind
from fabwatch.model.names import find, links_of
from fabwatch.model.snapshot import Snapshot
from fabwatch.report.text import seconds
from fabwatch.store.changes import JUST_BEFORE
from fabwatch.store.records import Records
from fabwatch.util.arrays import Doubles, Floats
from fabwatch.util.errors import InputError
from fabwatch.util.units import HOUR, iso_time, list_some, plural, rounded
from fabwatch.web import answers
from fabwatch.web.routing import Backend
from fabwatch.web.views.limits import limits
from fabwatch.web.views.states import is_link_read, link_state

MAX_INCIDENTS, MAX_BOUNCES = 100, 1000

_NUMBER = re.compile(r"#?([0-9]{1,15})")


def link(
    fabric: str, backend: Backend, snapshot: Snapshot, name: str, hours: float
) -> LinkDetailJson:
    wiring, now, records = snapshot.wiring, snapshot.time, backend.records
    lead = find_link(snapshot, name, records)
    ends = wiring.ends(lead)
    ports, start = [wiring.ports[end] for end in ends], now - hours * HOUR
    histories = backend.history.series(ports, start, now)
    stored = records.incidents_of(incident_key(fabric, "link", [x.identity for x in ports]))
    incidents, identities = _incidents(snapshot, set(ends), stored), {x.identity for x in ports}
    onsets = [seconds(each["began_at"]) - JUST_BEFORE for each in incidents[:1]]
    bounces = records.link_events(start, now + 1, ports)
    numbers = {each["id"] for each in incidents}
    actions = [
        each.to_json()
        for each in snapshot.current_actions
        if each.incident in numbers or any(x.identity in identities for x in each.ports)
    ]
    return {
        "link": answers.link(snapshot, lead),
        "state": link_state(snapshot, lead),
        "is_read": is_link_read(snapshot, lead),
        "ends": [
            _end(snapshot, end, cast(HistoryJson, history))
            for end, history in zip(ends, histories, strict=True)
        ],
        "rules": limits(snapshot.rules, lead),
        "incidents": incidents,
        **records.changes.latest(min([start, *onsets]), now, ports),
        "bounces": bounces[-MAX_BOUNCES:],
        "earlier_downs": sum(each["times"] for each in bounces[:-MAX_BOUNCES]),
        "time": iso_time(now),
        "actions": actions,
        "breaker": snapshot.breaker.to_json(),
    }


def value_at(column: Floats | Doubles | None, port: int) -> float:
    return float(column[port]) if column is not None and port < len(column) else np.nan


def find_link(snapshot: Snapshot, name: str, records: Records) -> int:
    """Find the link that `name` means. `12` may be a cable's label, but `#12` is an incident."""
    wiring = snapshot.wiring
    if not (number := _NUMBER.fullmatch(name)) or find(snapshot, name):
        links = set(links_of(snapshot, name))
    else:
        ports = answers.incident(snapshot, int(number[1]), records)["ports"]
        links = {
            x for port in ports for x in links_of(snapshot, f"port {port['node']}:{port['port']}")
        }
        name = f"incident {number[1]}"
    if not links:
        raise InputError(f"{name} is not about a link")
    if len(links) > 1:
        choices = list_some([str(wiring.ports[wiring.ends(x)[0]]) for x in sorted(links)], 8)
        raise InputError(f"{name} has {plural(len(links), 'link')}; choose one of {choices}")
    return links.pop()


def _end(snapshot: Snapshot, port: int, history: HistoryJson) -> LinkEndJson:
    wiring, gauges = snapshot.wiring, snapshot.gauges
    columns = {**gauges, "load": snapshot.load, "stall": snapshot.stall}
    values = {name: rounded(value_at(column, port), 6) for name, column in columns.items()}
    speeds = [value_at(gauges.get("speed_gbps"), end) for end in (port, wiring.far.item(port))]
    speed = next((x for x in speeds if not np.isnan(x)), wiring.planned_gbps[port])
    gbps, lanes = (
        np.broadcast_to(np.float32(each), len(wiring))
        for each in (speed, value_at(gauges.get("lanes"), port) or np.nan)
    )
    return {
        **answers.port(snapshot, port),
        "lid": snapshot.addresses.lids.item(port) or None,
        "values": {name: value for name, value in values.items() if value is not None},
        "baseline": {
            "raw_ber": rounded(10 ** value_at(snapshot.log_ber_baseline, port)),
            "rx_power_dbm": rounded(value_at(snapshot.rx_dbm_baseline, port)),
        },
        "limits": {
            f"{x}_ber": rounded(
                error_limits(snapshot.rules, wiring, gbps, lanes, x, np.array([port]))[0]
            )
            for x in ("raw", "effective")
        },
        "counters": {x: rounded(value_at(snapshot.totals.get(x), port), 15) for x in COUNTERS},
        "history": history,
    }


def _incidents(
    snapshot: Snapshot, ends: set[int], stored: list[IncidentJson]
) -> list[IncidentJson]:
    """List the link's incidents. One of its node or rack is found only while it can reopen."""
    live = [
        incident.to_json()
        for incident in (*snapshot.resolved, *snapshot.incidents)
        if not ends.isdisjoint(incident.lead.ports)
        or (incident.affected_ports and _affects(incident, ends))
    ]
    every = {each["id"]: each for each in (*stored, *live)}.values()
    latest = sorted(every, key=lambda x: (x["opened_at"].rstrip("Z"), x["id"]), reverse=True)
    return latest[:MAX_INCIDENTS]


def _affects(incident: Incident, ends: set[int]) -> bool:
    """Whether the link suffers from an incident that is about more than its own links."""
    return (
        incident.kind.traits.fabric_wide
        or incident.lead.subject.type in ("job", "fabric")
        or (incident.kind is Kind.CONGESTION and incident.resolved_at is None)
    ) and not all(ends.isdisjoint(each.affected_ports) for each in incident.findings)
