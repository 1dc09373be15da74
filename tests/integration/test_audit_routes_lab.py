"""`audit --routes` on the tables that a real opensm writes."""

import re

import pytest

from tests import iblab
from tests.support.auditing import audit
from tests.support.processes import need, until

SHAPES = {
    "parallel trunks": iblab.Topology(leaves=4, spines=2, hosts=32, hcas=1),
    "uneven": iblab.Topology(leaves=4, spines=3, hosts=13, hcas=1),
    "highest LID 64": iblab.Topology(leaves=6, spines=4, hosts=54, hcas=1),
}


@pytest.fixture(autouse=True)
def _programs():
    need("ibsim", "ibsim-utils")
    need("opensm", "opensm")


def save(lab, name, *argv):
    (path := lab.directory / name).write_text(lab.run(argv).stdout)
    return path


def routing(cabling, routes):
    found = audit(cabling, routes=routes)
    return [x["evidence"] for x in found["findings"] if x["kind"] == "routing"], found["routes"]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("engine", ["minhop", "updn", "ftree"])
def test_healthy_tables_pass(engine, shape, monkeypatch, tmp_path):
    spines = (x for x in SHAPES[shape].nodes.values() if x.name.startswith("spine"))
    (tmp_path / "roots").write_text("".join(f"{x.guid:#x}\n" for x in spines))
    settings = f"routing_engine {engine}\nroot_guid_file {tmp_path / 'roots'}\n"
    monkeypatch.setattr(iblab, "OPENSM_CONF", iblab.OPENSM_CONF + settings)
    with iblab.Lab.start(SHAPES[shape]) as lab:
        assert f"{engine} tables configured" in (lab.directory / "opensm.log").read_text()
        cabling = save(lab, "cabling", "ibnetdiscover")
        for argv in (["dump_fts"], ["dump_fts", "-n"]):
            faults, routes = routing(cabling, save(lab, "tables", *argv))
            assert (faults, routes["verdict"]) == ([], "pass")


@pytest.mark.parametrize("tool", ["ibnetdiscover", "iblinkinfo"])
def test_a_pulled_trunk_is_one_fault_until_it_is_routed_round(lab, tool):
    before = save(lab, "before", "dump_fts")
    lab.link_down("leaf02", 33)
    cabling = save(lab, "cabling", tool)
    (fault,), _ = routing(cabling, before)
    assert (fault["problem"], fault["switch"], fault["port"]) == ("dead_port", "leaf02", "33")
    until(lambda: routing(cabling, save(lab, "after", "dump_fts"))[0] == [], "the reroute")


def test_a_host_deleted_from_every_table_is_one_fault(lab):
    tables = save(lab, "tables", "dump_fts")
    tables.write_text(re.sub(r".*'node002 mlx5_0'.*\n", "", tables.read_text()))
    (fault,), _ = routing(save(lab, "cabling", "ibnetdiscover"), tables)
    assert (fault["problem"], fault["destinations"]) == ("no_route", ["node002"])


def test_minhop_on_a_ring_has_a_credit_loop(monkeypatch):
    class Ring(iblab.Topology):
        @property
        def links(self):
            names = [name for name, node in self.nodes.items() if node.is_switch]
            hosts = [((f"leaf0{x}", 1), (f"node00{x}-mlx5_0", 1)) for x in range(1, 7)]
            return hosts + [((names[at - 1], 2), (name, 3)) for at, name in enumerate(names)]

    monkeypatch.setattr(iblab, "Topology", Ring)
    with iblab.Lab.start(Ring(leaves=6, spines=1, hosts=6, hcas=1)) as lab:
        (fault,), _ = routing(save(lab, "cabling", "ibnetdiscover"), save(lab, "fts", "dump_fts"))
    assert (fault["problem"], len(fault["switches"])) == ("credit_loop", 7)
