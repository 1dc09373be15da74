"""The gNMI actuator, against real gRPC servers on loopback."""

from pathlib import Path

import grpc
import pytest

from fabwatch.actuators import gnmi
from fabwatch.actuators.base import ActuatorContext, Service
from fabwatch.config.schema import Config
from fabwatch.formats.settings_file import validate
from fabwatch.model.actions import Action, ActionState, ActionVerb
from fabwatch.model.topology import Port
from fabwatch.util.errors import InputError, NotFoundError, SourceError
from tests.support.gnmi import Switch, certificates, interface, managed_at, neighbour
from tests.support.telemetry import Bench

PORT = "/interfaces/interface[name=Ethernet1]"


def isolating(*names):
    ports = tuple(Port(*name.split(":", 1)) for name in names)
    return Action(1, ActionVerb.ISOLATE, names[0], ActionState.PENDING, 0, ports=ports)


TRUNK = isolating("leaf1:Ethernet1", "spine1:Ethernet7")


def settings_of(**keys):
    return validate(Config, {"actuator": [{"type": "gnmi", **keys}]}, Path()).actuator[0]


class Site(Bench):
    """Switches, and a collector that has read them."""

    def __init__(self):
        super().__init__()
        self.switches = []

    async def switch(self, leaves=(), name="leaf1", reader=(), **options):
        switch = await Switch(name, interface("Ethernet1") | dict(leaves), **options).start()
        self.switches.append(switch)
        keys = {"targets": [switch.address], "tls": False} | dict(reader)
        self.step(await self.add(type="gnmi", **keys).collect())
        return switch

    def actuator(self, **keys):
        context = ActuatorContext([x.settings for x in self.collectors], self.collectors)
        return settings_of(**keys).build(context)

    async def service(self, action=TRUNK, **keys):
        return (await self.actuator(**keys).read(action, self.snapshot)).service


@pytest.fixture
async def site():
    async with Site() as made:
        yield made
    for switch in made.switches:
        await switch.stop()


@pytest.mark.parametrize(
    ("name", "encoding", "wraps"),
    [
        ("Ethernet1", "PROTO", False),
        ("et-0/0/1:2", "JSON", False),
        ("port[1]", "JSON_IETF", False),
        ("port(1)", "PROTO", False),
        ("Ethernet0", "JSON_IETF", True),
    ],
)
async def test_it_sets_one_leaf_of_the_interface_as_the_switch_spells_it(
    site, name, encoding, wraps
):
    escaped = name.replace("]", "\\]")
    leaves = interface(escaped) | {f"/interfaces/interface[name={escaped}]/state/name": name}
    switch = await site.switch(leaves, encoding=encoding, reader={"origin": "openconfig"})
    switch.wraps = wraps
    action = isolating(f"leaf1:{name.replace(']', ')')}")
    assert action.ports[0] in site.snapshot.wiring.ports
    assert await site.service(action) is Service.IN
    await site.actuator().apply(action, site.snapshot)
    assert await site.service(action) is Service.OUT
    await site.actuator().undo(action, site.snapshot)
    assert await site.service(action) is Service.IN

    elements = [("interfaces", {}), ("interface", {"name": name}), ("config", {}), ("enabled", {})]
    for request, value in zip(switch.sets, (b"false", b"true"), strict=True):
        assert [field.name for field, _ in request.ListFields()] == ["update"]
        (update,) = request.update
        assert [(x.name, dict(x.key)) for x in update.path.elem] == elements
        assert (update.path.origin, update.val.json_ietf_val) == ("openconfig", value)


async def test_its_own_login_writes_over_the_collector_s_tls(site, tmp_path, monkeypatch):
    tls = certificates(tmp_path)
    monkeypatch.setenv("READER", "quiet")
    (tmp_path / "writer").write_text("hush\n")
    reader = {"tls": True, "ca_file": tls.ca, "cert_file": tls.client, "key_file": tls.client_key}
    reader |= {"username": "reader", "password_env": "READER"}
    switch = await site.switch(tls=tls, login=("reader", "quiet"), reader=reader)
    switch.writer = "writer", "hush"
    with pytest.raises(SourceError, match=r"^leaf1 \(.*\): the Set failed: permission denied$"):
        await site.actuator().apply(TRUNK, site.snapshot)
    with pytest.raises(SourceError, match=r"refused the login: check username and the password$"):
        await site.service(username="writer", password_env="READER")
    assert await site.service() is Service.IN

    actuator = site.actuator(username="writer", password_file=tmp_path / "writer")
    assert "leaf1" in await actuator.check()
    assert not switch.sets
    await actuator.apply(TRUNK, site.snapshot)
    assert await site.service() is Service.OUT


async def test_its_own_certificates_are_not_dropped_for_a_collector_without_tls(site, tmp_path):
    await site.switch()
    with pytest.raises(SourceError):
        await site.service(ca_file=certificates(tmp_path).ca)


async def test_it_takes_the_end_on_a_switch_that_it_may_change(site):
    cables = neighbour("Ethernet1", "spine1", "Ethernet7") | neighbour("Ethernet2", "gpu01", "eth2")
    await site.switch(interface("Ethernet2") | cables)
    spine = await site.switch(interface("Ethernet7"), "spine1")
    host_link = isolating("gpu01:eth2", "leaf1:Ethernet2")
    assert (await site.actuator().prepare(host_link, site.snapshot)).ports[0].node == "leaf1"
    only_spine = site.actuator(targets=[spine.address])
    assert (await only_spine.prepare(TRUNK, site.snapshot)).ports == TRUNK.ports[::-1]
    with pytest.raises(NotFoundError, match="no end of gpu01:eth2"):
        await only_spine.prepare(host_link, site.snapshot)


async def test_it_changes_no_host_even_one_that_speaks_gnmi(site, tmp_path):
    await site.switch(name="gpu01")
    site.snapshot.wiring.is_host[:] = True
    with pytest.raises(NotFoundError):
        await site.actuator().prepare(isolating("gpu01:Ethernet1"), site.snapshot)


@pytest.mark.parametrize(
    "change",
    [{"/system/state/hostname": "leaf2"}, {"/lldp/state/system-name": "leaf2.example.org"}],
)
async def test_it_leaves_another_switch_that_has_taken_the_address(site, change):
    switch = await site.switch()
    switch.leaves |= change
    actuator = site.actuator()
    for method in (actuator.read, actuator.apply, actuator.undo):
        with pytest.raises(SourceError, match="it now answers as leaf2"):
            await method(TRUNK, site.snapshot)
    assert not switch.sets


async def test_it_does_not_choose_between_two_switches_of_one_name(site):
    await site.switch()
    await site.switch()
    with pytest.raises(SourceError, match="2 of the gnmi collectors' targets answer as leaf1"):
        await site.service()


async def test_a_switch_without_lldp_is_known_by_its_host_name(site):
    await site.switch(name="leaf1.example.org", refuses=("/lldp",))
    assert await site.service() is Service.IN


@pytest.mark.parametrize("name", ["Ethernet9", "*"])
async def test_an_unknown_interface_is_an_error(site, name):
    await site.switch()
    with pytest.raises(SourceError, match="no admin-status"):
        await site.service(isolating(f"leaf1:{name}"))


@pytest.mark.parametrize("code", ["UNIMPLEMENTED", "INTERNAL", "PERMISSION_DENIED"])
async def test_a_config_that_cannot_be_read_is_an_error(site, code):
    switch = await site.switch(refuses=("/interfaces/interface/config",))
    switch.bad_path = grpc.StatusCode[code]
    with pytest.raises(SourceError, match="leaf1"):
        await site.service()


@pytest.mark.parametrize("status", ["DOWN", "TESTING"])
async def test_an_interface_that_something_else_holds_down_is_not_its_own(site, status):
    await site.switch({f"{PORT}/state/admin-status": status, f"{PORT}/config/enabled": True})
    assert await site.service() is Service.OUT_BY_OTHERS


async def test_a_write_that_times_out_is_seen_when_it_lands(site):
    switch = await site.switch()
    switch.on_set = "hang"
    with pytest.raises(SourceError, match="the Set failed: deadline exceeded"):
        await site.actuator(timeout="1s").apply(TRUNK, site.snapshot)
    assert await site.service() is Service.IN
    switch.send(*switch.late)
    assert await site.service() is Service.OUT


async def test_a_write_with_no_effect_does_not_read_back_as_done(site):
    switch = await site.switch()
    switch.on_set = "ignore"
    await site.actuator().apply(TRUNK, site.snapshot)
    assert await site.service() is Service.IN
    switch.on_set = "configure"
    await site.actuator().apply(TRUNK, site.snapshot)
    with pytest.raises(SourceError, match="enabled = false and admin-status UP"):
        await site.service()


@pytest.mark.parametrize(
    ("holder", "reason"),
    [
        ("Management1", None),
        ("Ethernet1", "the interface by which leaf1 is managed"),
        ("Loopback0", "in band, at Loopback0"),
        ("Ethernet2", "in band, at Ethernet2"),
    ],
)
async def test_it_refuses_where_the_switch_is_managed_in_band(site, holder, reason):
    await site.switch(managed_at(holder, "127.0.0.1") | managed_at("Vlan9", "192.0.2.9"))
    found = await site.actuator(out_of_band=True).own_path(TRUNK, site.snapshot)
    assert reason in found if reason else found is None


async def test_an_address_that_no_interface_has_needs_out_of_band(site, monkeypatch):
    async def elsewhere(target):
        return {"192.0.2.1"}  # It is only compared. The connection is still to loopback.

    await site.switch()
    assert await site.actuator().own_path(TRUNK, site.snapshot) is None
    monkeypatch.setattr(gnmi, "_resolve", elsewhere)
    assert "set out_of_band" in await site.actuator().own_path(TRUNK, site.snapshot)
    vouched = site.actuator(out_of_band=True)
    assert await vouched.own_path(TRUNK, site.snapshot) is None
    assert "is managed" in await vouched.own_path(isolating("leaf1:mgmt0"), site.snapshot)


def test_it_needs_a_collector():
    with pytest.raises(InputError, match="needs a gnmi collector"):
        settings_of().build(ActuatorContext())
