"""A job's verdict is a function of what happened on its own links."""

import random
from dataclasses import replace

import numpy as np
import pytest

from fabwatch.engine.engine import Engine
from fabwatch.engine.step import Detector
from fabwatch.model.controls import Remark, Silence
from fabwatch.model.job import Outcome
from fabwatch.model.snapshot import Inputs
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wording import brief_cost_text, cost_text
from tests.store import format_1
from tests.support.rig import HALF, START, Rig, job, names

LINK = "h1:mlx5_0"
KILLED, SLOWED = ("network", "killed"), ("network", "slowed")
CLEARED, UNKNOWN = ("no_evidence", None), ("blind", None)


def pairs(count):
    """Jobs "0", "1"... on hosts h1 and h2, h3 and h4..."""
    hosts = ((f"h{2 * x + 1}", f"h{2 * x + 2}") for x in range(count))
    return tuple(job(str(x), each, 16, start=START) for x, each in enumerate(hosts))


def in_one_rack(rig):
    nodes = tuple(x._replace(rack="r1" if x.name[0] == "h" else None) for x in rig.plan.nodes)
    rig.plan = replace(rig.plan, nodes=nodes)


def end(rig, name, outcome=Outcome.FAILED, at=None):
    ended = {"end": at or rig.now + 1, "outcome": outcome}
    rig.jobs = tuple(replace(x, **ended) if x.name == name else x for x in rig.jobs)
    return rig


def run_of(rig, name="0"):
    return next(each for each in rig.snapshot.jobs if each.job.name == name)


def told(rig, name="0"):
    verdict = run_of(rig, name).verdict
    return (verdict.blame, verdict.effect), names(verdict.culprit.ports if verdict.culprit else ())


@pytest.mark.slow
def test_jobs_that_one_racks_fault_killed_each_name_their_own_link():
    rig = Rig(hosts=8, interval=3, jobs=pairs(4), link_down={"after": "10s"})
    in_one_rack(rig)
    links = ["h2:mlx5_1", "h4:mlx5_2", "h6:mlx5_3", "h8:mlx5_0"]
    rig.step(3)
    for link in links:
        rig.down(link)
    end(end(rig.step(13), "0"), "1")
    end(rig.step(10), "2").step(13)
    assert [x.lead.subject.type for x in rig.snapshot.incidents] == ["rack"]
    for link in links:
        rig.up(link)
    for _ in range(2):
        rig.step(3)
        for name, link, verdict in zip("0123", links, [*[KILLED] * 3, SLOWED], strict=True):
            story = run_of(rig, name).timeline_json()
            assert told(rig, name) == (verdict, set(rig.ends(link)))
            assert story["incident"] == rig.incident.id
            assert link in story["summary"]
            ports = {f"{x['node']}:{x['port']}" for y in story["events"] for x in y["ports"]}
            assert ports == set(rig.ends(link))
        rig.restart()


@pytest.mark.parametrize("after", ["1s", "10s", "5m", "1h"])
@pytest.mark.parametrize("steps", [2, 11])
def test_a_job_that_fails_on_a_dead_link_was_killed_and_is_charged_one_abort(after, steps):
    rig = Rig(interval=3, jobs=(job("0", gpus=16),), link_down={"after": after}).step(3)
    rig.down(LINK)
    end(rig.step(steps), "0").step(20)
    assert told(rig) == (KILLED, set(rig.ends(LINK)))
    assert run_of(rig).cost.gpu_hours_lost.expected == pytest.approx(16 * 1500 / 3600)


@pytest.mark.parametrize("told_first", [False, True])
@pytest.mark.parametrize(
    ("outcome", "early", "verdict"),
    [
        (Outcome.FAILED, 0.5, KILLED),
        (Outcome.REQUEUED, 0.5, KILLED),
        (Outcome.FAILED, 1.5, CLEARED),
        (Outcome.FAILED, 0.25, CLEARED),  # Not a whole second, so not rounded.
        (Outcome.COMPLETED, 0.5, CLEARED),
    ],
)
def test_an_end_that_the_scheduler_rounds_down_does_not_clear_a_killed_job(
    outcome, early, verdict, told_first
):
    rig = Rig(jobs=(job("0", gpus=16),))
    rig.now += 0.5
    ended = rig.step(3).now - early  # Before the last sample that found the link up.
    rig.bounce(LINK)
    end(rig.step(0 if told_first else 1), "0", outcome, ended).step(20)
    assert told(rig)[0] == verdict
    hours = 16 * 1500 / 3600 * (verdict == KILLED)
    assert run_of(rig).cost.gpu_hours_lost.expected == pytest.approx(hours, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("minutes", [17, 30])
@pytest.mark.parametrize("late", [0, 1, 9])
def test_a_job_that_fails_as_a_long_gap_in_its_readings_begins_is_not_cleared(late, minutes):
    rig = Rig(interval=10, jobs=(job("0", gpus=16),))
    rig.now += 0.5
    rig.step(3).silent = set(rig.ends(LINK))
    rig.bounce(LINK)
    end(rig, "0", at=rig.now - 0.5 + late).minutes(minutes).silent = set()
    (run,) = (*rig.step(3).snapshot.finished_jobs, *rig.snapshot.jobs)
    assert run.verdict.blame == "blind"


@pytest.mark.parametrize(("ends", "aborts"), [(-2, 0), (15, 1)])
def test_a_reboot_is_judged_by_a_list_of_jobs_that_is_newer_than_it(ends, aborts):
    rig = Rig(interval=10, jobs=(job("0", gpus=16),)).step(3)
    asked = rig.now - 5
    rig.power_off("h1")
    for _ in range(2):
        rig.inputs["jobs_age"] = rig.now + 10 - asked
        rig.step().restart()
    rig.inputs["jobs_age"] = 0
    end(rig, "0", at=asked + 5 + ends).step(3)
    assert [kind for _, kind in rig.pages] == ["node_down"] * aborts
    lost = rig.snapshot.impact.cost.gpu_hours_lost.expected
    assert lost == pytest.approx(aborts * 16 * 1500 / 3600, abs=0.1)


@pytest.mark.parametrize("returns", [2, None])
def test_a_scheduler_that_is_seldom_asked_does_not_hide_a_crash(returns):
    rig = Rig(interval=10, jobs=(job("0", gpus=16),)).step(3)
    asked = rig.now - 5
    rig.power_off("h1")
    for number in range(6):
        if number == returns:
            rig.power_on("h1")
        rig.inputs["jobs_age"] = rig.now + 10 - asked
        rig.step()
    assert [kind for _, kind in rig.pages] == ["node_down"]
    assert told(rig)[0] != CLEARED


def story(seed):
    """A script of (second, action) for six jobs, and the verdicts that it calls for."""
    draw, script, expected = random.Random(seed), [], {}
    together = draw.randrange(60, 120)
    for number in range(6):
        name, link = str(number), f"h{2 * number + draw.choice((1, 2))}:mlx5_{draw.randrange(2)}"
        at = draw.choice((together, together, draw.randrange(60, 120)))
        fault = draw.choice(("dies", "dies", "init", "bounces", "slows", None))
        outcome = draw.choice((Outcome.FAILED, Outcome.FAILED, Outcome.REQUEUED, None))
        if fault == "slows":
            script.append((at, lambda rig, x=link: rig.set_link(x, **HALF)))
        elif fault == "bounces":
            script.append((at, lambda rig, x=link: rig.bounce(x)))
        elif fault:
            gauge = {"dies": "up", "init": "active"}[fault]
            script += [
                (at, lambda rig, x=link: rig.bounce(x)),
                (at, lambda rig, x=link, y=gauge: rig.set_link(x, **{y: 0})),
                (
                    at + draw.randrange(100, 200),
                    lambda rig, x=link: rig.set_link(x, up=1, active=1),
                ),
            ]
        if outcome:
            ends = 400 if fault == "slows" else at + draw.randrange(5, 90)
            script.append((ends, lambda rig, x=name, y=outcome, z=ends: end(rig, x, y, START + z)))
        verdict = KILLED if outcome and fault != "slows" else SLOWED
        if not fault or (fault == "bounces" and not outcome):
            verdict, link = CLEARED, None
        expected[name] = verdict, link
    return sorted(script, key=lambda each: each[0]), expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(8), 41, 68])
def test_merging_restarts_thresholds_and_intervals_change_no_verdict(seed):
    script, expected = story(seed)
    draw = random.Random(-seed)
    settings = {
        "link_down": {"after": draw.choice(("5s", "20s", "1m", "5m"))},
        "flap": {"settle": draw.choice(("1s", "10s")), "half_life": draw.choice(("10s", "1h"))},
        "degraded": {"samples": draw.choice((1, 2, 4))},
        "incident": {
            "clear_after": draw.choice((0, "5m")),
            "reopen_within": draw.choice((1, "1d")),
        },
        "shared": {"links": draw.choice((2, 3, 99))},
    }
    rig = Rig(hosts=12, interval=draw.choice((5, 10, 30)), jobs=pairs(6), **settings)
    in_one_rack(rig)
    for name in rig.peer:
        rig.set(name, active=1)
    while rig.now < START + 480:
        while script and START + script[0][0] <= rig.now + rig.interval:
            script.pop(0)[1](rig)
        rig.step()
        if draw.random() < 0.08:
            rig.restart()
            if draw.random() < 0.5:  # No source has answered by the daemon's first step.
                rig.now += 2 * rig.interval
                rig.snapshot, _ = rig.engine.step(rig.now, [], Inputs(rig.plan, rig.jobs))
    for name, (verdict, link) in expected.items():
        assert told(rig.step(name == "0"), name) == (verdict, set(rig.ends(link) if link else ()))


@pytest.mark.slow
def test_a_job_that_fails_on_a_port_that_is_not_active_was_killed_by_it():
    rig = Rig(interval=10, jobs=())
    rig.set_link(LINK, active=0)
    rig.load(0.5)
    rig.minutes(10)
    rig.jobs = (job("0", gpus=16, start=rig.now + 1),)
    assert told(rig.step(2))[0] == UNKNOWN
    end(rig.step(2), "0").step(2).set_link(LINK, active=1)
    assert told(rig.step(2)) == (KILLED, set(rig.ends(LINK)))
    assert "trained but not Active" in run_of(rig).verdict.summary
    assert run_of(rig).cost.gpu_hours_lost.expected == pytest.approx(16 * 600 / 3600)


@pytest.mark.slow
def test_a_job_that_ran_for_hours_beside_a_dead_link_is_neither_blamed_on_it_nor_cleared():
    rig = Rig(jobs=()).step()
    rig.down(LINK)
    rig.load(0.5)
    rig.minutes(10)
    rig.jobs = (job("0", start=rig.now + 1),)
    assert told(end(rig.minutes(60), "0").step(2))[0] == UNKNOWN


def test_a_port_that_was_shut_down_under_a_job_killed_it():
    rig = Rig(interval=10, jobs=pairs(1)).step(2)
    rig.down(LINK)
    rig.set("l0:1", enabled=0)
    assert told(end(rig.step(4), "0").step(2)) == (KILLED, set(rig.ends(LINK)))
    hours = run_of(rig.minutes(6)).cost.gpu_hours_lost
    assert hours.expected > 0
    assert rig.snapshot.incidents == ()
    assert rig.snapshot.impact.gpu_hours_lost == hours


@pytest.mark.slow
@pytest.mark.parametrize("hours", [1, 72])
def test_a_port_that_was_disabled_before_a_job_started_counts_only_if_it_fails(hours):
    rig = Rig(interval=600, jobs=()).step(2)
    rig.down(LINK)
    rig.set("l0:1", enabled=0)
    rig.minutes(hours * 60).jobs = (job("0", start=START + 1201 + hours * 3600),)
    assert told(rig.step())[0] == CLEARED
    assert told(end(rig, "0").step()) == (KILLED, set(rig.ends(LINK)))


@pytest.mark.parametrize("uplinks", [["l0:51"], ["l0:51", "l0:52"]])
@pytest.mark.parametrize("starts_later", [False, True])
def test_a_job_whose_leaf_has_no_uplink_left_was_killed(uplinks, starts_later):
    start = START + 400 * starts_later
    rig = Rig(hosts=8, pods=2, interval=30, jobs=(job("0", ("h1", "h5"), start=start),)).step(2)
    for name in uplinks:
        rig.down(name)
    end(rig.minutes(12), "0").step(2).up("l0:51")
    assert (told(rig.step(2).restart().step())[0] == KILLED) == (len(uplinks) == 2)
    assert ("aborts" in run_of(rig).cost.hours_by_waste) == (len(uplinks) == 2)


@pytest.mark.parametrize(
    ("load", "minutes", "others", "verdict"),
    [(0, 40, (), KILLED), (0.5, 10, (), SLOWED), (0.5, 10, (job("1"),), KILLED)],
)
def test_a_jobs_own_traffic_tells_whether_an_outage_ended_it(load, minutes, others, verdict):
    rig = Rig(interval=30, jobs=(*pairs(1), *others))
    rig.load(0.5)
    rig.step(4).down(LINK)
    rig.load(load)
    rig.step(4).up(LINK)
    rig.minutes(minutes).restart()
    assert told(end(rig.step(), "0", Outcome.STOPPED).step(2))[0] == verdict


def test_a_job_that_hangs_for_long_on_a_dead_link_and_fails_was_killed():
    rig = Rig(jobs=pairs(1)).step(2)
    rig.down(LINK)
    assert told(end(rig.minutes(30), "0").step(2))[0] == KILLED


def test_a_host_that_goes_away_under_a_job_may_have_crashed():
    rig = Rig(interval=10, jobs=pairs(1)).step(3)
    rig.power_off("h1")
    end(rig.step(4), "0").step(2)
    assert "The host itself may have crashed" in run_of(rig).verdict.summary


def test_a_reboot_in_the_sweep_in_which_a_job_completes_costs_nothing_and_does_not_warn():
    rig = Rig(jobs=pairs(1)).minutes(20)
    end(rig, "0", Outcome.COMPLETED).power_off("h1")
    rig.minutes(4).power_on("h1")
    assert told(rig.minutes(2))[0] == CLEARED
    assert rig.pages == []
    assert rig.snapshot.impact.gpu_hours_lost.high == 0


def test_a_reboot_under_a_job_warns_though_a_trace_knows_that_it_completes_later():
    rig = Rig(jobs=pairs(1)).step(3)
    end(rig, "0", Outcome.COMPLETED, at=rig.now + 7200).power_off("h1")
    assert rig.minutes(4).pages == [("opened", "node_down")]


@pytest.mark.parametrize(("ends", "verdict"), [(0, CLEARED), (300, KILLED), (None, SLOWED)])
def test_an_outage_while_the_scheduler_is_away_counts_if_the_job_still_ran(ends, verdict):
    rig = Rig(interval=30, jobs=pairs(1)).minutes(20)
    away, rig.inputs["jobs_stale"] = rig.now, True
    rig.minutes(4).down(LINK)
    rig.minutes(2).restart().up(LINK)
    rig.minutes(2).inputs.clear()
    if ends is not None:
        end(rig, "0", at=away + ends)
    assert told(rig.step(2))[0] == verdict
    aborts = rig.snapshot.impact.cost.hours_by_waste.get("aborts")
    assert (aborts and aborts.expected) == (None if ends == 0 else pytest.approx(16 * 1500 / 3600))
    story = run_of(rig).timeline_json()
    assert bool(story["events"]) == bool(story["gpu_hours_lost"]["high"]) == (ends != 0)


@pytest.mark.parametrize("minutes", [1, 11])
def test_a_job_that_vanished_while_the_scheduler_was_away_is_neither_blamed_nor_cleared(minutes):
    rig = Rig(interval=30, jobs=pairs(1)).minutes(5)
    rig.inputs["jobs_stale"] = True
    rig.minutes(minutes).bounce(LINK)
    rig.minutes(12 - minutes).inputs.clear()
    rig.jobs = ()
    assert told(rig.step(2))[0] == UNKNOWN


@pytest.mark.slow
def test_links_that_went_down_together_stay_one_incident_as_their_jobs_fail_one_by_one():
    rig = Rig(hosts=8, interval=10, jobs=pairs(3)).minutes(20)
    for link in (LINK, "h3:mlx5_0", "h5:mlx5_0"):
        rig.down(link)
    end(end(rig.step(4), "0").step(3), "1").step(3)
    hours = [run_of(rig, name).cost.gpu_hours_lost.expected for name in "012"]
    assert rig.incident.impact.gpu_hours_lost.expected == pytest.approx(sum(hours))
    assert {run_of(rig, name).timeline_json()["incident"] for name in "012"} == {rig.incident.id}
    assert rig.incident.severity != "info"
    assert rig.incident.lead.summary.startswith("3 links of l0")
    assert "cleared" not in run_of(rig, "2").verdict.summary


@pytest.mark.parametrize(("load", "verdict"), [(0, UNKNOWN), (0.5, CLEARED)])
def test_an_outage_that_ends_while_the_daemon_is_stopped(load, verdict):
    rig = Rig(interval=10, jobs=pairs(2))
    rig.load(load)
    rig.minutes(20).down(LINK)
    rig.down("h3:mlx5_1")
    end(rig.step(2).restart(), "0", at=rig.now + 20).now += 90
    rig.up(LINK)
    rig.up("h3:mlx5_1")
    assert [told(rig.step(3), name)[0] for name in "01"] == [KILLED, verdict]
    killer = max(each.impact.gpu_hours_lost.expected for each in rig.snapshot.incidents)
    assert killer == pytest.approx(16 * 1500 / 3600, rel=0.02)


def test_a_job_that_is_still_listed_after_a_shutdown_of_its_port_is_not_cleared():
    rig = Rig(interval=10, jobs=pairs(1)).step(2)
    rig.down(LINK)
    rig.set("l0:1", enabled=0)
    rig.step(9).set_link(LINK, up=1, enabled=1)
    assert told(rig.step(3))[0] == UNKNOWN


def test_a_leaf_that_falls_silent_kills_the_jobs_behind_it():
    rig = Rig(interval=10, jobs=pairs(1)).step(3)
    for name in rig.ports_of("l0"):
        rig.silent |= {name} if name.endswith(("51", "52")) else set(rig.ends(name))
    rig.down("s1:1")
    rig.down("s2:1")
    assert told(end(rig.step(4), "0").step(2)) == (KILLED, set(rig.ends(LINK)))
    assert "l0 lost 6 of its 6 links" in run_of(rig).verdict.summary


def test_a_job_that_a_scheduler_tells_of_late_gets_the_bounce_that_killed_it():
    rig = Rig(interval=10, jobs=()).step(3)
    start = rig.now
    rig.step().bounce(LINK)
    rig.step(6)
    rig.jobs = (job("0", start=start, end=rig.now - 20, outcome=Outcome.FAILED),)
    assert told(rig.step()) == (KILLED, set(rig.ends(LINK)))


@pytest.mark.parametrize(
    ("link", "verdicts"),
    [("l0:51", [CLEARED, UNKNOWN]), ("s1:1", [CLEARED, UNKNOWN]), (LINK, [UNKNOWN, CLEARED])],
)
def test_a_job_is_not_cleared_while_a_link_that_it_crosses_is_unread(link, verdicts):
    jobs = job("0", ("h1", "h2"), start=START), job("1", ("h3", "h7"), start=START)
    rig = Rig(hosts=8, pods=2, jobs=jobs).step(3)
    rig.silent = set(rig.ends(link))
    rig.step(5)
    assert [told(rig, name)[0] for name in "01"] == verdicts
    assert [run_of(rig, x).to_json()["priced"] for x in "01"] == [x == CLEARED for x in verdicts]


def test_a_source_that_shows_only_traffic_clears_no_job():
    rig = Rig(jobs=pairs(1))
    rig.gauges = {name: {} for name in rig.peer}
    rig.counters = {name: {"tx_bytes": 0} for name in rig.peer}
    assert told(rig.step(3))[0] == UNKNOWN


def test_with_no_cabling_only_the_hosts_links_are_cleared_and_a_failure_stays_open():
    rig = Rig(plan=False, jobs=pairs(1)).step(3)
    assert run_of(rig).verdict.summary.startswith("No evidence against its hosts' links")
    assert told(end(rig, "0").step(2))[0] == UNKNOWN


@pytest.mark.parametrize(("steps", "verdict"), [(5, CLEARED), (40, UNKNOWN)])
def test_a_job_that_ends_as_its_source_falls_silent_is_cleared_only_if_that_is_brief(
    steps, verdict
):
    rig = Rig(interval=10, jobs=pairs(1)).minutes(5)
    rig.silent = set(rig.peer)
    assert told(end(rig.step(), "0").step(steps))[0] == UNKNOWN
    rig.silent = set()
    assert told(rig.step(2))[0] == verdict


@pytest.mark.slow
@pytest.mark.parametrize("bounces", [0, 1])
def test_a_job_that_failed_in_a_long_stop_is_neither_blamed_nor_cleared(bounces):
    rig = Rig(jobs=pairs(1)).minutes(100).restart()
    rig.bounce(LINK, bounces)
    end(rig, "0", at=rig.now + 7200).now += 7500
    assert told(rig.step(2))[0] == UNKNOWN
    assert rig.pages == []


@pytest.mark.slow
def test_a_job_that_outlives_a_bounce_is_not_charged_its_neighbours_abort():
    rig = Rig(interval=10, jobs=(*pairs(1), job("1", gpus=16))).minutes(20)
    rig.bounce(LINK)
    end(rig.step(2), "0").step(2)
    assert [told(rig, name)[0] for name in "01"] == [KILLED, CLEARED]
    assert rig.incident.impact.cost.hours_by_waste["aborts"].expected == pytest.approx(20 / 3)


@pytest.mark.parametrize("gpus", [2, 16])
def test_a_short_job_that_was_slow_throughout_stays_slowed_once_it_completes(gpus):
    rig = Rig(interval=10, jobs=()).step()
    rig.set_link(LINK, **HALF)
    rig.step(6).jobs = (job("0", gpus=gpus, start=START + 71),)
    assert told(end(rig.step(12), "0", Outcome.COMPLETED).step(2))[0] == SLOWED
    assert "cost it 0 " not in run_of(rig).verdict.summary


@pytest.mark.slow
def test_a_job_is_not_cleared_while_maintenance_excuses_a_fault_on_its_link():
    rig = Rig(jobs=pairs(2)).minutes(5)
    hosts = {"patterns": ("h1", "h3"), "maintenance": True}
    rig.inputs["silences"] = (Silence(1, rig.now, rig.now + 900, Remark(0), **hosts),)
    rig.step().set_link(LINK, **HALF)
    assert [told(rig.minutes(4), name)[0] for name in "01"] == [UNKNOWN, CLEARED]
    rig.set_link(LINK, lanes=4, speed_gbps=400)
    assert told(rig.minutes(15).restart().step())[0] == UNKNOWN
    assert told(rig.minutes(90))[0] == CLEARED


def test_a_dead_job_is_told_of_in_the_past_tense():
    rig = Rig(hosts=6, interval=10, jobs=pairs(2), link_down={"after": "10s"})
    in_one_rack(rig)
    rig.step(3)
    for link in (LINK, "h3:mlx5_1", "h5:mlx5_2"):
        rig.down(link)
    impact = end(rig.step(5), "0").step(2).incident.impact.to_json()
    assert "job 0, job 1 lost " in cost_text(impact)
    assert "losing" not in cost_text(impact) + brief_cost_text(impact)
    assert impact["gpus_lost"] == run_of(rig, "1").to_json()["gpus_lost"]
    assert run_of(rig).utilization_loss.high == 0
    end(rig, "1").step(2)
    assert rig.snapshot.impact.gpus_lost.high == 0
    assert rig.snapshot.impact.gpus_affected == 0
    assert "being lost" not in cost_text(rig.incident.impact.to_json())


def test_a_spine_that_fails_is_one_event_beside_the_real_bounces():
    rig = Rig(hosts=8, pods=2, interval=10, jobs=(job("0", ("h1", "h5")),)).step(3)
    rig.bounce(LINK)
    rig.step(9).power_off("s1")
    rig.step(9).power_on("s1")
    events = run_of(rig.step(3)).timeline_json()["events"]
    assert sorted(each["kind"] for each in events) == ["bounce", "flap", "node_down"]
    spine = next(each for each in rig.snapshot.incidents if each.kind == "node_down")
    assert " while it lasted" in cost_text(spine.impact.to_json())


def test_links_that_are_shut_down_together_are_one_event():
    rig = Rig(hosts=8, pods=2, interval=10, jobs=(job("0", ("h1", "h5")),)).step(3)
    for name in rig.ports_of("s1")[:3]:
        rig.down(name)
        rig.set(name, enabled=0)
    (event,) = run_of(rig.step(3)).timeline_json()["events"]
    assert ": 1 event on its links" in run_of(rig).verdict.summary
    assert event["summary"].startswith("3 links of s1 went down, in a restart")


def test_a_checkpoint_of_format_1_keeps_its_jobs_faults():
    rig = format_1.rig_at_the_end()
    with np.load(format_1.FOLDER / "engine.npz") as stored:
        rig.engine.sync_state(StateCodec(dict(stored), loading=True).within("engine"))
    kinds = {each.kind for each in run_of(rig.step(), "long").exposures}
    assert kinds == {"ber_drift", "optics", "degraded"}
    assert told(rig, "long") == (SLOWED, set(rig.ends("l1:1")))


def test_no_job_is_cleared_while_a_detector_fails():
    class Broken(Detector):
        def update(self, step):
            raise ValueError

    rig = Rig(jobs=pairs(1))
    rig.engine = Engine(rig.rules, rig.interval, on_failure=print, degraded=Broken())
    assert told(rig.step(2))[0] == UNKNOWN
