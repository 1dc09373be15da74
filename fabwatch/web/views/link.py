"""Builds the response for one link: its state, its ends, its history and its incidents."""

import re
from collections.abc import Sequence
from typing import cast

import numpy as np

from fabwatch.engine.common.limits import error_limits
from fabwatch.model.api import HistoryJson, LinkDetailJson, LinkEndJson
from fabwatch.model.catalogue import COUNTERS
from fabwatch.model.incident import IncidentJson, incident_key
from fabwatch.model.kinds import Kind
from fabwatch.model.names import links_of
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port
from fabwatch.report.text import seconds
from fabwatch.store.changes import JUST_BEFORE
from fabwatch.store.records import Records
from fabwatch.util.arrays import Doubles, Floats
from fabwatch.util.errors import InputError, NotFoundError
from fabwatch.util.units import HOUR, iso_time, list_some, plural, rounded
from fabwatch.web import answers
from fabwatch.web.routing import Backend
from fabwatch.web.views.limits import limits
from fabwatch.web.views.states import is_read, link_state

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
    incidents, identities = _incidents(snapshot, ports, stored), {x.identity for x in ports}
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
        "is_read": bool(is_read(snapshot)[lead]),
        "ends": [
            _end(snapshot, end, cast(HistoryJson, history))
            for end, history in zip(ends, histories, strict=True)
        ],
        "rules": list(limits(snapshot.rules, lead)),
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
    try:
        links = set(links_of(snapshot, name))
    except NotFoundError:
        if not (number := _NUMBER.fullmatch(name)):
            raise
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
    unknown = np.full(len(wiring), np.nan, np.float32)
    gbps, lanes = gauges.get("speed_gbps", unknown), gauges.get("lanes", unknown)
    for fallback in (gbps[wiring.far], wiring.planned_gbps):
        gbps = np.where(np.isnan(gbps), fallback, gbps)
    lanes = np.where(lanes > 0, lanes, unknown)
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
    snapshot: Snapshot, ends: Sequence[Port], stored: list[IncidentJson]
) -> list[IncidentJson]:
    """List the link's incidents. One of its node or rack is found only while it can reopen."""
    wanted = {end.identity for end in ends}
    live = [
        incident.to_json()
        for incident in (*snapshot.resolved, *snapshot.incidents)
        if any(port.identity in wanted for port in incident.ports)
        or (
            (
                incident.kind.traits.fabric_wide
                or incident.lead.subject.type in ("job", "fabric")
                or (incident.kind is Kind.CONGESTION and incident.resolved_at is None)
            )
            and any(port.identity in wanted for port in incident.affected_ports)
        )
    ]
    every = {each["id"]: each for each in (*stored, *live)}.values()
    latest = sorted(every, key=lambda x: (x["opened_at"].rstrip("Z"), x["id"]), reverse=True)
    return latest[:MAX_INCIDENTS]
