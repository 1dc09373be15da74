"""The in-band actuator and its collector, on a simulated fabric with a real opensm."""

import os
import shlex
from dataclasses import replace

import pytest

from fabwatch.actuators.base import ActuatorContext, Service
from fabwatch.actuators.infiniband import InfinibandActuatorSettings
from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.infiniband.collector import InfinibandSettings
from fabwatch.collectors.infiniband.local_port import DevicePair
from fabwatch.engine.engine import Engine
from fabwatch.formats.infiniband.ibnetdiscover import Cable
from fabwatch.model.actions import Action, ActionState, ActionVerb
from fabwatch.model.snapshot import Inputs
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Port
from fabwatch.util.errors import InputError, NotFoundError, SourceError
from fabwatch.util.units import DAY
from tests.support.processes import need
from tests.support.rig import START, rules


class Site:
    """A collector, an engine and the actuator. The commands that they start are in the lab."""

    def __init__(self, lab, patch):
        self.lab, self._patch = lab, patch
        self.now, self.actions, self.collector = START, (), None

    async def start(self, node=None, **settings):
        """Start, or restart with the collector's saved state."""
        for name, value in self.lab.env(node).items():
            self._patch.setenv(name, value)
        self._patch.chdir(self.lab.directory)
        context = CollectorContext(lambda: self.now, 10, suspects=self._isolated)
        old, arrays = self.collector, {}
        self.collector = InfinibandSettings(forwarding_tables=False, **settings).build(
            "ib", context
        )
        if old:
            old.sync_state(StateCodec(arrays, loading=False))
            self.collector.sync_state(StateCodec(arrays, loading=True))
            await old.close()
            self.lab.reap()
        self.engine = Engine(rules(), 10)
        self.actuator = InfinibandActuatorSettings().build(ActuatorContext((), [self.collector]))
        await self.sweep()

    async def sweep(self, seconds=10):
        self.now += seconds
        self.batch = batch = await self.collector.collect()
        await self.collector.discoverer.refresh.wait()
        self.snapshot, _ = self.engine.step(self.now, [batch], Inputs(actions=self.actions))

    def gauge(self, name, port):
        return self.batch.gauges[name][list(map(str, self.batch.ports)).index(port)]

    async def prepare(self, port):
        wiring = self.snapshot.wiring
        index = list(map(str, wiring.ports)).index(port)
        ports = wiring.ports[index], wiring.ports[wiring.far[index]]
        action = Action(1, ActionVerb.ISOLATE, port, ActionState.DONE, self.now, ports=ports)
        return await self.actuator.prepare(action, self.snapshot)

    async def isolate(self, port):
        action = await self.prepare(port)
        assert await self.own_path(action) is None
        await self.actuator.apply(action, self.snapshot)
        self.lab.settle()
        self.actions += (action,)
        self.snapshot = replace(self.snapshot, actions=self.actions)
        return action

    async def own_path(self, action):
        return await self.actuator.own_path(action, self.snapshot)

    async def read(self, action):
        return (await self.actuator.read(action, self.snapshot)).service

    def _isolated(self):
        return [port for each in self.actions for port in each.ports]


@pytest.fixture
async def site(lab, monkeypatch):
    site = Site(lab, monkeypatch)
    yield site
    await site.collector.close()


def wrap_ibportstate(folder, monkeypatch, script):
    path = folder / "ibportstate"
    path.write_text(f"#!/bin/sh\nreal={need('ibportstate', 'infiniband-diags')}\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def test_it_needs_an_infiniband_collector():
    with pytest.raises(InputError, match='type = "infiniband"'):
        InfinibandActuatorSettings().build(ActuatorContext())


@pytest.mark.parametrize(
    ("node", "ends"),
    [
        ("node001-mlx5_0", ["leaf01:35", "spine02:3", "leaf02:2"]),
        ("spine02", ["spine02:1", "spine02:3", "leaf02:2"]),
        ("leaf02", ["spine02:1", "leaf02:35", "leaf02:2"]),
    ],
)
async def test_it_disables_the_nearer_switch_end_and_enables_it_again(site, node, ends):
    await site.start(node)
    assert f"{site.lab.topology.nodes[node].guid:#018x}" in await site.actuator.check()
    for target, end in zip(("spine02:1", "leaf02:35", "node002:mlx5_1"), ends, strict=True):
        action = await site.isolate(target)
        assert [f"{node}:{port}" for node, port in site.lab.disabled()] == [end]
        assert await site.read(action) is Service.OUT
        await site.actuator.undo(action, site.snapshot)
        site.lab.settle()
        assert not site.lab.disabled()
        assert await site.read(action) is Service.IN


@pytest.mark.parametrize("method", ["direct", "commands"])
async def test_the_next_sweep_sees_a_disable_that_moved_no_counter(site, method):
    await site.start(method=method)
    await site.sweep()
    for port in ("leaf01:34", "leaf01:36"):  # The rotation cannot come to both by chance.
        action = await site.prepare(port)
        await site.actuator.apply(action, site.snapshot)
        await site.sweep()
        assert site.gauge("enabled", port) == 0
        await site.actuator.undo(action, site.snapshot)
        await site.sweep()
        assert site.gauge("enabled", port) == 1


async def test_its_own_path_counts_what_is_isolated_and_what_no_sweep_has_seen(site):
    await site.start()
    assert "own link" in await site.own_path(await site.prepare("leaf01:1"))
    await site.isolate("leaf01:33")
    site.lab.link_down("leaf01", 34)
    assert await site.own_path(await site.prepare("leaf01:35")) is None
    site.lab.disable("spine02", 2)
    assert "could not reach spine02" in await site.own_path(await site.prepare("leaf01:35"))


async def test_a_stale_route_never_reaches_another_switch_s_port(site):
    await site.start()
    action = await site.prepare("spine01:3")
    site.lab.console(*(f'Unlink "leaf01"[{port}]' for port in (33, 35)))
    site.lab.console('Link "leaf01"[33] "spine02"[1]', 'Link "leaf01"[35] "spine01"[1]')
    await site.actuator.apply(action, site.snapshot)
    assert site.lab.disabled() == {("spine01", 3)}


async def test_a_port_that_now_leads_elsewhere_is_left_alone(site):
    await site.start()
    action = await site.prepare("leaf01:3")
    site.lab.console('Unlink "leaf01"[3]', 'Unlink "leaf01"[4]')
    site.lab.console('Link "leaf01"[3] "node004-mlx5_0"[1]')
    with pytest.raises(SourceError, match="leaf01:3 no longer leads to node003"):
        await site.actuator.apply(action, site.snapshot)
    assert not site.lab.disabled()


async def test_it_tells_another_s_disable_from_a_dead_link_and_from_no_answer(site):
    await site.start()
    action = await site.prepare("spine02:3")
    site.lab.link_down("spine02", 3)
    assert await site.read(action) is Service.IN
    site.lab.disable("leaf02", 35)
    assert await site.read(action) is Service.OUT_BY_OTHERS
    site.lab.drop("spine02", 100, attribute=0x15)
    with pytest.raises(SourceError, match="cannot read the state of spine02:3"):
        await site.read(action)


async def test_undo_does_not_bounce_a_link_that_is_back(site):
    await site.start()
    await site.actuator.undo(await site.prepare("leaf01:35"), site.snapshot)
    assert "LinkUp" in site.lab.run(["smpquery", "-D", "portinfo", "0,1", "35"]).stdout


async def test_an_isolated_cable_is_remembered_for_weeks_and_a_pulled_one_is_not(site):
    await site.start()
    action = await site.isolate("leaf01:36")
    site.lab.link_down("leaf02", 3)
    site.actions += (replace(await site.prepare("leaf02:3"), state=ActionState.PROPOSED),)
    for _ in range(2):
        for _ in range(4):
            await site.sweep(3 * DAY)
        await site.start()
    names = set(map(str, site.snapshot.wiring.ports))
    assert "spine02:2" in names
    assert "node003:mlx5_1" not in names
    assert await site.read(action) is Service.OUT
    await site.actuator.undo(action, site.snapshot)
    assert not site.lab.disabled()


async def test_undo_needs_no_cable_and_a_replaced_switch_ends_the_isolation(site):
    await site.start()
    action = await site.isolate("leaf01:36")
    site.collector.discoverer.inventory.known.cables.pop(
        (action.ports[0].guid, action.ports[0].number)
    )
    assert await site.read(action) is Service.OUT
    await site.actuator.undo(action, site.snapshot)
    assert not site.lab.disabled()

    old = action.ports[0]._replace(guid=0x99)
    assert await site.read(replace(action, ports=(old, action.ports[1]))) is Service.OUT_BY_OTHERS
    with pytest.raises(SourceError, match="has discovered leaf01"):
        await site.read(replace(action, ports=(old, Port("elsewhere", "1", 0x98, 1))))


async def test_it_refuses_what_it_cannot_do_safely(site):
    await site.start(exclude=("node004",))
    known, trunk = site.collector.discoverer.inventory.known, await site.prepare("leaf01:35")

    async def refusal(*ports):
        with pytest.raises(NotFoundError) as error:
            await site.actuator.prepare(replace(trunk, ports=ports), site.snapshot)
        return str(error.value)

    ports = {str(port): port for port in site.snapshot.wiring.ports}
    assert "has discovered" in await refusal(Port("sw1", "Ethernet1"), Port("sw2", "Ethernet1"))
    assert "has discovered" in await refusal(trunk.ports[0])
    assert "has discovered" in await refusal(trunk.ports[0], ports["spine02:2"])
    assert "excluded" in await refusal(ports["leaf01:4"], ports["node004:mlx5_0"])
    a, b = ports["node002:mlx5_0"], ports["node003:mlx5_0"]
    known.cables[a.guid, 1] = Cable((b.guid, 1), None, None)
    assert "no switch" in await refusal(a, b)
    site.collector.tools.pair = DevicePair("mlx5_0", "smi0", (1, 2, 3, 4))
    assert "XDR fabric; use the ufm actuator" in await refusal(*trunk.ports)
    site.collector.tools.pair = None
    guid = trunk.ports[0].guid
    known.devices[guid] = known.devices[guid]._replace(description="MF0;leaf01:Q3400_RA/U1")
    assert "XDR fabric; use the ufm actuator" in await refusal(*trunk.ports)


async def test_with_two_collectors_it_uses_the_one_that_knows_the_port(site):
    await site.start()
    other = InfinibandSettings(device="absent0").build("other", CollectorContext(float, 10))
    site.actuator = InfinibandActuatorSettings().build(ActuatorContext((), [other, site.collector]))
    assert await site.read(await site.isolate("leaf01:35")) is Service.OUT
    await other.close()


async def test_the_collector_s_keys_are_used_and_the_m_key_is_on_no_command_line(
    site, tmp_path, monkeypatch
):
    monkeypatch.setenv("M_KEY", "0x1122334455667788")
    await site.start(device="ibsim0", port=1, m_key_env="M_KEY")
    said = tmp_path / "said"
    script = f'echo "$@" > {shlex.quote(str(said))}; cat "$6" >> {shlex.quote(str(said))}'
    wrap_ibportstate(tmp_path, monkeypatch, f'{script}; $real "$@" >/dev/null; echo lost; exit 255')
    action = await site.prepare("leaf01:35")
    with pytest.raises(SourceError, match="ibportstate: lost"):
        await site.actuator.apply(action, site.snapshot)
    assert await site.read(action) is Service.OUT
    command, key = said.read_text().splitlines()
    assert command.startswith("-C ibsim0 -P 1 --config /")
    assert command.endswith(" --Direct 0,1 35 disable")
    assert "1122" not in command
    assert key == "m_key=0x1122334455667788"
