"""When wrong forwarding tables are believed, what they cost, and what they explain."""

from dataclasses import replace

import numpy as np
import pytest

from fabwatch.engine.detectors.routing import detector
from fabwatch.engine.impact.what_if import what_if
from fabwatch.model.controls import Remark, Silence
from fabwatch.model.job import Outcome
from fabwatch.model.log_line import Endpoint, LineType, LogLine, Origin
from fabwatch.model.routes import NO_ROUTE, Dump, ForwardingTable, Routes
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.subnet import Manager, ManagerState
from fabwatch.web.fitness import check
from tests.support.rig import START, Rig, job, names, triple

MASTER = (Manager(1, 1, 0, ManagerState.MASTER),)
BLACKHOLE = [("routing", "critical")]


class Fabric(Rig):
    """Host hN has LID N. h1 to h4 are on l0 and the rest on l1. Odd LIDs cross s1."""

    def __init__(self, is_live=True, interval=10, pods=2, **more):
        self._leaves = [f"l{x}" for x in range(pods)]
        super().__init__(hosts=8, rails=1, pods=pods, interval=interval, **more)
        self.sources = tuple(
            SourceHealth(x, START, last_success=START + 1e6) for x in ("rig", "log") if is_live
        )
        self.dump = self.managers = None
        self.route()

    def route(self, spine=None):
        self.tables = {x: [NO_ROUTE] * 9 for x in (*self._leaves, "s1", "s2")}
        for lid in range(1, 9):
            leaf = (lid - 1) * len(self._leaves) // 8
            for name in self._leaves:
                self.tables[name][lid] = lid if name == f"l{leaf}" else 50 + (spine or 2 - lid % 2)
            self.tables["s1"][lid] = self.tables["s2"][lid] = leaf + 1

    def routes(self):
        tables = self.tables.items()
        return Routes(tuple(ForwardingTable(x, None, np.uint8(out)) for x, out in tables))

    def read(self, without=()):
        """Dump the tables, and go on for half a minute."""
        last, state = self.dump, str(self.tables)
        is_same = bool(last) and state == self._state
        times = {x: last.read_at[x] if x in without else self.now for x in self.tables}
        self.dump = Dump(last.routes if is_same else self.routes(), times, self.now, is_same)
        self._state = state
        return self.step(3)

    def settled(self):
        return self.step().read().read()

    def batch(self):
        return replace(super().batch(), dump=self.dump, managers=self.managers)

    def disable(self, name):
        self.set(name, up=0, enabled=0)
        return self.step(3)

    def says(self, *lines, origin=Origin.MANAGER):
        self.lines = [LogLine(x, origin, "", Endpoint(), time=self.now, reason=y) for x, y in lines]
        return self.step(4)

    def verdict(self, name):
        return next(x.verdict for x in self.snapshot.jobs if x.job.name == name)


def test_a_disabled_port_is_an_incident_once_later_tables_still_route_into_it():
    fabric = Fabric().settled().disable("l0:51").minutes(2)
    assert not fabric.events  # The tables are older than the change.
    incident = fabric.read().incident
    assert fabric.open == BLACKHOLE
    assert incident.summary == (
        "Routes still lead into l0:51, which is disabled, so h1, h2 and 2 more cannot reach"
        " h5:mlx5_0, h7:mlx5_0; and h5, h6 and 2 more cannot reach h1:mlx5_0, h3:mlx5_0"
    )
    assert names(incident.ports) == {"l0:51", "s1:1"}
    assert incident.lead.evidence["destinations"] == ["h1", "h3", "h5", "h7"]
    assert "Adaptive routing" in incident.lead.cause


@pytest.mark.parametrize("mend", ["enable", "reroute"])
def test_it_outlasts_a_restart_and_resolves_once_the_routes_are_right(mend):
    fabric = Fabric().settled().disable("l0:51").read()
    fabric.dump = None
    assert fabric.restart().minutes(2).read().read().open == BLACKHOLE
    if mend == "enable":
        fabric.set("l0:51", up=1, enabled=1)
        fabric.step(3)
    else:
        fabric.route(spine=2)
        fabric.read()
    assert fabric.step().pages == [("opened", "routing"), ("resolved", "routing")]


def test_the_moments_of_a_reroute_raise_nothing():
    fabric = Fabric().settled()
    fabric.down("l0:51")
    fabric.step().read()  # The manager has not had time.
    fabric.tables["s2"][1] = 2
    fabric.read()  # Torn: a loop, and routes that are still to be moved.
    fabric.route(spine=2)
    fabric.read().read()
    fabric.up("l0:51")
    fabric.step().read()
    assert "routing" not in {x.kind for event in fabric.events for x in event.incident.findings}


@pytest.mark.parametrize(
    ("switch", "port", "text"),
    [
        ("s1", NO_ROUTE, "s1 has no route to LID 5, so h1, h2, h3, h4 cannot reach h5:mlx5_0"),
        ("s1", 1, "The routes to LID 5 go round in a loop through "),
        ("l0", 2, "l0:2 delivers what is meant for LID 5 to the wrong place, so h1, h2, h3, h4 "),
    ],
)
def test_a_wrong_entry_needs_a_second_dump(switch, port, text):
    fabric = Fabric().settled()
    fabric.tables[switch][5] = port
    assert not fabric.read().open
    assert fabric.read().open == BLACKHOLE
    assert fabric.incident.summary.startswith(text)


def test_a_credit_loop_is_a_warning_that_cuts_no_host_off():
    fabric = Fabric(pods=4).settled()
    assert not fabric.events
    fabric.tables["s1"][5], fabric.tables["l1"][5] = 2, 52  # Down to l1, and up again.
    assert not fabric.read().read().open  # One such turn makes no cycle.
    fabric.tables["s2"][8], fabric.tables["l0"][8] = 1, 51
    assert fabric.read().read().open == [("routing", "warning")]
    assert fabric.incident.lead.evidence["problem"] == "credit_loop"
    assert set(fabric.incident.lead.evidence["switches"]) == {"l0", "l1", "s1", "s2"}
    assert not fabric.incident.affected_ports
    fabric.route()
    assert not fabric.read().step().open


def test_a_check_that_takes_several_steps_keeps_its_incident_meanwhile(monkeypatch):
    monkeypatch.setattr(detector, "_BLOCKS_PER_STEP", 1)
    fabric = Fabric().step().read().step(5)
    fabric.tables["s1"][5] = NO_ROUTE
    assert not fabric.read().read().open  # In one piece, these two dumps would have opened it.
    assert fabric.step(5).open == BLACKHOLE
    fabric.route()
    assert fabric.read().open == BLACKHOLE
    assert fabric.step(6).pages == [("opened", "routing"), ("resolved", "routing")]


def test_a_summary_names_no_host_as_cut_off_from_itself():
    fabric = Fabric().settled()
    fabric.tables["l0"][1], fabric.tables["l0"][2] = NO_ROUTE, NO_ROUTE
    lost = fabric.read().read().incident.summary.partition(", so ")[2]
    assert lost == "h3, h4, h5, h6 and 2 more cannot reach h1:mlx5_0, h2:mlx5_0"


def test_two_faults_of_one_switch_are_both_told():
    fabric = Fabric().settled()
    fabric.tables["l0"][5], fabric.tables["l0"][6] = 60, 61
    incident = fabric.read().read().incident
    assert "l0:60" in incident.summary
    assert "l0:61" in incident.summary
    assert {"h5:mlx5_0", "h6:mlx5_0"} < names(incident.affected_ports)


def test_many_faults_of_one_problem_are_one_incident():
    fabric = Fabric().settled()
    for lid in range(2, 8):
        fabric.set(f"l{(lid - 1) // 4}:{lid}", up=0, enabled=0)
    assert fabric.step(3).read().incident.lead.subject.type == "fabric"


def test_uneven_routes_do_not_page_and_have_no_known_cost():
    fabric = Fabric()
    fabric.route(spine=1)
    assert set(fabric.settled().open) == {("routing", "info")}
    assert not fabric.snapshot.incidents[0].impact.priced


def test_a_switch_that_cannot_be_read_resolves_nothing():
    fabric = Fabric().settled()
    fabric.tables["s1"][5] = NO_ROUTE
    fabric.read().read().read(without=["s1"]).read(without=["s1"])
    assert fabric.open == [*BLACKHOLE, ("source_down", "info")]
    assert fabric.snapshot.incidents[1].summary.startswith("Cannot tell whether the routes")


@pytest.mark.parametrize("faults", [[], BLACKHOLE], ids=["sound", "blackhole"])
def test_dumps_that_fail_altogether_are_a_blind_spot_until_one_works(faults):
    fabric = Fabric().settled()
    if faults:
        fabric.tables["s1"][5] = NO_ROUTE
    assert fabric.read().read().read(without=fabric.tables).open == faults
    assert fabric.read(without=fabric.tables).open == [*faults, ("source_down", "info")]
    gap = fabric.snapshot.incidents[-1]
    assert gap.summary == "Cannot tell whether the routes are right"
    assert "there is no table for l0, l1" in gap.lead.cause
    assert fabric.read().minutes(10).open == faults


def test_dumps_that_have_never_worked_are_a_blind_spot():
    fabric = Fabric()
    fabric.dump = Dump(Routes(()), {}, -np.inf, is_steady=False)
    assert fabric.minutes(10).open == []  # The first one is still running.
    for expected in ([], [("source_down", "info")]):
        fabric.dump = fabric.dump._replace(began_at=fabric.now)
        assert fabric.step(3).open == expected
    assert fabric.snapshot.incidents[0].summary == "Cannot tell whether the routes are right"
    fabric.dump = None
    assert fabric.read().minutes(10).open == []


def test_a_host_that_is_off_is_no_routing_fault_but_a_disabled_port_is():
    fabric = Fabric().settled()
    fabric.power_off("h2")
    assert "routing" not in dict(fabric.step(3).read().read().open)
    assert ("routing", "warning") in fabric.disable("l0:3").read().open


def test_only_the_jobs_and_hosts_that_take_a_lost_route_are_stopped():
    jobs = job("wide", ("h1", "h5"), 16), job("near", ("h6", "h7"), 16)
    fabric = Fabric(jobs=jobs).settled()
    fabric.tables["s1"][5] = fabric.tables["s1"][7] = NO_ROUTE
    impact = fabric.read().read().incident.impact
    assert impact.jobs == ("wide",)
    assert triple(impact.gpus_lost) == pytest.approx((0, 16, 16), abs=0.01)
    assert [fabric.verdict(x).blame for x in ("wide", "near")] == ["network", "no_evidence"]
    hosts = check(fabric.snapshot, ["h[1,5,6]"])["hosts"]
    assert [x["status"] for x in hosts] == ["critical", "critical", "ok"]
    fabric.jobs = ()
    assert what_if(fabric.rules, fabric.step().snapshot, ["l1:52"])["verdict"] == "unknown"


def test_a_job_that_goes_on_sending_is_only_at_risk():
    fabric = Fabric(jobs=(job("wide", ("h1", "h5"), 16),))
    fabric.load(0.3)
    fabric.settled().tables["s1"][5] = NO_ROUTE
    lost = fabric.read().read().incident.impact.gpus_lost
    assert triple(lost) == pytest.approx((0, 0, 16), abs=0.01)
    assert fabric.verdict("wide").blame != "no_evidence"


def test_a_job_that_failed_before_the_tables_were_read_is_put_down_to_them():
    fabric = Fabric(jobs=(job("wide", ("h1", "h5"), 16),)).settled().disable("l0:51")
    fabric.jobs = (replace(fabric.jobs[0], end=fabric.now, outcome=Outcome.FAILED),)
    verdict = fabric.step().read().verdict("wide")
    assert (verdict.blame, verdict.effect) == ("network", "killed")


def test_a_dead_trunk_is_not_blamed_for_a_job_whose_routes_avoid_it():
    fabric = Fabric(jobs=(job("odd", ("h1", "h5"), 16), job("even", ("h2", "h6"), 16)))
    fabric.settled().disable("l0:51").read()
    fabric.jobs = tuple(replace(x, end=fabric.now, outcome=Outcome.FAILED) for x in fabric.jobs)
    fabric.step().set("l0:51", up=1, enabled=1)
    assert fabric.step(6).verdict("odd").effect == "killed"
    assert fabric.verdict("even").blame == "blind"
    assert "only adaptive routing" in fabric.verdict("even").summary


def test_a_disabled_host_port_is_critical_once_it_stops_a_job():
    fabric = Fabric(jobs=(job("wide", ("h3", "h5"), 16),)).settled()
    assert fabric.disable("l0:3").read().open == BLACKHOLE


def test_what_a_blackhole_causes_is_its_evidence():
    fabric = Fabric(jobs=(job("wide", ("h1", "h5"), 16),), interval=60)
    symptoms = {"l1:51": "relay_errors", "s1:2": "tx_discards", "h5:mlx5_0": "transport_timeouts"}
    for name in fabric.peer.keys() - fabric.ends("l0:51"):
        fabric.rate(name, **dict.fromkeys(symptoms.values(), 0), tx_packets=4e6, rx_packets=4e6)
    fabric.settled().set("l0:51", up=0, enabled=0)
    for name, counter in symptoms.items():
        fabric.rate(name, **{counter: 20})
    fabric.step(2).read().minutes(25)
    assert fabric.pages == [("opened", "routing")]
    assert {"discards", "retransmits"} <= {x.kind for x in fabric.incident.findings}


def test_nodes_that_a_blackhole_silences_are_its_evidence():
    fabric = Fabric(interval=60).settled()
    fabric.silent |= {*fabric.ports_of("l1"), *fabric.ports_of("h5")}
    fabric.disable("l0:51").read().minutes(10)
    assert [x.kind for x in fabric.incident.findings] == ["routing", "source_down"]


def test_routes_into_a_dead_switch_are_one_incident_with_it():
    fabric = Fabric().settled()
    fabric.power_off("s1")
    fabric.step(3).read().minutes(1)
    assert {"routing"} < {x.kind for x in fabric.incident.findings}
    assert fabric.pages == [("opened", "node_down"), ("escalated", "routing")]


def test_a_maintenance_window_does_not_excuse_routes_into_its_link():
    fabric = Fabric().settled()
    window = Silence(1, START, START + 1e5, Remark(START), patterns=("s1",), maintenance=True)
    fabric.inputs["silences"] = (window,)
    assert fabric.disable("s1:1").read().open == BLACKHOLE
    assert not fabric.incident.silenced_until


def test_with_no_master_it_is_that_incident():
    fabric = Fabric()
    fabric.managers = MASTER
    fabric.settled().managers = ()
    assert fabric.disable("l0:51").read().open == [("subnet_manager", "critical")]
    assert check(fabric.snapshot, ["h5"])["hosts"][0]["status"] == "critical"
    fabric.managers = MASTER
    fabric.route(spine=2)
    fabric.step(3).read()
    assert {kind for _, kind in fabric.pages} == {"subnet_manager"}


def test_a_saved_file_does_not_page_a_daemon():
    fabric = Fabric()
    fabric.inputs["routes"] = fabric.routes()
    assert not fabric.step().disable("l0:51").restart().minutes(2).events
    late = Fabric()
    late.inputs["routes"] = late.routes()
    assert late.disable("l0:51").open == [("routing", "info")]
    replay = Fabric(is_live=False)
    replay.inputs["routes"] = replay.routes()
    assert replay.disable("l0:51").open == BLACKHOLE


FELL_BACK = (
    (
        LineType.ROUTING_FALLBACK,
        "Fabric topology is not fat-tree - falling back to default routing",
    ),
    (LineType.ROUTING_FALLBACK, "ftree: cannot build lid matrices"),
    (LineType.ROUTES_CONFIGURED, "minhop"),
)


@pytest.mark.parametrize(
    "end",
    [
        [(LineType.ROUTES_CONFIGURED, "ftree")],
        [(LineType.MANAGER_STATE, "MASTER"), (LineType.ROUTES_CONFIGURED, "minhop")],
    ],
    ids=["the engine works again", "the manager restarts with another"],
)
def test_a_fallback_lasts_until_the_wanted_engine_routes(end):
    fabric = Fabric().says(*FELL_BACK).restart().says(FELL_BACK[2]).says(*FELL_BACK).minutes(6)
    assert fabric.open == [("routing", "warning")]
    assert fabric.incident.summary == "The subnet manager fell back from ftree to minhop"
    assert not fabric.incident.impact.priced
    assert not fabric.says(*end).open


def test_a_fallback_for_one_sweep_or_in_a_job_log_raises_nothing():
    assert not Fabric().says(*FELL_BACK, (LineType.ROUTES_CONFIGURED, "ftree")).events
    assert not Fabric().says(*FELL_BACK, origin=Origin.JOB).events


def test_a_port_that_is_no_longer_read_leaves_the_states_of_the_others_known():
    fabric = Fabric(interval=1).step()
    fabric.silent.add("h1:mlx5_0")
    fabric.step(21)
    for _ in range(9):  # Over the 128 s to which float32 rounds a date.
        fabric.now += 15
        assert check(fabric.step(2).snapshot, ["h2"])["hosts"][0]["status"] == "ok"
