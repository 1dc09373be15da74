from dataclasses import replace

import pytest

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
        pytest.param(None, (), [], id="a split port"),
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
