"""Applies what operators ask for: silences, maintenance windows, acknowledgements and repairs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from fabwatch.engine.incidents.repair_trials import RepairTrials
from fabwatch.engine.incidents.silences import Maintenance, Silences
from fabwatch.engine.incidents.tracker import IncidentTracker
from fabwatch.engine.ingest.optical_levels import OpticalLevels
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.controls import Silence, WindowReport
from fabwatch.model.rules import Rules
from fabwatch.model.snapshot import Inputs
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Doubles


class Applied(NamedTuple):
    repaired: list[int]  # The ports that were just marked as repaired.
    proven: list[int]  # The ports whose repair has just held.
    worked_on_until: Doubles  # By port: the end of its latest maintenance or repair.
    window_reports: tuple[WindowReport, ...]  # Of the maintenance windows that just ended.


class Controls:
    """Ingest calls this, because a link that goes down during planned work is not at fault."""

    def __init__(self, rules: Rules, interval: float, tracker: IncidentTracker) -> None:
        self.silences, self.maintenance = Silences(), Maintenance(rules, interval)
        self.repairs = RepairTrials(rules, interval, tracker, self.maintenance)

    def open_windows(
        self, now: float, wiring: Wiring, readings: Readings, silences: Sequence[Silence]
    ) -> None:
        """Record how links were before their maintenance. Call it before adding new batches."""
        self.silences.update(now, wiring, silences)
        self.maintenance.open_windows(readings, self.silences)

    def apply(
        self,
        now: float,
        inputs: Inputs,
        readings: Readings,
        light: OpticalLevels,
        swapped: Collection[int],
    ) -> Applied:
        """Call it after adding the batches. `swapped` are the ports that have a new module."""
        # The batches may have changed the cabling, so the silences are matched to ports again.
        self.silences.update(now, readings.wiring, inputs.silences)
        reports = self.maintenance.update(now, readings, self.silences)
        repaired, proven = self.repairs.apply(now, inputs.commands, readings, light, swapped)
        return Applied(repaired, proven, self.maintenance.until, tuple(reports))
