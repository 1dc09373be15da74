"""The one engine behind the daemon, the demo and `analyze`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from fabwatch.engine.detectors.ber_drift import BerDriftDetector
from fabwatch.engine.detectors.congestion import CongestionDetector
from fabwatch.engine.detectors.degraded import DegradedDetector
from fabwatch.engine.detectors.flap import FlapDetector
from fabwatch.engine.detectors.imbalance import ImbalanceDetector
from fabwatch.engine.detectors.link_down import LinkDownDetector
from fabwatch.engine.detectors.link_errors import LinkErrorsDetector
from fabwatch.engine.detectors.miswired import MiswiredDetector
from fabwatch.engine.detectors.node_down import NodeDownDetector
from fabwatch.engine.detectors.optics import OpticsDetector
from fabwatch.engine.detectors.outlier import OutlierDetector
from fabwatch.engine.detectors.source_down import SourceDownDetector
from fabwatch.engine.diagnosis import diagnose
from fabwatch.engine.impact.placement import Placement
from fabwatch.engine.impact.pricing import Pricing
from fabwatch.engine.incidents import IncidentBook
from fabwatch.engine.light import Light
from fabwatch.engine.outages.ledger import Ledger
from fabwatch.engine.port_index import PortIndex
from fabwatch.engine.profiles import Profiles
from fabwatch.engine.readings import Readings
from fabwatch.engine.shared_causes import SharedCauses
from fabwatch.engine.step import Step
from fabwatch.model.arrays import Indices
from fabwatch.model.batch import Batch
from fabwatch.model.finding import Finding
from fabwatch.model.incident import Event
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.wiring import NO_PEER, Wiring


class Detector(Protocol):
    def update(self, step: Step) -> Iterable[Finding]: ...


# In the order that they run. Congestion asks which links the earlier ones found faulty.
_DETECTORS: tuple[Callable[[Rules], Detector], ...] = (
    NodeDownDetector,
    LinkDownDetector,
    FlapDetector,
    DegradedDetector,
    OpticsDetector,
    LinkErrorsDetector,
    BerDriftDetector,
    CongestionDetector,
    MiswiredDetector,
    ImbalanceDetector,
    OutlierDetector,
    SourceDownDetector,
)


class Engine:
    def __init__(self, rules: Rules, interval: float, fabric: str = "default") -> None:
        self._rules, self._interval = rules, interval
        self._index = PortIndex()
        self._readings = Readings(rules, interval)
        self._ledger = Ledger(rules, interval)
        self._placement = Placement(rules.impact, interval)
        self._detectors = [make(rules) for make in _DETECTORS]
        self._light = Light(rules.optics, interval)
        self._profiles = Profiles(rules.outlier)
        self._shared_causes = SharedCauses(rules.shared)
        self._book = IncidentBook(fabric, rules.incident)
        self._pricing = Pricing(rules)
        self._inputs = Inputs()
        self._wiring = self._index.wiring()

    def step(
        self, now: float, batches: Sequence[Batch], inputs: Inputs
    ) -> tuple[Snapshot, list[Event]]:
        """Run once an interval, with or without batches: silence raises and clears things too."""
        recabled = self._read(batches, inputs)
        wiring, readings = self._wiring, self._readings
        self._ledger.update(now, readings, recabled)
        self._placement.update(now, readings, inputs.jobs)
        self._light.update(readings, self._ledger, recabled)
        shared = readings, self._ledger, self._placement, self._light
        step = Step(now, self._interval, wiring, *shared, inputs, recabled)
        self._profiles.update(step)
        for detector in self._detectors:
            step.findings += [found for found in detector.update(step) if self._exists(now, found)]
        findings = self._shared_causes.group(step, diagnose(self._rules.optics, step))

        self._book.end_links(now, recabled.tolist())
        harms = self._book.file(now, wiring, findings)
        for part, whole in self._book.merged:
            self._pricing.merge(part, whole)
        events = self._book.settle(now, wiring, self._pricing.update(step, harms))
        for incident in self._book.expire(now):
            self._pricing.close(incident)
        snapshot = Snapshot(
            time=now,
            wiring=wiring,
            totals={name: track.total for name, track in readings.counters.items()},
            gauges=readings.current_gauges(now),
            profiles=self._profiles.published,
            incidents=self._book.unresolved,
            resolved=self._book.resolved,
            jobs=self._pricing.job_costs(now),
            gpu_hours_lost=self._pricing.gpu_hours_lost,
            sources=inputs.sources,
        )
        return snapshot, events

    def _read(self, batches: Sequence[Batch], inputs: Inputs) -> Indices:
        """Take in the batches and any new cabling, and return the ports that were recabled."""
        index = self._index
        # Batches come first, so that a large source's ports get consecutive indices.
        selected = [(batch, index.select(batch)) for batch in batches]
        for batch in batches:
            if batch.topology:
                index.learn_cabling(batch.source.name, batch.topology)
        index.learn_plan(inputs.plan)
        if inputs.jobs and inputs.jobs is not self._inputs.jobs:
            index.learn_hosts(node for job in inputs.jobs for node in job.nodes)
        before, self._wiring, self._inputs = self._wiring, index.wiring(), inputs
        self._readings.take(self._wiring, selected)
        return _recabled(before, self._wiring)

    def _exists(self, now: float, finding: Finding) -> bool:
        """A link that was replaced, or that no source mentions any more, can never recover."""
        if finding.subject.type != "link":
            return True
        oldest = now - self._rules.incident.forget_after
        return any(
            self._wiring.current[port] and self._readings.last_seen(port) > oldest
            for port in finding.ports
        )


def _recabled(before: Wiring, after: Wiring) -> Indices:
    if before is after:
        return np.zeros(0, np.intp)
    return np.flatnonzero((before.peer != NO_PEER) & (before.peer != after.peer[: len(before)]))
