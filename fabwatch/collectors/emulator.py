"""Collects from the emulator."""

from typing import Literal

from pydantic import Field

from fabwatch.collectors.base import Collector, CollectorContext, CollectorSettings
from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.scenario import load_scenario
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.job import Schedule
from fabwatch.model.settings import ConfigPath
from fabwatch.util.tasks import DaemonThreadExecutor


class EmulatorSettings(CollectorSettings):
    type: Literal["emulator"] = "emulator"  # An emulated fabric, with its jobs.
    fabric: str | None = None  # A name or a shape. The default is the scenario's.
    scenario: ConfigPath | None = None  # A scenario file. The default is the demo's.
    seed: int = Field(default=0, ge=0)  # The same seed gives the same run.

    def build(self, name: str, context: CollectorContext) -> "EmulatorCollector":
        scenario = load_scenario(self.scenario, self.fabric)
        emulator = Emulator(scenario, self.seed, context.clock(), name)
        return EmulatorCollector(emulator, context)


class EmulatorCollector(Collector):
    note = "emulated, not a real fabric"

    def __init__(self, emulator: Emulator, context: CollectorContext) -> None:
        self.source = SourceInfo(emulator.source.name)
        self.emulator, self._clock = emulator, context.clock
        self.plan, self.schedule = emulator.fabric.topology, Schedule(emulator.jobs)
        self._reader = DaemonThreadExecutor()

    async def collect(self) -> Batch:
        return await self._reader.call(lambda: self.emulator.sample(self._clock()))
