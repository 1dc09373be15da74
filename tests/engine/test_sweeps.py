"""The quick way to take a whole sweep gives what the careful way does."""

import numpy as np
import pytest

from fabwatch.engine.ingest.claims.bounds import Bound
from fabwatch.engine.ingest.claims.check import Check
from fabwatch.engine.ingest.counters import CounterTrack, GaugeTrack
from fabwatch.engine.ingest.sweeps import Sweeps
from fabwatch.model.batch import MISSING, Counter

PORTS, CEILING = 5, 4000


def mishaps(seed):
    """Mostly ordinary sweeps, with now and then each thing that can go wrong in one."""
    draw = np.random.default_rng(seed)
    raw, now = np.zeros(PORTS, np.uint64), 0.0
    for _ in range(300):
        mishap, port = draw.integers(40), draw.integers(PORTS)
        now += {0: 100, 1: 0, 2: -15}.get(mishap, 10)
        raw = np.minimum(raw + np.uint64(draw.integers(0, 50, PORTS) * (mishap % 2)), CEILING)
        if mishap == 3:
            raw[port] = 1
        shown, gauge = raw.copy(), draw.random(PORTS, np.float32)
        if mishap in (4, 5):
            shown[port], gauge[port] = (MISSING, 0)[mishap - 4], np.nan
        rows = slice(0, PORTS - (mishap == 6))
        time = now + draw.random(PORTS)[rows] if seed % 2 else now
        yield 1 + (mishap == 7), rows, time, shown[rows], gauge[rows], mishap != 8


@pytest.mark.parametrize("seed", range(6))
def test_a_sweep_changes_nothing_but_the_speed(seed):
    sweeps, followed = Sweeps(), 0
    counters = [CounterTrack(PORTS, 10, Check(Bound(floor=4 * 48), 0)) for _ in range(2)]
    gauges = GaugeTrack(PORTS, 10), GaugeTrack(PORTS, 10)
    for source, rows, time, raw, values, begins_a_step in mishaps(seed):
        sweep = sweeps.match(str(source), rows, time, PORTS)
        for counter, gauge, given in zip(counters, gauges, (None, sweep), strict=True):
            if begins_a_step:
                if counter.sampled:
                    counter.check.end_step(counter.delta)
                counter.begin_step()
                gauge.begin_step()
            fresh = counter.add(rows, Counter(raw, 4, CEILING), time, source, given)
            if counter.check.claims:
                counter.count(*counter.check.pop_claims())
            gauge.add(rows, values, time, given)
        followed += bool(sweep) and fresh is sweep.all_ports
        for name in ("last", "at", "owner", "saturated", "total", "change", "delta", "span"):
            np.testing.assert_array_equal(*(getattr(each, name) for each in counters), name)
        for name in ("value", "at", "span", "fresh"):
            np.testing.assert_array_equal(*(getattr(each, name) for each in gauges), name)
    assert followed > 30


def test_a_setting_is_one_object_until_it_changes():
    gauge, seen = GaugeTrack(2, 10), []
    for time, speed in enumerate((400, 400, np.nan, 200)):
        gauge.begin_step()
        gauge.add(slice(0, 2), np.float32([speed, np.nan]), float(time), None)
        seen.append(gauge.setting)
    assert seen[0] is seen[1] is seen[2] is not seen[3]
    assert [each[0] for each in seen] == [400, 400, 400, 200]
