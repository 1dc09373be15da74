"""The emulator obeys its actuator."""

import numpy as np
import pytest

from fabwatch.actuators.base import ActuatorContext, Service
from fabwatch.actuators.emulator import EmulatorActuatorSettings
from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.emulator import EmulatorCollector
from fabwatch.config.schema import Config
from fabwatch.daemon.sources import Sources
from fabwatch.emulator.sources import EmulatedSources
from fabwatch.model.actions import Action, ActionState, ActionVerb
from fabwatch.model.topology import Port
from fabwatch.util.errors import InputError, NotFoundError
from tests.emulator.emulating import TRAIN, emulator, rise, row

TRUNK = {"node": "leaf01", "port": 9}


def actuator_of(emulated):
    sources, context = EmulatedSources(emulated, 0, 0), CollectorContext(lambda: 0, 60)
    collector = EmulatorCollector(emulated, sources, context)
    return EmulatorActuatorSettings().build(ActuatorContext(sources=[collector]))


def isolation(emulated, name):
    ports = emulated.fabric.wiring.ports
    end = list(map(str, ports)).index(name)
    ends = ports[end], ports[end ^ 1]
    return Action(1, ActionVerb.ISOLATE, name, ActionState.PENDING, 0, ports=ends)


def minutes(emulated, first, last):
    return [emulated.sample(60.0 * minute) for minute in range(first, last + 1)]


@pytest.mark.parametrize(
    ("fault", "counter"),
    [
        ({"kind": "flap", "every": "2m"}, "link_downs"),
        ({"kind": "link_errors"}, "symbol_errors"),
        ({"kind": "retraining", "every": "1m"}, "link_recoveries"),
    ],
)
async def test_a_fault_shows_only_while_its_link_is_in_service(fault, counter):
    emulated = emulator(fault | TRUNK, job=[TRAIN])
    actuator, action = actuator_of(emulated), isolation(emulated, "leaf01:9")
    before = minutes(emulated, 0, 10)
    await actuator.apply(action, None)
    assert (await actuator.read(action, None)).service is Service.OUT
    isolated = minutes(emulated, 11, 21)
    await actuator.undo(action, None)
    assert (await actuator.read(action, None)).service is Service.IN
    after = minutes(emulated, 22, 32)

    port = row(before[0], "leaf01:9")
    assert [rise(x, counter)[port] > 0 for x in (before, isolated, after)] == [True, False, True]
    assert rise([before[-1], isolated[-1]], "link_downs")[port] == 1
    assert isolated[-1].gauges["enabled"][[port, port ^ 1]].tolist() == [0, 1]
    assert isolated[-1].gauges["up"][[port, port ^ 1]].tolist() == [0, 0]
    assert after[-1].gauges["enabled"].all()


async def test_an_isolated_trunks_traffic_moves_to_the_others():
    emulated = emulator(job=[TRAIN])
    before = minutes(emulated, 0, 10)
    await actuator_of(emulated).apply(isolation(emulated, "leaf01:9"), None)
    after = minutes(emulated, 11, 21)
    uplinks = [row(before[0], f"leaf01:{port}") for port in range(9, 17)]
    sent_before, sent_after = (rise(x, "tx_bytes")[uplinks] for x in (before, after))
    assert sent_after[0] == 0
    assert np.all(sent_after[1:] > sent_before[1:])
    assert sent_after.sum() == pytest.approx(sent_before.sum(), rel=0.03)


async def test_isolating_a_lossy_trunk_gives_its_job_its_speed_back():
    emulated = emulator({"kind": "silent_loss"} | TRUNK, job=[TRAIN])
    before = minutes(emulated, 0, 5)
    await actuator_of(emulated).apply(isolation(emulated, "leaf01:9"), None)
    after, healthy = minutes(emulated, 6, 11), minutes(emulator(job=[TRAIN]), 0, 5)
    slow, fast, usual = (int(rise(x, "tx_bytes")[0]) for x in (before, after, healthy))
    assert slow < 0.98 * usual
    assert fast == pytest.approx(usual, rel=0.05)


async def test_the_switchs_end_is_disabled_and_an_administrators_shutdown_is_not_ours():
    emulated = emulator({"kind": "shutdown", "node": "node001", "port": "mlx5_0"})
    actuator = actuator_of(emulated)
    action = await actuator.prepare(isolation(emulated, "node001:mlx5_0"), None)
    assert action.ports[0].node == "leaf01"
    minutes(emulated, 0, 1)
    assert (await actuator.read(action, None)).service is Service.OUT_BY_OTHERS


@pytest.mark.parametrize("verb", [ActionVerb.ISOLATE, ActionVerb.DRAIN])
async def test_another_fabrics_target_is_not_found(verb):
    action = Action(1, verb, "gpu9", ActionState.PENDING, 0, ports=(Port("gpu9", "1"),))
    with pytest.raises(NotFoundError, match="gpu9 is not in the emulated fabric"):
        await actuator_of(emulator()).prepare(action, None)


async def test_a_drain_reaches_the_daemon_in_the_next_sweep():
    config = Config.model_validate({"collector": [{"type": "emulator", "fabric": "small"}]})
    sources = Sources(config, lambda: 0, tuple)
    actuator = EmulatorActuatorSettings().build(ActuatorContext(sources=sources.collectors))
    action = Action(1, ActionVerb.DRAIN, "node003", ActionState.PENDING, 0)
    await actuator.apply(action, None)
    assert (await actuator.read(action, None)).service is Service.OUT
    assert (await sources.sweep(None))[1].unschedulable == {"node003"}
    await actuator.undo(action, None)
    assert (await actuator.read(action, None)).service is Service.IN
    assert not (await sources.sweep(None))[1].unschedulable
    await sources.stop()


def test_the_actuator_needs_the_collector():
    with pytest.raises(InputError, match=r"needs a \[\[collector\]\]"):
        EmulatorActuatorSettings().build(ActuatorContext())
