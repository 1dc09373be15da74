"""Turns a fault in the forwarding tables into a finding: its words, its remedy and its harm."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fabwatch.engine.detectors.source_down import blind_spot
from fabwatch.engine.routes.faults import NO_PORT, Flows, Hop, Problem, RouteCheck, RouteFault
from fabwatch.engine.step import Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, Subject, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, Verb, port_target
from fabwatch.model.rules import Rules
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Indices, which
from fabwatch.util.units import list_some, plural

TABLES, _ALL_ROUTES = Subject("source", "forwarding tables"), Subject("fabric", "routes")
_MAX_APART = 5  # Incidents of one problem.
_MAX_LISTED = 100  # Hosts or LIDs in the evidence.
# These engines break credit loops with virtual lanes, which the tables do not show.
_USE_LANES = frozenset({"dfsssp", "lash", "nue", "torus-2QoS"})
_LOST = ", so {lost}"


class _Row(NamedTuple):
    summary: str
    cause: str
    verbs: tuple[Verb, ...]
    severity: Severity = Severity.CRITICAL  # Only a fault that loses packets is critical.


# fmt: off
_ROWS = {
    Problem.DEAD_PORT: _Row(
        "Routes still lead into {ports}, which {is_} {state}" + _LOST,
        "The subnet manager has not routed round it. Adaptive routing may steer some of these"
        " packets another way, which the tables do not show.",
        (Verb.REROUTE, Verb.RESTORE_PORT),
    ),
    Problem.NO_ROUTE: _Row(
        "{switches} {has} no route to {lids}" + _LOST,
        "The routing engine found no path that it allows, or a table was not written whole.",
        (Verb.REROUTE, Verb.REWRITE_TABLES),
    ),
    Problem.WRONG_HOST: _Row(
        "{ports} delivers what is meant for {lids} to the wrong place" + _LOST,
        "A cable or an address has changed since the table was written.",
        (Verb.REROUTE, Verb.REWRITE_TABLES),
    ),
    Problem.LOOP: _Row(
        "The routes to {lids} go round in a loop through {ports}" + _LOST,
        "These switches' tables contradict each other, as after a reroute that did not finish.",
        (Verb.REROUTE, Verb.REWRITE_TABLES),
    ),
    Problem.CREDIT_LOOP: _Row(
        "The routes through {ports} form a credit loop, which may deadlock under load",
        "Each of these links waits for the next one's buffers. The tables show neither virtual"
        " lanes, which can break the loop, nor adaptive routing.",
        (Verb.CHANGE_ENGINE,), Severity.WARNING,
    ),
    Problem.IMBALANCE: _Row(
        "{ports} carries the routes to {lids}, against a mean of {usual:.3g} on the links parallel"
        " to it",
        "The routes were not spread again after a change. With adaptive routing this costs"
        " nothing. Without it, this link fills before the others.",
        (Verb.REBALANCE_ROUTES,), Severity.INFO,
    ),
}
# fmt: on


def subject(step: Step, fault: RouteFault) -> Subject:
    wiring, first = step.wiring, fault.hops[0]
    if fault.problem is Problem.CREDIT_LOOP:
        return Subject("fabric", "credit loop")
    if first.port == NO_PORT:
        return Subject("node", wiring.nodes[first.switch].name)
    return step.subject(first.port)


def describe(
    rules: Rules, step: Step, fault: RouteFault, since: float, engine: str | None
) -> Finding:
    wiring, row, first = step.wiring, _ROWS[fault.problem], fault.hops[0]
    state, severity = _state(step, fault), row.severity
    hops = sorted(fault.hops, key=lambda x: not _is_disabled(step, x))
    switches = list(dict.fromkeys(wiring.nodes[x.switch].name for x in hops))
    names = [_hop_name(wiring, x) for x in hops]
    ports = tuple(dict.fromkeys(y for x in hops if x.port != NO_PORT for y in wiring.ends(x.port)))
    if state and len(ports) == 2:  # One cable, which may have been disabled at its other end.
        named = min(ports, key=lambda x: (step.readings.latest("enabled")[x] != 0, x != first.port))
        names, first = [str(wiring.ports[named])], first._replace(port=named)
    sources, destinations = _hosts(wiring, fault.sources), _hosts(wiring, fault.destinations)
    loses_packets = severity is Severity.CRITICAL
    is_host_link = not destinations or any(wiring.on_host[list(ports)])
    if fault.problem is Problem.CREDIT_LOOP and engine in _USE_LANES:
        severity = Severity.INFO
    elif state and (rules.impact.routing == "adaptive" or is_host_link):
        severity = Severity.WARNING  # Its cost can still make it critical.
    summary = row.summary.format(
        ports=list_some(names, 4),
        switches=list_some(switches, 3),
        is_="is" if len(names) == 1 else "are",
        has="has" if len(switches) == 1 else "have",
        state=state,
        lost=_lost_text(step, fault) if loses_packets else "",
        lids=_lids_text(fault),
        usual=fault.usual,
    )
    target = Target("node", switches[0], names[0])
    if first.port != NO_PORT and fault.problem is not Problem.IMBALANCE:
        target = port_target(wiring, first.port)
    switch, _, port = names[0].partition(":")
    finding = Finding(
        kind=Kind.ROUTING,
        severity=severity,
        subject=subject(step, fault),
        ports=ports,
        affected_ports=_cut_off(step, fault) if loses_packets else (),
        began_at=since,
        summary=summary,
        cause=row.cause,
        remedies=tuple(Remedy(verb, target) for verb in row.verbs),
        evidence={
            "problem": str(fault.problem),
            "switch": switch,
            "port": port or None,
            "switches": switches,
            "lids": list(fault.lids[:_MAX_LISTED]),
            "sources": sources[:_MAX_LISTED],
            "destinations": destinations[:_MAX_LISTED],
            "hosts": len({*sources, *destinations}),
            **(
                {"possible_lids": list(fault.possible_lids[:_MAX_LISTED])}
                if fault.possible_lids
                else {}
            ),
            **({"state": state} if state else {}),
        },
        magnitude=len(fault.lids) or len(fault.destinations),
        clear_after=rules.routing.clear_after,
    )
    return replace(finding, harm=harm(rules, step, fault, finding))


def harm(rules: Rules, step: Step, fault: RouteFault, finding: Finding) -> TrafficEffect:
    """Stop the jobs that have both ends of a lost route, by way of their hosts' links."""
    wiring, traffic = step.wiring, step.placement.traffic
    if not finding.affected_ports:
        return TrafficEffect(tuple(set(wiring.link_of[list(finding.ports)].tolist())), priced=False)
    links: dict[int, int] = {}  # One for each host is enough.
    for flows in fault.flows:
        sends = np.zeros(len(wiring.nodes), np.bool_)
        sends[wiring.node_of[flows.sources]] = True
        for port in flows.destinations.tolist():
            if (host := wiring.node_of.item(port)) not in links:
                jobs = [x for x in traffic.on_host.get(host, ()) if x.ended > finding.began_at]
                if not jobs or any(sends[x.hosts].sum() > sends[host] for x in jobs):
                    links[host] = wiring.link_of.item(port)
    avoided = rules.impact.routing == "adaptive" and fault.problem is Problem.DEAD_PORT
    blocked = Range(0, 0 if avoided else 1, 1)
    return TrafficEffect(tuple(links.values()), finding.began_at, blocked=blocked, down=True)


def as_stale(finding: Finding) -> Finding:
    """Soften a fault in saved tables, which the manager may since have replaced."""
    return replace(
        finding,
        severity=Severity.INFO,
        summary=f"By the saved tables, which may be out of date: {finding.summary}",
        cause="Either the routes are wrong, or the manager has changed them since they were saved.",
        remedies=(Remedy(Verb.READ_TABLES),),
        harm=TrafficEffect(priced=False),
        affected_ports=(),
    )


def one_for_each_subject(found: Sequence[Finding]) -> Iterator[Finding]:
    """Join the findings of each subject. Many of one problem have one cause, the manager."""
    counts = Counter(x.evidence["problem"] for x in found)
    by_subject: dict[Subject, list[Finding]] = {}
    for each in sorted(found, key=lambda x: (x.rank, -x.magnitude)):
        is_wide = counts[each.evidence["problem"]] > _MAX_APART and each.subject.type != "source"
        by_subject.setdefault(_ALL_ROUTES if is_wide else each.subject, []).append(each)
    for subject, (first, *others) in by_subject.items():
        if others and first.harm:
            alike = [x for x in (first, *others) if x.cut_off and x.harm]
            links = {link for x in alike if x.harm for link in x.harm.links} or first.harm.links
            first = replace(
                first,
                summary=list_some([x.summary for x in (first, *others)], 2, ". "),
                affected_ports=tuple({port for x in alike for port in x.cut_off}),
                harm=replace(first.harm, links=tuple(links)),
                evidence={**first.evidence, "others": [x.summary for x in others[:_MAX_LISTED]]},
            )
        yield replace(first, subject=subject)


def gap(check: RouteCheck, unread: list[str], since: float) -> Finding | None:
    if not (unread or check.mismatched):
        return None
    where = f" through {list_some(unread)}" * (not check.mismatched)
    return blind_spot(
        severity=Severity.INFO,
        subject=TABLES,
        began_at=since,
        summary=f"Cannot tell whether the routes{where} are right",
        cause=f"They were not checked: {list_some(check.gaps, 2, '; ')}.",
        remedies=(Remedy(Verb.READ_TABLES),),
        evidence={"nodes": len(unread)},
    )


def _cut_off(step: Step, fault: RouteFault) -> tuple[int, ...]:
    """Return the destinations, and their senders unless those are most of the fabric."""
    most = len(step.placement.traffic.paths.adapters) / 2
    senders = [x.sources for x in fault.flows if len(x.sources) <= most]
    return tuple(np.unique(np.concatenate([fault.destinations, *senders])).tolist())


def _state(step: Step, fault: RouteFault) -> str | None:
    if fault.problem is not Problem.DEAD_PORT:
        return None
    if any(_is_disabled(step, x) for x in fault.hops):
        return "disabled"
    port = fault.hops[0].port
    return "down" if port != NO_PORT and not step.readings.working_gbps[port] else "without a link"


def _is_disabled(step: Step, hop: Hop) -> bool:
    ends = [] if hop.port == NO_PORT else list(step.wiring.ends(hop.port))
    return bool((step.readings.latest("enabled")[ends] == 0).any())


def _lost_text(step: Step, fault: RouteFault) -> str:
    """Name the two largest sets of lost routes. Each sender named has lost each destination."""
    if not fault.destinations.size:
        return f"{_lids_text(fault)} cannot be reached"
    wiring, is_adapter = step.wiring, step.placement.traffic.paths.is_adapter
    joined: dict[bytes, Flows] = {}
    for each in fault.flows:
        known = joined.get(key := each.sources.tobytes(), each).destinations
        joined[key] = Flows(each.sources, np.union1d(known, each.destinations))
    flows = sorted(joined.values(), key=lambda x: -len(x.sources) * len(x.destinations))
    limit, parts, has_more = 4 if len(flows) == 1 else 2, [], len(flows) > 2
    for sources, goals in flows[:2]:
        if np.isin(sources, goals).all():
            goals, has_more = goals[:1], True
        senders = np.setdiff1d(sources, goals)
        # A host is named whole only if none of its adapters has a route.
        spared = set(wiring.node_of[np.setdiff1d(which(is_adapter), senders)].tolist())
        names = {
            str(wiring.ports[x]) if wiring.node_of[x] in spared else wiring.ports[x].node
            for x in senders.tolist()
        }
        lost = sorted(str(wiring.ports[x]) for x in goals.tolist())
        parts.append(f"{list_some(sorted(names), limit)} cannot reach {list_some(lost, limit)}")
    return "; and ".join(parts) + "; among other pairs" * has_more


def _lids_text(fault: RouteFault) -> str:
    if fault.possible_lids and not fault.lids and len(fault.destinations) == 1:
        return f"LID {list_some([str(x) for x in fault.possible_lids], 4, ' or ')}"
    if fault.possible_lids or not fault.lids:
        return plural(len(fault.destinations), "adapter")
    return f"LID {fault.lids[0]}" if len(fault.lids) == 1 else plural(len(fault.lids), "LID")


def _hop_name(wiring: Wiring, hop: Hop) -> str:
    if hop.port != NO_PORT:
        return str(wiring.ports[hop.port])
    return wiring.nodes[hop.switch].name + ("" if hop.number is None else f":{hop.number}")


def _hosts(wiring: Wiring, ports: Indices) -> list[str]:
    return sorted(wiring.nodes[x].name for x in np.unique(wiring.node_of[ports]).tolist())
