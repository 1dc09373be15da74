"""What the map draws, and what a victim's node and link say."""

from dataclasses import replace

from fabwatch.web.requests import MapQuery, NodeQuery
from fabwatch.web.views import lists
from fabwatch.web.views.fabric_map import MAX_CELLS, fabric_map
from tests.support.maps import congested, racked
from tests.support.rig import HALF, Rig
from tests.support.stage import Stage


def lines(drawn, kind):
    return [line for line in drawn["lines"] if line["kind"] == kind]


def cells(drawn):
    return [cell for tier in drawn["tiers"] for cell in tier["cells"]]


def test_a_victim_shows_its_incident_and_keeps_the_tree(tmp_path):
    snapshot = congested()
    (incident,) = snapshot.incidents
    tree = lines(fabric_map(snapshot, MapQuery(incident=incident.id)), "stalled")
    for query in (MapQuery(node="h5"), MapQuery(node="h7", incident=incident.id)):
        drawn = fabric_map(snapshot, query)
        assert lines(drawn, "stalled") == tree != []
        assert len(lines(drawn, "link")) == 4
    assert fabric_map(snapshot, MapQuery(node="h7"))["incident"] is None
    node = lists.node(snapshot, NodeQuery(name="h5"))
    assert [each["id"] for each in node["incidents"]] == [incident.id]
    assert [x["incident"] and x["incident"]["severity"] for x in node["ports"]] == [
        *("affected", None, None, None)
    ]
    with Stage(tmp_path, snapshot) as stage:
        assert [x["id"] for x in stage.ask("link", name="h5:mlx5_0")[1]["incidents"]] == [
            incident.id
        ]


def test_an_incident_that_is_over_is_drawn_as_past_and_an_unknown_one_is_refused(tmp_path):
    rig = Rig().step()
    rig.set_link("l0:1", **HALF)
    rig.step(5).set_link("l0:1", lanes=4, speed_gbps=400)
    with Stage(tmp_path, rig.minutes(60).snapshot) as stage:
        stage.store(rig.snapshot, rig.events)
        for resolved in (rig.snapshot.resolved, ()):  # In memory, and then only in the store.
            stage.published.update(replace(rig.step().snapshot, resolved=resolved))
            drawn = stage.ask("views/map", incident=1)[1]
            assert [line["kind"] for line in drawn["lines"]] == ["past"]
            assert drawn["incident"]["resolved_at"]
        assert stage.ask("views/map", incident=2) == (404, {"error": "there is no incident 2"})


def test_a_rack_shows_all_its_hosts_and_shares_no_cell_with_another():
    snapshot = racked(hosts=1700, down=range(1660, 1690))
    whole = fabric_map(snapshot, MapQuery())
    assert len(whole["tiers"][-1]["cells"]) <= MAX_CELLS
    under = [x for x in whole["tiers"][-1]["cells"] if x["block"] == "R1"]
    assert (under[0]["label"], under[-1]["label"]) == ("h32 to h34", "h62 to h63")
    rack = fabric_map(snapshot, MapQuery(rack="R1"))
    assert [x["node"] for x in cells(rack)] == ["leaf1", *(f"h{x}" for x in range(32, 64))]
    faulty = fabric_map(snapshot, MapQuery(faulty=True))
    assert len(cells(faulty)) == whole["faulty_total"] > len(whole["faulty"])
    assert {f"h{x}" for x in range(1660, 1690)} < {x["node"] for x in cells(faulty)}
