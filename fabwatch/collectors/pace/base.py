"""What a source of paces is. Like a collector, it only fetches."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from fabwatch.model.job import JobThroughput
from fabwatch.model.secret_settings import SecretSettings
from fabwatch.model.settings import Period


class PaceSource(ABC):
    note: str | None = None

    @abstractmethod
    async def collect(self) -> tuple[JobThroughput, ...]:
        """Only what is new since the last call, in time order."""

    async def close(self) -> None:  # noqa: B027
        """Release any connection."""


class PaceSettings(SecretSettings):
    name: str | None = None  # In metrics and incidents. The default is the type.
    timeout: Period = 60.0  # For one reading.

    def build(self, clock: Callable[[], float]) -> PaceSource:
        raise NotImplementedError
