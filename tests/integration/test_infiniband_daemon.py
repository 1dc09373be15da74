"""The daemon against real opensm and diagnostics, on a simulated fabric."""

import json
import os
import signal

import pytest

from tests.support.processes import Daemon, Webhook, fabwatch, is_running, samples_of

COUNTERS = ("SymbolErrorCounter", "LinkDownedCounter", "PortRcvErrors", "PortXmitWait")
WIDE = ("PortXmitData", "PortRcvData", "PortXmitPkts", "PortRcvPkts")


def start(lab, tmp_path, config=None):
    return Daemon(tmp_path, config=config, env=lab.env(), cwd=lab.directory)


def collector(**settings):
    keys = "".join(f"{key} = {value!r}\n" for key, value in settings.items())
    return f'interval = "0.2s"\n[[collector]]\ntype = "infiniband"\n{keys}'


def ends(incident):
    return {f"{port['node']}:{port['port']}" for port in incident["ports"]}


def cable(lab, node, port):
    def name(node, port):
        return node.replace("-", ":") if "-" in node else f"{node}:{port}"

    return {name(node, port), name(*lab.topology.peers[node, port])}


def narrow(lab, node, port):
    for name, number in ((node, port), lab.topology.peers[node, port]):
        lid = str(lab.topology.nodes[name].lid)
        assert lab.run(["ibportstate", lid, str(number), "width", "1"]).returncode == 0


def set_all(lab, value):
    names = [*COUNTERS, *(f"PortCountersExtended.{name}" for name in WIDE)]
    lab.set_counters((*end, name, value) for end in lab.topology.peers for name in names)


def test_with_no_config_it_finds_every_link_and_stops_cleanly(big_lab, tmp_path):
    with start(big_lab, tmp_path) as daemon:
        found = {frozenset(ends({"ports": [x["a"], x["b"]]})) for x in daemon.api("links")}
        assert found == {frozenset(cable(big_lab, *end)) for end, _ in big_lab.topology.links}
        assert len(found) == 2040
        assert {(x["up"], x["speed_gbps"], x["lanes"]) for x in daemon.api("links")} == {
            (1, 200, 4)
        }
        assert "2,040 links by direct datagrams" in daemon.log
        assert daemon.api("incidents") == []
        children = daemon.children()
        assert children
        assert daemon.stop(seconds=5) == 0
        assert not any(map(is_running, children))


def test_three_faults_give_three_incidents_and_a_clear_gives_none(big_lab, tmp_path):
    lab = big_lab
    expected = {
        "flap": cable(lab, "leaf02", 3),
        "link_errors": cable(lab, "leaf05", 40),
        "degraded": cable(lab, "leaf07", 9),
    }
    set_all(lab, 5)
    with Webhook() as hook:
        config = f'interval = "1s"\n[[notify]]\ntype = "webhook"\nurl = "{hook.url}"\n'
        with start(lab, tmp_path, config) as daemon:
            daemon.sweeps()
            set_all(lab, 0)
            daemon.sweeps(2)
            assert daemon.api("incidents", "state=all") == []

            for _ in range(3):
                lab.link_down("leaf02", 3)
                lab.link_up("leaf02", 3)
            narrow(lab, "leaf07", 9)
            for errors in range(500, 2500, 500):
                lab.set_counter("leaf05", 40, "SymbolErrorCounter", errors)
                daemon.sweeps()
            daemon.until(lambda: len(hook.bodies) >= 3, "three alerts")
            set_all(lab, 0)
            daemon.sweeps(7)

            incidents = daemon.api("incidents", "state=all")
            assert len(incidents) == len(hook.bodies) == 3
            assert {each["kind"]: ends(each) for each in incidents} == expected
            assert {x["incident"]["kind"]: ends(x["incident"]) for x in hook.bodies} == expected
            assert {body["event"] for body in hook.bodies} == {"opened"}
            (flap,) = (each for each in incidents if each["kind"] == "flap")
            assert flap["findings"][0]["evidence"]["downs"] == 3
            exported = [x.labels for x in samples_of(daemon.metrics(), "fabwatch_incident_info")]
            assert len(exported) == 3
            assert expected == {
                x["kind"]: {f"{x['node']}:{x['port']}", f"{x['peer_node']}:{x['peer_port']}"}
                for x in exported
            }


def test_the_fallback_says_so_and_finds_faults(lab, tmp_path):
    with start(lab, tmp_path, collector(library="libmissing.so")) as daemon:
        assert "falling back to the infiniband-diags commands" in daemon.log
        assert "libmissing.so" in daemon.api("sources")[0]["note"]
        for _ in range(2):
            lab.link_down("leaf01", 2)
            lab.link_up("leaf01", 2)
        narrow(lab, "leaf02", 33)

        def warnings():
            return {x["kind"]: ends(x) for x in daemon.api("incidents") if x["severity"] != "info"}

        daemon.until(lambda: len(warnings()) == 2, "both faults")
        assert warnings() == {"flap": cable(lab, "leaf01", 2), "degraded": cable(lab, "leaf02", 33)}


@pytest.mark.parametrize(
    ("how", "complaint"),
    [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "hung")],
    ids=["crash", "hang"],
)
def test_the_daemon_outlives_the_native_library(lab, tmp_path, how, complaint):
    with start(lab, tmp_path, collector(query_timeout="10ms")) as daemon:
        worker = daemon.worker()
        os.kill(worker, how)
        daemon.until(lambda: f"libibumad {complaint}" in daemon.log, "the failure to be noticed")
        daemon.until(lambda: daemon.api("sources")[0]["up"], "a new worker")
        assert not is_running(worker)
        assert "direct" in daemon.api("sources")[0]["note"]


def test_sigterm_ends_a_hung_worker_too(lab, tmp_path):
    with start(lab, tmp_path, collector()) as daemon:
        worker = daemon.worker()
        os.kill(worker, signal.SIGSTOP)
        assert daemon.stop(seconds=5) == 0
        assert not is_running(worker)


def test_a_dead_switch_is_one_incident_and_keeps_its_links(lab, tmp_path):
    with start(lab, tmp_path, collector(discover_every="0.5s")) as daemon:
        lab.console('Unlink "leaf02"')
        daemon.until(lambda: daemon.api("incidents"), "an incident")
        daemon.sweeps(10)
        (incident,) = daemon.api("incidents", "state=all")
        assert incident["kind"] == "node_down"
        assert incident["severity"] == "warning"
        assert incident["summary"].startswith("leaf02 lost 8 of its 8 links")
        assert len(daemon.api("links")) == 16


def test_a_pulled_cable_becomes_link_down_and_clears(lab, tmp_path):
    rules = '[rules.link_down]\nafter = "2s"\n[rules.incident]\nclear_after = "1s"\n'
    with start(lab, tmp_path, collector(discover_every="0.5s") + rules) as daemon:
        lab.link_down("leaf02", 3)
        daemon.until(
            lambda: "link_down" in [x["kind"] for x in daemon.api("incidents")], "link_down"
        )
        (incident,) = daemon.api("incidents")
        assert ends(incident) == cable(lab, "leaf02", 3)
        lab.link_up("leaf02", 3)
        daemon.until(lambda: not daemon.api("incidents"), "it to clear")


def test_a_link_that_was_down_at_start_is_found_later(lab, tmp_path):
    lab.link_down("leaf02", 3)
    with start(lab, tmp_path, collector(discover_every="0.5s")) as daemon:
        assert len(daemon.api("links")) == 15
        lab.link_up("leaf02", 3)
        daemon.until(lambda: len(daemon.api("links")) == 16, "the new link")
        daemon.sweeps(2)
        assert daemon.api("incidents") == []


def test_names_come_from_the_hosts_table_and_the_node_name_map(lab, tmp_path):
    nodes = lab.topology.nodes
    (tmp_path / "hosts.csv").write_text(f"guid,host\n{nodes['node002-mlx5_0'].guid + 1:#x},gpu-b\n")
    (tmp_path / "names.map").write_text(f'{nodes["leaf01"].guid:#x} "row 1 leaf"\n')
    config = 'hosts = "hosts.csv"\n' + collector(node_name_map="names.map", device="ibsim0", port=1)
    with start(lab, tmp_path, config) as daemon:
        links = [ends({"ports": [x["a"], x["b"]]}) for x in daemon.api("links")]
        assert {"gpu-b:mlx5_0", "row 1 leaf:2"} in links


def test_a_live_audit_saves_the_plan_by_which_the_daemon_finds_a_swap(lab, tmp_path):
    lab.set_counter("leaf01", 2, "SymbolErrorCounter", 65535)
    narrow(lab, "leaf02", 33)
    inside = {"env": lab.env(), "cwd": lab.directory}
    done = fabwatch("audit", "--json", "--save-topology", tmp_path / "plan.csv", **inside)
    found = [finding["kind"] for finding in json.loads(done.stdout)["findings"]]
    assert found == ["slow_link", "lifetime_errors"]

    lab.console('Unlink "leaf01"[3]', 'Unlink "leaf01"[4]')
    lab.console('Link "leaf01"[3] "node004-mlx5_0"[1]', 'Link "leaf01"[4] "node003-mlx5_0"[1]')
    with start(lab, tmp_path, 'topology = "plan.csv"\n' + collector()) as daemon:
        (swap,) = (each for each in daemon.api("incidents") if each["kind"] == "miswired")
        assert ends(swap) == cable(lab, "leaf01", 3) | cable(lab, "leaf01", 4)


def test_a_live_audit_blames_no_cable_for_a_switch_that_does_not_answer(lab):
    def audit():
        return json.loads(fabwatch("audit", "--json", env=lab.env(), cwd=lab.directory).stdout)

    lab.kill_manager()
    lab.drop("leaf02", 100)
    assert any("did not answer" in reason for reason in audit()["reasons"])

    lab.drop("leaf02", 0)
    for port in (port for node, port in lab.topology.peers if node == "leaf02" and port > 32):
        lab.link_down("leaf02", port, count=False)
        lab.link_up("leaf02", port, wait=False)
    found = audit()
    assert [finding["kind"] for finding in found["findings"]] == ["subnet_manager"]
    assert found["verdicts"]["fail"] == len(found["findings"][0]["ports"]) / 2 > 0
    assert "routes that wait for a master" in found["routes"]["reasons"]


def test_losing_its_own_link_is_not_a_healthy_fabric(lab, tmp_path):
    with start(lab, tmp_path, collector()) as daemon:
        lab.link_down("leaf01", 1)
        daemon.until(lambda: "own link" in (daemon.api("sources")[0]["error"] or ""), "the error")
        daemon.until(lambda: "source_down" in [x["kind"] for x in daemon.api("incidents")], "it")


def test_a_link_that_goes_down_while_the_daemon_is_away_is_found(lab, tmp_path):
    config = collector() + '[rules.link_down]\nafter = "1s"\n'
    with start(lab, tmp_path, config) as daemon:
        links = len(daemon.api("links"))
    lab.link_down("leaf02", 3)
    with start(lab, tmp_path, config) as daemon:
        (incident,) = daemon.until(
            lambda: [x for x in daemon.api("incidents") if x["kind"] == "link_down"], "link_down"
        )
        assert ends(incident) == cable(lab, "leaf02", 3)
        assert len(daemon.api("links")) == links
