"""Charts of what a real engine saw."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from fabwatch.model.batch import MISSING, Batch, Counter, SourceInfo
from fabwatch.model.snapshot import Inputs
from fabwatch.model.topology import Port
from fabwatch.store.history.history import History
from fabwatch.store.history.settings import HistorySettings
from tests.store.recorded import NIC, OTHER, Recorded, known, total
from tests.support.churning import Churning
from tests.support.rig import START, Rig, port


@pytest.fixture
def rig(tmp_path):
    rig = Recorded(tmp_path)
    yield rig
    rig.history.close()


def test_rates_and_gauges_come_back_from_memory_and_from_files(rig):
    rig.rate(NIC, tx_bytes=2e9, tx_stall_seconds=0.25)
    rig.set(NIC, rx_power_dbm=-2.3, raw_ber=1e-9)
    rig.step(6)
    rig.bounce(NIC)
    rig.step(6)
    near, far = rig.history.series([port(NIC), port(rig.peer[NIC])], START, rig.now)

    assert near["time"] == far["time"] == [START + 60 * step for step in range(1, 13)]
    assert near["values"]["tx_bytes"] == [None] + [2e9] * 11
    assert near["values"]["tx_stall_seconds"] == [None] + [0.25] * 11
    assert near["values"]["rx_power_dbm"] == [-2.3] * 12
    assert near["values"]["raw_ber"] == pytest.approx([1e-9] * 12, abs=0, rel=1e-6)
    assert near["values"]["link_downs"] == [None, *[0] * 5, pytest.approx(1 / 60), *[0] * 5]
    assert far["values"].keys() == {"tx_bytes", "link_downs", "symbol_errors", "up", "speed_gbps"}
    assert set(known(far, "tx_bytes")) == {0}
    assert json.loads(json.dumps(near, allow_nan=False)) == near
    assert rig.reopen().chart() == near


def test_a_window_shows_only_its_own_part(rig):
    rig.rate(NIC, tx_bytes=1e6)
    chart = rig.step(20).chart(start=START + 330, end=START + 690)
    assert chart["time"][0] == START + 330
    assert chart["time"][-1] == START + 690
    assert chart["values"]["tx_bytes"] == [None] + [1e6] * 7


def test_nothing_is_made_up_for_other_ports_and_times(rig):
    rig.step(8)
    nothing = {"time": [], "values": {}}
    assert rig.history.series([Port("zz", "1"), Port("", "\ud800")], 0, rig.now) == [nothing] * 2
    assert rig.chart(start=0, end=START) == rig.chart(start=rig.now + 1, end=2e9) == nothing
    assert rig.chart(start=rig.now, end=START) == nothing


@pytest.mark.slow
def test_a_thinned_chart_keeps_its_times_as_it_grows(rig):
    before = rig.step(200).chart(points=20)["time"]
    assert rig.step(3).chart(points=20)["time"][: len(before) - 1] == before[:-1]


@pytest.mark.slow
def test_few_points_keep_every_spike_and_every_count(rig):
    rig.rate(NIC, tx_bytes=1e9)
    rig.set(NIC, raw_ber=1e-12, rx_power_dbm=0, temperature_celsius=40)
    rig.step(100)
    rig.set(NIC, raw_ber=1e-5, rx_power_dbm=-9, temperature_celsius=70)
    rig.add(NIC, symbol_errors=17)
    rig.down(NIC)
    rig.step()
    rig.up(NIC)
    rig.set(NIC, raw_ber=1e-12, rx_power_dbm=0, temperature_celsius=40)
    chart = rig.step(100).chart(points=10)

    assert 10 <= len(chart["time"]) <= 12
    assert total(chart, "tx_bytes") == pytest.approx(200 * 60 * 1e9)
    assert total(chart, "symbol_errors") == pytest.approx(17)
    assert total(chart, "link_downs") == pytest.approx(1)
    worst = {"raw_ber": 1e-5, "rx_power_dbm": -9, "temperature_celsius": 70, "up": 0}
    assert [chart["values"][name].count(pytest.approx(x)) for name, x in worst.items()] == [1] * 4


def test_steps_without_samples_leave_no_mark(rig):
    rig.rate(NIC, tx_bytes=1e9)
    for _ in range(10):
        rig.step()
        rig.history.offer(rig.engine.step(rig.now + 59, [], Inputs(rig.plan))[0], wait=True)
    assert rig.chart()["values"]["tx_bytes"] == [None] + [1e9] * 9


@pytest.mark.slow
@pytest.mark.parametrize("every", [2, 7, 60])
def test_a_port_that_is_read_seldom_has_an_even_rate(rig, every):
    rig.load(0.5)
    rig.rate(NIC, symbol_errors=2)
    for step in range(3 * every + every // 2 + 1):
        rig.silent = {NIC} if step % every else set()
        rig.step()
    chart = rig.chart()
    assert known(chart, "tx_bytes") == pytest.approx([25e9] * 3 * every)
    assert known(chart, "symbol_errors") == pytest.approx([2] * 3 * every)


@pytest.mark.slow
def test_a_counter_from_an_hourly_source_has_an_even_rate(rig):
    rig.load(0.5)
    for step in range(150):
        batches = [rig.batch()]
        if step % 60 == 0:
            codewords = {"uncorrected_codewords": Counter(np.uint64([step * 60 * 3, MISSING]))}
            batches.append(
                Batch(SourceInfo("hourly"), (port(NIC), port(OTHER)), rig.now, codewords)
            )
        rig.history.offer(rig.engine.step(rig.now, batches, Inputs(rig.plan))[0], wait=True)
        rig.now += 60
    assert known(rig.chart(), "uncorrected_codewords") == pytest.approx([3] * 120)
    assert known(rig.chart(end=START + 600), "uncorrected_codewords") == pytest.approx([3] * 10)
    assert "uncorrected_codewords" not in rig.chart(OTHER)["values"]


def test_a_silent_port_is_unknown_and_then_catches_up_without_a_spike(rig):
    rig.load(0.5)
    rig.step(5)
    rig.silent = {NIC}
    assert rig.step(40).chart()["values"]["tx_bytes"][-15:] == [None] * 15
    rig.silent = set()
    assert known(rig.step(5).chart(), "tx_bytes") == pytest.approx([25e9] * 49)


def test_a_port_that_is_no_longer_read_is_never_charted_as_idle(rig):
    rig.load(0.5)
    rig.step(5)
    rig.silent = {NIC}
    assert known(rig.step(15).chart(), "tx_bytes") == pytest.approx([25e9] * 4)


def test_a_restart_leaves_a_gap_and_follows_a_renamed_port(tmp_path):
    old, other = Port("mlx", "1", 0xB8, 1), Port("spine", "1", 0xA7, 1)
    new = old._replace(node="leaf7")
    for ports, began in (((old, other), START), ((other, new), START + 3600)):
        engine, history = Rig().engine, History(tmp_path, HistorySettings())
        for step in range(3):
            sent = np.uint64([step * 60 * (5 if each is other else 9) for each in ports])
            batch = Batch(SourceInfo("sm"), ports, began + step * 60, {"tx_bytes": Counter(sent)})
            history.offer(engine.step(batch.time, [batch], Inputs())[0], wait=True)
        history.close()
    (chart,) = history.series([new], START, START + 4000)
    assert chart["values"]["tx_bytes"] == [None, 9, 9, None, 9, 9]


def test_ports_that_arrive_later_join_in(rig):
    rig.load(0.5)
    rig.step(3)
    for step in range(9):
        rig.now += 60
        sent = {"tx_bytes": Counter(np.uint64([step * 600]))}
        batches = [rig.batch(), Batch(SourceInfo("agent"), (port("a1:eth0"),), rig.now, sent)]
        rig.history.offer(rig.engine.step(rig.now, batches, Inputs(rig.plan))[0], wait=True)
    assert known(rig.chart("a1:eth0"), "tx_bytes") == [10] * 8
    assert known(rig.chart(), "tx_bytes") == pytest.approx([25e9] * 11)


def test_a_flood_is_skipped_and_counted_and_loses_no_counts(tmp_path):
    first = Rig().step().snapshot
    sent = first.totals["tx_bytes"]
    flood = [
        replace(first, time=START + step, totals={"tx_bytes": sent + 7 * step})
        for step in range(3000)
    ]
    history = History(tmp_path, HistorySettings())
    for snapshot in flood[:-1]:
        history.offer(snapshot)
    history.offer(flood[-1], wait=True)
    (chart,) = history.series([port(NIC)], 0, 2e9, points=5000)
    history.close()
    assert len(chart["time"]) < 3000
    assert set(known(chart, "tx_bytes")) == {7}


def test_a_budget_of_zero_turns_it_off(tmp_path):
    rig = Recorded(tmp_path / "history", budget=0).step(8)
    rig.history.close()
    assert rig.chart() == {"time": [], "values": {}}
    assert rig.history.error is None
    assert rig.history.bytes_used == 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("budget", "size"), [("10GiB", 10 * 2**30), ("1.5 gb", 15 * 10**8), (4096, 4096), (1e9, 10**9)]
)
def test_sizes(budget, size):
    assert HistorySettings(budget=budget).budget == size


@pytest.mark.parametrize("budget", [-1, "lots", "10 GiBs", "", True, float("inf"), [1]])
def test_a_bad_size_says_what_is_expected(budget):
    with pytest.raises(ValidationError, match="expected a size such as"):
        HistorySettings(budget=budget)


@pytest.mark.slow
def test_the_config_needs_no_pyarrow_and_history_no_pandas(tmp_path):
    script = """
import pathlib, sys
import fabwatch.store.history.settings
assert "pyarrow" not in sys.modules
from tests.store.recorded import Recorded
assert Recorded(pathlib.Path(sys.argv[1])).step(40).reopen().chart()["values"]
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.slow
def test_a_port_on_a_reused_index_has_only_its_own_history(tmp_path):
    rig, history = Churning(interval=7200), History(tmp_path, HistorySettings())

    def record(steps):
        for _ in range(steps):
            history.offer(rig.step().snapshot, wait=True)

    record(3)
    before = rig.indices[NIC]
    rig.replace_host("h1", "h5")
    record(9 * 12)
    came = rig.replace_host("h2", "h6").now
    record(4)
    (chart,) = history.series([port("h6:mlx5_0")], START, rig.now)
    history.close()
    assert rig.indices["h6:mlx5_0"] == before
    assert chart["time"][0] >= came
    assert set(known(chart, "tx_bytes")) == {1e10}
