"""A part of the engine that raises."""

import pytest

from fabwatch.engine.common.failures import StageFailures
from fabwatch.engine.detectors.master_changes import MasterChanges
from fabwatch.engine.detectors.stage import DetectStage
from fabwatch.engine.engine import Engine
from fabwatch.engine.impact.advice import Advice
from fabwatch.engine.impact.cost.pricing import Pricing
from fabwatch.engine.impact.jobs.timeline import JobTimeline
from fabwatch.engine.impact.traffic.placement import Placement
from fabwatch.engine.incidents.grouping import SharedCauses
from fabwatch.engine.incidents.incident_log import IncidentLog
from fabwatch.engine.ingest.cabling_changes import CablingChanges
from fabwatch.engine.ingest.optical_levels import OpticalLevels
from tests.support.rig import HALF, Rig, job, rules

DETECTORS = DetectStage(rules(), StageFailures(None), {}).detectors
PARTS = {name: (type(each), "update") for name, each in DETECTORS.items()} | {
    "fabric changes": (CablingChanges, "update"),
    "master changes": (MasterChanges, "update"),
    "incident log": (IncidentLog, "update"),
    "pricing": (Pricing, "update"),
    "jobs": (JobTimeline, "update"),
    "placement": (Placement, "update"),
    "light": (OpticalLevels, "update"),
    "advice": (Advice, "add_to"),
    "grouping": (SharedCauses, "group"),
}
del PARTS["own_trouble"]


class Forgiving(Rig):
    def new_engine(self):
        self.failed = []
        return Engine(self.rules, self.interval, on_failure=self.failed.append)


def broken(*arguments):
    raise ZeroDivisionError("a bug")


@pytest.mark.parametrize("part", PARTS)
def test_the_rest_goes_on_its_findings_stand_and_one_incident_says_so(part, monkeypatch):
    rig = Forgiving(jobs=(job(),)).step(2)
    rig.set_link("l0:51", **HALF)
    rig.down("l1:52")
    before = {each.id for each in rig.minutes(7).snapshot.incidents}
    assert len(before) == 2

    with monkeypatch.context() as patch:
        patch.setattr(*PARTS[part], broken)
        assert part in rig.minutes(7).snapshot.failed_parts
        assert rig.failed.count(part) == 1
        rig.restart().bounce("h4:mlx5_2", 3)
        new = [each for each in rig.minutes(7).snapshot.incidents if each.id not in before]
        assert {each.kind for each in new} == {"source_down"} | ({"flap"} - {part})
        (own,) = (each for each in new if each.kind == "source_down" or not each.ports)
        assert f"{part} raised ZeroDivisionError: a bug" in own.lead.cause
        assert [each for each in rig.pages if each[0] == "resolved"] == []

    assert rig.minutes(7).snapshot.failed_parts == ()
    assert before <= {each.id for each in rig.snapshot.incidents} - {own.id}
    assert own.id not in {each.id for each in rig.snapshot.incidents}


def test_what_is_not_priced_or_weighed_says_so(monkeypatch):
    monkeypatch.setattr(Pricing, "update", broken)
    monkeypatch.setattr(Advice, "add_to", broken)
    rig = Forgiving(jobs=(job(),)).step(2)
    rig.bounce("h1:mlx5_0", 3)
    (flap,) = (each for each in rig.step(3).snapshot.incidents if each.kind == "flap")
    assert not flap.impact.priced
    assert flap.lead.action.startswith("fabwatch cannot tell what this would do to running jobs. R")
