"""What a repair covers, when it cannot be judged, and what follows one that failed."""

import pytest

from fabwatch.engine.engine import Engine
from fabwatch.engine.step import Detector
from fabwatch.model.controls import Command, Remark, Repair
from fabwatch.model.state_codec import decode
from fabwatch.model.topology import Details, Module
from tests.support.rig import HALF, Rig, job, names, port

LINK = "h1:mlx5_0"
FOUR = ("l0:1", "l0:2", "l0:3", "l0:4")
CLEAN, DIRTY = {"rx_power_dbm": 0.5, "raw_ber": 1e-10}, {"rx_power_dbm": -4.5, "raw_ber": 1e-7}


def only(rig):
    every = (*rig.snapshot.incidents, *rig.snapshot.resolved)
    (incident,) = (each for each in every if each.ports)
    return incident


def baselines(rig):
    index = rig.snapshot.wiring.ports.index(port(LINK))
    return rig.snapshot.rx_dbm_baseline[index], rig.snapshot.log_ber_baseline[index]


def dirty():
    rig = Rig(hosts=2, rails=1, interval=120)
    rig.load(0.5)
    rig.details[LINK] = Details(Module(serial="S1"))
    rig.set_link(LINK, tx_power_dbm=1, **CLEAN)
    rig.minutes(80).set(LINK, **DIRTY)
    assert rig.minutes(20).incident.lead.evidence["diagnosis"] == "dirty_connector"
    return rig


def flapping():
    rig = Rig(hosts=2, rails=1, interval=300).step()
    rig.load(0.5)
    rig.bounce(LINK, 2)
    return rig.step(2)


def four_slow():
    rig = Rig(hosts=8, jobs=(job(nodes=("h1", "h2", "h3", "h4")),)).step()
    rig.load(0.5)
    for name in FOUR:
        rig.set_link(name, **HALF)
    return rig.step(3)


def mend(rig, *links):
    for name in links:
        rig.set_link(name, lanes=4, speed_gbps=400)


@pytest.mark.slow
@pytest.mark.parametrize("restart_after", [0, 1, 10])
def test_a_failed_repair_keeps_the_baselines_and_the_diagnosis(restart_after):
    rig = dirty().tell("repaired")
    rig.bounce(LINK)
    incident = rig.step(restart_after).restart().minutes(180).incident
    assert incident.repair.state == "failed"
    assert incident.lead.evidence["diagnosis"] == "dirty_connector"
    assert {each.kind for each in incident.findings} >= {"optics", "ber_drift"}
    assert baselines(rig) == pytest.approx((0.5, -10), abs=0.05)
    rig.set(LINK, **CLEAN)
    assert rig.minutes(240).open == []


def test_each_failed_repair_advises_the_next_step():
    rig = dirty()
    actions = [rig.incident.lead.action]
    actions += [
        rig.tell("repaired").minutes(20).restart().step().incident.lead.action for _ in "1234"
    ]
    steps = ["Clean the", "Replace the cable", "Replace the module", "spare port", "the vendor"]
    assert [[x for x in steps if x in action] for action in actions] == [[x] for x in steps]


def test_a_test_counts_down_only_under_traffic():
    rig = flapping().tell("repaired")
    first = only(rig.minutes(20)).repair
    assert 0 < first.seconds_left - only(rig.restart().minutes(20)).repair.seconds_left <= 1200
    rig.load(0, rig.ends(LINK))
    waiting = only(rig.minutes(20)).repair
    assert only(rig.minutes(60)).repair == waiting
    assert "The test waits, with" in waiting.summary
    assert [x.type for x in rig.log].count("repaired") == 1


def test_the_downs_before_failed_repairs_add_up():
    rig = flapping()
    for times in (3, 1):
        rig.tell("repaired").minutes(20).bounce(LINK, times)
        rig.step(2).restart().step()
    assert rig.incident.summary.endswith("went down once since it was repaired, and 5 times before")


def test_a_repair_that_held_starts_new_baselines():
    rig = dirty().tell("repaired")
    rig.set(LINK, rx_power_dbm=-0.2, raw_ber=1e-12)
    while only(rig.step()).repair.state == "testing":
        assert len(rig.events) < 3
    assert only(rig.restart().minutes(80)).repair.state == "held"
    assert baselines(rig) == pytest.approx((-0.2, -12), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("is_marked", [False, True])
def test_a_new_module_on_a_connector_that_is_still_dirty_is_no_recovery(is_marked):
    rig = dirty()
    rig.details[LINK] = Details(Module(serial="S2"))
    rig.minutes(20)
    assert rig.pages == [("opened", "optics")]
    if is_marked:
        assert only(rig.tell("repaired").minutes(20)).repair.state == "failed"
    assert rig.restart().minutes(120).incident.lead.evidence["diagnosis"] == "dirty_connector"
    rig.set(LINK, **CLEAN)
    assert rig.minutes(10).open == []


def test_a_new_module_that_mends_the_light_may_have_another_ber():
    rig = dirty()
    rig.details[LINK] = Details(Module(serial="S2"))
    rig.set(LINK, rx_power_dbm=0.2, raw_ber=3e-9)
    assert only(rig.tell("repaired").minutes(80)).repair.state == "held"


@pytest.mark.parametrize(
    ("hide", "reason"),
    [
        (lambda rig: rig.silent.update(rig.peer), "has not been read"),
        (lambda rig: rig.set_link(LINK, up=0, enabled=0), "is disabled"),
        (lambda rig: rig.load(0, rig.ends(LINK)), "carries no traffic"),
    ],
)
@pytest.mark.parametrize("measures_traffic", [True, False])
def test_a_repair_that_cannot_be_tested_says_why_and_does_not_pass(hide, reason, measures_traffic):
    rig = flapping()
    if not measures_traffic and "traffic" not in reason:
        rig = Rig(hosts=2, rails=1, interval=300)
        rig.counters = {name: {"link_downs": 0} for name in rig.peer}
        rig.step().bounce(LINK, 2)
    hide(rig.step(2).tell("repaired"))
    repair = only(rig.minutes(180)).repair
    assert repair.state == "testing"
    assert reason in repair.reason
    rig.silent.clear()
    rig.set_link(LINK, up=1, enabled=1)
    rig.load(0.5)
    assert only(rig.minutes(80)).repair[::4] == ("held", None)


@pytest.mark.parametrize("state", [{"up": 0}, {"active": 0}])
def test_a_link_that_does_not_come_back_fails_its_repair(state):
    rig = flapping().tell("repaired")
    rig.set_link(LINK, **state)
    assert only(rig.minutes(90)).repair.state == "failed"


def test_a_repair_of_the_light_does_not_pass_until_the_light_is_read():
    rig = dirty()
    rig.set(LINK, **CLEAN)
    del rig.tell("repaired").gauges[LINK]["rx_power_dbm"]
    assert "the light of h1:mlx5_0" in only(rig.minutes(90)).repair.reason


def test_a_repair_does_not_pass_while_a_detector_that_would_fail_it_is_broken():
    class Broken(Detector):
        def update(self, step):
            raise ValueError

    rig = flapping().tell("repaired")
    rig.new_engine = lambda: Engine(rig.rules, rig.interval, on_failure=print, flap=Broken())
    (incident,) = rig.restart().minutes(90).snapshot.resolved
    assert incident.repair[::4] == ("testing", "a part of fabwatch is failing: flap")


@pytest.mark.slow
def test_a_repair_whose_link_is_removed_ends_untested():
    rig = flapping().tell("repaired")
    rig.silent.update(rig.peer)
    rig.minutes(25 * 60)
    assert [x.incident.repair.state for x in rig.events if x.type == "changed"] == ["untested"]


def test_a_repair_is_judged_though_the_checkpoint_was_lost():
    rig = flapping().tell("repaired")
    rig.engine = rig.new_engine()
    rig.engine.restore_incidents(rig.now, rig.snapshot.resolved)
    assert only(rig.minutes(90)).repair.state == "held"


def test_a_stored_repair_with_no_links_opens():
    assert decode(Repair, '["testing", [5, "ana", null]]').to_json()["covers"] == []


@pytest.mark.slow
def test_repairing_one_link_of_four_leaves_the_others_open_and_charged():
    rig = four_slow()
    losing = rig.incident.impact.gpus_lost.expected
    mend(rig, "l0:1")
    repair = rig.tell("repaired").incident.repair
    assert repair.covers == ("h1:mlx5_0 ↔ l0:1",)
    assert len(repair.left_open) == 3
    for _ in range(5):
        assert rig.step().incident.impact.gpus_lost.expected == pytest.approx(losing, rel=0.1)
    assert names(rig.incident.ports) == {end for name in FOUR[1:] for end in rig.ends(name)}
    assert rig.restart().minutes(70).incident.repair.state == "held"
    assert rig.pages == [("opened", "degraded")]


def test_repairing_all_four_resolves_the_incident():
    rig = four_slow()
    mend(rig, *FOUR)
    incident = only(rig.tell("repaired"))
    assert incident.state == "resolved"
    assert len(incident.repair.covers) == 4
    assert only(rig.minutes(70)).repair.state == "held"


@pytest.mark.slow
@pytest.mark.parametrize(("is_mended", "state"), [(False, "failed"), (True, "held")])
def test_a_repair_that_shows_on_no_link_yet_resolves_none(is_mended, state):
    rig = four_slow().tell("repaired")
    assert rig.incident.repair.covers == ()
    assert rig.incident.repair.state == "testing"
    mend(rig, *FOUR * is_mended)
    assert only(rig.minutes(70)).repair.state == state


@pytest.mark.slow
def test_a_repair_that_names_one_flapping_link_is_not_failed_by_the_others():
    rig = Rig(hosts=8).step()
    rig.load(0.5)
    for name in FOUR:
        rig.bounce(name, 2)
    number = rig.step(2).incident.id
    rig.inputs["commands"] = (Command("repaired", number, Remark(rig.now), (port("l0:2"),)),)
    rig.minutes(20).bounce("l0:3")
    assert rig.minutes(50).incident.repair[:3:2] == ("held", ("h2:mlx5_0 ↔ l0:2",))
    assert len(rig.incident.ports) == 6


@pytest.mark.slow
@pytest.mark.parametrize("bounces_again", [False, True])
def test_a_shared_flap_stays_open_until_a_repair_that_names_no_link_has_held(bounces_again):
    rig = Rig(hosts=8).step()
    rig.load(0.5)
    for name in FOUR:
        rig.bounce(name, 2)
    assert len(rig.step(2).tell("repaired").incident.repair.left_open) == 4
    assert rig.minutes(20).restart().incident.repair.state == "testing"
    rig.bounce("l0:3", bounces_again)
    incident = only(rig.minutes(50))
    expected = ("open", "failed") if bounces_again else ("resolved", "held")
    assert (incident.state, incident.repair.state) == expected


@pytest.mark.slow
def test_a_repair_covers_the_link_that_came_back_before_it_was_marked():
    rig = Rig(hosts=8).step()
    rig.load(0.5)
    for name in FOUR:
        rig.down(name)
    rig.minutes(7).up("l0:1")
    repair = rig.minutes(30).restart().tell("repaired").incident.repair
    assert repair.covers == ("h1:mlx5_0 ↔ l0:1",)
    assert len(repair.left_open) == 3
    assert rig.minutes(70).incident.repair.state == "held"
    assert rig.tell("repaired").incident.repair.covers == ()


@pytest.mark.parametrize("restarts", [False, True])
def test_a_disabled_link_stays_in_its_shared_incident_until_it_is_seen_to_work(restarts):
    rig = four_slow()
    rig.down("l0:1")
    rig.set("l0:1", enabled=0)
    each = rig.restart if restarts else None
    assert "l0:1" in names(rig.minutes(10, each).incident.ports)
    mend(rig, *FOUR)
    assert rig.minutes(10, each).incident.unverified == "h1:mlx5_0 ↔ l0:1 is disabled"
    assert names(rig.incident.ports) == set(rig.ends("l0:1"))
    rig.set_link("l0:1", up=1, enabled=1)
    assert rig.minutes(10).pages == [("opened", "degraded"), ("resolved", "degraded")]


def test_a_repair_says_at_once_that_its_link_is_still_disabled():
    rig = flapping()
    rig.set_link(LINK, up=0, enabled=0)
    assert only(rig.step().tell("repaired")).repair.reason == "h1:mlx5_0 ↔ l0:1 is disabled"
