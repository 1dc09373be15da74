from fabwatch.model.snapshot import SourceHealth
from tests.support.rig import START, Rig, names


def working(rig):
    rig.sources = (SourceHealth("fabric", START, last_success=rig.now),)


def test_a_failing_source_is_one_warning_and_not_a_healthy_fabric():
    rig = Rig()
    rig.step(3, lambda: working(rig))
    rig.silent = set(rig.peer)
    rig.sources = (SourceHealth("fabric", START, rig.now, error="no port answered"),)
    assert rig.step(2).open == []
    assert rig.minutes(20).open == [("source_down", "warning")]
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
    assert "ibqueryerrors --clear-errors" in rig.incident.lead.action


def test_silence_counts_only_from_when_fabwatch_started():
    rig = Rig(interval=10)
    rig.step(3, lambda: working(rig)).silent = set(rig.ports_of("h2"))
    started = rig.now = rig.now + 3600

    def restarted():
        rig.sources = (SourceHealth("fabric", started, last_success=rig.now),)

    assert rig.minutes(4, restarted).open == []
    assert rig.minutes(2, restarted).open == [("source_down", "warning")]
