"""Detects lasting stalls, and reports each tree of them at its root."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.common.statistics import Persistence, smooth
from fabwatch.engine.detectors.congestion_tree import BUSY, Root, Traffic, classify, trace
from fabwatch.engine.ingest.readings import LOAD_SMOOTHING
from fabwatch.engine.step import Detector, Step
from fabwatch.model.estimate import Range
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, Verb, port_target
from fabwatch.model.rules import Rules
from fabwatch.model.rules.congestion import CongestionRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Bools, Floats, Indices, anywhere, largest, smallest, which
from fabwatch.util.units import HOUR, MINUTE, duration_text, plural, rounded

_SAMPLES = 3
_SLOWED = 0.75  # Of a port's load before it stalled.
_STANDS_OUT = 1.25  # Times the busy ports' median load.
_FULL_LOAD = 0.95
_MAX_BLOCKED = 0.95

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
    Root.BLIND: (
        "The stalls lead to {sender}, where the wait counter of {port} is stuck at its maximum."
    ),
    Root.UNKNOWN: (
        "The stalls lead to {receiver}, and nothing that fabwatch can see there explains them."
    ),
}
_MIN_BUSY = 16
_MAX_SAMPLED = 4096
_MIN_LOAD = 0.25  # A stalled port sends little, which must not bring its threshold to zero.
_RISES_IN, _FALLS_IN = 3 * HOUR, 20 * MINUTE  # Slowly, so that a spreading tree stands out.


class CongestionDetector(PortArrays, Detector):
    """Judges a stall in two ways, because the length of a PortXmitWait tick is uncertain.

    A stall that reads high must stand out from the other busy ports. One that reads low counts
    only if the traffic agrees: a full bottleneck, or throughput that fell when the stall began.
    """

    stall = column(np.float32, np.nan)
    load_before = column(np.float32, np.nan)
    pause_sent = column(np.float32, np.nan)
    in_tree_at = column(np.float64, -np.inf)

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._rule = rules.congestion
        self.load: Floats = np.zeros(0, np.float32)
        self._high_stall = Persistence(self._rule.hold, _SAMPLES)
        self._low_stall = Persistence(self._rule.hold, _SAMPLES)
        self._usual = UsualStall(self._rule)
        self._roots: dict[int, Counter[Root]] = {}  # Each root's classifications so far.
        self._candidate_roots: dict[int, float] = {}  # When each first looked like a root.

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._usual.sync_state(codec.within("usual"))
        self._roots = codec.value("roots", dict[int, Counter[Root]], self._roots)

    def parts(self) -> dict[str, Part]:
        return {"plain": self._high_stall, "faint": self._low_stall}

    def update(self, step: Step) -> Iterator[Finding]:
        readings, rule = step.readings, self._rule
        track = readings.counters.get("tx_stall_seconds")
        if track is None:
            return
        for part in (self, self._high_stall, self._low_stall):
            part.fit(len(step.wiring))
        self._smooth(step)
        lately_in_tree = self.in_tree_at > step.now - rule.hold - step.interval
        unusual = self.stall >= self._usual.update(
            self.stall, self.load, lately_in_tree, step.interval
        )
        is_low = unusual & (self.stall >= rule.stall / rule.tick_uncertainty)
        is_high = unusual & (self.stall >= rule.stall)
        sampled = ~np.isnan(track.delta)
        for persistence, holds in ((self._high_stall, is_high), (self._low_stall, is_low)):
            persistence.update(holds & sampled, sampled, track.span, track.at)
        unstalled = np.where(self._low_stall.credit > 0, np.nan, self.load)
        smooth(self.load_before, unstalled, np.float32(step.interval), 10 * MINUTE)

        lasting = (is_low & self._low_stall.active) | (is_high & self._high_stall.active)
        before, self._roots = self._roots, {}
        candidates, self._candidate_roots = self._candidate_roots, {}
        if not anywhere(lasting):
            return
        faulty = {
            finding.subject.name
            for finding in step.findings
            if finding.kind.traits.hurts_traffic and finding.severity is Severity.WARNING
        }
        traffic = Traffic(
            step.wiring,
            self.stall,
            self.load,
            self.pause_sent,
            stalled=is_low,
            blind=track.saturated,
            saturated=rule.saturated,
            faulty={link for link in faulty if isinstance(link, int)},
            down=step.down_log.state.down,
            roots=before,
        )
        for root, members in trace(traffic).items():
            ports = np.array(members)
            proof = ports[is_high[ports] & self._high_stall.active[ports]]
            since = self._high_stall.since[proof]
            if not proof.size:
                proof = ports[self._low_stall.active[ports] & ~is_high[ports]]
                since = self._low_stall.since[proof]
                if not proof.size or not self._traffic_agrees(root, proof):
                    continue
            if root not in before and lately_in_tree[proof].all():
                # A tree that fades, or meets a burst, briefly seems to have other roots.
                self._candidate_roots[root] = candidates.get(root, step.now)
                waited = step.now - self._candidate_roots[root]
                if waited < max(rule.hold / 2, (_SAMPLES - 1) * step.interval):
                    continue
            self.in_tree_at[ports] = step.now
            votes = self._roots[root] = before.get(root) or Counter()
            votes[classify(traffic, root)] += 1
            yield self._finding(step, root, votes.most_common(1)[0][0], ports, smallest(since))

    def _smooth(self, step: Step) -> None:
        readings = step.readings
        self.load = readings.smooth_load
        self.stall = self.stall.copy()  # Snapshots hold the old one.
        for name, average in (
            ("tx_stall_seconds", self.stall),
            ("tx_pause_seconds", self.pause_sent),
        ):
            if track := readings.counters.get(name):
                smooth(average, track.delta / track.span, track.span, LOAD_SMOOTHING)
                # A port that is blind or silent is not known to be stalled any more.
                max_age = max(self._rule.hold, _SAMPLES * step.interval)
                if step.now - smallest(track.at) > max_age or anywhere(track.saturated):
                    average[track.saturated | (step.now - track.at > max_age)] = np.nan

    def _traffic_agrees(self, root: int, stalled: Indices) -> bool:
        full = max(self._rule.saturated, min(_STANDS_OUT * self._usual.load, _FULL_LOAD))
        return bool(self.load[root] >= full) or self._slowdown(stalled) > 1 - _SLOWED

    def _slowdown(self, ports: Indices) -> float:
        ports = ports[(self.load_before[ports] > BUSY) & ~np.isnan(self.load[ports])]
        kept = self.load[ports] / self.load_before[ports]
        return max(0.0, 1 - float(np.median(kept))) if ports.size else 0.0

    def _blocked(self, ports: Indices) -> Range:
        """Estimate the true share of time stalled. The tick may be wrong in either direction."""
        rule, stall = self._rule, largest(self.stall[ports])
        low, expected, high = stall / 2, stall, stall * 1.25
        if stall > 1.05:
            low = stall / rule.tick_uncertainty
            expected, high = max(low, self._slowdown(ports)), 1
        elif stall < rule.stall:
            high = stall * rule.tick_uncertainty
            expected = min(high, max(stall, self._slowdown(ports)))
        return Range(*(min(share, _MAX_BLOCKED) for share in (low, expected, high)))

    def _finding(self, step: Step, root: int, kind: Root, ports: Indices, since: float) -> Finding:
        wiring = step.wiring
        worst = largest(self.stall[ports])
        ports = ports[self.stall[ports] >= worst / self._rule.tick_uncertainty]
        victims = ports[wiring.link_of[ports] != wiring.link_of[root]]
        # A tree slows the jobs whose hosts cannot send.
        senders = ports[wiring.on_host[ports]]
        if senders.size:
            senders = senders[self.stall[senders] >= largest(self.stall[senders]) / 2]
        links = {int(wiring.link_of[root]), *wiring.link_of[senders].tolist()}
        blocked = self._blocked(senders if senders.size else ports)
        cause, remedy = _explain(wiring, root, kind)
        return Finding(
            kind=Kind.CONGESTION,
            severity=Severity.WARNING,
            subject=step.subject(root),
            ports=wiring.ends(root),
            affected_ports=tuple(victims.tolist()),
            began_at=since,
            summary=(
                f"{wiring.link_name(root)} has stalled {plural(len(ports), 'port')} for"
                f" {duration_text(step.now - since)}, up to"
                f" {self._blocked(ports).expected:.0%} of the time"
            ),
            cause=cause,
            remedies=(remedy,),
            evidence={
                "root": kind,
                "egress": str(wiring.ports[root]),
                "root_load": rounded(float(self.load[root])),
                "worst_stall": rounded(min(worst, 1)),
                "victims": len(victims),
            },
            magnitude=worst,
            harm=TrafficEffect(tuple(sorted(links)), since, blocked=blocked),
        )


def _explain(wiring: Wiring, root: int, kind: Root) -> tuple[str, Remedy]:
    """Return the cause of a congestion tree, and its remedy."""
    egress, sender = port_target(wiring, root), Target("node", wiring.ports[root].node)
    receiver = Target("node", wiring.ports[wiring.far[root]].node)
    if wiring.peer[root] == NO_PEER:
        receiver = egress._replace(place=f"the peer of {egress.name}, which no topology names")
    place = receiver.place or receiver.name
    remedies = {
        Root.INCAST: Remedy(Verb.SPREAD_SENDERS, receiver),
        Root.HASH_COLLISION: Remedy(Verb.REBALANCE_ROUTES, sender),
        Root.OVERSUBSCRIBED: Remedy(Verb.PLACE_JOBS_CLOSER, sender),
        Root.SLOW_RECEIVER: Remedy(Verb.CHECK_PCIE, receiver),
        Root.PAUSE_STORM: Remedy(Verb.RESET_DRIVER, receiver, sender.name),
        Root.BAD_LINK: Remedy(Verb.REPAIR_LINK, egress),
        Root.BLIND: Remedy(Verb.CONFIRM_STALL, egress, place),
        Root.UNKNOWN: Remedy(Verb.CHECK_BUFFERS, receiver),
    }
    cause = _CAUSES[kind].format(port=egress.name, sender=sender.name, receiver=place)
    return cause, remedies[kind]


class UsualStall:
    """Learns how long busy ports normally wait per unit of load, in whatever tick they count."""

    def __init__(self, rule: CongestionRule) -> None:
        self._rule = rule
        self._median_and_tail: Floats | None = None
        self.load = 0.0  # The busy ports' median.

    def sync_state(self, codec: StateCodec) -> None:
        self.load = codec.value("load", float, self.load)
        known = np.zeros(0, np.float32) if self._median_and_tail is None else self._median_and_tail
        known = codec.array("median_and_tail", known)
        self._median_and_tail = known if known.size else None

    def update(self, stall: Floats, load: Floats, congested: Bools, interval: float) -> Floats:
        """Return the stall above which each port stands out."""
        some = slice(None, None, len(stall) // _MAX_SAMPLED | 1)
        busy = which((load[some] > BUSY) & ~np.isnan(stall[some]) & ~congested[some])
        if (count := len(busy)) >= _MIN_BUSY:
            loads = load[some][busy]
            waits = stall[some][busy] / loads
            loads.sort()
            waits.sort()
            self.load, now = loads.item(count // 2), waits[[count // 2, count * 99 // 100]]
            usual = now if self._median_and_tail is None else self._median_and_tail
            weight = interval / (interval + np.where(now > usual, _RISES_IN, _FALLS_IN))
            self._median_and_tail = (usual + (now - usual) * weight).astype(np.float32)
        if self._median_and_tail is None:
            return np.zeros_like(stall)
        rule, (median, tail) = self._rule, self._median_and_tail
        # A tree that predates fabwatch is itself the tail, so the threshold needs a cap.
        threshold = max(rule.times_tail * tail, rule.times_usual * median)
        threshold = min(threshold, rule.most_times_usual * median)
        thresholds: Floats = np.fmax(load, np.float32(_MIN_LOAD)) * np.float32(threshold)
        return thresholds
