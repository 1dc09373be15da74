from dataclasses import replace

import pytest

from fabwatch.engine.impact.cost.losses import goodput, throughput_loss
from fabwatch.model.cost import Waste
from fabwatch.model.job import JobThroughput, Measure
from fabwatch.model.topology import Topology
from fabwatch.model.wording import brief_cost_text, cost_text
from tests.support.rig import HALF, START, Rig, job, rules, triple

LINK = "h1:mlx5_0"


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
    assert impact.gpus_affected == 512
    assert impact.jobs == ("train",)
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
    assert rig.snapshot.impact.gpu_hours_lost.expected == pytest.approx(sum(costs))
    assert rig.snapshot.jobs[0].cost.gpu_hours_lost.expected == pytest.approx(sum(costs))


@pytest.mark.parametrize(
    "jobs",
    [(job(nodes=("h1",)),), (job(nodes=("h2", "h3")),), (job(end=START - 5),), ()],
    ids=["one host", "an idle host", "a finished job", "no jobs"],
)
def test_what_loses_nothing(jobs):
    rig = Rig(jobs=jobs).step()
    rig.set_link(LINK, **HALF)
    assert rig.minutes(10).open == [("degraded", "warning")]
    assert rig.incident.impact.gpus_affected == 0
    assert rig.snapshot.impact.gpu_hours_lost.high == 0


def test_a_job_pays_only_while_it_runs():
    rig = Rig(jobs=(job(start=START + 1800, end=START + 3600),)).step()
    rig.set_link(LINK, **HALF)
    assert rig.minutes(90).snapshot.impact.gpu_hours_lost.expected == pytest.approx(
        256 * 3 / 13, rel=0.04
    )


def test_a_short_outage_stalls_until_the_next_retry():
    rig = Rig(interval=1, jobs=(job(),)).step()
    rig.down(LINK)
    rig.step(9).up(LINK)
    assert rig.step(15).open == [("flap", "info")]
    assert triple(rig.incident.impact.gpu_hours_lost) == pytest.approx([512 * 3 * 4.295 / 3600] * 3)


def test_an_incident_that_reopens_is_not_charged_for_its_last_bounce_again():
    rig = Rig(jobs=(job(),)).step()
    rig.bounce(LINK, times=2)
    two = rig.step().incident.impact.gpu_hours_lost.expected
    rig.tell("repaired").minutes(30).bounce(LINK)
    assert rig.step().incident.impact.gpu_hours_lost.expected == pytest.approx(1.5 * two)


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
    assert rig.minutes(10).snapshot.impact.gpu_hours_lost.expected == pytest.approx(
        512 * 1500 / 3600
    )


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
    assert impact.gpus_at_risk == 512
    assert impact.gpus_affected == 0
    assert impact.gpu_hours_lost.high == 0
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
    assert impact.gpus_affected == 8
    assert impact.jobs == ()
    assert "no job source" in impact.assumptions[0]


@pytest.mark.parametrize(("ends_after", "severity"), [(100, "critical"), (3000, "info")])
def test_one_bounce_warns_if_a_job_on_its_link_ends_with_it(ends_after, severity):
    rig = Rig(jobs=(job(end=START + 60 + ends_after),)).step()
    rig.bounce(LINK)
    assert rig.minutes(60).open == [("flap", severity)]
    aborted = rig.snapshot.impact.gpu_hours_lost.expected >= 512 * 1500 / 3600
    assert aborted == (severity != "info")


def test_with_neither_jobs_nor_traffic_the_cost_is_unknown_and_not_zero():
    rig = Rig()
    rig.counters = {name: {"link_downs": 0} for name in rig.peer}
    rig.step().bounce(LINK, times=2)
    assert cost_text(rig.step().incident.impact.to_json()).startswith("Unknown")


def test_costs_sum_to_the_clusters_by_incident_by_job_and_by_cause():
    jobs = job("one", ("h1", "h2"), 16), job("two", ("h3", "h4", "h7"), 24)
    rig = Rig(hosts=8, pods=2, jobs=jobs, impact={"price_per_gpu_hour": 2.5, "currency": "EUR"})
    rig.step().set_link(LINK, **HALF)
    rig.set_link("l1:51", **HALF)
    rig.bounce("h3:mlx5_2", times=2)
    rig.rate("h4:mlx5_3", symbol_errors=10)
    snapshot = rig.minutes(30).snapshot
    whole = snapshot.impact
    assert set(whole.cost.hours_by_waste) == {Waste.BANDWIDTH, Waste.STALLS, Waste.RETRANSMISSION}
    for costs in ([x.impact.cost for x in snapshot.incidents], [x.cost for x in snapshot.jobs]):
        for name in ("gpus_lost", "gpu_hours_lost"):
            parts = zip(*(triple(getattr(cost, name)) for cost in costs), strict=True)
            assert list(map(sum, parts)) == pytest.approx(triple(getattr(whole, name)))
    assert whole.gpus_at_risk == 40  # Three incidents touch one job, which counts once.
    money = whole.to_json()["money"]
    assert money["lost"]["expected"] == pytest.approx(2.5 * whole.gpu_hours_lost.expected)
    assert money["per_hour"]["expected"] == pytest.approx(2.5 * whole.gpus_lost.expected)
    assert "EUR" in cost_text(snapshot.incidents[0].impact.to_json())
    rates = [each.impact.gpus_lost.expected for each in snapshot.incidents]
    assert rates == sorted(rates, reverse=True)


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_jobs_traffic_shows_whether_a_bounce_aborted_it(goes_on):
    rig = Rig(jobs=(job(),))
    rig.load(0.5)
    rig.step(3).bounce(LINK)
    rig.step().load(0.5 * goes_on)
    hours = rig.step(3).incident.impact.gpu_hours_lost
    assert (hours.high > 512 * 1500 / 3600) != goes_on
    assert hours.expected == pytest.approx(512 * 4 * 4.295 / 3600)


@pytest.mark.parametrize(
    ("fault", "drained", "stranded"),
    [("down", False, 8), ("slow", True, 8), ("slow", False, 0), (None, True, 0)],
)
def test_an_idle_host_that_cannot_be_scheduled_is_stranded_and_not_lost(fault, drained, stranded):
    rig = Rig(jobs=(job(nodes=("h2", "h3"), gpus=16),)).step()
    rig.inputs["unschedulable"] = frozenset({"h1.cluster"} if drained else ())
    for link in (LINK, "h1:mlx5_1")[: 2 * bool(fault)]:
        rig.down(link) if fault == "down" else rig.set_link(link, **HALF)
        rig.minutes(10)
    before = rig.step().snapshot.impact.gpu_hours_stranded
    whole = rig.minutes(60).snapshot.impact
    assert whole.gpus_stranded == stranded
    assert whole.gpu_hours_lost.high == 0
    assert whole.gpu_hours_stranded - before == pytest.approx(stranded)


def paced(rig, measure, value, **whose):
    def give():
        wobble = 1 + 0.01 * (-1) ** round(rig.now / 60)
        rig.inputs["paces"] = (JobThroughput(rig.now, measure, value * wobble, **whose),)

    return give


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measure", "whose", "before", "after", "loss", "agrees"),
    [
        (Measure.STEP_SECONDS, {"job": "train"}, 2, 2.6, 3 / 13, True),
        (Measure.STEP_SECONDS, {"job": "train"}, 2, 2, 0, False),
        (Measure.TENSOR_ACTIVITY, {"host": "H2.cluster"}, 0.52, 0.4, 3 / 13, True),
        (Measure.TENSOR_ACTIVITY, {"host": "h2"}, 0.5, 0.2, 0.6, False),
    ],
)
def test_the_measured_change_stands_beside_the_estimate(
    measure, whose, before, after, loss, agrees
):
    rig = Rig(jobs=(job(),))
    rig.step(20, paced(rig, measure, before, **whose)).set_link(LINK, **HALF)
    impact = rig.step(400, paced(rig, measure, after, **whose)).incident.impact
    (observed,) = impact.observed
    assert observed.loss == pytest.approx(loss, abs=0.011)
    assert observed.agrees == agrees
    assert ("disagrees" in cost_text(impact.to_json())) != agrees


def test_a_job_that_slows_with_no_fault_shows_that_too():
    rig = Rig(jobs=(job(),))
    rig.step(30, paced(rig, Measure.STEP_SECONDS, 1, job="train"))
    assert rig.snapshot.jobs[0].observed.agrees
    rig.step(12, paced(rig, Measure.STEP_SECONDS, 2, job="train"))
    assert not rig.snapshot.jobs[0].observed.agrees


def test_hosts_and_adapters_that_cannot_be_matched_are_reported():
    rig = Rig(jobs=(job(nodes=("h1.cluster", "H2", "ghost")),))
    nodes = (x._replace(nameless=x.name == "h4") for x in rig.plan.nodes)
    rig.plan = Topology(tuple(nodes), rig.plan.links)
    rig.step().set_link(LINK, **HALF)
    rig.set_link("h4:mlx5_3", **HALF)
    known, nameless = (each.impact for each in rig.step(3).snapshot.incidents)
    assert rig.snapshot.unmatched_hosts == ["ghost"]
    assert rig.snapshot.nameless_adapters == ["h4"]
    assert known.gpus_affected == 512
    assert any("ghost" in each for each in known.assumptions)
    assert not nameless.priced


def test_a_job_that_a_scheduler_updates_keeps_its_account():
    running = job(start=START)
    rig = Rig(jobs=(running,)).step()
    rig.set_link(LINK, **HALF)
    rig.minutes(31)
    rig.jobs = (replace(running, end=rig.now),)
    (run,) = rig.step(3).snapshot.jobs
    assert run.running is False
    assert run.cost.gpu_hours_lost.expected == pytest.approx(256 * 3 / 13)


def test_a_loss_that_has_only_just_begun_is_told_as_a_share():
    rig = Rig(interval=1, jobs=(job(gpus=24),)).step(3)
    rig.set_link("l0:1", **HALF)
    (run,) = rig.step(2).snapshot.jobs
    assert run.verdict.summary.startswith("The network is costing it 23% of its throughput")
    (run,) = rig.step(70).snapshot.jobs
    assert run.verdict.summary.startswith("The network cost it 0.1 GPU-hours")


@pytest.mark.parametrize(
    ("name", "hosts", "gpus"),
    [("train", ("h1", "h2"), 16), ("train", ("h1", "h3"), 16), ("next", ("h1", "h3"), 24)],
    ids=["requeued in place", "requeued elsewhere", "another job on one of its hosts"],
)
def test_gpus_that_pass_from_one_run_to_the_next_are_counted_once(name, hosts, gpus):
    rig = Rig(jobs=(job(nodes=("h1", "h2"), gpus=16, start=START),)).minutes(30)
    rig.down(LINK)
    rig.step(2).up(LINK)
    rig.jobs = (job(name, hosts, 16, start=rig.now + 1),)
    rig.step(2).bounce(LINK)
    assert rig.step(2).incident.impact.gpus_affected == gpus
    whole = rig.snapshot.impact
    assert whole.gpus_affected == 16
    assert whole.utilization_loss.expected == pytest.approx(whole.gpus_lost.expected / 16)


def test_a_fault_that_has_stopped_is_told_in_the_past_while_it_waits_to_resolve():
    rig = Rig(jobs=(job(),)).step()
    rig.set_link(LINK, **HALF)
    assert "losing 23%" in cost_text(rig.step(3).incident.impact.to_json())
    rig.set_link(LINK, lanes=4, speed_gbps=400)
    impact = rig.step(2).incident.impact.to_json()
    assert "lost 23% while it lasted" in cost_text(impact)
    assert brief_cost_text(impact).endswith("GPU-hours lost")


def test_when_no_job_is_on_a_known_host_the_cost_is_unknown_and_not_zero():
    rig = Rig(jobs=(job(nodes=("gpu1", "gpu2")),)).step()
    rig.set_link(LINK, **HALF)
    impact = rig.step(3).incident.impact
    assert not impact.priced
    assert "No host of any job" in impact.assumptions[0]


def totals(rig):
    whole = rig.snapshot.impact
    return whole.gpu_hours_lost.expected, whole.gpu_hours_stranded, rig.snapshot.tally.seen_seconds


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["stop", "jump", "source"])
def test_time_that_was_not_seen_is_not_charged(cause):
    rig = Rig(jobs=(job(),)).step()
    rig.set_link(LINK, **HALF)
    rig.down("h4:mlx5_0")
    before = totals(rig.minutes(10))
    if cause == "source":
        rig.silent = set(rig.peer)
        before = totals(rig.minutes(10))
        rig.minutes(120)
        assert totals(rig)[:2] == before[:2]
        rig.silent = set()
    else:
        rig.now += 30 * 86400
        assert totals((rig.restart() if cause == "stop" else rig).step()) == before
    lost, stranded, _ = totals(rig.minutes(30))
    assert lost - before[0] == pytest.approx(256 * 3 / 13)
    assert stranded > before[1]


def test_a_fault_that_is_confirmed_after_a_stop_is_charged_only_from_the_start():
    rig = Rig(jobs=(job(),)).step()
    rig.set_link(LINK, **HALF)
    rig.step().restart().now += 3600
    assert totals(rig.minutes(31))[0] == pytest.approx(256 * 3 / 13)


def test_a_link_that_joins_an_incident_late_is_charged_from_its_own_onset():
    costs = []
    for links in (2, 99):
        jobs = job("early", ("h1", "h2", "h3")), job("late", ("h4", "h5"))
        rig = Rig(hosts=5, jobs=jobs, shared={"links": links}, degraded={"samples": 4}).step()
        rig.set_link("l0:1", **HALF)
        rig.set_link("l0:2", **HALF)
        rig.step().set_link("l0:4", **HALF)
        assert len(rig.step(9).snapshot.incidents) == (1 if links == 2 else 3)
        costs.append([run.cost.gpu_hours_lost.expected for run in rig.snapshot.jobs])
    assert costs[0] == pytest.approx(costs[1])
