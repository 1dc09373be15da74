"""The real daemon on a clock that is set by hand, with an emulated cluster that takes new jobs."""

import gc
import os
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.emulator import EmulatorCollector, EmulatorSettings
from fabwatch.config.schema import Config
from fabwatch.daemon.app import Daemon
from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.scenario import JobSpec
from fabwatch.emulator.sources import EmulatedSources
from fabwatch.util.units import HOUR
from tests.support.rig import START, rules


class Cluster(Emulator):
    """An emulator that is also the daemon's clock and its scheduler."""

    speed = 1.0

    def __init__(self, scenario, seed):
        super().__init__(scenario, seed, START)
        self.elapsed, self.conditions = 0.0, None  # The conditions are the last interval's truth.
        self.link_of = {port: row // 2 for row, port in enumerate(self.fabric.wiring.ports)}
        sources = EmulatedSources(self, seed, START)
        self.collector = EmulatorCollector(self, sources, CollectorContext(self.now, 0))
        self._listed = []

    def now(self):
        return START + self.elapsed

    @property
    def drained(self):
        return self.collector.schedule.unschedulable

    @property
    def isolated_links(self):
        return frozenset(self.link_of[port] for port in self.isolated)

    def start_job(self, job, duration):
        spec = JobSpec(
            name=job.name,
            nodes=",".join(job.hosts),
            comm_share=job.comm_share,
            start=self.elapsed,
            duration=duration,
        )
        started = self._workload._from_spec(spec)
        self._workload._jobs.append(started)
        self._listed.append(started.job)

    def list_jobs(self):
        """List the jobs as a scheduler does, which knows no job's end or `comm_share`."""
        self._listed = [x for x in self._listed if x.end > self.now() - HOUR]
        jobs = (replace(x, comm_share=None) for x in self._listed)
        jobs = tuple(x if x.end <= self.now() else replace(x, end=None, outcome=None) for x in jobs)
        if jobs != self.collector.schedule.jobs:
            self.collector.schedule = replace(self.collector.schedule, jobs=jobs)

    def _increments(self, now, *rest):
        self.conditions = now
        return super()._increments(now, *rest)


@asynccontextmanager
async def watching(cluster, routing, **actions):
    """Yield a daemon that has the emulator's actuator. `actions` is the config's `[actions]`."""

    class Built(EmulatorSettings):
        def build(self, name, context):
            return cluster.collector

    with TemporaryDirectory(prefix="fabwatch-actions-") as folder:
        settings = {
            "state_dir": Path(folder),
            "interval": cluster.scenario.interval,
            "collector": [Built()],
            "actuator": [{"type": "emulator"}],
            "actions": actions,
        }
        config = Config.model_validate(settings)
        config = config.model_copy(update={"rules": rules(impact={"routing": routing})})
        daemon = Daemon(config, cluster)
        daemon.on_event = lambda event: None
        try:
            with daemon.monitor.fast_forward():
                yield daemon
        finally:
            await daemon.actions.close()
            await daemon.sources.stop()
            daemon.monitor._stepper.has_stepped = False  # Spares the last checkpoint.
            await daemon.monitor.close()
            os.close(daemon._lock)
            gc.unfreeze()  # The daemon froze the heap, and this process will run many more.


async def sweep(daemon):
    await daemon.tick()
    await daemon.actions.idle()
    assert not daemon.monitor.stalled
    assert not daemon.monitor.snapshot.failed_parts, daemon.monitor.snapshot.failed_parts
