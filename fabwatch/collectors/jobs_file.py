"""Jobs from a table that a site's own script keeps up to date."""

from typing import Literal

from fabwatch.collectors.threads import BlockingReader
from fabwatch.files import load_jobs, naming
from fabwatch.model.job import Job
from fabwatch.model.settings import ConfigPath, Period, Settings


class JobsFileSettings(Settings):
    type: Literal["file"]
    path: ConfigPath
    name: str | None = None
    timeout: Period = 60.0


class JobsFile:
    def __init__(self, settings: JobsFileSettings) -> None:
        self._path = settings.path
        self._reader = BlockingReader()
        self._version: tuple[int, int, int] | None = None
        self._jobs: tuple[Job, ...] = ()
        self.read()  # A bad table at start is bad config. Later, it leaves the last jobs in place.

    async def collect(self) -> tuple[Job, ...]:
        return await self._reader.call(self.read)

    def read(self) -> tuple[Job, ...]:
        with naming(self._path):
            status = self._path.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns
        if version != self._version:
            self._jobs, self._version = load_jobs(self._path), version
        return self._jobs
