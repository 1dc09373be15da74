"""The verdict on a job's own output."""

import json
import random
from collections import Counter

import pytest

from fabwatch.model.log_line import Endpoint, LineType, LogLine, Origin
from fabwatch.report.job_log import digest
from fabwatch.report.job_log.digest import JobLog
from fabwatch.report.job_log.verdict import judge, verdict_lines
from tests.support.job_logs import (
    CUDA_OOM,
    WATCHDOG,
    bootstrap,
    brief,
    cancelled,
    error,
    ip,
    port_event,
    srun,
    verdict_of,
)

T = 1_800_000_000
NAMES = bootstrap(*range(1, 21))
RING = [error(2, 3), error(3, 4), error(3, 2), error(4, 3)]  # h3:mlx5_2 has failed.
ACCUSED = [error(x, 3) for x in (1, 2, 4)]
LATE = [error(x, 1, rail=x % 8, time=T + 40) for x in range(5, 20)]
EXIT, LIMIT = srun(3, "Exited with exit code 1"), cancelled("TIME LIMIT")  # At T + 600.


def accused_at(seconds):
    return [error(x, 3, time=T + seconds) for x in (1, 2, 4)]


RETRIES = {
    "many accuse one": (ACCUSED, "network host high h3"),
    "two accuse one": (ACCUSED[:2], "network host medium h3"),
    "one adapter fails towards many": (
        [error(3, x) for x in (1, 2, 4)],
        "network adapter high h3:mlx5_2",
    ),
    "several adapters are the host": (
        [error(3, x, rail=x) for x in (1, 2, 4)],
        "network host high h3:mlx5_1 h3:mlx5_2 h3:mlx5_4",
    ),
    "a ring": (RING, "network adapter high h3:mlx5_2"),
    "a ring in old lines": (
        [error(2, 3, None), error(3, 4, None), error(3, 2, None)],
        "network host medium h3",
    ),
    "a pair": ([error(2, 3)], "network pair low h2:mlx5_2 h3"),
    "a pair, however often": (
        [error(2, 3), error(3, 2)] * 50,
        "network pair low h2:mlx5_2 h3:mlx5_2",
    ),
    "one adapter towards two of one host": (
        [error(2, 3, roce=True, far_rail=x) for x in (1, 2)],
        "network adapter medium h2:mlx5_2",
    ),
    "a far GID gives the adapter": (
        [error(x, 3, roce=True) for x in (1, 2, 4)],
        "network adapter high h3:2001:db8:3::3",
    ),
    "nothing in common": ([error(x, x + 1) for x in (1, 3, 5, 7)], "network fabric medium"),
    "three accusers, and one answer": (
        [*(error(x, 3) for x in (1, 2, 4)), error(3, 1)],
        "network adapter medium h3:mlx5_2",
    ),
    "every host fails towards the next": (
        [error(x, x % 8 + 1) for x in range(1, 9)],
        "network adapter low h2:mlx5_2",
    ),
    "a cascade first in the file": (
        [error(x, 2) for x in (5, 6)] + RING,
        "network adapter high h3:mlx5_2",
    ),
    "a larger cascade": (
        RING + [error(x, 2) for x in range(5, 20)],
        "network adapter high h3:mlx5_2",
    ),
    "a larger cascade, by time": (
        LATE + [error(x, 3, time=T + x) for x in (1, 2, 4)],
        "network host high h3",
    ),
    "a cascade does not settle a pair": (
        [*LATE, error(1, 2, time=T)],
        "network pair low h1:mlx5_2 h2",
    ),
    "a clock that is behind": (
        [error(5, 2, time=T - 90), error(5, 4, time=T - 90)]
        + [error(a, b, time=T) for a, b in ((2, 3), (4, 3), (3, 2))],
        "network adapter medium h5:mlx5_2",
    ),
    "an exit fails every rail": (
        [error(3, 4, time=T), *(error(x, 3, y, T + 3) for x in (1, 2, 5, 6) for y in range(4))],
        "network pair low h3:mlx5_2 h4",
    ),
    "one cable fails one": (
        [error(3, 4, time=T), *(error(x, 3, time=T + 3) for x in (1, 2, 5, 6))],
        "network adapter high h3:mlx5_2",
    ),
    "every rail at once is the host": (
        [error(3, 4, time=T), *(error(x, 3, y, T) for x in (1, 2, 5) for y in range(4))],
        "network host high h3",
    ),
    "two accuse one on two rails": ([error(1, 3, 0), error(2, 3, 1)], "network host low h3"),
    "flushes blame no one": (
        [error(x, 9, status=5) for x in range(10, 20)] + ACCUSED,
        "network host high h3",
    ),
    "PyTorch's echo is no new reporter": (
        [*RING, "Last error: NCCL WARN" + RING[1].partition("NCCL WARN")[2]],
        "network adapter high h3:mlx5_2",
    ),
}
PORTS = {
    "a port error settles a pair": (
        [port_event(3), error(2, 3)],
        "network adapter high h3:mlx5_2",
    ),
    "so does a flap just before": (
        [
            port_event(3, time=T),
            port_event(3, "port active", time=T + 40),
            error(2, 3, time=T + 31),
        ],
        "network adapter high h3:mlx5_2",
    ),
    "a flap an hour before does not": (
        [
            port_event(3, time=T),
            port_event(3, "port active", time=T + 9),
            error(2, 3, time=T + 3600),
        ],
        "network pair low h2:mlx5_2 h3",
    ),
    "the same port fails again": (
        [
            port_event(3, time=T),
            port_event(3, "port active", time=T + 9),
            port_event(3, time=T + 3570),
            error(2, 3, time=T + 3600),
        ],
        "network adapter high h3:mlx5_2",
    ),
    "another adapter's port error": (
        [port_event(2, rail=7), *RING],
        "network adapter high h3:mlx5_2",
    ),
    "ports of several hosts are a switch": (
        [port_event(2), port_event(3), error(2, 3)],
        "network fabric medium h2:mlx5_2 h3:mlx5_2",
    ),
    "a port that stays down": ([port_event(3), WATCHDOG], "network adapter medium h3:mlx5_2"),
    "a port that came back": ([port_event(3), port_event(3, "port active")], "unknown"),
    "a cut-off node that Slurm gave up on": (
        [port_event(3), *ACCUSED, cancelled()],
        "network adapter high h3:mlx5_2",
    ),
}
OTHERS = {
    **{
        f"status {x} and its retries": ([error(3, 2, status=x), *ACCUSED], "software host high h3")
        for x in (4, 9, 10, 13)
    },
    "an access error in the cascade": (
        [*RING, error(5, 4, status=10)],
        "network adapter high h3:mlx5_2",
    ),
    "the peer ran out of memory": ([*ACCUSED, srun(3, "Out Of Memory")], "software host high h3"),
    "the peer crashed": ([srun(3, "Segmentation fault"), *ACCUSED], "software host high h3"),
    "a crash in the teardown": (
        [*RING, srun(3, "Segmentation fault")],
        "network adapter high h3:mlx5_2",
    ),
    "the launcher killed the rest": ([*ACCUSED, srun(3, "Killed")], "network host high h3"),
    "some rank ran out of memory": ([CUDA_OOM, *ACCUSED], "software medium"),
    "but the accused was alive": ([CUDA_OOM, *RING], "network adapter high h3:mlx5_2"),
    "NVLink is a link": (
        ["CUDA error: uncorrectable NVLink error detected"],
        "network host medium",
    ),
    "the batch host is not the failed one": ([cancelled()], "node_failure medium"),
    "the accused is": ([*ACCUSED, cancelled()], "node_failure host medium h3"),
    "srun names it": (
        [cancelled(), "srun: error: Node failure on h3"],
        "node_failure host high h3",
    ),
    "the peer had exited": ([EXIT, *ACCUSED], "software host medium h3"),
    "it exited afterwards": ([*ACCUSED, EXIT], "network host high h3"),
    "it exited of its own retry error": ([EXIT, *RING], "network adapter high h3:mlx5_2"),
    "it exited in an earlier step": ([EXIT, *NAMES, *ACCUSED], "network host high h3"),
    "another host had exited": ([srun(9, "Aborted"), *ACCUSED], "network host high h3"),
    "an exit alone clears no link": ([EXIT], "unknown"),
    "its watchdog ended the peer": ([WATCHDOG, srun(3, "Aborted"), *ACCUSED], "unknown"),
    "errors after a cancellation": ([LIMIT, *accused_at(620)], "unknown"),
    "undated ones": ([cancelled("PREEMPTION"), error(3, 2, status=10), *ACCUSED], "unknown"),
    "errors before it, printed late": ([LIMIT, *accused_at(300)], "network host high h3"),
    "errors on both sides": (
        [error(1, 3, time=T + 599), LIMIT, *accused_at(601)],
        "network host high h3",
    ),
    "errors of the next run": ([LIMIT, *accused_at(4000)], "network host high h3"),
    "undated errors of the next run": ([LIMIT, *ACCUSED, *NAMES, *ACCUSED], "network host high h3"),
    "a crash after a timeout": ([WATCHDOG, srun(3, "Segmentation fault")], "unknown"),
}
CASES = RETRIES | PORTS | OTHERS


@pytest.mark.parametrize(("lines", "expected"), CASES.values(), ids=CASES)
def test_the_verdict(lines, expected):
    assert brief(verdict_of(NAMES + lines)) == expected


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (ACCUSED, f"network host high {ip(3)}"),
        (RING, "network adapter medium h3:mlx5_2"),
        ([error(1, 2), error(2, 1)], f"network pair low h1:mlx5_2 {ip(2)}"),
        (ACCUSED + [error(x, 1) for x in range(5, 20)], f"network host medium {ip(3)}"),
        ([error(x, x + 1) for x in (1, 3, 5, 7)], "network fabric low"),
        ([*ACCUSED, srun(3, "Out Of Memory")], "software host medium h3"),
        ([port_event(3), *ACCUSED], "network adapter medium h3:mlx5_2"),
        (
            [error(2, 3, roce=True), error(4, 3, roce=True), error(3, 2, roce=True, status=5)],
            "network adapter medium h3:mlx5_2",
        ),
    ],
)
def test_the_verdict_when_no_line_gives_the_hosts_addresses(lines, expected):
    assert brief(verdict_of(lines)) == expected


def test_an_address_is_named_by_the_log_then_by_the_book_or_else_shown_with_a_hint():
    def book(end):
        return end._replace(node="other") if end.ip == ip(3) and not end.node else end

    assert brief(verdict_of(ACCUSED, names=book)) == "network host high other"
    assert brief(verdict_of(ACCUSED, NAMES, names=book)) == "network host high h3"
    verdict = verdict_of([NAMES[2], NAMES[2].replace("h3", "h9"), *ACCUSED])
    assert verdict["unnamed"] == [ip(3)]
    assert "NCCL_DEBUG=INFO" in verdict["action"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nccl-not-a-link-fault", "software host high node002"),
        ("nccl-with-hca", "network pair low node002:mlx5_10 192.0.2.22"),
        ("ucx-retry-exceeded", "network adapter medium LID 19352"),
        ("ucx-async-event", "unknown"),
        ("slurm-node-fail", "node_failure host high node002"),
    ],
)
def test_real_logs(samples, name, expected):
    assert brief(verdict_of((samples / f"logs/{name}.log").read_text().splitlines())) == expected


def test_the_order_of_files_is_no_evidence():
    files = [[error(1, 3), error(2, 3)], [error(5, 7), error(6, 7)]]
    assert brief(verdict_of(*files)) == brief(verdict_of(*files[::-1])) == "network fabric low"


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ([port_event(3), port_event(3, "port active")], "no transfer that failed"),
        ([WATCHDOG, srun(3, "Aborted"), *ACCUSED], "h3 died (Aborted)"),
        ([WATCHDOG, srun(3, "Killed")], "watchdog"),
        ([error(1, 2, status=5)], "only flush errors"),
        ([cancelled("TIME LIMIT")], "time limit"),
    ],
)
def test_a_log_without_evidence_cannot_tell_and_says_why(lines, reason):
    verdict = verdict_of(lines)
    assert brief(verdict) == "unknown"
    assert verdict["summary"].startswith("Cannot tell")
    assert reason in verdict["summary"]
    assert "NCCL_DEBUG" in verdict["action"]


@pytest.mark.parametrize(
    ("line", "is_death"),
    [
        (f"[rank3]: {CUDA_OOM}", True),
        (f"ERROR 01-15 08:00:00 [core.py:12] {CUDA_OOM}", True),
        (json.dumps({"log": CUDA_OOM}), True),
        ("  what():  CUDA error: an illegal memory access was encountered", True),
        (
            "[rank3]:[E x.cpp:9] watchdog thread terminated with exception: CUDA error: unknown",
            True,
        ),
        ("h3:7:9 [0] enqueue.cc:115 NCCL WARN Cuda failure 'out of memory'", True),
        (f" 45%|####  | 9/20 {srun(3, 'Bus error')}", True),
        ("prompt: why does CUDA out of memory happen?", False),
        ("CUDA out of memory is a common problem", False),
        ("answer: a CUDA error: that is hard to debug", False),
        (f"sample: '{CUDA_OOM}'", False),
        (json.dumps({"sample": srun(3, "Bus error")}), False),
    ],
)
def test_a_death_needs_its_real_shape(line, is_death):
    assert verdict_of([line])["verdict"] == ("software" if is_death else "unknown")


@pytest.mark.parametrize(
    ("rails", "expected"),
    [((0, 1, 2, 3), "network pair low"), ((0, 0, 0, 0), "network adapter high h1:mlx5_0")],
)
def test_unnamed_lids_on_different_rails_may_be_one_host(rails, expected):
    start = "[h1:7:0:7] ib_mlx5_log.c:143 "
    lines = [
        f"{start} Transport retry count exceeded on mlx5_{rail}:1/IB (synd 0x15 vend 0x81)\n"
        f"{start} DCI QP 0x1 wqe[4]: SEND s-e [rqpn 0x3 rlid {lid}]"
        for lid, rail in enumerate(rails, 70)
    ]
    assert brief(verdict_of(lines)).startswith(expected)


def test_a_storm_of_flushes_is_counted_and_hides_nothing():
    flush = error(5, 6, status=5)
    accused = [error(x, 3, roce=True) for x in (1, 2, 4)]
    glued = [f"{flush} {accused[0]}", f"{accused[1]} {flush}"]
    storm = [*[flush] * 3000, *glued, error(3, 2, status=5, roce=True), accused[2], flush]
    verdict = verdict_of(storm)
    assert brief(verdict) == "network adapter high h3:mlx5_2"
    assert verdict["counts"] == {"flush_error": 3004, "retry_exceeded": 3}


def retry(host, peer, time=None, text=""):
    at = Endpoint(host, "mlx5_0")
    return LogLine(LineType.RETRY_EXCEEDED, Origin.JOB, text, at, Endpoint(ip=peer), time)


def test_hostile_names_stay_short_plain_text():
    log, name = JobLog(), "[red]\x1b[2J\u202e" + "x" * 10**5
    log.add([retry(name, f"{name}{x}", text=name) for x in range(3)])
    text = json.dumps([judge(log), verdict_lines(judge(log))], ensure_ascii=False)
    assert text.isprintable()
    assert "\\u001b" not in text
    assert len(text) < 5000


def test_a_storm_is_bounded_and_keeps_the_earliest_wherever_they_are(monkeypatch):
    monkeypatch.setattr(digest, "_MAX_KEPT", 100)
    log = JobLog()
    storm = [retry(f"h{x}", ip(x + 1), T + 60 + x % 7) for x in range(10, 2000)]
    log.add([*storm[:900], *(retry("h3", ip(x), T) for x in (1, 2, 4)), *storm[900:]])
    assert len(log.events()) <= 100
    assert brief(judge(log)) == "network adapter high h3:mlx5_0"
    assert judge(log)["counts"] == {"retry_exceeded": 1993}


def failing_job(rng):
    """Fail one adapter. Each rank reports a peer or more, and its exit then fails its own peers."""
    hosts = rng.sample(range(1, 200), rng.randint(2, 24))
    links = set()
    shape = rng.choice(["ring", "tree", "both"])
    for place, host in enumerate(hosts):
        links |= {(host, hosts[place - 1])} if shape != "tree" else set()
        links |= {(host, hosts[(place - 1) // 2])} if shape != "ring" and place else set()
    peers = {x: sorted({b if a == x else a for a, b in links if x in (a, b)}) for x in hosts}
    bad, rail = rng.choice(hosts), rng.randrange(8)
    form = rng.choice(["old", "hca", "roce"])
    is_dated, skew = rng.random() < 0.5, rng.choice([0, 0, 2, 60])
    offsets = {x: rng.uniform(-skew, skew) for x in hosts}

    def line(host, peer, rail, wave, status=12):
        time = T + 32 * wave + rng.uniform(0, 3) + offsets[host] if is_dated else None
        return error(host, peer, None if form == "old" else rail, time, status, form == "roce")

    first = [x for peer in peers[bad] for x in ((bad, peer), (peer, bad))]
    first = rng.sample(first, rng.randint(1, len(first)))
    lines, dead = [line(*x, rail, 0) for x in first], {host for host, _ in first}
    for wave in range(1, rng.randint(1, 6)):
        alive = [x for x in hosts if x not in dead and x != bad]
        failed = [(x, y) for x in alive for y in peers[x] if y in dead and rng.random() < 0.8]
        for pair in failed:
            lines += [line(*pair, rng.randrange(8), wave, x) for x in (12, 5, 5)]
        dead |= {host for host, _ in failed}
    lines += bootstrap(*hosts) * (rng.random() < 0.7)
    rng.shuffle(lines)
    files = rng.choice([1, 1, 4])
    return [lines[x::files] for x in range(files)], bad, rail


def outcomes(seeds):
    for seed in seeds:
        files, bad, rail = failing_job(random.Random(seed))
        verdict = verdict_of(*files)
        own = (f"h{bad}", ip(bad))
        right = [x for x in verdict["suspects"] if x["node"] in own or x["address"] in own]
        is_right = bool(right) and all(x["port"] in (None, f"mlx5_{rail}") for x in right)
        yield seed, verdict["scope"], verdict["confidence"], is_right


@pytest.mark.slow
def test_it_never_names_a_wrong_end_with_high_confidence():
    results = list(outcomes(range(400)))
    assert [x[0] for x in results if x[2] == "high" and not x[3]] == []
    assert Counter(x[2] for x in results)["high"] > 70
    medium = Counter(x[3] for x in results if x[2] == "medium")
    assert medium[False] < medium.total() / 10
