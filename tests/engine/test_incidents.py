import json

import numpy as np
import pytest

from fabwatch.engine.engine import Engine
from fabwatch.model.batch import Batch, Counter, SourceInfo
from fabwatch.model.job import Job
from fabwatch.model.snapshot import Inputs
from fabwatch.model.topology import Link, Port, Topology
from tests.support.rig import HALF, Rig, names, rules

LINK = "h1:mlx5_0"


def test_several_findings_on_one_link_are_one_incident():
    rig = Rig().step()
    rig.bounce(LINK, times=2)
    rig.set_link(LINK, lanes=1, speed_gbps=100)
    assert [finding.kind for finding in rig.step(3).incident.findings] == ["flap", "degraded"]
    assert rig.pages == [("opened", "flap")]
    json.dumps(rig.incident.to_json(), allow_nan=False)


def test_opened_at_is_when_it_became_a_warning():
    rig = Rig().step()
    rig.bounce(LINK)
    first = rig.step().now
    assert rig.incident.opened_at == first
    rig.minutes(20).bounce(LINK)
    assert rig.step().incident.opened_at == rig.now
    assert first - 60 < rig.incident.began_at <= first


def test_cost_escalates_a_warning_and_never_demotes_it():
    rig = Rig(jobs=()).step()
    rig.set_link(LINK, speed_gbps=100)
    rig.step(3).jobs = (Job("train", ("h1", "h2"), 16),)
    rig.step(2).jobs = ()
    assert rig.step(2).open == [("degraded", "critical")]
    assert rig.pages == [("opened", "degraded"), ("escalated", "degraded")]


def test_cost_never_promotes_info():
    rig = Rig(jobs=(Job("train", ("h1", "h2"), 16),)).step()
    rig.down(LINK)
    rig.minutes(3).up(LINK)
    assert rig.step().open == [("flap", "info")]
    assert rig.incident.impact.utilization_loss.expected > 0.4


@pytest.mark.slow
def test_a_fault_that_returns_within_a_day_reopens_its_incident():
    rig, seen = Rig(interval=600).step(), []
    for hours_healthy in (20, 30, 1):
        rig.set_link(LINK, speed_gbps=100)
        seen.append((rig.step(2).incident.id, rig.incident.key))
        rig.set_link(LINK, speed_gbps=400)
        assert rig.minutes(60 * hours_healthy).open == []
    assert [number for number, _ in seen] == [1, 1, 2]
    assert len({key for _, key in seen}) == 1


def test_the_key_depends_on_the_link_and_not_on_time_kind_or_order():
    one, other = Rig().step(), Rig().step(9)
    other.plan = Topology(other.plan.nodes, tuple(Link(x.b, x.a) for x in other.plan.links[::-1]))
    one.bounce(LINK, times=2)
    other.set_link(LINK, speed_gbps=100)
    assert one.step(2).incident.key == other.step(2).incident.key


def test_a_snapshot_does_not_change_afterwards():
    rig = Rig()
    rig.load(0.5)
    before = rig.step(2).snapshot
    totals, speeds = before.totals["tx_bytes"].copy(), before.gauges["speed_gbps"].copy()
    rig.set_link(LINK, speed_gbps=100)
    rig.step(3)
    assert np.array_equal(before.totals["tx_bytes"], totals)
    assert np.array_equal(before.gauges["speed_gbps"], speeds)
    assert before.incidents == ()


def test_a_silent_port_is_not_shown_as_up():
    rig = Rig().step()

    def shown_up(name):
        return rig.snapshot.gauges["up"][list(map(str, rig.snapshot.wiring.ports)).index(name)]

    rig.power_off("h1")
    rig.silent |= set(rig.ends("l0:51"))
    rig.step()
    assert shown_up(LINK) == 0
    assert shown_up("l0:51") == 1
    rig.minutes(30)
    assert np.isnan(shown_up("l0:51"))


FAULTS = {
    "flap": lambda rig: rig.bounce(LINK, 2),
    "degraded": lambda rig: rig.set_link(LINK, **HALF),
    "link_down": lambda rig: rig.down(LINK),
}
HIDDEN = {
    "is disabled": lambda rig: rig.set_link(LINK, up=0, enabled=0),
    "has not been read": lambda rig: rig.silent.update(rig.peer),
}


@pytest.mark.parametrize(
    ("fault", "hidden"), [*((x, "is disabled") for x in FAULTS), ("flap", "has not been read")]
)
def test_an_incident_resolves_only_once_its_link_is_seen_to_work(fault, hidden):
    rig = Rig(hosts=2, rails=1, interval=300).step()
    FAULTS[fault](rig)
    HIDDEN[hidden](rig.step(3).tell("ack"))
    (incident,) = (x for x in rig.minutes(150).restart().minutes(150).snapshot.incidents if x.ports)
    assert incident.kind == fault
    assert incident.state == "acknowledged"
    assert f"cannot tell if it has recovered: {LINK} ↔ l0:1 {hidden}" in incident.summary
    rig.silent.clear()
    rig.set_link(LINK, up=1, enabled=1, lanes=4, speed_gbps=400)
    assert rig.minutes(20).pages == [("opened", fault), ("resolved", fault)]
    assert rig.events[-1].incident.unverified is None


def test_a_slow_link_has_not_recovered_because_its_host_is_off():
    rig = Rig(jobs=()).step()
    rig.set_link(LINK, **HALF)
    rig.step(3).power_off("h1")
    assert rig.minutes(30).pages == [("opened", "degraded")]


def test_a_flap_has_not_recovered_because_its_counters_are_full():
    rig = Rig(hosts=2, rails=1, interval=600).step()
    rig.bounce(LINK, 300)
    (flap,) = (x for x in rig.minutes(600).snapshot.incidents if x.kind == "flap")
    assert "a full counter of link downs" in flap.unverified


def test_the_incident_of_a_link_that_is_gone_ends_without_claiming_a_recovery():
    rig = Rig(hosts=2, rails=1, interval=1800).step()
    rig.set_link(LINK, **HALF)
    rig.step(3).silent.update(rig.peer)
    (ended,) = (x for x in rig.minutes(26 * 60).snapshot.resolved if x.kind == "degraded")
    assert "not seen to recover: its link was removed" in ended.summary


class Fabric:
    """One switch port and one adapter, with GUIDs."""

    def __init__(self):
        self.engine, self.now = Engine(rules(), 10), 0.0

    def step(self, host, guid, downs, *others):
        self.now += 10
        ports = Port("leaf", "1", 1, 1), Port(host, "mlx5_0", guid, 1)
        counters = {"link_downs": Counter(np.array(downs, np.uint64))}
        gauges = {"up": np.ones(2, np.float32)}
        batch = Batch(
            SourceInfo("ib", 1), ports, self.now, counters, gauges, Topology((), (Link(*ports),))
        )
        return self.engine.step(self.now, [batch, *others], Inputs())[0]


def test_a_renamed_node_keeps_its_history_and_its_incident():
    fabric = Fabric()
    fabric.step("factory", 7, [0, 0])
    key = fabric.step("factory", 7, [1, 1]).incidents[0].key
    (incident,) = fabric.step("gpu01", 7, [2, 2]).incidents
    assert incident.key == key
    assert incident.severity == "warning"
    assert names(incident.ports) == {"leaf:1", "gpu01:mlx5_0"}


def test_a_replaced_adapter_starts_afresh_under_the_old_name():
    fabric = Fabric()
    fabric.step("gpu01", 7, [0, 0])
    snapshot = fabric.step("gpu01", 8, [0, 200])
    assert snapshot.incidents == ()
    assert len(snapshot.wiring.links) == 1
    assert snapshot.wiring.current.sum() == 2


def test_a_port_seen_by_two_sources_is_counted_once():
    fabric = Fabric()
    for downs in (0, 1):
        counters = {"link_downs": Counter(np.array([downs + 50], np.uint64))}
        local = Batch(SourceInfo("sysfs", 2), (Port("gpu01", "mlx5_0"),), fabric.now + 11, counters)
        snapshot = fabric.step("gpu01", 7, [downs, downs], local)
    assert snapshot.totals["link_downs"].tolist() == [1, 1]
    assert snapshot.incidents[0].lead.evidence["downs"] == 1
