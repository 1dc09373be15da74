"""However a healthy fabric's samples are presented, they make no incident."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.scenario import Scenario
from fabwatch.engine.engine import Engine
from fabwatch.model.batch import MISSING
from fabwatch.model.snapshot import Inputs
from tests.support.rig import rules

INTERVAL = 120
SEEDS = st.integers(0, 2**32)
few = settings(max_examples=8)


@cache
def healthy():
    emulator = Emulator(Scenario(fabric="small", interval=INTERVAL), 1, 0)
    return emulator, [emulator.sample(float(INTERVAL * index)) for index in range(50)]


def events_from(change):
    """`change` turns each batch into those that the engine is given in its step."""
    emulator, batches = healthy()
    engine, inputs = Engine(rules(), INTERVAL), Inputs(emulator.fabric.topology, ())
    steps = [(change(batch), batch.time) for batch in batches]
    shift = next(given[0].time - time for given, time in steps if given)
    return [
        x.incident.summary
        for given, time in steps
        for x in engine.step(time + shift, given, inputs)[1]
    ]


def with_counters(batch, change):
    counters = {name: replace(each, raw=change(each)) for name, each in batch.counters.items()}
    return replace(batch, counters=counters)


@pytest.mark.slow
@few
@given(SEEDS)
def test_reordering_ports(seed):
    random = np.random.default_rng(seed)

    def shuffle(batch):
        order = random.permutation(len(batch.ports))
        gauges = {name: values[order] for name, values in batch.gauges.items()}
        batch = with_counters(batch, lambda counter: counter.raw[order])
        return [replace(batch, ports=tuple(batch.ports[at] for at in order), gauges=gauges)]

    assert events_from(shuffle) == []


@pytest.mark.slow
@few
@given(st.floats(0, 4e9))
def test_shifting_time(shift):
    assert events_from(lambda batch: [replace(batch, time=batch.time + shift)]) == []


@pytest.mark.slow
@few
@given(st.integers(300, 2**63))
def test_adding_a_constant_to_counters(constant):
    def add(batch):
        batch = with_counters(batch, lambda counter: counter.raw + np.uint64(constant))
        counters = {name: replace(x, ceiling=int(MISSING)) for name, x in batch.counters.items()}
        return [replace(batch, counters=counters)]

    assert events_from(add) == []


@pytest.mark.slow
@few
@given(SEEDS, st.floats(0, 0.5))
def test_dropping_and_repeating_samples(seed, share):
    random, past = np.random.default_rng(seed), []

    def mangle(batch):
        lost = random.random(len(batch.ports)) < share
        gauges = {name: np.where(lost, np.float32(np.nan), x) for name, x in batch.gauges.items()}
        past.append(
            replace(with_counters(batch, lambda x: np.where(lost, MISSING, x.raw)), gauges=gauges)
        )
        if len(past) % 7 == 3:
            return []
        return [past[-1], *(past[at] for at in random.integers(0, len(past), random.integers(3)))]

    assert events_from(mangle) == []
