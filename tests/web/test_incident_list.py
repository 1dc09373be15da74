"""The list of incidents and the search, which find the same in memory and in the store."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from fabwatch.model.controls import Command, Remark
from fabwatch.model.job import Outcome
from fabwatch.model.topology import Link, Node, Port, Role, Topology
from fabwatch.util.units import iso_time
from fabwatch.web.requests import OverviewQuery
from fabwatch.web.views import incidents
from tests.support.rig import HALF, START, Rig, job
from tests.support.stage import Stage, snapshot_of
from tests.support.timelines import LoggedRig

NOTE = "Spare on its way, 100% sure; ask Ünit 'B'"
FLAP, SLOW, SHARED = 1, 2, 3


def racked(rig):
    racks = {"h1": "R1", "h2": "R10", "h3": "R3", "h4": "R4", "l2": "N2"}
    nodes = tuple(x._replace(rack=racks.get(x.name)) for x in rig.plan.nodes)
    links = tuple(x._replace(cable=f"C-{n:02}") for n, x in enumerate(rig.plan.links))
    rig.plan = replace(rig.plan, nodes=nodes, links=links)
    return rig


@pytest.fixture(scope="module")
def rig():
    """A flap, then a slow link that someone is on, and then three slow links of one switch."""
    rig = racked(LoggedRig(interval=600, jobs=(job("4711", start=START, title="train"),))).step(2)
    rig.bounce("h1:mlx5_0", 2)
    rig.step(3).set_link("h2:mlx5_1", **HALF)
    rig.step(4)
    rig.inputs["commands"] = (Command("ack", SLOW, Remark(rig.now, "night-shift", NOTE)),)
    for port in "234":
        rig.set_link(f"l2:{port}", **HALF)
    assert len(rig.step(4).snapshot.incidents) == 3
    return rig


@pytest.fixture(scope="module")
def live(rig, tmp_path_factory):
    with Stage(tmp_path_factory.mktemp("live"), rig.snapshot) as stage:
        yield stage


@pytest.fixture(scope="module")
def stored(rig, tmp_path_factory):
    """The same incidents, which ended long ago, beside a row that is damaged."""
    folder, snapshot = tmp_path_factory.mktemp("stored"), rig.snapshot
    (run,) = snapshot.jobs
    ended = replace(run.job, end=rig.now, outcome=Outcome.FAILED)
    with Stage(folder, replace(snapshot, incidents=(), jobs=(), schedule=())) as stage:
        past = tuple(replace(x, resolved_at=rig.now + x.id) for x in snapshot.incidents)
        run = replace(run, job=ended, ended=rig.now)
        stage.store(replace(snapshot, incidents=past, jobs=(run,)), [])
        with closing(sqlite3.connect(folder / "fabwatch.db")) as database, database:
            row = 99, "key", 1, 1, 1, '{"kind": "flap", h1 h2 l2 R1', "{"
            database.execute("INSERT INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        yield stage


def numbers(stage, **filters):
    status, page = stage.ask("incidents", **{"state": "all"} | filters)
    assert status == 200, page
    return [each["id"] for each in page["incidents"]], page["total"]


@pytest.mark.parametrize(
    ("filters", "wanted"),
    [
        ({"kind": "flap"}, [FLAP]),
        ({"kind": "degraded", "severity": "info"}, []),
        ({"node": "H2.site"}, [SLOW, SHARED]),
        ({"node": "l2", "kind": "degraded"}, [SHARED]),
        ({"node": "s1"}, []),
        ({"rack": "rack r1"}, [FLAP]),
        ({"rack": "N2"}, [SHARED]),
        ({"link": "l2:4"}, [SHARED]),
        ({"link": "C-00"}, [FLAP]),
        ({"q": "Flapping"}, [FLAP]),
        ({"q": "degraded link h4:mlx5_2"}, [SHARED]),
        ({"q": "h1:mlx5_0 ↔ l0:1"}, [FLAP]),
        ({"q": "c-05"}, [SLOW]),
        ({"q": "#2"}, [SLOW]),
        ({"q": "NIGHT-shift 100% Ünit 'b'"}, [SLOW]),
        ({"q": "1%0"}, []),
        ({"q": "h_"}, []),
        ({"q": "gpu_hours_lost"}, []),  # It is only the name of a field.
        ({"q": "') OR 1=1 --"}, []),
        ({"since": iso_time(START), "until": iso_time(START + 2400)}, [FLAP]),
    ],
)
def test_a_filter_finds_the_same_among_live_and_stored_incidents(live, stored, filters, wanted):
    for stage in (live, stored):
        found, total = numbers(stage, **filters)
        assert (sorted(found), total) == (wanted, len(wanted))


def test_pages_go_on_from_the_live_incidents_to_the_stored_ones(rig, stored):
    snapshot = stored.published.snapshot
    again = tuple(replace(x, id=x.id + 10) for x in rig.snapshot.incidents if x.id != FLAP)
    stored.published.update(replace(snapshot, incidents=again))
    pages = [numbers(stored, kind="degraded", limit=3, offset=x) for x in (0, 3, 6)]
    stored.published.update(snapshot)
    assert pages == [([*(x.id for x in again), SHARED], 4), ([SLOW], 4), ([], 4)]
    assert numbers(stored, since=iso_time(rig.now + SLOW)) == ([SHARED, SLOW], 2)
    assert numbers(stored, state="unresolved") == ([], 0)


@pytest.mark.parametrize(
    ("filters", "status", "words"),
    [
        ({"kind": "flop"}, 400, "kind must be one of"),
        ({"since": "soon"}, 400, "since: expected a time"),
        ({"since": "1d", "until": "2d"}, 400, "since must be before until"),
        ({"node": "h9"}, 404, "no switch or host is named 'h9'"),
        ({"rack": "R9"}, 404, "no rack is named 'R9'"),
        ({"link": "l2"}, 400, "several links"),
    ],
)
def test_a_mistake_is_not_answered_with_an_empty_list(stored, filters, status, words):
    answer = stored.ask("incidents", state="all", **filters)
    assert answer[0] == status
    assert words in answer[1]["error"]


def found(stage, text, kind, **more):
    answer = stage.ask("views/search", q=text, **more)[1]
    return [each["name"] for each in answer["found"] if each["type"] == kind]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("#1", FLAP),
        ("Incident 1", FLAP),
        ("Flapping", FLAP),
        ("rack R1", FLAP),
        ("l2:4", SHARED),  # Its title names only the switch.
        ("C-14", SHARED),
        ("h4", SHARED),
    ],
)
def test_search_finds_incidents_by_what_they_are_on(live, stored, text, wanted):
    assert found(live, text, "incident") == found(stored, text, "incident") == [str(wanted)]


@pytest.mark.parametrize("text", ["4711", "job 4711", "train"])
def test_search_finds_a_job_that_only_the_store_has(stored, text):
    assert found(stored, text, "job") == ["4711"]


def test_search_takes_printed_names_counts_what_it_finds_and_pages_it(tmp_path):
    guid, hosts = 0x0002C90300AB12CD, [f"gpu{x:02}" for x in range(60)]
    links = tuple(
        Link(Port(host, "mlx5_0"), Port("leaf01", str(x), guid, x, f"{x // 2 + 1}/{x % 2 + 1}"))
        for x, host in enumerate(hosts)
    )
    topology = Topology(tuple(Node(x, Role.HOST, "R21") for x in hosts), links)
    topology = topology.with_addresses({}, {links[7].a: 0xB83FD20300FEDCBA})
    with Stage(tmp_path, snapshot_of(topology)) as stage:
        assert found(stage, "leaf01:2/1", "link") == ["gpu02:mlx5_0"]
        assert found(stage, f"S-{guid:016x}", "node") == ["leaf01"]
        assert found(stage, "S-0002c9", "node") == ["leaf01"]
        assert found(stage, "0xb83fd20300fedcba", "node") == ["gpu07"]
        assert stage.ask("views/search", q="rack R21")[1]["totals"]["node"] == 60
        assert found(stage, "rack R21", "node", type="node", offset=50) == hosts[50:]


def test_a_shared_fault_leads_with_its_rack_and_its_first_cable(rig):
    shared = tuple(x for x in rig.snapshot.incidents if x.id == SHARED)
    first = incidents.overview(replace(rig.snapshot, incidents=shared), OverviewQuery())["first"]
    assert first["racks"] == ["N2"]
    assert (first["start"]["cable"], first["start"]["a"]["rack"]) == ("C-06", "R10")


def test_a_finished_reboot_needs_no_repair_and_a_dead_switch_does():
    rig = Rig().step(3)
    rig.power_off("h1")
    rig.minutes(3).power_on("h1")
    rig.minutes(30).power_off("l1")
    rig.minutes(10)
    every = (*rig.snapshot.incidents, *rig.snapshot.resolved)
    assert {x.lead.subject.name: x.is_repairable for x in every} == {"h1": False, "l1": True}
