"""Isolates the links and drains the hosts of an emulated fabric."""

from dataclasses import replace
from typing import Literal

from fabwatch.actuators.base import (
    Actuator,
    ActuatorContext,
    ActuatorSettings,
    DeviceState,
    Service,
)
from fabwatch.collectors.emulator import EmulatorCollector
from fabwatch.model.actions import Action, ActionVerb
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port
from fabwatch.util.errors import InputError, NotFoundError


class EmulatorActuatorSettings(ActuatorSettings):
    type: Literal["emulator"] = "emulator"  # Isolates and drains in the `emulator` collector.

    def build(self, context: ActuatorContext) -> "EmulatorActuator":
        for source in context.sources:
            if isinstance(source, EmulatorCollector):
                return EmulatorActuator(source)
        raise InputError('the emulator actuator needs a [[collector]] with type = "emulator"')


class EmulatorActuator(Actuator):
    verbs = (ActionVerb.ISOLATE, ActionVerb.DRAIN)

    def __init__(self, collector: EmulatorCollector) -> None:
        self._collector, self._emulator = collector, collector.emulator
        self._hosts = frozenset(collector.emulator.fabric.hosts)
        self._ports = {str(port): port for port in collector.emulator.fabric.wiring.ports}

    async def prepare(self, action: Action, snapshot: Snapshot) -> Action:
        if not (self._ends(action) if action.verb.on_link else action.target in self._hosts):
            raise NotFoundError(f"{action.target} is not in the emulated fabric")
        # As on a real fabric, the switch's end is the one to disable.
        ports = sorted(action.ports, key=lambda port: port.node in self._hosts)
        return replace(action, ports=tuple(ports))

    async def read(self, action: Action, snapshot: Snapshot) -> DeviceState:
        if not action.verb.on_link:
            if action.target in self._collector.schedule.unschedulable:
                return DeviceState(Service.OUT, f"{action.target} is drained")
            return DeviceState(Service.IN, f"{action.target} takes jobs")
        for port in self._ends(action):
            if port in self._emulator.isolated:
                return DeviceState(Service.OUT, f"{port} is disabled")
        for port in self._ends(action):
            if port in self._emulator.shut_down:
                return DeviceState(Service.OUT_BY_OTHERS, f"an administrator has shut {port} down")
        return DeviceState(Service.IN, f"{action.target} is enabled")

    async def apply(self, action: Action, snapshot: Snapshot) -> None:
        if action.verb.on_link:
            self._emulator.isolated |= {self._ends(action)[0]}
        else:
            self._set_drained(self._collector.schedule.unschedulable | {action.target})

    async def undo(self, action: Action, snapshot: Snapshot) -> None:
        if action.verb.on_link:
            self._emulator.isolated -= set(self._ends(action))
        else:
            self._set_drained(self._collector.schedule.unschedulable - {action.target})

    async def check(self) -> str:
        return "emulated, not a real fabric"

    def _ends(self, action: Action) -> list[Port]:
        return [self._ports[name] for name in map(str, action.ports) if name in self._ports]

    def _set_drained(self, hosts: frozenset[str]) -> None:
        self._collector.schedule = replace(self._collector.schedule, unschedulable=hosts)
