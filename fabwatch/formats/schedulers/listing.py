"""One reading of a scheduler's queue, whatever its format."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from fabwatch.model.job import Job


class Phase(Enum):
    WAITING = auto()  # To start, or to start again.
    RUNNING = auto()
    PAUSED = auto()
    ENDING = auto()  # It has stopped, but when or how is not known.
    ENDED = auto()


class Entry(NamedTuple):
    job: Job
    phase: Phase
    # Its pods. While any of them remains, it is the same run.
    members: frozenset[str] = frozenset()


class Listing(NamedTuple):
    entries: Sequence[Entry]
    warnings: Sequence[str] = ()
    uncounted: frozenset[str] = frozenset()  # The jobs whose number of GPUs is unknown.

    def running(self) -> tuple[Job, ...]:
        return tuple(job for job, phase, _ in self.entries if phase is Phase.RUNNING)

    def runs(self) -> tuple[Job, ...]:
        """List the jobs that run or have run, leaving out those cancelled while queued."""
        ended = (job for job, phase, _ in self.entries if phase is Phase.ENDED and job.nodes)
        return (*self.running(), *ended)


class SlurmNode(NamedTuple):
    states: tuple[str, ...]  # The base state and its flags, such as IDLE and DRAIN.
    reason: str
    user: str  # Who gave the reason.
