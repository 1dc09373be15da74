"""A sweep that skips ports by their switch's sum, beside one that reads every port."""

import numpy as np
import pytest

from fabwatch.model.batch import MISSING
from fabwatch.util.errors import SourceError
from tests.iblab import Topology
from tests.support.ib_devices import CURRENT, FEC, OLD, SUMS, WAIT, Devices, targets_of

TARGETS = targets_of(Topology(leaves=4, spines=2, hosts=8, hcas=2, radix=8))
LIDS, PORTS, LEAF = TARGETS.lids, TARGETS.numbers, 3
ERRORS = "symbol_errors", "link_downs", "tx_discards", "tx_wait_ticks"


def with_full_reader(masks, devices=Devices):
    thrifty = devices(TARGETS, masks)
    return thrifty, Devices(TARGETS, masks & ~SUMS, thrifty.counts)


async def differing(thrifty, full):
    ours, theirs = await thrifty.sweep(), await full.sweep()
    assert ours.keys() == theirs.keys()
    return {name for name in ours if (ours[name].raw != theirs[name].raw).any()}


async def settle(reader, sweeps=4):
    for _ in range(sweeps):
        await reader.sweep()


@pytest.mark.parametrize("seed", range(6))
async def test_random_fabrics_read_as_in_a_full_sweep(seed):
    draw = np.random.default_rng(seed)
    kinds = [OLD, OLD, OLD | FEC, CURRENT, OLD & ~SUMS, OLD & ~WAIT, SUMS]
    thrifty, full = with_full_reader(draw.choice(kinds, LIDS.max() + 1))
    counts = thrifty.counts
    for _ in range(60):
        counts["tx_bytes"] += draw.integers(1000, size=counts["tx_bytes"].shape)
        may_cancel = False
        for _ in range(draw.poisson(1.5)):
            switch = counts[draw.choice(list(counts))][draw.integers(1, 7)]
            port, other = draw.integers(len(switch), size=2)  # Some have no cable.
            event = draw.choice(["rise", "fill", "clear", "cancel"], p=[0.6, 0.05, 0.15, 0.2])
            if event in ("rise", "fill"):
                switch[port] += 2**32 if event == "fill" else draw.integers(1, 200)
            else:
                lost, switch[switch.argmax()], may_cancel = switch.max(), 0, True
                switch[other] += lost * (event == "cancel")
        if await differing(thrifty, full):
            assert may_cancel
            assert not await differing(thrifty, full)


@pytest.mark.parametrize("seed", range(4))
async def test_errors_during_a_sweep_and_lost_datagrams_hide_nothing(seed):
    draw = np.random.default_rng(seed)

    class Restless(Devices):
        def answers(self, attribute, lids, ports):
            self.counts[draw.choice(ERRORS)][draw.integers(1, 7), draw.integers(1, 7)] += 1
            if draw.random() < 0.03:
                raise SourceError("libibumad hung")
            return draw.random(len(lids)) > 0.1

    reader, known = Restless(TARGETS, OLD), 0
    for _ in range(60):
        before = {name: reader.counts[name][LIDS, PORTS] for name in ERRORS}
        try:
            counters = await reader.sweep()
        except SourceError:
            continue
        for name in ERRORS:
            raw = counters[name].raw
            is_right = (before[name] <= raw) & (raw <= reader.counts[name][LIDS, PORTS])
            assert (is_right | (raw == MISSING)).all()
        known += np.count_nonzero(raw != MISSING)
    assert known > 40 * len(TARGETS)


@pytest.mark.parametrize("sweeps", [4, 5])
@pytest.mark.parametrize(
    ("name", "start", "limit"),
    [
        pytest.param("symbol_errors", 40_000, None, id="the sum is full, and no port is"),
        pytest.param("symbol_errors", (65535, 0), None, id="one port is full"),
        pytest.param("link_downs", 200, None, id="an 8-bit sum is full"),
        pytest.param("tx_discards", 200, 255, id="the sum sticks early, as ibsim's does"),
        pytest.param("tx_wait_ticks", 1, 0, id="the sum leaves a counter out"),
    ],
)
async def test_a_sum_that_cannot_move_is_not_believed(name, start, limit, sweeps):
    thrifty, full = with_full_reader(OLD)
    thrifty.sum_limits = {} if limit is None else {name: limit}
    thrifty.counts[name][LEAF, 1:3] = start
    await settle(thrifty, sweeps)
    thrifty.counts[name][LEAF, 3] += 1
    assert not await differing(thrifty, full)


@pytest.mark.parametrize("trap", ["cancel", "left out"])
async def test_what_a_sum_hides_is_found_one_sweep_later(trap):
    late = []
    for sweeps in (4, 5):
        thrifty, full = with_full_reader(OLD)
        errors = thrifty.counts["symbol_errors"][LEAF]
        errors[1] = 7 * (trap == "cancel")
        thrifty.sum_limits = {"symbol_errors": 0} if trap == "left out" else {}
        await settle(thrifty, sweeps)
        errors[1:3] = 0, 7
        late.append(await differing(thrifty, full))
        assert not await differing(thrifty, full)
    assert sorted(late, key=len) == [set(), {"symbol_errors"}]


@pytest.mark.parametrize("sweeps", [4, 5])
async def test_a_sweep_never_takes_back_a_count_that_was_read_between_sweeps(sweeps):
    reader, rows = Devices(TARGETS, OLD), np.flatnonzero(LIDS == LEAF)[:1]
    reader.sum_limits = {"link_downs": 0}
    await settle(reader, sweeps)
    reader.counts["link_downs"][LEAF, PORTS[rows]] = 1
    assert (await reader.counters_of(TARGETS, rows, False))["link_downs"].raw == [1]
    assert (await reader.sweep())["link_downs"].raw[rows] == [1]


@pytest.mark.parametrize(
    ("masks", "moving", "saves"),
    [
        pytest.param(OLD, "tx_bytes", True, id="old"),
        pytest.param(OLD, "tx_wait_ticks", False, id="old and congested"),
        pytest.param(SUMS, "tx_bytes", False, id="no 64-bit traffic"),
        pytest.param(CURRENT, "corrected_bits", False, id="current"),
        pytest.param(CURRENT, "tx_bytes", True, id="current, with FEC off"),
    ],
)
async def test_a_quiet_switch_is_read_in_every_second_sweep(masks, moving, saves):
    thrifty, full = with_full_reader(masks)
    for sweep in range(8):
        thrifty.counts[moving] += 1
        thrifty.sent.clear()
        full.sent.clear()
        assert not await differing(thrifty, full)
        if sweep > 3:  # In each sweep: six sums, and the ports of two leaves and a spine skipped.
            assert full.sent.total() - thrifty.sent.total() == (2 * 8 + 8 - 6) * saves
