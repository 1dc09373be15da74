"""Reports congestion that lasts: at its root, or once where no link is to blame."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from fabwatch.engine.common.episodes import Episodes
from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.statistics import Persistence
from fabwatch.engine.detectors.congestion import findings
from fabwatch.engine.detectors.congestion.roots import Root, Traced, Tree, trace
from fabwatch.engine.detectors.congestion.traffic import Traffic
from fabwatch.engine.detectors.congestion.waits import SAMPLES, Waits
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Indices, largest, smallest, which

_COUNTERS = frozenset({"tx_stall_seconds", "tx_pause_seconds"})
_NONE: Indices = np.zeros(0, np.intp)


class CongestionDetector(Waits, Detector):
    """Traces the stalls in every step. Noise makes roots that come and go, so a root must last."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules.congestion)
        self._root_lasts = Persistence(self._rule.hold, SAMPLES)
        self._diffuse_lasts = Persistence(self._rule.hold, SAMPLES)
        self._storms = Episodes(self._rule.storm_recurs)
        self._roots: dict[int, Counter[Root]] = {}  # Each reported root's classifications so far.

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._roots = codec.value("roots", dict[int, Counter[Root]], self._roots)
        roots = np.array(list(self._roots), np.intp)  # Format 1 gave credit to their victims only.
        self._root_lasts.fit(self.size)
        self._root_lasts.force(roots[self._root_lasts.credit[roots] == 0])

    def parts(self) -> dict[str, Part]:
        return {"plain": self._root_lasts, "faint": self._diffuse_lasts, "storms": self._storms}

    def update(self, step: Step) -> Iterator[Finding]:
        if not step.signals and _COUNTERS.isdisjoint(step.readings.counters):
            return
        traffic, lasts = self.measure(step), self._root_lasts
        lasts.fit(self.size)
        traced = trace(traffic, lasts.active) if traffic else Traced([], _NONE, _NONE)
        port = traffic.port if traffic else _NONE
        roots = np.array([each.root for each in traced.trees], np.intp)
        storms = np.unique(port[[x.root for x in traced.trees if x.kind is Root.PAUSE_STORM]])
        loose = traced.diffuse[traffic.is_stalled[traced.diffuse]] if traffic else _NONE
        loose = np.union1d(loose, traced.crowded)
        congested = np.concatenate([which(traffic.waiting), roots, loose]) if traffic else _NONE
        self.remember_loads(step, congested)
        self._count(step, lasts, port[roots], storms)
        self._count(step, self._diffuse_lasts, port[loose], _NONE)
        self._add_storms(step, storms)
        self._roots = {root: votes for root, votes in self._roots.items() if lasts.credit[root]}

        reported: set[int] = set()
        if traffic:
            for finding in self._at_roots(traffic, traced.trees):
                reported.update(finding.ports)
                yield finding
            if (loose := loose[self._diffuse_lasts.active[port[loose]]]).size:
                since = self._diffuse_lasts.since[port[loose]]
                yield from findings.diffuse(traffic, traced, loose, since)
        for root, recurs in self._storms.recurring.items():
            if root not in reported:
                yield findings.recurring_storm(step, root, recurs)

    def _count(self, step: Step, lasts: Persistence, ports: Indices, storms: Indices) -> None:
        """Count this step towards the hold, which is never less than three of a port's samples."""
        if not ports.size and largest(lasts.credit) <= 0:
            return
        rule, holds = self._rule, np.zeros(self.size, np.bool_)
        holds[ports] = True
        hold = np.full(self.size, rule.hold, np.float32)
        hold[storms] = min(rule.hold, rule.storm_hold)
        spacing = np.maximum(step.readings.spacing, step.readings.spacing[step.wiring.far])
        span = np.float32(step.interval * max(rule.hold, 1e-3)) / np.maximum(
            hold, SAMPLES * spacing
        )
        began = ports[lasts.credit[ports] == 0] if lasts.size == self.size else ports
        lasts.update(holds, np.ones_like(holds), span, step.now)
        lasts.since[began] = step.now - spacing[began]

    def _add_storms(self, step: Step, storms: Indices) -> None:
        def is_over(ports: Indices) -> Bools:
            return ~np.isin(ports, storms)

        self._storms.expire(step.now, step.renewed)
        self._storms.end(is_over)
        if storms.size:
            at, span = np.full(len(storms), step.now), step.readings.spacing[storms]
            self._storms.add(storms, at, span, np.ones_like(span), self._root_lasts.active[storms])
        self._storms.excuse(step.down_log.disturbed_at)

    def _at_roots(self, traffic: Traffic, trees: list[Tree]) -> Iterator[Finding]:
        """The two directions of a link have one cause, and so do the adapters of a host."""
        lasts, wiring = self._root_lasts, traffic.step.wiring
        order = {root: index for index, root in enumerate(self._roots)}
        causes: dict[tuple[str, int], list[Tree]] = {}
        for tree in sorted(trees, key=lambda x: order.get(traffic.port.item(x.root), len(order))):
            if not lasts.active[port := traffic.port.item(tree.root)]:
                continue
            self.in_tree_at[traffic.port[tree.members]] = traffic.step.now
            votes = self._roots.setdefault(port, Counter())
            cause = "link", wiring.link_of.item(port)
            if tree.is_switch:
                cause = "switch", port
            else:
                votes[tree.kind] += 1
                tree = tree._replace(kind=votes.most_common(1)[0][0])
                if traffic.to_host[tree.root] and tree.kind is not Root.BAD_LINK:
                    cause = tree.kind, traffic.receiver.item(tree.root)
            causes.setdefault(cause, []).append(tree)
        for alike in causes.values():
            since = lasts.since[traffic.port[[each.root for each in alike]]]
            yield findings.at_root(traffic, alike, smallest(since))
