"""What the log collector reads, whom it trusts, and what it says when it cannot read."""

import asyncio
import os
import threading
import time

import pytest

from fabwatch.collectors.log import dating, journal
from fabwatch.collectors.log.collector import LogCollector, LogSettings
from fabwatch.collectors.sysfs import this_host
from tests.support.logs import (
    GPU_LOST,
    Follower,
    append,
    link_down,
    numbered,
    numbers,
    syslog,
    write_journal,
)
from tests.support.processes import until

HOUR = 3600


@pytest.fixture
def log(tmp_path):
    (tmp_path / "kern.log").touch()
    return tmp_path / "kern.log"


@pytest.fixture
def as_another_user(monkeypatch):
    """Make the test's files a user's, as only root can do with chown."""

    def give(path):
        if os.geteuid() == 0:
            os.chown(path, 4321, 4321, follow_symlinks=False)
        else:
            monkeypatch.setattr(os, "geteuid", lambda: 0)
        return path.lstat().st_uid

    return give


@pytest.fixture(autouse=True)
def _booted_a_day_ago(monkeypatch):
    monkeypatch.setattr(dating, "boot_time", lambda: time.time() - 24 * HOUR)


def test_a_first_start_reads_recent_lines_and_a_gpu_lost_in_this_boot(log):
    now, here = time.time(), this_host()
    log.write_text(
        syslog(GPU_LOST, now - 30 * HOUR, here)
        + syslog(GPU_LOST, now - 20 * HOUR, here)
        + syslog(GPU_LOST, now - 20 * HOUR, "elsewhere")
        + syslog(link_down(1), now - HOUR, here)
        + syslog(link_down(2), now - 60, here)
        + f"{GPU_LOST}\n"
    )
    follower = Follower(path=log)
    found = [(x.type, round(now - x.time)) for x in follower.sweep()]
    assert found == [("gpu_lost", 20 * HOUR), ("link_down", 60)]
    assert "left out 1 undated line" in follower.health.note


def test_an_appended_line_keeps_its_own_time_and_an_old_lost_gpu_is_left_out(log):
    follower = Follower(path=log)
    follower.sweep()
    append(log, syslog(GPU_LOST, 1_700_000_000) + numbered(1, at=1_700_000_000))
    assert [x.time for x in follower.sweep()] == [1_700_000_000]
    assert "behind: check `timezone`" in follower.health.note


def test_a_line_from_the_future_is_dated_by_its_file(log):
    follower = Follower(path=log)
    follower.sweep()
    append(log, numbered(1, at=time.time() + 8 * HOUR))
    assert [x.time for x in follower.sweep()] == [log.stat().st_mtime]
    assert "ahead: check `timezone`" in follower.health.note


def test_a_time_with_no_zone_is_in_the_zone_that_is_set(log):
    follower = Follower(path=log, timezone="Asia/Tokyo")
    follower.sweep()
    append(log, f"1980-01-01 09:00:00 node1 kernel: {link_down(1)}\n")
    assert [x.time for x in follower.sweep()] == [315_532_800]


def test_uptimes_count_back_from_the_files_last_line(log):
    log.write_text(f"[ 10.0] {link_down(1)}\n[ 9000.0] {link_down(2)}\n[ 9060.0] other\n")
    follower = Follower(path=log, node="gpu07")
    [line] = follower.sweep()
    assert (line.at.node, line.time) == ("gpu07", log.stat().st_mtime - 60)
    before = log.stat().st_mtime
    append(log, f"[ 9100.0] {link_down(3)}\n[ 99999.0] other\n")
    assert [x.time for x in follower.sweep()] == [before]


def test_a_kernel_line_that_names_no_host_is_this_hosts(log):
    follower = Follower(path=log)
    follower.sweep()
    append(log, f"{link_down(1)}\n{numbered(2)}")
    assert [x.at.node for x in follower.sweep()] == [this_host(), "node1"]


@pytest.mark.parametrize(
    ("name", "mode", "settings", "origin"),
    [
        ("kern.log", 0o644, {}, "kernel"),
        ("kern.log", 0o664, {}, "kernel"),
        ("kern.log", 0o666, {}, "job"),
        ("kern.log", 0o644, {"job_output": True}, "job"),
        ("slurm-12.out", 0o644, {}, "job"),
    ],
)
def test_only_the_systems_files_speak_for_the_kernel(tmp_path, name, mode, settings, origin):
    (tmp_path / name).write_text(syslog(GPU_LOST))
    (tmp_path / name).chmod(mode)
    assert [x.origin for x in Follower(path=tmp_path / "*", **settings).sweep()] == [origin]


@pytest.mark.parametrize(("prefix", "origin"), [(str, "job"), (syslog, "kernel")])
def test_nccls_own_lines_show_that_a_trusted_file_is_a_jobs(log, prefix, origin):
    follower = Follower(path=log)
    append(log, prefix("gpu07:41:41 [0] NCCL INFO Bootstrap : Using eth0:192.0.2.7<0>\n"))
    follower.sweep()
    append(log, syslog(GPU_LOST))
    assert [x.origin for x in follower.sweep()] == [origin]


def test_a_users_file_is_a_jobs_output_unless_that_user_is_trusted(log, as_another_user):
    log.write_text(syslog(GPU_LOST))
    user = as_another_user(log)
    follower = Follower(path=log)
    assert [x.origin for x in follower.sweep()] == ["job"]
    assert "1 file read as jobs' output" in follower.health.note
    assert [x.origin for x in Follower(path=log, trusted_users=[user]).sweep()] == ["kernel"]


def test_a_users_link_or_fifo_is_not_read_and_raises_nothing(log, tmp_path, as_another_user):
    log.write_text(numbered(1))
    (tmp_path / "a.out").symlink_to(log)
    os.mkfifo(tmp_path / "b.out")
    as_another_user(tmp_path / "a.out"), as_another_user(tmp_path / "b.out")
    follower = Follower(path=tmp_path / "*.out")
    assert follower.read() == []
    assert (follower.health.failing, follower.health.dead_targets) == (2, ())
    assert follower.health.error is None


def test_a_missing_file_fails_until_it_appears(tmp_path):
    path = tmp_path / "later" / "kern.log"
    follower = Follower(path=path)
    assert (follower.read(), follower.health.error) == ([], f"{path} does not exist")
    follower.stop()
    path.parent.mkdir()
    path.write_text(f"{link_down(1)}\n")
    assert (follower.read(), follower.health.state) == ([1], "up")


def test_a_pattern_must_match_unless_it_is_for_jobs(tmp_path):
    for job_output, state in ((False, "failing"), (True, "up")):
        follower = Follower(path=tmp_path / "*.out", job_output=job_output)
        assert (follower.read(), follower.health.state) == ([], state)


def test_a_fifo_is_reported_and_stops_no_other_file(log, tmp_path):
    os.mkfifo(tmp_path / "fifo.log")
    log.write_text(numbered(1))
    follower = Follower(path=tmp_path / "*.log")
    assert (follower.read(), follower.health.state) == ([1], "partly failing")
    assert [x.reason for x in follower.health.dead_targets] == ["not a regular file"]


def test_a_storm_is_read_in_pieces_and_holds_up_no_other_file(log, tmp_path):
    follower = Follower(path=tmp_path / "*.log", interval=1e-9)
    follower.sweep()
    append(log, numbered(1) * 3000)
    append(tmp_path / "quiet.log", numbered(2))
    sweeps = [follower.sweep()]
    assert "backlog" in follower.health.note
    while "backlog" in follower.health.note:
        sweeps.append(follower.sweep())
    assert numbers(sweeps[0])[0] == 2
    assert sum(line.count for each in sweeps for line in each) == 3001


def test_a_storm_within_one_sweep_is_summarised(log):
    follower = Follower(path=log)
    follower.sweep()
    append(log, numbered(1) * 1500)
    lines = follower.sweep()
    assert (len(lines), sum(line.count for line in lines)) == (1003, 1500)


def test_a_read_that_outlasts_its_sweep_is_given_by_the_next(log, monkeypatch):
    follower, may_go_on, scan = Follower(path=log), threading.Event(), LogCollector._scan
    follower.sweep()
    append(log, numbered(1))
    monkeypatch.setattr(LogCollector, "_scan", lambda *x: may_go_on.wait() and scan(*x))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(follower.collector.collect(), 0.01))
    follower.save()
    may_go_on.set()
    assert until(follower.read, "the read") == [1]
    assert follower.read() == []
    follower.stop(save=False)
    assert follower.read() == [1]


@pytest.mark.parametrize(
    "settings", [{}, {"path": "a", "journal": True}, {"path": "a", "timezone": "Mars/Olympus"}]
)
def test_settings_that_cannot_work_are_refused(settings):
    with pytest.raises(ValueError, match=r"either path or journal|a time zone"):
        LogSettings(**settings)


def kernel(number, **fields):
    return {"MESSAGE": link_down(number), **fields}


def test_the_journal_is_followed_across_restarts_and_files(tmp_path):
    first, follower = tmp_path / "a.journal", Follower(journal=True, journal_dir=tmp_path)
    write_journal(
        first, kernel(0, at=time.time() - HOUR), kernel(1, _SOURCE_MONOTONIC_TIMESTAMP=2_500_000)
    )
    [line] = follower.sweep()
    assert (line.at.node, line.at.port, line.origin) == ("node1", "eth1", "kernel")
    assert line.uptime == 2.5
    assert follower.read() == []
    write_journal(first, kernel(2))
    assert follower.read(consume=False) == [2]
    follower.stop()
    write_journal(tmp_path / "b.journal", {"MESSAGE": link_down(3).encode() + b" \xff"})
    assert (follower.read(), follower.read()) == ([2, 3], [])
    assert "missing" not in follower.health.note
    for each in tmp_path.glob("*.journal"):
        each.unlink()
    assert (follower.read(), follower.health.state) == ([], "failing")
    write_journal(tmp_path / "c.journal", kernel(4), kernel(5))
    assert follower.read() == [4, 5]
    assert "may be missing" in follower.health.note


def test_the_journal_is_followed_when_the_clock_goes_back(tmp_path):
    follower = Follower(journal=True, journal_dir=tmp_path)
    write_journal(tmp_path / "a.journal", kernel(1))
    assert follower.read() == [1]
    write_journal(tmp_path / "a.journal", kernel(2, at=time.time() - HOUR))
    assert (follower.read(), follower.read()) == ([2], [])


def test_only_the_kernel_and_the_systems_services_speak_in_the_journal(tmp_path):
    follower, posing = Follower(journal=True, journal_dir=tmp_path), {"_TRANSPORT": "syslog"}
    down = "Nodes gpu01 not responding, setting DOWN"
    write_journal(
        tmp_path / "a.journal",
        kernel(1, SYSLOG_IDENTIFIER="kernel", _UID=4321, _COMM="logger", **posing),
        kernel(2, SYSLOG_IDENTIFIER="kernel", _UID=0, _COMM="dockerd", **posing),
        kernel(3, SYSLOG_IDENTIFIER="kernel", _UID=0, _COMM="slurmctld", **posing),
        {"MESSAGE": down, "_UID": 4321, "_COMM": "slurmctld", **posing},
        {"MESSAGE": down, "_UID": 0, "_COMM": "slurmctld", **posing},
    )
    assert [(x.origin, x.at.node) for x in follower.sweep()] == [("scheduler", "gpu01")]


def test_a_backlog_in_the_journal_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_MAX_BYTES", 200_000)
    follower = Follower(journal=True, journal_dir=tmp_path)
    write_journal(tmp_path / "a.journal", {"MESSAGE": "other", "_TRANSPORT": "stdout"})
    assert (follower.read(), follower.health.state) == ([], "up")
    write_journal(tmp_path / "a.journal", *map(kernel, range(1500)))
    seen = follower.read()
    assert "backlog" in follower.health.note
    while more := follower.read():
        seen += more
    assert seen == list(range(1500))
