"""A small run of the scorecard, held to the same targets as the full one."""

import pytest

from tests.benchmarks import scenarios
from tests.benchmarks.scorecard import FABRICS, KINDS, score_all

SEED = 500


@pytest.fixture(scope="module")
def faulty():
    return score_all([(scenarios.faulty, fabric, SEED, {}) for fabric in FABRICS])


@pytest.mark.parametrize("kind", KINDS)
def test_faults_are_found_on_the_right_link(faulty, kind):
    target = 0.99 if kind in ("flap", "link_down", "degraded") else 0.95
    assert faulty.recall("fabwatch", kind) >= target, faulty.notes


def test_ramps_are_flagged_before_they_lose_data(faulty):
    early = faulty.checks["ramps flagged before their first uncorrected error, fabwatch"]
    assert sum(early) >= 0.95 * len(early) > 0


def test_the_watch_list_finds_what_no_other_detector_does(faulty):
    listed = faulty.checks["weak modules on the watch list"]
    unraised = faulty.checks["weak modules that no other detector raises"]
    assert (
        sum(one and other for one, other in zip(listed, unraised, strict=True)) >= len(listed) / 2
    )


def test_harmless_events_page_no_one_where_fixed_rules_do():
    runs = [
        (scenarios.healthy, x, SEED, {"hours": 12}) for x in ("default", "dragonfly", "two-sites")
    ]
    score = score_all(runs)
    assert score.false_total("fabwatch") == 0, score.notes
    assert score.false_total("fixed") > 100
