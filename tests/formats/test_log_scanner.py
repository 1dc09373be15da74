"""Prefixes, times, trust, chunks, a site's shapes and storms."""

import gzip
import io
import json
import lzma
import os
import re
import tracemalloc
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from fabwatch.config.fabric import FabricConfig
from fabwatch.formats.logs.recognise import recognise
from fabwatch.formats.logs.scanner import CHUNK_BYTES, Scanner
from fabwatch.formats.logs.storms import summarise
from fabwatch.formats.logs.words import WordFinder
from fabwatch.model.log_line import Endpoint, LineType, LogLine, Origin
from fabwatch.runtime.files import read_log
from fabwatch.util.errors import InputError


def at(text):
    return datetime.fromisoformat(f"{text}Z").timestamp()


TEN = at("2026-03-02T10:00:00")
NOW = TEN + 3600
DOWN = "mlx5_core 0000:3b:00.0 eth2: Link down"
RETRY = (
    "gpu07:41:97 [3] net_ib.cc:99 NCCL WARN NET/IB: Got completion from peer 192.0.2.9<4000> with"
    " status=12 opcode=0 len=0 vendor err 129 (Recv) hca mlx5_1"
)
AER = (
    b"pcieport 0000:00:03.1: PCIe Bus Error: severity=Correctable, type=Data Link Layer, (R)\n",
    b"pcieport 0000:00:03.1:    [ 6] BadTLP\n",
)


def scan(text, shapes=(), now=NOW, zone=UTC, job=False):
    data = text if isinstance(text, bytes) else text.encode()
    return list(Scanner(shapes, zone=zone, job=job).scan(io.BytesIO(data), now))


def journal(**fields):
    entry = {"MESSAGE": DOWN, "SYSLOG_IDENTIFIER": "kernel", "_HOSTNAME": "gpu07"}
    return json.dumps(entry | {"__REALTIME_TIMESTAMP": f"{TEN * 1e6:.0f}"} | fields)


@pytest.mark.parametrize(
    ("prefix", "node", "time", "uptime"),
    [
        ("Mar  2 10:00:00 gpu07 kernel: [  12.500000] ", "gpu07", TEN, 12.5),
        ("<6>Mar 02 10:00:00 GPU kernel: ", "GPU", TEN, None),
        ("Mar 02 10:00:00.500000 kernel: ", None, TEN + 0.5, None),
        ("Mar  2 10:00:00 192.0.2.7 kernel: ", "192.0.2.7", TEN, None),
        ("Mar  2 10:00:00 gpu07 kern.info kernel: ", "gpu07", TEN, None),
        ("<6>1 2026-03-02T11:00:00+01:00 gpu07 kernel - - - ", "gpu07", TEN, None),
        ('<6>1 2026-03-02T10:00:00Z gpu07 kernel - - [a b="\\]"] \ufeff', "gpu07", TEN, None),
        ("2026-03-02T10:00:00Z gpu07 kernel ", "gpu07", TEN, None),
        ("2026-03-02T04:30:00-0530 gpu07.example kernel: ", "gpu07.example", TEN, None),
        ("Mon 2026-03-02 10:00:00 UTC gpu07 kernel: ", "gpu07", TEN, None),
        ("Mon 2026-03-02 11:00:00 CET gpu07 kernel: ", "gpu07", TEN, None),
        ("Mon 2026-03-02 10:00:00 IST gpu07 kernel: ", "gpu07", TEN, None),
        ("[   12.500000 <    0.000100 >] gpu07 kernel: ", "gpu07", None, 12.5),
        (f"{TEN:.6f} gpu07 kernel: ", "gpu07", TEN, None),
        ("[   12.500000] gpu07 kernel: ", "gpu07", None, 12.5),
        ("2026-03-02T10:00:00,000000+00:00 ", None, TEN, None),
        ("[Mon Mar  2 10:00:00 2026] ", None, TEN, None),
        ("[Mo Mär  2 10:00:00 2026] ", None, None, None),
        ("[  +0.000012] ", None, None, None),
        ("kern  :info  : [   12.500000] [ T123] ", None, None, 12.5),
        ("6,1234,12500000,-;", None, None, 12.5),
        ("gpu07: [   12.500000] ", "gpu07", None, 12.5),
        ("/var/log/kern.log.1:77:Mar  2 10:00:00 gpu07 kernel: ", "gpu07", TEN, None),
        ("> [   12.500000] ", None, None, 12.5),
        ("\ufeff\x1b[32m[   12.500000] \x1b[0m", None, None, 12.5),
        ("\0\0\0Mar  2 10:00:00 gpu07 kernel: ", "gpu07", TEN, None),
        ("Feb 31 10:00:00 gpu07 kernel: ", "gpu07", None, None),
    ],
)
def test_a_kernel_line_under_each_prefix(prefix, node, time, uptime):
    (line,) = scan(f"{prefix}{DOWN}\r\n")
    assert (line.at.node, line.at.port, line.origin) == (node, "eth2", Origin.KERNEL)
    assert (line.time, line.uptime) == (time, uptime)


@pytest.mark.parametrize(
    ("text", "time"),
    [
        (f"[2026-03-02 10:00:00] {RETRY}", TEN),
        (f" 12: [rank3]:[2026-03-02 10:00:00] {RETRY}", TEN),
        (f"[1,3]<stdout>:{RETRY}", None),
        (f"[pod/train-3/main] 2026-03-02T10:00:00.000000000Z stdout F {RETRY}", TEN),
        (json.dumps({"log": f"{RETRY}\n", "time": "2026-03-02T10:00:00Z"}), TEN),
        (f"\x1b[36m(Worker pid=41)\x1b[0m {RETRY}\x1b[0m", None),
        (f"\r 5%|█ | 5/99\r 6%|█ | 6/99 [2it/s][2026-03-02 10:00:00] {RETRY}\r 7%", TEN),
        (f"loss=0.53{RETRY}", None),
        (f"Loading...{RETRY}", None),
        ("x " * 100_000 + RETRY + " y" * 100_000, None),
        (RETRY.replace("completion", "\x1b[01;31m\x1b[Kcompletion\x1b[m\x1b[K"), None),
        (b"\xff\xc3 " + RETRY.encode(), None),
        (f"{RETRY}\r\n".encode("utf-16"), None),
    ],
    ids=range(13),
)
def test_a_job_line_however_it_was_saved(text, time):
    (line,) = scan(text)
    assert (line.at, line.peer) == (Endpoint("gpu07", "mlx5_1"), Endpoint(ip="192.0.2.9"))
    assert (line.time, line.origin) == (time, Origin.JOB)
    assert RETRY in line.text


def test_two_ranks_on_one_line():
    found = scan(f"{RETRY.replace('=12', '=5')} {RETRY.replace('gpu07', 'gpu08')}")
    assert [(line.at.node, line.code) for line in found] == [("gpu07", 5), ("gpu08", 12)]


@pytest.mark.parametrize(
    ("stamp", "now", "expected"),
    [
        ("Dec 31 23:59:59", "2027-01-01T00:00:05", "2026-12-31T23:59:59"),
        ("Jan  1 00:00:02", "2026-12-31T23:59:58", "2027-01-01T00:00:02"),
        ("Jan  5 00:00:00", "2026-12-31T23:59:58", "2026-01-05T00:00:00"),
        ("Feb 29 12:00:00", "2027-03-01T00:00:00", "2024-02-29T12:00:00"),
    ],
)
def test_a_missing_year_is_the_latest_that_has_come(stamp, now, expected):
    (line,) = scan(f"{stamp} gpu07 kernel: {DOWN}", now=at(now))
    assert (line.time, line.year_is_guessed) == (at(expected), True)


def test_only_a_time_with_no_zone_takes_the_callers():
    text = f"Mar  2 19:00:00 gpu07 kernel: {DOWN}\n2026-03-02T10:00:00Z gpu07 kernel: {DOWN}"
    assert [line.time for line in scan(text, zone=ZoneInfo("Asia/Tokyo"))] == [TEN, TEN]


@pytest.mark.parametrize(
    ("text", "origins"),
    [
        (journal(_TRANSPORT="kernel"), ["kernel"]),
        (journal(_UID="1000"), ["job"]),
        (journal(SYSLOG_IDENTIFIER="alice"), []),
        (journal(MESSAGE=f"hello\n{DOWN}"), []),
        (f"Mar  2 10:00:00 gpu07 alice: {DOWN}", []),
        (f"Mar  2 10:00:00 gpu07 alice: kernel: {DOWN}", []),
        (f"Mar  2 10:00:00 gpu07 sshd[5]: Invalid user {DOWN} from 192.0.2.1", []),
        (f"Mar  2 10:00:00 gpu07 sshd[5]: Invalid user gpu08 kernel - - - {DOWN}", []),
        (f"Mar  2 10:00:00 gpu07 kernel: audit: comm={DOWN}", []),
        ("Mar  2 10:00:00 alice: Entering MASTER state", []),
        ("Mar  2 10:00:00 gpu07 kernel: Entering MASTER state", []),
        (f"Mar  2 10:00:00 gpu07 kernel[77]: {DOWN}", ["job"]),
        (f"<13>Mar  2 10:00:00 gpu07 kernel: {DOWN}", ["job"]),
        (f"12,5,100,-;{DOWN}", ["job"]),
        (f"3: {DOWN}", ["job"]),
        (" " * 20_000 + "x" + " " * 20_000 + DOWN, []),
    ],
    ids=range(16),
)
def test_a_users_line_is_not_the_kernels(text, origins):
    assert [line.origin for line in scan(text)] == origins


def test_a_service_is_trusted_whatever_its_user_id():
    message = "slurmctld: Killing JobId=5 on failed node gpu09"
    entry = {"MESSAGE": message, "SYSLOG_IDENTIFIER": "slurmctld", "_UID": "64030"}
    units = ("slurmctld.service", "session-3.scope")
    found = scan("\n".join(journal(_SYSTEMD_UNIT=unit, **entry) for unit in units))
    assert [(line.at.node, line.origin) for line in found] == [
        ("gpu09", Origin.SCHEDULER),
        ("gpu09", Origin.JOB),
    ]


def test_a_log_file_that_was_sent_on_to_syslog():
    own = "Mar 02 11:00:00 000100 [7F00A6C0] 0x80 -> Entering MASTER state"
    (line,) = scan(f"2026-03-02T10:00:00Z sm1 opensm: {own}")
    assert (line.at.node, line.reason, line.time) == ("sm1", "MASTER", TEN)


def test_every_line_of_a_jobs_log_is_the_jobs():
    assert [line.origin for line in scan(f"kernel: {DOWN}", job=True)] == [Origin.JOB]


@pytest.mark.parametrize("written", ["2026-10-25T00:30:00", "2026-10-25T01:30:00"])
def test_a_new_line_is_new_in_the_hour_that_repeats(written):
    text = f"Oct 25 02:30:00 gpu07 kernel: {DOWN}"
    (line,) = scan(text, now=at(written) + 10, zone=ZoneInfo("Europe/Berlin"))
    assert line.time == at(written)


def test_rsyslogs_repeats_are_counted():
    (line,) = scan(f"Mar  2 10:00:00 gpu07 kernel: message repeated 3 times: [ {DOWN}]")
    assert line.count == 3


def test_json_has_its_six_fields_and_no_control_characters():
    (line,) = scan(f"{DOWN} \a\x1b\x9b" + "x" * 5000)
    said = line.to_json()
    assert list(said.items())[:5] == [
        ("time", None),
        ("node", None),
        ("port", "eth2"),
        ("type", "link_down"),
        ("peer", None),
    ]
    assert said["text"].isprintable()
    assert len(said["text"]) < 1000


@given(st.lists(st.sampled_from([1, 7, 100, 8191, 30_000]), min_size=1, max_size=5))
def test_chunks_of_any_size_give_the_same_lines(sizes):
    long = ("x" * 29_900 + f" {RETRY} ") * 2
    data = f"{DOWN}\r\n{long}\n".encode() + b"".join(AER) + RETRY.encode()
    scanner, stream, found = Scanner(), io.BytesIO(data), []
    while stream.tell() < len(data):
        for size in (*sizes, 5000):
            found += scanner.feed(stream.read(size), NOW)
    assert found + scanner.finish(NOW) == scan(data)
    assert len(scan(data)) == 5


@given(
    st.lists(st.sampled_from([b"mlx5_core", b"mlx5_cor", b"Xid", b"NCCL WARN NET", b" ", b"\0"]))
)
def test_the_word_finder_agrees_with_re(pieces):
    words, block = (b"mlx5_core", b"Xid", b"NCCL WARN NET"), b"".join(pieces)
    expected = [each.start() for each in re.finditer(b"|".join(words), block)]
    assert sorted(set(WordFinder(words).find(block))) == expected


def test_a_flush_between_an_events_lines_makes_no_second_event():
    scanner = Scanner()
    first = b"mlx5_core 0000:3b:00.0: device's health compromised - reached miss count\nmlx5_"
    assert scanner.feed(first, NOW) == []
    assert [line.type for line in scanner.flush()] == [LineType.FIRMWARE_HUNG]
    assert scanner.feed(b"core 0000:3b:00.0: synd 0x1: internal error\n", NOW) == []
    assert scanner.finish(NOW) == []


def test_an_endless_line_takes_little_memory():
    scanner, chunk = Scanner(), b"x" * CHUNK_BYTES
    tracemalloc.start()
    for _ in range(200):
        scanner.feed(chunk, NOW)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * CHUNK_BYTES


def test_a_files_year_comes_from_its_last_change(tmp_path):
    path = tmp_path / "kern.log.2.gz"
    path.write_bytes(gzip.compress(f"Mar  2 10:00:00 gpu07 kernel: {DOWN}".encode()))
    os.utime(path, (0, at("2020-03-09T00:00:00")))
    assert [line.time for line in read_log(path, Scanner(zone=UTC))] == [at("2020-03-02T10:00:00")]


def test_a_log_that_is_cut_short_is_read_with_a_warning(tmp_path):
    (path := tmp_path / "job.gz").write_bytes(gzip.compress(f"{DOWN}\n{DOWN}".encode(), 0)[:-9])
    warnings = []
    assert len(list(read_log(path, Scanner(), warnings.append))) == 1
    assert "cut short" in warnings[0]


def test_a_log_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / "job.out").write_bytes(lzma.compress(DOWN.encode()))
    with pytest.raises(InputError, match=r"job\.out: .*unpack it"):
        list(read_log(tmp_path / "job.out", Scanner()))


@pytest.mark.parametrize(
    ("text", "is_log"),
    [
        ("Mar  2 10:00:00 gpu07 systemd[1]: Started a session.\n", True),
        ("[    0.000000] Linux version 6.8\n", True),
        (journal(MESSAGE="hello"), True),
        ("step 1\nstep 2\ngpu07:41:41 [0] NCCL INFO Init COMPLETE\n", True),
        ("time,node,port\n" + "2026-03-02T10:00:00Z,gpu07,1\n" * 3, False),
        ("time\tnode\tport\n" + "1772445600.0\tgpu07\t1\n" * 3, False),
        ("CA 'mlx5_0'\n\tNumber of ports: 1\n", False),
        ("", False),
    ],
    ids=range(8),
)
def test_a_log_with_no_link_line_is_still_a_log(text, is_log):
    assert recognise(text) == is_log


def site(**row):
    defaults = {"contains": "LOS", "pattern": r"(LOS|LOL) on (?P<port>\S+)", "event": "link_error"}
    return FabricConfig(log_shape=[defaults | row]).log_shape


def test_a_sites_shape_is_anchored_and_keeps_to_its_tag():
    prefix = "Mar  2 10:00:00 leaf1 "
    text = f"{prefix}optd: LOS on e1\n{prefix}optd: no LOS on e2\n{prefix}sshd: LOS on e3\n"
    (line,) = scan(text, site(tag="optd"))
    assert (line.type, line.at, line.time) == ("link_error", Endpoint("leaf1", "e1"), TEN)


def test_a_sites_pattern_needs_no_group_and_can_drop_a_known_line():
    assert len(scan("LOS", site(pattern="LOS"))) == 1
    shapes = site(contains="eth2", pattern=r"mlx5_core \S+ eth2:", event="ignore", origin="kernel")
    assert [line.at.port for line in scan(f"{DOWN}\n{DOWN.replace('h2', 'h3')}", shapes)] == [
        "eth3"
    ]


def test_a_pattern_that_would_backtrack_for_ever_returns():
    shapes = site(contains="aaa", pattern="(a+)+$", origin="job")
    assert scan("a" * 5000 + "!", shapes) == []


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"pattern": "(?P<port>"}, "missing \\)"),
        ({"pattern": "a)(b"}, "not a regular expression"),
        ({"pattern": "(?=a)"}, "RE2"),
        ({"pattern": "(?P<prot>a)"}, "unknown group 'prot'; the groups are node, port"),
        ({"event": "linkdown"}, "link_down"),
    ],
)
def test_a_bad_shape_is_a_config_error(row, problem):
    with pytest.raises(ValidationError, match=problem):
        site(**row)


def flaps(count, port="e1", start=0.0):
    for step in range(count):
        type = LineType.LINK_UP if step % 2 else LineType.LINK_DOWN
        yield LogLine(type, Origin.SWITCH, "", Endpoint("leaf1", port), time=start + step / 10)


@pytest.mark.parametrize("count", [5, 11, 12, 13, 14, 15, 5000, 5001])
def test_a_storm_keeps_its_first_lines_its_counts_and_its_last_state(count):
    lines = list(flaps(count))
    kept = summarise(iter(lines), keep=10)
    assert len(kept) <= 16
    assert (kept[:10], kept[-1]) == (lines[:10], lines[-1])
    assert sum(line.count for line in kept if line.type == "link_down") == (count + 1) // 2
    assert all((line.last_time is None) == (line.count == 1) for line in kept)
    assert [line.time for line in kept] == sorted(line.time for line in kept)


def test_storms_apart_in_time_stay_apart():
    kept = summarise([*flaps(100), *flaps(100, start=3600)], keep=0)
    assert len(kept) == 12
    assert all(line.last_time - line.time < 10 for line in kept if line.count > 1)


def test_a_flood_of_names_is_bounded_and_still_counted():
    kept = summarise((line for n in range(900) for line in flaps(1, f"e{n}")), keep=5, places=20)
    assert len(kept) <= 28
    assert sum(line.count for line in kept) == 900
