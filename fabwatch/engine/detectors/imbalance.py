"""Parallel links that carry very unequal load."""

from collections.abc import Iterator

import numpy as np

from fabwatch.engine.port_arrays import PortArrays, column
from fabwatch.engine.statistics import Persistence, smooth
from fabwatch.engine.step import Step
from fabwatch.model.arrays import Indices
from fabwatch.model.finding import Finding, Kind, Severity
from fabwatch.model.rules import Rules
from fabwatch.model.units import MINUTE, plural, rounded
from fabwatch.model.wiring import NO_PEER, Wiring

_SAMPLES = 3
_SMOOTHING = 0.5 * MINUTE
_CLEAR_SHARE = 0.75


class ImbalanceDetector(PortArrays):
    load = column(np.float32, np.nan)

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._rule = rules.imbalance
        self._uneven = Persistence(self._rule.hold, _SAMPLES)
        self._bundled: tuple[Wiring, Indices] | None = None

    def update(self, step: Step) -> Iterator[Finding]:
        wiring, rule, sample = step.wiring, self._rule, step.readings.load
        self.fit(len(wiring))
        if not self._bundled or self._bundled[0] is not wiring:
            self._bundled = wiring, _bundles(wiring)
        bundle = self._bundled[1]
        span = np.full(self.size, step.interval, np.float32)
        smooth(self.load, sample, span, _SMOOTHING)

        usable = (bundle > 0) & ~np.isnan(self.load) & (step.readings.latest("up") != 0)
        load = np.where(usable, self.load, 0)
        others = np.bincount(bundle, usable)[bundle] - 1
        mean = (np.bincount(bundle, load)[bundle] - load) / np.maximum(others, 1)
        ratio = np.where((others > 0) & (load >= rule.least_load), load / np.maximum(mean, 1e-6), 0)
        self._uneven.fit(self.size)
        judged = ~np.isnan(sample)
        holds = judged & (ratio >= rule.ratio)
        fails = judged & (ratio < np.where(self._uneven.active, _CLEAR_SHARE, 1) * rule.ratio)
        self._uneven.update(holds, fails, span, np.full(self.size, step.now))

        ports = np.flatnonzero(self._uneven.active & (ratio >= _CLEAR_SHARE * rule.ratio))
        earliest_last = ports[np.argsort(-self._uneven.since[ports], kind="stable")].tolist()
        hottest = {int(bundle[port]): port for port in earliest_last}.values()
        for port in {int(wiring.link_of[port]): port for port in hottest}.values():
            sender = wiring.ports[port]
            yield Finding(
                kind=Kind.IMBALANCE,
                severity=Severity.INFO,
                subject=step.subject(port),
                ports=wiring.ends(port),
                began_at=float(self._uneven.since[port]),
                summary=(
                    f"{wiring.link_name(port)} carries {load[port]:.0%} of its rate, against"
                    f" {mean[port]:.0%} on {plural(int(others[port]), 'parallel link')}"
                ),
                cause=f"{sender.node} is spreading its flows unevenly.",
                action=f"None while nothing stalls. Check the hashing or routing of {sender.node}.",
                magnitude=float(load[port] - mean[port]),
                evidence={
                    "egress": str(sender),
                    "load": rounded(float(load[port])),
                    "parallel_load": rounded(float(mean[port])),
                },
            )


def _bundles(wiring: Wiring) -> Indices:
    """By port, from 1: all of a switch's uplinks, or else its links to one other switch."""
    trunk = (wiring.peer != NO_PEER) & ~wiring.on_host & ~wiring.on_host[wiring.far]
    towards = np.where(wiring.climb > 0, len(wiring.nodes), wiring.node_of[wiring.far])
    keys = np.where(trunk, wiring.node_of * (len(wiring.nodes) + 1) + towards, -1)
    return np.unique(np.append(keys, -1), return_inverse=True)[1][:-1]
