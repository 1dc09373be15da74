"""The one engine behind the daemon, the demo and `analyze`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from fabwatch.engine.controls.maintenance import Maintenance
from fabwatch.engine.controls.repairs import Repairs
from fabwatch.engine.controls.silences import Silences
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
from fabwatch.engine.detectors.own_trouble import OwnTroubleDetector
from fabwatch.engine.detectors.source_down import SourceDownDetector
from fabwatch.engine.diagnosis import diagnose
from fabwatch.engine.hardware import fitted
from fabwatch.engine.impact.advice import Advice
from fabwatch.engine.impact.journal import Journal
from fabwatch.engine.impact.placement import Placement
from fabwatch.engine.impact.pricing import Pricing
from fabwatch.engine.incidents import IncidentBook
from fabwatch.engine.light import RX, Light
from fabwatch.engine.outages.ledger import Ledger
from fabwatch.engine.port_arrays import arrays_within
from fabwatch.engine.port_index import PortIndex
from fabwatch.engine.profiles import Profiles
from fabwatch.engine.readings import Readings
from fabwatch.engine.shared_causes import SharedCauses
from fabwatch.engine.step import Step
from fabwatch.engine.tally import Tallies
from fabwatch.model.arrays import Indices, which
from fabwatch.model.batch import Batch
from fabwatch.model.finding import Finding, Subject
from fabwatch.model.incident import Event, EventType, Incident
from fabwatch.model.keeper import Keeper
from fabwatch.model.routes import Routes
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.units import HOUR
from fabwatch.model.wiring import NO_PEER, Wiring


class Detector(Protocol):
    def update(self, step: Step) -> Iterable[Finding]: ...


# In the order that they run. Congestion asks which links the earlier ones found faulty.
_DETECTORS: dict[str, Callable[[Rules], Detector]] = {
    "node_down": NodeDownDetector,
    "link_down": LinkDownDetector,
    "flap": FlapDetector,
    "degraded": DegradedDetector,
    "optics": OpticsDetector,
    "link_errors": LinkErrorsDetector,
    "ber_drift": BerDriftDetector,
    "congestion": CongestionDetector,
    "miswired": MiswiredDetector,
    "imbalance": ImbalanceDetector,
    "outlier": OutlierDetector,
    "source_down": SourceDownDetector,
    "own_trouble": OwnTroubleDetector,
}


class Engine:
    """`reuse_indices` is for a caller that runs for months and keeps no old snapshot's indices."""

    def __init__(
        self,
        rules: Rules,
        interval: float,
        fabric: str = "default",
        reuse_indices: bool = False,
        **more: Detector,
    ) -> None:
        self._rules, self._interval, self._reuse_indices = rules, interval, reuse_indices
        self._index = PortIndex()
        self._readings = Readings(rules, interval)
        self._ledger = Ledger(rules, interval)
        self._wiring = self._index.wiring()
        self._placement = Placement(rules, interval, self._wiring)
        self._detectors = {name: make(rules) for name, make in _DETECTORS.items()} | more
        self._light = Light(rules.optics, interval)
        self._profiles = Profiles(rules.outlier)
        self._shared_causes = SharedCauses(rules.shared)
        self._book = IncidentBook(fabric, rules.incident)
        self._pricing = Pricing(rules)
        self._advice, self._journal = Advice(rules), Journal(rules)
        self._silences, self._maintenance = Silences(), Maintenance(rules)
        self._repairs, self._tallies = Repairs(rules), Tallies()
        self._inputs = Inputs()
        self._tidied_at: float | None = None
        self._routes: Routes | None = None

    def keep(self, keeper: Keeper) -> None:
        """Everything but the incidents, which are stored as they change and given to `adopt`."""
        parts = {
            "ports": self._index,
            "readings": self._readings,
            "ledger": self._ledger,
            "placement": self._placement,
            "light": self._light,
            "profiles": self._profiles,
            "shared_causes": self._shared_causes,
            "incidents": self._book,
            "pricing": self._pricing,
            "journal": self._journal,
            "maintenance": self._maintenance,
            "repairs": self._repairs,
            "tallies": self._tallies,
            **self._detectors,
        }
        for name, part in parts.items():
            if hasattr(part, "keep"):
                part.keep(keeper.within(name))
        if keeper.loading:
            self._wiring = self._readings.wiring = self._index.wiring()

    def adopt(self, now: float, incidents: Sequence[Incident], last_id: int = 0) -> None:
        """They may be newer than the rest of its state, and know of ports that it does not."""
        adopted = [_reindexed(self._index, each) for each in incidents]
        self._book.adopt(now, self._index.wiring(), adopted, last_id)
        for incident in adopted:
            self._pricing.adopt(incident)

    def step(
        self, now: float, batches: Sequence[Batch], inputs: Inputs
    ) -> tuple[Snapshot, list[Event]]:
        """Run once an interval, with or without batches: silence raises and clears things too."""
        step = self._observe(now, batches, inputs)
        wiring, readings = self._wiring, self._readings
        self._book.end_links(now, step.recabled.tolist())
        claims = self._book.file(now, wiring, self._find(step))
        for part, whole in self._book.merged:
            self._pricing.merge(part, whole)
        events = self._book.settle(step, self._silences, self._pricing.update(step, claims))
        unresolved = self._book.unresolved
        ended = [event.incident for event in events if event.type is EventType.RESOLVED]
        self._journal.update(step, self._pricing, (*unresolved, *ended))
        self._tallies.update(step, self._pricing, self._maintenance.until)
        for incident in self._book.expire(now):
            self._pricing.close(incident)
        congestion, ber_drift = self._detectors["congestion"], self._detectors["ber_drift"]
        assert isinstance(congestion, CongestionDetector)
        assert isinstance(ber_drift, BerDriftDetector)
        snapshot = Snapshot(
            time=now,
            wiring=wiring,
            details=readings.inventory.details,
            totals={name: track.total for name, track in readings.counters.items()},
            gauges=readings.current_gauges(now),
            load=readings.smooth_load,
            stall=congestion.stall if congestion.size == len(wiring) else None,
            log_ber_baseline=ber_drift.baseline,
            rx_dbm_baseline=self._light.levels[RX].baseline if RX in self._light.levels else None,
            profiles=self._profiles.published,
            incidents=unresolved,
            resolved=self._book.resolved,
            working_gbps=readings.working_gbps,
            down_links=tuple(self._ledger.state.down),
            unseen_host_ports=step.unseen_host_ports,
            schedule=inputs.jobs,
            jobs=self._journal.runs,
            finished_jobs=self._journal.finished,
            impact=self._pricing.cluster,
            tally=self._tallies.tally,
            bounces=tuple(loss.as_bounce(wiring) for loss in self._ledger.judged),
            window_reports=tuple(self._maintenance.reports),
            silences=inputs.silences,
            sources=inputs.sources,
            inactive_links=tuple(self._ledger.state.inactive),
        )
        return snapshot, events

    def _observe(self, now: float, batches: Sequence[Batch], inputs: Inputs) -> Step:
        self._silences.update(now, self._wiring, inputs.silences)
        self._maintenance.begin(self._readings, self._silences)
        vacated = self._tidy(now)
        recabled = self._read(batches, inputs)
        if vacated.size:
            recabled = np.union1d(recabled, vacated)
        wiring, readings = self._wiring, self._readings
        self._silences.update(now, wiring, inputs.silences)
        self._maintenance.update(now, readings, self._silences)
        renewed = recabled
        if touched := [*readings.inventory.swapped, *self._obey(now, inputs)]:
            renewed = np.unique(np.concatenate([recabled, touched, wiring.far[touched]]))
        self._ledger.update(now, readings, recabled, renewed, self._maintenance.until)
        self._placement.update(now, readings, inputs.jobs, self._routes or inputs.routes)
        self._light.update(readings, self._ledger, renewed)
        shared = readings, self._ledger, self._placement, self._light
        step = Step(now, self._interval, wiring, *shared, inputs, recabled, renewed)
        self._profiles.update(step)
        return step

    def _tidy(self, now: float) -> Indices:
        """Return the indices whose ports are forgotten."""
        vacated: Indices = np.zeros(0, np.intp)
        self._tidied_at = self._tidied_at or now
        if now - self._tidied_at >= HOUR:  # Not at the start, before the sources have answered.
            self._tidied_at, oldest = now, now - self._rules.incident.forget_after
            self._index.retire(now, self._readings.unseen_since(oldest))
            if self._reuse_indices and (vacated := self._index.vacate(now, self._named())).size:
                for arrays in arrays_within(self):
                    arrays.erase(vacated)
        return vacated

    def _named(self) -> Iterator[int]:
        yield from self._maintenance.compared_ports()
        for incident in (*self._book.unresolved, *self._book.resolved):
            for finding in incident.findings:
                yield from (*finding.ports, *finding.affected_ports)

    def _obey(self, now: float, inputs: Inputs) -> list[int]:
        """Return the ports that were repaired."""
        repaired: list[int] = []
        for command in inputs.commands:
            if (incident := self._book.obey(command)) and command.verb == "repaired":
                self._repairs.begin(incident, self._light)
                repaired += incident.lead.ports
        if repaired:
            settled = now + max(self._rules.repair.settle, 2 * self._interval)
            self._maintenance.excuse(np.array(repaired, np.intp), settled)
        return repaired

    def _find(self, step: Step) -> list[Finding]:
        now = step.now
        for detector in self._detectors.values():
            step.findings += [found for found in detector.update(step) if self._exists(now, found)]
        found = (fitted(step, each) for each in diagnose(self._rules.optics, step))
        sifted = self._maintenance.sift(now, found, self._is_open)
        findings = self._repairs.judge(step, self._shared_causes.group(step, sifted))
        for incident, verdict in self._repairs.verdicts.items():
            self._book.judge_repair(incident, verdict)
        return self._advice.add_to(step, findings)

    def _is_open(self, subject: Subject) -> bool:
        return self._book.is_open(self._shared_causes.group_of(subject))

    def _read(self, batches: Sequence[Batch], inputs: Inputs) -> Indices:
        """Take in the batches and any new cabling, and return the ports that were recabled."""
        index = self._index
        # Batches come first, so that a large source's ports get consecutive indices.
        selected = [(batch, index.select(batch)) for batch in batches]
        for batch in batches:
            self._routes = batch.routes or self._routes
            if batch.topology:
                index.learn_cabling(batch.source.name, batch.topology, self._ledger.state.down)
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
            self._wiring.current[port] and self._readings.seen_since(port, oldest)
            for port in finding.ports
        )


def _reindexed(index: PortIndex, incident: Incident) -> Incident:
    ports = tuple(map(index.find, incident.ports))
    subject = incident.lead.subject
    subject = Subject("link", min(ports[:2])) if subject.type == "link" else subject
    lead, *others = (
        replace(each, subject=subject, ports=ports, affected_ports=()) for each in incident.findings
    )
    lead = replace(lead, affected_ports=tuple(map(index.find, incident.affected_ports)))
    return replace(incident, findings=(lead, *others))


def _recabled(before: Wiring, after: Wiring) -> Indices:
    if before is after:
        return np.zeros(0, np.intp)
    return which((before.peer != NO_PEER) & (before.peer != after.peer[: len(before)]))
