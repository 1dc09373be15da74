"""Paces from a table that a job, or a site's own script, appends to or rewrites."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from fabwatch.collectors.pace.base import PaceSettings, PaceSource
from fabwatch.collectors.threads import BlockingReader
from fabwatch.files import Version, load_pace, version_of
from fabwatch.model.job import Measure, Pace
from fabwatch.model.settings import ConfigPath
from fabwatch.model.units import DAY

_Series = tuple[Measure, str | None, str | None]


class PaceFileSettings(PaceSettings):
    type: Literal["file"]  # A pace table.
    path: ConfigPath  # It is read whenever it changes.

    def build(self, clock: Callable[[], float]) -> PaceSource:
        return PaceFile(self.path, clock)


class PaceFile(PaceSource):
    def __init__(self, path: Path, clock: Callable[[], float]) -> None:
        self._path, self._clock = path, clock
        self._reader = BlockingReader()
        self._version: Version | None = None
        self._latest: dict[_Series, float] = {}  # One writer may lag behind another.

    async def collect(self) -> tuple[Pace, ...]:
        # Nothing is recorded in the thread, whose result a timeout would throw away.
        version = await self._reader.call(lambda: version_of(self._path))
        if version == self._version:
            return ()
        new, self._latest, self.note = await self._reader.call(self._read)
        self._version = version
        return new

    def _read(self) -> tuple[tuple[Pace, ...], dict[_Series, float], str | None]:
        warnings: list[str] = []
        # A series that has left the file is remembered for a while: it may be half rewritten.
        since = self._clock() - DAY
        latest = {series: time for series, time in self._latest.items() if time > since}
        new = []
        for pace in load_pace(self._path, warnings.append):
            series = pace.measure, pace.job, pace.host
            given = self._latest.get(series, -math.inf)
            latest[series] = max(given, pace.time)
            if pace.time > given:
                new.append(pace)
        return tuple(new), latest, "; ".join(warnings) or None
