"""An action that takes a link down says first what that would do to running jobs."""

from dataclasses import replace

import pytest

from fabwatch.model.subnet import Manager, ManagerState
from fabwatch.model.topology import Details, Module, Topology
from fabwatch.report.hardware import work_list
from tests.support.rig import HALF, Rig, job, port

LINK, TRUNK = "h1:mlx5_0", "l0:51"
JOB = job("1002", nodes=("h1", "h2"))
ABORTS = "Drain h1 first; job 1002 would abort. "
EVERY_HOST = tuple(f"h{number}" for number in range(1, 9))


def action(rig):
    return rig.incident.to_json()["action"]


def flap(rig, link=LINK):
    rig.bounce(link, 2)
    return rig.step(3)


def slow(rig, link=LINK):
    rig.set_link(link, **HALF)
    return rig.step(3)


def errors(rig, link=LINK):
    rig.rate(link, symbol_errors=100)
    return rig.step(8)


def drift(rig):
    rig.set(LINK, raw_ber=1e-11)
    rig.minutes(90).set(LINK, raw_ber=1e-8)
    return rig.minutes(45)


def dirt(rig):
    rig.set_link(LINK, rx_power_dbm=0, tx_power_dbm=1)
    rig.step(5).set(LINK, rx_power_dbm=-5)
    return rig.minutes(15)


def swapped_cables(rig):
    moved = {"h1:mlx5_0": port("l1:1"), "h1:mlx5_1": port("l0:1")}
    links = tuple(x._replace(b=moved.get(str(x.a), x.b)) for x in rig.plan.links)
    rig.discovered = Topology(rig.plan.nodes, links)
    return rig.step(2)


def two_pods(comm_share=0.3, profile="data", **overrides):
    jobs = (job(nodes=EVERY_HOST, profile=profile, comm_share=comm_share),)
    return Rig(hosts=8, pods=2, jobs=jobs, impact={"routing": "adaptive"}, **overrides).step()


@pytest.mark.parametrize("fault", [flap, slow, errors, drift, dirt, swapped_cables])
def test_work_on_a_busy_hosts_link_begins_with_draining_it(fault):
    assert action(fault(Rig(jobs=(JOB,)).step())).startswith(ABORTS)


def test_an_action_that_touches_nothing_has_no_warning():
    rig = Rig(jobs=(JOB,)).step()
    rig.bounce(LINK)
    assert action(rig.step(3)).startswith("None yet.")


@pytest.mark.parametrize(
    ("jobs", "inputs", "said"),
    [
        (None, {}, "Drain h1 first; any job there would abort, and with no job source it is unk"),
        ((), {}, "Drain h1 first; no job runs there now, but one could start."),
        ((), {"jobs_stale": True}, "Drain h1 first; the scheduler does not answer, so it is unk"),
        ((job(nodes=("a", "b")),), {}, "Drain h1 first; it is not matched to a scheduler's host"),
        ((job(nodes=("h1",)),), {}, "Drain h1 first; train may need the link"),
        ((), {"unschedulable": frozenset({"h1"})}, "No job runs on h1, and none can start there."),
    ],
)
def test_a_host_is_called_idle_only_when_that_is_known(jobs, inputs, said):
    rig = Rig(jobs=jobs)
    rig.inputs |= inputs
    assert action(flap(rig.step())).startswith(said)


def test_with_no_cabling_the_effect_of_work_on_a_switch_port_is_unknown():
    rig = Rig(plan=False, jobs=(JOB,)).step()
    rig.set(TRUNK, **HALF)
    assert "the effect on jobs is unknown: the far end of l0:51" in action(rig.step(3))


def test_advice_follows_the_jobs_while_a_fault_waits_to_clear_and_over_a_restart():
    rig = slow(Rig(jobs=()).step())
    rig.set_link(LINK, lanes=4, speed_gbps=400)
    rig.step().restart().jobs = (JOB,)
    assert rig.step().incident.cleared_at
    assert action(rig).startswith(ABORTS + "Reseat")


def test_a_flapping_link_counts_as_in_use_until_it_stays_down():
    rig = flap(Rig(jobs=(JOB,)).step())
    rig.down(LINK)
    assert action(rig.step()).startswith(ABORTS)
    assert "the link carries nothing, so no running job would notice" in action(rig.minutes(6))


def one_cable(rig):
    links = (x._replace(cable="C-1") if str(x.b) in ("l0:3", "l0:1") else x for x in rig.plan.links)
    rig.plan = Topology(rig.plan.nodes, tuple(links))


def one_module(rig):
    rig.details = dict.fromkeys(("l0:3", "l0:1"), Details(Module(serial="S1")))


@pytest.mark.parametrize("shared", [one_cable, one_module])
def test_a_breakout_cable_or_twin_module_takes_its_healthy_links_down_too(shared):
    rig = Rig(jobs=(JOB,))
    shared(rig)
    said = action(flap(rig.step(), "h3:mlx5_0"))
    assert said.startswith("Drain h1, h3 first; job 1002 would abort.")


def test_reseating_a_directors_board_takes_down_all_its_links():
    rig = Rig(jobs=(JOB,))
    nodes = (x._replace(chassis="core1") if x.name in ("l0", "s1") else x for x in rig.plan.nodes)
    rig.plan = Topology(tuple(nodes), rig.plan.links)
    assert "first; job 1002 would abort. Reseat board l0" in action(slow(rig.step(), TRUNK))


@pytest.mark.parametrize("link", ["h1:mlx5_0/pcie", "h1:gpu0/link0"])
def test_work_inside_a_host_aborts_even_a_job_on_one_gpu(link):
    rig = Rig(jobs=(job("1002", nodes=("h1",), gpus=1),))
    rig.peer[link], rig.gauges[link], rig.counters[link] = link, {"up": 1, "lanes": 4}, {}
    assert action(slow(rig.step(2), link)).startswith(ABORTS)


@pytest.mark.parametrize(
    ("job_is", "before", "after"),
    [
        ({"comm_share": 0.02}, "Taking the link down is safe", "it is safe to disable s1:1"),
        ({}, "Taking the link down is probably safe", "if a loss of up to 23% is acceptable"),
        (
            {"profile": "expert"},
            "This takes the link down, which is not safe",
            "only if the fault costs more",
        ),
    ],
)
def test_work_between_switches_is_safe_only_by_the_high_estimate(job_is, before, after):
    said = action(flap(two_pods(**job_is), TRUNK))
    assert said.startswith(before)
    assert after in said.partition("replace the cable.")[2]


def actions(rig):
    warnings = (each for each in rig.snapshot.incidents if each.severity != "info")
    return [each.lead.action for each in sorted(warnings, key=lambda x: x.id)]


def test_of_two_parallel_links_only_one_may_be_disabled():
    first, second = actions(errors(errors(two_pods(0.02), TRUNK), "l0:52"))
    assert "safe to disable s1:1" in first
    assert "Do not disable it as well as other faulty links: it would abort" in second


def test_a_link_is_not_disabled_if_that_leaves_only_one_that_flaps():
    first, _ = actions(flap(errors(two_pods(0.02), TRUNK), "l0:52"))
    assert "it would leave only links that flap: l0:52" in first
    assert "safe to disable" not in first


@pytest.mark.parametrize("fault", [flap, errors])
def test_advice_follows_the_link_as_it_is_disabled_and_enabled(fault):
    rig = fault(two_pods(0.02), TRUNK)
    advised = action(rig)
    rig.rates.clear()
    rig.down(TRUNK)
    rig.set(TRUNK, enabled=0)
    said = action(rig.step())
    assert said.startswith("The link is disabled, so no running job would notice. ")
    assert said.endswith("Then enable l0:51 again.")
    assert "to disable" not in said
    rig.set_link(TRUNK, up=1, enabled=1)
    assert action(rig.step()) == advised


def test_in_a_storm_the_links_that_are_not_assessed_are_referred_to_what_if():
    rig = Rig(rails=12, jobs=(), shared={"links": 100}).step()
    for leaf in range(12):
        rig.set_link(f"l{leaf}:51", **HALF)
        rig.set_link(f"l{leaf}:52", **HALF)
    said = actions(rig.step(3))
    assert sum(each.startswith("Taking the link down is safe") for each in said) == 16
    assert sum("unknown: run `fabwatch what-if l" in each for each in said) == 8


def test_a_work_list_does_not_pass_off_a_cleared_incidents_advice_as_current():
    rig = slow(Rig(jobs=()).step())
    assert work_list([rig.incident.to_json()])[0]["action"].startswith("Drain h1 first")
    rig.set_link(LINK, lanes=4, speed_gbps=400)
    (cleared,) = rig.minutes(10).snapshot.resolved
    assert work_list([cleared.to_json()])[0]["action"].startswith("Ask `fabwatch what-if` first")


def test_work_on_the_only_subnet_managers_link_begins_with_starting_another():
    rig, managers = Rig(jobs=()), [Manager(0xA, 1, 5, ManagerState.MASTER, "h1")]
    rig.batch = lambda: replace(Rig.batch(rig), managers=tuple(managers))
    assert action(flap(rig.step())).startswith("Start another subnet manager before this: ")
    managers.append(Manager(0xB, 2, 0, ManagerState.STANDBY, "h2"))
    assert action(rig.step()).startswith("Drain h1 first")


def test_replacing_the_part_that_a_switchs_links_share_counts_its_other_links():
    rig = Rig(hosts=8, jobs=(job("1002", nodes=("h7", "h8")),)).step()
    for name in ("l0:1", "l0:2", "l0:3"):
        rig.down(name)
    rig.minutes(7).tell("repaired").minutes(5)
    assert "job 1002 would abort. Replace the part that these links share" in action(rig)


def test_a_link_that_is_up_again_is_left_alone():
    rig = Rig(jobs=(JOB,)).step()
    rig.down(LINK)
    assert "Reseat" in action(rig.minutes(7))
    rig.up(LINK)
    assert action(rig.step()) == "None, while it stays up."
