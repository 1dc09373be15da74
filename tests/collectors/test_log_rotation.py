"""Every line is given once, however its file is rotated and whenever fabwatch stops."""

import gzip
import itertools
import os
import random
import shutil
import subprocess
import time

import pytest

from fabwatch.collectors.log import files
from tests.support.logs import Follower, append, numbered
from tests.support.processes import need


@pytest.fixture
def log(tmp_path):
    (tmp_path / "logs").mkdir()
    path = tmp_path / "logs" / "kern.log"
    path.touch()
    return path


def following(path, **settings):
    follower = Follower(path=path, **settings)
    assert follower.read() == []
    return follower


def beside(log, suffix):
    return log.with_name(log.name + suffix)


def compress(path):
    beside(path, ".gz").write_bytes(gzip.compress(path.read_bytes()))
    shutil.copystat(path, beside(path, ".gz"))
    path.unlink()


@pytest.mark.parametrize("moved_to", ["logs/kern.log.1", "logs/kern.log-20260101", "old", None])
def test_the_old_file_is_read_for_as_long_as_its_writer_has_it_open(log, tmp_path, moved_to):
    follower = following(log)
    with log.open("a", buffering=1) as writer:
        writer.write(numbered(1))
        log.rename(tmp_path / moved_to) if moved_to else log.unlink()
        log.write_text(numbered(2))
        assert follower.read() == [1, 2]
        writer.write(numbered(3))
        assert follower.read() == [3]
    assert follower.read() == []
    assert "missing" not in follower.health.note


def test_a_file_that_was_truncated_and_has_grown_back_is_read_from_its_start(log):
    follower = following(log)
    append(log, numbered(1))
    assert follower.read() == [1]
    log.write_text(numbered(2, 3, 4))
    assert follower.read() == [2, 3, 4]
    assert "may be missing" in follower.health.note


def test_a_file_with_the_same_banner_is_not_taken_for_the_old_one(log):
    follower, banner = following(log), "starting\n" * 100
    log.write_text(banner + numbered(1))
    assert follower.read() == [1]
    follower.stop()
    log.write_text(banner + numbered(2, 3))
    assert follower.read() == [2, 3]


def test_the_same_text_counts_again_after_a_truncation(log):
    follower, line = following(log), numbered(1)
    for _ in range(2):
        append(log, line)
        assert follower.read() == [1]
        log.write_text("")
        assert follower.read() == []


def test_a_copy_is_not_read_twice_at_any_moment_of_copytruncate(log):
    follower = following(beside(log, "*"))
    append(log, numbered(1, 2))
    beside(log, ".1").write_bytes(log.read_bytes()[:100])
    assert follower.read() == [1, 2]
    shutil.copy(log, beside(log, ".1"))
    append(log, numbered(3))
    assert follower.read() == [3]
    log.write_text(numbered(4))
    assert follower.read() == [4]
    assert "missing" not in follower.health.note


def test_a_copy_that_is_compressed_during_a_sweep_is_not_read_twice(log, monkeypatch):
    follower, rotated, find = following(log), beside(log, ".1"), files.find
    append(log, numbered(1))
    log.rename(rotated)
    assert follower.read() == [1]
    follower.stop()
    beside(log, ".1.gz").write_bytes(gzip.compress(rotated.read_bytes()))
    os.utime(rotated, (time.time() + 1,) * 2)
    with monkeypatch.context() as patch:
        patch.setattr(files, "find", lambda *arguments: (find(*arguments), rotated.unlink())[0])
        assert follower.read() == []
    assert follower.read() == []


def test_a_writer_that_keeps_its_offset_leaves_a_hole_after_each_truncation(log):
    follower = following(log)
    with log.open("w", buffering=1) as writer:
        for number in range(3):
            writer.write(numbered(2 * number) + "other\n" * 2000)
            assert follower.read()[-1] == 2 * number
            writer.write(numbered(2 * number + 1))
            shutil.copy(log, beside(log, f".{9 - number}"))
            os.truncate(log, 0)
            assert follower.read() == [2 * number + 1]


def test_a_file_that_is_replaced_by_a_longer_copy_goes_on(log):
    follower = following(log)
    append(log, numbered(1))
    assert follower.read() == [1]
    beside(log, "~").write_text(log.read_text() + numbered(2))
    beside(log, "~").rename(log)
    assert (follower.read(), follower.read()) == ([2], [])


def test_a_folder_that_comes_back_is_not_read_again(log, tmp_path):
    follower = following(log)
    append(log, numbered(1))
    assert follower.read() == [1]
    follower.stop()
    log.parent.rename(tmp_path / "away")
    assert (follower.read(), follower.health.state) == ([], "failing")
    shutil.copytree(tmp_path / "away", log.parent)
    append(log, numbered(2))
    assert (follower.read(), follower.health.state) == ([2], "up")


def test_a_half_written_line_waits_for_its_end(log):
    follower, line = following(log), numbered(12)
    append(log, line[:-14])
    assert follower.read() == []
    follower.stop()
    append(log, line[-14:])
    assert follower.read() == [12]


def test_the_lines_after_a_very_long_one_stay_whole(log):
    follower = following(log, interval=1e-9)
    append(log, "x" * 300_000 + "\n" + numbered(*range(2000)))
    assert [x for _ in range(12) for x in follower.read()] == list(range(2000))


def test_a_rotated_file_gives_up_its_unended_line_once_it_has_settled(log):
    follower = following(log)
    append(log, numbered(1).rstrip())
    log.rename(beside(log, ".1"))
    log.touch()
    assert follower.read() == []
    os.utime(beside(log, ".1"), (time.time() - 100,) * 2)
    assert (follower.read(), follower.read()) == ([1], [])


def test_files_named_by_address_are_not_taken_for_rotated_copies(log):
    follower, line = following(log.parent / "*"), numbered(1)
    for name in ("10.0.0.1", "10.0.0.2"):
        (log.parent / name).write_text(line)
    assert follower.read() == [1, 1]


def test_what_the_engine_has_not_consumed_is_read_again_after_a_restart(log):
    follower = following(log)
    append(log, numbered(1))
    assert follower.read() == [1]
    append(log, numbered(2))
    assert follower.read(consume=False) == [2]
    follower.stop()
    assert follower.read() == [2]


LOGROTATE = (
    "create",
    "create\ncompress",
    "create\ncompress\ndelaycompress",
    "copytruncate",
    "copytruncate\ncompress",
    "nocreate\ncompress\ncompresscmd /usr/bin/xz\ncompressext .xz",
    "create\ncompress\ndateext\ndateformat -%Y%m%d{}",
    "create\ncompress\ndelaycompress\nextension .log",
)


@pytest.mark.parametrize("is_stopped", [False, True])
@pytest.mark.parametrize("pattern", ["kern.log", "*"])
@pytest.mark.parametrize("options", LOGROTATE)
def test_real_logrotate(log, tmp_path, options, pattern, is_stopped):
    def rotate(turn):
        config = tmp_path / "logrotate.conf"
        config.write_text(f"{log} {{\nrotate 9\n{options.format(f'{turn:02}')}\n}}\n")
        config.chmod(0o644)
        argv = [need("logrotate", "logrotate"), "-f", "-s", tmp_path / "status", config]
        subprocess.run(argv, check=True)

    append(log, numbered(0, at=time.time() - 7200))
    rotate(0)
    log.touch()
    follower, seen = following(log.parent / pattern), []
    for turn in range(1, 4):
        append(log, numbered(2 * turn - 1))
        if not is_stopped or turn == 1:
            seen += follower.read()
        if is_stopped:
            follower.stop()
        append(log, numbered(2 * turn))
        rotate(turn)
    append(log, numbered(7))
    assert seen + follower.read() + follower.read() == list(range(1, 8))
    assert "missing" not in follower.health.note


@pytest.mark.parametrize("seed", range(int(os.environ.get("FABWATCH_SEEDS", 25))))
def test_random_rotations_restarts_and_crashes(log, seed):
    chance, count = random.Random(seed), itertools.count()
    follower = following(beside(log, chance.choice(["", "*"])), interval=chance.choice([10, 1e-9]))
    follower.save()
    seen, saved, unwritten, rotations = [], [], "", 0

    def write():
        nonlocal unwritten
        text = unwritten + numbered(next(count)) + "other\n" * chance.choice([0, 0, 1, 100])
        cut = len(text) - chance.choice([0, 0, 20])
        append(log, text[:cut])
        unwritten = text[cut:]

    for _ in range(60):
        match chance.choices(
            ["write", "sweep", "rotate", "zip", "stop", "crash"], [8, 5, 3, 2, 1, 1]
        ):
            case ["write"]:
                write()
            case ["sweep"]:
                seen += follower.read()
            case ["rotate"] if not unwritten and log.exists():
                for old, suffix in itertools.product(range(rotations, 0, -1), ("", ".gz")):
                    if (path := beside(log, f".{old}{suffix}")).exists():
                        path.rename(beside(log, f".{old + 1}{suffix}"))
                rotations += 1
                if chance.random() < 0.5:
                    shutil.copy(log, beside(log, ".1"))
                    os.truncate(log, 0)
                else:
                    log.rename(beside(log, ".1"))
                    if chance.random() < 0.5:
                        append(beside(log, ".1"), numbered(next(count)))
            case ["zip"]:
                for path in log.parent.glob("*[0-9]"):
                    compress(path)
            case ["stop"]:
                follower.read(consume=False)
                follower.stop()
                saved = list(seen)
            case ["crash"]:
                follower.stop(save=False)
                seen = list(saved)
    append(log, unwritten)
    for _ in range(2 * rotations + 4):
        seen += follower.read()
    assert sorted(seen) == list(range(next(count)))
