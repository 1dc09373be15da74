"""The API's answer to `fabwatch check`: are these hosts' links fit for a new job?"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fabwatch.engine.detectors.slow_links import SAME_SPEED
from fabwatch.engine.impact.removal import in_maintenance, maintenance_names, unread
from fabwatch.formats import hostlist
from fabwatch.model.api import CheckJson, HostCheckJson
from fabwatch.model.controls import RepairState
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.kinds import Kind
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Indices, which
from fabwatch.util.errors import InputError
from fabwatch.util.units import iso_time, list_some

MAX_HOSTS = 50_000
_HOSTS_OWN_CONGESTION = ("slow_receiver", "pause_storm")
_CANNOT_HIDE_A_FAULT = frozenset(
    {"advice", "diagnosis", "grouping", "jobs", "pricing", "totals"}
    | {"idle_rail", "imbalance", "outlier"}
)
_MIN_WIDESPREAD = 3  # Hosts. Fewer are not a pattern, however small the cluster is.


class _Fault(NamedTuple):
    ports: Sequence[int]
    severity: Severity
    summary: str
    symptom: str
    aborts: bool = True  # A job that started now would be killed, and not only slowed.
    incident: int | None = None


class _Survey(NamedTuple):
    """What is the same for every check of one snapshot. A job's hosts all ask at once."""

    faults: dict[int | None, list[_Fault]]  # By node.
    widespread: set[str]
    hidden: dict[int | None, str]  # By node, the incident that is a blind spot there.


_SURVEYS: WeakKeyDictionary[Snapshot, _Survey] = WeakKeyDictionary()


def check(snapshot: Snapshot, lists: Sequence[str]) -> CheckJson:
    names = dict.fromkeys(name for each in lists for name in hostlist.expand(each, MAX_HOSTS))
    if not 0 < len(names) <= MAX_HOSTS:
        raise InputError(f"give from 1 to {MAX_HOSTS:,} hosts")
    if snapshot not in _SURVEYS:
        _SURVEYS[snapshot] = _survey(snapshot)
    wiring, (faults, common, hidden) = snapshot.wiring, _SURVEYS[snapshot]
    nodes = {name: wiring.find_node(name) for name in names}
    known = np.fromiter({node for node in nodes.values() if node is not None}, np.intp)
    blind_spots = hidden | _blind_spots(snapshot, known)
    ignored = _by_node(
        wiring, np.intersect1d(snapshot.ignored, wiring.ports_of_all(known)).tolist()
    )
    hosts: list[HostCheckJson] = []
    for name, node in nodes.items():
        status, summary = "ok", "no fault on its links would harm a new job"
        found = sorted(faults.get(node, ()), key=lambda x: (-x.severity.level, not x.aborts))
        blind = blind_spots.get(node)
        if found:
            status, summary = found[0].severity, found[0].summary
        elif blind:
            status, summary = "unknown", blind
        elif node in ignored:
            summary = f"ignored: {list_some(ignored[node])}; no other link would harm a new job"
        serious = [x for x in found if x.aborts or x.severity is Severity.CRITICAL] or found
        # A lesser fault is no proof that the host has no worse one where fabwatch cannot see.
        aborts = any(x.aborts for x in found) or (None if blind else False)
        hosts.append(
            {
                "host": name,
                "status": status,
                "summary": summary,
                "incidents": list(dict.fromkeys(x.incident for x in found if x.incident)),
                "aborts_jobs": aborts,
                "widespread": bool(serious) and all(x.symptom in common for x in serious),
                "ignored": [] if node is None else ignored.get(node, []),
            }
        )
    return {"time": iso_time(snapshot.time), "hosts": hosts}


def _survey(snapshot: Snapshot) -> _Survey:
    wiring, faults, why = snapshot.wiring, dict[int | None, list[_Fault]](), dict[int | None, str]()
    for fault in (
        *_incident_faults(snapshot),
        *_unconfirmed_faults(snapshot),
        *_isolated_leaves(snapshot),
    ):
        ports = (port for port in fault.ports if not snapshot.rules.ignores((port,)))
        for end in set(map(wiring.node_of.item, ports)):
            faults.setdefault(end, []).append(fault)
    for incident in snapshot.incidents:
        is_live = incident.cleared_at is None and incident.severity is not Severity.INFO
        if incident.kind.traits.blind_spot and is_live:
            hidden = wiring.node_of[list(incident.lead.affected_ports)].tolist()
            why |= dict.fromkeys(hidden, incident.summary)
    return _Survey(faults, _widespread(snapshot, faults), why)


def _blind_spots(snapshot: Snapshot, nodes: Indices) -> dict[int | None, str]:
    """Return, for each node, why fabwatch might miss a fault on its links. Later reasons win."""
    wiring, why = snapshot.wiring, dict[int | None, str]()
    if isinstance(unasked := snapshot.unhealthy, str):
        why |= dict.fromkeys(nodes.tolist(), f"others may have isolated its links: {unasked}")
    if failed := sorted(set(snapshot.failed_parts) - _CANNOT_HIDE_A_FAULT):
        why |= dict.fromkeys(nodes.tolist(), f"a part of fabwatch fails: {list_some(failed)}")
    ports = wiring.ports_of_all(nodes)
    # A port that has no cable, and was last seen down, is a spare.
    ports = ports[(wiring.peer[ports] != NO_PEER) | (snapshot.working_gbps[ports] > 0)]
    linked, ports = ports[~wiring.inside_host[ports]], snapshot.rules.watched(ports)
    windows = maintenance_names(snapshot.silences, snapshot.time)
    for node, names in _by_node(wiring, in_maintenance(wiring, windows, ports)).items():
        why[node] = f"a maintenance window hides faults on {list_some(names)}"
    linkless = np.setdiff1d(nodes, wiring.node_of[linked]).tolist()
    why |= dict.fromkeys(linkless, "no adapter of it is known to have a link")
    up = snapshot.gauges.get("up", np.broadcast_to(np.float32("nan"), len(wiring)))
    failing = [source.name for source in snapshot.sources if not source.up]
    because = f" (failing sources: {list_some(failing)})" if failing else ""
    blind = unread(wiring, up, snapshot.unseen_ports, ports).tolist()
    for node, names in _by_node(wiring, blind).items():
        why[node] = f"fabwatch cannot read {list_some(names)}{because}"
    return why | {None: "no known port belongs to it"}


def _by_node(wiring: Wiring, ports: list[int]) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    for port in ports:
        names.setdefault(wiring.node_of.item(port), []).append(wiring.ports[port].port)
    return names


def _incident_faults(snapshot: Snapshot) -> Iterator[_Fault]:
    gbps = snapshot.working_gbps
    for incident in snapshot.incidents:
        # One link of a shared fault may be only `info` by itself, and is still part of it.
        for finding in filter(_would_harm_a_new_job, incident.findings):
            summary = incident.summary if finding is incident.lead else finding.summary
            ports, symptom = finding.ports, str(finding.kind)
            aborts = finding.kind is Kind.FLAP or finding.evidence.get("root") == "pause_storm"
            if finding.kind is Kind.NODE_DOWN:
                # Links that are still down are found by their state. Those that blip are not.
                nodes = finding.members or (finding,)
                aborts = not all(each.evidence.get("restarted") for each in nodes)
                symptom = Kind.LINK_DOWN
            elif finding.kind is Kind.LINK_DOWN:
                # Its incident waits to clear, but a link that works again can take a job.
                holds = finding is incident.lead and incident.cleared_at is None
                ports, aborts = tuple(x for x in ports if holds or not gbps[x] > 0), True
            elif finding.cut_off:
                ports, aborts = finding.cut_off * (incident.cleared_at is None), True
            elif finding.harm and finding.harm.down:
                aborts = True
            yield _Fault(ports, incident.severity, summary, symptom, aborts, incident.id)


def _unconfirmed_faults(snapshot: Snapshot) -> Iterator[_Fault]:
    """Yield faults that have no open incident yet, or that remain after a repair."""
    wiring = snapshot.wiring
    states = dict.fromkeys(snapshot.down_links, "is down")
    states |= dict.fromkeys(snapshot.inactive_links, "is not Active, and carries no data")
    if (enabled := snapshot.gauges.get("enabled")) is not None:
        ports = which(enabled == 0)
        ports = ports[(wiring.peer[ports] != NO_PEER) & wiring.current[ports]]
        states |= dict.fromkeys(wiring.link_of[ports].tolist(), "is disabled")
    states |= dict.fromkeys(wiring.link_of[_unhealthy(snapshot)].tolist(), "is unhealthy in UFM")
    states |= dict.fromkeys(wiring.link_of[list(snapshot.isolated)].tolist(), "is isolated")
    for link, state in states.items():
        text = f"{wiring.link_name(link)} {state}"
        yield _Fault(wiring.ends(link), Severity.WARNING, text, Kind.LINK_DOWN)
    for incident in snapshot.resolved:
        is_testing = incident.repair and incident.repair.state is RepairState.TESTING
        for finding in incident.findings if is_testing else ():
            expected = finding.evidence.get("expected_gbps") or 0
            for port in finding.ports:
                if 0 < (gbps := snapshot.working_gbps.item(port)) < expected * SAME_SPEED:
                    text = f"{wiring.link_name(port)} still runs at {gbps:g} of {expected:g} Gb/s"
                    yield _Fault((port,), Severity.WARNING, text, finding.kind, False, incident.id)


def _unhealthy(snapshot: Snapshot) -> list[int]:
    listed = snapshot.unhealthy
    return [] if isinstance(listed, str) else snapshot.wiring.ends_of_all(listed)


def _isolated_leaves(snapshot: Snapshot) -> Iterator[_Fault]:
    """Yield a fault for the hosts of each leaf that has no working link to another switch."""
    wiring, gbps = snapshot.wiring, snapshot.working_gbps.copy()
    gbps[_unhealthy(snapshot)] = 0
    dead = snapshot.rules.watched(which(gbps == 0))
    dead = dead[(wiring.peer[dead] != NO_PEER) & ~wiring.on_host[dead]]
    dead = dead[~wiring.on_host[wiring.far[dead]]]
    for leaf in np.unique(wiring.node_of[dead]).tolist():
        ports = wiring.ports_of(leaf)
        ports = ports[wiring.peer[ports] != NO_PEER]
        to_host = wiring.on_host[wiring.far[ports]]
        if not gbps[ports[~to_host]].any():
            text = f"its switch {wiring.nodes[leaf].name} has no working link to another switch"
            yield _Fault(
                wiring.far[ports[to_host]].tolist(), Severity.WARNING, text, Kind.LINK_DOWN
            )


def _widespread(snapshot: Snapshot, faults: dict[int | None, list[_Fault]]) -> set[str]:
    """Find the symptoms that most hosts have. Draining them all would only stop the cluster."""
    wiring, counts = snapshot.wiring, Counter[str]()
    for node, found in faults.items():
        if node is not None and wiring.is_host[node]:
            # A failed device needs a reset however many others do.
            counts.update({fault.symptom for fault in found} - {Kind.DEVICE_FAULT})
    if max(counts.values(), default=0) < _MIN_WIDESPREAD:
        return set()
    hosts = np.count_nonzero(np.bincount(wiring.node_of[wiring.on_host & wiring.current]))
    return {x for x, count in counts.items() if count >= _MIN_WIDESPREAD and 2 * count > hosts}


def _would_harm_a_new_job(finding: Finding) -> bool:
    # Congestion that a job's own traffic causes ends with that job.
    if finding.kind is Kind.CONGESTION:
        return finding.evidence.get("root") in _HOSTS_OWN_CONGESTION
    is_hardware = finding.kind.traits.hardware and finding.severity is not Severity.INFO
    return is_hardware or bool(finding.cut_off)
