import asyncio
from types import SimpleNamespace

import pytest

from fabwatch.collectors.base import CollectorContext
from fabwatch.collectors.schedulers.base import KEPT_FOR
from fabwatch.collectors.schedulers.kubernetes import KubernetesSettings
from fabwatch.model.job import Outcome
from fabwatch.util.errors import SourceError
from tests.support.kubernetes import node, pod, serve_api


@pytest.fixture
async def api():
    async with serve_api() as served:
        yield served


@pytest.fixture
def clock():
    return SimpleNamespace(now=1000.0)


@pytest.fixture
async def connect(api, clock):
    built = []

    def build(**keys):
        settings = KubernetesSettings(**{"url": api.url, "every": 0, "page_size": 2, **keys})
        built.append(settings.build("kubernetes", CollectorContext(lambda: clock.now, 10)))
        return built[-1]

    yield build
    await asyncio.gather(*(each.close() for each in built))


def workers(count=5):
    return [pod(f"w{index}", f"gpu{index}") for index in range(count)]


async def test_a_job_is_gathered_from_every_page_even_if_the_list_expires(api, connect):
    api.pods, api.expiries = workers(), 2
    scheduler = connect()
    schedule = await scheduler.collect()
    assert [(x.name, len(x.nodes), x.gpus) for x in schedule.jobs] == [("ml/train", 5, 40)]
    api.pods.reverse()
    assert await scheduler.collect() is schedule
    api.expiries = 99
    with pytest.raises(SourceError, match="keeps expiring"):
        await scheduler.collect()


async def test_namespaces_and_a_job_label_and_other_gpus(api, connect):
    keys = {"labels": {"run": "x"}, "limits": {"habana.ai/gaudi": "4"}}
    api.pods = [
        pod(f"p{x}", owner=("Job", f"j{x}"), namespace="ab"[x // 2], **keys) for x in range(4)
    ]
    scheduler = connect(namespaces=["a"], job_label="run", gpu_resources=["habana.ai/gaudi"])
    assert [(job.name, job.gpus) for job in (await scheduler.collect()).jobs] == [("a/x", 8)]


async def test_the_api_is_not_asked_more_often_than_every_even_when_it_fails(api, connect):
    working = connect(every="1h")
    assert await working.collect() is await working.collect()
    assert api.requests == 2  # Pods and nodes.
    api.token, failing = "other", connect(every="1h")
    for _ in range(3):
        with pytest.raises(SourceError, match="HTTP 401"):
            await failing.collect()
    assert api.requests == 3


async def test_a_rotated_token_is_read_again_and_never_shown(api, connect, tmp_path):
    (tmp_path / "token").write_text("first-secret\n")
    api.token, scheduler = "first-secret", connect(token_file=tmp_path / "token")
    await scheduler.collect()
    api.token = "second-secret"
    with pytest.raises(SourceError, match="check the credentials") as failure:
        await scheduler.collect()
    assert "secret" not in str(failure.value)
    (tmp_path / "token").write_text("second-secret\n")
    assert (await scheduler.collect()).jobs == ()


async def test_hosts_out_of_service_are_a_bonus(api, connect):
    api.pods = workers(1)
    api.nodes = [node("fine"), node("cordoned", cordoned=True), node("lost", ready="Unknown")]
    assert (await connect().collect()).unschedulable == {"cordoned", "lost"}
    api.nodes, scheduler = None, connect()
    assert len((await scheduler.collect()).jobs) == 1
    assert "HTTP 403" in scheduler.note


async def test_outside_a_pod_it_asks_for_a_url(connect, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(SourceError, match="not running in a pod"):
        await connect(url=None).collect()


A, B = pod("a", "gpu1"), pod("b", "gpu2", start=110)
NEW = pod("c", "gpu3", start=900)


@pytest.mark.parametrize(
    ("later", "runs"),
    [
        pytest.param([[B, NEW], [NEW]], [(100, None, None, 1)], id="pods come and go"),
        pytest.param(
            [
                [B],
                [
                    pod("a", "gpu1", "Failed", end=800),
                    pod("b", "gpu2", "Failed", start=110, end=820),
                ],
            ],
            [(100, 820, Outcome.FAILED, 2)],
            id="it fails pod by pod",
        ),
        pytest.param(
            [[B], [pod("b", "gpu2", "Succeeded", start=110, end=820)], []],
            [(100, 820, Outcome.COMPLETED, 2)],
            id="it succeeds and is cleaned up",
        ),
        pytest.param(
            [[NEW]],
            [(100, 900, Outcome.REQUEUED, 2), (900, None, None, 1)],
            id="every pod is replaced",
        ),
        pytest.param(
            [[pod("a", restarted=900), pod("b", "gpu2", start=110, restarted=901)]],
            [(100, 900, Outcome.REQUEUED, 2), (900, None, None, 2)],
            id="every container restarts in place",
        ),
        pytest.param(
            [[pod("a", deleted=True)], [], [pod("c", None, "Pending")]],
            [(100, 1000, Outcome.REQUEUED, 2)],
            id="it is deleted and waits again",
        ),
        pytest.param(
            [
                [pod("a", phase="Succeeded", end=800), *rest]
                for rest in ([pod("c", None, "Pending")], [NEW])
            ],
            [(100, None, None, 1)],
            id="it works through its pods in turn",
        ),
        pytest.param([[]], [(100, 1000, None, 2)], id="it vanishes"),
    ],
)
async def test_a_run_keeps_its_start_until_it_ends(api, connect, later, runs):
    scheduler = connect()
    for pods in [[A, B], *later, later[-1]]:
        api.pods = pods
        jobs = (await scheduler.collect()).jobs
    assert [(job.start, job.end, job.outcome, len(job.nodes)) for job in jobs] == runs


async def test_an_ended_run_is_forgotten_in_time(api, connect, clock):
    scheduler, counts = connect(), []
    for pods, wait in [([A], 0), ([NEW], 0), ([NEW], KEPT_FOR - 1), ([NEW], 2)]:
        api.pods, clock.now = pods, clock.now + wait
        counts.append(len((await scheduler.collect()).jobs))
    assert counts == [1, 2, 2, 1]
