"""Jobs, the hosts that cannot take one, and measurements of jobs' throughput."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

RunKey = tuple[str, float | None]


class Outcome(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    REQUEUED = "requeued"
    STOPPED = "stopped"  # By a person or the scheduler: cancelled, preempted or out of time.


@dataclass(frozen=True, slots=True)
class Job:
    """One run of a job. A job that is requeued keeps its name, and has a new start."""

    name: str  # What the scheduler knows it by: in Slurm, the job's number.
    nodes: tuple[str, ...]
    gpus: int
    start: float | None = None
    end: float | None = None  # When it ended. This is never its time limit.
    comm_share: float | None = None  # The part of a healthy step spent waiting on the fabric.
    checkpoint_seconds: float | None = None
    restart_seconds: float | None = None
    profile: str | None = None
    outcome: Outcome | None = None
    title: str | None = None  # The name that its owner gave it.
    alias: str | None = None  # Another id that it goes by, such as an array task's.
    partition: str | None = None  # In Kubernetes, the namespace.
    comment: str | None = None
    labels: tuple[tuple[str, str], ...] = ()
    gpus_known: bool = True  # If not, as when squeue cut the count off, `gpus` is too low.
    user: str | None = None  # Its owner.

    @property
    def key(self) -> RunKey:
        return self.name, self.start

    @property
    def names(self) -> tuple[str, ...]:
        """The names that a user can look it up by, the most exact first."""
        return tuple(filter(None, (self.name, self.alias, self.title)))

    @property
    def failed(self) -> bool:
        return self.outcome in (Outcome.FAILED, Outcome.REQUEUED)

    def runs_at(self, time: float) -> bool:
        return (self.start is None or self.start <= time) and (self.end is None or time < self.end)


@dataclass(frozen=True, slots=True)
class Schedule:
    """One reading of a scheduler: what runs, and what has ended and is still listed."""

    jobs: tuple[Job, ...] = ()
    unschedulable: frozenset[str] = frozenset()  # Hosts that are drained, cordoned or down.


class Measure(StrEnum):
    STEP_SECONDS = "step_seconds"
    TENSOR_ACTIVITY = "tensor_activity"


class JobThroughput(NamedTuple):
    """A measurement of how fast a job runs, or of how fast the GPUs of one host do."""

    time: float
    measure: Measure
    value: float
    job: str | None = None
    host: str | None = None
