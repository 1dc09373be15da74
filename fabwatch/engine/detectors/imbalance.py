"""Detects parallel links that carry very unequal load, or none."""

from collections.abc import Iterator

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.statistics import Persistence
from fabwatch.engine.detectors.load_samples import LoadSamples
from fabwatch.engine.detectors.unused_links import UnusedLinks
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Remedy, Target, Verb
from fabwatch.model.rules import Rules
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import NO_PORTS, Bools, Doubles, Indices, which
from fabwatch.util.identity import IdentityWatcher
from fabwatch.util.units import plural, rounded

_SAMPLES = 3
_CLEAR_SHARE = 0.75


class ImbalanceDetector(Detector):
    def __init__(self, rules: Rules, samples: LoadSamples) -> None:
        self._uneven, self._unused, self._samples = Persistence(), UnusedLinks(rules), samples
        self._found: list[Finding] = []
        self._cabling, self._bundle = IdentityWatcher(), NO_PORTS
        self._sizes = self._bundle  # By bundle.

    def parts(self) -> dict[str, Part]:
        return {"uneven": self._uneven, "links": self._unused}

    def update(self, step: Step) -> list[Finding]:
        if self._samples.take(step):
            if self._cabling.changed(step.wiring):
                self._bundle = _bundles(step.wiring)
                self._sizes = np.bincount(self._bundle)
            unused = self._unused.update(step, self._samples, self._bundle)
            self._found = [
                *self._unused.findings(step, self._bundle),
                *self._uneven_links(step, unused),
            ]
        else:
            age = step.now - self._samples.taken_at - step.interval
            self._found = [
                x for x in self._found if age <= step.rules.of(x.ports[0]).imbalance.hold
            ]
        return self._found

    def _uneven_links(self, step: Step, unused: Bools) -> Iterator[Finding]:
        wiring, rule, readings = step.wiring, step.rules.every.imbalance, step.readings
        bundle, judged = self._bundle, self._samples.fresh
        usable = (bundle > 0) & (readings.smooth_load >= 0) & readings.not_down & ~unused
        usable[list(readings.isolated)] = False
        load = np.fmax(readings.smooth_load, 0) * usable
        totals = np.bincount(bundle, load, len(self._sizes))
        others = self._sizes - 1 - np.bincount(bundle[~usable], minlength=len(totals))

        def ratios(ports: Indices) -> Doubles:
            """Return each load over the mean of its parallel links."""
            own, count = load[ports], others[bundle[ports]]
            mean = (totals[bundle[ports]] - own) / np.maximum(count, 1)
            counts = (count > 0) & (own >= step.rules.at(ports).imbalance.least_load)
            times: Doubles = own / np.maximum(mean, 1e-6) * counts
            return times

        def is_over(ports: Indices, share: float) -> Bools:
            return ratios(ports) >= share * step.rules.at(ports).imbalance.ratio

        # The least load that has the ratio, in each bundle, rules out most ports in one pass.
        ratio = 0.99 * min(each.imbalance.ratio for each in step.rules.classes)
        least = (ratio * totals / (np.maximum(others, 1) + ratio)).astype(np.float32)
        if (hot := which(judged & (load > least.take(bundle)))).size:
            hot = hot[is_over(hot, 1)]
        self._uneven.needs(rule.hold, _SAMPLES).update(
            hot,
            judged,
            self._samples.spans,
            step.now,
            lambda x: judged[x] & ~is_over(x, _CLEAR_SHARE),
        )
        if not (ports := self._uneven.active_ports).size:
            return
        ports = step.rules.watched(ports[is_over(ports, _CLEAR_SHARE)])
        earliest_last = ports[np.argsort(-self._uneven.since[ports], kind="stable")].tolist()
        hottest = {int(bundle[port]): port for port in earliest_last}.values()
        for port in {int(wiring.link_of[port]): port for port in hottest}.values():
            sender, count = wiring.ports[port], others.item(bundle[port])
            mean = (totals[bundle[port]] - load[port]) / count
            yield Finding(
                kind=Kind.IMBALANCE,
                severity=Severity.INFO,
                subject=step.subject(port),
                ports=wiring.ends(port),
                began_at=float(self._uneven.since[port]),
                summary=(
                    f"{wiring.link_name(port)} carries {load[port]:.0%} of its rate, against"
                    f" {mean:.0%} on {plural(count, 'parallel link')}"
                ),
                cause=f"{sender.node} is spreading its flows unevenly.",
                remedies=(Remedy(Verb.CHECK_ROUTING, Target("node", sender.node)),),
                magnitude=float(load[port] - mean),
                evidence={
                    "egress": str(sender),
                    "load": rounded(float(load[port])),
                    "parallel_load": rounded(float(mean)),
                },
            )


def _bundles(wiring: Wiring) -> Indices:
    """Number each port's bundle from 1: a switch's uplinks, or its links to one other switch."""
    trunk = (wiring.peer != NO_PEER) & ~wiring.on_host & ~wiring.on_host[wiring.far]
    towards = np.where(wiring.climb > 0, len(wiring.nodes), wiring.node_of[wiring.far])
    keys = np.where(trunk, wiring.node_of * (len(wiring.nodes) + 1) + towards, -1)
    return np.unique(np.append(keys, -1), return_inverse=True)[1][:-1]
