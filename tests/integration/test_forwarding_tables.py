"""The tables that a real opensm has written, read by the real tools."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fabwatch.formats.infiniband.dump_fts import parse_dump_fts
from fabwatch.runtime.files import load_routes
from tests import iblab
from tests.support.processes import until

READER = Path(__file__).parents[1] / "support" / "read_routes.py"
LINEAR_FORWARDING_TABLE = 0x19
UPLINK = "leaf01", 33


@pytest.fixture
def sweep(lab):
    argv, pipes = [sys.executable, READER], subprocess.PIPE
    with subprocess.Popen(
        argv, env=lab.env(), cwd=lab.directory, stdin=pipes, stdout=pipes
    ) as child:

        def read_when(condition=lambda _: True):
            def read():
                child.stdin.write(b"\n")
                child.stdin.flush()
                reading = json.loads(child.stdout.readline())
                return condition(reading) and reading

            return until(read, "the forwarding tables")

        yield read_when


@pytest.fixture
def opensm_dumps(monkeypatch):
    monkeypatch.setattr(
        iblab, "OPENSM_CONF", f"{iblab.OPENSM_CONF}log_flags 67\ndump_files_dir .\n"
    )


def tables_in(text):
    return {table.switch: table.out_port.tolist() for table in parse_dump_fts(text).tables}


def ports_used(lab, tables):
    """Follow the tables from every leaf to every adapter. None if some path goes astray."""
    used, nodes = set(), lab.topology.nodes.values()
    for adapter in (node for node in nodes if not node.is_switch):
        for at in (node.name for node in nodes if node.name.startswith("leaf")):
            for _ in range(3):
                if at in tables:
                    used.add(out := (at, tables[at][adapter.lid]))
                    at, _ = lab.topology.peers.get(out, (None, None))
            if at != adapter.name:
                return None
    return used


def test_every_tool_gives_the_same_tables(opensm_dumps, lab):
    tables = tables_in(lab.run(["dump_fts", "-n"]).stdout)
    assert ports_used(lab, tables)
    assert tables_in(lab.run(["dump_fts"]).stdout) == tables
    assert tables_in(lab.run(["dump_fts", "-a"]).stdout) == tables
    leaf = str(lab.topology.nodes["leaf02"].lid)
    assert tables_in(lab.run(["ibroute", leaf]).stdout) == {"leaf02": tables["leaf02"]}
    dump = lab.directory / "opensm-lfts.dump"
    until(lambda: dump.exists() and dump.read_text().count("lids dumped") == 4, "opensm's dump")
    assert {x.switch: x.out_port.tolist() for x in load_routes(dump).tables} == tables


def test_the_collector_follows_a_rerouting(lab, sweep):
    assert sweep()["tables"] is None  # The first sweep did not wait for them.
    assert UPLINK in ports_used(lab, sweep(lambda x: x["tables"])["tables"])
    lab.link_down(*UPLINK)
    after = sweep(lambda x: UPLINK not in (ports_used(lab, x["tables"]) or [UPLINK]))
    assert "forwarding tables of 4 of 4 switches read" in after["note"]


def test_a_switch_that_does_not_answer_keeps_its_last_table(lab, sweep):
    before = sweep(lambda x: x["tables"])
    lab.drop("leaf02", 100, attribute=LINEAR_FORWARDING_TABLE)
    lab.set_counter(*UPLINK, "LinkDownedCounter", 1)
    after = sweep(lambda x: "3 of 4 switches read, and the last kept for 1" in x["note"])
    assert after["tables"] == before["tables"]
    assert after["versions"] == 1
