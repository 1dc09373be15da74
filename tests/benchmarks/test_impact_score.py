"""The estimate against the flow-level simulation, on 500 faults that cost a job 2 % or more."""

from tests.benchmarks.impact_score import TOLD, score, trials


def test_the_estimate_is_close_and_its_range_honest_and_narrow():
    [costly] = trials(500, input_levels=TOLD[-1:])[0].values()
    count, error, covered, width = score(costly)
    assert count == 500
    assert error <= 0.03, (error, covered, width)
    assert covered >= 0.9, (error, covered, width)
    assert width <= 0.2, (error, covered, width)
