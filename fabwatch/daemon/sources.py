"""Runs every source, and gathers their readings into the input of one engine step."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import assert_never

from fabwatch.collectors.base import Collector, Reading, Source
from fabwatch.collectors.budget import PortBudget
from fabwatch.collectors.plan_file import PlanFile
from fabwatch.collectors.runner import Runner
from fabwatch.collectors.schedulers.base import Scheduler
from fabwatch.config.schema import Config, named
from fabwatch.model.batch import Batch
from fabwatch.model.job import JobThroughput, Schedule
from fabwatch.model.snapshot import Inputs
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Port, Topology
from fabwatch.runtime.files import load_hosts, load_routes
from fabwatch.util.errors import FabwatchError, SetupError
from fabwatch.util.tasks import DaemonThreadExecutor
from fabwatch.util.time_share import TimeShare
from fabwatch.util.units import MINUTE

_PLAN = "cabling plan"
_LOG_SHARE = 0.05  # The most of the time between sweeps that goes on reading one log.


class Sources:
    """The sources of one config. `files` is the plan and routes, if they are already parsed."""

    def __init__(
        self,
        config: Config,
        clock: Callable[[], float],
        suspects: Callable[[], Sequence[Port]],
        files: Inputs | None = None,
    ) -> None:
        self._clock = clock
        self.files = self._inputs = files or Inputs(
            plan=config.load_plan(config.topology) if config.topology else None,
            routes=load_routes(config.routes) if config.routes else None,
            hosts=load_hosts(config.hosts, lambda _: None) if config.hosts else None,
        )
        self._sources: dict[str, Source[Reading]] = {}
        self._runners: dict[str, Runner[Reading]] = {}
        self._budgets: list[PortBudget] = []
        self._lines: list[Batch] = []  # Read since the last sweep, and given with the next.
        self._log_time = defaultdict[Collector, TimeShare](lambda: TimeShare(clock, _LOG_SHARE))
        self._schedules: dict[str, Schedule] = {}
        self.has_read = False  # Whether any collector has ever succeeded.
        context = replace(config.context(clock), suspects=suspects, plan=self.files.plan)
        for name, settings in named((*config.collector, *config.scheduler, *config.pace)):
            source = self._sources[name] = settings.build(name, context)
            self._runners[name] = self._runner(name, source, settings.timeout)
            self._inputs = replace(self._inputs, plan=self._inputs.plan or source.plan)
            if source.schedule is not None:
                self._set_schedule(name, source.schedule)
        self.actuators = config.actuators(list(self._sources.values()))
        scheduler = next((x.type for x in config.scheduler if x.type != "file"), None)
        self._inputs = replace(self._inputs, scheduler=scheduler)
        if config.topology and (plan := self.files.plan) and plan.circuit_ports:
            self._sources[_PLAN] = PlanFile(config.topology, plan, config.load_plan)
            self._runners[_PLAN] = self._runner(_PLAN, self._sources[_PLAN], MINUTE)

    @property
    def collectors(self) -> list[Collector]:
        return [each for each in self._sources.values() if isinstance(each, Collector)]

    def sync_state(self, codec: StateCodec) -> None:
        """Save or restore each source's state. Restored jobs count until a scheduler answers."""
        stored = codec.value("schedules", dict[str, Schedule], self._schedules)
        for name, source in self._sources.items():
            if name in stored and isinstance(source, Scheduler):
                self._set_schedule(name, stored[name])
            source.sync_state(codec.within(source.state_key(name)))

    async def sweep(
        self, seconds: float | None, quietly: bool = False
    ) -> tuple[list[Batch], Inputs]:
        """Start a read of every source, and return what has arrived within `seconds`."""
        runners = self._runners
        for runner in runners.values():
            runner.tick()
        await asyncio.wait([x.task for x in runners.values() if x.task], timeout=seconds)
        self._check_collectors()
        batches, self._lines = self._lines, []
        paces: list[JobThroughput] = []
        for name, runner in runners.items():
            if not quietly:
                runner.log_changes()
            if (schedule := self._sources[name].schedule) is not None:
                self._set_schedule(name, schedule)
            for reading in runner.drain():
                match reading:
                    case Batch():
                        batches.append(reading)
                    case list():
                        batches += reading
                    case Schedule():
                        self._set_schedule(name, reading)
                    case Topology():
                        self.files = replace(self.files, plan=reading)
                        self._inputs = replace(self._inputs, plan=reading)
                    case tuple():
                        paces += reading
                    case _:
                        assert_never(reading)
        ages = {name: x.age for name, x in self._sources.items() if isinstance(x, Scheduler)}
        return batches, replace(
            self._inputs,
            sources=tuple(runner.health for runner in runners.values()),
            jobs_stale=any(not runners[name].health.up for name in ages),
            jobs_age=max(ages.values(), default=0.0),
            paces=tuple(paces),
        )

    async def read_lines(self, deadline: float) -> list[Batch]:
        """Read the logs between sweeps. The next sweep returns the same lines, for the engine."""
        batches: list[Batch] = []
        for log in (x for x in self._idle() if x.has_fresh_lines):
            if not (share := self._log_time[log]).is_used_up:
                with share.spend(), suppress(FabwatchError, TimeoutError):  # Its sweep reports it.
                    async with asyncio.timeout_at(deadline):
                        read = [x for x in await log.batches() if x.lines]
                    batches += read
                    self._lines += read
        return batches

    async def read_suspects(
        self, suspects: Callable[[], Iterable[Port]], deadline: float
    ) -> list[Batch]:
        """Read the suspects between sweeps, and return a quick batch for each link that changed."""
        batches = []
        for collector in (x for x in self._idle() if x.reads_suspects):
            with suppress(FabwatchError, TimeoutError):  # Its sweep reports that.
                async with asyncio.timeout_at(deadline):
                    batches.append(await collector.read_suspects(suspects()))
        return [x for x in batches if x]

    async def stop(self) -> None:
        await asyncio.gather(*(runner.stop() for runner in self._runners.values()))
        await asyncio.gather(*(source.close() for source in self._sources.values()))

    def _idle(self) -> Iterator[Collector]:
        """Yield the collectors that may be read now, if any can make use of a reading."""
        if any(x.reads_suspects for x in self.collectors) and not any(
            budget.warning for budget in self._budgets
        ):
            for name, source in self._sources.items():
                if isinstance(source, Collector) and self._runners[name].is_idle:
                    yield source

    def _runner(self, name: str, source: Source[Reading], timeout: float) -> Runner[Reading]:
        """Make a source's runner. A collector's ports must also fit in the port budget."""
        if not isinstance(source, Collector):
            return Runner(name, source.collect, self._clock, timeout, source.describe)
        budget, thread = PortBudget(self._budgets), DaemonThreadExecutor()

        async def read() -> list[Batch]:
            batches, now = await source.batches(), self._clock()
            # A batch of lines must not wait here, where a timeout would lose it.
            if any(x.ports or x.topology for x in batches) and budget.is_due(batches, now):
                return await thread.call(lambda: budget.admit(batches, now))
            return batches

        def describe(health: SourceHealth) -> SourceHealth:
            health = source.describe(replace(health, warnings=(), note=None))
            if warning := budget.warning:
                note = "; ".join(filter(None, (health.note, "over the port budget")))
                return replace(health, note=note, warnings=(*health.warnings, warning))
            return health

        return Runner(name, read, self._clock, timeout, describe)

    def _set_schedule(self, name: str, schedule: Schedule) -> None:
        if schedule is not self._schedules.get(name):
            self._schedules[name] = schedule
            schedules = self._schedules.values()
            self._inputs = replace(
                self._inputs,
                jobs=tuple(job for each in schedules for job in each.jobs),
                unschedulable=frozenset().union(*(each.unschedulable for each in schedules)),
            )

    def _check_collectors(self) -> None:
        """Raise SetupError if no collector can ever work, since running on would see nothing."""
        runners = {
            self._runners[name]: x for name, x in self._sources.items() if isinstance(x, Collector)
        }
        failures = [runner.failure for runner in runners]
        if not self.has_read and all(isinstance(each, SetupError) for each in failures):
            raise SetupError("; ".join(dict.fromkeys(map(str, failures))))
        self.has_read |= any(
            runner.health.last_success or (runner.health.sweeps and collector.may_start_later)
            for runner, collector in runners.items()
        )
