import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabwatch.engine.ingest.counters import Change
from fabwatch.engine.ingest.port_index import PortIndex
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.batch import MISSING, Batch, Counter, SourceInfo
from tests.support.rig import port, rules

GONE = int(MISSING)
RULES = rules()


def read(steps, name="symbol_errors", ceiling=GONE, scale=1):
    """Take steps, each a list of (time, value) or (time, value, rank), of one port's counter."""
    index, readings, ports = PortIndex(), Readings(RULES, 10), (port("l0:1"),)
    for samples in steps:
        batches = []
        for time, value, *rank in samples:
            counters = {name: Counter(np.array([value], np.uint64), scale, ceiling)}
            batch = Batch(SourceInfo(str(rank), *(rank or [5])), ports, float(time), counters)
            batches.append((batch, index.select(batch)))
        readings.add(float(time), index.wiring(), batches)
    return readings


def feed(samples, ceiling=GONE, scale=1):
    """Take a sample a step, and return the last change, delta and total."""
    track = read([[x] for x in samples], ceiling=ceiling, scale=scale).counters["symbol_errors"]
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
        pytest.param([(0, 255), (10, 0), (20, 255)], (Change.SATURATED, 0, 0), id="full again"),
        pytest.param([(0, 255), (10, 256)], (Change.COUNTED, 1, 1), id="a wider counter"),
        pytest.param([(0, 40), (10, 45), (10, 45)], (Change.MISSING, None, 5), id="a repeat"),
        pytest.param([(0, 40), (10, 45), (5, 42)], (Change.MISSING, None, 5), id="a late sample"),
        pytest.param([(0, 4), (10, 90, 9)], (Change.MISSING, None, 0), id="a worse source waits"),
        pytest.param([(0, 4), (10, 90, 1)], (Change.BASELINE, None, 0), id="a better one rules"),
        pytest.param([(0, 4), (60, 90, 9)], (Change.BASELINE, None, 0), id="silence hands over"),
        pytest.param([(0, 255), (10, 900, 9)], (Change.BASELINE, None, 0), id="so does sticking"),
        pytest.param([(9, 255), (9, 900, 9)], (Change.BASELINE, None, 0), id="even at once"),
    ],
)
def test_what_a_sample_means(samples, expected):
    assert feed(samples, ceiling=255) == expected


@pytest.mark.parametrize(
    ("name", "values", "total", "bad"),
    [
        ("link_downs", [7, 0, 0, 7], 0, {"zero": 1}),
        ("link_downs", [7, 0, 0, 0, 0, 0, 8], 1, {"zero": 1}),
        ("link_downs", [7, 200, 7], 0, {"impossible": 1}),
        ("link_downs", [7, 200, 200, 8], 1, {"impossible": 2}),
        ("link_downs", [7, 12, 7], 0, {"spike": 1}),
        ("link_downs", [7, 8, 7, 8], 1, {"old": 1}),
        ("link_downs", [0, 1, 0, 1], 1, {"zero": 1}),
        ("link_downs", [7, 42, 7, 42, 8, 43, 8], 1, {"impossible": 3}),
        ("link_downs", [7, 12, 12], 5, {}),
        ("link_downs", [7, 10, 13, 16, 16], 9, {}),
        ("link_downs", [7, 0, 1, 2], 2, {}),
        ("link_downs", [2, 0, 0, 6, 6], 6, {}),
        ("link_downs", [7, 900, 900, 900, 901], 1, {"impossible": 2}),
        ("symbol_errors", [90, 2**32 - 1, 2**32 - 1, 2**32 - 1, 2**32 - 1, 91], 1, {"sentinel": 4}),
        ("symbol_errors", [90, 90 + 2**32, 92], 2, {"spike": 1}),
        ("corrected_bits", [100, 300, 50, 250, 450], 600, {}),
        ("symbol_errors", [90, 5090, 5090], 5000, {}),
        ("symbol_errors", [2**32 - 9, 2**32 - 5, 3], 12, {}),
        ("tx_bytes", [10**15, 10**15 + 10**11, 10**15, 10**15 + 10**12], 10**12, {"old": 1}),
        ("tx_bytes", [10**15, 10**16, 10**15 + 10**9], 10**9, {"impossible": 1}),
        ("tx_bytes", [10**15, 10**9, 3 * 10**9], 2 * 10**9, {}),
        ("tx_stall_seconds", [5, 100_005, 8], 3, {"impossible": 1}),
        ("tx_stall_seconds", [5, 25, 45, 65], 60, {}),
    ],
)
def test_only_what_can_be_true_is_counted(name, values, total, bad):
    readings = read([[(10 * step, value)] for step, value in enumerate(values)], name)
    assert readings.counters[name].total[0] == total
    assert readings.bad.counts.get("[]", {}) == bad


def test_huge_counters_subtract_exactly():
    assert feed([(0, 2**63 + 1), (10, 2**63 + 3)], scale=4) == (Change.COUNTED, 8, 8)


def test_two_samples_in_one_step_add_up():
    track = read([[(0, 1), (10, 3), (20, 10)]]).counters["symbol_errors"]
    assert track.delta[0] == 9
    assert track.span[0] == 20


@pytest.mark.slow
@given(st.lists(st.one_of(st.integers(0, 300), st.just(GONE)), min_size=2, max_size=12))
def test_totals_never_fall(values):
    totals = [feed(enumerate(values[:length]), 255)[2] for length in range(1, len(values) + 1)]
    known = [total for total in totals if not np.isnan(total)]
    assert known == sorted(known)


def test_a_source_that_visits_seldom_keeps_its_counter_beside_a_lesser_one():
    samples = [(x, 5 * x, 2) if x % 600 else (x, x, 1) for x in range(0, 4000, 10)]
    track = read([[x] for x in samples if x[0] > 600 or x[2] == 1]).counters["symbol_errors"]
    assert track.total[0] == 3600


def test_a_full_counter_does_not_take_over_from_a_source_that_visits_seldom():
    samples = [(x, 255, 2) if x % 600 != 10 else (x, x // 600, 5) for x in range(0, 2000, 10)]
    assert feed(samples, ceiling=255)[2] == 3
