from dataclasses import replace

import pytest

from fabwatch.engine.impact.what_if import what_if
from fabwatch.model.controls import Remark, Silence
from fabwatch.model.subnet import Manager, ManagerState
from fabwatch.model.topology import Tier, Topology
from fabwatch.util.errors import InputError
from tests.support.rig import START, Rig, job, rules

EVERY_HOST = tuple(f"h{number}" for number in range(1, 9))


def fabric(nodes=EVERY_HOST, profile="data"):
    jobs = (job(nodes=nodes, profile=profile),) if nodes else ()
    return Rig(hosts=8, pods=2, jobs=jobs, impact={"routing": "adaptive"}).step()


def ask(rig, *targets):
    return what_if(rig.rules, rig.snapshot, targets)


def test_a_spine_halves_the_bisection_which_a_ring_does_not_notice():
    answer = ask(fabric(), "s1")
    assert answer["verdict"] == "probably"
    assert answer["links"] == 8
    assert answer["hosts_cut_off"] == []
    assert answer["bisection_gbps"] == {"before": 3200, "after": 1600}
    assert answer["oversubscription"]["before"] == 2
    assert answer["oversubscription"]["after"] == 4
    assert [(x["job"], x["utilization_loss"]["expected"]) for x in answer["jobs"]] == [("train", 0)]


def test_an_all_to_all_does():
    answer = ask(fabric(profile="expert"), "s1")
    assert not answer["safe"]
    assert answer["jobs"][0]["utilization_loss"]["expected"] == pytest.approx(3 / 13)
    assert answer["gpus_lost"]["expected"] == pytest.approx(512 * 3 / 13)


@pytest.mark.parametrize(
    "targets", [("l0",), ("h1:mlx5_0",), ("l0:1",), ("l0:51", "s2"), ("s1", "s2")]
)
def test_what_cuts_a_jobs_adapter_off_aborts_it(targets):
    answer = ask(fabric(), *targets)
    assert not answer["safe"]
    assert answer["jobs"][0]["aborted"]


def test_a_link_that_is_already_down_counts():
    rig = fabric()
    assert ask(rig, "l0:51")["verdict"] == "probably"
    rig.down("l0:52")
    answer = ask(rig.step(), "l0:51")
    assert answer["safe"] is False
    assert len(answer["adapters_cut_off"]) == 4
    assert answer["oversubscription"] == {"switch": "l0", "before": 4, "after": None}


def test_an_idle_host_may_lose_one_link_but_not_all():
    rig = fabric(nodes=())
    one, every = ask(rig, "h1:mlx5_0"), ask(rig, "l0", "l1", "l2", "l3")
    assert one["safe"] is True
    assert one["notes"][0][:8] == "Drain h1"
    assert every["safe"] is False
    assert every["hosts_cut_off"] == ["h1", "h2", "h3", "h4"]


def test_where_nothing_says_what_runs_a_job_is_assumed_everywhere():
    answer = ask(Rig().step(), "h1:mlx5_0")
    assert not answer["safe"]
    assert "no job source" in answer["notes"][0]


def test_with_no_cabling_nothing_is_called_safe():
    assert not ask(Rig(plan=False, jobs=()).step(), "l0:51")["safe"]


@pytest.mark.parametrize(
    ("target", "said"), [("l00", "did you mean l0"), ("l0:9", "no known port")]
)
def test_an_unknown_target_is_refused(target, said):
    with pytest.raises(InputError, match=said):
        ask(fabric(), target)


def test_with_no_cabling_the_assumed_job_has_a_gpu_for_each_adapter():
    answer = ask(Rig(plan=False).step(), "h1:mlx5_0")
    assert [(each["gpus"], each["aborted"]) for each in answer["jobs"]] == [(16, True)]


@pytest.mark.parametrize("routing", ["unknown", "static", "adaptive"])
@pytest.mark.parametrize("comm_share", [0.02, 0.05, 0.06, 0.3, None])
def test_it_is_safe_only_if_the_high_estimate_is(routing, comm_share):
    jobs = (job(nodes=EVERY_HOST, profile="data", comm_share=comm_share),)
    answer = ask(Rig(hosts=8, pods=2, jobs=jobs, impact={"routing": routing}).step(), "l0:51")
    loss = answer["jobs"][0]["utilization_loss"]
    expected = (
        "unsafe" if loss["expected"] > 0.05 else "probably" if loss["high"] > 0.05 else "safe"
    )
    assert answer["verdict"] == expected
    assert answer["safe"] == (expected == "safe")
    assert answer["safe"] == (comm_share in (0.02, 0.05))


def test_probably_says_what_would_make_it_safe():
    rig = Rig(hosts=8, pods=2, jobs=(job(nodes=EVERY_HOST, comm_share=None),)).step()
    rig.rules = rules(impact={"safe_loss": 0.2})
    (reason,) = ask(rig, "l0:51")["reasons"]
    assert "against a limit of 20%; a gap between jobs would avoid that" in reason
    assert "setting rules.impact.routing or the job's comm_share would narrow" in reason


def stale_scheduler(rig):
    rig.inputs["jobs_stale"] = True


def unread_parallel_link(rig):
    rig.silent |= set(rig.ends("l0:52"))


def parallel_link_in_maintenance(rig):
    window = Silence(1, START, START + 9e3, Remark(START), patterns=("s2",), maintenance=True)
    rig.inputs["silences"] = (window,)


def job_partly_on_unknown_hosts(rig):
    rig.jobs = (job(nodes=("h1", "other")),)


def jobs_only_on_unknown_hosts(rig):
    rig.jobs = (job(nodes=("gpu-1", "gpu-2")),)


@pytest.mark.parametrize(
    ("blind", "because"),
    [
        (stale_scheduler, "the scheduler does not answer"),
        (unread_parallel_link, "the state of l0:52 ↔ s2:1 is not being read"),
        (parallel_link_in_maintenance, "links in maintenance: l0:52"),
        (job_partly_on_unknown_hosts, "no known port belongs to other"),
        (jobs_only_on_unknown_hosts, "no known port belongs to gpu-1, gpu-2"),
    ],
)
def test_it_says_why_it_cannot_tell(blind, because):
    rig = fabric(nodes=())
    assert ask(rig, "l0:51")["safe"]
    blind(rig)
    answer = ask(rig.step(5), "l0:51")
    assert answer["safe"] is False
    assert answer["verdict"] == "unknown"
    assert because in answer["reasons"][0]


def test_what_is_unknown_elsewhere_does_not_matter():
    rig = fabric(nodes=("h1", "h2"))
    rig.jobs += (job("elsewhere", ("cpu1", "cpu2")),)
    rig.silent |= set(rig.ends("l5:52"))
    assert ask(rig.step(5), "l0:51")["safe"]


def test_a_link_last_seen_down_long_ago_is_not_taken_to_be_down():
    rig = fabric()
    rig.down("h1:mlx5_0")
    assert ask(rig.step(), "h1:mlx5_0")["safe"]
    rig.silent |= set(rig.ends("h1:mlx5_0"))
    assert ask(rig.step(21), "h1:mlx5_0")["verdict"] == "unknown"


def test_a_flapping_link_is_not_free_to_pull_while_it_happens_to_be_down():
    rig = fabric()
    rig.bounce("h1:mlx5_0", 2)
    rig.step(2).down("h1:mlx5_0")
    assert ask(rig.step(), "h1:mlx5_0")["jobs"][0]["aborted"]


def test_a_failing_list_of_jobs_is_not_an_empty_one():
    rig = fabric(nodes=())
    rig.snapshot = replace(rig.snapshot, failed_parts=("jobs",))
    assert ask(rig, "l0:51")["reasons"] == ["part of fabwatch is failing: jobs"]


def test_with_no_job_source_a_quiet_host_is_not_known_to_be_idle():
    rig = Rig()
    rig.load(0.5, rig.ports_of("h2") + rig.ports_of("h3"))
    assert ask(rig.step(3), "h1:mlx5_0")["verdict"] == "unknown"


def test_a_busy_hosts_front_end_link_is_not_called_safe():
    rig = Rig(jobs=(job(),))
    links = (x._replace(tier=Tier.FRONT_END) if x.a.port == "mlx5_3" else x for x in rig.plan.links)
    rig.plan = Topology(rig.plan.nodes, tuple(links))
    rig.step()
    assert [ask(rig, f"{x}:mlx5_3")["verdict"] for x in ("h1", "h4")] == ["unknown", "safe"]


@pytest.mark.parametrize(
    ("master", "standby", "target", "verdict"),
    [
        ("s1", None, "s1", "unsafe"),
        ("s1", "s2", "s1", "probably"),
        ("s1", "s2", "s2", "safe"),
        ("s1", None, "s1:1", "safe"),
        ("h1", None, "h1:mlx5_0", "unsafe"),
        ("h1", None, "h2:mlx5_0", "safe"),
    ],
)
def test_cutting_off_the_master_subnet_manager_is_not_safe(master, standby, target, verdict):
    rig, managers = Rig(jobs=()), [Manager(0xA, 1, 5, ManagerState.MASTER, master)]
    managers += [Manager(0xB, 2, 0, ManagerState.STANDBY, standby)] if standby else []
    rig.batch = lambda: replace(Rig.batch(rig), managers=tuple(managers))
    answer = ask(rig.step(2), target)
    assert answer["verdict"] == verdict
    assert all("master subnet manager" in reason for reason in answer["reasons"])


def test_it_is_not_safe_to_leave_only_a_link_that_loses_packets():
    rig = Rig(hosts=8, pods=2, jobs=(job(nodes=EVERY_HOST, comm_share=0.02),)).step()
    assert ask(rig, "l0:51")["safe"]
    rig.rate("l0:52", symbol_errors=10)
    assert ask(rig.step(8), "l0:51")["reasons"] == [
        "it would leave only links that flap or lose packets: l0:52 ↔ s2:1"
    ]
