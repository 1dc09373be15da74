import pytest

from tests.support.rig import Rig


@pytest.mark.parametrize(
    ("hot", "cool", "expected"),
    [(0.6, 0.1, [("imbalance", "info")]), (0.4, 0.2, []), (0.02, 0, [])],
    ids=["six times", "twice", "hardly any traffic"],
)
def test_parallel_uplinks(hot, cool, expected):
    rig = Rig()
    rig.load(cool)
    rig.load(hot, ["l2:52"])
    assert rig.minutes(9).open == []
    assert rig.minutes(3).open == expected


def test_a_link_that_carries_its_dead_twin_s_traffic_is_not_imbalanced():
    rig = Rig()
    rig.load(0.3)
    rig.load(0.6, rig.ends("l2:52"))
    rig.load(0, rig.ends("l2:51"))
    rig.set_link("l2:51", up=0, enabled=0)
    assert rig.minutes(15).events == []
