"""Counters and gauges that share their timing get what each would get alone."""

import numpy as np
import pytest

from fabwatch.engine.ingest.claims.bounds import Bound
from fabwatch.engine.ingest.claims.check import Check
from fabwatch.engine.ingest.counters import CounterTrack
from fabwatch.engine.ingest.gauges import GaugeTrack
from fabwatch.engine.ingest.sweeps import Sweep
from fabwatch.model.batch import MISSING, Counter

PORTS, TRACKS, CEILING = 40, 3, 4000
COLUMNS = {
    CounterTrack: ("last", "at", "owner", "saturated", "total", "change", "delta", "span", "moved"),
    GaugeTrack: ("value", "at", "span", "fresh"),
}


def mishaps(seed):
    """Mostly ordinary sweeps, with now and then each thing that can go wrong in one."""
    draw = np.random.default_rng(seed)
    raw, now = np.zeros((TRACKS, PORTS), np.uint64), 0.0
    moves = np.array([[1], [0.02], [0]])  # A busy counter, a quiet one and a still one.
    for _ in range(150):
        mishap, cell = draw.integers(30), (draw.integers(TRACKS), draw.integers(PORTS))
        now += {0: 100, 1: 0, 2: -15}.get(mishap, 10)
        gains = draw.integers(0, 60, raw.shape) * (draw.random(raw.shape) < moves)
        raw = np.minimum(raw + np.uint64(gains), CEILING)
        if mishap == 3:
            raw[cell] = 1
        shown, gauges = raw.copy(), draw.random(raw.shape, np.float32)
        if mishap in (4, 5):
            shown[cell], gauges[cell] = (MISSING, 0)[mishap - 4], np.nan
        rows = {6: slice(1, PORTS), 9: draw.permutation(PORTS)}.get(mishap, slice(0, PORTS))
        time = now + draw.random(PORTS)[rows] if seed % 2 else now
        yield 1 + (mishap == 7), rows, time, shown[:, rows], gauges[:, rows], mishap != 8


def new_tracks():
    counters = [CounterTrack(PORTS, 10, Check(Bound(floor=4 * 58), 0)) for _ in range(TRACKS)]
    return counters + [GaugeTrack(PORTS, 10) for _ in range(TRACKS)]


def add(track, sweep, values, begins_a_step):
    if isinstance(track, GaugeTrack):
        if begins_a_step:
            track.begin_step()
        track.add(sweep, values)
        return
    if begins_a_step:
        track.end_step()
        track.begin_step()
    track.add(sweep, Counter(values, 4, CEILING))
    if track.check.claims:
        track.count(*track.check.pop_claims())
    np.testing.assert_array_equal(track.moved, np.flatnonzero(track.delta > 0))


@pytest.mark.parametrize("seed", range(4))
def test_sharing_changes_nothing_but_the_speed(seed):
    together, alone, shared = new_tracks(), new_tracks(), 0
    for source, rows, time, raw, gauges, begins_a_step in mishaps(seed):
        sweeps = {kind: Sweep(rows, time, source) for kind in COLUMNS}
        published = [(x.total, x.total.copy()) for x in together[:TRACKS] if begins_a_step]
        for one, other, values in zip(together, alone, (*raw, *gauges), strict=True):
            add(one, sweeps[type(one)], values, begins_a_step)
            add(other, Sweep(rows, time, source), values, begins_a_step)
        for one, other in zip(together, alone, strict=True):
            for name in COLUMNS[type(one)]:
                assert getattr(one, name).tobytes() == getattr(other, name).tobytes(), name
        assert all(total.tobytes() == was.tobytes() for total, was in published)
        shared += together[1].at is together[2].at
    assert shared > 50


def test_a_counter_that_most_ports_lack_is_counted_without_judging():
    track = new_tracks()[0]
    for time in (0, 1):
        raw = np.full(PORTS, MISSING)
        raw[3] = 5 * time
        track.begin_step()
        track.add(Sweep(slice(0, PORTS), 10.0 * time, 1), Counter(raw))
    assert not track.check.claims
    assert (track.moved.tolist(), track.total[3]) == ([3], 5)


@pytest.mark.parametrize("in_order", [True, False])
def test_each_block_of_a_large_batch_keeps_its_odd_readings_apart(in_order):
    ports = 150_000
    rows = slice(0, ports) if in_order else np.arange(ports)[::-1]
    track = CounterTrack(ports, 10, Check(Bound(floor=100), 0))
    gains = np.arange(ports) % 50
    missing, fallen, sudden = [0, 49_152, ports - 1], [49_151, 100_000], [7, 98_304]
    for time in (0, 1):
        raw = np.uint64(1000 + time * gains)
        if time:
            raw[missing], raw[fallen], raw[sudden] = MISSING, 1, 5000
        track.begin_step()
        track.add(Sweep(rows, 10.0 * time, 1), Counter(raw[rows]))
    assert sorted(track.check.pop_claims().ports) == sorted(fallen + sudden)
    delta = gains.astype(float)
    delta[missing + fallen + sudden] = np.nan
    np.testing.assert_array_equal(track.delta, delta)
    np.testing.assert_array_equal(track.total, np.nan_to_num(delta))
    np.testing.assert_array_equal(track.last, 1000 + track.total)
    np.testing.assert_array_equal(track.at, 10 * ~np.isnan(delta))


def test_a_setting_is_one_object_until_it_changes():
    gauge, seen = GaugeTrack(2, 10), []
    for time, speed in enumerate((400, 400, np.nan, 200)):
        gauge.begin_step()
        gauge.add(Sweep(slice(0, 2), float(time)), np.float32([speed, np.nan]))
        seen.append(gauge.setting)
    assert seen[0] is seen[1] is seen[2] is not seen[3]
    assert [each[0] for each in seen] == [400, 400, 400, 200]
