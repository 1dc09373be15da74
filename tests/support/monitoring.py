"""The daemon's engine, store and receivers, fed by a rig and not by collectors."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import patch

from fabwatch.config.schema import Config
from fabwatch.daemon.monitor import Monitor
from fabwatch.delivery import outbox
from fabwatch.formats.settings_file import validate
from fabwatch.model.snapshot import Inputs
from tests.support.processes import PATIENCE


class _NoSources:
    def sync_state(self, codec):
        pass


class Driven(Monitor):
    def __init__(self, rig, folder, notify=(), **more):
        keys = {"interval": rig.interval, "notify": list(notify), "history": {"budget": 0}} | more
        self.rig, self.config = rig, validate(Config, keys, folder)
        super().__init__(self.config, folder, lambda: rig.now, _NoSources())

    async def steps(self, count=1):
        for _ in range(count):
            self.rig.now += self.rig.interval
            await self.step([self.rig.batch()], Inputs(self.rig.plan, self.rig.jobs))

    def crash(self):
        """Stop writing, as SIGKILL would."""
        self._database.close()

    async def delivered(self):
        await asyncio.wait_for(self.dispatcher.emptied(), PATIENCE)


@asynccontextmanager
async def monitoring(rig, folder, *notify, pace=0.002):
    """`pace` scales the outbox's waits."""
    monitor = Driven(rig, folder, notify)
    waits = "_FIRST_BACKOFF", "_MAX_BACKOFF", "_CHAT_REFILL", "_CHAT_GAP"
    with patch.multiple(outbox, **{name: getattr(outbox, name) * pace for name in waits}):
        await monitor.dispatcher.start(monitor.config.receivers(), "east", "http://page.example")
        try:
            yield monitor
        finally:
            await monitor.close()


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
