"""Says what a high rate means, what it does to traffic, and what to do."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from fabwatch.engine.common.episodes import Recurrence
from fabwatch.engine.detectors.rates.history import RateHistory, Run
from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.step import Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, Subject, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.util.records import replace
from fabwatch.util.units import HOUR, MINUTE, duration_text, rounded


def of_counter(rules: Rules, step: Step, history: RateHistory) -> Iterator[Finding]:
    """Report each port, or each job whose adapters all share the fault."""
    if not (runs := [x for x in history.runs.values() if x.is_reported]):
        return
    runs.sort(key=lambda x: (-x.level, x.port))
    shared = defaultdict[Subject, list[tuple[int, Finding]]](list)
    jobs = [job for x, job in history.jobs.items() if not step.rules.ignores((x,))]
    sharing = Counter(jobs) if jobs else {}
    packets = [0.0] * len(runs)
    if history.measure.packets:
        packets = history.packet_rates(step, np.array([x.port for x in runs])).tolist()
    for run, packet_rate in zip(runs, packets, strict=True):
        port, finding = run.port, _of_port(rules, step, history, run, packet_rate)
        job = history.jobs.get(port)
        if run.shared and step.rules.ignores((port,)):
            continue
        if run.shared and (job is None or sharing[job] > 1):
            subject = Subject("fabric", "fabric") if job is None else Subject("job", job)
            shared[subject].append((port, finding))
        else:
            yield finding
    for subject, members in shared.items():
        yield _of_many(history, subject, dict(members))


def _of_port(rules: Rules, step: Step, history: RateHistory, run: Run, packets: float) -> Finding:
    wiring, measure, port = step.wiring, history.measure, run.port
    rate, began, last, usual = run.level, run.began, run.last, run.usual
    pause = max(rules.rates.window, step.readings.spacing.item(port))
    evidence: dict[str, object] = {"counter": measure.counter, "port": str(wiring.ports[port])}
    amount = ""
    if run.recurs and (bursts := history.episodes.recurring.get(port)):
        began = min(began, bursts.since)
        evidence |= {"count": round(bursts.total), **bursts.evidence}
        if run.credit < 1:
            rate, pause = bursts.total / (last - began), (last - began) / bursts.episodes
            amount = _bursts_text(bursts, measure.events)
    amount = amount or _rate_text(rate, measure.events)
    if step.readings.counters[measure.counter].saturated[port]:
        amount += " until its counter filled"
    if usual * HOUR >= 1:
        amount += f", where its peers have {_rate_text(usual)}"
    share = 0.0
    if measure.packets:
        share = rate / (rate + packets) if packets > 0 else 0
        evidence["share_of_packets"] = rounded(share) if share else None
    evidence |= {"per_second": rounded(rate), "peers_per_second": rounded(usual)}

    far = wiring.peer.item(port)
    names = {
        "port": str(wiring.ports[port]),
        "far": str(wiring.ports[far]) if far >= 0 else "its peer",
        "link": wiring.link_name(port),
    }
    if measure.kind is Kind.LINK_ERRORS:
        evidence["receiver"] = names["port"]
    elif measure.kind is Kind.DISCARDS and measure.packets and far >= 0:
        ends = ("sender", "receiver") if measure.packets == "tx" else ("receiver", "sender")
        evidence |= zip(ends, (names["port"], names["far"]), strict=True)
    remedies = at_port(wiring, port, *measure.verbs)
    if measure.packets and wiring.sprays[port]:  # In a cloud, the network is out of reach.
        remedies = at_port(wiring, port, Verb.CHECK_ADAPTER, Verb.REPLACE_INSTANCE)
    rule = history.rule(step.rules.of(port))
    if not (warns := run.warns):
        is_slow = run.level < rule.warn
        limit = f"it passes {_rate_text(rule.warn)}" if is_slow else "it goes on"
        verb = Verb.CAPTURE_AGAIN if step.readings.final[port] else Verb.WATCH
        remedies = (Remedy(verb, remedies[0].target, limit),)
    ongoing = step.now - last <= GAP_INTERVALS * pause
    return Finding(
        kind=measure.kind,
        severity=Severity.WARNING if warns else Severity.INFO,
        subject=step.subject(port),
        ports=wiring.ends(port),
        began_at=began,
        summary=measure.summary.format(amount=amount, **names),
        cause=measure.cause.format(**names),
        remedies=remedies,
        evidence=evidence,
        magnitude=rate,
        harm=_harm(
            rules,
            history,
            rule.stall,
            wiring.link_of.item(port),
            began if ongoing else None,
            rate,
            share,
        ),
        last_seen_at=last,
    )


def _harm(
    rules: Rules,
    history: RateHistory,
    stall: Range | None,
    link: int,
    since: float | None,
    rate: float,
    share: float,
) -> TrafficEffect | None:
    if stall:
        # Events that come at random overlap, so the time held up never reaches all of it.
        blocked = Range.across(lambda seconds: -math.expm1(-rate * seconds), stall)
        return TrafficEffect((link,), since, blocked=blocked, resends=True)
    if history.measure.loses_packets and share:
        per_bit = share / (8 * rules.impact.packet_bytes)
        return TrafficEffect((link,), since, error_ratio=per_bit)
    is_risk = history.measure.loses_packets or history.measure.kind.traits.physical
    return TrafficEffect((link,)) if is_risk else None


def _of_many(history: RateHistory, subject: Subject, members: dict[int, Finding]) -> Finding:
    """Join the findings of adapters that all retransmit, of which none is to blame."""
    worst, is_job = next(iter(members.values())), subject.type == "job"
    who = f"The adapters of job {subject.name}" if is_job else "Many adapters"
    rate = _rate_text(worst.magnitude, history.measure.events)
    verb = Verb.CHECK_JOB_TRAFFIC if is_job else Verb.CHECK_FABRIC_LOAD
    links = tuple(link for each in members.values() if each.harm for link in each.harm.links)
    # One adapter that goes on alone is no longer the job's fault.
    latest = sorted(each.last_seen_at or 0 for each in members.values())[-2:]
    return replace(
        worst,
        subject=subject,
        ports=(),
        affected_ports=tuple(members),
        began_at=min(each.began_at for each in members.values()),
        last_seen_at=min(latest),
        summary=f"{who} keep retransmitting. The worst, {worst.evidence['port']}, has {rate}",
        cause="No adapter stands out, so the fabric loses their packets or a peer does not answer.",
        remedies=(Remedy(verb, Target("job" if is_job else "fabric", str(subject.name))),),
        evidence={**worst.evidence, "adapters": len(members)},
        harm=worst.harm and replace(worst.harm, links=links),
    )


def _bursts_text(bursts: Recurrence, events: str) -> str:
    if round(bursts.total) == bursts.episodes:
        return f"{bursts.episodes} {events} in {duration_text(bursts.last - bursts.since)}"
    return f"bursts of {events} {bursts.text}, {bursts.total:,.0f} in all"


def _rate_text(rate: float, events: str = "") -> str:
    seconds, unit = (MINUTE, "a minute") if rate * MINUTE >= 1 else (HOUR, "an hour")
    if rate >= 1:
        seconds, unit = 1, "a second"
    count = rate * seconds
    number = f"{rounded(count, 2):,.0f}" if count >= 9.95 else f"{count:.2g}"
    return f"{number} {events} {unit}" if events else f"{number} {unit}"
