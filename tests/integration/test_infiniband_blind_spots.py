"""Excluded hosts and full counters, with the daemon on a simulated fabric."""

import re
import shlex
import signal

from tests.support.processes import Daemon

CONFIG = """interval = "0.2s"
[rules.link_down]
after = "1s"
[rules.source_down]
node_silence = "1s"
node_samples = 3
[[collector]]
type = "infiniband"
"""


def start(lab, tmp_path):
    return Daemon(tmp_path, config=CONFIG, env=lab.env(), cwd=lab.directory)


def test_the_advised_command_clears_one_ports_full_counter(lab, tmp_path):
    lab.set_counters(
        [("leaf01", 1, "SymbolErrorCounter", 65535), ("leaf01", 2, "PortRcvErrors", 9)]
    )
    with start(lab, tmp_path) as daemon:
        incidents = daemon.until(lambda: daemon.api("incidents"), "an incident")
    (incident,) = (each for each in incidents if each["kind"] == "source_down")
    assert incident["summary"] == "A full counter hides new symbol errors on leaf01:1"
    (command,) = re.findall("`(.*?)`", incident["action"])
    assert lab.run(shlex.split(command)).returncode == 0
    assert lab.counters("leaf01", 1)["SymbolErrorCounter"] == 0
    assert lab.counters("leaf01", 2)["PortRcvErrors"] == 9


def test_a_host_that_is_excluded_by_a_reload_raises_nothing(lab, tmp_path):
    with start(lab, tmp_path) as daemon:
        daemon.sweeps(3)
        (tmp_path / "fabwatch.toml").write_text(f'{CONFIG}exclude = ["node00[34]"]\n')
        daemon.process.send_signal(signal.SIGHUP)
        daemon.until(lambda: "Reloaded" in daemon.log, "the reload")
        lab.link_down("node003-mlx5_0", 1)
        daemon.sweeps(10)
        lab.link_down("node002-mlx5_0", 1)
        daemon.until(lambda: "link_down" in str(daemon.api("incidents")), "the other host's link")
        (incident,) = daemon.api("incidents")
        assert incident["summary"].startswith("node002:mlx5_0")


def test_losing_its_own_link_is_critical_and_leaves_no_stale_reason(lab, tmp_path):
    def source():
        return daemon.api("sources")[0]

    with start(lab, tmp_path) as daemon:
        daemon.sweeps(3)
        lab.link_down("leaf01", 1)
        daemon.until(lambda: "falling back" in daemon.log, "the fallback")
        (incident,) = daemon.until(lambda: daemon.api("incidents"), "an incident")
        assert (incident["kind"], incident["severity"]) == ("source_down", "critical")
        lab.link_up("leaf01", 1)
        up = daemon.until(lambda: (found := source())["up"] and found, "the source's return")
        assert "does not answer" not in up["note"]
