"""Says what a tree of stalls means, what it costs, and what to do."""

from collections.abc import Iterator

import numpy as np

from fabwatch.engine.common.episodes import Recurrence
from fabwatch.engine.detectors.congestion.bottlenecks import STANDS_OUT
from fabwatch.engine.detectors.congestion.roots import Root, Traced, Tree
from fabwatch.engine.detectors.congestion.traffic import SLOWED, Measure, Traffic
from fabwatch.engine.detectors.congestion.waits import MAX_PAUSE_BITS
from fabwatch.engine.step import Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, Subject, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, Verb, port_target
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Doubles, Indices, largest, smallest, which
from fabwatch.util.units import duration_text, plural, rounded

_MAX_BLOCKED = 0.95
_MAX_CUT = 0.5  # DCQCN cuts a sender's rate by half the share of its packets that are marked.
_MAX_STALL_RATIO = 25  # A port that stalls this many times less than the worst is no victim.
_MAX_JOBS = 3  # If more jobs than this wait, the fabric is overloaded.

_CAUSES = {
    Root.INCAST: "Incast: many senders are filling the link into {receiver}.",
    Root.HASH_COLLISION: "Several flows were routed onto this link while parallel ones have room.",
    Root.OVERSUBSCRIBED: "More traffic wants to leave {sender} this way than its links can carry.",
    Root.SLOW_RECEIVER: (
        "Slow receiver: {receiver} takes data more slowly than its link delivers it."
    ),
    Root.PAUSE_STORM: (
        "Pause storm: {receiver} pauses its link continuously and takes almost nothing."
    ),
    Root.BAD_LINK: "This link is faulty, and traffic backs up behind it.",
    Root.SLOW_LINK: (
        "Traffic backs up at both ends of this link. It may have slowed: no source gives its speed."
    ),
    Root.BLIND: (
        "The stalls lead to {sender}, where the wait counter of {port} is stuck at its maximum."
    ),
    Root.UNKNOWN: (
        "The stalls lead to {receiver}, and nothing that fabwatch can see there explains them."
    ),
}


def at_root(traffic: Traffic, trees: list[Tree], since: float) -> Finding:
    """Describe the trees that have one cause. The first leads."""
    wiring, (root, kind, _, is_switch) = traffic.step.wiring, trees[0]
    port, roots = traffic.port.item(root), traffic.port[[each.root for each in trees]]
    members = np.unique(np.concatenate([each.members for each in trees]))
    stalled = _worst(traffic, members, _MAX_STALL_RATIO)
    ports = () if is_switch else tuple(dict.fromkeys(x for y in roots for x in wiring.ends(y)))
    victims = sorted({*traffic.port[stalled].tolist()} - {*ports})
    # A tree slows the jobs whose hosts cannot send.
    senders = _worst(traffic, stalled[traffic.from_host[stalled]], 2)
    links = wiring.link_of[[*ports, *traffic.port[senders].tolist()]]
    lasted, marks = duration_text(traffic.step.now - since), traffic.marks.item(root)
    evidence: dict[str, object] = {"root": kind}
    if is_switch:
        name = wiring.ports[port].node
        subject, remedy = Subject("node", name), Remedy(Verb.CHECK_BUFFERS, Target("node", name))
        cause = _CAUSES[kind].format(receiver=name)
        links = wiring.link_of[traffic.port[senders if senders.size else stalled]]
    else:
        name, subject = wiring.link_name(port), traffic.step.subject(port)
        cause, remedy = _explain(wiring, port, kind, is_inbound=root != port)
        evidence |= {
            "egress": str(wiring.ports[port]),
            "root_load": rounded(traffic.load.item(root)),
        }
        if marks > 0:
            evidence["marked_share"] = rounded(marks)
    if others := len({wiring.link_of.item(each) for each in roots}) - 1:
        name += f", with {plural(others, 'other port')},"
    if stalled.size:
        summary = f"{name} has stalled {plural(len(stalled), 'port')} for {lasted}"
        summary += _how_much(traffic, stalled)
        blocked = _blocked(traffic, senders if senders.size else stalled)
    else:
        summary = (
            f"{name} has been {traffic.load[root]:.0%} full for {lasted},"
            f" with {np.nan_to_num(marks):.0%} of its packets marked"
        )
        blocked = Range(0, _MAX_CUT * float(np.nan_to_num(marks)), _MAX_CUT)
    return Finding(
        kind=Kind.CONGESTION,
        severity=Severity.WARNING,
        subject=subject,
        ports=ports,
        affected_ports=tuple(victims),
        began_at=since,
        summary=summary,
        cause=cause,
        remedies=(remedy,),
        evidence=evidence | _stall_evidence(traffic, stalled) | {"victims": len(victims)},
        magnitude=largest(traffic.stall[stalled]) if stalled.size else blocked.expected,
        harm=TrafficEffect(tuple(sorted(set(links.tolist()))), since, blocked=blocked),
    )


def diffuse(
    traffic: Traffic, traced: Traced, lasting: Indices, since: Doubles
) -> Iterator[Finding]:
    """Report stalls with no link to blame once for each job, or else once for the fabric."""
    stalled = _worst(traffic, traced.diffuse, STANDS_OUT)
    involved = np.union1d(stalled, traced.crowded)
    host = np.where(traffic.to_host, traffic.receiver, traffic.sender)
    at_host = traffic.to_host | traffic.from_host
    some, every = traffic.hosts_by_job(host[involved[at_host[involved]]])
    jobs = which(((some > 0) & (2 * some >= every))[:-1])
    if not 0 < len(jobs) <= _MAX_JOBS:
        yield _no_root(traffic, None, stalled, traced.crowded, smallest(since))
        return
    for job in jobs.tolist():
        is_own = at_host & (traffic.job_of[host] == job)
        if (began := since[is_own[lasting] | ~at_host[lasting]]).size:
            name, own = traffic.jobs[job].job.name, stalled[is_own[stalled]]
            yield _no_root(traffic, name, own, traced.crowded, smallest(began))


def recurring_storm(step: Step, port: int, recurs: Recurrence) -> Finding:
    wiring = step.wiring
    cause, remedy = _explain(wiring, port, Root.PAUSE_STORM, is_inbound=bool(wiring.on_host[port]))
    return Finding(
        kind=Kind.CONGESTION,
        severity=Severity.WARNING,
        subject=step.subject(port),
        ports=wiring.ends(port),
        began_at=recurs.since,
        summary=f"{wiring.link_name(port)} had a pause storm {recurs.text}",
        cause=cause,
        remedies=(remedy,),
        evidence={"root": Root.PAUSE_STORM, "egress": str(wiring.ports[port]), **recurs.evidence},
        harm=TrafficEffect((wiring.link_of.item(port),)),
        last_seen_at=recurs.last,
    )


def _no_root(
    traffic: Traffic, job: str | None, stalled: Indices, crowded: Indices, since: float
) -> Finding:
    wiring, lasted = traffic.step.wiring, duration_text(traffic.step.now - since)
    where, senders = f"job {job}" if job else "the fabric", stalled[traffic.from_host[stalled]]
    is_hidden = bool(stalled.size) and bool((traffic.receiver[stalled] == traffic.unseen).all())
    blocked = Range(0, 0, _MAX_CUT)
    if stalled.size:
        blocked = _blocked(traffic, senders if senders.size else stalled, 0.5)
        summary = f"{plural(len(stalled), 'port')} of {where} have stalled for {lasted}"
        summary += _how_much(traffic, stalled)
    else:
        summary = f"{plural(len(crowded), 'link')} of {where} have been full for {lasted}"
    if is_hidden:
        cause = "The stalls lead to switches that no source reads, so their root cannot be seen."
    elif crowded.size:
        cause = "Many links are full at once: there is more traffic than they can carry."
    else:
        cause = "No link is to blame: many senders wait alike, as they do in all-to-all traffic."
    slowdown = traffic.slowdown(senders if senders.size else stalled)
    warns = slowdown >= traffic.rule.diffuse_slowdown
    if is_hidden and not job:  # Some senders wait and most do not, so there is a root.
        some, every = traffic.hosts_by_job(traffic.sender[senders])
        is_timed = (traffic.measure[stalled] == Measure.SECONDS).all()
        is_high = is_timed and blocked.expected >= STANDS_OUT * np.min(
            traffic.rule_at(stalled).stall
        )
        warns |= 2 * some.sum() < every.sum() and (is_high or slowdown > 1 - SLOWED)
    remedy = Remedy(Verb.CHECK_FABRIC_LOAD, Target("fabric", "the fabric"))
    affected = np.unique(traffic.port[stalled if stalled.size else crowded])
    links = np.unique(wiring.link_of[traffic.port[senders] if senders.size else affected])
    return Finding(
        kind=Kind.CONGESTION,
        severity=Severity.WARNING if warns else Severity.INFO,
        subject=Subject("job", job) if job else Subject("fabric", "congestion"),
        ports=(),
        affected_ports=tuple(affected.tolist()),
        began_at=since,
        summary=summary,
        cause=cause,
        remedies=(Remedy(Verb.CHECK_JOB_TRAFFIC, Target("job", job)) if job else remedy,),
        evidence={"root": Root.DIFFUSE, **_stall_evidence(traffic, stalled)},
        magnitude=blocked.expected,
        harm=TrafficEffect(tuple(links.tolist()), since, blocked=blocked),
    )


def _worst(traffic: Traffic, stalled: Indices, factor: float) -> Indices:
    """Keep the stalls that are within this factor of the worst."""
    worst: Indices = stalled[traffic.stall[stalled] >= largest(traffic.stall[stalled]) / factor]
    return worst


def _frame_rate(traffic: Traffic, stalled: Indices) -> float | None:
    """The pause frames a second at the worst of these, if its paused time is not measured."""
    worst = stalled.item(traffic.stall[stalled].argmax())
    if traffic.measure[worst] != Measure.FRAMES:
        return None
    bit_rate = traffic.step.readings.bit_rate.item(traffic.port.item(worst))
    share = traffic.rule_at(worst).frame_share
    return float(traffic.stall.item(worst) * bit_rate / (share * MAX_PAUSE_BITS))


def _how_much(traffic: Traffic, stalled: Indices) -> str:
    if (frames := _frame_rate(traffic, stalled)) is not None:
        return f", with up to {frames:,.0f} pause frames a second. No source says for how long"
    return f", up to {_blocked(traffic, stalled).expected:.0%} of the time"


def _stall_evidence(traffic: Traffic, stalled: Indices) -> dict[str, object]:
    if not stalled.size:
        return {}
    if (frames := _frame_rate(traffic, stalled)) is not None:
        return {"pause_frames_per_second": rounded(frames)}
    return {"worst_stall": rounded(min(largest(traffic.stall[stalled]), 1))}


def _blocked(traffic: Traffic, stalled: Indices, quantile: float = 1) -> Range:
    """Estimate the true share of time stalled. A tick may be wrong in either direction."""
    one = stalled.item(traffic.stall[stalled].argsort()[int(quantile * (len(stalled) - 1))])
    rule, stall, slowdown = traffic.rule_at(one), traffic.stall.item(one), traffic.slowdown(stalled)
    low, expected, high = stall / 2, stall, stall * 1.25
    if traffic.measure[one] == Measure.FRAMES:
        unused = 1 - float(np.nan_to_num(traffic.load[one]))
        high = max(min(stall / rule.frame_share, unused), slowdown)
        expected = slowdown or min(stall, high / 2)
        low = min(stall / traffic.rule.tick_uncertainty, expected / 2)
    elif traffic.measure[one] == Measure.TICKS and stall > 1.05:
        low = stall / traffic.rule.tick_uncertainty
        expected, high = max(low, slowdown), 1
    elif traffic.measure[one] == Measure.TICKS and stall < rule.stall:
        high = stall * traffic.rule.tick_uncertainty
        expected = min(high, max(stall, slowdown))
    return Range(*(min(share, _MAX_BLOCKED) for share in (low, expected, high)))


def _explain(wiring: Wiring, root: int, kind: Root, is_inbound: bool) -> tuple[str, Remedy]:
    """Return the cause of a congestion tree, and its remedy."""
    egress, sender = port_target(wiring, root), Target("node", wiring.ports[root].node)
    receiver = Target("node", wiring.ports[wiring.far[root]].node)
    if is_inbound:
        sender = Target("node", "its switch")
    elif wiring.peer[root] == NO_PEER:
        receiver = egress._replace(place=f"the peer of {egress.name}, which no topology names")
    place = receiver.place or receiver.name
    remedies = {
        Root.INCAST: Remedy(Verb.SPREAD_SENDERS, receiver),
        Root.HASH_COLLISION: Remedy(Verb.REBALANCE_ROUTES, sender),
        Root.OVERSUBSCRIBED: Remedy(Verb.PLACE_JOBS_CLOSER, sender),
        Root.SLOW_RECEIVER: Remedy(Verb.CHECK_PCIE, receiver),
        Root.PAUSE_STORM: Remedy(Verb.RESET_DRIVER, receiver, sender.name),
        Root.BAD_LINK: Remedy(Verb.REPAIR_LINK, egress),
        Root.SLOW_LINK: Remedy(Verb.CHECK_LINK_SPEED, egress),
        Root.BLIND: Remedy(Verb.CONFIRM_STALL, egress, place),
        Root.UNKNOWN: Remedy(Verb.CHECK_BUFFERS, receiver),
    }
    cause = _CAUSES[kind].format(port=egress.name, sender=sender.name, receiver=place)
    return cause, remedies[kind]
