"""How requests are validated, and that a slow one delays no other."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from fabwatch.model.controls import Remark
from fabwatch.util.errors import NotFoundError
from fabwatch.web.controls import new_silence
from fabwatch.web.published import Published
from fabwatch.web.requests import SilenceBody
from fabwatch_exporters.metrics.exposition import MetricsSettings
from tests.support.monitoring import until
from tests.support.processes import PATIENCE
from tests.support.rig import HALF, Rig, rules
from tests.support.stage import Stage


@pytest.fixture(scope="module")
def snapshot():
    rig = Rig().step()
    rig.set_link("l0:1", **HALF)
    return rig.step(5).snapshot


@pytest.fixture
def stage(tmp_path, snapshot):
    with Stage(tmp_path, snapshot) as stage:
        yield stage


@pytest.mark.parametrize(
    ("path", "query", "error"),
    [
        ("incidents", {"limit": 0}, "limit must be a page size from 1 to 10000"),
        ("incidents", {"state": "new"}, "state must be one of unresolved, open,"),
        ("links", {"offset": "-1"}, "offset must be a whole number"),
        ("link", {"name": "l0:1", "hours": "nan"}, "hours must be how far to look back, above 0"),
        ("link", {}, "give ?name=, which must be NODE:PORT"),
        ("check", {}, "give ?host=, which must be host names"),
        ("views/overview", {"which": "bad"}, "which must be a severity or a kind"),
        ("views/search", {"q": "x" * 501}, "q must be at most 500 characters long"),
    ],
)
def test_a_bad_parameter_is_named(stage, path, query, error):
    status, answer = stage.ask(path, **query)
    assert status == 400
    assert answer["error"].startswith(error)


@pytest.mark.parametrize("name", ["H1", "h*", "*1", "l0:1", "L0:?", "*:mlx5_0", "h[1-2]"])
def test_a_silence_takes_any_name_that_matches(snapshot, name):
    body = SilenceBody(nodes=(name,), duration=60)
    assert new_silence(snapshot, body, snapshot.time).nodes == (name,)


@pytest.mark.parametrize("name", ["h", "x*", "l0:999", "*mlx5_0", "h[98-99]"])
def test_a_silence_refuses_a_name_that_matches_nothing(snapshot, name):
    with pytest.raises(NotFoundError, match="no known node or port matches"):
        new_silence(snapshot, SilenceBody(nodes=("l0:1", name), duration=60), snapshot.time)


@pytest.mark.parametrize("path", ["check", "health", "incidents/1", "views/overview"])
def test_a_slow_report_delays_no_quick_query(stage, monkeypatch, path):
    started, release = threading.Event(), threading.Event()

    def actions(*period):
        started.set()
        release.wait()
        return []

    monkeypatch.setattr(stage.records, "actions_between", actions)
    with ThreadPoolExecutor() as pool:
        report = pool.submit(stage.ask, "report")
        try:
            assert started.wait(30)
            assert stage.ask(path, host="h1")[0] == 200
            assert not report.done()
        finally:
            release.set()


async def test_requests_that_wait_for_a_lane_share_an_answer_no_older_than_they_are():
    snapshot, made, finish = Rig().step().snapshot, [], threading.Event()
    published = Published(MetricsSettings(), rules(), snapshot, lambda: None)

    def make(snapshot, health):
        made.append(snapshot.time)
        finish.wait(PATIENCE)
        if snapshot.time == 3:
            published.update(replace(snapshot, time=4))
        return str(snapshot.time).encode()

    def ask_at(time):
        published.update(replace(snapshot, time=time))
        return asyncio.create_task(published.render("key", make))

    requests = [ask_at(1)]
    await until(lambda: made)
    requests += ask_at(2), ask_at(3)
    finish.set()
    assert await asyncio.gather(*requests) == [b"1", b"3", b"3"]
    assert made == [1, 3]


def test_a_list_shows_an_incident_that_has_changed_since_the_last_step(stage, snapshot):
    (incident,) = snapshot.incidents
    for each in (incident, replace(incident, acknowledged=Remark(snapshot.time, "ana"))):
        stage.published.update(replace(snapshot, incidents=(each,)))
        assert stage.ask("incidents")[1]["incidents"] == [json.loads(json.dumps(each.to_json()))]
