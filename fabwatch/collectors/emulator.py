"""Collects from the emulator."""

from typing import Literal

from pydantic import Field

from fabwatch.collectors.base import Collector, CollectorContext, CollectorSettings
from fabwatch.collectors.clocks import SourceClock
from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.scenario import load_scenario
from fabwatch.emulator.sources import EmulatedSources
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.job import Schedule
from fabwatch.model.settings import ConfigPath
from fabwatch.util.tasks import DaemonThreadExecutor


class EmulatorSettings(CollectorSettings):
    type: Literal["emulator"] = "emulator"  # An emulated fabric, with its jobs.
    fabric: str | None = None  # A name or a shape. The default is the scenario's.
    scenario: ConfigPath | None = None  # A scenario file. The default has three faults.
    seed: int = Field(default=0, ge=0)  # The same seed gives the same run.

    def build(self, name: str, context: CollectorContext) -> "EmulatorCollector":
        scenario = load_scenario(self.scenario, self.fabric)
        start = context.clock()
        emulator = Emulator(scenario, self.seed, start, name)
        return EmulatorCollector(emulator, EmulatedSources(emulator, self.seed, start), context)


class EmulatorCollector(Collector):
    note = "emulated, not a real fabric"
    schedule: Schedule

    def __init__(
        self, emulator: Emulator, sources: EmulatedSources, context: CollectorContext
    ) -> None:
        self.source = SourceInfo(emulator.source.name)
        self.emulator, self._clock = emulator, context.clock
        self.plan = emulator.circuits.plan(emulator.fabric.topology)
        self.schedule = Schedule(emulator.jobs)
        self._sources, self._reader = sources, DaemonThreadExecutor()
        self._own_clocks: dict[int, SourceClock] = {}  # By the id of a source's ports.

    async def collect(self) -> list[Batch]:
        return await self._reader.call(lambda: self.read(self._clock()))

    def read(self, now: float) -> list[Batch]:
        """Read the emulated sources, and correct their clocks as the real collectors do."""
        batches = self._sources.read(now)
        if not any(x.kind == "wrong_clock" for x in self.emulator.scenario.source_fault):
            return batches
        clocks = self._own_clocks
        return [clocks.setdefault(id(x.ports), SourceClock()).redate(x, now) for x in batches]
