"""The Kubernetes actuator against a real API server, with the Helm chart's own permissions."""

import itertools
import json
from dataclasses import replace

import pytest
import yaml

from fabwatch.actuators.base import ActuatorContext, Service
from fabwatch.actuators.kubernetes import KubernetesActuatorSettings
from fabwatch.collectors.http import HttpClient
from fabwatch.collectors.schedulers.kubernetes import KubernetesSettings
from fabwatch.model.actions import Action, ActionState, ActionVerb
from fabwatch.util.errors import InputError, NotFoundError, SourceError
from tests.support.draining import daemon_with
from tests.support.kube_apiserver import kube_apiserver
from tests.support.kubernetes import node

LABEL = 'fabwatch action 7 on mgmt01, by ana: gpu1:mlx5_0 ↔ "leaf" 😀 a/b\\c went down'
TAINT = {"key": "example.org/bad-dimm", "effect": "NoSchedule"}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder))
        patch.setenv("KUBECONFIG", str(folder / "none"))
        with kube_apiserver(folder) as server:
            server.create({"metadata": {"name": "ops"}}, "Namespace")
            reads = {"scheduler": [{"type": "kubernetes"}]}
            (folder / "reader").write_text(server.install_chart("reader", reads))
            writes = {"scheduler": [], "actuator": [{"type": "kubernetes"}]}
            (folder / "writer").write_text(server.install_chart("writer", writes))
            yield server


def add_node(server, name):
    """One with someone else's taint, annotation and condition."""
    made = node(name)
    made["spec"]["taints"], made["metadata"]["annotations"] = [TAINT], {"owner": "ana"}
    server.create(made, "Node")


@pytest.fixture
def drain(server):
    add_node(server, name := f"host{next(_numbers)}")
    return Action(7, ActionVerb.DRAIN, name, ActionState.PENDING, 1.8e9 + 0.25, label=LABEL)


@pytest.fixture
async def build(server):
    built = []
    reader = {"url": server.url, "token_file": server.folder / "reader", "ca_file": server.files.ca}

    def build(scheduler=reader, **keys):
        context = ActuatorContext([KubernetesSettings(**scheduler)])
        built.append(KubernetesActuatorSettings(**keys).build(context))
        return built[-1]

    yield build
    for each in built:
        await each.close()


@pytest.fixture
def actuator(server, build):
    return build(token_file=server.folder / "writer")


def shown(server, name):
    found = json.loads(server.send("GET", f"api/v1/nodes/{name}"))
    conditions = {x.pop("type"): x for x in found["status"]["conditions"]}
    return {**found["spec"], "annotations": found["metadata"]["annotations"], **conditions}


def kubectl(server, name, cordoned):
    """The request of `kubectl cordon` or `uncordon`."""
    patch = {"spec": {"unschedulable": cordoned or None}}
    server.send("PATCH", f"api/v1/nodes/{name}?fieldManager=kubectl", patch)


def before_write(monkeypatch, number, happen):
    send, count = HttpClient.send, itertools.count(1)

    async def interrupted(*arguments, **keys):
        if next(count) == number:
            happen()
        return await send(*arguments, **keys)

    monkeypatch.setattr(HttpClient, "send", interrupted)


async def service(actuator, action):
    return (await actuator.read(action, None)).service


async def test_a_cordon_comes_and_goes_and_others_marks_stay(server, actuator, drain):
    before = shown(server, drain.target)
    assert TAINT in before["taints"]
    assert "may cordon" in await actuator.check()
    assert await service(actuator, drain) is Service.IN
    await actuator.apply(drain, None)
    during = shown(server, drain.target)
    condition = during.pop("FabwatchDrain")
    assert (condition["status"], condition["message"]) == ("True", LABEL)
    annotations = {"owner": "ana", "fabwatch.drain": LABEL.replace("😀", "?")}
    assert during == before | {"unschedulable": True, "annotations": annotations}
    assert await service(actuator, drain) is Service.OUT
    await actuator.undo(drain, None)
    assert shown(server, drain.target) == before
    assert await service(actuator, drain) is Service.IN


async def test_a_cordon_between_the_read_and_the_write_is_not_adopted(
    server, actuator, drain, monkeypatch
):
    expected = shown(server, drain.target) | {"unschedulable": True}
    before_write(monkeypatch, 1, lambda: kubectl(server, drain.target, True))
    with pytest.raises(SourceError, match="cordoned by kubectl"):
        await actuator.apply(drain, None)
    assert await service(actuator, drain) is Service.OUT_BY_OTHERS
    await actuator.release(drain, None)
    assert shown(server, drain.target) == expected


async def test_a_kubelets_report_between_them_does_no_harm(server, actuator, drain, monkeypatch):
    path, status = f"api/v1/nodes/{drain.target}/status", {"status": {"capacity": {"cpu": "8"}}}
    before_write(monkeypatch, 1, lambda: server.send("PATCH", path, status))
    await actuator.apply(drain, None)
    assert await service(actuator, drain) is Service.OUT


@pytest.mark.parametrize("finish", ["release", "undo"])
@pytest.mark.parametrize("how", ["again", "on top"])
async def test_a_cordon_that_someone_takes_over_is_theirs(server, actuator, drain, how, finish):
    name = drain.target
    expected = shown(server, name) | {"unschedulable": True}
    await actuator.apply(drain, None)
    if how == "again":
        kubectl(server, name, False)
        kubectl(server, name, True)
    else:
        theirs = {"apiVersion": "v1", "kind": "Node", "spec": {"unschedulable": True}}
        server.send(
            "PATCH", f"api/v1/nodes/{name}?fieldManager=kubectl", theirs, "apply-patch+yaml"
        )
    assert await actuator.read(drain, None) == (
        Service.OUT_BY_OTHERS,
        f"{name} is cordoned by kubectl",
    )
    await getattr(actuator, finish)(drain, None)
    assert shown(server, name) == expected


async def test_removing_the_annotation_takes_the_cordon_over(server, actuator, drain):
    expected = shown(server, drain.target) | {"unschedulable": True}
    await actuator.apply(drain, None)
    patch = {"metadata": {"annotations": {"fabwatch.drain": None}}}
    server.send("PATCH", f"api/v1/nodes/{drain.target}", patch)
    assert await service(actuator, drain) is Service.OUT_BY_OTHERS
    await actuator.release(drain, None)
    assert shown(server, drain.target) == expected


async def test_after_someone_uncordons_its_marks_are_removed(server, actuator, drain):
    before = shown(server, drain.target)
    await actuator.apply(drain, None)
    kubectl(server, drain.target, False)
    assert await service(actuator, drain) is Service.IN
    await actuator.release(drain, None)
    assert shown(server, drain.target) == before


async def test_one_action_leaves_anothers_cordon_alone(server, actuator, drain):
    await actuator.apply(drain, None)
    other, before = replace(drain, label="fabwatch action 6"), shown(server, drain.target)
    assert await service(actuator, other) is Service.OUT_BY_OTHERS
    await actuator.release(other, None)
    assert shown(server, drain.target) == before


@pytest.mark.parametrize("second_write", [2, 4], ids=["of apply", "of undo"])
async def test_a_crash_between_two_writes_can_be_undone(
    server, actuator, drain, monkeypatch, second_write
):
    def crash():
        raise SourceError("crashed")

    async def cycle():
        await actuator.apply(drain, None)
        await actuator.undo(drain, None)

    before = shown(server, drain.target)
    before_write(monkeypatch, second_write, crash)
    with pytest.raises(SourceError, match="crashed"):
        await cycle()
    assert await service(actuator, drain) is Service.OUT
    await actuator.undo(drain, None)
    assert shown(server, drain.target) == before


async def test_a_deleted_node_is_not_made_again(server, actuator, drain, monkeypatch):
    before_write(monkeypatch, 1, lambda: server.send("DELETE", f"api/v1/nodes/{drain.target}"))
    with pytest.raises((SourceError, NotFoundError)):
        await actuator.apply(drain, None)
    assert await service(actuator, drain) is Service.OUT_BY_OTHERS
    await actuator.release(drain, None)
    assert f'"{drain.target}"' not in server.send("GET", "api/v1/nodes")


async def test_a_wrong_address_is_an_error_and_not_a_deleted_node(server, build, drain):
    wrong = build(url=f"{server.url}/api", token_file=server.folder / "writer")
    with pytest.raises(SourceError, match="HTTP 40"):
        await wrong.read(drain, None)


async def test_a_host_is_found_by_the_clusters_spelling(server, actuator, drain):
    for name in ("alone.example.org", "twin.east", "twin.west"):
        add_node(server, name)
    for given, found in [("ALONE", "alone.example.org"), ("twin.east", "twin.east")]:
        assert (await actuator.prepare(replace(drain, target=given), None)).target == found
    with pytest.raises(InputError, match=r"any of twin\.east, twin\.west"):
        await actuator.prepare(replace(drain, target="twin"), None)
    for name in (
        "absent",
        "alone.elsewhere",
        "",
        "..",
        f"{drain.target}/status",
        f"{drain.target}?a=b",
    ):
        with pytest.raises(NotFoundError, match="Kubernetes has no node"):
            await actuator.prepare(replace(drain, target=name), None)


async def test_the_readers_account_cannot_cordon(build, drain):
    with pytest.raises(SourceError, match="may not get nodes"):
        await build().check()
    with pytest.raises(SourceError, match="HTTP 403"):
        await build().apply(drain, None)


async def test_it_may_have_a_kubeconfig_of_its_own(server, build, tmp_path):
    cluster = {"server": server.url, "certificate-authority": str(server.files.ca)}
    config = {
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"tokenFile": str(server.folder / "writer")}}],
    }
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    assert "may cordon" in await build(kubeconfig=tmp_path / "config").check()
    assert "may cordon" in await build({"kubeconfig": tmp_path / "config"}).check()
    with pytest.raises(InputError, match="give kubeconfig and context, or url"):
        build({"kubeconfig": tmp_path / "config"}, token_file=server.folder / "writer")


def test_a_daemon_cordons_and_others_cordons_and_taints_survive(server, tmp_path):
    for name in ("node001.example.org", "node002"):
        add_node(server, name)
    kubectl(server, "node002", True)
    before = [shown(server, name) for name in ("node001.example.org", "node002")]
    sections = f"""
[[scheduler]]
type = "kubernetes"
url = "{server.url}"
ca_file = "{server.files.ca}"
token_file = "{server.folder}/reader"

[[actuator]]
type = "kubernetes"
token_file = "{server.folder}/writer"
"""
    with daemon_with(tmp_path, sections) as daemon:
        status, said = daemon.run("drain", "node001", "--yes")
        assert status == 0, said
        during = shown(server, "node001.example.org")
        assert during["unschedulable"] is True
        assert during["taints"] == before[0]["taints"]
        assert during["FabwatchDrain"]["message"].startswith("fabwatch action")
        status, said = daemon.run("drain", "node002", "--yes")
        assert (status, "cordoned by kubectl" in said) == (1, True), said
        assert daemon.run("undrain", "node002", "--yes")[0] == 1
        status, said = daemon.run("undrain", "node001", "--yes")
        assert status == 0, said
    assert [shown(server, name) for name in ("node001.example.org", "node002")] == before
