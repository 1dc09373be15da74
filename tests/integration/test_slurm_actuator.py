"""The Slurm actuator against a real slurmctld, through scontrol and slurmrestd.

A slurmrestd before 23.02 cannot update nodes. There a stand-in takes its place, in front of the
same slurmctld.
"""

import re
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from fabwatch.actuators.base import ActuatorContext, Service
from fabwatch.actuators.slurm import SlurmActuatorSettings
from fabwatch.collectors.schedulers.slurm import SlurmSettings
from fabwatch.formats.schedulers import slurm_text
from fabwatch.model.actions import Action, ActionState, ActionVerb
from fabwatch.util.errors import InputError, NotFoundError, SourceError
from tests.support.deployment import DEPLOY, output
from tests.support.draining import daemon_with
from tests.support.slurm import slurm_cluster

LABEL = 'fabwatch action 7 on mgmt01, by ana: node001:mlx5_0 ↔ $(leaf) State=DOWN [a@b] "went down"'
DRAIN = Action(7, ActionVerb.DRAIN, "node001", ActionState.PENDING, 0, label=LABEL)
_ERROR = {"errors": [{"description": "Failure", "error": "Invalid user id"}]}


@pytest.fixture(scope="module")
def started():
    with slurm_cluster(rest=True, return_to_service=0) as cluster:
        yield cluster


@pytest.fixture
def cluster(started):
    yield started
    for host in out_of_service(started):
        started.run("scontrol", "cancel_reboot", host, check=False)
        started.run("scontrol", "update", f"NodeName={host}", "State=RESUME", check=False)


def out_of_service(cluster):
    lines = cluster.run("sinfo", "-h", "-N", "--states=drain,down,fail", "-o", "%N %E").splitlines()
    return {name: reason for name, _, reason in (x.partition(" ") for x in lines)}


def update(cluster, state, reason, host="node001"):
    cluster.run("scontrol", "update", f"NodeName={host}", f"State={state}", f"Reason={reason}")


def health_check(cluster, folder, verdict, host="node001"):
    (folder / "fabwatch").write_text(f"#!/bin/sh\necho '{verdict}'\n")
    (folder / "fabwatch").chmod(0o755)
    settings = {"FABWATCH": folder / "fabwatch", "SLURM_BIN": cluster.folder / "bin"}
    output(DEPLOY / "slurm/fabwatch-health-check", env=settings | {"SLURMD_NODENAME": host})


def stand_in(cluster, token, states=None):
    """The node routes of slurmrestd v0.0.41. `states` replaces what it says of every node."""

    async def show(request):
        name = request.match_info.get("name")
        text = cluster.run("scontrol", "show", "node", *filter(None, [name]), check=False)
        nodes = [
            {"name": name, "state": states or x.states, "reason": x.reason}
            | {"reason_set_by_user": x.user}
            for name, x in slurm_text.parse_nodes(text).items()
        ]
        return (
            web.json_response({"nodes": nodes}) if nodes else web.json_response(_ERROR, status=500)
        )

    async def change(request):
        if request.headers["X-SLURM-USER-TOKEN"] != token:
            return web.json_response(_ERROR, status=500)
        body, name = await request.json(), request.match_info["name"]
        (state,) = body.pop("state")
        fields = [f'{key}="{value}"' for key, value in body.items()]
        cluster.run("scontrol", "update", f"NodeName={name}", f"State={state}", *fields)
        return web.json_response({"errors": [], "warnings": []})

    app, root = web.Application(), "/slurm/v0.0.41"
    app.router.add_get(f"{root}/nodes", show)
    app.router.add_get(f"{root}/node/{{name}}", show)
    app.router.add_post(f"{root}/node/{{name}}", change)
    return TestServer(app)


@pytest.fixture
async def build():
    built = []

    def build(*schedulers, **keys):
        context = ActuatorContext([SlurmSettings(**each) for each in schedulers])
        built.append(SlurmActuatorSettings(**keys).build(context))
        return built[-1]

    yield build
    for each in built:
        await each.close()


@pytest.fixture
async def rest(cluster, monkeypatch):
    """The keys of a scheduler that may only read. An administrator's token is in $ADMIN."""
    monkeypatch.setenv("ADMIN", token := cluster.token())
    monkeypatch.setenv("READER", cluster.run("scontrol", "token", "username=daemon"))
    if cluster.version >= "23.02":
        yield {"socket": cluster.rest_socket, "token_env": "READER"}
    else:
        async with stand_in(cluster, token) as server:
            yield {"url": str(server.make_url("")), "token_env": "READER"}


@pytest.fixture(params=["scontrol", "slurmrestd"])
def actuator(request, cluster, build, rest):
    if request.param == "scontrol":
        return build({"bin_dir": cluster.folder / "bin"})
    return build(rest, token_env="ADMIN")


async def service(actuator, action=DRAIN):
    return (await actuator.read(action, None)).service


async def test_a_drain_is_written_read_back_and_undone(cluster, actuator):
    assert "4 nodes" in await actuator.check()
    assert await service(actuator) is Service.IN
    await actuator.apply(DRAIN, None)
    assert out_of_service(cluster) == {"node001": LABEL}
    assert await service(actuator) is Service.OUT
    assert await service(actuator, replace(DRAIN, label=LABEL[:17])) is Service.OUT_BY_OTHERS
    await actuator.undo(DRAIN, None)
    assert out_of_service(cluster) == {}
    assert await service(actuator) is Service.IN


@pytest.mark.parametrize("state", ["DRAIN", "DOWN", "FAIL"])
async def test_a_node_that_someone_takes_over_is_theirs(cluster, actuator, state):
    await actuator.apply(DRAIN, None)
    update(cluster, state, "bad DIMM")
    found = await actuator.read(DRAIN, None)
    assert found.service is Service.OUT_BY_OTHERS
    assert re.fullmatch(rf"node001 is .*{state}.*, by root: bad DIMM", found.detail)
    for write in (actuator.apply, actuator.undo):
        with pytest.raises(SourceError, match="bad DIMM"):
            await write(DRAIN, None)
    await actuator.release(DRAIN, None)
    assert out_of_service(cluster) == {"node001": "bad DIMM"}


@pytest.mark.parametrize("added", [" : also a bad DIMM", "\nalso a bad DIMM"])
async def test_a_reason_that_someone_adds_to_is_theirs(cluster, actuator, added):
    update(cluster, "DRAIN", LABEL + added)
    assert await service(actuator) is Service.OUT_BY_OTHERS


async def test_a_drained_node_that_stops_responding_is_undrained_and_stays_down(cluster, actuator):
    await actuator.apply(DRAIN, None)
    update(cluster, "DOWN", f"{LABEL} : Not responding")  # As slurmctld 23.02 and later do.
    assert await service(actuator) is Service.OUT
    await actuator.undo(DRAIN, None)
    state = cluster.run("sinfo", "-h", "-n", "node001", "-O", "StateComplete:")
    assert ("down" in state, "drain" in state) == (True, False)
    assert await service(actuator) is Service.IN


async def test_only_the_one_node_that_is_named_is_changed(cluster, actuator):
    for spelling in ("node001", "NODE001", "node001.ib.example.org"):
        assert await actuator.prepare(replace(DRAIN, target=spelling), None) == DRAIN
    for name in (
        *("ALL", "all", "node001,node002", "node001.x,node002.x", "node[001-004]", "rack1", "-x"),
        *("", "..", "node001/../nodes", "node001 node002", "node001\n", "node009", "localhost"),
    ):
        action = replace(DRAIN, target=name)
        for method in (actuator.prepare, actuator.apply, actuator.undo):
            with pytest.raises(NotFoundError, match="Slurm has no node"):
                await method(action, None)
    assert out_of_service(cluster) == {}


async def test_a_node_that_is_gone_ends_its_drain(actuator):
    assert await service(actuator, replace(DRAIN, target="node009")) is Service.OUT_BY_OTHERS


async def test_a_reboot_that_relies_on_the_drain_is_waited_for(cluster, build):
    actuator, job = build(bin_dir=cluster.folder / "bin"), cluster.submit(hosts=["node004"])
    action = replace(DRAIN, target="node004")
    await actuator.apply(action, None)
    cluster.run("scontrol", "reboot", "ASAP", "node004")
    with pytest.raises(SourceError, match="waits for a reboot"):
        await actuator.undo(action, None)
    cluster.run("scontrol", "cancel_reboot", "node004")
    cluster.cancel(job)


async def test_a_node_that_is_powering_up_for_a_job_is_not_drained(cluster, build):
    async with stand_in(cluster, "", ["MIXED", "POWERING_UP"]) as server:
        with pytest.raises(SourceError, match="would requeue"):
            await build(url=str(server.make_url(""))).apply(DRAIN, None)


async def test_the_readers_token_cannot_drain(cluster, build, rest):
    with pytest.raises(SourceError, match="Invalid user id"):
        await build(rest).apply(DRAIN, None)
    assert out_of_service(cluster) == {}


async def test_an_old_slurmrestd_is_named_and_scontrol_can_replace_it(cluster, build, rest):
    scheduler = {"socket": cluster.rest_socket, "token_env": "ADMIN"}
    if cluster.version < "23.02":
        with pytest.raises(SourceError, match=r"v0\.0\.38 cannot drain.*23\.02.*bin_dir"):
            await build(scheduler).prepare(DRAIN, None)
    assert await service(build(scheduler, bin_dir=cluster.folder / "bin")) is Service.IN


async def test_a_slurm_that_does_not_answer_is_an_error_and_not_a_missing_node(build, tmp_path):
    for script, said in [("echo Unable to contact >&2; exit 1", "Unable"), ("true", "no nodes")]:
        (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "scontrol").chmod(0o755)
        with pytest.raises(SourceError, match=said):
            await build(bin_dir=tmp_path).read(DRAIN, None)


async def test_the_schedulers_token_goes_to_no_other_server(build, monkeypatch):
    monkeypatch.setenv("READER", "secret")
    tokens = []

    async def record(request):
        tokens.append(request.headers.get("X-SLURM-USER-TOKEN"))
        return web.json_response({"nodes": [{"name": "node001", "state": ["IDLE"]}]})

    app = web.Application()
    app.router.add_get("/{path:.*}", record)
    async with TestServer(app) as server:
        url = str(server.make_url(""))
        for own in (url, f"{url}/other"):
            await build({"url": url, "token_env": "READER"}, url=own).read(DRAIN, None)
    assert tokens == ["secret", None]


async def test_keys_that_cannot_work_are_refused(build):
    with pytest.raises(InputError, match=r"scheduler's keys: token_env is for slurmrestd"):
        build({}, token_env="ADMIN")
    with pytest.raises(InputError, match="2 such schedulers"):
        build({"name": "east"}, {"name": "west"})


@pytest.mark.parametrize("verdict", ["OK: node001 is fit", "CRITICAL node001: a link is down"])
async def test_the_health_check_and_the_actuator_leave_each_other_alone(
    cluster, build, tmp_path, verdict
):
    actuator = build(bin_dir=cluster.folder / "bin")
    await actuator.apply(DRAIN, None)
    health_check(cluster, tmp_path, verdict)
    assert out_of_service(cluster) == {"node001": LABEL}
    await actuator.undo(DRAIN, None)
    health_check(cluster, tmp_path, "CRITICAL node001: a link is down")
    assert await service(actuator) is Service.OUT_BY_OTHERS


def test_a_job_keeps_running_through_a_daemons_drain(cluster, tmp_path):
    job = cluster.submit(hosts=["node003"], gpus=1)
    update(cluster, "DRAIN", "bad DIMM", "node002")
    sections = '[[scheduler]]\ntype = "slurm"\n[[actuator]]\ntype = "slurm"\n'
    with daemon_with(tmp_path, sections, env=cluster.environment) as daemon:
        status, said = daemon.run("drain", "node003", "--yes", "--comment", "loose cable")
        assert status == 0, said
        assert re.fullmatch(
            r"fabwatch action \d+ .*: loose cable", out_of_service(cluster)["node003"]
        )
        health_check(cluster, tmp_path, "OK: node003 is fit", "node003")
        waiting = cluster.submit(hosts=["node003"], gpus=1, wait=False)
        status, said = daemon.run("drain", "node002", "--yes")
        assert (status, "bad DIMM" in said) == (1, True), said
        assert daemon.run("undrain", "node002", "--yes")[0] == 1
        assert daemon.run("drain", "ALL", "--yes")[0] != 0
        assert out_of_service(cluster).keys() == {"node003", "node002"}
        assert (cluster.state(job), cluster.state(waiting)) == ("RUNNING", "PENDING")
        status, said = daemon.run("undrain", "node003", "--yes")
        assert status == 0, said
    assert out_of_service(cluster) == {"node002": "bad DIMM"}
    assert cluster.state(job) == "RUNNING"
    cluster.wait_for(waiting, "RUNNING")
    cluster.run("scancel", job, waiting)
