"""Runs a source on each tick with a timeout and backoff, and tracks its health."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Generic, TypeVar

from fabwatch.model.source_health import SourceHealth
from fabwatch.util.errors import FabwatchError, SourceError
from fabwatch.util.tasks import Backoff, cancel

_Reading = TypeVar("_Reading")

_FAILURES_BEFORE_BACKOFF = 3
_MAX_TICKS_SKIPPED = 6
_TICKS_BEFORE_STALLED = 2

log = logging.getLogger(__name__)


class Runner(Generic[_Reading]):
    def __init__(
        self,
        name: str,
        read: Callable[[], Awaitable[_Reading]],
        clock: Callable[[], float],
        timeout: float,
        describe: Callable[[SourceHealth], SourceHealth] = lambda health: health,
    ) -> None:
        self._read, self._clock, self._timeout, self._describe = read, clock, timeout, describe
        self._began = self._longest = 0.0  # This sweep's start, and the longest success.
        self._overrun = 0  # Ticks since that start.
        self._readings: list[_Reading] = []
        self._failures = 0  # In a row.
        self._backoff, self._ticks_to_skip = Backoff(1, _MAX_TICKS_SKIPPED), 0.0
        self._logged: tuple[str | None, str | None] = None, None  # The last error and note.
        self.task: asyncio.Task[None] | None = None
        self.failure: FabwatchError | None = None
        self.health = describe(SourceHealth(name, clock()))

    @property
    def is_idle(self) -> bool:
        """Whether the last sweep has ended well, and its reading has been taken."""
        return bool(self.task and self.task.done() and not self.failure and not self._readings)

    def tick(self) -> None:
        """Start a sweep. One that would overlap the last is skipped and counted, never queued."""
        if self.task and not self.task.done():
            self._overrun += 1
            self.health = replace(
                self.health, skipped=self.health.skipped + 1, stalled=self._is_stalled()
            )
        elif self._ticks_to_skip:
            self._ticks_to_skip -= 1
        else:
            self._began, self._overrun = time.monotonic(), 0
            self.task = asyncio.create_task(self._sweep())

    def drain(self) -> list[_Reading]:
        readings, self._readings = self._readings, []
        return readings

    def log_changes(self) -> None:
        """Log the source's error or note, if it differs from the last one logged."""
        health, (error, note) = self.health, self._logged
        if health.error and health.error != error:
            log.warning("%s: %s", health.name, health.error)
        elif not health.error and (error or health.note != note):
            log.info("%s: %s", health.name, health.note or "working again")
        self._logged = health.error, health.note

    async def stop(self) -> None:
        await cancel(self.task)

    def _is_stalled(self) -> bool:
        """Whether this sweep is taking far longer than any that has succeeded."""
        return (
            self.health.last_success is not None
            and self._overrun >= _TICKS_BEFORE_STALLED
            and time.monotonic() - self._began > 2 * self._longest
        )

    async def _sweep(self) -> None:
        self.failure = await self._attempt()
        before, took = self.health, time.monotonic() - self._began
        if not self.failure:
            self._longest = max(self._longest, took)
        self.health = replace(
            self._describe(before),
            last_success=before.last_success if self.failure else self._clock(),
            error=str(self.failure) if self.failure else None,
            stalled=False,
            duration=before.duration if self.failure else took,
            sweeps=before.sweeps + 1,
            failures=before.failures + bool(self.failure),
        )
        self._failures = self._failures + 1 if self.failure else 0
        if self._failures > _FAILURES_BEFORE_BACKOFF:
            self._ticks_to_skip = self._backoff.next_delay()
        else:
            self._backoff.reset()

    async def _attempt(self) -> FabwatchError | None:
        try:
            async with asyncio.timeout(self._timeout):
                reading = await self._read()
            self._readings.append(reading)  # Not around the await: drain() replaces the list.
        except FabwatchError as error:
            return error
        except TimeoutError:
            return SourceError(f"no answer in {self._timeout:g} s")
        except Exception as error:  # A fault in one collector must not stop the others.
            if not self._failures:
                log.exception("%s: unexpected failure", self.health.name)
            return SourceError(f"unexpected failure: {error!r}")
        return None
