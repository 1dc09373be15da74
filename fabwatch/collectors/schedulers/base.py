"""What a scheduler is. The runner owns its timeout, backoff and health, as for any source."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from fabwatch.model.job import Schedule
from fabwatch.model.secret_settings import SecretSettings
from fabwatch.model.settings import Duration, Period
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.errors import FabwatchError, SourceError

_EARLY = 0.02  # Of `every`, made up next time. Else a tick that is a hair early waits a whole turn.


class Scheduler(ABC):
    note: str | None = None  # How it reads its source, where that is worth saying.

    def __init__(self, every: float) -> None:
        self._every, self._due = every, -math.inf
        self._schedule = Schedule()
        self._failure: str | None = None
        self._asked_at = time.monotonic()

    @property
    def age(self) -> float:
        """Seconds since it asked for its last answer."""
        return time.monotonic() - self._asked_at

    async def collect(self) -> Schedule:
        """The same object until something changes. Called too soon, it repeats its last answer."""
        # Real time, since it is a real server that is spared, however fast the daemon's clock runs.
        now = time.monotonic()
        if now >= self._due - _EARLY * self._every:
            self._due = max(self._due, now) + self._every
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

    def sync_state(self, codec: StateCodec) -> None:  # noqa: B027
        """Save or restore what it remembers from one reading to the next."""

    async def close(self) -> None:  # noqa: B027
        """Close any connection that it keeps."""


class SchedulerSettings(SecretSettings):
    name: str | None = None  # In metrics and incidents. The default is the type.
    timeout: Period = 60.0  # For one reading.
    every: Duration = 0.0  # The least time between two readings.

    def build(self, clock: Callable[[], float]) -> Scheduler:
        raise NotImplementedError
