"""The one engine behind the daemon, the demo and `analyze`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from fabwatch.engine.common.failures import StageFailures
from fabwatch.engine.common.port_arrays import arrays_within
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
from fabwatch.engine.detectors.self_health import SelfHealthDetector
from fabwatch.engine.detectors.source_down import SourceDownDetector
from fabwatch.engine.detectors.subnet_manager import SubnetManagerDetector, with_stuck_links
from fabwatch.engine.detectors.vanished import VanishedDetector
from fabwatch.engine.impact.advice import Advice, with_unknown_effect
from fabwatch.engine.impact.job_timeline import JobTimeline
from fabwatch.engine.impact.placement import Placement
from fabwatch.engine.impact.pricing import Pricing
from fabwatch.engine.impact.totals import RunningTotals
from fabwatch.engine.incidents.diagnosis import diagnose
from fabwatch.engine.incidents.grouping import SharedCauses
from fabwatch.engine.incidents.hardware import tailor_to_link_type
from fabwatch.engine.incidents.incident_log import IncidentLog
from fabwatch.engine.incidents.maintenance import Maintenance
from fabwatch.engine.incidents.repair_trials import RepairTrials
from fabwatch.engine.incidents.silences import Silences
from fabwatch.engine.incidents.tracker import IncidentTracker
from fabwatch.engine.ingest.link_downs.log import LinkDownLog
from fabwatch.engine.ingest.optical_levels import RX, OpticalLevels
from fabwatch.engine.ingest.outlier_features import OutlierFeatures
from fabwatch.engine.ingest.port_index import PortIndex, Selection
from fabwatch.engine.ingest.readings import Readings
from fabwatch.engine.step import Step
from fabwatch.model.batch import Batch
from fabwatch.model.finding import CostInput, Finding, Subject
from fabwatch.model.incident import Event, EventType, Impact, Incident
from fabwatch.model.routes import Routes
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Indices, which
from fabwatch.util.units import HOUR


class Detector(Protocol):
    def update(self, step: Step) -> Iterable[Finding]: ...


# In the order that they run. Congestion asks which links the earlier ones found faulty.
_DETECTORS: dict[str, Callable[[Rules], Detector]] = {
    "node_down": NodeDownDetector,
    "link_down": LinkDownDetector,
    "vanished": VanishedDetector,
    "subnet_manager": SubnetManagerDetector,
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
    "own_trouble": SelfHealthDetector,
}


class Engine:
    """`reuse_indices` is for a caller that runs for months and keeps no old snapshot's indices.

    With `on_failure`, a part that raises stops nothing else. It is called with the part's name,
    while the exception is being handled.
    """

    def __init__(
        self,
        rules: Rules,
        interval: float,
        fabric: str = "default",
        reuse_indices: bool = False,
        on_failure: Callable[[str], None] | None = None,
        **more: Detector,
    ) -> None:
        self._rules, self._interval, self._reuse_indices = rules, interval, reuse_indices
        self._index = PortIndex()
        self._readings = Readings(rules, interval)
        self._down_log = LinkDownLog(rules, interval)
        self._wiring = self._index.wiring()
        self._placement = Placement(rules, interval, self._wiring)
        self._detectors = {name: make(rules) for name, make in _DETECTORS.items()} | more
        self._light = OpticalLevels(rules.optics, interval)
        self._profiles = OutlierFeatures(rules.outlier)
        self._shared_causes = SharedCauses(rules)
        self._tracker = IncidentTracker(fabric, rules.incident)
        self._log = IncidentLog()
        self._pricing = Pricing(rules)
        self._advice, self._job_timeline = Advice(rules), JobTimeline(rules)
        self._silences, self._maintenance = Silences(), Maintenance(rules, interval)
        self._repairs = RepairTrials(rules, interval, self._tracker, self._maintenance)
        self._totals = RunningTotals()
        self._inputs, self._failures = Inputs(), StageFailures(on_failure)
        self._tidied_at: float | None = None
        self._routes: Routes | None = None

    def sync_state(self, codec: StateCodec) -> None:
        """Save or load all state but the incidents, which `restore_incidents` takes."""
        parts = {
            "ports": self._index,
            "readings": self._readings,
            "ledger": self._down_log,
            "placement": self._placement,
            "light": self._light,
            "profiles": self._profiles,
            "shared_causes": self._shared_causes,
            "incidents": self._tracker,
            "pricing": self._pricing,
            "journal": self._job_timeline,
            "maintenance": self._maintenance,
            "repairs": self._repairs,
            "tallies": self._totals,
            "failures": self._failures,
            **self._detectors,
        }
        for name, part in parts.items():
            if hasattr(part, "sync_state"):
                part.sync_state(codec.within(name))
        if codec.loading:
            self._wiring = self._readings.wiring = self._index.wiring()

    def restore_incidents(
        self, now: float, incidents: Sequence[Incident], last_id: int = 0
    ) -> None:
        """They may be newer than the rest of its state, and know of ports that it does not."""
        adopted = [_reindexed(self._index, each) for each in incidents]
        self._tracker.restore_incidents(now, self._index.wiring(), adopted, last_id)
        self._log.restore(adopted)
        for incident in adopted:
            self._pricing.restore_incidents(incident)

    def step(
        self, now: float, batches: Sequence[Batch], inputs: Inputs
    ) -> tuple[Snapshot, list[Event]]:
        """Run once an interval, with or without batches: silence raises and clears things too."""
        step = self._observe(now, batches, inputs)
        wiring, readings = self._wiring, self._readings
        self._tracker.end_links(now, step.recabled.tolist())
        claims = self._tracker.assign_findings(now, wiring, self._find(step))
        run = partial(self._failures.run, now)
        managers = self._detectors["subnet_manager"]
        assert isinstance(managers, SubnetManagerDetector)
        advise = partial(self._advice.add_to, step, managers.subnets)
        run("advice", partial(self._tracker.revise, advise))
        if "advice" in step.failures:
            self._tracker.revise(with_unknown_effect)
        if (impacts := run("pricing", partial(self._price, step, claims))) is None:
            known = {each.id: each.impact for each in self._tracker.unresolved}
            impacts = {each: known.get(each, Impact(priced=False)) for each in claims}
        events = self._tracker.update_states(step, self._silences, impacts)
        unresolved = self._tracker.unresolved
        ended = [event.incident for event in events if event.type is EventType.RESOLVED]
        priced = step, self._pricing, self._maintenance.until
        run("jobs", partial(self._job_timeline.update, *priced, (*unresolved, *ended)))
        run("totals", partial(self._totals.update, *priced))
        entries = self._log.update(now, events, unresolved)
        self._log.forget(expired := self._tracker.expire(now))
        for incident in expired:
            run("closing of costs", partial(self._pricing.close, incident))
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
            resolved=self._tracker.resolved,
            working_gbps=readings.working_gbps,
            down_links=tuple(x for x in self._down_log.state.down if not readings.ignored[x]),
            unseen_host_ports=step.unseen_host_ports,
            unseen_ports=step.unseen_ports,
            silent_ports=readings.silent_ports(step.now),
            schedule=inputs.jobs,
            jobs=self._job_timeline.runs,
            finished_jobs=self._job_timeline.finished,
            impact=self._pricing.cluster,
            tally=self._totals.tally,
            bounces=tuple(loss.as_bounce(wiring) for loss in self._down_log.judged),
            window_reports=tuple(self._maintenance.reports),
            silences=inputs.silences,
            sources=inputs.sources,
            inactive_links=tuple(
                x for x in self._down_log.state.inactive if not readings.ignored[x]
            ),
            failed_parts=tuple(step.failures),
            jobs_stale=inputs.jobs_stale,
            subnets=managers.subnets,
            log_entries=tuple(entries),
            totals_behind={
                name: ports
                for name, track in readings.counters.items()
                if (ports := track.behind()) is not None
            },
        )
        return snapshot, events

    def _price(self, step: Step, claims: Mapping[int, CostInput]) -> dict[int, Impact]:
        for part, whole in self._tracker.merged:
            self._pricing.merge(part, whole)
        return self._pricing.update(step, claims)

    def _observe(self, now: float, batches: Sequence[Batch], inputs: Inputs) -> Step:
        self._silences.update(now, self._wiring, inputs.silences)
        self._maintenance.begin(self._readings, self._silences)
        vacated = self._expire_ports(now)
        # Batches come first, so that a large source's ports get consecutive indices.
        selected = [(batch, self._index.select(batch)) for batch in batches]
        recabled = self._read(selected, inputs)
        if vacated.size:
            recabled = np.union1d(recabled, vacated)
        wiring, readings = self._wiring, self._readings
        self._silences.update(now, wiring, inputs.silences)
        self._maintenance.update(now, readings, self._silences)
        repaired, proven = self._repairs.apply(now, inputs.commands, readings, self._light)
        renewed = _with_links(wiring, recabled, [*readings.inventory.swapped, *repaired, *proven])
        relearnt = _with_links(wiring, recabled, [*readings.inventory.swapped, *proven])
        self._down_log.update(now, readings, recabled, renewed, self._maintenance.until)
        run, routes = partial(self._failures.run, now), self._routes or inputs.routes
        run("placement", partial(self._placement.update, now, readings, inputs.jobs, routes))
        run("light", partial(self._light.update, readings, self._down_log, relearnt))
        shared = readings, self._down_log, self._placement, self._light
        new = recabled, renewed, relearnt, selected
        step = Step(now, self._interval, wiring, *shared, inputs, *new, self._failures.current)
        run("profiles", partial(self._profiles.update, step))
        return step

    def _expire_ports(self, now: float) -> Indices:
        """Return the indices whose ports are forgotten."""
        vacated: Indices = np.zeros(0, np.intp)
        self._tidied_at = self._tidied_at or now
        if now - self._tidied_at >= HOUR:  # Not at the start, before the sources have answered.
            self._tidied_at, oldest = now, now - self._rules.incident.forget_after
            self._index.retire(now, self._readings.unseen_since(oldest))
            if (
                self._reuse_indices
                and (vacated := self._index.release_indices(now, self._ports_in_use())).size
            ):
                for arrays in arrays_within(self):
                    arrays.erase(vacated)
        return vacated

    def _ports_in_use(self) -> Iterator[int]:
        yield from self._maintenance.compared_ports()
        for incident in (*self._tracker.unresolved, *self._tracker.resolved):
            for finding in incident.findings:
                yield from (*finding.ports, *finding.affected_ports)

    def _find(self, step: Step) -> list[Finding]:
        now, failures = step.now, self._failures
        for name, detector in self._detectors.items():
            found = failures.detect(now, name, partial(detector.update, step))
            step.findings += [each for each in found if self._exists(now, each)]
        # If one of these raises, the findings go on without it.
        stages: dict[str, Callable[[list[Finding]], Iterable[Finding]]] = {
            "diagnosis": lambda _: (
                tailor_to_link_type(step, x) for x in diagnose(self._rules.optics, step)
            ),
            "maintenance": lambda found: self._maintenance.drop_in_maintenance(
                now, found, self._is_open
            ),
            "grouping": lambda found: self._shared_causes.group(step, with_stuck_links(found)),
            "repairs": partial(self._repairs.judge, step),
        }
        findings = step.findings
        for name, stage in stages.items():
            findings = failures.revise(now, name, stage, findings)
        return findings

    def _is_open(self, finding: Finding) -> bool:
        return self._tracker.is_open(self._shared_causes.group_of(finding.subject), finding.kind)

    def _read(self, selected: Sequence[tuple[Batch, Selection]], inputs: Inputs) -> Indices:
        """Take in the batches and any new cabling, and return the ports that were recabled."""
        index = self._index
        for batch, _ in selected:
            self._routes = batch.routes or self._routes
            if batch.topology:
                index.learn_cabling(batch.source.name, batch.topology, self._down_log.state.down)
        index.learn_plan(inputs.plan)
        if inputs.jobs and inputs.jobs is not self._inputs.jobs:
            index.learn_hosts(node for job in inputs.jobs for node in job.nodes)
        before, self._wiring, self._inputs = self._wiring, index.wiring(), inputs
        self._readings.take(self._wiring, selected)
        self._readings.exclude(inputs.sources)
        return _recabled(before, self._wiring)

    def _exists(self, now: float, finding: Finding) -> bool:
        """A link that was replaced, or that no source mentions any more, can never recover."""
        if self._readings.are_ignored(finding.ports):  # Excluded in the config.
            return False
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


def _with_links(wiring: Wiring, ports: Indices, more: list[int]) -> Indices:
    """Add both ends of each of `more`."""
    return np.unique(np.concatenate([ports, more, wiring.far[more]])) if more else ports


def _recabled(before: Wiring, after: Wiring) -> Indices:
    if before is after:
        return np.zeros(0, np.intp)
    return which((before.peer != NO_PEER) & (before.peer != after.peer[: len(before)]))
