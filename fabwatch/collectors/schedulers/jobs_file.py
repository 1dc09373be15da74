"""Reads jobs from a file that a site's own script keeps up to date."""

from typing import Literal

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.schedulers.base import Scheduler, SchedulerSettings
from fabwatch.model.job import Schedule
from fabwatch.model.settings import ConfigPath
from fabwatch.runtime.files import Version, load_jobs, version_of
from fabwatch.util.tasks import DaemonThreadExecutor


class JobsFileSettings(SchedulerSettings):
    type: Literal["file"] = "file"  # A jobs table, or a scheduler's saved output.
    path: ConfigPath  # The file, which is read whenever it changes.

    def build(self, name: str, context: CollectorContext) -> Scheduler:
        return JobsFile(self)


class JobsFile(Scheduler):
    def __init__(self, settings: JobsFileSettings) -> None:
        super().__init__(settings.every)
        self._path = settings.path
        self._reader = DaemonThreadExecutor()
        self._version: Version | None = None
        self._loaded = Schedule()
        self._load()  # A bad table is a config error now. Later, the last good jobs are kept.

    async def read(self) -> Schedule:
        return await self._reader.call(self._load)

    def _load(self) -> Schedule:
        if (version := version_of(self._path)) != self._version:
            self._loaded, self._version = Schedule(load_jobs(self._path)), version
        return self._loaded
