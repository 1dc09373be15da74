"""`job --log`: a job's own output, joined with what the daemon saw."""

import gzip
import json
import time
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from fabwatch.cli.app import build_app
from fabwatch.model.address_table import parse_ip
from fabwatch.model.job import Outcome
from fabwatch.model.topology import HostEntry, HostsTable
from fabwatch.web.routes import description
from tests.support.job_logs import CUDA_OOM, WATCHDOG, bootstrap, cancelled, error, ip, port_event
from tests.support.openapi import check_answer
from tests.support.rig import HALF, START, Rig, job
from tests.support.stage import Stage

JOB = job("42", start=START, nodes=("h1", "h2", "h3", "h4"))
FAILED = START + 660
PAIR = [error(1, 2, time=FAILED)]
RING = [error(a, b, time=FAILED) for a, b in ((1, 2), (2, 3), (2, 1))]
MEMORY = [error(1, 2, time=FAILED, status=4)]
LINK = ["h2:mlx5_2", "l2:2"]


@pytest.fixture(autouse=True)
def _utc(monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def bounce(link):
    return lambda rig: rig.bounce(link)


def silence(rig):
    rig.silent = set(rig.peer)
    rig.minutes(6)


@pytest.fixture
def ask(tmp_path):
    def ask(lines, fault=None, name="42", outcome=Outcome.FAILED, as_json=True):
        (path := tmp_path / "out.gz").write_bytes(
            gzip.compress("\n".join([*bootstrap(1, 2, 3, 4), *lines]).encode())
        )
        rig = Rig(hosts=6, pods=2, jobs=(JOB,)).minutes(10)
        with Stage(tmp_path, rig.snapshot) as stage:
            if fault:
                fault(rig)
            for minute in range(6):
                stage.store(rig.step().snapshot, rig.events)
                if not minute:
                    rig.jobs = (replace(JOB, end=rig.now + 1, outcome=outcome),)
            stage.published.update(rig.snapshot)
            arguments = ["job", name, "--log", str(path), "--url", stage.url, *["--json"] * as_json]
            done = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
        return json.loads(done.stdout) if as_json else done.stdout

    return ask


def brief(answer):
    ports = [f"{x['node']}:{x['port']}" for x in answer["ports"]]
    return answer["verdict"], answer["effect"], answer["job_log"]["match"], ports


KILLED, CLEAR = ("network", "killed"), ("no_evidence", None)
CASES = {
    "they agree": (RING, bounce(LINK[0]), (*KILLED, "agrees", LINK), "incident #1"),
    "the daemon settles a pair": (PAIR, bounce(LINK[0]), (*KILLED, "agrees", LINK), "agrees"),
    "clean counters are no all clear": (RING, None, (*KILLED, "log_only", LINK), "saw nothing"),
    "nor do they settle a pair": (PAIR, None, (*KILLED, "log_only", []), "cannot tell which"),
    "it was blind": (RING, silence, (*KILLED, "blind", LINK), "was blind"),
    "they differ": (
        RING,
        bounce("h4:mlx5_0"),
        (*KILLED, "differs", LINK),
        "h4:mlx5_0",
    ),
    "a pair may be about the path": (
        PAIR,
        bounce("l2:51"),
        (*KILLED, "agrees", ["l2:51", "s1:3"]),
        "fit",
    ),
    "the log picks one of two bounces": (
        RING,
        lambda rig: [rig.bounce(x) for x in ("h1:mlx5_0", LINK[0], "h4:mlx5_1")],
        (*KILLED, "agrees", LINK),
        "agrees",
    ),
    "a memory error": (MEMORY, None, (*CLEAR, "agrees", []), "Not a network fault"),
    "and a bounce elsewhere": (MEMORY, bounce("h4:mlx5_0"), (*CLEAR, "differs", []), "h4:mlx5_0"),
    "and a slow link": (
        MEMORY,
        lambda rig: rig.set_link(LINK[0], **HALF) or rig.minutes(4),
        ("network", "slowed", "log_only", LINK),
        "Not a network fault",
    ),
    "a doubtful crash clears no link": (
        [CUDA_OOM, WATCHDOG],
        bounce(LINK[0]),
        (*KILLED, "differs", LINK),
        "out of memory",
    ),
    "a bare timeout": ([WATCHDOG], None, (*CLEAR, "no_evidence", []), "Cannot tell from the log"),
    "other hosts": ([error(5, 6)], None, (*CLEAR, "other_hosts", []), "h5"),
    "another time": ([error(1, 2, time=START - 7200)], None, (*CLEAR, "other_time", []), "TZ"),
    "another job": ([*RING, cancelled("TIME LIMIT", 7)], None, (*CLEAR, "other_job", []), "job 7"),
    "its own number outweighs a time zone": (
        [error(1, 2, time=START - 7200), cancelled("TIME LIMIT")],
        bounce(LINK[0]),
        (*KILLED, "agrees", LINK),
        "agrees",
    ),
}


@pytest.mark.parametrize(("lines", "fault", "expected", "said"), CASES.values(), ids=CASES)
def test_the_verdict_in_the_light_of_the_log(ask, lines, fault, expected, said):
    answer = ask(lines, fault)
    assert brief(answer) == expected
    assert said in answer["summary"]
    assert answer["runs"][0]["summary"] == answer["summary"]


@pytest.mark.parametrize(
    ("lines", "fault", "expected"),
    [
        (PAIR, bounce(LINK[0]), (*KILLED, "agrees", LINK)),
        ([error(1, 2, time=START - 86400)], bounce(LINK[0]), (*KILLED, "blind", [])),
        (MEMORY, None, (*CLEAR, "blind", [])),
        ([WATCHDOG], None, ("blind", None, "no_evidence", [])),
    ],
)
def test_a_job_that_the_daemon_never_saw(ask, lines, fault, expected):
    assert brief(ask(lines, fault, "77")) == expected


def test_the_daemon_names_the_addresses_that_the_log_does_not(ask):
    def name(rig):
        rig.inputs["hosts"] = hosts = HostsTable()
        hosts.addresses[parse_ip(ip(9))] = HostEntry("h2", "mlx5_2")

    answer = ask([error(x, 9) for x in (1, 3, 4)], name)
    assert answer["job_log"]["suspects"] == [{"node": "h2", "port": None, "address": None}]


def test_it_cites_the_last_down_before_the_errors(ask):
    def flap(rig):
        step = rig.step
        rig.step = lambda: step(each=lambda: rig.bounce(LINK[0]))

    assert "at 2027-01-15 08:11 UTC" in ask(RING, flap)["summary"]


@pytest.mark.parametrize("time", [FAILED, None])
@pytest.mark.parametrize("rail", [1, 2])
def test_it_says_if_the_bounce_was_on_another_rail(ask, rail, time):
    summary = ask([error(x, 2, time=time) for x in (1, 3, 4)], bounce(f"h2:mlx5_{rail}"))["summary"]
    assert ("errors are on mlx5_2, not mlx5_1" in summary) == (rail == 1)


def test_a_job_that_completed_was_not_killed(ask):
    assert brief(ask([port_event(2)], outcome=Outcome.COMPLETED))[:2] == CLEAR
    assert brief(ask(RING, outcome=Outcome.COMPLETED))[:2] == ("network", None)


def test_the_text_gives_both_and_keeps_markup_as_text(ask):
    text = ask([f"{x} [red]\x1b[2J\u202e" for x in RING], bounce(LINK[0]), as_json=False)
    assert text.startswith("job 42: The network probably killed it: h2:mlx5_2")
    assert "point at h2:mlx5_2" in text
    assert "[red]" in text
    assert text.replace("\n", "").isprintable()


def test_thousands_of_addresses_are_asked_for_in_requests_that_fit(ask):
    assert (
        ask([error(x, x + 1, roce=True) for x in range(10, 600)])["job_log"]["verdict"] == "network"
    )


def test_the_routes_fit_their_description_and_refuse_too_much(tmp_path):
    rig = Rig().step()
    rig.bounce(LINK[0])
    with Stage(tmp_path, rig.step(3).snapshot) as stage:
        for path in ("names", "link-events"):
            status, answer = stage.ask(path, end="H2.cluster,mlx5_2")
            assert "h2" in str(answer)
            check_answer(description("1"), "get", f"/api/v1/{path}", status, answer)
            assert stage.ask(path, end=",,,,x")[0] == stage.ask(path, end="x" * 501)[0] == 400
        assert stage.ask("link-events", end="h2", until="nan")[0] == 400


def test_without_a_daemon_it_points_to_analyze(tmp_path):
    with Stage(tmp_path, Rig().step().snapshot) as stage:
        stage.stop()
        done = CliRunner().invoke(build_app(), ["job", "42", "--log", __file__, "--url", stage.url])
    assert "fabwatch analyze" in str(done.exception)
