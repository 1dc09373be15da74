"""The report's section on actions."""

from dataclasses import replace

import pytest

from fabwatch.model.actions import Action, ActionState, ActionVerb
from fabwatch.model.estimate import Range
from fabwatch.report.period_page import period_page
from fabwatch.report.period_text import actions, report_lines
from fabwatch.util.units import HOUR
from tests.support.fortnight import StoredRig
from tests.support.pages import Page
from tests.support.rig import START


@pytest.fixture
def rig(tmp_path):
    rig = StoredRig(tmp_path, interval=HOUR, impact={"price_per_gpu_hour": 2}).step(10)
    yield rig
    rig.database.close()


def add(rig, verb, state, hour, proposed=None, saved=0, **more):
    proposed_at = proposed and START + proposed * HOUR
    action = Action(0, ActionVerb(verb), "x", ActionState(state), START + hour * HOUR, **more)
    action = replace(action, proposed_at=proposed_at, would_have_saved=Range(1, 2, 4) * saved)
    rig.records.actions.put(rig.records.actions.numbered(action))


def hours(rig, start, end):
    return rig.report(start=str(START + start * HOUR), end=str(START + end * HOUR))


def test_with_no_action_it_says_nothing(rig):
    add(rig, "isolate", "blocked", 2)
    add(rig, "isolate", "refused", 2)
    report = rig.report()
    assert report["actions"]["would_have_saved"] is report["actions"]["money"] is None
    assert "Actions" not in [line.text for line in report_lines(report)]
    assert "Actions" not in Page(period_page(report)).text


def test_a_proposal_counts_where_it_was_made_unless_it_was_carried_out(rig):
    add(rig, "isolate", "withdrawn", 8, proposed=2, saved=10)
    add(rig, "drain", "proposed", 5, proposed=5, saved=5)
    add(rig, "isolate", "blocked", 7, proposed=6, saved=100)
    add(rig, "isolate", "done", 4, proposed=3, saved=1000, by="ana")
    add(rig, "drain", "done", 4)
    add(rig, "restore", "proposed", 4, proposed=4)
    early, late = hours(rig, 0, 5), hours(rig, 5, 10)
    expected = [
        "Done: 1 link isolated, 1 host drained; 1 of these automatically.",
        "2 proposals that no one carried out would have saved 30 (15 to 60) GPU-hours,"
        " or 60 (30 to 120) USD, as modelled.",
    ]
    assert set(expected) <= {line.text for line in report_lines(early)}
    assert all(each in Page(period_page(early)).text for each in expected)
    assert late["actions"]["would_have_saved"] == {"low": 100, "expected": 200, "high": 400}
    assert len(list(actions(late))) == 1
