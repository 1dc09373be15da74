import pytest

from fabwatch.engine.impact.physics import goodput, throughput_loss
from fabwatch.model.job import Job
from fabwatch.model.wording import cost_text
from tests.support.rig import START, Rig, rules

LINK = "h1:mlx5_0"
HALF = {"lanes": 2, "speed_gbps": 200}


def job(name="train", nodes=("h1", "h2", "h3"), gpus=512, **more):
    known = {"comm_share": 0.3, "checkpoint_seconds": 1800, "restart_seconds": 600}
    return Job(name, nodes, gpus, **known | more)


def triple(estimate):
    return estimate.low, estimate.expected, estimate.high


@pytest.mark.parametrize(
    ("share", "lost", "loss"), [(0.2, 0.5, 0.167), (0.2, 0.75, 0.375), (0.32, 0.5, 0.242)]
)
def test_the_step_time_model(share, lost, loss):
    assert throughput_loss(share, lost) == pytest.approx(loss, abs=0.0005)


@pytest.mark.parametrize(("timeouts", "left"), [(0, 0.988), (0.001, 0.988 * 0.160)])
def test_go_back_n(timeouts, left):
    assert goodput(rules().impact, 1e-4 / 32768, timeouts, 400) == pytest.approx(left, rel=0.005)


def test_a_host_link_at_half_speed_costs_the_whole_job():
    rig = Rig(jobs=(job(),)).step()
    rig.set_link(LINK, **HALF)
    impact = rig.minutes(61).incident.impact
    assert (impact.gpus_affected, impact.jobs) == (512, ("train",))
    assert triple(impact.utilization_loss) == pytest.approx([3 / 13] * 3)
    assert triple(impact.gpu_hours_lost) == pytest.approx([512 * 3 / 13] * 3)
    assert rig.incident.severity == "critical"
    assert any("30 %" in each for each in impact.assumptions)


def test_the_worst_bottleneck_rules_and_incidents_share_it():
    rig = Rig(jobs=(job(),)).step()
    rig.set_link(LINK, **HALF)
    rig.set_link("h2:mlx5_1", **HALF)
    costs = [each.impact.gpu_hours_lost.expected for each in rig.minutes(61).snapshot.incidents]
    assert costs == pytest.approx([256 * 3 / 13] * 2)
    assert rig.snapshot.gpu_hours_lost.expected == pytest.approx(sum(costs))
    assert rig.snapshot.jobs[0].gpu_hours_lost.expected == pytest.approx(sum(costs))


@pytest.mark.parametrize(
    "jobs",
    [(job(nodes=("h1",)),), (job(nodes=("h2", "h3")),), (job(end=START - 5),), ()],
    ids=["one host", "an idle host", "a finished job", "no jobs"],
)
def test_what_loses_nothing(jobs):
    rig = Rig(jobs=jobs).step()
    rig.set_link(LINK, **HALF)
    assert rig.minutes(10).open == [("degraded", "warning")]
    assert (rig.incident.impact.gpus_affected, rig.snapshot.gpu_hours_lost.high) == (0, 0)


def test_a_job_pays_only_while_it_runs():
    rig = Rig(jobs=(job(start=START + 1800, end=START + 3600),)).step()
    rig.set_link(LINK, **HALF)
    assert rig.minutes(90).snapshot.gpu_hours_lost.expected == pytest.approx(256 * 3 / 13, rel=0.04)


def test_a_short_outage_stalls_until_the_next_retry():
    rig = Rig(interval=1, jobs=(job(),)).step()
    rig.down(LINK)
    rig.step(9).up(LINK)
    assert rig.step(15).open == [("flap", "info")]
    assert triple(rig.incident.impact.gpu_hours_lost) == pytest.approx([512 * 3 * 4.295 / 3600] * 3)


def test_a_long_outage_loses_half_a_checkpoint_and_a_restart_once():
    rig = Rig(interval=10, jobs=(job(),)).step()
    for _ in range(2):  # The second comes while the job is still restarting.
        rig.down(LINK)
        rig.minutes(1).up(LINK)
        rig.minutes(1)
    assert rig.incident.impact.gpu_hours_lost.expected == pytest.approx(512 * (900 + 600) / 3600)


def test_a_job_that_the_outage_killed_is_still_charged():
    rig = Rig(jobs=(job(end=START + 100),)).step()
    rig.down(LINK)
    assert rig.minutes(10).snapshot.gpu_hours_lost.expected == pytest.approx(512 * 1500 / 3600)


def test_a_job_that_sits_silent_on_a_dead_link_loses_everything():
    rig = Rig(jobs=(job(),))
    rig.load(0.5)
    rig.step(3).down(LINK)
    rig.load(0)
    assert rig.minutes(15).incident.impact.utilization_loss.expected == 1


def test_drift_puts_gpus_at_risk_and_costs_nothing():
    rig = Rig(jobs=(job(),))
    rig.set(LINK, raw_ber=1e-9)
    rig.minutes(70).set(LINK, raw_ber=5e-8)
    impact = rig.minutes(15).incident.impact
    assert (impact.gpus_at_risk, impact.gpus_affected, impact.gpu_hours_lost.high) == (512, 0, 0)
    assert rig.incident.severity == "warning"


def test_a_trunk_costs_only_the_jobs_that_cross_it():
    jobs = job("local", ("h1", "h2"), 16), job("wide", ("h3", "h7"), 32)
    rig = Rig(hosts=8, pods=2, jobs=jobs).step()
    rig.set_link("l0:51", **HALF)
    impact = rig.step(3).incident.impact
    assert impact.jobs == ("wide",)
    # One of two uplinks: adaptive routing leaves three quarters, static routing one half.
    assert triple(impact.utilization_loss) == pytest.approx([0, 1 - 1 / 1.1, 3 / 13])


def test_with_no_job_source_one_job_is_assumed_and_that_is_said():
    rig = Rig()
    rig.load(0.5, [*rig.ports_of("h1"), *rig.ports_of("h2")])
    rig.step(2).set_link(LINK, **HALF)
    impact = rig.step(3).incident.impact
    assert (impact.gpus_affected, impact.jobs) == (8, ())
    assert "no job source" in impact.assumptions[0]


@pytest.mark.parametrize(("ends_after", "severity"), [(100, "critical"), (3000, "info")])
def test_one_bounce_warns_if_a_job_on_its_link_ends_with_it(ends_after, severity):
    rig = Rig(jobs=(job(end=START + 60 + ends_after),)).step()
    rig.bounce(LINK)
    assert rig.minutes(60).open == [("flap", severity)]
    aborted = rig.snapshot.gpu_hours_lost.expected >= 512 * 1500 / 3600
    assert aborted == (severity != "info")


def test_with_neither_jobs_nor_traffic_the_cost_is_unknown_and_not_zero():
    rig = Rig()
    rig.counters = {name: {"link_downs": 0} for name in rig.peer}
    rig.step().bounce(LINK, times=2)
    assert cost_text(rig.step().incident.impact.to_json()).startswith("Unknown")
