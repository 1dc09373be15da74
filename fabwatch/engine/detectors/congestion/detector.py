"""Reports congestion that lasts: at its root, or once where no link is to blame."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fabwatch.engine.common.episodes import Episodes
from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.statistics import Persistence
from fabwatch.engine.detectors.congestion import findings
from fabwatch.engine.detectors.congestion.bottlenecks import FEW
from fabwatch.engine.detectors.congestion.roots import Root, Traced, Tree, trace
from fabwatch.engine.detectors.congestion.traffic import BUSY, Traffic
from fabwatch.engine.detectors.congestion.waits import SAMPLES, Waits
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import NO_PORTS, Floats, Indices, largest, smallest, union
from fabwatch.util.units import HOUR

_COUNTERS = frozenset({"tx_stall_seconds", "tx_pause_seconds"})
# The counters that show a port's congestion, the best first, and whether its peer counts them.
_EVIDENCE = (
    ("tx_stall_seconds", False),
    ("tx_pause_seconds", True),
    ("rx_pause_frames", False),
    ("tx_pause_frames", True),
    ("ecn_marks", False),
    ("ecn_marks", True),
    ("cnp_sent", True),
)
_FORGOTTEN = HOUR  # A counter that has been missing for this long gives way to the next.
_NO_SPANS: Floats = np.zeros(0, np.float32)


class CongestionDetector(Waits, Detector):
    """Traces the stalls in every step. Noise makes roots that come and go, so a root must last."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules.congestion)
        self._root_lasts = Persistence()
        self._switch_lasts = Persistence()
        self._diffuse_lasts = Persistence()
        self._storms = Episodes(lambda x: x.congestion.storm_recurs)
        self._roots: dict[int, Counter[Root]] = {}  # Each reported root's classifications so far.
        self._info_at: dict[Subject, float] = {}  # When diffuse stalls were last harmless.

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._roots = codec.value("roots", dict[int, Counter[Root]], self._roots)
        self._info_at = codec.pairs("info_at", Subject, float, self._info_at)
        roots = np.array(list(self._roots), np.intp)  # Format 1 gave credit to their victims only.
        self._root_lasts.fit(self.size)
        self._root_lasts.force(roots[self._root_lasts.credit[roots] == 0])

    def parts(self) -> dict[str, Part]:
        return {
            "plain": self._root_lasts,
            "faint": self._diffuse_lasts,
            "switches": self._switch_lasts,
            "storms": self._storms,
        }

    def update(self, step: Step) -> Iterator[Finding]:
        if not step.signals and _COUNTERS.isdisjoint(step.readings.counters):
            return
        traffic, lasts = self.measure(step), self._root_lasts
        lasts.fit(self.size)
        if traffic:
            traced, port = trace(traffic, traffic.of_ports(lasts.active_ports)), traffic.port
            loose = self._count_traced(traffic, traced)
        else:
            self.remember(step, None, NO_PORTS)
            for each in (lasts, self._switch_lasts, self._diffuse_lasts):
                self._count(step, each, NO_PORTS, _NO_SPANS)
            self._add_storms(step, NO_PORTS)
        self._roots = {root: votes for root, votes in self._roots.items() if lasts.credit[root]}

        reported: set[int] = set()
        if traffic:
            for finding in self._at_roots(traffic, traced.trees):
                reported.update(finding.ports)
                yield finding
            if loose.size and (loose := loose[self._diffuse_lasts.active[port[loose]]]).size:
                since = self._diffuse_lasts.since[port[loose]]
                has_root = bool(traced.trees) or lasts.held.size > 0
                for finding in findings.diffuse(traffic, traced, loose, since):
                    yield self._with_lasting_severity(step.now, finding, has_root)
        for root, recurs in self._storms.recurring.items():
            if root not in reported:
                yield findings.recurring_storm(step, root, recurs)

    def _count_traced(self, traffic: Traffic, traced: Traced) -> Indices:
        """Count the roots towards their holds. Return the stalled directions that have none."""
        step, port, trees = traffic.step, traffic.port, traced.trees
        roots = np.array([each.root for each in trees], np.intp)
        storms, spans = _harmful_storms(traffic, trees), _tree_spans(traffic, trees)
        loose = union(np.sort(traced.crowded), traced.diffuse[traffic.is_stalled[traced.diffuse]])
        self.remember(step, traffic, np.concatenate([roots, loose, *(x.members for x in trees)]))
        is_switch = np.array([each.is_switch for each in trees], np.bool_)
        self._count(step, self._root_lasts, port[roots[~is_switch]], spans[~is_switch], storms)
        self._count(step, self._switch_lasts, port[roots[is_switch]], spans[is_switch])
        self._count(step, self._diffuse_lasts, port[loose], _sample_spans(step, port[loose]))
        self._add_storms(step, storms)
        return loose

    def _with_lasting_severity(self, now: float, finding: Finding, has_root: bool) -> Finding:
        """A dip in traffic is no slowdown. Beside a root, these may be its untraced victims."""
        self._info_at = {x: at for x, at in self._info_at.items() if now - at < self._rule.hold}
        if has_root or finding.severity is Severity.INFO:
            self._info_at[finding.subject] = now
        is_info = finding.subject in self._info_at
        return replace(finding, severity=Severity.INFO) if is_info else finding

    def _count(
        self,
        step: Step,
        lasts: Persistence,
        ports: Indices,
        sampled: Floats,
        storms: Indices = NO_PORTS,
    ) -> None:
        """Count this step's samples towards the hold."""
        lasts.fit(self.size)
        if not ports.size and not lasts.held.size:
            return
        rule, span = step.rules.at(storms).congestion, np.full(self.size, step.interval, np.float32)
        # A missed sample leaves the last one in force, but is no more evidence.
        span[ports] = sampled = np.fmax(sampled, 0)
        span[storms] *= np.maximum(1, rule.hold / np.maximum(rule.storm_hold, 1e-3))
        is_first = lasts.credit[ports] == 0
        lasts.needs(step.rules.every.congestion.hold, SAMPLES)
        lasts.update(np.unique(ports), np.ones(self.size, np.bool_), span, step.now)
        lasts.since[ports[is_first]] = np.float64(step.now) - sampled[is_first]

    def _add_storms(self, step: Step, storms: Indices) -> None:
        self._storms.expire(step.rules, step.now, step.renewed)
        self._storms.end(lambda port: port not in storms)
        for port in storms.tolist():
            span, warned = step.readings.spacing.item(port), self._root_lasts.active.item(port)
            self._storms.add(step.rules, port, step.now, span, 1, warned)
        self._storms.excuse(step.down_log.disturbed_at)

    def _at_roots(self, traffic: Traffic, trees: list[Tree]) -> Iterator[Finding]:
        """The two directions of a link have one cause, and so do the adapters of a host."""
        order = {root: index for index, root in enumerate(self._roots)}
        causes: dict[tuple[str, int], list[Tree]] = {}
        for tree in sorted(trees, key=lambda x: order.get(traffic.port.item(x.root), len(order))):
            lasts = self._switch_lasts if tree.is_switch else self._root_lasts
            if not lasts.active[port := traffic.port.item(tree.root)]:
                continue
            self.in_tree_at[traffic.port[tree.members]] = traffic.step.now
            if not tree.is_switch and traffic.step.rules.ignores((port,)):
                continue
            if tree.is_switch:
                yield findings.at_root(traffic, [tree], lasts.since.item(port))
                continue
            votes = self._roots.setdefault(port, Counter())
            votes[tree.kind] += 1
            kind = votes.most_common(1)[0][0]
            cause: tuple[str, int] = "link", traffic.step.wiring.link_of.item(port)
            if traffic.to_host[tree.root] and kind is not Root.BAD_LINK:
                cause = kind, traffic.receiver.item(tree.root)
            causes.setdefault(cause, []).append(tree._replace(kind=kind))
        for alike in self._with_shared_causes(traffic, list(causes.values())):
            since = self._root_lasts.since[traffic.port[[each.root for each in alike]]]
            yield findings.at_root(traffic, alike, smallest(since))

    def _with_shared_causes(self, traffic: Traffic, causes: list[list[Tree]]) -> list[list[Tree]]:
        """Join the storms that many hosts began together, and the two ends of an unknown link."""
        wiring, since = traffic.step.wiring, self._root_lasts.since
        joined: list[list[Tree]] = []
        storms = sum(each[0].kind is Root.PAUSE_STORM for each in causes)

        def is_shared(one: list[Tree], other: list[Tree]) -> bool:
            ends = [one[0].root, other[0].root]
            if np.ptp(since[traffic.port[ends]]) > traffic.rule_at(ends[0]).storm_hold:
                return False
            if one[0].kind is other[0].kind is Root.PAUSE_STORM:
                return storms > FEW
            is_pair = {x.kind for x in (*one, *other)} == {Root.INCAST, Root.OVERSUBSCRIBED}
            is_pair &= len(one) == 1 and bool((wiring.peer[traffic.port[ends]] == NO_PEER).all())
            return is_pair and bool(np.ptp(traffic.load[ends]) < BUSY)

        for cause in causes:
            if (first := next((each for each in joined if is_shared(each, cause)), None)) is None:
                joined.append(cause)
            else:
                first += cause
        return joined


def _harmful_storms(traffic: Traffic, trees: list[Tree]) -> Indices:
    """An idle host that pauses as it shuts down holds no one back."""
    roots = [
        root
        for root, kind, members, _ in trees
        if kind is Root.PAUSE_STORM
        and (len(members) > 1 or traffic.job_of[traffic.receiver[root]] < len(traffic.jobs))
    ]
    return np.unique(traffic.port[roots]) if roots else NO_PORTS


def _tree_spans(traffic: Traffic, trees: list[Tree]) -> Floats:
    """A tree has a new sample if its root has, and so has one of its worst stalled ports."""
    spans = _sample_spans(traffic.step, traffic.port[[each.root for each in trees]])
    for index, (_, _, members, is_switch) in enumerate(trees):
        if members.size:
            worst = members[traffic.stall[members] >= largest(traffic.stall[members]) / 2]
            span = np.fmax.reduce(_sample_spans(traffic.step, traffic.port[worst]))
            spans[index] = span if is_switch else np.minimum(span, spans[index])
    return spans


def _sample_spans(step: Step, ports: Indices) -> Floats:
    """The seconds that this step's sample covers, of the best counter that each link has."""
    spans, counters = np.full(len(ports), np.nan, np.float32), step.readings.counters
    for name, at_far_end in reversed(_EVIDENCE if ports.size else ()):
        if track := counters.get(name):
            ends = step.wiring.far[ports] if at_far_end else ports
            span = np.where(np.isnan(track.delta[ends]), np.nan, track.span[ends])
            # A saturated counter has no samples, and the stalls behind it are the only evidence.
            span[track.saturated[ends]] = step.interval
            spans = np.where(track.at[ends] > step.now - _FORGOTTEN, span, spans)
    return spans
