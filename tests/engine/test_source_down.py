from dataclasses import replace

import pytest

from fabwatch.model.source_health import DeadTarget, Exclusion, SourceHealth
from tests.support.rig import START, Rig, names


def working(rig):
    rig.sources = (SourceHealth("fabric", START, last_success=rig.now),)


def test_a_failing_source_is_one_incident_and_not_a_healthy_fabric():
    rig = Rig()
    rig.step(3, lambda: working(rig))
    rig.silent = set(rig.peer)
    rig.sources = (SourceHealth("fabric", START, rig.now, error="no port answered"),)
    assert rig.step(2).open == []
    assert rig.minutes(20).open == [("source_down", "critical")]
    assert rig.incident.lead.summary.endswith("for 22 min, so no link is being read")
    assert rig.incident.lead.cause == "no port answered"
    rig.silent = set()
    assert rig.minutes(6, lambda: working(rig)).open == []


def test_incidents_outlast_their_source():
    rig = Rig().step()
    rig.down("l0:51")
    rig.minutes(7).silent = set(rig.peer)
    assert ("link_down", "warning") in rig.minutes(60).open


def test_one_down_sample_before_a_blackout_is_no_link_down():
    rig = Rig(interval=10).step()
    rig.down("l0:51")
    rig.step().silent = set(rig.peer)
    assert rig.minutes(10).pages == []


def test_nodes_that_stop_answering_make_one_incident():
    rig = Rig()
    rig.step(3, lambda: working(rig)).silent = {*rig.ports_of("s1"), *rig.ports_of("h2")}
    assert rig.minutes(17, lambda: working(rig)).open == [("source_down", "warning")]
    assert rig.incident.lead.summary == "No counters from 2 nodes: h2, s1"


def test_saturated_counters_make_one_incident_that_prints_the_command():
    rig = Rig()
    rig.add("l0:1", link_downs=255)
    rig.add("s2:3", symbol_errors=65535)
    assert rig.step(2, lambda: working(rig)).open == [("source_down", "warning")]
    assert names(rig.incident.affected_ports) == {"l0:1", "s2:3"}
    lead = rig.incident.lead
    assert "hides new link downs or symbol errors on 2 ports: l0:1, s2:3" in lead.summary
    assert "`perfquery -R LID 1`, with the LID of l0:1; `perfquery -R LID 3`" in lead.action


def test_an_adapters_saturated_counter_is_cleared_on_its_host():
    rig = Rig()
    rig.add("h2:mlx5_3", symbol_errors=65535)
    lead = rig.step(2, lambda: working(rig)).incident.lead
    assert lead.summary == "A full counter hides new symbol errors on h2:mlx5_3"
    assert "`perfquery -R -C mlx5_3 -P 1` on h2." in lead.action


def test_silence_counts_only_from_when_fabwatch_started():
    rig = Rig(interval=10)
    rig.step(3, lambda: working(rig)).silent = set(rig.ports_of("h2"))
    started = rig.now = rig.now + 3600

    def restarted():
        rig.sources = (SourceHealth("fabric", started, last_success=rig.now),)

    assert rig.minutes(4, restarted).open == []
    assert rig.minutes(2, restarted).open == [("source_down", "warning")]


def running(rig, minutes, *others, **health):
    """The rig's own source works, beside any others."""

    def sweep():
        rig.sources = (SourceHealth("rig", START, rig.now, **health), *others)

    return rig.minutes(minutes, sweep)


def test_a_failing_scheduler_hides_no_silent_node():
    rig, slurm = Rig(), SourceHealth("slurm", START, error="no answer")
    running(rig, 3, slurm).silent = set(rig.ports_of("h2"))
    summaries = {x.lead.summary for x in running(rig, 17, slurm).snapshot.incidents}
    assert "No counters from 1 node: h2" in summaries


def test_silent_nodes_do_not_recover_because_their_source_fails():
    rig = Rig()
    running(rig, 3).silent = set(rig.ports_of("h2"))
    running(rig, 17).silent = set(rig.peer)
    rig.sources = (replace(rig.sources[0], error="no answer"),)
    summaries = {x.lead.summary for x in rig.minutes(30).snapshot.incidents}
    failed = "Source rig has given nothing for 30 min, so no link is being read"
    assert summaries == {"No counters from 1 node: h2", failed}
    assert sorted(rig.open) == [("source_down", "critical"), ("source_down", "warning")]


@pytest.mark.parametrize(("failing", "severity"), [("rig", "critical"), ("slurm", "warning")])
def test_a_failing_source_is_critical_only_if_no_other_reads_a_link(failing, severity):
    rig = Rig().step(3)
    rig.silent, failed = set(rig.peer) if failing == "rig" else set(), rig.now

    def report():
        rig.sources = tuple(
            SourceHealth(x, START, failed, "no answer")
            if x == failing
            else SourceHealth(x, START, rig.now)
            for x in ("rig", "slurm")
        )

    assert rig.minutes(20, report).open == [("source_down", severity)]


def test_silence_from_every_node_is_critical_though_the_source_works():
    rig = running(Rig(), 3)
    rig.silent = set(rig.peer)
    assert running(rig, 17).open == [("source_down", "critical")]


@pytest.mark.parametrize("node", ["h2", "never-seen"])
def test_a_dead_target_warns_though_no_node_falls_silent(node):
    rig = Rig(interval=10)
    dead = (DeadTarget(f"{node}:9400", node, START, "Connection refused"),)
    assert running(rig, 4, dead_targets=dead).open == []
    lead = running(rig, 2, dead_targets=dead).incident.lead
    assert lead.summary == f"Source rig cannot read 1 of its targets: {node}:9400"
    assert lead.severity == "warning"
    assert lead.cause == "Connection refused"


def test_the_dead_target_of_a_host_that_is_off_is_left_to_its_incident():
    rig = running(Rig(), 3)
    rig.power_off("h2")
    dead = (DeadTarget("h2:9100", "h2", rig.now, "Connection refused"),)
    assert [kind for kind, _ in running(rig, 30, dead_targets=dead).open] == ["node_down"]


def test_an_excluded_host_raises_nothing_even_through_its_switch_ports():
    rig, exclusions = Rig(), (Exclusion(("h[12]",)),)
    running(rig, 3).silent = {*rig.ports_of("h1"), *rig.ports_of("h2")}
    running(rig, 1, exclusions=exclusions).down("h1:mlx5_0")
    rig.power_off("h2")
    for _ in range(4):
        rig.bounce("h1:mlx5_1")
        running(rig, 5, exclusions=exclusions)
    assert rig.events == []
    assert rig.snapshot.down_links == ()
    unseen = {rig.snapshot.wiring.ports[x].node for x in rig.snapshot.unseen_host_ports}
    assert unseen == {"h1", "h2"}


def test_excluding_a_host_ends_its_open_incident():
    rig = running(Rig(), 3)
    rig.down("h1:mlx5_0")
    assert running(rig, 7).open == [("link_down", "warning")]
    rig.silent = set(rig.ports_of("h1"))
    assert running(rig, 7, exclusions=(Exclusion(("h1",)),)).open == []


def test_the_links_of_an_excluded_switch_are_watched_from_their_other_ends():
    rig, exclusions = Rig(), (Exclusion(("l0",)),)
    running(rig, 3).silent = set(rig.ports_of("l0"))
    assert running(rig, 20, exclusions=exclusions).events == []
    rig.down("h1:mlx5_0")
    assert running(rig, 7, exclusions=exclusions).open == [("link_down", "warning")]


def test_a_host_that_another_source_reads_is_not_excluded():
    rig = Rig()
    other = SourceHealth("mlxlink", START, START + 1e6, exclusions=(Exclusion(("h1",)),))
    running(rig, 3, other).down("h1:mlx5_0")
    assert running(rig, 7, other).open == [("link_down", "warning")]
