"""Everything that the daemon reads, gathered into what one step of the engine takes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from fabwatch.collectors.base import Collector
from fabwatch.collectors.budget import PortBudget
from fabwatch.collectors.emulator import EmulatorCollector
from fabwatch.collectors.runner import Runner
from fabwatch.collectors.schedulers.base import Scheduler
from fabwatch.config.schema import Config, named
from fabwatch.model.batch import Batch
from fabwatch.model.job import Job, Schedule
from fabwatch.model.snapshot import Inputs
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Port
from fabwatch.runtime.files import load_routes, load_topology
from fabwatch.util.errors import SetupError
from fabwatch.util.threads import DaemonThreadExecutor

_Reading = TypeVar("_Reading")

log = logging.getLogger(__name__)


class _Source(Protocol):
    note: str | None

    async def close(self) -> None: ...


class Sources:
    def __init__(
        self, config: Config, clock: Callable[[], float], suspects: Callable[[], Sequence[Port]]
    ) -> None:
        self._clock = clock
        self._plan = (
            load_topology(config.topology, namer=config.namer()) if config.topology else None
        )
        self._routes = load_routes(config.routes) if config.routes else None
        self._sources: list[_Source] = []
        self._runners: list[Runner[Any]] = []
        self._said: dict[str, tuple[str | None, str | None]] = {}
        self._schedules: dict[str, Schedule] = {}
        self._jobs: tuple[Job, ...] | None = None
        self._unschedulable: frozenset[str] = frozenset()
        self.has_read = False

        taken: set[str] = set()
        context = replace(config.context(clock), suspects=suspects, plan=self._plan)
        collectors = [(x.build(name, context), x) for name, x in named(config.collector, taken)]
        self.collectors = [collector for collector, _ in collectors]
        self._budgets: list[PortBudget] = []
        self._batches = [self._collect(x, each.timeout) for x, each in collectors]
        self._job_sources: dict[str, Scheduler] = {}
        self._schedulers: list[Runner[Schedule]] = []
        for name, each in named(config.scheduler, taken):
            source = self._job_sources[name] = each.build(clock)
            self._schedulers.append(self._run(name, source, source.collect, each.timeout))
        self._paces = [
            self._run(name, pace := each.build(clock), pace.collect, each.timeout)
            for name, each in named(config.pace, taken)
        ]
        for collector in self.collectors:
            if isinstance(collector, EmulatorCollector):  # It is its own scheduler and plan.
                self._plan = self._plan or collector.emulator.fabric.topology
                self._take(collector.source.name, Schedule(collector.emulator.jobs))

    def sync_state(self, codec: StateCodec) -> None:
        """The last known jobs stand until their scheduler answers."""
        kept = codec.value("schedules", dict[str, Schedule], self._schedules)
        for name in kept.keys() & {each.health.name for each in self._schedulers}:
            self._take(name, kept[name])
        for name, scheduler in self._job_sources.items():
            scheduler.sync_state(codec.within(f"schedulers/{name}"))
        for collector in self.collectors:
            collector.sync_state(codec.within(collector.source.name))

    async def sweep(
        self, patience: float | None, quietly: bool = False
    ) -> tuple[list[Batch], Inputs]:
        """Start a sweep of every source, and take what has come within this many seconds."""
        for runner in self._runners:
            runner.tick()
        await asyncio.wait([x.task for x in self._runners if x.task], timeout=patience)
        self._give_up_if_unusable()
        for runner in () if quietly else self._runners:
            self._say_what_changed(runner.health)
        for scheduler in self._schedulers:
            for schedule in scheduler.take():
                self._take(scheduler.health.name, schedule)
        batches = [batch for runner in self._batches for new in runner.take() for batch in new]
        self.has_read |= any(runner.health.last_success for runner in self._batches)
        return batches, Inputs(
            plan=self._plan,
            jobs=self._jobs,
            sources=tuple(runner.health for runner in self._runners),
            jobs_stale=any(not x.health.up for x in self._schedulers),
            jobs_age=max((x.age for x in self._job_sources.values()), default=0.0),
            unschedulable=self._unschedulable,
            paces=tuple(pace for runner in self._paces for new in runner.take() for pace in new),
            routes=self._routes,
        )

    async def stop(self) -> None:
        await asyncio.gather(*(runner.stop() for runner in self._runners))
        await asyncio.gather(*(source.close() for source in self._sources))

    def _collect(self, collector: Collector, timeout: float) -> Runner[list[Batch]]:
        budget, reader = PortBudget(self._budgets), DaemonThreadExecutor()

        async def read() -> list[Batch]:
            batches, now = await collector.batches(), self._clock()
            if budget.is_due(batches, now):
                return await reader.call(lambda: budget.admit(batches, now))
            return batches

        def describe(health: SourceHealth) -> SourceHealth:
            health = collector.describe(replace(health, warnings=(), note=None))
            if warning := budget.warning:
                note = "; ".join(filter(None, (health.note, "over the port budget")))
                return replace(health, note=note, warnings=(*health.warnings, warning))
            return health

        return self._run(collector.source.name, collector, read, timeout, describe)

    def _run(
        self,
        name: str,
        source: _Source,
        read: Callable[[], Awaitable[_Reading]],
        timeout: float,
        describe: Callable[[SourceHealth], SourceHealth] | None = None,
    ) -> Runner[_Reading]:
        describe = describe or (lambda health: replace(health, note=source.note))
        runner = Runner(name, read, self._clock, timeout, describe)
        self._sources.append(source)
        self._runners.append(runner)
        return runner

    def _take(self, source: str, schedule: Schedule) -> None:
        if schedule is not self._schedules.get(source):
            self._schedules[source] = schedule
            schedules = self._schedules.values()
            self._jobs = tuple(job for each in schedules for job in each.jobs)
            self._unschedulable = frozenset().union(*(each.unschedulable for each in schedules))

    def _give_up_if_unusable(self) -> None:
        """With nothing to read until someone acts, failing loudly beats running blind."""
        failures = [runner.failure for runner in self._batches]
        if not self.has_read and all(isinstance(each, SetupError) for each in failures):
            raise SetupError("; ".join(dict.fromkeys(map(str, failures))))

    def _say_what_changed(self, health: SourceHealth) -> None:
        error, note = self._said.get(health.name, (None, None))
        if health.error and health.error != error:
            log.warning("%s: %s", health.name, health.error)
        elif not health.error and (error or health.note != note):
            log.info("%s: %s", health.name, health.note or "working again")
        self._said[health.name] = health.error, health.note
