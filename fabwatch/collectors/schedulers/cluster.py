"""The base of the Slurm and Kubernetes sources. Jobs are required, and host states optional."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Callable

from fabwatch.collectors.schedulers.base import Scheduler, SchedulerSettings
from fabwatch.collectors.schedulers.history import RunHistory
from fabwatch.formats.schedulers.listing import Listing
from fabwatch.model.job import Schedule
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.errors import FabwatchError
from fabwatch.util.threads import DaemonThreadExecutor


class ClusterScheduler(Scheduler):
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
