"""Builds an audit's report: its findings, ranked, and a verdict on each cable."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fabwatch.engine.detectors.source_down import SILENT_NODES
from fabwatch.formats import hostlist
from fabwatch.model.remedy import Remedy, Verb
from fabwatch.model.rules import Rules
from fabwatch.model.topology import Link, Topology
from fabwatch.model.wiring import NO_PEER
from fabwatch.offline.audit import link_checks, peer_checks
from fabwatch.offline.audit.data import ERRORS, AuditData
from fabwatch.offline.audit.finding import AuditFinding, Check, listed
from fabwatch.offline.verdict import (
    DEAD_CABLE,
    FAIL,
    NO_PLAN,
    NOT_ASKED,
    PASS,
    UNPROVEN,
    gaps_among,
    verdict_json,
)
from fabwatch.util.arrays import Bools, Doubles
from fabwatch.util.hostnames import NodeSelector
from fabwatch.util.units import HOUR, duration_text, plural, rounded

CAUTION = (
    "Reseating a cable or resetting a GPU takes links down, and an audit cannot see running jobs."
    " Drain the host, or ask `fabwatch what-if`, first."
)
_REPAIRED_WITHOUT_DOWNTIME = Check.ABSENT, Check.SUBNET_MANAGER, Check.SATURATED


def select_nodes(pattern: str | None) -> NodeSelector:
    """Select by a host list, whose names may hold * and ?. With none, select every node."""
    return NodeSelector(hostlist.expand("*" if pattern is None else pattern))


def audit(
    rules: Rules, data: AuditData, selector: NodeSelector, warnings: Sequence[str] = ()
) -> dict[str, Any]:
    wiring = data.wiring
    findings = sorted(_all_findings(rules, data), key=lambda each: each.rank)
    findings = [
        each
        for each in findings
        if each.check is Check.SUBNET_MANAGER or any(map(selector.matches, each.all_nodes(wiring)))
    ]
    if absent := sorted(selector.literals - wiring.node_index.keys()):
        summary = f"Not found in the fabric: {listed(absent)}"
        remedies = (Remedy(Verb.FIND_NODES),)
        findings.insert(
            0, AuditFinding(Check.ABSENT, len(absent), summary, remedies, tuple(absent))
        )
    silent = {
        port
        for incident in data.incidents
        if incident.lead.subject == SILENT_NODES
        for port in incident.lead.affected_ports
    }
    against: dict[int, list[AuditFinding]] = {}
    for each in findings:
        for link in each.links:
            against.setdefault(link, []).append(each)
    up = data.gauge("up")
    in_scope = [
        link
        for link in wiring.links.tolist()
        if any(selector.matches(wiring.ports[end].node) for end in wiring.ends(link))
    ]
    # The rest are empty ports.
    links = [x for x in in_scope if wiring.peer[x] != NO_PEER or up[x] != 0 or x in against]
    cables = [_cable(rules, data, link, against.get(link, []), silent) for link in links]
    verdicts = Counter(cable["verdict"] for cable in cables)
    unknowns = gaps_among(warnings)
    if verdicts[UNPROVEN] or not cables:
        unproven = f"too little evidence on {plural(verdicts[UNPROVEN], 'cable')}"
        unknowns.insert(0, unproven if cables else "no link is up")
    # A cable that is missing altogether has no verdict, but its host or leaf shows it.
    has_faults = bool(verdicts[FAIL]) or any(not each.links for each in findings)
    return {
        **verdict_json(has_faults, unknowns),
        "cannot_show": list(_cannot_show(data, links, sorted(set(in_scope) - set(links)))),
        "caution": CAUTION
        if any(x.check not in _REPAIRED_WITHOUT_DOWNTIME for x in findings)
        else None,
        "findings": [each.to_json(wiring) for each in findings],
        "verdicts": {verdict: verdicts[verdict] for verdict in (PASS, FAIL, UNPROVEN)},
        "cables": cables,
        "warnings": list(warnings),
    }


def _cannot_show(data: AuditData, links: list[int], empty: list[int]) -> Iterator[dict[str, Any]]:
    wiring, gauge, counted = data.wiring, data.gauge, data.lifetime

    def unread(*values: Doubles) -> Bools:
        """Mark the links on which neither end has any of these values."""
        ports: Bools = np.isnan(np.fmax.reduce(values))
        return ports & ports[wiring.far]

    is_infiniband = np.array([port.guid is not None for port in wiring.ports], np.bool_)
    no_errors = np.isnan(np.fmax.reduce([counted[name] for name in ERRORS]))
    downs = counted["link_downs"], counted["link_transitions"]
    states = "InfiniBand's logical states, to tell Init from Active"
    needs = (
        (Check.SUBNET_MANAGER, states, unread(gauge("active")) & is_infiniband),
        (Check.LINK_DOWN, "the ports' states", unread(gauge("up"))),
        (Check.SLOW_LINK, "speed or lanes", unread(gauge("speed_gbps"), gauge("lanes"))),
        (Check.RAW_BER, "raw BER", unread(gauge("raw_ber"), counted["corrected_bits"])),
        (Check.ERRORS, "error counters at each end", no_errors | no_errors[wiring.far]),
        (Check.DOWNS, "a count of link downs", unread(*downs)),
    )
    down = link_checks.links_down(data).union(data.snapshot.down_links)
    in_use = [x for x in links if x not in down and data.snapshot.working_gbps[x] > 0]
    for check, what, lacking in needs:
        if count := int(np.count_nonzero(lacking[in_use])):
            yield {"kind": check, "links": count, "reason": f"it needs {what}"}
    is_asked = any(each.managers is not None for each in data.snapshot.subnets)
    if not is_asked and (count := int(np.count_nonzero(~unread(gauge("active"))[in_use]))):
        yield {"kind": Check.SUBNET_MANAGER, "links": count, "reason": NOT_ASKED}
    # A list of cables leaves out the ports that are down, so they cannot even be counted.
    count = int(np.count_nonzero(~wiring.inside_host[empty]))
    if (count or data.discovered) and not data.has_plan:
        yield {"kind": DEAD_CABLE, "links": count, "reason": NO_PLAN}


def cabling(data: AuditData) -> Topology:
    """Return the cabling as a plan. A slow link gets no speed, so its fault is not planned."""
    wiring, speed = data.wiring, data.gauge("speed_gbps")
    speed = np.fmax(speed, speed[wiring.far])
    slow = {link for each in _slow_links(data) for link in each.links}
    links = []
    for link in wiring.links[wiring.peer[wiring.links] != NO_PEER].tolist():
        a, b = (wiring.ports[end] for end in wiring.ends(link))
        known = wiring.cables.get(link, Link(a, b))
        seen = None if link in slow else rounded(float(speed[link]), 6)
        links.append(known._replace(a=a, b=b, speed_gbps=known.speed_gbps or seen))
    return Topology(wiring.nodes, tuple(links))


def _slow_links(data: AuditData) -> list[AuditFinding]:
    found = [each for each in link_checks.from_detectors(data) if each.check is Check.SLOW_LINK]
    known = {link for each in found for link in each.links}
    return [*found, *peer_checks.slower_than_peers(data, known)]


def _all_findings(rules: Rules, data: AuditData) -> Iterator[AuditFinding]:
    if not data.partial:
        yield from peer_checks.short_of_rails(data)
        yield from peer_checks.short_of_uplinks(data)
    yield from _slow_links(data)
    detected = [x for x in link_checks.from_detectors(data) if x.check is not Check.SLOW_LINK]
    faulty = {each.links for each in detected if each.check is Check.FAULT}
    yield from detected
    yield from link_checks.down_links(data)
    yield from link_checks.inactive_links(data)
    yield from link_checks.raw_ber(rules, data)
    yield from (x for x in link_checks.lifetime_errors(rules, data) if x.links not in faulty)
    yield from link_checks.lifetime_downs(rules, data)
    yield from link_checks.saturated(data)


def _cable(
    rules: Rules, data: AuditData, link: int, against: list[AuditFinding], silent: set[int]
) -> dict[str, Any]:
    wiring, ends = data.wiring, list(data.wiring.ends(link))
    # In a trace, what was counted before the test is not held against a cable.
    past = (Check.ERRORS, Check.DOWNS) if data.watched else ()
    faults = [x.summary for x in against if x.check not in (*past, Check.SATURATED)]
    seconds = float(np.nan_to_num(data.under_traffic[ends]).max())
    unknowns = ["one end stopped reporting"] if silent.intersection(ends) else []
    if any(each.check is Check.SATURATED for each in against):
        unknowns.append("a counter is stuck at its maximum")
    # Each end counts the errors of one direction only.
    if unread := [x for x in ends if all(np.isnan(data.counted[name][x]) for name in ERRORS)]:
        where = f" at {wiring.ports[unread[0]]}" if unread != ends else ""
        unknowns.append(f"no error counter was read{where}")
    if seconds < rules.audit.under_traffic:
        needed = duration_text(rules.audit.under_traffic)
        unknowns.append(f"{duration_text(seconds)} under traffic, of the {needed} needed")
    return {
        "a": wiring.ports[ends[0]].to_json(),
        "b": wiring.ports[ends[1]].to_json() if len(ends) == 2 else None,
        "verdict": FAIL if faults else UNPROVEN if unknowns else PASS,
        "reasons": faults or unknowns,
        "hours_under_traffic": rounded(seconds / HOUR),
    }
