"""What `fabwatch job` and `fabwatch check` conclude."""

from dataclasses import replace

import pytest

from fabwatch.model.job import Outcome
from fabwatch.util.errors import NotFoundError
from fabwatch.web import answers, fitness, published
from tests.support.processes import get
from tests.support.rig import HALF, START, Rig, job
from tests.support.stage import Stage

LINK = "h1:mlx5_0"
JOB = job("42", start=START, title="train", alias="40_2")


def end(rig, outcome, *others):
    rig.jobs = (replace(JOB, end=rig.now + 1, outcome=outcome), *others)
    return rig.step(2)


def verdict(rig, name="42"):
    answer = answers.job(rig.snapshot, name)
    return (
        answer["verdict"],
        answer["effect"],
        [f"{x['node']}:{x['port']}" for x in answer["ports"]],
    )


def events(rig):
    runs = answers.job(rig.snapshot, "42")["runs"]
    return [sorted(event["kind"] for event in run["events"]) for run in runs]


def test_a_job_that_fails_after_a_bounce_was_killed_and_is_known_a_day_later():
    rig = Rig(jobs=(JOB,)).minutes(10)
    rig.bounce(LINK)
    end(rig.step(), Outcome.FAILED).minutes(30).jobs = ()
    rig.interval = 3600
    for name in ("42", "40_2", "train"):
        assert verdict(rig.step(9), name) == ("network", "killed", [LINK, "l0:1"])
    assert events(rig) == [["bounce", "flap"]]


@pytest.mark.parametrize("outcome", [Outcome.COMPLETED, Outcome.STOPPED])
def test_a_job_that_ends_well_or_is_cancelled_was_not_killed_and_pages_no_one(outcome):
    rig = Rig(jobs=(JOB,)).minutes(10)
    rig.bounce(LINK)
    assert verdict(end(rig.step(), outcome).minutes(5)) == ("no_evidence", None, [])
    assert events(rig) == [["bounce", "flap"]]
    assert rig.pages == []


def test_a_job_that_hangs_on_a_dead_link_until_it_is_cancelled_was_killed():
    rig = Rig(jobs=(JOB,)).minutes(10)
    rig.down(LINK)
    assert verdict(end(rig.minutes(11), Outcome.STOPPED))[:2] == ("network", "killed")


def test_a_job_keeps_every_stored_run_however_many_share_its_name(tmp_path):
    rig = Rig(jobs=(JOB,)).step(2)
    (run,) = end(rig, Outcome.COMPLETED).snapshot.jobs
    jobs = [replace(JOB, start=START - x) for x in range(1, 151)]
    jobs += [replace(JOB, name=f"other{x}", title="42", start=START + x) for x in range(150)]
    empty = Rig().step().snapshot
    with Stage(tmp_path, empty) as stage:
        stage.store(replace(empty, jobs=tuple(replace(run, job=each) for each in jobs)), [])
        for name in ("42", "train"):
            _, answer = stage.ask(f"jobs/{name}")
            assert (answer["job"], len(answer["runs"])) == ("42", 150)
        assert stage.ask("views/search", q="42")[1]["totals"]["job"] == 151


def test_a_requeued_job_has_a_verdict_for_each_run():
    rig = Rig(jobs=(JOB,)).minutes(10)
    rig.bounce(LINK)
    again = replace(JOB, start=rig.now + 200, nodes=("h3", "h4"))
    answer = answers.job(end(rig.step(), Outcome.REQUEUED, again).minutes(40).snapshot, "42")
    assert [(x["verdict"], x["running"]) for x in answer["runs"]] == [
        ("network", False),
        ("no_evidence", True),
    ]
    assert answer["effect"] == "killed"


def test_a_slow_link_slowed_it():
    rig = Rig(jobs=(JOB,)).step()
    rig.set_link(LINK, **HALF)
    assert verdict(rig.minutes(10)) == ("network", "slowed", [LINK, "l0:1"])


def test_a_bounce_elsewhere_or_long_before_is_no_evidence():
    rig = Rig(jobs=(JOB,)).step()
    rig.bounce(LINK)
    rig.minutes(30).bounce("h4:mlx5_0")
    assert verdict(end(rig.step(), Outcome.FAILED)) == ("no_evidence", None, [])
    assert events(rig) == [["bounce", "flap"]]


@pytest.mark.parametrize(("silent", "blame"), [({LINK}, "no_evidence"), ({LINK, "l0:1"}, "blind")])
def test_it_is_blind_only_when_neither_end_of_a_link_answers(silent, blame):
    rig = Rig(jobs=(JOB,)).minutes(100)
    rig.silent = silent
    assert verdict(end(rig.minutes(6), Outcome.FAILED))[0] == blame


@pytest.mark.parametrize("changes", [{"nodes": ("h1", "ghost")}, {"start": 1, "end": START - 9}])
def test_it_is_blind_to_an_unmatched_host_and_to_the_past(changes):
    assert verdict(Rig(jobs=(replace(JOB, **changes),)).step(3))[0] == "blind"


def test_an_unknown_job_is_not_found():
    with pytest.raises(NotFoundError, match="no scheduler is configured"):
        answers.job(Rig().step().snapshot, "42")


def test_check_tells_fine_warning_critical_and_unknown_apart():
    rig = Rig(hosts=6, jobs=(job(nodes=("h1", "h6")),)).step()
    rig.set_link(LINK, **HALF)
    rig.bounce("h2:mlx5_1", times=2)
    rig.bounce("h3:mlx5_2")
    rig.silent = set(rig.ends("h4:mlx5_3"))
    hosts = fitness.check(rig.minutes(5).snapshot, ["h[1-4]", "H5.cluster", "ghost"])["hosts"]
    statuses = [host["status"] for host in hosts]
    assert statuses == ["critical", "warning", "ok", "unknown", "ok", "unknown"]


def checked(rig):
    (host,) = fitness.check(rig.snapshot, ["h1"])["hosts"]
    return host["status"], host["summary"]


def test_check_does_not_wait_for_a_down_link_to_be_confirmed():
    rig = Rig(interval=10).step()
    rig.down(LINK)
    assert checked(rig.step(2)) == ("warning", f"{LINK} ↔ l0:1 is down")
    rig.up(LINK)
    assert checked(rig.step(2))[0] == "ok"


@pytest.mark.parametrize(("fault", "said"), [({"up": 0}, "is down"), (HALF, "200 of 400 Gb/s")])
def test_check_believes_the_link_and_not_the_word_that_it_was_repaired(fault, said):
    rig = Rig(interval=10).step()
    rig.set_link(LINK, **fault)
    status, summary = checked(rig.minutes(6).tell("repaired").step(2))
    assert rig.open == []
    assert status == "warning"
    assert summary.endswith(said)
    rig.set_link(LINK, up=1, lanes=4, speed_gbps=400)
    assert checked(rig.step(2))[0] == "ok"


def test_check_says_when_a_fault_has_stopped():
    rig = Rig().step()
    rig.set_link(LINK, **HALF)
    rig.step(3).set_link(LINK, lanes=4, speed_gbps=400)
    assert "(cleared at" in checked(rig.step(2))[1]


def test_a_daemon_that_has_not_stepped_gives_no_empty_list_of_incidents(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "_FIRST_STEP_TIMEOUT", 0.01)
    monkeypatch.setattr(published.Published, "update", lambda *_: None)
    with Stage(tmp_path, Rig().step().snapshot) as stage:
        routes = "incidents", "impact", "views/overview", "views/jobs", "views/map", "jobs/1"
        assert [stage.ask(route)[0] for route in routes] == [503] * 6
        assert get(f"{stage.url}/metrics")[0] == 503
