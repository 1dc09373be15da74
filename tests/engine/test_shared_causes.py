from dataclasses import replace

import pytest

from fabwatch.model.job import Job
from fabwatch.model.state_codec import StateCodec
from tests.support.rig import Rig, names

THREE = ("l0:1", "l0:2", "l0:3")


def slow(rig, links):
    for name in links:
        rig.set_link(name, speed_gbps=200)


def test_three_links_of_a_switch_that_fail_together_are_one_incident():
    rig = Rig(hosts=8).step()
    slow(rig, THREE)
    assert rig.step(3).pages == [("opened", "degraded")]
    assert names(rig.incident.ports) == {end for name in THREE for end in rig.ends(name)}
    assert rig.incident.summary.startswith("3 links of l0 run slow")
    assert rig.incident.lead.evidence["diagnosis"] == "shared_component"


def test_links_that_go_down_together_stay_one_incident_as_it_becomes_a_warning():
    rig = Rig(hosts=8).step()
    for name in THREE:
        rig.down(name)
    assert rig.minutes(10).pages == [("opened", "link_down")]
    assert {event.incident.id for event in rig.events} == {1}


@pytest.mark.parametrize(
    ("links", "apart"), [(THREE[:2], 0), (THREE, 3), (("l0:1", "l1:2", "l2:3"), 0)]
)
def test_too_few_too_far_apart_or_with_nothing_in_common(links, apart):
    rig = Rig(hosts=8).step()
    for name in links:
        slow(rig, [name])
        rig.step(apart)
    assert len(rig.step(3).open) == len(links)


def test_the_first_to_be_found_is_merged_in_with_its_cost():
    rig = Rig(hosts=8, jobs=(Job("train", ("h1", "h8"), 64, comm_share=0.3),)).step()
    for name in THREE:
        slow(rig, [name])
        rig.step()
    whole = rig.step(5).incident
    merged = [event.incident for event in rig.events if event.type == "resolved"]
    assert {each.merged_into for each in merged} == {whole.id}
    assert whole.impact.gpu_hours_lost.expected == pytest.approx(
        rig.snapshot.impact.gpu_hours_lost.expected
    )


def test_a_breakout_cable_is_blamed_before_its_switch():
    rig = Rig(hosts=8)
    links = (x._replace(cable="B7") if str(x.b) in THREE else x for x in rig.plan.links)
    rig.plan = replace(rig.plan, links=tuple(links))
    slow(rig.step(), THREE)
    assert rig.step(3).incident.lead.evidence["shared"] == "cable B7"


def test_a_rack_that_loses_power_is_one_incident():
    rig = Rig(hosts=8, jobs=(Job("train", ("h1", "h2", "h3"), 12),))
    nodes = (x._replace(rack="R1") if x.name in ("h1", "h2", "h3") else x for x in rig.plan.nodes)
    rig.plan = replace(rig.plan, nodes=tuple(nodes))
    rig.step(2)
    for host in ("h1", "h2", "h3"):
        rig.power_off(host)
    assert rig.minutes(5).pages == [("opened", "node_down")]
    assert rig.incident.summary.startswith("3 nodes of rack R1")


def test_a_link_that_goes_on_flapping_alone_gets_its_own_incident():
    rig = Rig(hosts=8).step()
    for name in THREE:
        rig.bounce(name)
    rig.minutes(20).bounce("l0:2")
    (warning,) = (x for x in rig.step().snapshot.incidents if x.severity == "warning")
    assert names(warning.ports) == set(rig.ends("l0:2"))


def test_a_longer_interval_merges_no_open_incidents():
    rig = Rig(hosts=8, interval=10).step()
    for name in THREE:
        slow(rig, [name])
        rig.step(6)
    for incident in rig.snapshot.incidents:
        rig.tell("ack", incident.id)
    rig.interval, rig.events = 120, []
    assert rig.restart().step(20).events == []
    slow(rig, ["l0:4"])
    states = [each.state for each in sorted(rig.step(3).snapshot.incidents, key=lambda x: x.id)]
    assert states == ["acknowledged"] * 3 + ["open"]


def test_state_that_does_not_list_its_findings_merges_no_open_incidents():
    rig, arrays = Rig(hosts=8, shared={"links": 99}).step(), {}
    slow(rig, THREE)
    rig.step(3).engine.sync_state(StateCodec(arrays, loading=False))
    del arrays["shared_causes/seen.json"]
    rig.engine, rig.events = Rig().engine, []
    rig.engine.sync_state(StateCodec(arrays, loading=True))
    rig.engine.restore_incidents(rig.now, rig.snapshot.incidents)
    assert rig.step(3).events == []
    assert len(rig.snapshot.incidents) == 3


def test_a_link_that_goes_down_with_others_keeps_its_own_earlier_fault():
    rig = Rig(hosts=8).step()
    slow(rig, THREE[:1])
    own = rig.minutes(10).incident.id
    for name in THREE:
        rig.down(name)
    rig.minutes(10)
    assert own in {each.id for each in rig.snapshot.incidents}


def test_a_group_keeps_the_key_that_paged_and_its_last_link_gets_another():
    rig = Rig(hosts=8).step()
    slow(rig, THREE[:1])
    slow(rig.step(), THREE[1:])
    first = rig.step().incident
    whole = rig.step(3).restart().step().incident
    assert (whole.id, whole.key, whole.lead.subject.name) == (first.id, first.key, "l0")
    for name in THREE[1:]:
        rig.set_link(name, speed_gbps=400)
    last = rig.minutes(30).incident
    assert (last.lead.subject.type, names(last.ports)) == ("link", set(rig.ends("l0:1")))
    assert last.key != first.key


def test_a_label_that_many_cables_have_joins_no_faults():
    rig = Rig()
    rig.plan = replace(rig.plan, links=tuple(x._replace(cable="DAC 3m") for x in rig.plan.links))
    rig.step().down("l0:1")
    rig.down("l3:4")
    assert rig.step(8).open == [("link_down", "warning")] * 2
