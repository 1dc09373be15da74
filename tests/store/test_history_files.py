"""History on disk: ageing, the budget, damage, other versions and a full disk."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from fabwatch.model.batch import Batch, Counter, SourceInfo
from fabwatch.model.snapshot import Inputs
from fabwatch.model.topology import Port
from fabwatch.store.history import parquet
from fabwatch.store.history.history import History
from fabwatch.store.history.settings import HistorySettings
from fabwatch.util.units import DAY, HOUR
from tests.store.recorded import NIC, OTHER, Recorded, known, total
from tests.support.processes import PATIENCE, need, until
from tests.support.rig import START, Rig, port

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "history-format-1"
UNSHARE = ["unshare", *([] if os.geteuid() == 0 else ["--map-root-user"]), "--mount"]


def grades(folder):
    return [path.name.split("-")[1] for path in sorted(folder.glob("*.parquet"))]


def three_files(folder):
    rig = Recorded(folder)
    rig.load(0.5)
    rig.step(14).reopen()
    assert len(rig.files) == 3
    return rig


@pytest.mark.slow
def test_downsampling_keeps_counts_and_spikes_and_an_incidents_samples(tmp_path):
    rig = Recorded(tmp_path, full_resolution="10m")
    rig.load(0.5)
    for step in range(90):
        rig.set(NIC, raw_ber=1e-7 if step == 31 else 1e-12, rx_power_dbm=-1 - (step == 47))
        rig.add(NIC, symbol_errors=3 * (step == 52))
        if step in (10, 12, 14):
            rig.bounce(OTHER)
        rig.step()
    rig.now += HOUR
    rig.step().history.close()
    rig.reopen(full_resolution="10m").step(6)
    until(lambda: grades(tmp_path).count("full") <= 2, "downsampling")
    end = START + 90 * 60
    chart, flapping = rig.chart(end=end), rig.chart(OTHER, end=end)
    rig.history.close()

    assert len(chart["time"]) <= 21
    assert known(chart, "tx_bytes") == pytest.approx([25e9] * (len(chart["time"]) - 1))
    assert total(chart, "tx_bytes") == pytest.approx(89 * 60 * 25e9)
    assert total(chart, "symbol_errors") == pytest.approx(3)
    assert chart["values"]["raw_ber"].count(1e-7) == chart["values"]["rx_power_dbm"].count(-2) == 1
    assert set(np.diff(flapping["time"])[-60:]) == {60}
    assert total(flapping, "link_downs") == pytest.approx(3)


@pytest.mark.slow
def test_a_slow_source_keeps_an_even_rate_when_downsampled(tmp_path):
    rig = Recorded(tmp_path, full_resolution=0)
    rig.load(0.5)
    for step in range(61):
        rig.silent = {NIC} if step % 4 else set()
        rig.step()
    rates = known(rig.chart(), "tx_bytes")
    rig.history.close()
    assert rates == pytest.approx([25e9] * 13)


@pytest.mark.slow
def test_a_year_and_more_is_a_bounded_number_of_files(tmp_path):
    rig = Recorded(tmp_path, interval=4 * DAY)
    rig.load(0.5)
    rig.step(130)
    until(
        lambda: len(rig.files) < 35 and rig.chart()["time"][0] > rig.now - 450 * DAY, "compaction"
    )
    chart = rig.chart(start=rig.now - 396 * DAY)
    rig.history.close()
    assert known(chart, "tx_bytes") == pytest.approx([25e9] * 99)


@pytest.mark.slow
def test_a_large_fabric_in_a_small_budget(tmp_path):
    budget, engine, random = 2_000_000, Rig().engine, np.random.default_rng(0)
    ports = tuple(Port(f"switch{index // 50}", str(index % 50)) for index in range(3000))
    history = History(tmp_path, HistorySettings(budget=budget))
    sent, downs = np.zeros((2, len(ports)), np.uint64)
    for step in range(250):
        sent = sent + random.integers(1e9, 1e12, len(ports), np.uint64)
        downs[7] += step % 10 == 1
        counters = {"tx_bytes": Counter(sent), "link_downs": Counter(downs.copy())}
        gauges = {"temperature_celsius": 40 + random.random(len(ports), np.float32)}
        batch = Batch(SourceInfo("sm"), ports, START + 120 * step, counters, gauges)
        history.offer(engine.step(batch.time, [batch], Inputs())[0], wait=True)
        if step == 0:
            first = sent
        assert history.bytes_used < 1.05 * budget
    charts = history.series(ports[7::499], START, batch.time)
    (quiet,) = history.series(ports[8:9], batch.time - 1800, batch.time)
    history.close()

    assert history.error is None
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == history.bytes_used <= budget
    assert "1h" in grades(tmp_path)
    assert [total(x, "tx_bytes") for x in charts] == pytest.approx((sent - first)[7::499], 1e-5)
    assert total(charts[0], "link_downs") == pytest.approx(25)
    assert set(np.diff(charts[0]["time"])[-15:]) == {120}
    assert len(quiet["time"]) <= 8


@pytest.mark.slow
def test_a_budget_that_was_lowered_drops_the_oldest(tmp_path):
    rig = Recorded(tmp_path, interval=20 * DAY)
    rig.load(0.5)
    rig.step(18).reopen(budget="20kB").step(3)
    until(lambda: rig.chart() and rig.history.bytes_used <= 20_000, "the budget to hold")
    chart = rig.chart()
    rig.history.close()
    assert chart["time"][-1] == rig.now
    assert START + 100 * DAY < chart["time"][0] < rig.now - 20 * DAY


def test_a_budget_that_holds_nothing_says_so(tmp_path):
    rig = Recorded(tmp_path, budget=1000).step(8)
    rig.chart()
    rig.history.close()
    assert "history.budget is too small" in rig.history.error
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("running", [False, True], ids=["at start", "while running"])
@pytest.mark.parametrize("damage", ["empty", "cut short", "a flipped bit"])
def test_a_damaged_file_is_set_aside_and_the_rest_go_on(tmp_path, caplog, damage, running):
    rig = three_files(tmp_path)
    victim = rig.files[1]
    content = bytearray(victim.read_bytes())
    chunk = pq.read_metadata(victim).row_group(0).column(0)
    content[chunk.data_page_offset + chunk.total_compressed_size - 2] ^= 1
    content = content[: {"empty": 0, "cut short": 900}.get(damage)]
    victim.write_bytes(content)
    chart = (rig if running else rig.reopen()).chart()
    rig.history.close()

    assert chart["values"]["tx_bytes"].count(None) == 2
    assert known(chart, "tx_bytes") == pytest.approx([25e9] * 8)
    assert (tmp_path / f"_{victim.name}.damaged").read_bytes() == content
    assert caplog.text.count(f"{victim} is damaged") == 1
    assert rig.history.bytes_used == sum(path.stat().st_size for path in rig.files)


def test_newer_and_foreign_files_are_reported_and_outlive_any_budget(tmp_path, caplog):
    rig = three_files(tmp_path)
    rig.history.close()
    newer, foreign = rig.files[0], tmp_path / "mine.parquet"
    table = pq.read_table(newer).select(["time"])
    pq.write_table(table.replace_schema_metadata({"fabwatch_history": '{"format": 2}'}), newer)
    pq.write_table(table.replace_schema_metadata({}), foreign)
    before = newer.read_bytes(), foreign.read_bytes()
    rig.history = History(tmp_path, HistorySettings(budget=1000, keep="1m"))
    rig.step(12).chart()
    rig.history.close()

    assert (newer.read_bytes(), foreign.read_bytes()) == before
    assert rig.files == [newer, foreign]
    assert rig.history.bytes_used == 0
    assert f"{newer} is from a newer fabwatch (format 2, and this one reads 1)" in caplog.text


def test_a_crash_in_the_middle_of_a_merge_doubles_nothing(tmp_path):
    rig = three_files(tmp_path)
    inputs = {path: path.read_bytes() for path in rig.files}
    rig.step(20)
    until(lambda: not any(path.exists() for path in inputs), "a merge")
    before = rig.chart()
    rig.history.close()
    for path, content in (inputs | {tmp_path / ".history-0.tmp": b"PAR1"}).items():
        path.write_bytes(content)

    assert rig.reopen().chart() == before
    rig.history.close()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == rig.history.bytes_used


def test_a_kill_loses_five_minutes_at_most(tmp_path):
    rig = Recorded(tmp_path / "live").step(19)
    rig.chart()
    shutil.copytree(rig.folder, tmp_path / "killed")
    rig.history.close()
    rig.folder = tmp_path / "killed"
    assert rig.reopen().chart()["time"][-1] >= rig.now - 300
    rig.history.close()


@pytest.mark.slow
def test_a_full_disk_is_reported_and_recovered_from(tmp_path):
    need("unshare", "util-linux")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    script = """
import json, os, pathlib, subprocess, sys
from tests.store.recorded import Recorded, known
disk = pathlib.Path(sys.argv[1])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", disk], check=True)
(disk / "filler").write_bytes(bytes(256 * 1024))
rig = Recorded(disk / "history")
rig.load(0.5)
def state():
    rates = known(rig.chart(), "tx_bytes")
    print(json.dumps([rig.history.error, len(os.listdir(rig.folder)), len(rates)]))
rig.step(12), state()
(disk / "filler").unlink()
rig.step(5), state()
rig.reopen(), state()
"""
    ran = subprocess.run(
        [*UNSHARE, sys.executable, "-c", script, tmp_path], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    error = f"cannot write history to {tmp_path}/history: No space left on device"
    states = [json.loads(line) for line in ran.stdout.splitlines()]
    assert states == [[error, 0, 11], [None, 1, 16], [None, 2, 16]]
    assert ran.stderr == error + "\n"


def test_what_cannot_be_written_is_not_held_without_bound(tmp_path):
    (tmp_path / "file").touch()
    history = History(tmp_path / "file" / "history", HistorySettings())
    first = Rig(hosts=500).step().snapshot
    for step in range(40):
        gauges = {"up": first.gauges["up"].copy()}
        history.offer(replace(first, time=START + step, gauges=gauges), wait=True)
    (chart,) = history.series([port(NIC)], 0, 2e9)
    history.close()
    assert history.error.endswith("Not a directory")
    assert len(chart["time"]) < 20
    assert chart["time"][-1] == START + 39


def test_format_1_reads_whole(tmp_path, caplog):
    """Never write this fixture again: users' files are like it."""
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    history = History(tmp_path, HistorySettings())
    (chart,) = history.series([Port("renamed", "9", 0xB8599F0300FC6DE4, 1)], 0, 2e9)
    history.close()

    assert not caplog.text
    assert [time - START for time in chart["time"]] == [0, 240, 300, 360]
    counters = "tx_bytes rx_bytes tx_stall_seconds link_downs link_transitions symbol_errors"
    counters += " rx_errors uncorrected_codewords"
    gauges = {"up": 1, "speed_gbps": 400, "raw_ber": 1e-9, "effective_ber": 1e-15}
    gauges |= {"rx_power_dbm": -2.5, "tx_power_dbm": 1.25, "temperature_celsius": 48}
    expected = gauges | {name: rate for rate, name in enumerate(counters.split(), 1)}
    assert chart["values"].keys() == expected.keys()
    for name, value in expected.items():
        assert chart["values"][name] == [None, *[pytest.approx(value, rel=1e-6, abs=0)] * 3]


def rewrite(path, change):
    about = {"fabwatch_history": pq.read_metadata(path).metadata[b"fabwatch_history"]}
    pq.write_table(change(pq.read_table(path)).replace_schema_metadata(about), path)


@pytest.mark.slow
def test_a_column_that_old_files_lack_is_unknown_there_through_downsampling(tmp_path, caplog):
    rig = Recorded(tmp_path)
    rig.load(0.5)
    rig.rate(NIC, symbol_errors=1)
    rig.step(14).reopen()
    old_files, old_end = rig.files, rig.now
    lacking = ["symbol_errors", "symbol_errors_since", "speed_gbps"]
    for path in old_files:
        rewrite(path, lambda table: table.drop_columns(lacking))
    assert rig.reopen().history.bytes_used == sum(path.stat().st_size for path in old_files)
    assert rig.chart()["values"].keys().isdisjoint(lacking)
    rig.step(20).reopen(full_resolution="1m")
    rig.now += 2 * HOUR
    rig.step(6)
    until(lambda: grades(tmp_path)[0] == "5m", "downsampling")
    old, whole = rig.chart(end=old_end - 300), rig.chart()
    rig.history.close()

    assert old["values"].keys().isdisjoint(lacking)
    assert set(known(old, "tx_bytes")) == {25e9}
    assert set(known(whole, "symbol_errors")) == {1}
    assert set(known(whole, "speed_gbps")) == {400}
    assert not caplog.text


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.add_column(0, "from_the_future", table["port"]),
        lambda table: table.drop_columns(["incident", "tx_bytes_since"]),
    ],
    ids=["an extra column", "no flag and no start"],
)
def test_a_file_with_other_columns_is_read_and_merged(tmp_path, caplog, change):
    rig = three_files(tmp_path)
    before, old_files = rig.chart(), rig.files
    for path in old_files:
        rewrite(path, change)
    assert rig.reopen().chart() == before
    rig.step(40)
    until(lambda: not any(path.exists() for path in old_files), "a merge")
    assert rig.chart(end=before["time"][-1]) == before
    rig.history.close()
    assert not caplog.text


def test_a_file_with_no_times_is_damaged(tmp_path, caplog):
    rig = three_files(tmp_path)
    rig.history.close()
    rewrite(rig.files[0], lambda table: table.drop_columns("time"))
    History(tmp_path, HistorySettings()).close()
    assert "is damaged (it has no column time)" in caplog.text


def test_a_slow_query_does_not_delay_recording(tmp_path, monkeypatch):
    rig, reading, finish = three_files(tmp_path), threading.Event(), threading.Event()
    read_ports, files = parquet.read_ports, set(rig.files)

    def slow(*arguments):
        reading.set()
        finish.wait()
        return read_ports(*arguments)

    monkeypatch.setattr(parquet, "read_ports", slow)
    with ThreadPoolExecutor(1) as pool:
        query = pool.submit(rig.chart)
        try:
            assert reading.wait(PATIENCE)
            rig.step(12)
            until(lambda: set(rig.files) - files, "a new file")
        finally:
            finish.set()
    rig.history.close()
    assert known(query.result(), "tx_bytes") == pytest.approx([25e9] * 13)


def test_the_folder_opens_in_plain_pandas(tmp_path):
    three_files(tmp_path).history.close()
    table = pd.read_parquet(tmp_path).query("port == @NIC").dropna(subset="tx_bytes")
    seconds = (table.time - table.tx_bytes_since).dt.total_seconds()
    assert list(table.tx_bytes / seconds) == pytest.approx([25e9] * 13)
    assert table.time.max() == pd.Timestamp(START + 14 * 60, unit="s", tz="UTC")
