"""Times a read that a source makes less often than every sweep."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from typing import Any

from fabwatch.util.tasks import cancel


class Periodic:
    """A timer for a read, which may run in the background. Two reads never overlap."""

    def __init__(self, clock: Callable[[], float], every: float) -> None:
        self._clock, self.every = clock, every
        self._task: asyncio.Task[None] | None = None
        self.started_at = -math.inf

    @property
    def is_running(self) -> bool:
        return bool(self._task and not self._task.done())

    def is_due(self, after: float | None = None) -> bool:
        """Whether `every` seconds, or else `after`, have passed since the last read began."""
        elapsed = self._clock() - self.started_at
        return elapsed >= (self.every if after is None else after) and not self.is_running

    def restart(self, at: float | None = None) -> None:
        """Record that a read began at that time, or now."""
        self.started_at = self._clock() if at is None else at

    def start(self, read: Coroutine[Any, Any, None]) -> None:
        """Run a read in the background."""
        self.restart()
        self._task = asyncio.create_task(read)

    async def wait(self, seconds: float | None = None) -> None:
        if self._task:
            await asyncio.wait([self._task], timeout=seconds)

    async def close(self) -> None:
        await cancel(self._task)
