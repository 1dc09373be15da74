"""Acknowledgements, silences, maintenance windows and repairs."""

from dataclasses import replace

import pytest

from fabwatch.model.controls import Remark, Silence, WindowReport
from fabwatch.model.snapshot import Inputs
from fabwatch.model.state_codec import decode
from tests.support.rig import HALF, Rig, job

LINK = "h1:mlx5_0"


def silence(rig, minutes=60, **fields):
    rig.inputs["silences"] = (Silence(1, rig.now, rig.now + 60 * minutes, Remark(0), **fields),)


def flapping(**options):
    rig = Rig(**options).step()
    rig.load(0.5)
    rig.bounce(LINK, 2)
    return rig.step(2)


def repair_of(rig):
    (incident,) = (*rig.snapshot.incidents, *rig.snapshot.resolved)
    return incident.state, incident.repair.state


def test_an_acknowledgement_lasts_until_the_incident_gets_worse():
    rig = flapping(jobs=(job(),)).tell("ack").minutes(5)
    assert rig.incident.state == "acknowledged"
    assert rig.incident.acknowledged.by == "ana"
    rig.set_link(LINK, **HALF)
    assert rig.step(3).incident.severity == "critical"
    assert rig.incident.state == "open"


@pytest.mark.parametrize(
    ("fields", "covered"),
    [
        ({"patterns": ("H1",)}, True),
        ({"patterns": ("l?",)}, True),
        ({"patterns": ("l0:1",)}, True),
        ({"patterns": ("l0:2", "h2")}, False),
        ({"kinds": ("flap",)}, True),
        ({"kinds": ("optics",), "patterns": ("h1",)}, False),
        ({"key": "another"}, False),
    ],
)
def test_what_a_silence_covers_until_it_expires(fields, covered):
    rig = flapping()
    silence(rig, 5, **fields)
    assert bool(rig.step().incident.silenced_until) == covered
    assert rig.minutes(5).incident.silenced_until is None


def test_a_hosts_silence_does_not_hide_its_switch_failing():
    rig = Rig().step(2)
    silence(rig, patterns=("h1",))
    rig.power_off("l0")
    assert rig.minutes(6).incident.kind == "node_down"
    assert rig.incident.silenced_until is None


def test_maintenance_is_no_incident_no_flap_history_and_no_cost():
    rig = Rig(jobs=(job(),)).step(2)
    silence(rig, 30, patterns=("l0",), maintenance=True)
    rig.power_off("l0")
    rig.minutes(10).restart().power_on("l0")
    rig.minutes(10, lambda: rig.bounce(LINK))
    assert rig.minutes(20).events == []
    assert rig.snapshot.impact.gpu_hours_lost.high == 0
    rig.bounce(LINK)
    assert rig.step(2).open == [("flap", "info")]


def test_a_window_ends_by_listing_what_came_back_worse_and_charges_only_from_then():
    rig = Rig(jobs=(job(),))
    rig.set("l0:3", raw_ber=1e-10)
    rig.set("h4:mlx5_0", rx_power_dbm=0.5)
    silence(rig.step(2), 30, patterns=("l0",), maintenance=True)
    rig.set_link("l0:1", **HALF)
    rig.down("l0:52")
    rig.set("l0:3", raw_ber=1e-7)
    rig.set("h4:mlx5_0", rx_power_dbm=-4)
    assert rig.minutes(29).events == []
    (report,) = rig.step().snapshot.window_reports
    assert report.worse == (
        "h1:mlx5_0 ↔ l0:1 runs at 200 of 400 Gb/s",
        "h3:mlx5_0 ↔ l0:3 has a raw BER of 1.0e-07, and had 1.0e-10",
        "h4:mlx5_0 ↔ l0:4 receives -4.0 dBm, and used to get 0.5",
        "l0:52 ↔ s2:1 is down",
    )
    assert {"degraded", "link_down"} <= {kind for _, kind in rig.pages}
    assert rig.snapshot.impact.gpu_hours_lost.expected == pytest.approx(512 * 3 / 13 / 60)


def window_on_h1(work, minutes=10, rig=None):
    rig = (rig or Rig()).step(2)
    silence(rig, minutes, patterns=("h1",), maintenance=True)
    work(rig.step())
    (report,) = rig.minutes(minutes - 1).snapshot.window_reports
    return report


def hide(rig, *links):
    rig.silent |= {end for link in links for end in rig.ends(link)}


@pytest.mark.parametrize(
    ("work", "verdict", "words"),
    [
        (lambda rig: None, "4 links as before", ""),
        (lambda rig: hide(rig, *rig.ports_of("h1")), "4 links did not come back", "not been read"),
        (lambda rig: rig.set_link(LINK, active=0), "1 of 4 links did not come back", "not Active"),
        (
            lambda rig: rig.set_link(LINK, up=0, enabled=0),
            "1 of 4 links did not come back",
            "is disabled",
        ),
        (lambda rig: rig.silent.add(LINK), "1 of 4 links could not be checked", "not been read"),
    ],
    ids=["untouched", "unseen", "in init", "disabled", "one end unseen"],
)
def test_only_a_link_that_is_seen_to_work_is_as_before(work, verdict, words):
    report = window_on_h1(work)
    assert report.verdict == verdict
    assert all(words in line for line in (*report.worse, *report.unchecked))


@pytest.mark.parametrize("state", [lambda rig: rig.down(LINK), lambda rig: hide(rig, LINK)])
def test_a_link_that_was_down_or_unseen_all_along_is_not_as_before(state):
    rig = Rig()
    state(rig)
    assert window_on_h1(lambda _: None, rig=rig).verdict == "1 of 4 links could not be checked"


def test_light_that_was_last_read_before_a_window_is_not_as_before():
    rig = Rig()
    rig.set(LINK, rx_power_dbm=0.5)
    del rig.step().gauges[LINK]["rx_power_dbm"]
    (line,) = window_on_h1(lambda _: None, rig=rig).unchecked
    assert line.startswith("the light of h1:mlx5_0 has not been read since")


def test_a_window_that_ended_during_a_restart_waits_for_the_sources():
    rig = Rig().step(2)
    silence(rig, 10, patterns=("h1",), maintenance=True)
    rig.step().restart().now += 3600
    hide(rig, *rig.ports_of("h1"))
    assert rig.step().snapshot.window_reports == ()
    rig.silent.clear()
    assert rig.step().snapshot.window_reports[0].verdict == "4 links as before"


@pytest.mark.parametrize(
    ("is_back", "verdict"), [(True, "4 links as before"), (False, "4 links did not come back")]
)
def test_a_report_waits_for_links_that_have_just_missed_a_sweep(is_back, verdict):
    rig = Rig().step(2)
    silence(rig, 10, patterns=("h1",), maintenance=True)
    hide(rig.minutes(8), *rig.peer)
    assert rig.step(2).snapshot.window_reports == ()
    if is_back:
        rig.silent.clear()
    reports = [x for _ in range(3) for x in rig.step().snapshot.window_reports]
    assert [each.verdict for each in reports] == [verdict]


def test_a_window_that_is_ended_between_sweeps_is_judged_by_later_ones():
    rig = Rig().step(2)
    silence(rig, patterns=("h1",), maintenance=True)
    hide(rig.step(2), *rig.ports_of("h1"))
    ended = (replace(rig.inputs["silences"][0], ends=rig.now + 1),)
    rig.inputs["silences"] = ended
    snapshot, _ = rig.engine.step(rig.now + 1, (), Inputs(rig.plan, silences=ended))
    assert snapshot.window_reports == ()
    reports = [x for _ in range(5) for x in rig.step().snapshot.window_reports]
    assert [each.verdict for each in reports] == ["4 links did not come back"]


@pytest.mark.parametrize(
    ("every", "verdict"), [(4, "4 links as before"), (30, "4 links could not be checked")]
)
def test_a_report_waits_for_a_slow_source_but_not_for_long(every, verdict):
    rig, reports = Rig(), []
    for minute in range(3 * every + 8):
        rig.silent = set(rig.peer) if minute % every else set()
        if minute == 3 * every:
            silence(rig, 2, patterns=("h1",), maintenance=True)
        reports += rig.step().snapshot.window_reports
    assert [each.verdict for each in reports] == [verdict]


def test_a_report_that_was_stored_with_only_its_worse_links_opens():
    assert decode(WindowReport, '[1, 8, ["a"]]').verdict == "1 of 8 links came back worse"


def test_an_incident_that_was_open_stays_open_in_a_window_and_stops_costing():
    rig = Rig(jobs=(job(),)).step()
    rig.set_link(LINK, **HALF)
    silence(rig.step(3), patterns=("h1",), maintenance=True)
    cost = rig.incident.impact.gpu_hours_lost
    assert rig.minutes(30).incident.impact.gpu_hours_lost == cost
    assert rig.incident.silenced_until


def test_work_in_a_window_does_not_make_a_warning_of_an_earlier_bounce():
    rig = Rig().step(2)
    rig.bounce(LINK)
    silence(rig.step(3), 15, patterns=("h1",), maintenance=True)
    rig.step().power_off("h1")
    rig.minutes(11).power_on("h1")
    assert rig.minutes(15).open == [("flap", "info")]
    assert rig.pages == []


def test_idle_hosts_in_a_window_count_as_planned():
    rig = Rig(jobs=(job(nodes=("h1", "h2"), gpus=16),)).step(2)
    silence(rig, 61, patterns=("h3",), maintenance=True)
    assert rig.minutes(90).snapshot.tally.planned_hours == pytest.approx(8)


@pytest.mark.slow
def test_a_repair_is_judged_only_after_time_under_traffic():
    rig = flapping().tell("repaired")
    rig.bounce(LINK, 3)  # As the cable is pushed home.
    rig.load(0)
    assert repair_of(rig.minutes(90).restart()) == ("resolved", "testing")
    rig.load(0.5)
    assert repair_of(rig.minutes(62)) == ("resolved", "held")
    assert [event.type for event in rig.events] == ["opened", "resolved", "repair_held"]


def test_one_bounce_after_a_repair_reopens_the_incident():
    rig = flapping().tell("repaired").minutes(20)
    rig.bounce(LINK)
    assert repair_of(rig.step(2)) == ("open", "failed")
    assert rig.pages == [("opened", "flap"), ("resolved", "flap"), ("opened", "flap")]
    assert rig.minutes(30).incident.id == 1


def test_a_link_that_is_still_narrow_fails_its_repair():
    rig = Rig().step()
    rig.set_link(LINK, **HALF)
    assert repair_of(rig.step(3).tell("repaired").minutes(5)) == ("open", "failed")


@pytest.mark.parametrize(
    ("ber", "expected"), [(2e-11, ("resolved", "held")), (1e-8, ("open", "failed"))]
)
def test_a_new_baseline_does_not_take_a_poor_link_for_a_mended_one(ber, expected):
    rig = Rig(interval=300)
    rig.load(0.5)
    rig.set(LINK, raw_ber=1e-11)
    rig.minutes(90).set(LINK, raw_ber=1e-8)
    rig.minutes(30).tell("repaired").set(LINK, raw_ber=ber)
    assert repair_of(rig.minutes(120)) == expected


def test_hosts_that_miss_the_end_of_their_window_are_named_before_their_rack():
    rig = Rig(hosts=16).in_racks(h1="R01", h2="R01", h3="R01").step(2)
    silence(rig, 10, patterns=("h1", "h2"), maintenance=True)
    rig.step().power_off("h1")
    rig.power_off("h2")
    lead = rig.minutes(12).incident.lead
    assert lead.summary.startswith(
        "8 links of rack R01 are down, which are all the links of h1, h2"
    )
    assert lead.action.startswith("Check the console and the log of h1, h2.")
