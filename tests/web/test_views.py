"""One link, and what else the page asks for."""

import json
from dataclasses import replace

import pytest

from fabwatch.emulator.shapes import build_fabric
from fabwatch.model.topology import Details, Link, Module, Node, Port, Role, Topology
from fabwatch.runtime.files import load_topology
from fabwatch.util.errors import SourceError
from fabwatch.web.requests import MapQuery, OverviewQuery
from fabwatch.web.views import fabric_map, incidents
from tests.support.processes import get
from tests.support.rig import HALF, Rig, job, port
from tests.support.stage import Stage, snapshot_of

GUID = 0x0002C90300AB12CD
LABELLED = Topology(
    (Node("h1", Role.HOST, "R7"), Node("leaf", Role.SWITCH), Node("spine", Role.SWITCH)),
    (
        Link(Port("h1", "mlx5_0", GUID, 1), Port("leaf", "1"), cable="C-17"),
        Link(
            Port("leaf", "et-0/0/1:2"), Port("spine", "1"), cable="1", module=Module(serial="LS9")
        ),
    ),
)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    snapshot = snapshot_of(LABELLED, down=[0])
    snapshot = replace(snapshot, details={0: Details(Module(part="MMA4Z00", serial="MT2312"))})
    with Stage(tmp_path_factory.mktemp("stage"), snapshot) as stage:
        yield stage


def cells(drawn):
    return {cell["label"]: cell for tier in drawn["tiers"] for cell in tier["cells"]}


@pytest.mark.parametrize(
    ("name", "cable"),
    [
        *((x, "C-17") for x in ("h1:mlx5_0", "H1.site:mlx5_0", "leaf:1", "C-17", "#1")),
        *((x, "C-17") for x in (f"{GUID:#018x}:1", f"{GUID:016X}:mlx5_0", f"{GUID:#x}")),
        ("leaf:et-0/0/1:2", "1"),
        ("1", "1"),
    ],
)
def test_a_link_has_many_names(stage, name, cable):
    link = stage.ask("link", name=name)[1]["link"]
    assert link["cable"] == cable
    assert link in stage.ask("links")[1]["links"]


@pytest.mark.parametrize(
    ("path", "parameters", "status", "words"),
    [
        ("link", {}, 400, "NODE:PORT"),
        ("link", {"name": "leaf"}, 400, "leaf has 2 links; choose one of h1:mlx5_0, leaf:et"),
        ("link", {"name": "leaf:9"}, 404, "has no known port '9'"),
        ("link", {"name": "spin:1"}, 404, "did you mean spine?"),
        ("link", {"name": "99"}, 404, "there is no incident 99"),
        *(("link", {"name": "1", "hours": x}, 400, "hours") for x in ("nan", "0", "x", "1e9")),
        ("views/overview", {"limit": 501}, 400, "limit"),
        ("views/overview", {"offset": -1}, 400, "offset"),
        ("views/overview", {"which": "bad"}, 400, "which"),
        ("views/incident", {}, 400, "id"),
        ("views/map", {"cell": 99}, 404, "no such cell"),
        ("views/node", {"name": "h2"}, 404, "h2"),
        ("views/search", {"q": "x" * 501}, 400, "500 characters"),
    ],
)
def test_a_bad_question_is_explained(stage, path, parameters, status, words):
    answer = stage.ask(path, **parameters)
    assert answer[0] == status
    assert words in answer[1]["error"]


@pytest.mark.parametrize(
    ("text", "kind", "name"),
    [
        ("SPI", "node", "spine"),
        ("r7", "node", "h1"),
        ("0300:ab12", "node", "h1"),
        ("c-17", "link", "h1:mlx5_0"),
        ("mt23", "link", "h1:mlx5_0"),
        ("mma4z", "link", "h1:mlx5_0"),
        ("ls9", "link", "leaf:et-0/0/1:2"),
        ("leaf:et", "link", "leaf:et-0/0/1:2"),
        ("#1", "incident", "1"),
    ],
)
def test_search(stage, text, kind, name):
    first = stage.ask("views/search", q=text)[1]["found"][0]
    assert first["type"] == kind
    assert first["name"] == name


@pytest.mark.parametrize(
    ("isolated", "verdict", "words"),
    [
        ([], "safe", ""),
        ([port("s2:1")], "unsafe", "Isolated by others, and counted as down: 1 link."),
        (SourceError("UFM is down"), "unknown", "others may have isolated links: UFM is down"),
    ],
)
def test_what_if_counts_the_links_that_others_isolated(tmp_path, isolated, verdict, words):
    with Stage(tmp_path, Rig(jobs=()).step(2).snapshot) as stage:
        stage.actions.isolated.side_effect = [[], isolated]
        assert stage.ask("what-if", target="l0:51")[1]["verdict"] == "safe"  # Of the same snapshot.
        answer = stage.ask("what-if", target="l0:51")[1]
    assert answer["verdict"] == verdict
    assert words in " ".join(answer["reasons"] + answer["notes"])


def test_only_the_pages_own_files_are_served(stage):
    assert get(f"{stage.url}/static/vendor/uPlot.LICENSE.txt")[0] == 200
    assert get(f"{stage.url}/static/..%2Fpage.py")[0] == 404


def test_a_link_recalls_incidents_and_bounces_that_only_the_store_has(tmp_path):
    rig = Rig().step(3)
    with Stage(tmp_path, rig.snapshot) as stage:
        rig.bounce("l0:1", 3)
        for rig.interval in [60] * 10 + [3 * 3600] * 30:
            stage.store(rig.step().snapshot, rig.events)
        rig.interval = 60
        rig.set_link("l0:1", **HALF)
        stage.published.update(rig.step(5).snapshot)
        assert rig.snapshot.resolved == ()
        answer = stage.ask("link", name="1", hours=200)[1]
        assert [(x["kind"], x["state"]) for x in answer["incidents"]] == [
            ("degraded", "open"),
            ("flap", "resolved"),
        ]
        assert [each["times"] for each in answer["bounces"]] == [3]
        assert stage.ask("link", name="1")[1]["bounces"] == []
        old = stage.ask("views/incident", id=1)[1]
        assert old["title"] == "h1:mlx5_0 ↔ l0:1"
        assert old["link"] == "h1:mlx5_0"
    assert answer["ends"][0]["baseline"] == {"raw_ber": None, "rx_power_dbm": None}
    assert answer["ends"][0]["values"]["lanes"] == 2


def test_the_map_blames_a_dead_switch_and_not_its_neighbours():
    rig = Rig(jobs=(job(),)).step(3)
    rig.power_off("l1")
    drawn = fabric_map.fabric_map(rig.minutes(10).snapshot, MapQuery())
    assert [tier["name"] for tier in drawn["tiers"]] == ["Spine switches", "Leaf switches", "Hosts"]
    health = {name: cell["health"] for name, cell in cells(drawn).items()}
    assert health["l1"] == "critical"
    assert health["h1"] == "affected"
    assert health["l0"] == "ok"


def test_what_is_not_read_is_not_shown_as_healthy():
    rig = Rig().step(3)
    rig.silent = {end for name in rig.ports_of("h1") for end in rig.ends(name)}
    snapshot = rig.minutes(30).snapshot
    assert cells(fabric_map.fabric_map(snapshot, MapQuery()))["h1"]["health"] == "unread"
    overview = incidents.overview(snapshot, OverviewQuery())
    assert overview["links"] - overview["links_read"] == 4


def test_a_node_with_one_unread_link_is_partly_read_and_shows_no_old_values(tmp_path):
    rig = Rig()
    rig.load(0.5)
    rig.step(3).silent = set(rig.ends("h1:mlx5_0"))
    with Stage(tmp_path, replace(rig.minutes(30).snapshot, incidents=())) as stage:
        health = {name: x["health"] for name, x in cells(stage.ask("views/map")[1]).items()}
        unread, read, *_ = stage.ask("views/node", name="h1")[1]["ports"]
        assert stage.ask("views/overview")[1]["doubts"] == ["1 link not being read"]
    assert health["h1"] == "partly"
    assert health["l0"] == "partly"
    assert health["h2"] == "ok"
    assert [(x["state"], x["load"]) for x in (unread, read)] == [("unknown", None), ("up", 0.5)]


def test_a_link_is_not_shown_up_once_it_is_not_being_read(tmp_path):
    rig = Rig()
    rig.step(3).silent = set(rig.ends("h1:mlx5_0"))
    with Stage(tmp_path, rig.step(5).snapshot) as stage:
        link = stage.ask("link", name="h1:mlx5_0")[1]
        unread, read, *_ = stage.ask("views/node", name="h1")[1]["ports"]
    assert link["is_read"] is False
    assert link["state"] == "unknown"
    assert unread["state"] == "unknown"
    assert read["state"] == "up"


def test_counters_that_have_stopped_do_not_count_as_read():
    rig = Rig()
    rig.gauges = {name: {} for name in rig.peer}
    assert incidents.overview(rig.step(3).snapshot, OverviewQuery())["links_read"] == 24
    rig.silent = set(rig.peer)
    assert incidents.overview(rig.minutes(30).snapshot, OverviewQuery())["links_read"] == 0


@pytest.mark.parametrize("path", ["check", "what-if"])
def test_a_daemon_that_has_stopped_stepping_gives_no_verdict(tmp_path, path):
    with Stage(tmp_path, Rig().step(3).snapshot) as stage:
        assert stage.ask(path, host="h1", target="l0:1")[0] == 200
        stage.published.swept_at -= 600
        status, answer = stage.ask(path, host="h1", target="l0:1")
    assert status == 503
    assert answer["error"] == "the daemon's last sweep was 10 min ago"


def test_a_large_tier_shares_cells_and_hides_no_fault():
    topology = build_fabric("hosts=2048,rails=1,radix=128").topology
    last = max(range(len(topology.links)), key=lambda x: topology.links[x].a.node.startswith("no"))
    snapshot = snapshot_of(topology, down=[last])
    hosts = fabric_map.fabric_map(snapshot, MapQuery())["tiers"][-1]
    assert hosts["nodes"] == 2048
    assert len(hosts["cells"]) <= fabric_map.MAX_CELLS
    (faulty,) = (cell for cell in hosts["cells"] if cell["health"] != "ok")
    inside = cells(fabric_map.fabric_map(snapshot, MapQuery(cell=faulty["id"])))
    assert len(inside) == 3
    assert [x for x in inside if inside[x]["health"] != "ok"] == [topology.links[last].a.node]


def test_the_overview_of_5000_incidents_is_one_small_page():
    snapshot = snapshot_of(LABELLED, down=[0])
    many = tuple(replace(snapshot.incidents[0], id=number) for number in range(5000))
    page = incidents.overview(replace(snapshot, incidents=many), OverviewQuery(offset=4990))
    assert page["total"] == 5000
    assert [x["rank"] for x in page["incidents"]] == [*range(4991, 5001)]
    assert len(json.dumps(page)) < 20_000


def test_every_switch_of_a_real_fabric_has_a_cell_under_a_caption(samples):
    path = samples / "infiniband/ibnetdiscover/hdr-selene-compute.txt.gz"
    *switches, _ = fabric_map.fabric_map(snapshot_of(load_topology(path)), MapQuery())["tiers"]
    assert sum(len(tier["cells"]) for tier in switches) == 666
    assert all(cell["block"] for tier in switches[1:] for cell in tier["cells"])
