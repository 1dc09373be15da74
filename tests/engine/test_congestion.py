import random

import pytest

from tests.support.rig import Rig, names

ROOT = "l0:1"  # The leaf's port towards h1. h5 to h8 are in the other pod, on l4 to l7.
VICTIMS = {"s1:1", "s2:1", "l4:51", "l4:52", "h5:mlx5_0", "h6:mlx5_0", "h2:mlx5_0"}


def busy(error=1, interval=60):
    """Every port carries traffic and waits a little. Stalls read `error` times their truth."""
    rig, draw = Rig(hosts=8, pods=2, interval=interval), random.Random(1)
    rig.load(0.5)
    for name in rig.peer:
        rig.rate(name, tx_stall_seconds=error * draw.uniform(0, 0.01))
    return rig.minutes(20)


def stall(rig, ports, share, error=1):
    for name in ports:
        rig.rate(name, tx_stall_seconds=share * error)
    rig.load(0.5 * (1 - share), ports)


def root_of(rig):
    evidence = rig.incident.lead.evidence
    return evidence["egress"], evidence["root"]


@pytest.mark.parametrize("error", [1 / 25, 1, 25])
def test_incast_is_one_incident_at_its_root_whatever_the_tick(error):
    rig = busy(error)
    stall(rig, VICTIMS, 0.4, error)
    rig.load(0.98, [ROOT])
    assert rig.minutes(9).events == []
    assert [kind for kind, _ in rig.minutes(4).open] == ["congestion"]
    assert root_of(rig) == (ROOT, "incast")
    assert names(rig.incident.ports) == {ROOT, "h1:mlx5_0"}
    assert names(rig.incident.affected_ports) == VICTIMS


@pytest.mark.parametrize("error", [1 / 25, 1, 25])
def test_a_slow_receiver(error):
    rig = busy(error)
    stall(rig, {ROOT, *VICTIMS}, 0.5, error)
    assert root_of(rig.minutes(13)) == (ROOT, "slow_receiver")


@pytest.mark.slow
def test_a_bottleneck_that_is_full_only_in_bursts():
    rig = busy()
    stall(rig, VICTIMS, 0.4)
    rig.load(0.8, [ROOT])
    assert root_of(rig.minutes(13)) == (ROOT, "incast")


def test_a_pause_storm():
    rig = busy()
    stall(rig, {ROOT, *VICTIMS}, 0.98)
    for name in rig.peer:
        rig.rate(name, tx_pause_seconds=0.98 * (rig.peer[name] in {ROOT, *VICTIMS}))
    assert root_of(rig.minutes(5)) == (ROOT, "pause_storm")


def test_a_hash_collision_on_an_uplink():
    rig = busy()
    stall(rig, {"h5:mlx5_0", "h6:mlx5_0"}, 0.4)
    rig.load(0.99, ["l4:52"])
    assert root_of(rig.minutes(13)) == ("l4:52", "hash_collision")


@pytest.mark.slow
def test_stalls_behind_a_narrow_link_join_its_incident():
    rig = busy()
    rig.set_link(ROOT, lanes=1, speed_gbps=100)
    rig.load(0.25, rig.ends(ROOT))
    stall(rig, VICTIMS, 0.4)
    findings = rig.minutes(13).incident.findings
    assert [finding.kind for finding in findings] == ["degraded", "congestion"]
    assert findings[1].evidence["root"] == "bad_link"
    assert names(rig.incident.affected_ports) == VICTIMS


def test_a_root_whose_wait_counter_is_full_is_named_as_blind():
    rig = Rig(hosts=8, pods=2)
    rig.load(0.5)
    rig.add(ROOT, PortXmitWait=2**32)
    for name in rig.peer.keys() - {ROOT}:
        rig.rate(name, PortXmitWaitExtended=1e8 * (name in VICTIMS))
    (tree,) = (x for x in rig.minutes(13).snapshot.incidents if x.kind == "congestion")
    assert tree.lead.evidence["egress"] == ROOT
    assert tree.lead.evidence["root"] == "blind"


@pytest.mark.slow
def test_stalls_that_end_at_one_switch_for_no_visible_reason_are_one_incident():
    rig = busy()
    stall(rig, VICTIMS, 0.4)
    assert "The stalls lead to l0" in rig.minutes(13).incident.lead.cause


def test_two_trees_are_two_incidents():
    rig = busy()
    stall(rig, {ROOT, "s1:1", "l2:3", "s2:3"}, 0.5)
    assert {x.lead.evidence["egress"] for x in rig.minutes(13).snapshot.incidents} == {ROOT, "l2:3"}


@pytest.mark.slow
@pytest.mark.parametrize("interval", [10, 60, 300])
@pytest.mark.parametrize("error", [1, 25])
def test_checkpoint_bursts_are_silent(interval, error):
    rig = busy(error, interval)
    for _ in range(2):
        stall(rig, {ROOT, *VICTIMS}, 0.8, error)
        rig.minutes(5)
        stall(rig, {ROOT, *VICTIMS}, 0.002, error)
        rig.minutes(15)
    assert rig.events == []


@pytest.mark.parametrize("error", [1, 25])
def test_ports_that_always_wait_more_than_most_are_silent(error):
    rig, draw = Rig(hosts=32, pods=2), random.Random(4)
    for name in rig.peer:
        rig.load(share := draw.choice([0.1, 0.4, 0.7]), [name])
        rig.rate(name, tx_stall_seconds=error * 0.01 * share * draw.lognormvariate(0, 0.8))
    assert rig.minutes(15).pages == []


@pytest.mark.parametrize(("stall", "pages"), [(1.6, 0), (6, 1)])
def test_the_port_that_waits_most_among_many_must_stand_well_out(stall, pages):
    rig = Rig(hosts=32, pods=2)
    rig.load(0.5)
    for name in rig.peer:
        rig.rate(name, tx_stall_seconds=stall if name == ROOT else 0.1)
    assert len(rig.minutes(15).pages) == pages


def test_a_little_waiting_with_no_effect_on_traffic_is_silent():
    rig = busy(error=0)
    rig.rate(ROOT, tx_stall_seconds=0.03)
    assert rig.minutes(30).events == []


def test_it_clears_when_the_stalls_stop():
    rig = busy()
    stall(rig, {ROOT}, 0.5)
    rig.minutes(15)
    stall(rig, {ROOT}, 0)
    assert rig.minutes(10).pages == [("opened", "congestion"), ("resolved", "congestion")]


def test_a_full_wait_counter_is_reported_as_blindness():
    rig = Rig()
    rig.add(ROOT, PortXmitWait=2**32)
    assert rig.step(2).open == [("source_down", "info")]
    assert "A full counter hides new congestion" in rig.incident.lead.summary
