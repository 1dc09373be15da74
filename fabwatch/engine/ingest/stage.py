"""The first stage: turns the collectors' batches into rates, link states and cabling."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.failures import StageFailures
from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.impact.traffic.placement import Placement
from fabwatch.engine.incidents.controls import Controls
from fabwatch.engine.ingest.addresses import KnownAddresses
from fabwatch.engine.ingest.cabling_changes import CablingChanges
from fabwatch.engine.ingest.circuits import CircuitChanges
from fabwatch.engine.ingest.counters import GAP_INTERVALS
from fabwatch.engine.ingest.hardware_changes import HardwareChanges, Speeds, new_adapters
from fabwatch.engine.ingest.link_classes import LinkClasses
from fabwatch.engine.ingest.link_downs.log import LinkDownLog
from fabwatch.engine.ingest.link_types import LinkTypes
from fabwatch.engine.ingest.logs.logs import Logs
from fabwatch.engine.ingest.optical_levels import OpticalLevels
from fabwatch.engine.ingest.outlier_features import OutlierFeatures
from fabwatch.engine.ingest.port_index import PortIndex
from fabwatch.engine.ingest.readings import Readings
from fabwatch.engine.step import Step
from fabwatch.model.batch import Batch
from fabwatch.model.controls import WindowReport
from fabwatch.model.event_log import LogEntry
from fabwatch.model.routes import Routes
from fabwatch.model.rules import Rules
from fabwatch.model.run import Bounce
from fabwatch.model.snapshot import Inputs
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import NO_PORTS, Doubles, Floats, Indices, largest, which
from fabwatch.util.identity import IdentityWatcher
from fabwatch.util.units import HOUR


class Ingested(NamedTuple):
    step: Step
    down_links: tuple[int, ...]
    inactive_links: tuple[int, ...]
    bounces: tuple[Bounce, ...]
    outlier_features: Mapping[str, Floats]
    worked_on_until: Doubles  # By port: the end of its latest maintenance or repair.
    window_reports: tuple[WindowReport, ...]
    log_entries: Sequence[LogEntry]


class IngestStage(Part):
    def __init__(
        self,
        rules: Rules,
        interval: float,
        classes: LinkClasses,
        controls: Controls,
        failures: StageFailures,
    ) -> None:
        self._rules, self._interval, self._classes = rules, interval, classes
        self._controls, self._failures = controls, failures
        self.index = PortIndex()
        self._wiring = self.index.wiring()  # As of the last step.
        self._addresses = KnownAddresses(self.index)
        self._link_types = LinkTypes()
        self._readings = Readings(rules, interval)
        self._logs = Logs(rules, self.index)
        self._down_log = LinkDownLog(rules, interval)
        self._placement = Placement(rules, interval, self._wiring)
        self._light = OpticalLevels(interval)
        self._features = OutlierFeatures(rules.outlier)
        self._cabling_changes = CablingChanges(rules.incident.forget_after)
        self._hardware_changes = HardwareChanges()
        self._circuits = CircuitChanges(rules.circuit.settle)
        self._jobs = IdentityWatcher()
        self._routes: Routes | None = None  # The latest that a batch had.
        self._retired_at: float | None = None
        self._erased = NO_PORTS  # The next step treats these as recabled.

    def parts(self) -> dict[str, Part]:
        return {
            "ports": self.index,
            "addresses": self._addresses,
            "link_types": self._link_types,
            "readings": self._readings,
            "logs": self._logs,
            "ledger": self._down_log,
            "placement": self._placement,
            "light": self._light,
            "profiles": self._features,
            "cabling_changes": self._cabling_changes,
            "hardware_changes": self._hardware_changes,
            "circuits": self._circuits,
        }

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        if codec.loading:
            self._wiring = self._readings.wiring = self._link_types.mark(self.index.wiring(), ())

    def erase(self, ports: Indices) -> None:
        super().erase(ports)
        self._erased = ports

    def retire_ports(self, now: float) -> bool:
        """Once an hour, retire the ports that no source reports any more. Return whether it ran."""
        self._retired_at = self._retired_at or now  # At first the sources have yet to answer.
        if now - self._retired_at < HOUR:
            return False
        self._retired_at, oldest = now, now - self._rules.incident.forget_after
        stale = self._readings.unseen_since(oldest)
        stale[self._logs.recent.ports_since(oldest)] = False
        self.index.retire(now, stale)
        return True

    def run(self, now: float, batches: Sequence[Batch], inputs: Inputs) -> Ingested:
        readings, down_log, controls = self._readings, self._down_log, self._controls
        contained = partial(self._failures.run, now)
        old_wiring, old_speeds = self._wiring, Speeds.from_readings(readings)
        controls.open_windows(now, old_wiring, readings, inputs.silences)

        # Index the batches before the cabling, so that a large source's ports are consecutive.
        selected = [(batch, self.index.select(batch)) for batch in batches]
        wiring = self._link_types.mark(self._update_wiring(now, batches, inputs), selected)
        addresses = self._addresses.update(wiring, selected, inputs)
        lines = [line for batch in batches for line in batch.lines]
        contained("logged ports", lambda: self._logs.add_ports(lines, addresses, readings))
        if lines:
            wiring = self._link_types.mark(self.index.wiring(), ())
            addresses = self._addresses.update(wiring, (), inputs)
        self._wiring = wiring
        selected += (
            contained("logs", lambda: self._logs.update(now, lines, addresses, readings)) or ()
        )
        replaced = self.index.pop_replaced(old_wiring)
        readings.should_have_traffic = self._job_outlasts_traffic(now)
        readings.add(now, wiring, selected)
        readings.exclude(inputs.sources)
        readings.isolate(inputs.actions, self._placement.busy_at)
        old_modules = readings.inventory.update(selected)
        self._link_types.forget_modules(list(old_modules))

        readings.use_rules(self._classes.update(readings))
        applied = controls.apply(now, inputs, readings, self._light, old_modules)
        recabled = self._recabled(old_wiring, wiring)
        renewed = _with_links(wiring, recabled, [*old_modules, *applied.repaired, *applied.proven])
        relearnt = _with_links(wiring, recabled, [*old_modules, *applied.proven])
        readings.relearn_pcie_speeds(renewed)
        planned = applied.worked_on_until
        if self.index.switching.size:
            planned = planned.copy()
            planned[self.index.switching] = now
        down_log.note_batches(now, batches)
        judged = down_log.update(now, readings, self._logs, recabled, renewed, planned)
        routes = self._routes or inputs.routes
        contained("placement", lambda: self._placement.update(now, readings, inputs.jobs, routes))
        contained("drains", lambda: self._placement.update_drained(now, inputs))
        contained("light", lambda: self._light.update(readings, down_log, relearnt))
        step = Step(
            now=now,
            interval=self._interval,
            wiring=wiring,
            addresses=addresses,
            readings=readings,
            down_log=down_log,
            lines=self._logs.recent,
            placement=self._placement,
            light=self._light,
            inputs=inputs,
            recabled=recabled,
            renewed=renewed,
            relearnt=relearnt,
            batches=selected,
            failures=self._failures.current,
        )
        contained("profiles", lambda: self._features.update(step))
        entries = contained(
            "fabric changes",
            lambda: [
                *self._cabling_changes.update(step, old_wiring),
                *new_adapters(step, replaced),
                *self._hardware_changes.update(step, old_speeds, old_modules),
            ],
        )
        return Ingested(
            step=step,
            down_links=tuple(x for x in down_log.state.down if not readings.ignored[x]),
            inactive_links=tuple(x for x in down_log.state.inactive if not readings.ignored[x]),
            bounces=tuple(event.as_bounce(wiring) for event in judged),
            outlier_features=self._features.published,
            worked_on_until=applied.worked_on_until,
            window_reports=applied.window_reports,
            log_entries=entries or (),
        )

    def _job_outlasts_traffic(self, now: float) -> bool:
        """Whether all traffic stopped long ago, under a job that runs on with its links up."""
        placement, readings = self._placement, self._readings
        stopped = largest(placement.busy_at)
        if not -np.inf < stopped < now - self._rules.bad_readings.longest_refresh:
            return False
        far = readings.wiring.far  # The step's new ports are not in the readings yet.
        traffic, is_up = placement.traffic, readings.not_down & readings.not_down[far]
        is_up |= placement.busy_at == -np.inf  # It was never in use.
        lately = stopped - GAP_INTERVALS * self._interval
        return any(
            len(job.hosts) > 1
            and job.ended > now
            and not job.assumed
            and largest(placement.busy_at[traffic.ports(job)]) >= lately
            and is_up[traffic.ports(job)].all()
            for job in traffic.jobs
        )

    def _update_wiring(self, now: float, batches: Sequence[Batch], inputs: Inputs) -> Wiring:
        index, circuits = self.index, self._circuits
        circuits.update(now, inputs.plan)
        index.learn_plan(circuits.plan, circuits.switching)
        for batch in batches:
            self._routes = batch.routes or self._routes
            if batch.topology:
                index.learn_cabling(batch.source.name, batch.topology, self._down_log.state.down)
        if self._jobs.changed(inputs.jobs) and inputs.jobs:
            index.learn_hosts(node for job in inputs.jobs for node in job.nodes)
        return index.wiring()

    def _recabled(self, old: Wiring, new: Wiring) -> Indices:
        """Return the ports that have lost their old peer, are being switched, or were erased."""
        if old is new and not (self._erased.size or self.index.switching.size):
            return NO_PORTS
        ports, self._erased = np.union1d(self._erased, self.index.switching), NO_PORTS
        return np.union1d(ports, which((old.peer != NO_PEER) & (old.peer != new.peer[: len(old)])))


def _with_links(wiring: Wiring, ports: Indices, more: list[int]) -> Indices:
    """Return `ports`, with both ends of the link of each port in `more`."""
    return np.unique(np.concatenate([ports, more, wiring.far[more]])) if more else ports
