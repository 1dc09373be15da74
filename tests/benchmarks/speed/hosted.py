"""The real daemon, with a `Cluster` as its collector and its scheduler."""

import asyncio
from typing import Any

from fabwatch.collectors.base import Collector, CollectorSettings
from fabwatch.collectors.schedulers.base import Scheduler
from fabwatch.config.schema import Config
from fabwatch.daemon.app import Daemon
from fabwatch.model.batch import SourceInfo
from fabwatch.model.job import Schedule
from fabwatch.util import heap


class _Fed(Collector):
    source = SourceInfo("emulator")

    def __init__(self, read):
        self._read = read

    async def collect(self):
        return await asyncio.to_thread(self._read)


class _Jobs(Scheduler):
    def __init__(self, read):
        super().__init__(every=0)
        self._read = read

    async def read(self):
        return self._read()


class _Section(CollectorSettings):
    type: str
    read: Any

    def build(self, *context):
        return (_Jobs if self.type == "jobs" else _Fed)(self.read)


def daemon_on(cluster, clock, folder, **keys):
    heap.tune()  # As the command does.
    config = Config.model_validate({"state_dir": folder, "listen": "127.0.0.1:0", **keys})
    sections = {
        "collector": (_Section(type="emulator", read=lambda: cluster.sample(clock.now())),),
        "scheduler": (_Section(type="jobs", read=lambda: cluster.schedule),),
    }
    cluster.schedule = Schedule(cluster.inputs.jobs)
    return Daemon(config.model_copy(update=sections), clock)


class SetClock:
    speed = 1.0

    def __init__(self, at):
        self.at = at

    def now(self):
        return self.at
