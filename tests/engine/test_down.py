import pytest

from fabwatch.model.job import Job
from tests.support.rig import Rig, names

LINK = "h1:mlx5_0"
JOB = (Job("train", ("h1", "h2"), 8),)


def reboot(rig, host):
    """Off, then the two further downs that firmware and driver cause."""
    rig.power_off(host)
    rig.minutes(5)
    for name in rig.ports_of(host):
        rig.up(name)
    rig.step()
    for name in rig.ports_of(host):
        rig.bounce(name)
    rig.step()
    rig.power_on(host)
    rig.step()
    for name in rig.ports_of(host):  # The driver takes the adapters one at a time.
        rig.bounce(name)
        rig.step(1 if rig.interval < 120 else 0)
    rig.minutes(30)


def test_a_link_that_stays_down_warns_after_five_minutes_and_clears():
    rig = Rig().step()
    rig.down(LINK)
    assert rig.minutes(5).pages == []
    assert rig.minutes(1).open == [("link_down", "warning")]
    assert names(rig.incident.ports) == {LINK, "l0:1"}
    rig.up(LINK)
    assert rig.minutes(10).open == []
    assert rig.pages == [("opened", "link_down"), ("resolved", "link_down")]


@pytest.mark.parametrize(("plan", "expected"), [(True, [("link_down", "warning")]), (False, [])])
def test_a_port_never_seen_up_matters_only_if_it_is_planned(plan, expected):
    rig = Rig(plan=plan)
    rig.set_link(LINK, up=0)
    assert rig.minutes(10).open == expected


@pytest.mark.parametrize("interval", [10, 60, 300])
@pytest.mark.parametrize("rails", [2, 4])
def test_a_reboot_of_an_idle_host_is_one_info(interval, rails):
    rig = Rig(interval=interval, rails=rails).step(2)
    reboot(rig, "h1")
    assert {(x.incident.id, x.incident.kind, x.incident.severity) for x in rig.events} == {
        (1, "node_down", "info")
    }
    assert rig.open == []


def test_a_host_with_one_link_shows_its_reboot_by_silence_and_reset():
    rig = Rig(interval=10, rails=1).step(2)
    rig.power_off("h1")
    for _ in range(2):
        rig.minutes(1).up(LINK)
        rig.minutes(1).down(LINK)
    rig.power_on("h1")
    rig.minutes(1).bounce(LINK)
    assert rig.minutes(20).events == []


@pytest.mark.parametrize(("was_off", "boots_for"), [(True, 0), (True, 6), (False, 0)])
def test_a_long_down_of_a_hosts_only_link_is_explained_by_its_return(was_off, boots_for):
    rig, explained = Rig(rails=1).step(2), []

    def note():
        explained.extend(x.explained for x in rig.snapshot.bounces)

    rig.power_off("h1") if was_off else rig.down(LINK)
    assert rig.minutes(20, note).open == [("link_down", "warning")]
    rig.up(LINK)
    rig.minutes(boots_for, note).power_on("h1")
    rig.minutes(20, note).bounce(LINK)
    assert explained == [False, True][: 1 + was_off]
    assert (("flap", "warning") in rig.step(3).open) != was_off


def test_a_bounce_beside_links_that_were_shut_down_is_no_outage_of_their_switch():
    rig = Rig(interval=10).step(3)
    for name in ("s1:1", "s1:2", "s1:3"):
        rig.down(name)
        rig.set(name, enabled=0)
    rig.step().bounce("s1:4")
    assert rig.step(3).open == [("flap", "info")]


def test_a_switch_that_goes_with_one_link_left_did_not_lose_that_one_together():
    rig = Rig(interval=10).step(3)
    for name in ("s1:1", "s1:2", "s1:3"):
        rig.down(name)
        rig.set(rig.peer[name], enabled=0)
    rig.step().down("s1:4")
    rig.silent |= set(rig.ports_of("s1"))
    assert rig.step(2).incident.lead.summary == (
        "s1 lost 1 of its 4 links, as others went down for another reason"
    )


def test_a_host_seen_only_by_itself_shows_its_reboot_by_silence_and_reset():
    rig = Rig(plan=False).step(2)
    rig.silent |= set(rig.ports_of("h1"))
    rig.minutes(4).power_on("h1")
    rig.step().add(LINK, link_downs=2)
    assert rig.minutes(10).events == []


def test_a_link_that_flaps_after_a_reboot_is_still_found():
    rig = Rig().step(2)
    rig.power_off("h1")
    rig.minutes(3).power_on("h1")
    rig.minutes(8, lambda: rig.bounce(LINK))
    assert rig.pages == [("opened", "flap")]


def test_a_link_that_does_not_return_with_its_host_is_down():
    rig = Rig().step(2)
    rig.power_off("h1")
    rig.minutes(8).power_on("h1")
    rig.set_link(LINK, up=0)
    assert rig.minutes(3).pages == []
    assert rig.minutes(10).open == [("link_down", "warning")]


def test_a_host_that_takes_a_job_with_it_pages():
    rig = Rig(jobs=JOB).step(2)
    rig.power_off("h1")
    assert rig.minutes(20).pages == [("opened", "node_down")]
    assert rig.incident.impact.jobs == ("train",)


def test_with_no_job_source_a_busy_host_pages_only_if_it_stays_away():
    rig = Rig()
    rig.load(0.5)
    rig.step(3).power_off("h1")
    assert rig.minutes(10).pages == []
    assert rig.minutes(10).pages == [("opened", "node_down")]
    assert rig.snapshot.impact.gpu_hours_lost.high == 0


@pytest.mark.parametrize(("switch", "rails"), [("l1", 4), ("s1", 4), ("l0", 1)])
def test_a_dead_switch_is_one_incident(switch, rails):
    rig = Rig(rails=rails).step(2)
    rig.power_off(switch)
    assert rig.minutes(20).open == [("node_down", "warning")]
    assert names(rig.incident.ports) == {x for each in rig.ports_of(switch) for x in rig.ends(each)}
    rig.power_on(switch)
    assert rig.minutes(20).pages == [("opened", "node_down"), ("resolved", "node_down")]


@pytest.mark.slow
@pytest.mark.parametrize("rails", [1, 4])
def test_in_band_a_dead_leaf_takes_its_adapters_out_of_sight(rails):
    rig = Rig(rails=rails, interval=10, jobs=JOB).step(2)
    rig.power_off("l0")
    rig.silent |= {f"h{host}:mlx5_0" for host in (1, 2, 3, 4)}
    assert [kind for kind, _ in rig.minutes(8).open] == ["node_down"]
    assert rig.incident.impact.jobs == ("train",)
    rig.power_on("l0")
    rig.step().silent = set()
    assert {event.incident.id for event in rig.minutes(15).events} == {1}
    assert rig.open == []


def test_rebooting_every_host_does_not_accuse_the_switches():
    rig = Rig().step(2)
    for host in ("h1", "h2", "h3", "h4"):
        rig.power_off(host)
    assert rig.minutes(10).open == [("node_down", "info")]
    assert rig.incident.summary.startswith("4 nodes went away together: h1, h2, h3, h4.")


def test_a_host_in_a_reboot_loop_pages():
    rig = Rig().step(2)
    for _ in range(7):
        rig.power_off("h1")
        rig.minutes(3).power_on("h1")
        rig.minutes(3)
    assert rig.pages == [("opened", "node_down")]


def test_links_that_bounce_together_with_no_restart_are_no_crash_but_warn_if_they_repeat():
    rig = Rig(rails=2, jobs=JOB).step(2)
    for name in rig.ports_of("h1"):
        rig.bounce(name)
    assert rig.minutes(20).pages == []
    assert 0 < rig.snapshot.impact.gpu_hours_lost.expected < 8 * 60 / 3600
    for name in rig.ports_of("h1"):
        rig.bounce(name)
    assert rig.step().pages == [("opened", "node_down")]
    assert "together, 2 times" in rig.incident.summary


def test_a_link_that_is_back_says_so_while_its_incident_waits_to_clear():
    rig = Rig().step()
    rig.down(LINK)
    assert "cleared" not in rig.minutes(7).incident.summary
    rig.up(LINK)
    assert "cleared at" in rig.step().incident.summary


def test_a_reboot_and_a_clear_during_a_blackout_page_no_one():
    rig = Rig()
    rig.counters["l0:1"]["link_downs"] = 0
    rig.step(2).silent = set(rig.peer)
    rig.minutes(30).counters = {x: {"link_downs": 0, "tx_bytes": 0} for x in rig.peer}
    for name in rig.ports_of("h1"):
        rig.add(rig.peer[name], link_downs=3)
    rig.silent = set()
    assert rig.minutes(5).pages == []


def test_a_switch_that_only_its_hosts_tell_of_is_not_down_for_being_unheard():
    rig = Rig(hosts=2, rails=4, jobs=JOB)
    rig.plan = type(rig.plan)(rig.plan.nodes, rig.plan.links[:8])
    rig.silent = {name for name in rig.peer if name[0] != "h"}
    rig.step(2).bounce("h1:mlx5_0")
    rig.bounce("h2:mlx5_0")
    assert "node_down" not in {kind for kind, _ in rig.minutes(5).open}


def test_a_node_renamed_during_its_outage_is_not_judged_by_another():
    rig = Rig().step(2)
    for name in rig.ports_of("h2"):
        rig.bounce(name)
    (outage,) = rig.step().engine._ingest._down_log.restarts.outages.values()
    rig.engine._ingest._down_log.restarts.outages = {"renamed": outage}
    rig.power_on("h1")
    rig.step()
    assert not outage.restarted
