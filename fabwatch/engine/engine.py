"""The engine: it turns counters into priced incidents, for the daemon, the demo and `analyze`.

Once an interval, `Engine.step` runs four stages, each of which has a folder here:

1. `ingest` turns the collectors' batches into rates, link states and cabling.
2. `detectors` look for faults in those. Each fault that shows is a finding.
3. `incidents` groups the findings into incidents, and opens and resolves them.
4. `impact` works out how many GPU-hours each incident costs.

Detectors usually wait for several samples before they report a fault. They do not wait for a source
that is marked `final`, such as saved output, because no more samples are coming.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fabwatch.engine.common.failures import StageFailures
from fabwatch.engine.coverage import lapsed_values
from fabwatch.engine.detectors.stage import Detected, DetectStage
from fabwatch.engine.impact.stage import Accounted, PriceStage
from fabwatch.engine.incidents.controls import Controls
from fabwatch.engine.incidents.stage import Tracked, TrackStage
from fabwatch.engine.incidents.tracker import IncidentTracker
from fabwatch.engine.ingest.bad_readings import BadReadings, BadReason
from fabwatch.engine.ingest.link_classes import LinkClasses
from fabwatch.engine.ingest.stage import Ingested, IngestStage
from fabwatch.engine.step import Detector
from fabwatch.model.batch import Batch
from fabwatch.model.incident import Event, Incident
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Inputs, Snapshot
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.state_codec import StateCodec


class Engine:
    """Holds what fabwatch knows about one fabric. It does no I/O and reads no clock.

    reuse_indices: Give new ports the array rows of ports that left long ago. This keeps a
        daemon's memory from growing.
    on_failure: Called with the name of a part that raises, from inside the `except` block. The
        other parts then carry on. Without it, the exception reaches the caller.
    extra_detectors: Detectors to add, by name. A built-in one with the same name is replaced.
    """

    def __init__(
        self,
        rules: Rules,
        interval: float,
        fabric: str = "default",
        reuse_indices: bool = False,
        on_failure: Callable[[str], None] | None = None,
        **extra_detectors: Detector,
    ) -> None:
        self._rules, self._reuse_indices = rules, reuse_indices
        failures = StageFailures(on_failure)
        tracker = IncidentTracker(fabric, rules.incident)
        controls = Controls(rules, interval, tracker)
        self._detect = DetectStage(rules, failures, extra_detectors)
        classes = LinkClasses(rules, self._detect.degraded.expected_gbps)
        self._ingest = IngestStage(rules, interval, classes, controls, failures)
        self._track = TrackStage(rules, tracker, controls, failures)
        self._price = PriceStage(rules, failures)
        self._stages = self._ingest, self._detect, self._track, self._price
        self.routing = self._detect.routing  # Reports on saved input say what it could not check.

    def step(
        self, now: float, batches: Sequence[Batch], inputs: Inputs
    ) -> tuple[Snapshot, list[Event]]:
        """Run one interval. Return the state of the fabric, and the events to alert on.

        Call it even when there are no batches, because missing data also opens incidents.
        """
        self._expire_ports(now)
        ingested = self._ingest.run(now, batches, inputs)
        step = ingested.step
        detected = self._detect.run(step)
        assigned = self._track.assign(step, detected)
        impacts = self._price.price(step, assigned)
        # An incident's severity depends on its cost, so tracking finishes after pricing.
        tracked = self._track.update(step, impacts)
        accounted = self._price.account(ingested, tracked)
        return _snapshot(self._rules, ingested, detected, tracked, accounted), tracked.events

    def sync_state(self, codec: StateCodec) -> None:
        """Save the state to a checkpoint, or load it from one. Incidents are stored separately."""
        for stage in self._stages:
            stage.sync_state(codec)

    def restore_incidents(
        self, now: float, incidents: Sequence[Incident], last_id: int = 0
    ) -> None:
        """Continue the stored incidents of an earlier run. Load the checkpoint first."""
        restored = self._track.restore(now, self._ingest.index, incidents, last_id)
        self._price.restore(restored)

    def _expire_ports(self, now: float) -> None:
        """Retire the ports that have left the fabric, and free the rows of those long gone."""
        if self._ingest.retire_ports(now) and self._reuse_indices:
            released = self._ingest.index.release_indices(now, self._track.ports_in_use())
            for stage in self._stages if released.size else ():
                stage.erase(released)


def _with_bad_readings(source: SourceHealth, bad: BadReadings) -> SourceHealth:
    """Add up a collector's bad readings. `mqtt` covers `mqtt/sysfs/2`."""
    own = [x for name, x in bad.counts.items() if f"{name}/".startswith(f"{source.name}/")]
    counts = {str(reason): sum(x.get(reason, 0) for x in own) for reason in BadReason}
    return replace(source, bad_readings=counts)


def _snapshot(
    rules: Rules, ingested: Ingested, detected: Detected, tracked: Tracked, accounted: Accounted
) -> Snapshot:
    step = ingested.step
    readings, inputs = step.readings, step.inputs
    return Snapshot(
        time=step.now,
        schedule=inputs.jobs,
        jobs_stale=inputs.jobs_stale,
        silences=inputs.silences,
        actions=inputs.actions,
        breaker=inputs.breaker,
        unhealthy=inputs.unhealthy,
        sources=tuple(_with_bad_readings(each, readings.bad) for each in inputs.sources),
        failed_parts=tuple(step.failures),
        log_entries=(*ingested.log_entries, *detected.log_entries, *tracked.log_entries),
        # From ingest:
        wiring=step.wiring,
        rules=step.rules,
        ignored=step.rules.ignored,
        addresses=step.addresses,
        details=readings.inventory.details,
        totals=readings.totals(),
        totals_behind=readings.totals_behind(),
        bad_readings={
            name: {str(x): n for x, n in each.items()} for name, each in readings.bad.counts.items()
        },
        totals_in_doubt={
            name: doubts["port"][doubts["held"]]
            for name, track in readings.counters.items()
            if (doubts := track.check.doubts).size
        },
        lapsed=lapsed_values(step, rules),
        gauges=readings.current_gauges(step.now),
        load=readings.smooth_load,
        working_gbps=readings.working_gbps,
        isolated=tuple(readings.isolated),
        drained=step.placement.drained,
        silent_ports=readings.silent_ports(step.now),
        unseen_ports=step.unseen_ports,
        unseen_host_ports=step.unseen_host_ports,
        rx_dbm_baseline=step.light.rx_baseline,
        disturbed_at=step.down_log.disturbed_at,
        down_links=ingested.down_links,
        inactive_links=ingested.inactive_links,
        bounces=ingested.bounces,
        profiles=ingested.outlier_features,
        window_reports=ingested.window_reports,
        # From the detectors:
        stall=detected.stall,
        log_ber_baseline=detected.log_ber_baseline,
        subnets=detected.subnets,
        # From tracking:
        incidents=tracked.unresolved,
        resolved=tracked.resolved,
        # From pricing:
        jobs=accounted.jobs,
        finished_jobs=accounted.finished_jobs,
        impact=accounted.cluster,
        tally=accounted.tally,
    )
