"""A period's figures, from running totals that stop, go back and start again."""

import pytest

from fabwatch.report.period import Past, period_report
from fabwatch.report.period_text import comparison, losses
from fabwatch.report.totals import Totals
from fabwatch.util.units import DAY, HOUR

START = 1_800_000_000.0


def row(hour, lost, seen, observed=0, **more):
    return {
        "time": START + hour * HOUR,
        "gpu_hours_lost": {"low": lost / 2, "expected": lost, "high": lost * 2},
        "gpu_hours_lost_to": {"stalls": lost} if lost else {},
        "gpu_hours_stranded": 0,
        "observed_hours": observed,
        "planned_hours": 0,
        "seen_seconds": seen * HOUR,
        **more,
    }


def steady(first, last, counted=0):
    """Ten GPU-hours are lost in each hour, and `counted` hours were seen before."""
    hours = range(1, last - first + 1)
    return [row(first + x, 10 * (counted + x), counted + x) for x in hours]


def lost_and_seen(rows, first, last):
    figures = Totals(rows).between(START + first * HOUR, START + last * HOUR)
    return figures["modelled"] and figures["modelled"]["expected"], figures["seen"]


def test_stranded_hours_are_unknown_with_no_scheduler():
    for scheduled, hours in ((False, None), (True, 0)):
        totals = Totals([row(1, 5, 1, scheduled=scheduled)])
        assert totals.between(START, START + HOUR)["stranded"] == hours


STOPPED = steady(0, 10) + steady(30, 40, counted=10)


@pytest.mark.parametrize(
    ("rows", "hours", "expected"),
    [
        pytest.param(steady(0, 10), (2.5, 4), (15, 1), id="part of an hour is shared out"),
        pytest.param(steady(0, 10), (-10, 10), (100, 0.5), id="time before the first run"),
        pytest.param(steady(0, 10), (-10, 0), (None, 0), id="wholly before the first run"),
        pytest.param([], (0, 1), (None, 0), id="no record at all"),
        pytest.param(STOPPED, (10, 30), (None, 0), id="while it was stopped"),
        pytest.param(STOPPED, (20, 40), (100, 0.5), id="from the middle of a stop"),
        pytest.param(steady(0, 10) + steady(10, 20), (0, 20), (200, 1), id="state was lost"),
        pytest.param(steady(0, 10) + steady(30, 40), (0, 40), (200, 0.5), id="lost in a stop"),
        pytest.param(steady(0, 10, counted=9000), (0, 10), (90, 0.9), id="older rows were pruned"),
        pytest.param(
            [*steady(0, 10), row(11, 99, 11), row(12, 120, 12)],
            (0, 12),
            (120, 1),
            id="a crash went back to a checkpoint",
        ),
    ],
)
def test_what_was_lost_and_seen(rows, hours, expected):
    assert lost_and_seen(rows, *hours) == expected


@pytest.mark.parametrize(
    ("last", "observed"),
    [(row(2, 9, 2), None), (row(2, 9, 2, paced=True), 0), (row(2, 9, 2, observed=7), 7)],
)
def test_observed_is_unknown_without_a_measured_pace(last, observed):
    assert Totals([row(1, 0, 1), last]).between(START, START + DAY)["observed"] == observed


@pytest.mark.parametrize(
    ("rows", "change", "words"),
    [
        (steady(0, 48), 0, "the same as in the period before"),
        (steady(0, 36) + [row(x, 360, x) for x in range(37, 49)], -120, "120 GPU-hours (50%) less"),
        (steady(24, 48), None, "100% of this period and none of the one before"),
        (steady(18, 48), None, "25% of the one before, so the totals do not compare. Each"),
        (steady(0, 24), None, "saw none of this period"),
    ],
)
def test_periods_are_compared_only_if_both_were_seen(rows, change, words):
    report = period_report(Past("lab", Totals(rows), [], []), START + DAY, START + 2 * DAY, 1)
    assert report["change"] == change
    assert words in comparison(report)
    assert ("unseen" in losses(report).rows[0]) == ("none of" in words)
