"""The base class of sources that list jobs."""

import time
from abc import abstractmethod

from fabwatch.collectors.base import Source, SourceSettings
from fabwatch.collectors.periodic import Periodic
from fabwatch.model.job import Schedule
from fabwatch.model.settings import Duration
from fabwatch.util.errors import FabwatchError, SourceError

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
