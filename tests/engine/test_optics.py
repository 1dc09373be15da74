import pytest

from tests.support.rig import Rig, names

NEAR, FAR = "h1:mlx5_0", "l0:1"
HEALTHY = {"tx_power_dbm": 1, "rx_power_dbm": -1, "temperature_celsius": 45, "bias_ma": 8}


def lit(**more):
    rig = Rig(hosts=2, rails=2)
    for name in rig.peer:
        rig.set(name, **HEALTHY | more)
    return rig.minutes(10)


def diagnosis(rig):
    evidence = rig.incident.lead.evidence
    return rig.incident.kind, evidence.get("diagnosis"), evidence.get("act_at")


@pytest.mark.parametrize(
    ("near", "far", "cause", "end"),
    [
        ({"rx_power_dbm": -5}, {}, "dirty_connector", NEAR),
        ({}, {"rx_power_dbm": -5}, "dirty_connector", FAR),
        ({"rx_power_dbm": -5}, {"rx_power_dbm": -4.5}, "damaged_fibre", NEAR),
        ({"rx_power_dbm": -5}, {"tx_power_dbm": -3, "bias_ma": 11}, "failing_laser", FAR),
        ({"rx_power_dbm": -40}, {"tx_power_dbm": -40}, "dead_lane", FAR),
        ({"rx_power_dbm": -40}, {}, "damaged_fibre", NEAR),
        ({}, {"temperature_celsius": 76}, "overheating", FAR),
    ],
)
def test_both_ends_give_the_cause_and_where_to_act(near, far, cause, end):
    rig = lit()
    rig.set(NEAR, **near)
    rig.set(FAR, **far)
    if near.get("rx_power_dbm") == -40:  # Darkness on a link with no errors is a bad reading.
        rig.rate(NEAR, symbol_errors=1)
    assert diagnosis(rig.minutes(4)) == ("optics", cause, end)
    assert names(rig.incident.ports) == {NEAR, FAR}
    assert end in rig.incident.lead.action


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, ("loose_module", FAR)),
        ({"rx_power_dbm": -2.5}, ("dirty_connector", FAR)),
        ({"bias_ma": 10}, ("failing_laser", FAR)),
    ],
)
def test_errors_are_diagnosed_from_changes_too_small_to_raise_by_themselves(change, expected):
    rig = lit()
    rig.set(FAR, **change)
    rig.rate(FAR, symbol_errors=5)
    assert diagnosis(rig.minutes(5)) == ("link_errors", *expected)


def test_one_lane_that_dies_is_named_and_unused_lanes_are_not():
    rig = lit(tx_power_dbm_lane0=1, tx_power_dbm_lane1=1, tx_power_dbm_lane5=-40)
    rig.set(FAR, tx_power_dbm_lane1=-40)
    assert diagnosis(rig.minutes(4)) == ("optics", "dead_lane", FAR)
    assert "lane 1 sends no light" in rig.incident.summary
    assert "co-packaged" in rig.incident.lead.action


def test_a_fade_over_weeks_is_not_absorbed():
    rig = Rig(hosts=2, rails=1, interval=3 * 3600)
    for step in range(200):
        rig.set(NEAR, rx_power_dbm=-1 - step / 50)
        assert bool(rig.step().open) == (step > 152) or 148 < step < 156


@pytest.mark.parametrize(
    ("limits", "warns"),
    [
        ({"rx_power_min_dbm": -0.5}, True),
        ({"tx_power_max_dbm": 0.5}, True),
        ({"rx_power_min_dbm": -9}, False),
    ],
)
def test_a_module_is_held_to_its_own_limits(limits, warns):
    rig = lit()
    rig.set(NEAR, **limits)
    assert rig.minutes(4).open == [("optics", "warning")] * warns


def test_what_is_no_optical_fault():
    rig = lit()
    rig.set("h2:mlx5_0", temperature_celsius=68, rx_power_dbm=-2.5)
    rig.set("h2:mlx5_1", temperature_celsius=74, temperature_max_celsius=80)
    rig.set_link(NEAR, up=0, enabled=0, rx_power_dbm=-40, tx_power_dbm=-40)
    rig.set("l1:51", rx_power_dbm=-40, tx_power_dbm=-40, temperature_celsius=0)  # A failed read.
    rig.set("l0:51", rx_power_dbm=-40)
    rig.step().set("l0:51", rx_power_dbm=-1)
    assert rig.minutes(20).events == []


def test_it_clears_after_cleaning():
    rig = lit()
    rig.set(NEAR, rx_power_dbm=-5)
    rig.minutes(10).set(NEAR, rx_power_dbm=-1.2)
    assert rig.minutes(15).pages == [("opened", "optics"), ("resolved", "optics")]
