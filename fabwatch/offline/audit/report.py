"""Builds an audit's report: its findings, ranked, and a verdict on each cable."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fabwatch.engine.detectors.source_down import SILENT_NODES
from fabwatch.engine.incidents.shared_parts import is_switch
from fabwatch.formats import hostlist
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedies, Remedy, Verb, action_text, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.topology import Link, Topology
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.offline.audit import checks
from fabwatch.offline.audit.data import ERRORS, AuditData, Check, listed
from fabwatch.offline.audit.routes import HIDDEN, NO_TABLES, routes_json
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
_CHECKS = {
    Kind.DEGRADED: Check.SLOW_LINK,
    Kind.GPU_FABRIC: Check.FAULT,
    Kind.MISWIRED: Check.MISWIRED,
}
_REPAIRED_WITHOUT_DOWNTIME = Check.ABSENT, Check.SUBNET_MANAGER, Check.ROUTING, Check.SATURATED


class _Entry(NamedTuple):
    """A finding as the report lists it."""

    check: Check
    finding: Finding
    links: tuple[int, ...]
    cut_off: tuple[str, ...] = ()  # Every host on a faulty route. The evidence lists only some.

    @property
    def rank(self) -> tuple[int, int, float, str]:
        # Faults are of many kinds, whose magnitudes cannot be compared.
        finding = self.finding
        size = 0 if self.check is Check.FAULT else finding.magnitude
        return list(Check).index(self.check), -finding.severity.level, -size, finding.summary

    def nodes(self, wiring: Wiring) -> list[str]:
        if self.check is Check.ROUTING:
            named = (self.finding.evidence.get(x, ()) for x in ("switches", "destinations"))
            cut_off = (wiring.ports[x].node for x in self.finding.affected_ports)
            return list(dict.fromkeys(chain(*named, cut_off)))
        own = self.finding.evidence["nodes"] if "check" in self.finding.evidence else ()
        ends = (wiring.ports[end].node for link in self.links for end in wiring.ends(link))
        return list(dict.fromkeys((*own, *ends)))

    def to_json(self, wiring: Wiring) -> dict[str, Any]:
        is_routing = self.check is Check.ROUTING
        ports = [x for link in self.links for x in wiring.ends(link)]
        return {
            "kind": self.check,
            "severity": self.finding.severity,
            "summary": self.finding.summary,
            "action": action_text(self.finding.remedies),
            "nodes": self.nodes(wiring),
            "ports": [
                wiring.ports[x].to_json() for x in (self.finding.ports if is_routing else ports)
            ],
            **({"evidence": dict(self.finding.evidence)} if is_routing else {}),
        }


def select_nodes(pattern: str | None) -> NodeSelector:
    """Select by a host list, whose names may hold * and ?. With none, select every node."""
    return NodeSelector(hostlist.expand("*" if pattern is None else pattern))


def audit(
    rules: Rules, data: AuditData, selector: NodeSelector, warnings: Sequence[str] = ()
) -> dict[str, Any]:
    wiring = data.wiring
    entries = (x for x in _entries(data) if not _is_ignored(data, x))
    findings = sorted(entries, key=lambda each: each.rank)
    findings = [
        each
        for each in findings
        if each.check is Check.SUBNET_MANAGER
        or any(map(selector.matches, (*each.nodes(wiring), *each.cut_off)))
    ]
    if absent := sorted(selector.literals - wiring.node_index.keys()):
        summary = f"Not found in the fabric: {listed(absent)}"
        finding = data.finding(Check.ABSENT, 0, summary, (Remedy(Verb.FIND_NODES),), tuple(absent))
        findings.insert(0, _Entry(Check.ABSENT, finding, ()))
    silent = {
        port
        for incident in data.incidents
        if incident.lead.subject == SILENT_NODES
        for port in incident.lead.affected_ports
    }
    against: dict[int, list[_Entry]] = {}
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
    ignored = [x for x in links if data.snapshot.rules.ignores((x,))]
    links = [x for x in links if not data.snapshot.rules.ignores((x,))]
    busy = np.nan_to_num(data.under_traffic(rules))
    cables = [_cable(data, link, against.get(link, []), silent, busy) for link in links]
    verdicts = Counter(cable["verdict"] for cable in cables)
    unknowns = gaps_among(warnings)
    if verdicts[UNPROVEN] or not cables:
        unproven = f"too little evidence on {plural(verdicts[UNPROVEN], 'cable')}"
        unknowns.insert(
            0, unproven if cables else "every link is ignored" if ignored else "no link is up"
        )
    checks = {each.check for each in findings}
    routes = data.routes and routes_json(
        data.routes, Check.ROUTING in checks, Check.SUBNET_MANAGER not in checks
    )
    unknowns += routes["reasons"] if routes else ()
    # A cable that is missing altogether has no verdict, but its host or leaf shows it.
    has_faults = bool(verdicts[FAIL]) or any(not each.links for each in findings)
    return {
        **verdict_json(has_faults, unknowns),
        "cannot_show": list(_cannot_show(data, links, sorted(set(in_scope) - {*links, *ignored}))),
        "caution": CAUTION
        if any(x.check not in _REPAIRED_WITHOUT_DOWNTIME for x in findings)
        else None,
        "findings": [each.to_json(wiring) for each in findings],
        "verdicts": {verdict: verdicts[verdict] for verdict in (PASS, FAIL, UNPROVEN)},
        "cables": cables,
        "ignored": list(map(wiring.link_name, ignored)),
        "routes": routes,
        "warnings": [*warnings, *data.snapshot.rules.unmatched()],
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
    down = {*checks.shut_links(data), *data.snapshot.down_links}
    in_use = [x for x in links if x not in down and data.snapshot.working_gbps[x] > 0]
    for check, what, lacking in needs:
        if count := int(np.count_nonzero(lacking[in_use])):
            yield {"kind": check, "links": count, "reason": f"it needs {what}"}
    is_asked = any(each.managers is not None for each in data.snapshot.subnets)
    if not is_asked and (count := int(np.count_nonzero(~unread(gauge("active"))[in_use]))):
        yield {"kind": Check.SUBNET_MANAGER, "links": count, "reason": NOT_ASKED}
    between_switches = is_infiniband & ~wiring.on_host & ~wiring.on_host[wiring.far]
    if data.routes:
        yield {"kind": Check.ROUTING, "links": len(links), "reason": HIDDEN, "partly": True}
    elif (between_switches & (wiring.peer != NO_PEER))[in_use].any():
        yield {"kind": Check.ROUTING, "links": len(links), "reason": NO_TABLES}
    # A list of cables leaves out the ports that are down, so they cannot even be counted.
    count = int(np.count_nonzero(~wiring.inside_host[empty]))
    if (count or data.discovered) and not data.has_plan:
        yield {"kind": DEAD_CABLE, "links": count, "reason": NO_PLAN}


def cabling(data: AuditData) -> Topology:
    """Return the cabling as a plan. A slow link gets no speed, so its fault is not planned."""
    wiring, speed = data.wiring, data.gauge("speed_gbps")
    speed = np.fmax(speed, speed[wiring.far])
    slow = {link for x in _detected(data) if x.check is Check.SLOW_LINK for link in x.links}
    links = []
    for link in wiring.links[wiring.peer[wiring.links] != NO_PEER].tolist():
        a, b = (wiring.ports[end] for end in wiring.ends(link))
        known = wiring.cables.get(link, Link(a, b))
        seen = None if link in slow else rounded(float(speed[link]), 6)
        links.append(known._replace(a=a, b=b, speed_gbps=known.speed_gbps or seen))
    return Topology(wiring.nodes, tuple(links))


def _entries(data: AuditData) -> Iterator[_Entry]:
    yield from (detected := list(_detected(data)))
    for finding, fault in data.route_faults:  # The tables are at fault, so no cable fails by these.
        ends = np.union1d(fault.sources, fault.destinations).tolist()
        yield _Entry(Check.ROUTING, finding, (), tuple(data.wiring.ports[x].node for x in ends))
    # A count of errors adds nothing to a link whose errors or other faults were detected.
    faulty = {x.links for x in detected if x.check in (Check.FAULT, Check.RAW_BER)}
    raw_ber, errors = (
        [x for x in check(data) if _links(data, x) not in faulty]
        for check in (checks.raw_ber, checks.lifetime_errors)
    )
    down = [link for x in detected if x.check is Check.LINK_DOWN for link in x.links]
    reported = np.isin(data.wiring.link_of, [*down, *checks.shut_links(data)])
    for finding in (
        *(() if data.partial else checks.short_of_rails(data, reported)),
        *(() if data.partial else checks.short_of_uplinks(data, reported)),
        *checks.shut_down(data),
        *raw_ber,
        *checks.with_saturated(data, [*errors, *checks.lifetime_downs(data)]),
    ):
        yield _Entry(finding.evidence["check"], finding, _links(data, finding))


def _is_ignored(data: AuditData, entry: _Entry) -> bool:
    """Whether it is about ignored links only, or about nodes that have no others."""
    wiring = data.wiring
    named = entry.finding.evidence.get("nodes", ()) if "check" in entry.finding.evidence else ()
    nodes = np.array([wiring.node_index[x] for x in named], np.intp)
    return data.snapshot.rules.ignores(entry.links or wiring.ports_of_all(nodes).tolist())


def _detected(data: AuditData) -> Iterator[_Entry]:
    """List the engine's findings that count against the hardware, under the report's kinds."""
    down = {*checks.shut_links(data), *data.snapshot.down_links}
    for incident in data.incidents:
        over = "" if incident.cleared_at is None else " (it has since cleared)"
        outages = {x.ports for x in incident.findings if x.kind is Kind.LINK_DOWN}
        for whole in incident.findings:
            if whole.ports in outages and whole.evidence.get("downs") == 1:
                continue  # It is the start of that outage.
            is_current = whole.severity is not Severity.INFO and not over
            if whole.kind is Kind.SUBNET_MANAGER and is_current:
                yield _Entry(Check.SUBNET_MANAGER, whole, _links(data, whole))
                continue
            is_one_repair = is_current and (
                is_switch(whole.subject)
                or "shared_gpu" in whole.evidence
                or _is_shared_part_down(data.wiring, whole)
            )
            for finding in (whole,) if is_one_repair else whole.members or (whole,):
                links = _links(data, finding)
                if finding.kind is Kind.NODE_DOWN:  # Once the node is back, its links stand alone.
                    links = tuple(link for link in links if link in down and not over)
                is_missing = finding.evidence.get("state") == "missing" and not over
                is_down = (
                    (is_one_repair and whole.kind is Kind.LINK_DOWN)
                    or is_missing
                    or down.issuperset(links)
                )
                if links and (check := _check(data, finding, is_down)):
                    # A flap that is listed has come back up, whatever it said at its worst.
                    summary = finding.summary.replace(", and is down now", "") + over
                    entry = _Entry(check, replace(finding, summary=summary), links)
                    yield from _for_acceptance(data, entry)


def _is_shared_part_down(wiring: Wiring, finding: Finding) -> bool:
    """Whether a group of down links is one breakout cable, or most of the cables of a node."""
    if finding.kind is not Kind.LINK_DOWN or len(finding.members) < 2:
        return False
    if {x.remedies[0].verb for x in finding.members} - {Verb.RESEAT_CABLE, Verb.CHECK_CABLE}:
        return False  # Links in Init, for example, have better advice of their own.
    cabled = wiring.peer != NO_PEER
    lost = Counter(wiring.node_of.item(port) for port in finding.ports if cabled[port])
    most = (n > 1 and 2 * n > cabled[wiring.ports_of(node)].sum() for node, n in lost.items())
    return finding.subject.type == "cable" or any(most)


def _check(data: AuditData, finding: Finding, is_down: bool) -> Check | None:
    kind = finding.kind
    if is_down and kind in (Kind.LINK_DOWN, Kind.NODE_DOWN):
        return Check.LINK_DOWN
    if finding.evidence.get("measure") == "raw_ber" and not data.watched:
        return Check.RAW_BER
    if kind is Kind.FLAP:  # One bounce pages no one, but new hardware should have none.
        return None if is_down else Check.FAULT
    is_fault = kind.traits.physical and finding.severity is not Severity.INFO
    return _CHECKS.get(kind, Check.FAULT if is_fault else None)


def _for_acceptance(data: AuditData, entry: _Entry) -> Iterator[_Entry]:
    """Replace the daemon's advice to wait and see, since an audit does not go on watching."""
    check, finding, links, _ = entry
    verb = {Kind.FLAP: Verb.CLEAN_AND_RETEST, Kind.NODE_DOWN: Verb.CHECK_CABLE}.get(finding.kind)
    if not verb or finding.severity is not Severity.INFO:
        yield entry
    elif finding.kind is Kind.NODE_DOWN and links == _links(data, finding):
        # None of its links came back, so the host is at fault and not a cable.
        lost_all = len(links) == finding.evidence["links"]
        verb = Verb.CHECK_POWER if lost_all else Verb.CHECK_KERNEL_LOG
        remedies: Remedies = (Remedy(verb, finding.remedies[0].target),)
        yield _Entry(check, replace(finding, remedies=remedies), links)
    else:
        for link in links:
            remedies = at_port(data.wiring, data.wiring.ends(link)[0], verb)
            yield _Entry(check, replace(finding, remedies=remedies), (link,))


def _links(data: AuditData, finding: Finding) -> tuple[int, ...]:
    ports = [*finding.ports, *finding.affected_ports]
    return tuple(dict.fromkeys(data.wiring.link_of[ports].tolist()))


def _cable(
    data: AuditData, link: int, against: list[_Entry], silent: set[int], busy: Doubles
) -> dict[str, Any]:
    wiring, ends = data.wiring, list(data.wiring.ends(link))
    # In a trace, what was counted before the test is not held against a cable.
    past = (Check.ERRORS, Check.DOWNS) if data.watched else ()
    faults = [x.finding.summary for x in against if x.check not in (*past, Check.SATURATED)]
    seconds = float(busy[ends].max())
    unknowns = ["one end stopped reporting"] if silent.intersection(ends) else []
    if any(data.stuck[end] for end in ends):
        unknowns.append("a counter is stuck at its maximum")
    # Each end counts the errors of one direction only.
    counted = data.snapshot.totals if data.watched else data.lifetime
    read = [counted[name] for name in ERRORS if name in counted]
    if unread := [end for end in ends if all(np.isnan(each[end]) for each in read)]:
        where = f" at {wiring.ports[unread[0]]}" if unread != ends else ""
        unknowns.append(f"no error counter was read{where}")
    if seconds < (least := data.snapshot.rules.of(link).audit.under_traffic):
        needed = duration_text(least)
        unknowns.append(f"{duration_text(seconds)} under traffic, of the {needed} needed")
    return {
        "a": wiring.ports[ends[0]].to_json(),
        "b": wiring.ports[ends[1]].to_json() if len(ends) == 2 else None,
        "verdict": FAIL if faults else UNPROVEN if unknowns else PASS,
        "reasons": faults or unknowns,
        "hours_under_traffic": rounded(seconds / HOUR),
    }
