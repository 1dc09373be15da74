import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabwatch.engine.ingest.counters import Change, CounterTrack
from fabwatch.model.batch import MISSING, Counter

GONE = int(MISSING)


def feed(samples, ceiling=GONE, scale=1):
    """Take (time, value) or (time, value, source); return the last change, delta and total."""
    track = CounterTrack(1, interval=10)
    for time, value, *source in samples:
        track.begin_step()
        counter = Counter(np.array([value], np.uint64), scale, ceiling)
        track.add(slice(0, 1), counter, float(time), *(source or [5]))
    delta = None if np.isnan(track.delta[0]) else track.delta[0]
    return Change(track.change[0]), delta, track.total[0]


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        pytest.param([(0, 40)], (Change.BASELINE, None, 0), id="old errors are a baseline"),
        pytest.param([(0, 40), (10, 40)], (Change.COUNTED, 0, 0), id="zero"),
        pytest.param([(0, 40), (10, 45)], (Change.COUNTED, 5, 5), id="a rise"),
        pytest.param([(0, 40), (10, GONE)], (Change.MISSING, None, 0), id="missing"),
        pytest.param([(0, 40), (10, GONE), (20, 43)], (Change.COUNTED, 3, 3), id="across missing"),
        pytest.param([(0, 40), (100, 43)], (Change.GAP, 3, 3), id="a gap"),
        pytest.param([(0, 40), (10, 45), (20, 2)], (Change.RESET, None, 5), id="a reset"),
        pytest.param([(0, 40), (10, 2), (20, 3)], (Change.COUNTED, 1, 1), id="after a reset"),
        pytest.param([(0, 40), (10, 0), (20, 41)], (Change.COUNTED, 1, 1), id="a zero by mistake"),
        pytest.param([(0, 250), (10, 255)], (Change.SATURATED, 5, 5), id="reaching the top"),
        pytest.param([(0, 255), (10, 255)], (Change.SATURATED, None, 0), id="blind, not quiet"),
        pytest.param([(0, 255), (10, 256)], (Change.COUNTED, 1, 1), id="a wider counter"),
        pytest.param([(0, 40), (10, 45), (10, 45)], (Change.MISSING, None, 5), id="a repeat"),
        pytest.param([(0, 40), (10, 45), (5, 42)], (Change.MISSING, None, 5), id="a late sample"),
        pytest.param([(0, 4), (10, 90, 9)], (Change.MISSING, None, 0), id="a worse source waits"),
        pytest.param([(0, 4), (10, 90, 1)], (Change.BASELINE, None, 0), id="a better one rules"),
        pytest.param([(0, 4), (60, 90, 9)], (Change.BASELINE, None, 0), id="silence hands over"),
        pytest.param([(0, 255), (10, 900, 9)], (Change.BASELINE, None, 0), id="so does sticking"),
    ],
)
def test_what_a_sample_means(samples, expected):
    assert feed(samples, ceiling=255) == expected


def test_huge_counters_subtract_exactly():
    assert feed([(0, 2**63 + 1), (10, 2**63 + 4)], scale=4) == (Change.COUNTED, 12, 12)


def test_two_samples_in_one_step_add_up():
    track = CounterTrack(1, interval=10)
    for time, value in ((0.0, 1), (10.0, 3), (20.0, 10)):
        track.add(slice(0, 1), Counter(np.array([value], np.uint64)), time, 1)
    assert track.delta[0] == 9
    assert track.span[0] == 20


@pytest.mark.slow
@given(st.lists(st.one_of(st.integers(0, 300), st.just(GONE)), min_size=2, max_size=12))
def test_totals_never_fall(values):
    totals = [feed(enumerate(values[:length]), 255)[2] for length in range(1, len(values) + 1)]
    known = [total for total in totals if not np.isnan(total)]
    assert known == sorted(known)


def test_a_source_that_visits_seldom_keeps_its_counter_beside_a_lesser_one():
    track, rows = CounterTrack(1, 10), slice(0, 1)
    for time in range(0, 4000, 10):
        track.begin_step()
        if time % 600 == 0:
            track.add(rows, Counter(np.uint64([time])), float(time), 1)
        elif time > 600:
            track.add(rows, Counter(np.uint64([5 * time])), float(time), 2)
    assert track.total[0] == 3600
