"""Runs the real monitor, guards and record over a scripted fabric and a device that obeys."""

from pathlib import Path

from fabwatch.actuators.base import Actuator, DeviceState, Service
from fabwatch.config.schema import Config
from fabwatch.daemon.actions import Actions
from fabwatch.daemon.monitor import Monitor
from fabwatch.formats.settings_file import validate
from fabwatch.model.actions import ActionRequest, ActionVerb
from fabwatch.model.controls import Command, Remark
from fabwatch.model.event_log import EntryType
from fabwatch.model.snapshot import Inputs
from fabwatch.util.errors import SourceError
from tests.support.event_log import stored_entries


class Device(Actuator):
    """A switch and a scheduler in one. With `disables` false, a link stays up, as under UFM."""

    verbs = (ActionVerb.ISOLATE, ActionVerb.DRAIN)

    def __init__(self, rig, disables=True):
        self.rig, self.disables = rig, disables
        self.out, self.theirs, self.writes = set(), set(), []
        self.answers = self.obeys = True
        self.after_write = lambda: None

    async def read(self, action, snapshot):
        if not self.answers:
            raise SourceError("the device does not answer")
        if action.target in self.theirs:
            return DeviceState(Service.OUT_BY_OTHERS, f"ana has taken {action.target} out")
        is_out = action.target in self.out
        return DeviceState(
            Service.OUT if is_out else Service.IN, f"it is {'out' if is_out else 'in'}"
        )

    async def isolated(self, snapshot):
        if not (self.answers or self.disables):
            raise SourceError("the device does not answer")
        return [port for port in snapshot.wiring.ports if str(port) in self.theirs]

    async def apply(self, action, snapshot):
        self._write(action.target, True)

    async def undo(self, action, snapshot):
        self._write(action.target, False)

    async def check(self):
        return "a stand-in"

    def _write(self, target, out):
        self.writes.append((target, out))
        if not self.obeys:
            raise SourceError("the device refused")
        self.set(target, out)
        self.after_write()

    def set(self, target, out):
        (self.out.add if out else self.out.discard)(target)
        if ":" in target and self.disables:
            (self.rig.down if out else self.rig.up)(target)
            self.rig.set(target, enabled=not out)


class NoSources:
    def sync_state(self, codec):
        pass


class Site:
    def __init__(self, folder, rig, actuator=True, disables=True, rules=None, **settings):
        self.folder, self.rig, self.device = folder, rig, Device(rig, disables)
        config = {"interval": rig.interval, "actions": settings, "rules": rules or {}}
        self.config = validate(Config, config | {"history": {"budget": 0}}, Path())
        self.actuators, self.stale = {"device": self.device} if actuator else {}, None
        self.start()

    def start(self):
        self.monitor = Monitor(self.config, self.folder, lambda: self.rig.now, NoSources())
        self.actions = Actions(self.config, self.monitor, self.actuators, lambda: self.stale)

    async def stop(self):
        await self.actions.close()
        await self.monitor.close()

    async def step(self, count=1, each=None):
        rig = self.rig
        for _ in range(count):
            rig.now += rig.interval
            if each:
                each()
            drained = frozenset(x for x in self.device.out | self.device.theirs if ":" not in x)
            inputs = Inputs(rig.plan, rig.jobs, rig.sources, unschedulable=drained, **rig.inputs)
            await self.monitor.step(rig.batches(), inputs)
            self.actions.after_step()
            await self.actions.idle()
            assert not self.monitor.failures.pop_recent()
            assert not self.snapshot.failed_parts

    async def flap(self, *names, steps=3):
        def bounce():
            for name in names:
                if self.rig.gauges[name]["up"]:
                    self.rig.bounce(name)

        await self.step(steps, bounce)

    async def ask(self, verb, target, **options):
        return await self.actions.request(ActionRequest(ActionVerb(verb), target, "ana", **options))

    async def repaired(self):
        command = Command("repaired", self.incident.id, Remark(self.rig.now, "ana"))
        await self.monitor.command(command)

    @property
    def snapshot(self):
        return self.monitor.snapshot

    @property
    def incident(self):
        (only,) = self.snapshot.incidents
        return only

    @property
    def record(self):
        return self.actions.page(0, 1000)[0][::-1]

    @property
    def states(self):
        return [(x.verb, x.target, x.state) for x in self.record]

    @property
    def log(self):
        types = EntryType.ACTION, EntryType.BREAKER_TRIPPED, EntryType.BREAKER_RESET
        entries = stored_entries(self.monitor.records, types)
        return [
            (x.by, x.after["verb"], x.after["state"]) if x.after else (x.by, x.type)
            for x in entries
        ]
