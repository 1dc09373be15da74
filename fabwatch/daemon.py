"""Wires collectors, engine, receivers and routes together, and runs them until told to stop."""

import asyncio
import contextlib
import logging
import math
import signal
import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, Protocol

import aiohttp

from fabwatch.collectors.base import Collector, Surroundings
from fabwatch.collectors.emulator import EmulatorCollector
from fabwatch.collectors.jobs_file import JobsFile
from fabwatch.collectors.runner import Runner
from fabwatch.collectors.threads import BlockingReader
from fabwatch.config import Config, named
from fabwatch.delivery import Outbox
from fabwatch.engine.engine import Engine
from fabwatch.files import load_hosts, load_topology
from fabwatch.model.batch import Batch
from fabwatch.model.errors import SetupError
from fabwatch.model.incident import Event
from fabwatch.model.job import Job
from fabwatch.model.snapshot import DaemonHealth, Inputs, SourceHealth
from fabwatch.outliers import WatchList
from fabwatch.web.published import Published
from fabwatch.web.server import serve

_WAIT_FOR_SWEEPS = 0.8  # Of an interval. What comes later joins the next step.
_LAST_DELIVERIES = 1.5  # Seconds.

log = logging.getLogger(__name__)


class Clock(Protocol):
    """The daemon's time. The demo's runs faster, and starts in the past."""

    speed: float

    def now(self) -> float: ...


class SteadyClock:
    """Wall time that never steps back, since the engine ignores a sample older than the last."""

    speed = 1.0

    def __init__(self) -> None:
        self._offset = -math.inf

    def now(self) -> float:
        running = time.monotonic()
        self._offset = max(self._offset, time.time() - running)
        return running + self._offset


class Daemon:
    def __init__(self, config: Config, clock: Clock) -> None:
        self._config, self._clock = config, clock
        self._engine = Engine(config.rules, config.interval, config.fabric)
        self._stepper = BlockingReader()
        self._plan = load_topology(config.topology) if config.topology else None
        self._outboxes = [
            Outbox(name, each.build(config.fabric), each.min_severity)
            for name, each in named(config.notify)
        ]
        self._job_runners = [
            Runner(name, JobsFile(each).collect, clock.now, each.timeout)
            for name, each in named(config.scheduler)
        ]
        self._jobs_of: dict[str, tuple[Job, ...]] = {}
        self._jobs: tuple[Job, ...] | None = None
        hosts = load_hosts(config.hosts) if config.hosts else {}
        surroundings = Surroundings(clock.now, config.interval, hosts)
        self.collectors = [each.build(name, surroundings) for name, each in named(config.collector)]
        self._runners: list[Runner[Batch]] = []
        for collector, settings in zip(self.collectors, config.collector, strict=True):
            name, note = collector.source.name, _note_of(collector)
            self._runners.append(Runner(name, collector.collect, clock.now, settings.timeout, note))
            if isinstance(collector, EmulatorCollector):  # It is its own scheduler and plan.
                self._plan = self._plan or collector.emulator.fabric.topology
                self._take_jobs(name, collector.emulator.jobs)
        self._all_runners: list[Runner[Any]] = [*self._runners, *self._job_runners]
        self._said: dict[str, tuple[str | None, str | None]] = {}
        self._has_read = False
        self._watch_list = WatchList(config.rules.outlier)
        self._version = version("fabwatch")
        blank, _ = Engine(config.rules, config.interval).step(clock.now(), (), Inputs())
        self.published = Published(config.metrics, blank, self._health(0))
        self.on_event: Callable[[Event], None] = _log_event

    async def run(self, started: Callable[[str], Awaitable[None]]) -> None:
        """Until SIGTERM or SIGINT. `started` is given the address, before the first sweep."""
        work = asyncio.create_task(self._serve(started))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: work.cancelling() or work.cancel()
            )
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def tick(self, patience: float | None = None) -> list[Event]:
        """Sweep every source, wait this many seconds for them, and step the engine."""
        for runner in self._all_runners:
            runner.tick()
        await asyncio.wait([x.task for x in self._all_runners if x.task], timeout=patience)
        self._give_up_if_unusable()
        for runner in self._all_runners:
            self._say_what_changed(runner.health)
        for scheduler in self._job_runners:
            for jobs in scheduler.take():
                self._take_jobs(scheduler.health.name, jobs)
        batches = [batch for runner in self._runners for batch in runner.take()]
        sources = tuple(runner.health for runner in self._all_runners)
        inputs = Inputs(self._plan, self._jobs, sources, self._watch_list.outliers)
        now, began = self._clock.now(), time.monotonic()
        snapshot, events = await self._stepper.call(lambda: self._engine.step(now, batches, inputs))
        for outbox in self._outboxes:
            for event in events:
                outbox.put(event)
        self.published.update(snapshot, self._health(time.monotonic() - began))
        self._has_read |= bool(batches)
        self._watch_list.offer(snapshot)
        return events

    def _health(self, step_seconds: float) -> DaemonHealth:
        receivers = tuple(outbox.health for outbox in self._outboxes)
        return DaemonHealth(self._version, self._config.fabric, step_seconds, receivers)

    async def _serve(self, started: Callable[[str], Awaitable[None]]) -> None:
        async with (
            serve(self.published, self._config.listen) as address,
            aiohttp.ClientSession() as session,
        ):
            senders = [asyncio.create_task(outbox.drain(session)) for outbox in self._outboxes]
            try:
                await started(f"http://{address}")
                await self._tick_forever()
            finally:
                await asyncio.gather(self._stop_sources(), self._last_deliveries())
                for sender in senders:
                    sender.cancel()

    async def _tick_forever(self) -> None:
        loop = asyncio.get_running_loop()
        period, due = self._config.interval / self._clock.speed, loop.time()
        while True:
            for event in await self.tick(max(period * _WAIT_FOR_SWEEPS, 0.05)):
                self.on_event(event)
            self.published.ready = self._has_read
            due = max(due + period, loop.time())  # Never hurry to catch up.
            await asyncio.sleep(due - loop.time())

    def _take_jobs(self, source: str, jobs: tuple[Job, ...]) -> None:
        if jobs is not self._jobs_of.get(source):
            self._jobs_of[source] = jobs
            self._jobs = tuple(job for each in self._jobs_of.values() for job in each)

    def _give_up_if_unusable(self) -> None:
        """With nothing to read until someone acts, failing loudly beats running blind."""
        failures = [runner.failure for runner in self._runners]
        if not self._has_read and all(isinstance(each, SetupError) for each in failures):
            raise SetupError("; ".join(dict.fromkeys(map(str, failures))))

    def _say_what_changed(self, health: SourceHealth) -> None:
        error, note = self._said.get(health.name, (None, None))
        if health.error and health.error != error:
            log.warning("%s: %s", health.name, health.error)
        elif not health.error and (error or health.note != note):
            log.info("%s: %s", health.name, health.note or "working again")
        self._said[health.name] = health.error, health.note

    async def _stop_sources(self) -> None:
        await asyncio.gather(*(runner.stop() for runner in self._all_runners))
        await asyncio.gather(*(collector.close() for collector in self.collectors))

    async def _last_deliveries(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_DELIVERIES):
                for outbox in self._outboxes:
                    await outbox.empty.wait()
        for health in (outbox.health for outbox in self._outboxes if outbox.health.queued):
            log.warning("%s: stopping with %d events unsent", health.name, health.queued)


def _note_of(collector: Collector) -> Callable[[], str | None]:
    return lambda: collector.note


def _log_event(event: Event) -> None:
    incident = event.incident
    log.info("%s %s %s: %s", event.type, incident.severity, incident.kind, incident.summary)
