"""`audit --routes` with a cable table, which has no LIDs, GUIDs or states."""

import json

import numpy as np
import pytest

from fabwatch.util.errors import InputError
from tests.support.auditing import audit
from tests.support.processes import fabwatch
from tests.support.routed import Routed, fat_tree


@pytest.fixture
def saved(tmp_path):
    def save(fabric, edit=str):
        (tmp_path / "cabling.csv").write_text(fabric.cabling_csv())
        (tmp_path / "tables.txt").write_text(edit(fabric.dump_fts()))
        return tmp_path / "cabling.csv", tmp_path / "tables.txt"

    return save


def test_healthy_tables_pass_and_the_report_says_what_they_hide(saved):
    cabling, routes = saved(Routed(fat_tree()))
    found = audit(None, cabling, routes=routes)
    assert found == audit(cabling, routes=routes)
    assert found["findings"] == []
    (note,) = found["routes"].pop("notes")
    assert note.startswith("delivery to the right host was not checked")
    assert found["routes"] == {
        "verdict": "pass",
        "reasons": [],
        "switches": 5,
        "destinations": 12,
        "followed": 132,
    }
    (hidden,) = (x["reason"] for x in found["cannot_show"] if x["kind"] == "routing")
    assert "adaptive routing" in hidden


def test_a_deleted_entry_fails_the_audit_but_no_cable(saved):
    cabling, routes = saved(Routed(fat_tree()), lambda text: text.replace("0x0005 005 \n", "", 1))
    done = fabwatch("audit", "--topology", cabling, "--routes", routes, "--json", "--strict")
    found = json.loads(done.stdout)
    (finding,) = found["findings"]
    assert (done.returncode, found["verdict"], found["verdicts"]["fail"]) == (1, "fail", 0)
    assert (finding["kind"], finding["nodes"][:2]) == ("routing", ["l0", "h4"])
    assert finding["evidence"]["sources"] == ["h0", "h1", "h2", "h3"]


@pytest.mark.parametrize(("nodes", "count"), [("h0", 1), ("h4", 1), ("h9", 0)])
def test_a_fault_is_listed_for_the_hosts_that_it_cuts_off(saved, nodes, count):
    cabling, routes = saved(Routed(fat_tree()).route("l0", "h4", 30))
    assert len(audit(cabling, nodes=nodes, routes=routes)["findings"]) == count


def test_a_file_cut_short_gives_no_pass(saved):
    cabling, routes = saved(Routed(fat_tree()), lambda text: text[:-60])
    found = audit(cabling, routes=routes)
    assert (found["findings"], found["routes"]["verdict"]) == ([], "insufficient_evidence")
    assert "there is no table for s1" in found["reasons"][-1]


def test_the_cabling_given_as_tables_is_refused(saved):
    cabling, _ = saved(Routed(fat_tree()))
    with pytest.raises(InputError, match="not the output of dump_fts"):
        audit(cabling, routes=cabling)


def test_two_faults_of_one_switch_are_two_findings(saved):
    cabling, routes = saved(Routed(fat_tree()).route("l0", "h4", 30).route("l0", "h9", 255))
    problems = [x["evidence"]["problem"] for x in audit(cabling, routes=routes)["findings"]]
    assert sorted(problems) == ["dead_port", "no_route"]


def test_hosts_beyond_those_that_the_evidence_lists_can_be_selected(saved):
    cabling, routes = saved(Routed(fat_tree((60, 60))).route("l0", "h0", 255))
    (finding,) = audit(cabling, nodes="h99", routes=routes)["findings"]
    assert "h99" not in finding["evidence"]["sources"]


@pytest.mark.parametrize(("host", "number"), [("h1", 3), ("h2", 2)])
def test_of_two_lids_delivered_to_one_host_neither_is_named_alone(saved, host, number):
    cabling, routes = saved(Routed(fat_tree()).route("l0", host, number))
    (finding,) = audit(cabling, routes=routes)["findings"]
    assert "meant for LID 2 or 3 to the wrong place" in finding["summary"]
    assert finding["summary"].endswith(f"cannot reach {host}:mlx5_0")
    assert (finding["evidence"]["lids"], finding["evidence"]["possible_lids"]) == ([], [2, 3])


def test_the_load_of_parallel_links_is_called_a_mean(saved):
    fabric = Routed(fat_tree((4, 4, 4, 4), spines=4))
    fabric.out["l0"][5:17] = [5] * 9 + [6] * 3
    cabling, routes = saved(fabric)
    (finding,) = audit(cabling, routes=routes)["findings"]
    assert finding["summary"].endswith("9 LIDs, against a mean of 1 on the links parallel to it")


def test_a_host_with_one_rail_cut_off_is_named_by_that_adapter(saved):
    cabling, routes = saved(Routed(fat_tree((2, 2, 2))).route("l0", "h2", 255))
    cabling.write_text(cabling.read_text().replace("h4,mlx5_0", "h0,mlx5_1"))
    (finding,) = (x for x in audit(cabling, routes=routes)["findings"] if x["kind"] == "routing")
    assert finding["summary"].endswith("so h0:mlx5_0, h1 cannot reach h2:mlx5_0")


def test_analyze_says_what_it_did_not_check(saved, tmp_path):
    fabric = Routed(fat_tree())
    fabric.out = {
        x: np.pad(y, (0, 65 - len(y)), constant_values=255) for x, y in fabric.out.items()
    }
    for out in fabric.out.values():
        out[fabric.lid["h11"]] = 255
    cabling, routes = saved(fabric)
    (trace := tmp_path / "trace.csv").write_text("time,node,port,up\n1800000000,h0,mlx5_0,1\n")
    done = fabwatch("analyze", trace, "--topology", cabling, "--routes", routes, "--json")
    assert "routes to h11:mlx5_0 were not checked: dump_fts" in str(
        json.loads(done.stdout)["warnings"]
    )
