"""A real daemon isolates links of a simulated fabric, and a real opensm routes round them."""

import json
import signal
import subprocess
from contextlib import contextmanager

from fabwatch.formats.infiniband.dump_fts import parse_dump_fts
from tests.support.processes import Daemon, Webhook, fabwatch, until

CONFIG = """interval = "0.3s"
state_dir = "state"
[rules]
routing = { after = "3s", after_per_switch = 0 }
link_down.after = "2s"
node_down.together = "2s"
flap.settle = "0.5s"
repair.settle = "2s"
incident.clear_after = "1s"
[[collector]]
type = "infiniband"
discover_every = "1s"
discover_at_most_every = "0.5s"
[[actuator]]
type = "infiniband"
"""
TRUNK = "leaf01", 35


class Operator(Daemon):
    def __init__(self, lab, folder, more="", node=None):
        super().__init__(folder, config=CONFIG + more, env=lab.env(node), cwd=lab.directory)
        self._token = folder / "state/token"

    def run(self, *arguments):
        return fabwatch(*arguments, "--url", self.url, "--token-file", self._token)

    def says(self, *arguments):
        done = self.run(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def act(self, verb, target, *options):
        """Return the guards that refused, if the command failed."""
        done = self.run(verb, target, "--yes", "--json", *options)
        outcome = json.loads(done.stdout)
        assert done.returncode == (0 if outcome["ok"] else 1)
        refused = {x["name"]: x["reason"] for x in outcome["guards"] if not x["ok"]}
        return {} if outcome["ok"] else refused or outcome["error"]

    def history(self):
        return [(x["verb"], x["state"]) for x in reversed(self.api("actions"))]

    def flap(self):
        found = self.until(lambda: [x for x in self.api("incidents") if x["commands"]], "a flap")
        assert [x["kind"] for x in found] == ["flap"]
        return found[0]

    def kinds(self):
        return [x["kind"] for x in self.api("incidents", "state=all")]


@contextmanager
def operator(lab, *arguments):
    with lab.faithful(), Operator(lab, *arguments) as daemon:
        daemon.sweeps(2)
        yield daemon


def bounce(lab, times):
    for _ in range(times):
        lab.link_down(*TRUNK)
        lab.link_up(*TRUNK)


def routes_over_trunk(lab):
    """How many entries of each end's forwarding table lead into the trunk."""
    tables = {x.guid: x.out_port for x in parse_dump_fts(lab.run(["dump_fts"]).stdout).tables}
    ends = TRUNK, lab.topology.peers[TRUNK]
    return [int((tables[lab.topology.nodes[node].guid] == port).sum()) for node, port in ends]


def test_a_flapping_trunk_is_isolated_routed_round_and_restored(lab, tmp_path):
    with operator(lab, tmp_path) as daemon:
        bounce(lab, 2)
        daemon.flap()
        daemon.until(lambda: daemon.history() == [("isolate", "proposed")], "a proposal")
        assert all(routes_over_trunk(lab))
        assert daemon.says("isolate", "spine02:1", "--dry-run").endswith("changed.")
        assert not lab.disabled()

        assert "To undo: fabwatch restore leaf01:35" in daemon.says("isolate", 1, "--yes")
        assert lab.disabled() == {TRUNK}
        until(lambda: not any(routes_over_trunk(lab)), "opensm to route round it")
        daemon.sweeps(20)  # Longer than a down link or a dead route needs to be an incident.
        (incident,) = daemon.api("incidents")
        assert incident["mitigated"]
        assert daemon.kinds() == ["flap"]

    with operator(lab, tmp_path) as daemon:
        assert [x["mitigated"] for x in daemon.api("incidents")] == [True]
        assert not daemon.act("restore", "leaf01:35")
        assert not lab.disabled()
        until(lambda: all(routes_over_trunk(lab)), "its routes to return")
        daemon.sweeps(8)
        assert [x["mitigated"] for x in daemon.api("incidents")] == [False]
        assert daemon.kinds() == ["flap"]
        assert daemon.history()[:2] == [("isolate", "done"), ("restore", "done")]


def test_an_incident_s_commands_work_in_a_shell(lab, tmp_path):
    def paste(line):
        subprocess.run(line, shell=True, env=lab.env(), cwd=lab.directory, capture_output=True)

    with operator(lab, tmp_path) as daemon:
        bounce(lab, 2)
        (commands,) = daemon.flap()["commands"]
        paste(commands["command"])
        assert [f"{node}:{port}" for node, port in lab.disabled()] == [commands["target"]]
        until(lambda: not any(routes_over_trunk(lab)), "opensm to route round it")
        paste(commands["undo"])
        assert not lab.disabled()
        until(lambda: all(routes_over_trunk(lab)), "its routes to return")


def test_automatic_isolates_restores_after_a_repair_and_isolates_a_relapse(lab, tmp_path):
    def reports():
        return [json.dumps(x) for x in hook.bodies if x["event"] == "report"]

    def comes_to(*verbs):
        done = [(verb, "done") for verb in verbs]
        daemon.until(lambda: [x for x in daemon.history() if x[1] != "withdrawn"] == done, done)

    with Webhook() as hook:
        more = (
            f'[actions]\nautomatic = ["isolate"]\n[[notify]]\ntype = "webhook"\nurl = "{hook.url}"'
        )
        with operator(lab, tmp_path, more, "spine02") as daemon:
            bounce(lab, 2)
            comes_to("isolate")
            assert lab.disabled() == {("spine02", 1)}
            until(lambda: not any(routes_over_trunk(lab)), "opensm to route round it")

            daemon.says("repaired", 1)
            comes_to("isolate", "restore")
            until(lambda: all(routes_over_trunk(lab)), "its routes to return")
            daemon.sweeps(10)
            assert daemon.api("incidents") == []

            bounce(lab, 2)
            comes_to("isolate", "restore", "isolate")
            assert lab.disabled() == {("spine02", 1)}
            assert {x["by"] for x in daemon.api("actions")} == {"fabwatch"}
            assert daemon.kinds() == ["flap"]
            daemon.until(lambda: len(reports()) == 3, "a report of each action")
            assert "fabwatch restore spine02:1" in reports()[0]


def test_nothing_forces_its_own_path_and_another_s_port_is_left_alone(lab, tmp_path):
    with operator(lab, tmp_path) as daemon:
        assert "own link" in daemon.act("isolate", "node001:mlx5_0", "--force")["own_path"]

        lab.disable("spine02", 3)
        daemon.sweeps(8)
        assert "leaves that alone" in daemon.act("isolate", "leaf02:35", "--force")["device"]
        assert "only its own work" in daemon.act("restore", "spine02:3", "--force")["device"]

        for port in (33, 34, 35):
            assert not daemon.act("isolate", f"leaf01:{port}", "--force")
            daemon.sweeps(6)
        assert "could not reach" in daemon.act("isolate", "leaf01:36", "--force")["own_path"]
        assert lab.disabled() == {("spine02", 3), ("leaf01", 33), ("leaf01", 34), ("leaf01", 35)}

        (tmp_path / "fabwatch.toml").write_text(CONFIG.replace('"1s"\ndisc', '"2s"\ndisc'))
        daemon.process.send_signal(signal.SIGHUP)  # The actuator must follow the new collector.
        daemon.until(lambda: "eloaded" in daemon.log, "the reload")
        for port in (33, 34, 35):
            assert not daemon.act("restore", f"leaf01:{port}")
        assert lab.disabled() == {("spine02", 3)}
