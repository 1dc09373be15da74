"""One link in the terminal and as a page, from written answers of the daemon."""

import pytest

from fabwatch.model.actions import NEVER_TRIPPED
from fabwatch.report.link import link_lines
from fabwatch.report.link_page import link_page
from fabwatch.util.units import iso_time
from tests.support.pages import Page
from tests.support.rig import HALF, START, Rig, job

TIMES = [START + 60 * x for x in range(41)]


def end(node, history, **values):
    return {
        "node": node,
        "port": "1",
        "lid": 17 if values else None,
        "values": values,
        "counters": {},
        "baseline": {"raw_ber": 1e-8 if values else None, "rx_power_dbm": None},
        "limits": {"raw_ber": 1e-5, "effective_ber": 1e-12},
        "history": {"time": TIMES if history else [], "values": history},
    }


def answer(*ends, up=1, incidents=()):
    link = {"up": up, "speed_gbps": up and 400, "lanes": up and 4, "active": up, "ignored": False}
    time = iso_time(TIMES[-1])
    more = {
        "bounces": [],
        "earlier_downs": 0,
        "changes": [],
        "rules": [],
        "actions": [],
        "breaker": NEVER_TRIPPED.to_json(),
    }
    return {"link": link, "ends": ends, "incidents": incidents, "time": time, **more}


def text(known):
    return [line.lead + line.text for line in link_lines(known, 24)]


FAILING = end(
    "<img src=x>",
    {
        "raw_ber": [10 ** (-8 + x / 10) for x in range(41)],
        "effective_ber": [0] * 41,
        "rx_power_dbm": [-1] * 11 + [None] * 20 + [-1] * 10,
        "link_downs": [None, 2 / 60, *[0] * 38, 1 / 60],
        "symbol_errors": [None, *[0] * 40],
    },
    raw_ber=1e-4,
    rx_power_dbm=-1,
    rx_power_min_dbm=-8,
) | {"label": "17/1", "module": {"serial": "MT123"}}


def test_measures_stand_beside_baseline_and_limit_with_their_past():
    lines = text(answer(FAILING, end("leaf", {})))
    ber, light, downs = (next(x for x in lines if y in x) for y in ("Raw BER", "Rx", "Link downs"))
    *numbers, spark = ber.split()[2:]
    assert numbers == ["!", "1.0e-04", "1.0e-08", "1.0e-05"]
    assert spark[0] == "▁"
    assert spark[-1] == "█"
    assert sorted(spark) == list(spark)
    assert "-8.0" in light
    assert len(set(light[-len(spark) :])) == 2  # A flat line with a gap.
    assert " " * 8 in light[-len(spark) :]
    assert "3 in all" in downs
    assert "  Panel 17/1, LID 17, Serial MT123" in lines
    assert "  These counters stayed at zero: symbol errors." in lines
    assert max(map(len, lines)) <= 80


def test_light_just_under_zero_has_no_sign():
    lines = text(answer(end("leaf", {}, rx_power_dbm=-0.04)))
    assert next(x for x in lines if "Rx" in x).split()[3] == "0.0"


def test_the_page_has_the_evidence_and_nothing_of_jobs():
    rig = Rig(jobs=(job("secret-model"),)).step(3)
    rig.set_link("h1:mlx5_0", **HALF)
    incidents = [rig.step(3).incident.to_json()]
    page = Page(link_page(answer(FAILING, end("leaf", {}), incidents=incidents), 24))
    assert page.charts == ["Raw BER", "Rx light, dBm", "Link downs, running total"]
    for words in ("<img src=x>:1", "MT123", "on 2 of 4 lanes", "Baseline", "Limit"):
        assert words in page.text
    assert incidents[0]["impact"]["jobs"] == ["secret-model"]
    assert "secret-model" not in page.text


def test_the_page_names_no_job_that_the_link_killed_or_that_congested_it():
    rig = Rig(jobs=(job("secret-model"),)).step(3)
    rig.bounce("h1:mlx5_0")
    rig.step().jobs = ()
    flap = rig.step(3).incident.to_json()
    assert "secret-model" in flap["summary"]
    stall = flap | {"id": 2, "kind": "congestion", "summary": "Job secret-model has stalled"}
    page = Page(link_page(answer(FAILING, incidents=[flap, stall]), 24))
    assert "went down once, and a job ended with it" in page.text
    assert "secret-model" not in page.text


def test_the_page_names_a_module_that_was_taken_out():
    texts = {"module_replaced": "MT1 is now MT123.", "maintenance_started": "For secret-model."}
    changes = [{"time": iso_time(START), "type": x, "text": y} for x, y in texts.items()]
    page = Page(link_page(answer(FAILING) | {"changes": changes}, 24))
    assert "MT1 is now MT123." in page.text
    assert "secret-model" not in page.text


@pytest.mark.parametrize(("up", "state"), [(None, "State unknown"), (0, "DOWN")])
def test_a_lone_port_of_which_nothing_is_known(up, state):
    known = answer(end("leaf", {}), up=up)
    assert text(known)[1] == f"{state}, its far end is unknown"
    page = Page(link_page(known, 24))
    assert page.charts == []
    assert "No history is kept" in page.text
