"""Overrides in a real daemon, and in `analyze`, `audit` and `doctor`."""

import json
import signal

import pytest

from tests.support.adapters import Adapters
from tests.support.auditing import burn_in, discovery
from tests.support.pages import Page
from tests.support.processes import Daemon, fabwatch, get

RULES = """
[rules.optics]
hold = "90s"

[[rules.override]]
speed_gbps = 400
link_down.after = "30s"
flap.windows = [{ downs = 9, within = "2h" }]

[[rules.override]]
nodes = "gpu01:mlx5_[0-1]"
ignore = true

[[rules.override]]
nodes = "gpu01:mlx5_1"
ignore = false

[[rules.override]]
rack = "typo"
ignore = true
"""


def test_a_reload_ignores_a_faulty_link_and_link_says_so(tmp_path):
    adapters, config = Adapters(tmp_path, 4), tmp_path / "fabwatch.toml"
    with Daemon(tmp_path, config=adapters.config(state_dir=tmp_path / "state")) as daemon:

        def run(*arguments):
            return fabwatch(*arguments, "--url", daemon.url)

        def view(name):
            return json.loads(get(f"{daemon.url}/api/v1/{name}")[1])

        daemon.sweeps(2)
        adapters.train(0, 2)
        daemon.until(lambda: daemon.api("incidents"), "a slow link")
        assert run("check", "gpu01").returncode == 1
        config.write_text(adapters.config(RULES, state_dir=tmp_path / "state"))
        daemon.process.send_signal(signal.SIGHUP)
        (ended,) = daemon.until(lambda: daemon.api("incidents", "state=resolved"), "its end")
        assert "now ignores it" in ended["unverified"]
        checked = run("check", "gpu01")
        assert checked.returncode == 0
        assert "1 ignored link" in checked.stdout
        assert "Overrides ignore 1 link" in run("status").stdout
        assert [x["ignored"] for x in daemon.api("links")] == [True, False, False, False]
        assert view("views/overview")["links_ignored"] == 1
        assert '"ignored"' in json.dumps(view("views/map"))

        lines = [" ".join(x.split()) for x in run("link", "gpu01:mlx5_0").stdout.splitlines()]
        assert lines[1].endswith("ignored, so it raises nothing")
        assert {
            "ignore override 2 true",
            "link_down.after override 1 30s",
            "flap.windows override 1 [{downs = 9, within = 2h}]",
            "optics.hold the config's rules 90s",
            "optics.fade_db default 3",
        } <= set(lines)
        first = {"key": "ignore", "value": "false", "source": "override", "override": 3}
        assert json.loads(run("link", "gpu01:mlx5_1", "--json").stdout)["rules"][0] == first
        run("link", "gpu01:mlx5_0", "--html", tmp_path / "link.html")
        assert "override 1" in Page((tmp_path / "link.html").read_text()).text
    notes = fabwatch("doctor", "--config", config).stdout
    assert [x for x in "1234" if f"rules.override[{x}] matches no link" in notes] == ["4"]


@pytest.fixture
def offline(tmp_path):
    def run(command, path, overrides):
        config = tmp_path / "fabwatch.toml"
        config.write_text(f"rules.override = [{overrides}]")
        return json.loads(fabwatch(command, path, "--config", config, "--json").stdout)

    return run


def test_analyze_and_audit_judge_each_cable_by_its_own_rules(offline, tmp_path):
    trace = burn_in(tmp_path / "trace.csv")
    overrides = """
        { nodes = ["n:early", "n:bounce"], ignore = true },
        { nodes = "n:good", audit.under_traffic = "1d" },
        { nodes = "nowhere", ignore = true },
    """
    report = offline("analyze", trace, overrides)
    assert report["incidents"] == []
    assert "overrides ignore 2 links, whose faults are not listed" in report["warnings"]
    found = offline("audit", trace, overrides)
    assert found["findings"] == []
    assert sorted(found["ignored"]) == ["n:bounce", "n:early"]
    assert found["verdicts"] == {"pass": 0, "fail": 0, "insufficient_evidence": 2}
    assert found["warnings"] == ["rules.override[3] matches no link"]


def test_audit_does_not_miss_the_rail_of_an_ignored_host(offline, tmp_path):
    path = discovery(tmp_path / "now", without=[("gpu1 mlx5_0", 1), ("gpu4 mlx5_1", 1)])
    found = offline("audit", path, '{ nodes = "gpu1", ignore = true }')
    assert [x["nodes"] for x in found["findings"]] == [["gpu4"]]


def test_audit_allows_a_class_more_lifetime_downs(offline, tmp_path):
    path = tmp_path / "once.csv"
    rows = (f"1700000000,n,{port},{downs}" for port, downs in enumerate([0, 0, 0, 0, 9, 9]))
    path.write_text("\n".join(["time,node,port,link_downs", *rows]))
    found = offline("audit", path, '{ nodes = "n:4", audit.extra_downs = 10 }')
    assert [x["ports"][0]["port"] for x in found["findings"]] == ["5"]
