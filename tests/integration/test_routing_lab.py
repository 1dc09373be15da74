"""A real daemon on the tables of a real opensm."""

import json
import sys

import pytest

from tests import iblab
from tests.support.processes import Daemon, fabwatch, until

BRISK = """interval = "0.3s"
state_dir = "state"
[rules.routing]
after = "2s"
clear_after = "0.5s"
[[collector]]
type = "infiniband"
discover_at_most_every = "0.5s"
"""
UPLINK = "leaf01", 33  # The way to the manager, and to the other leaf.


@pytest.fixture
def ftree(monkeypatch):
    monkeypatch.setattr(iblab, "OPENSM_CONF", f"{iblab.OPENSM_CONF}routing_engine ftree\n")


def start(lab, tmp_path, more=""):
    return Daemon(tmp_path, config=BRISK + more, env=lab.env(), cwd=lab.directory)


def audit_live(lab, config):
    config.write_text(BRISK)
    argv = [sys.executable, "-m", "fabwatch", "audit", "--config", str(config), "--json"]
    return json.loads(lab.run(argv).stdout)


def routing(daemon, state="unresolved"):
    return [x for x in daemon.api("incidents", f"state={state}") if x["kind"] == "routing"]


@pytest.mark.parametrize("method", ["direct", pytest.param("commands", marks=pytest.mark.slow)])
def test_a_port_disabled_without_a_reroute_is_an_incident_until_routed_round(lab, tmp_path, method):
    with start(lab, tmp_path, f'method = "{method}"') as daemon:
        lab.disable(*UPLINK)
        (incident,) = daemon.until(lambda: routing(daemon), "an incident")
        assert incident["severity"] == "critical"
        assert incident["summary"].startswith("Routes still lead into leaf01:33, which is disabled")
        assert fabwatch("check", "node001", "--url", daemon.url).returncode == 2
        lab.link_down(*UPLINK, count=False)
        daemon.until(lambda: not routing(daemon), "it to resolve")
        incidents = daemon.api("incidents", "state=all")
        assert [x["kind"] for x in incidents if x["severity"] != "info"] == ["routing"]


@pytest.mark.slow
def test_what_the_manager_routes_round_raises_nothing(lab, tmp_path):
    with start(lab, tmp_path) as daemon:
        lab.link_down(*UPLINK)
        daemon.sweeps(15)
        lab.link_up(*UPLINK)
        lab.console('Unlink "spine02"')
        daemon.sweeps(15)
        assert not routing(daemon, "all")


def test_the_log_shows_that_ftree_gave_up_on_a_fabric_that_is_no_fat_tree(ftree, lab):
    log = lab.directory / "opensm.log"
    assert not json.loads(fabwatch("analyze", log, "--json").stdout)["incidents"]
    lab.link_down(*UPLINK)
    until(lambda: "minhop tables configured" in log.read_text(), "the fallback")
    (incident,) = json.loads(fabwatch("analyze", log, "--json").stdout)["incidents"]
    assert incident["summary"] == "The subnet manager fell back from ftree to minhop"


@pytest.mark.slow
def test_every_command_finds_a_host_port_that_was_disabled_before_it_ran(lab, tmp_path):
    lab.disable("leaf02", 2)
    links, tables, config = (tmp_path / x for x in ("links", "tables", "audit.toml"))
    links.write_text(lab.run(["iblinkinfo", "--line"]).stdout)
    tables.write_text(lab.run(["dump_fts"]).stdout)
    saved = links, "--routes", tables, "--json"
    found = [
        *json.loads(fabwatch("analyze", *saved).stdout)["incidents"],
        *json.loads(fabwatch("audit", *saved).stdout)["findings"],
        *audit_live(lab, config)["findings"],
    ]
    with start(lab, tmp_path) as daemon:
        found += daemon.until(lambda: routing(daemon), "an incident")
    said = [(x["severity"], x["summary"][:49]) for x in found if x["kind"] == "routing"]
    assert said == [("warning", "Routes still lead into leaf02:2, which is disable")] * 4


def test_routes_by_port_128_are_read(monkeypatch, tmp_path):
    class Wide(iblab.Topology):
        links = (
            (("leaf01", 1), ("node001-mlx5_0", 1)),
            (("leaf01", 128), ("node002-mlx5_0", 1)),
            (("leaf01", 65), ("spine01", 1)),
        )

    monkeypatch.setattr(iblab, "Topology", Wide)
    with iblab.Lab.start(Wide(leaves=1, spines=1, hosts=2, hcas=1, radix=128)) as lab:
        routes = audit_live(lab, tmp_path / "audit.toml")["routes"]
    assert (routes["verdict"], routes["followed"]) == ("pass", 2)
