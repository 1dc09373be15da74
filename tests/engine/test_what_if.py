import pytest

from fabwatch.engine.what_if import what_if
from fabwatch.model.errors import InputError
from tests.support.rig import Rig, job

EVERY_HOST = tuple(f"h{number}" for number in range(1, 9))


def fabric(nodes=EVERY_HOST, profile="data"):
    jobs = (job(nodes=nodes, profile=profile),) if nodes else ()
    return Rig(hosts=8, pods=2, jobs=jobs, impact={"routing": "adaptive"}).step()


def ask(rig, *targets):
    return what_if(rig.rules, rig.snapshot, targets)


def test_a_spine_halves_the_bisection_which_a_ring_does_not_notice():
    answer = ask(fabric(), "s1")
    assert (answer["safe"], answer["links"], answer["hosts_cut_off"]) == (True, 8, [])
    assert answer["bisection_gbps"] == {"before": 3200, "after": 1600}
    assert (answer["oversubscription"]["before"], answer["oversubscription"]["after"]) == (2, 4)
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
    assert ask(rig, "l0:51")["safe"]
    rig.down("l0:52")
    answer = ask(rig.step(), "l0:51")
    assert (answer["safe"], len(answer["adapters_cut_off"])) == (False, 4)
    assert answer["oversubscription"] == {"switch": "l0", "before": 4, "after": None}


def test_an_idle_host_may_lose_one_link_but_not_all():
    rig = fabric(nodes=())
    one, every = ask(rig, "h1:mlx5_0"), ask(rig, "l0", "l1", "l2", "l3")
    assert (one["safe"], one["notes"][0][:8]) == (True, "Drain h1")
    assert (every["safe"], every["hosts_cut_off"]) == (False, ["h1", "h2", "h3", "h4"])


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


def actions(rig, *links):
    for link in links:
        rig.bounce(link, times=2)
        rig.minutes(5)
    return [x.lead.action for x in sorted(rig.snapshot.incidents, key=lambda x: x.id)]


def test_advice_to_disable_a_link_passes_the_check_with_the_advice_already_given():
    first, second, third = actions(fabric(), "l0:51", "l0:52", "h2:mlx5_1")
    assert "safe to disable l0:51" in first
    assert "Do not disable it" in second
    assert "disable" not in third
    assert "Do not disable it: it would slow" in actions(fabric(profile="expert"), "l0:51")[0]


def test_with_no_cabling_the_assumed_job_has_a_gpu_for_each_adapter():
    answer = ask(Rig(plan=False).step(), "h1:mlx5_0")
    assert [(each["gpus"], each["aborted"]) for each in answer["jobs"]] == [(16, True)]
