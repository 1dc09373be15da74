"""Every change to an incident is an entry of the event log."""

import json

import pytest

from fabwatch.model.controls import Command, Remark
from tests.support.rig import HALF, Rig, job, names

LINK, FULL = "h1:mlx5_0", {"lanes": 4, "speed_gbps": 400}


def entries(rig, incident=1):
    return [each for each in rig.log if each.incident == incident]


def types(rig, incident=1):
    return [each.type for each in entries(rig, incident)]


def degraded(**options):
    rig = Rig(**options).step(2)
    rig.set_link(LINK, **HALF)
    return rig.step(5)


def test_an_incident_opens_clears_recurs_resolves_and_reopens():
    rig = degraded()
    for gauges, minutes in ((FULL, 2), (HALF, 5), (FULL, 60), (HALF, 5)):
        rig.set_link(LINK, **gauges)
        rig.minutes(minutes)
    assert types(rig) == ["opened", "cleared", "recurred", "cleared", "resolved", "reopened"]
    assert [x.time for x in entries(rig)] == sorted(x.time for x in entries(rig))


def test_the_opening_entry_says_what_and_where():
    rig = degraded()
    (opened,) = entries(rig)
    assert json.dumps(opened.after) == '{"kind": "degraded", "severity": "warning"}'
    assert names(opened.ports) == {LINK, "l0:1"}
    assert opened.text == rig.incident.summary
    assert opened.time == rig.incident.opened_at


def test_an_escalation_has_both_severities():
    rig = degraded()
    rig.jobs = (job(),)
    escalated = entries(rig.step(2))[-1]
    assert escalated.type == "escalated"
    assert escalated.before == {"severity": "warning"}
    assert escalated.after == {"severity": "critical"}


def test_a_change_of_kind_has_both_kinds():
    rig = degraded()
    rig.down(LINK)
    changed = [x for x in entries(rig.minutes(7)) if x.type == "kind_changed"]
    assert changed[0].before == {"kind": "degraded"}
    assert changed[-1].after == {"kind": "link_down"}


def test_a_link_that_is_shut_down_is_unverified():
    rig = degraded()
    rig.set_link(LINK, up=0, enabled=0)
    last = entries(rig.step(3))[-1]
    assert last.type == "unverified"
    assert last.after == {"reason": "h1:mlx5_0 ↔ l0:1 is disabled"}


def test_each_acknowledgement_is_kept_even_in_one_step():
    rig = degraded()
    remarks = [Remark(rig.now + 1, "ana", "looking"), Remark(rig.now + 2, "bo")]
    rig.inputs["commands"] = tuple(Command("ack", 1, each) for each in remarks)
    rig.step(3)
    assert types(rig) == ["opened", "acknowledged", "acknowledged"]
    assert [(x.time, x.by, x.text) for x in entries(rig)[1:]] == remarks


@pytest.mark.slow
def test_a_repair_that_fails_and_one_that_holds():
    rig = degraded()
    rig.load(0.5)
    rig.tell("repaired").minutes(20).set_link(LINK, **FULL)
    rig.tell("repaired").minutes(rig.rules.repair.prove_for / 60 + 20)
    failed, held = ["repair_failed", "reopened"], ["repair_held"]
    repaired = ["repaired", "resolved"]
    assert types(rig) == ["opened", *repaired, *failed, *repaired, *held]
    assert entries(rig)[1].by == "ana"


def test_a_merge_is_logged_on_both_incidents():
    rig = Rig(hosts=8).step(2)
    rig.set_link(LINK, **HALF)
    rig.step()
    for host in (2, 3):
        rig.set_link(f"h{host}:mlx5_0", **HALF)
    whole = rig.step().tell("ack").step(3).incident.id
    assert types(rig) == ["opened", "acknowledged", "merged"]
    assert types(rig, whole) == ["opened", "merged"]
    assert entries(rig)[-1].after == {"merged_into": whole}
    assert entries(rig, whole)[-1].after == {"absorbed": 1}


def test_a_restart_repeats_nothing():
    rig = degraded().tell("ack").restart().step(5)
    assert types(rig) == ["opened", "acknowledged"]


def flicker(rig, steps):
    for step in range(steps):
        rig.inputs["failures"] = {} if step % 2 else {"history": "OSError"}
        rig.step()
    return rig


@pytest.mark.slow
def test_a_fault_that_comes_and_goes_is_logged_about_hourly_and_to_its_end():
    rig = flicker(Rig(hosts=1, rails=1), 600).minutes(60)
    assert 20 < len(entries(rig)) <= 1 + 20 + 11 + 1
    assert any("skipped" in (x.after or {}) for x in entries(rig))
    assert types(rig)[-1] == "resolved"


def test_every_reopening_and_resolution_is_logged():
    rig = flicker(Rig(hosts=1, rails=1, incident={"clear_after": 1}), 100)
    assert types(rig) == ["opened", "resolved", *["reopened", "resolved"] * 49]


def test_an_entry_that_was_held_back_has_the_time_of_its_change():
    rig = flicker(Rig(hosts=1, rails=1), 44)
    cleared_at = rig.now
    held, acknowledged = entries(rig.step().tell("ack"))[-2:]
    assert (held.type, held.time) == ("cleared", cleared_at)
    assert acknowledged.type == "acknowledged"


def test_an_acknowledgement_is_never_rate_limited():
    rig = flicker(Rig(hosts=1, rails=1), 100).tell("ack")
    assert "acknowledged" in types(rig)
