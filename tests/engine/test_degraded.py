from dataclasses import replace

import pytest

from fabwatch.engine.detectors.slow_links import PeerComparison
from fabwatch.model.topology import Tier
from tests.support.rig import Rig, names

LINK = "l0:51"


@pytest.mark.parametrize("change", [{"lanes": 2, "speed_gbps": 200}, {"speed_gbps": 200}])
def test_less_than_its_past_for_two_samples(change):
    rig = Rig().step()
    rig.set_link(LINK, **change)
    assert rig.step().open == []
    assert rig.step().open == [("degraded", "warning")]
    assert names(rig.incident.ports) == {LINK, "s1:1"}
    assert "200 of 400 Gb/s" in rig.incident.lead.summary
    rig.set_link(LINK, lanes=4, speed_gbps=400)
    assert rig.minutes(6).open == []


@pytest.mark.parametrize(
    ("planned", "allowed", "expected"),
    [
        pytest.param(None, (), [("degraded", "info")], id="perhaps a split port"),
        pytest.param(None, (200, 200), [], id="a split port"),
        pytest.param(200, (400, 400), [], id="as planned"),
        pytest.param(400, (), [("degraded", "warning")], id="below the plan"),
        pytest.param(None, (400, 400), [("degraded", "warning")], id="both ends allow more"),
        pytest.param(None, (400, 200), [], id="one end allows more"),
    ],
)
def test_slow_from_the_start(planned, allowed, expected):
    rig = Rig()
    links = (x._replace(speed_gbps=planned) if str(x.a) == LINK else x for x in rig.plan.links)
    rig.plan = replace(rig.plan, links=tuple(links))
    rig.set_link(LINK, lanes=2, speed_gbps=200)
    for end, gbps in zip(rig.ends(LINK), allowed, strict=False):
        rig.set(end, max_speed_gbps=gbps)
    assert rig.step(3).open == expected


def test_a_down_port_has_no_speed():
    rig = Rig().step()
    rig.set_link(LINK, up=0, enabled=0, lanes=1, speed_gbps=2.5)
    assert rig.step(3).events == []


ONE_LANE = {"lanes": 1, "speed_gbps": 100}


def test_one_lane_among_fours_warns_after_two_samples():
    rig = Rig()
    rig.set_link("h1:mlx5_0", **ONE_LANE)
    assert rig.step().open == []
    assert rig.step().open == [("degraded", "warning")]
    assert rig.incident.summary.endswith("100 Gb/s on 1 lane, where its peers run at 400")
    assert rig.restart().minutes(10).open == [("degraded", "warning")]
    rig.set_link("h1:mlx5_0", lanes=4, speed_gbps=400)
    assert rig.minutes(6).open == []


@pytest.mark.parametrize(
    ("links", "values"),
    [
        pytest.param([f"h{x}:mlx5_3" for x in range(1, 9)], ONE_LANE, id="management ports"),
        pytest.param(["h1:mlx5_0", "h2:mlx5_0"], ONE_LANE, id="a breakout"),
        pytest.param([f"h1:mlx5_{x}" for x in range(4)], {"speed_gbps": 100}, id="an older host"),
    ],
)
def test_a_link_that_may_be_slow_by_design_pages_no_one(links, values):
    rig = Rig(hosts=8)
    for link in links:
        rig.set_link(link, **values)
    assert rig.minutes(10).pages == []


@pytest.mark.parametrize(
    "values",
    [{"speed_gbps": 25}, {"speed_gbps": 10}, {"max_speed_gbps": 100}],
    ids=["25G", "10G", "a 100G adapter"],
)
def test_a_one_lane_port_of_another_design_is_a_notice(values):
    rig = Rig()
    rig.set_link("h1:mlx5_0", **ONE_LANE | values)
    assert rig.step(3).open == [("degraded", "info")]


def test_one_lane_links_too_many_for_a_usual_speed_are_notices():
    rig = Rig(hosts=6)
    for link in (f"h{host}:mlx5_{rail}" for host in range(1, 5) for rail in (host - 1, host % 4)):
        rig.set_link(link, **ONE_LANE)
    assert rig.step(3).open == [("degraded", "info")] * 8


def test_a_scale_up_cable_is_compared_with_its_peers():
    rig = Rig()
    links = tuple(link._replace(tier=Tier.SCALE_UP) for link in rig.plan.links)
    rig.plan = replace(rig.plan, links=links)
    rig.set_link(LINK, speed_gbps=200)
    assert rig.step(3).open == [("degraded", "info")]


def test_peers_that_answer_late_page_no_one():
    rig = Rig(hosts=8)
    for host in range(1, 9):
        rig.set_link(f"h{host}:mlx5_3", **ONE_LANE)
    rig.silent = {end for host in range(2, 9) for end in rig.ends(f"h{host}:mlx5_3")}
    rig.step(3).silent.clear()
    assert rig.step(3).pages == []


def test_an_older_generation_is_one_notice():
    rig = Rig(hosts=24)
    for link in (x for host in range(1, 6) for x in rig.ports_of(f"h{host}")):
        rig.set_link(link, speed_gbps=200)
    assert rig.step(3).open == [("degraded", "info")]
    assert "So do 19 more" in rig.incident.summary


def test_peers_are_compared_again_only_after_a_change(monkeypatch):
    rig, calls = Rig(), []
    rig.set_link(LINK, speed_gbps=200)
    rig.step(3)
    monkeypatch.setattr(PeerComparison, "slow_links", lambda *_: calls.append(rig.now) or [])
    rig.step(3).set_link(LINK, speed_gbps=400)
    changed_at = rig.step().now
    rig.step(3)
    assert calls == [changed_at]


def test_an_unusual_link_that_slows_further_has_a_fault_only_from_then():
    rig = Rig()
    rig.set_link(LINK, speed_gbps=200)
    rig.minutes(30).set_link(LINK, speed_gbps=100)
    slowed_at = rig.step().now
    assert rig.pages == []
    assert rig.step().incident.lead.began_at == slowed_at
