"""The UFM actuator, against a stand-in for UFM's REST API on loopback."""

import asyncio
from pathlib import Path

import pytest

from fabwatch.actuators.base import ActuatorContext, Service
from fabwatch.config.schema import Config
from fabwatch.formats.settings_file import validate
from fabwatch.model.actions import Action, ActionState, ActionVerb
from fabwatch.model.topology import Port, PortType
from fabwatch.util.errors import InputError, NotFoundError, SourceError
from tests.support.stand_ins import eventually
from tests.support.ufm import HOST, LEAF, Ufm

SPINE = {"Node_GUID": "0x0002c90300000030"}
NEAR, FAR = "fc6a1c0300000010_3", "0002c90300000030_7"


def isolating(*ports):
    return Action(1, ActionVerb.ISOLATE, str(ports[0]), ActionState.PENDING, 0, ports=ports)


TRUNK = isolating(
    Port("leaf01", "3", 0xFC6A1C0300000010, 3), Port("spine01", "7", 0x2C90300000030, 7)
)
HOST_LINK = isolating(
    Port("gpu01", "mlx5_0", 0x20, 1, type=PortType.ADAPTER),
    Port("leaf01", "33", 0xFC6A1C0300000010, 33),
)


@pytest.fixture
async def ufm():
    async with Ufm((LEAF, 3, SPINE, 7), (LEAF, 4, SPINE, 8), (LEAF, 33, HOST, 1)) as running:
        yield running


@pytest.fixture
async def build(ufm, monkeypatch):
    monkeypatch.setenv("SECRET", "hush")
    built = []

    def one(**keys):
        keys = {"type": "ufm", "url": ufm.url, "token_env": "SECRET"} | keys
        (settings,) = validate(Config, {"actuator": [keys]}, Path()).actuator
        built.append(settings.build(ActuatorContext()))
        return built[-1]

    yield one
    for actuator in built:
        await actuator.close()


async def service(actuator, action=TRUNK):
    return (await actuator.read(action, None)).service


@pytest.mark.parametrize(
    ("keys", "suffix", "api"),
    [
        ({}, "", "/ufmRestV3/"),
        ({}, "/ufmRest/", "/ufmRestV3/"),
        ({"token_env": None, "username": "fabwatch", "password_env": "SECRET"}, "/", "/ufmRest/"),
    ],
)
async def test_it_isolates_and_restores_one_port_and_leaves_the_rest(ufm, build, keys, suffix, api):
    ufm.marks = {"fc6a1c0300000010_4": ["MANUAL"]}
    actuator = build(url=ufm.url + suffix, **keys)
    assert await service(actuator) is Service.IN
    await actuator.apply(TRUNK, None)
    assert await service(build(**keys)) is Service.OUT  # As after a restart.
    await actuator.undo(TRUNK, None)
    assert await service(actuator) is Service.IN
    assert ufm.puts == [
        {"ports": [NEAR], "ports_policy": "UNHEALTHY", "action": "isolate"},
        {"ports": [NEAR], "ports_policy": "HEALTHY"},
    ]
    assert all(path.startswith(api) for _, path in ufm.requests)
    assert [x.identity for x in await actuator.isolated(None)] == ["0xfc6a1c0300000010:4"]
    assert "1 unhealthy port" in await actuator.check()


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ({NEAR: "MANUAL"}, Service.OUT),
        pytest.param({FAR: ["MANUAL"]}, Service.OUT, id="our mark, listed under its peer"),
        ({NEAR: "FLAPPING"}, Service.OUT_BY_OTHERS),
        ({FAR: ["NOISY"]}, Service.OUT_BY_OTHERS),
        ({NEAR: ["MANUAL", "FLAPPING"]}, Service.OUT_BY_OTHERS),
        ({NEAR: "MANUAL", FAR: "MANUAL"}, Service.OUT_BY_OTHERS),
        ({NEAR: []}, Service.OUT_BY_OTHERS),
    ],
)
async def test_only_one_manual_mark_can_be_its_own(ufm, build, marks, expected):
    ufm.marks = marks
    assert await service(build()) is expected


async def test_it_keeps_the_link_of_ufm_s_own_host(build):
    actuator = build(url="https://GPU01.example.org")  # This sends nothing.
    assert "where UFM runs" in await actuator.own_path(HOST_LINK, None)
    assert await actuator.own_path(TRUNK, None) is None


@pytest.mark.parametrize("port", [Port("leaf09", "3", 0x99, 3), Port("leaf1", "Ethernet1")])
async def test_a_port_that_ufm_does_not_know_is_not_in_service(build, port):
    for method in (build().prepare, build().read):
        with pytest.raises(NotFoundError, match=str(port)):
            await method(isolating(port), None)


@pytest.mark.parametrize(
    "answer",
    [
        {"text": "<html>Log in</html>", "content_type": "text/html"},
        {"text": ""},
        {"status": 204},
        {"text": "{}"},
        {"text": "[]"},
        {"text": '[{"UnhealthyGUID": "N/A", "UnhealthyPortNumber": 3, "Condition": "MANUAL"}]'},
        {"text": '[{"name": "fc6a1c0300000010_3"}]'},
        {"status": 503},
    ],
)
async def test_an_unclear_answer_is_an_error(ufm, build, answer):
    ufm.answers = {"GET": answer}
    with pytest.raises((SourceError, NotFoundError), match="UFM"):
        await service(build())


async def test_it_follows_no_redirect(ufm, build):
    moved = {"status": 307, "headers": {"Location": f"{ufm.url}/elsewhere"}}
    ufm.answers = {"GET": moved, "PUT": moved}
    for method in (build().read, build().apply):
        with pytest.raises(SourceError, match="HTTP 307"):
            await method(TRUNK, None)
    assert [path for _, path in ufm.requests] == ["/ufmRestV3/app/unhealthy_ports"] * 2


async def test_a_refusal_is_explained_without_the_secret(ufm, build):
    ufm.on_put = "refuse"
    with pytest.raises(SourceError, match="HTTP 403: check the credentials, and what they are"):
        await build().apply(TRUNK, None)
    ufm.logins["ufmRestV3"] = "Basic another"
    with pytest.raises(SourceError, match=r"^UFM answered HTTP 401: check the credentials$"):
        await build().check()


async def test_a_write_that_times_out_is_seen_when_it_lands(ufm, build):
    ufm.on_put = "hang"
    with pytest.raises(SourceError, match="no answer from UFM"):
        await build(timeout="1s").apply(TRUNK, None)
    assert await service(build()) is Service.IN
    ufm.obey(*ufm.late)
    assert await service(build()) is Service.OUT


async def test_it_waits_for_the_subnet_manager(ufm, build):
    ufm.on_put = "accept"
    writing = asyncio.create_task(build().apply(TRUNK, None))
    await eventually(lambda: len(ufm.requests) > 1)
    assert not writing.done()
    ufm.obey(*ufm.late)
    await writing
    assert await service(build()) is Service.OUT


async def test_a_write_with_no_effect_reads_back_as_in_service(ufm, build):
    ufm.on_put = "ignore"
    await build(timeout="2s").apply(TRUNK, None)
    assert len(ufm.puts) == 1
    assert await service(build()) is Service.IN


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"url": "ufm01"}, "starts with http"),
        ({"username": "fabwatch"}, "password_file or password_env"),
        ({"username": "fabwatch", "password_env": "SECRET"}, "not both"),
        ({"token_env": "UNSET"}, "unset or empty"),
    ],
)
async def test_bad_keys_fail_at_the_start(build, keys, message):
    with pytest.raises(InputError, match=message):
        build(**keys)
