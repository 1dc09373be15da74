"""`audit --routes` with a cable table, which has no LIDs, GUIDs or states."""

import json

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
    assert found["routes"] == {
        "verdict": "pass",
        "reasons": [],
        "switches": 5,
        "destinations": 12,
        "followed": 132,
        "notes": [],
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
