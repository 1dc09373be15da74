import math
import random

import numpy as np
import pytest
import scipy.stats

from fabwatch.engine.common.statistics import theil_sen
from fabwatch.engine.detectors.ber_model import Trend
from tests.support.rig import START, Rig, names, triple

PORT = "h1:mlx5_0"
HOUR, DAY = 3600, 86400


def run(rise, hours, interval=60, base=-8.5, everyone=lambda t: 0, counters=False, rig=None):
    """Every port has noise; `rise` gives PORT's extra decades, `everyone` the whole fleet's."""
    rig, draw = rig or Rig(hosts=4, rails=1, interval=interval), random.Random(3)

    def sample():
        elapsed = rig.now - START
        for name in rig.peer:
            decades = base + draw.gauss(0, 0.1) + everyone(elapsed) + rise(elapsed) * (name == PORT)
            if counters:
                mean = 10**decades * 400e9 * interval
                few = sum(draw.random() < mean / 200 for _ in range(200)) if mean < 50 else mean
                rig.add(name, corrected_bits=few)
            else:
                rig.set(name, raw_ber=10**decades)

    return rig.minutes(hours * 60, sample)


def step(decades, start=1.5 * HOUR, length=math.inf):
    return lambda t: decades * (start < t <= start + length)


@pytest.mark.parametrize("counters", [False, True], ids=["gauge", "counter"])
def test_a_decade_for_ten_minutes_warns(counters):
    rig = run(step(1.4), 2, counters=counters)
    assert rig.open == [("ber_drift", "warning")]
    assert names(rig.incident.ports) == {PORT, "l0:1"}
    assert rig.incident.opened_at - START == 1.5 * HOUR + 600
    assert rig.incident.began_at - START == pytest.approx(1.5 * HOUR, abs=120)
    assert rig.incident.lead.evidence["rise_decades"] == pytest.approx(1.4, abs=0.2)
    assert rig.incident.lead.evidence["hours_to_limit"] is None


def test_two_decades_need_only_three_samples():
    assert run(step(2.5), 2).incident.opened_at - START == 1.5 * HOUR + 180


@pytest.mark.slow
def test_a_smaller_sure_rise_is_info():
    assert run(step(0.8), 4).open == [("ber_drift", "info")]


@pytest.mark.parametrize(
    "rise",
    [
        pytest.param(step(3, length=120), id="a spike"),
        pytest.param(step(1.5, length=7 * 60), id="a short excursion"),
        pytest.param(step(-2), id="an improvement"),
        pytest.param(step(0.3), id="a small shift"),
    ],
)
def test_what_is_no_drift(rise):
    assert run(rise, 3).events == []


@pytest.mark.slow
def test_the_daily_swing_is_no_drift():
    assert run(lambda t: 0.35 * math.sin(t / DAY * math.tau - 1.6), 60, interval=900).pages == []


@pytest.mark.slow
def test_a_warm_room_is_no_drift_but_hides_none():
    assert run(step(0), 3, everyone=step(1.3)).events == []
    assert run(step(1.5), 3, everyone=step(1.3)).open == [("ber_drift", "warning")]


def test_a_rise_that_no_warm_room_could_cause_is_found_though_all_share_it():
    assert ("ber_drift", "warning") in run(step(0), 2, everyone=step(3)).open


def test_a_ramp_that_has_levelled_off_has_no_forecast():
    rig = run(lambda t: min(max(t - 1.5 * HOUR, 0) / (2 * HOUR), 2), 8, interval=300)
    assert rig.incident.lead.evidence["hours_to_limit"] is None


@pytest.mark.slow
def test_a_few_errors_on_a_spotless_link_are_no_drift():
    assert run(step(1.2), 3, base=-14, counters=True).events == []
    assert run(step(4.5), 3, base=-14, counters=True).open == [("ber_drift", "warning")]


@pytest.mark.slow
@pytest.mark.parametrize(("days", "interval"), [(0.5, 120), (28, HOUR)], ids=["hours", "weeks"])
def test_a_ramp_is_not_absorbed_and_its_forecast_holds(days, interval):
    start, per_second = 14 * interval + HOUR, 3.5 / (days * DAY)
    rig = run(lambda t: max(0, t - start) * per_second, (start + days * DAY / 2) / HOUR, interval)
    assert rig.pages == [("opened", "ber_drift")]
    assert (rig.incident.opened_at - START - start) * per_second < 1.35
    forecast = rig.incident.lead.evidence["hours_to_limit"]
    assert forecast["low"] < days * 24 / 2 < forecast["high"] < 3 * forecast["low"]


@pytest.mark.slow
def test_recurring_episodes_are_one_incident_that_then_clears():
    rig = run(lambda t: 2.8 * (1.5 * HOUR < t < 3 * HOUR and t % 600 < 240), 4)
    assert rig.pages == [("opened", "ber_drift"), ("resolved", "ber_drift")]


@pytest.mark.parametrize("hours", [7, 30])
def test_a_return_to_the_old_healthy_level_is_no_drift(hours):
    assert run(step(-2, 2 * HOUR, hours * HOUR), hours + 5, interval=600).events == []


def test_nor_is_it_when_the_link_retrains_to_a_better_level_and_back():
    rig = run(step(0), 3, interval=300)
    for rise in (-2, 0):
        rig.add(PORT, link_recoveries=0)
        rig.step().add(PORT, link_recoveries=1)
        run(step(rise), 3, rig=rig)
    assert rig.events == []


def test_a_rise_past_the_old_level_after_an_improvement_warns():
    rig = run(lambda t: -2 * (t > 2 * HOUR) + 3.4 * (t > 12 * HOUR), 13, interval=300)
    assert rig.open == [("ber_drift", "warning")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "hours", "interval"), [(-5.5, 10, 300), (-8.5, 8 * 24, 1800)], ids=["poor", "a week"]
)
def test_an_improvement_becomes_the_baseline_if_that_was_poor_or_it_lasts(base, hours, interval):
    start = 15 * interval + HOUR
    ends = start + hours * HOUR
    rig = run(lambda t: -2 * (t > start) + 1.5 * (t > ends), ends / HOUR + 2, interval, base)
    assert rig.open == [("ber_drift", "warning")]


@pytest.mark.slow
def test_a_shift_after_retraining_becomes_the_baseline():
    rig = run(step(0), 1.5)
    rig.bounce(PORT)
    run(step(0.7), 5, rig=rig)
    assert {finding.kind for x in rig.events for finding in x.incident.findings} == {"flap"}


@pytest.mark.parametrize(("decades", "warns"), [(1.1, False), (1.5, True)])
def test_a_shift_after_retraining_may_come_on_top_of_the_daily_swing(decades, warns):
    rig = run(step(0), 1.5)
    rig.bounce(PORT)
    run(step(decades), 1, rig=rig)
    assert (("ber_drift", "warning") in rig.open) == warns


def test_one_lane_is_found_while_the_port_as_a_whole_barely_moves():
    rig = Rig(hosts=2, rails=1)
    rig.set(PORT, raw_ber=1e-8, raw_ber_lane0=4e-8, raw_ber_lane1=1e-11)
    rig.minutes(70).set(PORT, raw_ber_lane1=1e-9 / 2)
    assert rig.minutes(15).incident.lead.evidence["lane"] == 1


@pytest.mark.parametrize("points", [3, 6, 40, 96])
def test_the_slope_is_scipys(points):
    draw = np.random.default_rng(points)
    times = draw.uniform(1, 9, points).cumsum()
    values = 0.1 * times + draw.standard_cauchy(points)
    fit = scipy.stats.theilslopes(values, times)
    assert triple(theil_sen(times, values)) == pytest.approx(
        [fit.low_slope, fit.slope, fit.high_slope]
    )


def test_a_forecast_lasts_while_the_ber_rises_and_is_withdrawn_soon_after_it_stops():
    trend, draw, said = Trend(), random.Random(1), {}
    for minute in range(30, 240):
        level = -7 + 1.6 * min(minute, 110) / 110 + draw.gauss(0, 0.04)
        trend.add(minute * 60, level)
        said[minute] = trend.seconds_until(level, -5) is not None
    assert all(said[minute] for minute in range(70, 110))
    assert not any(said[minute] for minute in range(125, 240))
