"""Detects a switch or host that lost most of its links together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from fabwatch.engine.ingest.link_downs.restarts import NodeOutage
from fabwatch.engine.step import Detector, Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Outage, Severity, Subject, TrafficEffect
from fabwatch.model.job import Outcome
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, Verb
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.units import DAY, HOUR, MINUTE, duration_text


@dataclass(slots=True)
class _OutageState:
    was_working: bool | None = None  # None until the scheduler has been asked.
    is_expected_back: bool = False  # It went as its job ended, or soon after.
    rounds_priced: int = 0
    abort_priced: bool = False


class NodeDownDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._states: dict[tuple[str, float], _OutageState] = {}
        self._blips: dict[str, list[NodeOutage]] = {}  # Recent outages, by node.

    def sync_state(self, codec: StateCodec) -> None:
        self._states = codec.pairs("watches", tuple[str, float], _OutageState, self._states)
        self._blips = codec.value("blips", dict[str, list[NodeOutage]], self._blips)

    def update(self, step: Step) -> Iterator[Finding]:
        known, self._states = self._states, {}
        for outage in step.down_log.restarts.outages.values():
            node = step.wiring.node_index.get(outage.node)
            if node is None:  # It has been renamed.
                continue
            tracked = self._states[outage.key] = known.get(outage.key) or _OutageState()
            has_waited = tracked.was_working is None and outage.key in known
            if tracked.was_working is None and not step.awaits_jobs(outage.after):
                tracked.was_working = self._was_working(step, node, outage)
                tracked.is_expected_back = self._had_just_worked(step, node, outage)
            if outage.last_active == step.now and not outage.may_be_planned:
                outage.may_be_planned = self._may_be_planned(step, node, outage, tracked)
            earlier = (x for x in self._blips.get(outage.node, ()) if 0 < outage.by - x.by < DAY)
            self._blips[outage.node] = [*earlier, outage]
            # A host can be back before its scheduler answers.
            if outage.last_active == step.now or has_waited or self._flapping(outage):
                yield self._finding(step, node, outage)

    def _was_working(self, step: Step, node: int, outage: NodeOutage) -> bool | None:
        """Whether a host took a job with it. None if it is too soon to tell."""
        placement, rule = step.placement, self._rules.shared
        if not placement.knows_jobs:
            return placement.was_working(node, outage.after)
        for placed in placement.traffic.on_host.get(node, ()):
            job, end = placed.job, min(placed.ended, placed.job.end or math.inf)
            if not placed.ran_in(outage.after, outage.after):
                continue
            if job.outcome is Outcome.COMPLETED and end <= outage.by + rule.together:
                continue
            if job.failed or end > outage.by:
                return True
            # The job ended between the same two samples, and either may have caused the other.
            # A crash takes one host, and an epilog restarts many.
            names = (step.wiring.nodes[host].name for host in placed.hosts.tolist())
            outages = filter(None, map(step.down_log.restarts.outages.get, names))
            many = max(2, min(rule.links, len(placed.hosts)))
            if len(list(islice((each for each in outages if each.by >= end), many))) < many:
                return None if step.now < end + rule.together and len(placed.hosts) > 1 else True
        return False

    def _had_just_worked(self, step: Step, node: int, outage: NodeOutage) -> bool:
        placement, since = step.placement, outage.after - self._rules.node_down.after_job
        if node in map(step.wiring.find_node, step.inputs.unschedulable):
            return False  # It was drained, so someone may have switched it off.
        if not placement.knows_jobs:
            return placement.was_working(node, since)
        return any(x.ran_in(since, outage.by) for x in placement.traffic.on_host.get(node, ()))

    def _may_be_planned(
        self, step: Step, node: int, outage: NodeOutage, tracked: _OutageState
    ) -> bool:
        """Whether an unread host went while idle or, if jobs are unknown, with others."""
        wiring = step.wiring
        if not wiring.is_host[node] or step.readings.heard[wiring.ports_of(node)].max() > -math.inf:
            return False
        if step.placement.knows_jobs or not tracked.was_working:
            return tracked.was_working is False
        restarts = step.down_log.restarts
        others = (x for x in restarts.outages.values() if x is not outage)
        return any(abs(each.by - outage.by) <= restarts.together for each in others)

    def _flapping(self, outage: NodeOutage) -> int:
        """Count the node's outages with no restart, or return 0 if they are too few to flap."""
        blips = [each for each in self._blips[outage.node] if not each.restarted]
        for window in self._rules.flap.windows:
            # A host may be restarted after each job, many times a day.
            counted = (x for x in blips if not x.may_be_planned or window.within <= HOUR)
            count = sum(outage.by - each.by <= window.within for each in counted)
            if count >= window.downs and not outage.restarted:
                return len(blips)
        return 0

    def _finding(self, step: Step, node: int, outage: NodeOutage) -> Finding:
        wiring, rule = step.wiring, self._rules.node_down
        is_host, links = bool(wiring.is_host[node]), tuple(sorted(outage.downs))
        elapsed, rounds = _watched_until(step, node) - outage.by, max(outage.downs.values())
        repeats = max(self._flapping(outage), rounds if rounds > rule.boot_downs + 1 else 0)
        # Without a job source, a planned reboot and a crash look the same until it stays away.
        overdue = outage.is_down and elapsed >= rule.longest_reboot
        tracked = self._states[outage.key]
        crashed = outage.restarted and tracked.was_working
        matters = not is_host or repeats or (crashed and step.placement.knows_jobs)
        matters = matters or (overdue and (crashed or tracked.is_expected_back))

        summary = f"{outage.node} lost {len(links)} of its {outage.total} links"
        is_most = 2 * len(links) > outage.total
        summary += " together" if is_most else ", as others went down for another reason"
        if repeats:
            summary += f", {repeats} times"
        if outage.is_down and elapsed >= MINUTE:
            summary += f", and stayed down for {duration_text(elapsed)}"
        rack = wiring.nodes[node].rack
        where = outage.node + (f" (rack {rack})" if rack else "")
        cause, verb = "The host was rebooted or switched off.", Verb.IGNORE_IF_PLANNED
        if not is_host:
            cause = "The switch restarted, failed or lost power."
            verb = Verb.CHECK_POWER
        elif not outage.restarted:
            cause = "The host shows no restart: a driver reload, or a part that these links share."
            verb = Verb.CHECK_KERNEL_LOG if matters else verb
        elif matters:
            cause = "The host crashed, rebooted or lost power."
            verb = Verb.CHECK_CONSOLE
        priced = not is_host or step.placement.knows_jobs
        return Finding(
            kind=Kind.NODE_DOWN,
            severity=Severity.WARNING if matters else Severity.INFO,
            subject=Subject("node", outage.node),
            ports=tuple(end for link in links for end in wiring.ends(link)),
            began_at=outage.by,
            summary=summary,
            cause=cause,
            remedies=(Remedy(verb, Target("node", outage.node, where)),),
            evidence={
                "links_lost": len(links),
                "links": outage.total,
                "downs_per_link": max(rounds, repeats),
                "restarted": outage.restarted,
            },
            harm=self._harm(outage, links, rounds) if priced else None,
        )

    def _harm(self, outage: NodeOutage, links: tuple[int, ...], rounds: int) -> TrafficEffect:
        tracked, times, lasted = self._states[outage.key], 0, self._rules.impact.retrain
        if outage.restarted and rounds and not tracked.abort_priced:
            # No restart fits in a retry budget.
            tracked.abort_priced, times, lasted = True, 1, Range.exactly(math.inf)
        elif not outage.restarted and not outage.is_down:
            times, tracked.rounds_priced = rounds - tracked.rounds_priced, rounds
        by = outage.by if outage.restarted else outage.last_active
        outages = (Outage(link, outage.after, by, times, lasted) for link in links)
        return TrafficEffect(
            links,
            since=outage.by if outage.is_down else None,
            capacity_lost=Range.exactly(outage.is_down),
            down=outage.is_down,
            outages=tuple(outages) if times else (),
        )


def _watched_until(step: Step, node: int) -> float:
    """Return when a node's return would last have been seen: when its neighbours were read."""
    wiring = step.wiring
    far = wiring.far[wiring.ports_of(node)]
    if step.readings.heard[far].max() >= step.now - step.interval:
        return step.now
    neighbours = set(wiring.node_of[far].tolist()) - {node}
    heard = (step.readings.heard[wiring.ports_of(x)].max() for x in neighbours)
    return float(max((x for x in heard if x > -math.inf), default=step.now))
