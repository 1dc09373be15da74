"""Runs collectors on a host and publishes what they read, until told to stop."""

import asyncio
import logging
import signal
import time
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from fabwatch.collectors import sysfs
from fabwatch.collectors.agents.publisher import Publisher, Sweep
from fabwatch.collectors.base import Collector
from fabwatch.collectors.detect import detect
from fabwatch.collectors.ethernet import ethtool
from fabwatch.collectors.runner import Runner
from fabwatch.config.schema import AnyCollector, Config, named
from fabwatch.daemon.agent_state import StateFile
from fabwatch.daemon.systemd import notify
from fabwatch.model.batch import Batch
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.mqtt.settings import PublishSettings
from fabwatch.runtime.failures import Failures
from fabwatch.store.folder import default_folder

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
        self._logs: dict[str, Collector] = {}
        self._has_queued = False
        context = config.context(self._now)
        for name, each in named(config.collector):
            if each.type == "infiniband":  # Reports do not carry the tables.
                each = each.model_copy(update={"forwarding_tables": False})
            collector = each.build(name, context)
            self._collectors.append(collector)
            runner = Runner(name, collector.batches, self._now, each.timeout, collector.describe)
            self._runners.append((each.type, runner))
            if each.type == "log":
                self._logs[name] = collector
        # A daemon or another agent may have the same folder.
        file = f"agent-{quote(self._publisher.topic, safe='')[-200:]}.npz"
        self._state = StateFile((config.state_dir or default_folder()) / file, self._sync_state)

    async def run(self) -> None:
        """Run until SIGTERM or SIGINT."""
        if self._logs:
            self._state.load()
            await self._state.save(at_once=True)
            if self._state.error:
                self._publisher.outbox.renumber()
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
        if self._logs:
            await self._state.save(at_once=True)
        await asyncio.gather(*(collector.close() for collector in self._collectors))
        if not ticking.cancelled():
            ticking.result()

    def _sync_state(self, codec: StateCodec) -> None:
        self._publisher.outbox.sync_state(codec.within("outbox"))
        for name, collector in self._logs.items():
            collector.sync_state(codec.within(collector.state_key(name)))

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
        for kind, runner in self._runners:
            if kind != "log" or not self._publisher.outbox.is_full:
                runner.tick()
        sweeping = [runner.task for _, runner in self._runners if runner.task]
        await asyncio.wait(sweeping, timeout=self._interval * _WAIT_FOR_SWEEPS)
        sweeps, logs = [], []
        for kind, runner in self._runners:
            batches = [batch for read in runner.drain() for batch in read]
            if kind == "log":
                logs += batches
                sweeps.append(Sweep(kind, self._log_health(runner.health), []))
            else:
                sweeps.append(Sweep(kind, runner.health, batches))
        if self._logs:
            await self._queue_lines(logs)
        self._publisher.offer(sweeps)
        for _, runner in self._runners:
            runner.log_changes()

    async def _queue_lines(self, batches: list[Batch]) -> None:
        for batch in batches:
            self._publisher.outbox.add(batch.lines)
            assert batch.acknowledge
            batch.acknowledge()
        # Text that held no line can be read again after a crash, so its position can wait.
        is_first, self._has_queued = not self._has_queued, self._has_queued or bool(batches)
        await self._state.save(at_once=is_first or any(x.lines for x in batches))
        self._publisher.outbox.release()

    def _log_health(self, health: SourceHealth) -> SourceHealth:
        """Make any fault an error, since a report carries no other part of a source's health."""
        if health.error:
            return health
        if self._state.error:
            error = f"{self._state.error}, so lines are lost whenever the agent is stopped"
            return replace(health, last_success=None, error=error)
        if dead := min(health.dead_targets, key=lambda x: x.since, default=None):
            error = f"cannot read {dead.address} ({dead.reason})"
            return replace(health, last_success=dead.since, error=error)
        return health
