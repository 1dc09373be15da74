from dataclasses import replace

import pytest

from fabwatch.engine.impact.what_if import what_if
from fabwatch.model.batch import SourceInfo
from fabwatch.model.controls import Remark, Silence
from fabwatch.model.snapshot import Inputs
from fabwatch.model.subnet import Manager, ManagerState
from tests.support.rig import Rig, job, names

A = Manager(0xA, 1, 5, ManagerState.MASTER, "s1")
B = Manager(0xB, 2, 0, ManagerState.STANDBY, "s2")
B_MASTER = B._replace(state=ManagerState.MASTER)
NO_MASTER = ("subnet_manager", "critical")


class Subnet(Rig):
    def __init__(self, managers=(A,), **options):
        super().__init__(interval=10, **options)
        self.managers = managers
        for name in self.peer:
            self.set(name, active=1, sm_lid=1)
        self.step(3)

    def batch(self):
        return replace(super().batch(), managers=self.managers)

    def relink(self, *ports):
        for name in ports:
            self.bounce(name)
            self.set_link(name, active=0)

    def activate(self):
        for name in self.peer:
            self.set(name, active=1)

    @property
    def loud(self):
        return [each for each in self.open if each[1] != "info"]


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
def test_no_master_pages_once_with_the_links_that_wait_for_it(restarts):
    rig = Subnet(jobs=(job(),))
    each = rig.restart if restarts else None
    rig.managers = ()
    assert rig.step(3, each).open == [NO_MASTER]
    rig.relink("h1:mlx5_0", "h4:mlx5_1", "l2:51")
    assert rig.minutes(8, each).open == [NO_MASTER]
    assert "the last was s1 (LID 1)" in rig.incident.summary
    assert "3 links stuck in Init" in rig.incident.summary
    assert {"h1:mlx5_0", "h4:mlx5_1", "s1:3"} < names(rig.incident.affected_ports)
    assert rig.incident.impact.gpus_affected == 512

    rig.managers = (A,)
    rig.step(2, each).activate()
    assert rig.step(2, each).loud == []
    assert rig.pages == [("opened", "subnet_manager"), ("resolved", "subnet_manager")]


def test_a_lost_answer_or_a_quick_restart_raises_nothing():
    rig = Subnet()
    for missed in (1, 2, 1):
        rig.managers = ()
        rig.step(missed).managers = (A,)
        rig.step()
    assert rig.events == []


def test_a_standby_gets_its_time_to_take_over():
    rig = Subnet((A, B))
    rig.managers = (B,)
    rig.step(5).managers = (B_MASTER,)
    assert rig.step().open == [("subnet_manager", "info")]
    assert "from s1 (LID 1) to s2 (LID 2)" in rig.incident.summary
    assert rig.minutes(6).open == rig.pages == []
    assert rig.snapshot.subnets[0].handovers == 1


def test_a_standby_that_does_not_take_over_is_no_master():
    rig = Subnet((A, B))
    rig.managers = (B,)
    assert rig.step(7).open == [NO_MASTER]
    assert "s2 (LID 2) is standby" in rig.incident.lead.cause


def test_two_masters_warn_unless_it_is_a_moment_of_a_handover():
    rig = Subnet()
    rig.managers = (A, B_MASTER)
    assert rig.step().open == []
    assert rig.step(2).open == [("subnet_manager", "warning")]
    rig.managers = (A, B)
    assert rig.step(3).open == []


@pytest.mark.slow
def test_managers_that_cannot_be_asked_are_unknown_and_end_no_incident():
    rig = Subnet()
    rig.managers = None
    assert rig.minutes(5).open == []
    assert rig.snapshot.subnets[0].is_sound is None
    rig.managers = ()
    rig.step(3).managers = None
    assert rig.minutes(20).open == [NO_MASTER]


@pytest.mark.parametrize("managers", [(A,), None])
def test_a_link_in_init_carries_nothing_and_warns_after_a_minute(managers):
    rig = Subnet(managers)
    rig.relink("h1:mlx5_0")
    (link,) = rig.step().snapshot.inactive_links
    assert rig.snapshot.working_gbps[link] == 0
    assert rig.step(5).loud == []
    assert rig.step().open == [("link_down", "warning")]
    assert "stuck in Init" in rig.incident.summary
    assert "eseat" not in rig.incident.lead.action
    rig.activate()
    assert rig.step(3).loud == []
    assert rig.snapshot.inactive_links == ()


def test_a_port_with_no_known_peer_that_was_never_active_warns():
    rig = Rig(plan=False)
    rig.set("h1:mlx5_0", active=0, sm_lid=0)
    assert rig.minutes(3).open == [("link_down", "warning")]
    assert "has ever reached this port" in rig.incident.lead.cause


def test_a_boot_may_spend_minutes_in_init_but_not_for_ever():
    rig = Subnet()
    rig.power_off("h1")
    rig.minutes(4).power_on("h1")
    for name in rig.ports_of("h1"):
        rig.set_link(name, active=0)
    assert rig.minutes(3).pages == []
    assert rig.minutes(3).loud == [("link_down", "warning")]


def test_ports_alone_show_that_nothing_makes_them_active():
    rig = Subnet(None)
    rig.relink("h1:mlx5_0", "h2:mlx5_1", "h3:mlx5_2")
    assert rig.minutes(2).loud == [NO_MASTER]
    assert rig.pages == [("opened", "subnet_manager")]


def test_a_link_that_became_active_meanwhile_proves_a_manager():
    rig = Subnet(None)
    rig.relink("h1:mlx5_0", "h2:mlx5_1", "h3:mlx5_2")
    rig.step().relink("h4:mlx5_3")
    rig.step().set_link("h4:mlx5_3", active=1)
    assert rig.minutes(2).loud == [("link_down", "warning")] * 3


def test_a_port_that_names_another_manager_shows_a_handover():
    rig = Subnet(None)
    for lid in (0, 1, 7):
        assert rig.open == []
        rig.set("h1:mlx5_0", sm_lid=lid)
        rig.step()
    assert rig.open == [("subnet_manager", "info")]
    assert "from LID 1 to LID 7" in rig.incident.summary
    assert rig.snapshot.subnets[0].is_sound is None


def test_a_link_that_flaps_keeps_its_own_incident():
    rig = Subnet()
    rig.bounce("h1:mlx5_0", 3)
    rig.step(2).managers = ()
    rig.relink("h1:mlx5_0")
    assert sorted(rig.minutes(2).loud) == [("flap", "warning"), NO_MASTER]


def test_no_link_may_be_taken_down_while_there_is_no_master():
    rig = Subnet(jobs=())
    rig.bounce("l0:51", 3)
    assert "safe to disable" in rig.step(2).incident.lead.action
    assert what_if(rig.rules, rig.snapshot, ["l1:51"])["safe"]

    rig.managers = ()
    answer = what_if(rig.rules, rig.step().snapshot, ["l1:51"])
    assert answer["verdict"] == "unsafe"
    assert "no master subnet manager" in answer["reasons"][0]
    (flap,) = (each for each in rig.step(2).snapshot.incidents if each.kind == "flap")
    assert flap.lead.action.startswith("Wait: with no master subnet manager")
    assert "disable" not in flap.lead.action


def test_a_master_that_went_with_its_link_is_told_from_one_that_stopped():
    rig = Subnet((A._replace(node="h2"),))
    rig.down("h2:mlx5_3")
    rig.minutes(2).down("h2:mlx5_0")
    rig.managers = ()
    (lead,) = (x.lead for x in rig.step(3).snapshot.incidents if x.kind == "subnet_manager")
    assert "cut off: h2:mlx5_0 ↔ l0:2 went down with it" in lead.cause
    assert lead.action.startswith("Bring h2 (LID 1) back")


def test_ports_that_become_active_one_by_one_do_not_page_one_by_one():
    rig = Subnet(None)
    rig.relink("h1:mlx5_0", "h2:mlx5_1", "h3:mlx5_2")
    rig.minutes(2).set_link("h1:mlx5_0", active=1)
    rig.step(2).set_link("h2:mlx5_1", active=1)
    assert rig.step(2).pages == [("opened", "subnet_manager"), ("resolved", "subnet_manager")]
    assert rig.minutes(1).loud == [("link_down", "warning")]


@pytest.mark.parametrize("maintenance", [False, True])
def test_a_silence_of_the_only_stuck_host_does_not_hide_that_there_is_no_master(maintenance):
    rig = Subnet()
    silence = Silence(
        1, rig.now, rig.now + 900, Remark(0), patterns=("h1",), maintenance=maintenance
    )
    rig.inputs["silences"] = (silence,)
    rig.step().managers = ()
    rig.relink("h1:mlx5_0")
    assert rig.minutes(2).loud == [NO_MASTER]
    assert rig.incident.silenced_until is None


@pytest.mark.parametrize(("other", "incidents"), [(A, 1), (B_MASTER, 2)])
def test_two_collectors_miss_one_master_once(other, incidents):
    rig = Subnet()
    for theirs in ((other,), (), (), ()):
        rig.now += rig.interval
        rig.managers = (A,) if theirs else ()
        second = replace(rig.batch(), source=SourceInfo("second"), managers=theirs)
        rig.snapshot, _ = rig.engine.step(rig.now, [rig.batch(), second], Inputs(rig.plan))
    assert rig.open == [NO_MASTER] * incidents
