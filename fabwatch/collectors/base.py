"""The interface of every source, and helpers to build one. The runner adds timing and health."""

import asyncio
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from fabwatch.formats.logs.shapes import LogShape
from fabwatch.model.batch import Batch
from fabwatch.model.job import JobThroughput, Schedule
from fabwatch.model.secret_settings import SecretSettings
from fabwatch.model.settings import Period
from fabwatch.model.source_health import Exclusion, SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import HostEntry, Port, Topology
from fabwatch.util.tasks import cancel

# What a source can return. `Sources.sweep` has a case for each.
Reading = Batch | list[Batch] | Schedule | tuple[JobThroughput, ...] | Topology

_Reading_co = TypeVar("_Reading_co", covariant=True)


@dataclass(frozen=True, slots=True)
class CollectorContext:
    """What the daemon gives every source."""

    clock: Callable[[], float]
    interval: float
    hosts: Mapping[int, HostEntry] = field(default_factory=dict)
    host_pattern: re.Pattern[str] | None = None
    # The ends of links with an incident or on the watch list, the most urgent first.
    suspects: Callable[[], Sequence[Port]] = tuple
    plan: Topology | None = None  # The cabling plan.
    log_shapes: Sequence[LogShape] = ()


class Source(ABC, Generic[_Reading_co]):
    """Something that the daemon reads in every sweep: ports, jobs or job throughput."""

    note: str | None = None  # For the operator: how it is being read, or what it lacks.
    exclusion = Exclusion()
    state_prefix = ""  # Comes before its name in the checkpoint.
    # A source that defines its own fabric can give the cabling plan and the jobs from the start.
    plan: Topology | None = None
    schedule: Schedule | None = None
    _is_only_sweep = False

    @abstractmethod
    async def collect(self) -> _Reading_co:
        """Read the source. Raise SourceError if nothing at all could be read."""

    def describe(self, health: SourceHealth) -> SourceHealth:
        """Add what only the source knows to its health. This is called after every sweep."""
        is_set = self.exclusion.names or self.exclusion.devices
        return replace(health, note=self.note, exclusions=(self.exclusion,) if is_set else ())

    def expect_one_sweep(self) -> None:
        """Make `collect` wait for background reads, because no second sweep will follow."""
        self._is_only_sweep = True

    def state_key(self, name: str) -> str:
        """Name the source's state in the checkpoint."""
        return self.state_prefix + name

    def sync_state(self, codec: StateCodec) -> None:
        """Save or restore what a restart would lose. This is called from another thread."""

    async def close(self) -> None:
        """End the source's processes and connections."""


class Collector(Source[Batch | list[Batch]]):
    """A source of ports' counters and cabling."""

    may_start_later = False  # What it reads may not exist yet, and the daemon is ready without it.
    reads_suspects = False  # It has `read_suspects`, and its last sweep left it able to use that.
    has_fresh_lines = False  # `collect` gives only new log lines, so it may be called at any time.

    async def read_suspects(self, suspects: Iterable[Port]) -> Batch | None:
        """Read some of these ports between sweeps. Return a quick batch if a link has changed."""
        return None

    async def batches(self) -> list[Batch]:
        read = await self.collect()
        return read if isinstance(read, list) else [read]


class SourceSettings(SecretSettings):
    name: str | None = None  # The name in metrics and incidents. The default is the type.
    timeout: Period = 60.0  # The time allowed for one reading.

    def build(self, name: str, context: CollectorContext) -> Source[Reading]:
        raise NotImplementedError


class CollectorSettings(SourceSettings):
    timeout: Period = 120.0  # The time allowed for one sweep.

    def build(self, name: str, context: CollectorContext) -> Collector:
        raise NotImplementedError


def read_files(folder: Path, names: tuple[str, ...]) -> dict[str, str]:
    """Return the text of each named file, leaving out those that cannot be read."""
    texts = {}
    for name in names:
        with suppress(OSError):
            texts[name] = (folder / name).read_text(errors="replace")
    return texts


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
