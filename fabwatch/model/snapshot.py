"""What the engine is told, and the immutable picture that it gives to readers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fabwatch.model.arrays import Doubles, Floats
from fabwatch.model.estimate import Range
from fabwatch.model.incident import Incident
from fabwatch.model.job import Job
from fabwatch.model.topology import Topology
from fabwatch.model.units import iso_time, rounded
from fabwatch.model.wiring import Wiring


@dataclass(frozen=True, slots=True)
class SourceHealth:
    name: str
    started_at: float
    last_success: float | None = None
    error: str | None = None  # Why the last attempt failed.
    note: str | None = None  # How the source is being read, or what it lacks.
    duration: float | None = None
    sweeps: int = 0
    failures: int = 0
    skipped: int = 0

    @property
    def up(self) -> bool:
        return self.last_success is not None and self.error is None

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "up": self.up,
            "last_success": None if self.last_success is None else iso_time(self.last_success),
            "error": self.error,
            "note": self.note,
            "duration_seconds": None if self.duration is None else rounded(self.duration),
        }


class Outlier(NamedTuple):
    port: int
    distance: float  # From its peers, in standard deviations, over all measures at once.
    peers: int
    measures: Mapping[str, float]  # Those that stand out, each in standard deviations.


@dataclass(frozen=True, slots=True)
class Inputs:
    """Everything but counters. Pass the same objects until they change."""

    plan: Topology | None = None
    jobs: tuple[Job, ...] | None = None  # None: there is no job source.
    sources: tuple[SourceHealth, ...] = ()
    outliers: tuple[Outlier, ...] = ()


@dataclass(frozen=True, slots=True)
class JobCost:
    name: str
    start: float | None
    gpus: int
    running: bool
    utilization_loss: Range
    gpu_hours_lost: Range

    def to_json(self) -> dict[str, Any]:
        return {
            "job": self.name,
            "gpus": self.gpus,
            "running": self.running,
            "utilization_loss": self.utilization_loss.to_json(),
            "gpu_hours_lost": self.gpu_hours_lost.to_json(),
        }


@dataclass(frozen=True, eq=False)
class Snapshot:
    time: float
    wiring: Wiring
    totals: Mapping[str, Doubles]  # Sums of increments, so they never fall. NaN is unknown.
    gauges: Mapping[str, Floats]
    profiles: Mapping[str, Floats]  # Slow averages for the watch list. Higher is worse in each.
    incidents: tuple[Incident, ...]  # Unresolved, the most urgent first.
    resolved: tuple[Incident, ...]  # Those that can still reopen, the latest first.
    jobs: tuple[JobCost, ...]
    gpu_hours_lost: Range
    sources: tuple[SourceHealth, ...]


@dataclass(frozen=True, slots=True)
class ReceiverHealth:
    name: str
    sent: int
    failures: int
    dropped: int
    queued: int


@dataclass(frozen=True, slots=True)
class DaemonHealth:
    version: str
    fabric: str
    step_seconds: float
    receivers: tuple[ReceiverHealth, ...]
