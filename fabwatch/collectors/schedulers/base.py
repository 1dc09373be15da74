"""The base classes of sources that list jobs."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Callable

from fabwatch.collectors.base import Source, SourceSettings
from fabwatch.collectors.periodic import Periodic
from fabwatch.collectors.schedulers.history import RunHistory
from fabwatch.formats.schedulers.listing import Listing
from fabwatch.model.job import Schedule
from fabwatch.model.settings import Duration
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.errors import FabwatchError, SourceError
from fabwatch.util.threads import DaemonThreadExecutor

_EARLY = 0.02  # The share of `every` by which a tick may be early and still start a reading.


class Scheduler(Source[Schedule]):
    state_prefix = "schedulers/"

    def __init__(self, every: float) -> None:
        # Real time, because this limits the load on a real server however fast the daemon runs.
        self._timer = Periodic(time.monotonic, every)
        self._schedule = Schedule()
        self._failure: str | None = None
        self._asked_at = time.monotonic()

    @property
    def age(self) -> float:
        """Seconds since the last successful reading began."""
        return time.monotonic() - self._asked_at

    async def collect(self) -> Schedule:
        """Read the jobs if that is due, else repeat the last. Only a change is a new object."""
        timer, now = self._timer, time.monotonic()
        if timer.is_due(after=timer.every * (1 - _EARLY)):
            timer.restart(max(timer.started_at + timer.every, now))
            self._failure = "the last attempt did not finish"
            try:
                schedule = await self.read()
            except FabwatchError as error:
                self._failure = str(error)
            else:
                self._failure, self._asked_at = None, now
                if schedule != self._schedule:
                    self._schedule = schedule
        if self._failure:
            raise SourceError(self._failure)
        return self._schedule

    @abstractmethod
    async def read(self) -> Schedule:
        """Ask the scheduler now."""


class SchedulerSettings(SourceSettings):
    every: Duration = 0.0  # The least time between two readings.


class ClusterScheduler(Scheduler):
    """Slurm or Kubernetes. The jobs must be read, but the hosts' states are optional."""

    def __init__(self, settings: SchedulerSettings, clock: Callable[[], float]) -> None:
        super().__init__(settings.every)
        self._timeout, self._clock = settings.timeout, clock
        self._history = RunHistory()
        self._parser, self._history_thread = DaemonThreadExecutor(), DaemonThreadExecutor()
        self._unschedulable: frozenset[str] = frozenset()

    def sync_state(self, codec: StateCodec) -> None:
        self._history.sync_state(codec)

    async def read(self) -> Schedule:
        deadline = time.monotonic() + self._timeout
        entries, warnings = await self.list_jobs()
        now, notes = self._clock(), [self.method, *warnings[:1]]
        jobs = await self._history_thread.call(lambda: self._history.update(entries, now))
        try:
            async with asyncio.timeout((deadline - time.monotonic()) / 2):
                self._unschedulable = await self.list_unschedulable()
        except (FabwatchError, TimeoutError) as error:
            notes.append(f"cannot tell which hosts are out of service: {str(error) or 'no answer'}")
        self.note = "; ".join(notes)
        return Schedule(jobs, self._unschedulable)

    @property
    @abstractmethod
    def method(self) -> str:
        """How the scheduler is being read, for the source's note."""

    @abstractmethod
    async def list_jobs(self) -> Listing: ...

    @abstractmethod
    async def list_unschedulable(self) -> frozenset[str]: ...
