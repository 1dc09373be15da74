"""A host's clocks, which a test can move."""

import os
from contextlib import asynccontextmanager

from fabwatch.config.schema import load_config
from fabwatch.daemon.app import Daemon
from fabwatch.daemon.clock import SteadyClock
from fabwatch.model.controls import Command, Remark, Silence
from fabwatch.util.units import HOUR
from tests.support.adapters import Adapters
from tests.support.rig import START


class Host:
    """Its wall clock is `error` off. It has four adapters, and a job runs on it."""

    def __init__(self, folder):
        self.folder, self.true, self.error = folder, START, 0.0
        self.adapters = Adapters(folder, 4)
        (folder / "jobs.csv").write_text("job,nodes,gpus\ntrain,gpu[01-02],16\n")
        jobs = '[[scheduler]]\ntype = "file"\npath = "jobs.csv"\n'
        text = self.adapters.config(jobs, state_dir="state").replace('"0.1s"', '"10s"')
        (folder / "fabwatch.toml").write_text(text)

    def clock(self):
        return SteadyClock(lambda: self.true + self.error, lambda: self.true - START)

    @asynccontextmanager
    async def running(self):
        self.daemon = Daemon(load_config(self.folder / "fabwatch.toml"), self.clock())
        self.monitor = self.daemon.monitor
        try:
            yield
        finally:
            await self.daemon.sources.stop()
            await self.monitor.close()
            os.close(self.daemon._lock)

    async def run(self, seconds):
        for _ in range(round(seconds / 10)):
            self.true += 10
            await self.daemon.tick()

    async def gather_a_past(self):
        """A flap, a narrow link that costs, a resolved incident and a silence."""
        await self.run(10)
        self.adapters.bounce(0, 3)
        self.adapters.train(1, 2)
        await self.run(40)
        self.adapters.train(2, 1)
        await self.run(40)
        self.adapters.train(2, 4)
        await self.run(10)
        await self.monitor.command(Command("repaired", 3, Remark(self.true)))
        await self.monitor.add_silence(
            Silence(0, self.true, self.true + 2 * HOUR, Remark(self.true), kinds=("flap",))
        )
        await self.run(10)

    @property
    def lost(self):
        return self.monitor.snapshot.impact.cost.hours_by_waste["bandwidth"].high

    def slow_links(self):
        found = (y for x in self.monitor.snapshot.incidents if not x.cleared_at for y in x.findings)
        return {port for each in found if each.kind == "degraded" for port in each.ports}

    def past(self):
        monitor, now = self.monitor, self.monitor.now()
        incidents = monitor.records.incidents_between(0, now)
        (series,) = monitor.history.series(monitor.snapshot.wiring.ports[:1], START, START + 100)
        return {
            "incidents": [(x["id"], x["kind"], x["state"], x["began_at"]) for x in incidents],
            "silenced": [x.kind for x in monitor.snapshot.incidents if x.silenced_until],
            "bounces": sum(x["times"] for x in monitor.records.link_events(0, now)),
            "history": len(series["time"]) > 5,
        }
