"""Runs collectors on a host and publishes what they read, until told to stop."""

import asyncio
import logging
import signal
import time
from pathlib import Path

from fabwatch.collectors import sysfs
from fabwatch.collectors.agents.publisher import Publisher, Sweep
from fabwatch.collectors.base import Collector
from fabwatch.collectors.detect import detect
from fabwatch.collectors.ethernet import ethtool
from fabwatch.collectors.runner import Runner
from fabwatch.config.schema import AnyCollector, Config, named
from fabwatch.daemon.systemd import notify
from fabwatch.model.batch import Batch
from fabwatch.mqtt.settings import PublishSettings
from fabwatch.runtime.failures import Failures

_WAIT_FOR_SWEEPS = 0.8  # Of an interval. What comes later joins the next report.

log = logging.getLogger(__name__)


def on_this_host(rdma_root: Path = sysfs.ROOT, net_root: Path = ethtool.ROOT) -> list[AnyCollector]:
    """Detect this host's collectors. An agent never reads the whole fabric unless told to."""
    return list(detect(rdma_root, net_root, whole_fabric=False)[0])


class Agent:
    def __init__(self, config: Config, settings: PublishSettings) -> None:
        self._interval = config.interval
        self._epoch = time.time() - time.monotonic()
        self._publisher = Publisher(settings, config.fabric, config.interval, self._now)
        self._collectors: list[Collector] = []
        self._runners: list[tuple[str, Runner[list[Batch]]]] = []
        context = config.context(self._now)
        for name, each in named(config.collector):
            collector = each.build(name, context)
            self._collectors.append(collector)
            runner = Runner(name, collector.batches, self._now, each.timeout, collector.describe)
            self._runners.append((each.type, runner))

    async def run(self) -> None:
        """Run until SIGTERM or SIGINT."""
        self._publisher.start()
        ticking = asyncio.create_task(self._tick_forever())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, ticking.cancel)
        log.info("Watching with %s", ", ".join(x.health.name for _, x in self._runners))
        notify("READY=1")
        await asyncio.wait([ticking])
        # After a crash no goodbye is sent, so that the broker publishes the agent's will.
        stopping = [runner.stop() for _, runner in self._runners]
        await asyncio.gather(self._publisher.stop(goodbye=ticking.cancelled()), *stopping)
        await asyncio.gather(*(collector.close() for collector in self._collectors))
        if not ticking.cancelled():
            ticking.result()

    def _now(self) -> float:
        """Return a time that never jumps, even if the host's clock is changed."""
        return self._epoch + time.monotonic()

    async def _tick_forever(self) -> None:
        due, failures = self._now(), Failures()
        while True:
            with failures.catch("reporting"):
                await self._tick()
            notify("WATCHDOG=1")
            due = max(due + self._interval, self._now())
            await asyncio.sleep(due - self._now())

    async def _tick(self) -> None:
        for _, runner in self._runners:
            runner.tick()
        sweeping = [runner.task for _, runner in self._runners if runner.task]
        await asyncio.wait(sweeping, timeout=self._interval * _WAIT_FOR_SWEEPS)
        self._publisher.offer(
            [
                Sweep(kind, runner.health, [batch for read in runner.drain() for batch in read])
                for kind, runner in self._runners
            ]
        )
        for _, runner in self._runners:
            runner.log_changes()
