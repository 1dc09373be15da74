"""Symptoms go under their causes. The findings are scripted, to set their place and time."""

import math

import pytest

from fabwatch.engine.engine import Engine
from fabwatch.engine.step import Detector
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.kinds import Kind
from tests.support.rig import HALF, START, Rig, job, names

JOBS = job("first", ("h1", "h2", "h3", "h4"), 16), job("second", ("h5", "h6", "h7", "h8"), 16)


class Script(Detector):
    """Each row is a kind, a port, and the minutes at which it begins, is found and ends."""

    def __init__(self, rows):
        self._rows = rows

    def update(self, step):
        for kind, name, began, found, ended in self._rows:
            if step.now >= START + 60 * found:
                port = list(map(str, step.wiring.ports)).index(name)
                yield Finding(
                    *(Kind(kind), Severity.WARNING, step.subject(port), step.wiring.ends(port)),
                    *(START + 60 * began, f"{name} has {kind}", "", (), {}),
                    last_seen_at=min(step.now, START + 60 * ended),
                )


class Scripted(Rig):
    def __init__(self, *rows, jobs=JOBS, **more):
        self._rows = rows
        super().__init__(hosts=8, rails=2, jobs=jobs, **more)

    def new_engine(self):
        return Engine(self.rules, self.interval, script=Script(self._rows))

    @property
    def paged(self):
        return [kind for what, kind in self.pages if what == "opened"]


def peers(began=10, found=18, ended=math.inf):
    return [("retransmits", f"h{host}:mlx5_0", began, found, ended) for host in (2, 3)]


@pytest.mark.parametrize("interval", [20, 300])
def test_the_peers_of_a_dead_host_are_evidence_in_its_incident(interval):
    rig = Scripted(*peers(), ("discards", "l0:1", 10, 16, math.inf), interval=interval)
    rig.minutes(10).power_off("h1")
    assert rig.minutes(15).restart().minutes(15).paged == ["node_down"]
    assert [each.kind for each in rig.incident.findings] == ["node_down", "discards", "retransmits"]
    assert {"h2:mlx5_0", "h3:mlx5_0"} <= names(rig.incident.affected_ports)


@pytest.mark.parametrize(("ended", "paged"), [(15, []), (math.inf, ["discards"])])
def test_discards_towards_a_host_that_reboots_page_only_if_they_outlast_it(ended, paged):
    rig = Scripted(("discards", "l0:1", 10, 17, ended), jobs=())
    rig.minutes(10).power_off("h1")
    rig.minutes(4).power_on("h1")
    assert rig.minutes(40).paged == paged


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(("retransmits", "h6:mlx5_0", 10, 18, math.inf), id="in another job"),
        pytest.param(("retransmits", "h2:mlx5_0", 2, 12, math.inf), id="from before"),
        pytest.param(("retransmits", "h2:mlx5_0", 40, 44, math.inf), id="much later"),
        pytest.param(("discards", "l0:3", 10, 16, math.inf), id="towards a live host"),
        pytest.param(("congestion", "l0:3", 10, 16, math.inf), id="an incast beside it"),
    ],
)
def test_a_fault_that_a_dead_host_does_not_explain_has_its_own_incident(row):
    rig = Scripted(row)
    rig.minutes(10).power_off("h1")
    assert rig.minutes(35).paged == ["node_down", row[0]]


def test_a_symptom_that_pages_first_becomes_the_incident_of_its_cause():
    rig = Scripted(peers(found=12)[0], ("packet_loss", "h1:mlx5_0", 10, 16, math.inf))
    assert rig.minutes(30).paged == ["retransmits"]
    assert (rig.incident.id, rig.incident.kind) == (1, "packet_loss")
    assert [event.type for event in rig.events] == ["opened", "widened"]


def test_retransmits_behind_a_flapping_link_page_once():
    rig = Scripted(*peers())
    for _ in range(5):
        rig.minutes(8).bounce("h1:mlx5_0")
    assert rig.step().paged == ["flap"]


def test_the_symptoms_of_a_symptom_go_under_the_first_cause():
    rig = Scripted(
        ("congestion", "l0:52", 10, 14, math.inf), ("discards", "l0:52", 10, 16, math.inf)
    )
    rig.minutes(10).set_link("l0:51", **HALF)
    assert rig.minutes(20).paged == ["degraded"]
    assert [each.kind for each in rig.incident.findings] == ["degraded", "congestion", "discards"]


def test_congestion_roots_on_one_switch_stay_apart():
    rig = Scripted(*(("congestion", f"l0:{port}", 5, 8, math.inf) for port in (1, 2, 3)))
    assert rig.minutes(15).paged == ["congestion"] * 3


def test_several_physical_faults_of_one_link_are_one_incident():
    kinds = "retraining", "replays", "packet_loss", "link_errors", "ber_drift"
    rig = Scripted(*((x, "l0:51", 5, 6 + at, math.inf) for at, x in enumerate(kinds)))
    assert rig.minutes(15).paged == ["retraining"]
    assert len(rig.incident.findings) == 5


@pytest.mark.parametrize(
    ("adapter", "paged"), [("h2:mlx5_0", 1), ("h2:mlx5_1", 2), ("h6:mlx5_0", 2)]
)
def test_a_lossy_link_explains_later_retransmits_only_on_its_rail_of_its_job(adapter, paged):
    rig = Scripted(
        ("link_errors", "h1:mlx5_0", 2, 5, math.inf), ("retransmits", adapter, 20, 24, math.inf)
    )
    assert len(rig.minutes(26).paged) == paged


@pytest.mark.parametrize(("root", "found"), [("h1:mlx5_0", 8), ("h1:mlx5_1", 14)])
def test_an_idle_rail_and_congestion_do_not_hide_each_other(root, found):
    rig = Scripted(
        ("idle_rail", "h1:mlx5_0", 5, 10, math.inf), ("congestion", root, 5, found, math.inf)
    )
    assert len(rig.minutes(18).paged) == 1
    assert len(rig.incident.findings) == 2


@pytest.mark.parametrize(("adapters", "paged"), [(1, 2), (2, 1)])
def test_an_old_fault_does_not_explain_one_adapter_of_its_rail_much_later(adapters, paged):
    fault = "link_errors", "h1:mlx5_0", 2, 5, math.inf
    rig = Scripted(fault, *peers(60, 65)[:adapters], interval=300)
    assert len(rig.minutes(75).paged) == paged


@pytest.mark.parametrize(("found", "incidents"), [(25, 1), (60, 2)])
def test_a_new_cause_leaves_a_symptom_that_paged_long_before(found, incidents):
    fault = "link_errors", "h1:mlx5_0", 5, found, math.inf
    rig = Scripted(fault, *peers(10, 15)[:1], interval=300)
    assert len(rig.minutes(70).paged) == incidents
