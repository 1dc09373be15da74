"""The description of the API. The demo's answers are held to it in integration/test_page.py."""

import shutil
from dataclasses import replace

import pytest
from openapi_spec_validator import validate

from fabwatch.model.job import Outcome
from fabwatch.model.snapshot import ReceiverHealth, SourceHealth
from fabwatch.model.topology import Details, Medium, Module
from fabwatch.report.period_page import period_page
from fabwatch.web.routes import description
from fabwatch.web.server import application
from tests.store.format_1 import FOLDER, rig_at_the_end
from tests.support.openapi import check_answer
from tests.support.pages import Page
from tests.support.rig import HALF, START, Rig, job
from tests.support.stage import Stage


@pytest.mark.slow
def test_it_is_valid_openapi():
    validate(description("1"))


def test_it_describes_every_route_and_no_other(tmp_path):
    with Stage(tmp_path, Rig().step().snapshot) as stage:
        routes = application(stage.published, stage, stage.actions, stage.access).router.routes()
        assert stage.ask("openapi.json") == (200, description("1"))
    served = {(x.method.lower(), x.resource.canonical) for x in routes if x.method != "HEAD"}
    paths = description("1")["paths"]
    assert {(method, path) for path in paths for method in paths[path]} == served


@pytest.mark.parametrize("plan", [True, False], ids=["cabled", "far ends unknown"])
def test_it_fits_what_the_demo_never_shows(tmp_path, plan):
    running = job("42", start=START, title="train")
    rig = Rig(jobs=(running,), plan=plan, impact={"price_per_gpu_hour": 2})
    rig.details["h1:mlx5_0"] = Details(Module("A", "B", "C", Medium.COPPER), "unplugged", "GPU0")
    rig.step(3).set_link("h1:mlx5_0", **HALF)
    rig.step(5).tell("ack", 1).bounce("h2:mlx5_0")
    rig.jobs = (replace(running, end=rig.now + 61, outcome=Outcome.FAILED),)
    rig.sources = (SourceHealth("rig", START, error="no answer"),)
    with Stage(tmp_path, rig.step(10).snapshot) as stage:
        stage.health = replace(stage.health, receivers=(ReceiverHealth("chat", 1, 1, 0, 1, "500"),))
        for path in (
            "incidents",
            "links",
            "sources",
            "impact",
            "health",
            "link",
            "what-if",
            "report",
        ):
            status, answer = stage.ask(path, state="all", name="h1:mlx5_0", target="l0")
            assert status == 200
            check_answer(description("1"), "get", f"/api/v1/{path}", status, answer)
        check_answer(description("1"), "get", "/api/v1/jobs/{name}", *stage.ask("jobs/42"))


def test_documents_stored_in_format_1_are_served_and_reported(tmp_path):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    empty = replace(Rig().step().snapshot, time=rig_at_the_end().now + 60)
    with Stage(tmp_path, empty) as stage:
        status, incident = stage.ask("incidents/1")
        check_answer(description("1"), "get", "/api/v1/incidents/{id}", status, incident)
        assert "remedies" not in incident
        assert incident["timeline"][0]["type"] == "opened"
        check_answer(description("1"), "get", "/api/v1/jobs/{name}", *stage.ask("jobs/short"))
        status, report = stage.ask("report")
        check_answer(description("1"), "get", "/api/v1/report", status, report)
        assert report["period"]["repairs"]["acknowledged"]["count"] == 1
        assert report["period"]["repairs"]["repaired"]["count"] == 1
        assert report["work"][0]["action"] in Page(period_page(report)).text
