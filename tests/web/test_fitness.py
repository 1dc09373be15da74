"""`fabwatch check`: yes, no, or why it cannot tell; and whether to drain."""

from dataclasses import replace

import pytest

from fabwatch.model.controls import Remark, Silence
from fabwatch.model.snapshot import SourceHealth
from fabwatch.web import fitness
from tests.support.rig import HALF, START, Rig

LINK = "h1:mlx5_0"


def checked(rig, host="h1"):
    (answer,) = fitness.check(rig.snapshot, [host])["hosts"]
    return answer


def silence(rig, maintenance):
    given = Silence(1, START, START + 9e3, Remark(START), patterns=("h1",), maintenance=maintenance)
    rig.inputs["silences"] = (given,)


@pytest.mark.parametrize("steps", [1, 60], ids=["at once", "after its incident opens"])
def test_a_port_that_is_not_active_fails_until_the_moment_that_it_is(steps):
    rig = Rig(interval=10, jobs=()).step()
    rig.set_link(LINK, active=0)
    answer = checked(rig.step(steps))
    assert answer["status"] == "warning"
    assert answer["aborts_jobs"] is True
    assert "Active" in answer["summary"] or "Init" in answer["summary"]
    rig.set_link(LINK, active=1)
    assert checked(rig.step())["status"] == "ok"


def down(rig):
    rig.down(LINK)


def flapping(rig):
    rig.bounce(LINK, 2)


def disabled(rig):
    rig.down(LINK)
    rig.set("l0:1", enabled=0)


def leaf_without_uplinks(rig):
    rig.down("l0:51")
    rig.down("l0:52")


@pytest.mark.parametrize("fault", [down, flapping, disabled, leaf_without_uplinks])
def test_an_idle_host_that_would_abort_its_next_job_is_one_to_drain(fault):
    rig = Rig(hosts=8, pods=2, jobs=()).step()
    fault(rig)
    answer = checked(rig.minutes(6))
    assert answer["status"] == "warning"
    assert answer["aborts_jobs"] is True
    assert answer["widespread"] is False
    assert checked(rig, "h8")["status"] == "ok"


def test_a_slow_link_aborts_nothing_as_far_as_the_other_links_are_seen():
    rig = Rig(jobs=()).step()
    rig.set_link(LINK, **HALF)
    assert checked(rig.step(3))["status"] == "warning"
    assert checked(rig)["aborts_jobs"] is False
    rig.silent |= set(rig.ends("h1:mlx5_1"))
    assert checked(rig.step(5))["aborts_jobs"] is None


@pytest.mark.parametrize("steps", [1, 10])
def test_a_fault_of_most_hosts_is_widespread_but_a_hosts_own_is_not(steps):
    rig = Rig(hosts=6, jobs=()).step()
    rig.bounce("h2:mlx5_3", 2)
    rig.step(3)
    for host in range(1, 5):
        rig.set_link(f"h{host}:mlx5_0", active=0)
    hosts = fitness.check(rig.step(steps).snapshot, ["h[1-5]"])["hosts"]
    assert [host["widespread"] for host in hosts] == [True, False, True, True, False]


def test_a_silence_hides_nothing_from_check():
    rig = Rig().step()
    silence(rig, maintenance=False)
    assert checked(rig.step())["status"] == "ok"
    rig.bounce(LINK, 2)
    assert checked(rig.step(3))["status"] == "warning"


def in_maintenance(rig):
    silence(rig, maintenance=True)
    rig.bounce(LINK, 5)


def failing_source(rig):
    rig.silent = set(rig.peer)
    rig.sources = (SourceHealth("ufm", START, START, error="refused"),)


def state_no_longer_given(rig):
    for end in rig.ends(LINK):
        del rig.gauges[end]["up"]
    rig.step(20)


@pytest.mark.parametrize(
    ("blind", "because"),
    [
        (in_maintenance, "a maintenance window hides faults on mlx5_0"),
        (failing_source, "(failing sources: ufm)"),
        (state_no_longer_given, "fabwatch cannot read mlx5_0"),
    ],
)
def test_check_says_why_it_cannot_tell(blind, because):
    rig = Rig().step(2)
    blind(rig)
    answer = checked(rig.step(5))
    assert answer["status"] == "unknown"
    assert answer["aborts_jobs"] is None
    assert because in answer["summary"]


def test_a_planned_link_that_was_never_read_is_unknown():
    rig = Rig()
    rig.silent = set(rig.ends(LINK))
    assert checked(rig.step(2))["summary"] == "fabwatch cannot read mlx5_0"


@pytest.mark.parametrize(("part", "status"), [("flap", "unknown"), ("pricing", "ok")])
def test_a_failing_part_makes_it_unknown_if_it_could_hide_a_fault(part, status):
    rig = Rig().step()
    rig.snapshot = replace(rig.snapshot, failed_parts=(part,))
    assert checked(rig)["status"] == status


def test_a_spare_port_is_no_fault_but_a_host_with_nothing_else_is_not_fine():
    rig = Rig()
    for name in ("h1:mlx5_9", "h9:mlx5_0"):
        rig.peer[name], rig.gauges[name], rig.counters[name] = name, {"up": 0, "enabled": 0}, {}
    rig.step(3)
    assert [checked(rig, host)["status"] for host in ("h1", "h9")] == ["ok", "unknown"]


def test_a_host_whose_adapter_has_vanished_is_one_to_drain():
    rig = Rig(plan=False, jobs=()).step(3)
    del rig.peer[LINK]
    assert checked(rig.step(4))["status"] == "unknown"
    answer = checked(rig.minutes(15))
    assert answer["status"] == "warning"
    assert answer["aborts_jobs"] is True
