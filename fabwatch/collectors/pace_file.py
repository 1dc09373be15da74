"""Reads job throughput from a table that a job or a script writes."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from fabwatch.collectors.base import CollectorContext, Source, SourceSettings
from fabwatch.collectors.clocks import MAX_AHEAD
from fabwatch.model.job import JobThroughput, Measure
from fabwatch.model.settings import ConfigPath
from fabwatch.runtime.files import Version, load_pace, version_of
from fabwatch.util.tasks import DaemonThreadExecutor
from fabwatch.util.units import DAY, duration_text

_Series = tuple[Measure, str | None, str | None]


class PaceFileSettings(SourceSettings):
    type: Literal["file"]  # A pace table.
    path: ConfigPath  # The file, which is read whenever it changes.

    def build(self, name: str, context: CollectorContext) -> "PaceFile":
        return PaceFile(self.path, context.clock)


class PaceFile(Source[tuple[JobThroughput, ...]]):
    def __init__(self, path: Path, clock: Callable[[], float]) -> None:
        self._path, self._clock = path, clock
        self._reader = DaemonThreadExecutor()
        self._version: Version | None = None
        self._latest: dict[_Series, float] = {}  # One writer may lag behind another.
        self._ahead: set[JobThroughput] = set()

    async def collect(self) -> tuple[JobThroughput, ...]:
        # Nothing is recorded in the thread, whose result a timeout would throw away.
        version = await self._reader.call(lambda: version_of(self._path))
        if version == self._version:
            return ()
        new, self._latest, self._ahead, self.note = await self._reader.call(self._read)
        self._version = version
        return new

    def _read(
        self,
    ) -> tuple[tuple[JobThroughput, ...], dict[_Series, float], set[JobThroughput], str | None]:
        warnings: list[str] = []
        # A series that has left the file is remembered for a while: it may be half rewritten.
        now = self._clock()
        latest = {series: time for series, time in self._latest.items() if time > now - DAY}
        paces = load_pace(self._path, warnings.append)
        # Rows from the future are tracked separately, or one would block the true rows after it.
        ahead = {pace for pace in paces if pace.time > now + MAX_AHEAD}
        new = []
        for pace in paces:
            series = pace.measure, pace.job, pace.host
            if pace in self._ahead or pace in ahead:
                new += [] if pace in self._ahead else [pace._replace(time=now)]
            elif pace.time > self._latest.get(series, -math.inf):
                latest[series] = pace.time
                new.append(pace)
        if ahead:
            error = duration_text(max(pace.time for pace in ahead) - now)
            warnings.append(f"rows are dated up to {error} ahead; check their writer's clock")
        ahead |= self._ahead.intersection(paces)
        return tuple(new), latest, ahead, "; ".join(warnings) or None
