"""A few of the years that `make fleet-score` runs."""

import pytest

from tests.benchmarks.fleet_score import named, year


@pytest.mark.parametrize("seed", [0, 3])
def test_a_bad_batch_is_named_and_not_its_vendor_or_its_racks(seed):
    found, bad = named(seed, times=8)
    assert found == [bad]


@pytest.mark.parametrize("seed", range(3))
def test_links_that_keep_failing_condemn_no_group(seed):
    answer = year(seed, spread=8, relapse=0.5)
    assert answer["all"]["failures"] > 100
    assert answer["worse"] == []
    assert "none is worse than chance" in answer["summary"]
