"""The Kubernetes scheduler against a real API server, with the Helm chart's own permissions."""

import asyncio
import base64
import json
import shutil
import time

import pytest
import yaml

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.http import HttpClient
from fabwatch.collectors.schedulers import kubernetes_api
from fabwatch.collectors.schedulers.kubernetes import KubernetesSettings
from fabwatch.model.job import Outcome
from fabwatch.offline.inspection import inspect
from fabwatch.util.errors import SourceError
from tests.support.kube_apiserver import kube_apiserver
from tests.support.kubernetes import claim, node, pod, request, template
from tests.support.processes import PATIENCE
from tests.support.receivers import Service

JOBS = {"ml/amd": 4, "ml/limits": 16, "ml/nvidia": 16, "ml/shared": 2}
_RBAC = "rbac.authorization.k8s.io"


def add_pod(server, name, host, job, namespace="ml", **keys):
    made = pod(name, host, namespace=namespace, owner=None, labels={"job-name": job}, **keys)
    del made["metadata"]["uid"]
    for container in made["spec"]["containers"]:
        container["image"] = "none"
    return server.create(made, "Pod")


def bind(server, name, subject, role):
    binding = {
        "apiVersion": f"{_RBAC}/v1",
        "metadata": {"name": name},
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": role},
        "subjects": [subject],
    }
    server.create(binding, "ClusterRoleBinding")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder))
        patch.setenv("KUBECONFIG", str(folder / "none"))
        with kube_apiserver(folder) as server:
            for name in ("ops", "ml", "other"):
                server.create({"metadata": {"name": name}}, "Namespace")
            server.chart_token = server.install_chart(
                "all", {"scheduler": [{"type": "kubernetes"}]}
            )
            scoped = {"type": "kubernetes", "namespaces": ["ml"]}
            server.scoped_token = server.install_chart("one", {"scheduler": [scoped]})
            bind(server, "certified", {"kind": "User", "name": "client"}, "ops-all-fabwatch")
            rule = {"apiGroups": [""], "resources": ["pods", "nodes"], "verbs": ["list"]}
            role = {"apiVersion": f"{_RBAC}/v1", "metadata": {"name": "list"}, "rules": [rule]}
            server.create(role, "ClusterRole")
            account = {"name": "list", "namespace": "ops"}
            server.create({"metadata": account}, "ServiceAccount")
            bind(server, "list", {"kind": "ServiceAccount", **account}, "list")
            populate(server)
            yield server


def populate(server):
    server.create(node("gpu1"), "Node")
    server.create(node("gpu9", cordoned=True), "Node")
    server.create(template("eight", request(count=8)))
    for host in ("gpu1", "gpu2"):
        server.create(claim(f"gpus-{host}", 8, host=host, asks=request(count=8)))
        server.create(claim(f"imex-{host}", ["channel-0"], "compute-domain.nvidia.com", host))
        claims = {f"gpus-{host}": "eight", f"imex-{host}": None}
        add_pod(server, f"nvidia-{host}", host, "nvidia", claims=claims)
        add_pod(server, f"limits-{host}", host, "limits")
    server.create(claim("amd", [f"gpu-{x}-{128 + x}" for x in range(4)], "gpu.amd.com", "gpu3"))
    add_pod(server, "amd", "gpu3", "amd", claims={"amd": None})
    server.create(claim("shared", 2, host="gpu4"))
    for name in ("first", "second"):
        add_pod(server, name, "gpu4", "shared", claims={"shared": None})
    server.create(claim("nic", ["eth1"], "dra.net", "cpu1"))
    add_pod(server, "copier", "cpu1", "copier", claims={"nic": None})


@pytest.fixture
async def connect(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    built = []

    def build(user=None, cluster=None, **keys):
        cluster = {"certificate-authority": str(server.files.ca)} if cluster is None else cluster
        config = {
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": server.url, **cluster}}],
            "users": [{"name": "u", "user": user or {"token": server.chart_token}}],
        }
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        settings = KubernetesSettings(**{"every": 0, **keys})
        built.append(settings.build("kubernetes", CollectorContext(time.time, 10)))
        return built[-1]

    yield build
    await asyncio.gather(*(each.close() for each in built))


async def gpus(scheduler):
    return {job.name: job.gpus for job in (await scheduler.collect()).jobs}


def inline(path):
    return base64.b64encode(path.read_bytes()).decode()


async def test_in_a_pod_the_charts_account_sees_limits_claims_and_cordons(
    server, connect, tmp_path, monkeypatch
):
    shutil.copy(server.files.ca, tmp_path / "ca.crt")
    (tmp_path / "token").write_text(server.chart_token)
    monkeypatch.setattr(kubernetes_api, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    scheduler = connect({"token": "not-used"}, page_size=2)
    schedule = await scheduler.collect()
    assert {job.name: job.gpus for job in schedule.jobs} == JOBS
    assert schedule.unschedulable == {"gpu9"}
    assert scheduler.note == "pods in every namespace"


async def test_the_chart_for_one_namespace_allows_no_other(server, connect):
    user = {"token": server.scoped_token}
    assert await gpus(connect(user, namespaces=["ml"])) == JOBS
    with pytest.raises(SourceError, match=r"listing namespaces/other/pods: .*HTTP 403"):
        await connect(user, namespaces=["ml", "other"]).collect()


async def test_an_account_that_may_only_list_pods_is_told_what_it_lacks(server, connect):
    scheduler = connect({"token": server.token("ops", "list")})
    for _ in range(2):
        found = await gpus(scheduler)
    assert found["ml/limits"] == 16
    assert found["ml/nvidia"] == 2
    assert "allow `watch` too" in scheduler.note
    assert "cannot count the GPUs in the resource claims of ml/amd" in scheduler.note
    assert "listing resourceclaims: the Kubernetes API answered HTTP 403" in scheduler.note


async def test_each_kind_of_credential(server, connect, tmp_path):
    files = server.files
    for each in (files.ca, files.client, files.client_key):
        shutil.copy(each, tmp_path)
    (tmp_path / "token").write_text(server.chart_token + "\n")
    beside = {"certificate-authority": "ca.pem"}
    certificate = {"client-certificate-data": inline(files.client)}
    for user, cluster in [
        ({"tokenFile": "token"}, beside),
        ({"client-certificate": "client.pem", "client-key": "./client.key"}, beside),
        (
            certificate | {"client-key-data": inline(files.client_key)},
            {"certificate-authority-data": inline(files.ca)},
        ),
        (None, {"insecure-skip-tls-verify": True}),
        (None, beside | {"tls-server-name": "switch.example.org"}),
    ]:
        scheduler = connect(user, cluster)
        assert await gpus(scheduler) == JOBS
        assert scheduler.note == "pods in every namespace of context lab"


async def test_a_server_that_is_not_the_expected_one_is_refused(server, connect):
    other_name = {"certificate-authority": str(server.files.ca), "tls-server-name": "other.invalid"}
    for cluster in ({}, other_name):
        with pytest.raises(SourceError, match="certificate is not trusted"):
            await connect(cluster=cluster).collect()


async def test_a_proxy_in_the_kubeconfig_is_used(server, connect):
    with Service() as proxy:
        proxy.outage = 407
        cluster = {"proxy-url": f"http://me:secret@127.0.0.1:{proxy.server_port}"}
        with pytest.raises(SourceError) as failure:
            await connect(cluster=cluster).collect()
    assert proxy.requests[0].path == f"127.0.0.1:{server.port}"
    assert "secret" not in str(failure.value)


async def test_an_exec_plugin_may_give_a_certificate(server, connect, tmp_path):
    status = {
        "clientCertificateData": server.files.client.read_text(),
        "clientKeyData": server.files.client_key.read_text(),
    }
    (tmp_path / "issued").write_text(json.dumps({"status": status}))
    plugin = {"apiVersion": "v1", "command": "cat", "args": [str(tmp_path / "issued")]}
    assert await gpus(connect({"exec": plugin})) == JOBS


async def test_after_the_first_reading_only_changes_are_fetched(server, connect, monkeypatch):
    server.create(claim("brief", 3, host="gpu5", namespace="other"))
    failing = add_pod(server, "fails", "gpu5", "fails", "other", claims={"brief": None})
    leaving = add_pod(server, "leaves", "gpu6", "leaves", "other")
    get, queries = HttpClient.get, []

    async def recorded(client, url, *, params, **more):
        queries.append(params)
        return await get(client, url, params=params, **more)

    scheduler = connect()
    assert await gpus(scheduler) == JOBS | {"other/fails": 3, "other/leaves": 8}
    monkeypatch.setattr(HttpClient, "get", recorded)
    server.send("PATCH", f"{failing}/status", {"status": {"phase": "Failed"}})
    server.send("DELETE", "apis/resource.k8s.io/v1/namespaces/other/resourceclaims/brief")
    server.send("DELETE", f"{leaving}?gracePeriodSeconds=0")
    server.create(claim("new", 5, host="gpu7", namespace="other"))
    add_pod(server, "new", "gpu7", "new", "other", claims={"new": None})
    server.send("PATCH", "api/v1/nodes/gpu1", {"spec": {"unschedulable": True}})
    server.send("PATCH", "api/v1/nodes/gpu9", {"spec": {"unschedulable": None}})
    async with asyncio.timeout(PATIENCE):  # A busy server's cache can lag by more than a watch.
        while (schedule := await scheduler.collect()).unschedulable != {"gpu1"} or (
            [x.gpus for x in schedule.jobs if x.title == "new"] != [5]
        ):
            pass
    assert [(x.title, x.gpus, bool(x.end), x.outcome) for x in schedule.jobs[len(JOBS) :]] == [
        ("fails", 3, True, Outcome.FAILED),
        ("leaves", 8, True, None),
        ("new", 5, False, None),
    ]
    assert {each.get("watch") for each in queries} == {"true"}


def test_its_saved_lists_are_read(server, tmp_path):
    paths = "api/v1/namespaces/ml/pods", "apis/resource.k8s.io/v1/namespaces/ml/resourceclaims"
    (tmp_path / "saved").write_text("".join(server.send("GET", path) for path in paths))
    assert {job.name: job.gpus for job in inspect(tmp_path / "saved", 0).jobs} == JOBS
