"""The commands that an incident gives, as a shell reads them."""

import itertools
import shlex
import subprocess

import numpy as np
import pytest

from fabwatch.engine.engine import Engine
from fabwatch.engine.impact.traffic.paths import Paths
from fabwatch.engine.impact.traffic.up_down import lost_route
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.catalogue import lookup
from fabwatch.model.snapshot import Inputs
from fabwatch.model.topology import Link, Node, Port, PortType, Role, Topology
from tests.support.rig import START, Rig, rules
from tests.support.routed import Routed


def commands(faulty, spine, host="h1", lids=None, uplinks=2, gauges=None, **inputs):
    """Flap a link of host - leaf - spine, and return the incident's commands and their undos."""
    adapter = Port(host, "mlx5_0", type=PortType.ADAPTER)
    links = {"host": Link(adapter, Port("leaf", "1")), "trunk": Link(Port("leaf", "2"), spine)}
    if uplinks > 1:
        links["other"] = Link(Port("leaf", "3"), Port(spine.node, "other"))
    nodes = Node(host, Role.HOST), Node("leaf", Role.SWITCH), Node(spine.node, Role.SWITCH)
    plan = Topology(nodes, tuple(links.values())).with_addresses(lids or {}, {})
    engine = Engine(rules(), 60)
    for sweep in range(5):
        rows = []
        for name, link in links.items():
            for port in link[:2]:
                rows.append(Row(port, gauges={"up": 1, **(gauges or {})}))
                rows[-1].count(lookup("link_downs"), sweep * (name == faulty))
        batch = Batch.from_rows(SourceInfo("test"), START + 60 * sweep, rows, plan)
        snapshot, _ = engine.step(START + 60 * sweep, [batch], Inputs(plan, (), **inputs))
    (incident,) = snapshot.incidents
    return [(x["command"], x["undo"]) for x in incident.to_json()["commands"]]


SPINE = Port("spine", "25", 0xABC, 25)


@pytest.mark.parametrize(("lids", "address"), [({SPINE: 12}, "12"), ({}, "-G 0x0000000000000abc")])
def test_an_infiniband_trunk_is_disabled_at_its_upper_end(lids, address):
    expected = f"ibportstate {address} 25 disable", f"ibportstate {address} 25 on"
    assert commands("trunk", SPINE, lids=lids) == [expected]


def test_no_command_takes_a_last_uplink():
    assert commands("trunk", SPINE, uplinks=1) == []


def test_an_xdr_cable_is_not_disabled_by_one_of_its_planes():
    expected = "fabwatch isolate spine:25", "fabwatch restore spine:25"
    assert commands("trunk", SPINE, gauges={"speed_gbps": 800}) == [expected]


def test_an_ethernet_trunk_is_disabled_over_gnmi():
    [(command, undo)] = commands("trunk", Port("spine", "Ethernet1/1"))
    path = "/interfaces/interface[name=Ethernet1/1]/config/enabled"
    words = ["gnmic", "-a", "spine", "set", "--update-path", path, "--update-value"]
    assert (shlex.split(command), shlex.split(undo)) == ([*words, "false"], [*words, "true"])


@pytest.mark.parametrize(
    ("scheduler", "command", "undo"),
    [
        (
            "slurm",
            "scontrol update NodeName=h1 State=DRAIN 'Reason=fabric: flapping link'",
            "scontrol update NodeName=h1 State=UNDRAIN",
        ),
        ("kubernetes", "kubectl cordon h1", "kubectl uncordon h1"),
    ],
)
def test_a_hosts_fault_drains_it(scheduler, command, undo):
    assert commands("host", SPINE, scheduler=scheduler) == [(command, undo)]


@pytest.mark.parametrize("host", ["ALL", "h1,h2", "h[1-9]", "-l", "h1 State=DOWN", "$(reboot)"])
def test_a_name_that_could_mean_more_than_one_host_gets_no_command(host):
    assert commands("host", SPINE, host=host) == []


@pytest.mark.parametrize("name", ["a b", "$(false)`false`", "it's", "-x", 'a";false #'])
def test_a_switchs_name_stays_one_word(name):
    [(command, _)] = commands("trunk", Port(name, "7"))
    script = f"fabwatch() {{ printf '%s\\n' \"$@\"; }}; {command}"
    words = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    assert [x for x in words.splitlines() if x != "--"] == ["isolate", f"{name}:7"]


def test_a_fault_of_a_whole_switch_gets_no_command():
    rig = Rig(jobs=()).step(3)
    for _ in range(3):
        for name in ("l0:1", "l0:2", "l0:3", "l0:51"):
            rig.bounce(name)
        rig.step()
    assert rig.step().incident.severity != "info"
    assert rig.incident.commands == ()


@pytest.mark.parametrize("seed", range(40))
def test_lost_routes_agree_with_a_search_of_common_ancestors(seed):
    random = np.random.default_rng(seed)
    tiers = [f"l{x}" for x in range(6)], [f"s{x}" for x in range(4)], [f"c{x}" for x in range(2)]
    pairs = (x for low, high in itertools.pairwise(tiers) for x in itertools.product(low, high))
    cables = [(leaf, f"h{leaf}") for leaf in tiers[0]] + [x for x in pairs if random.random() < 0.5]
    wiring = Routed(cables).wiring
    up, removed = ((random.random(len(wiring)) < x)[wiring.link_of] for x in (0.9, 0.15))
    is_trunk = Paths(wiring).is_trunk
    up, removed = up | ~is_trunk, removed & is_trunk

    def joined(usable):
        def above(node):
            ports = [x for x in wiring.ports_of(node) if usable[x] and wiring.climb[x] > 0]
            return {node}.union(*(above(wiring.node_of[wiring.far[x]]) for x in ports))

        leaves = [wiring.node_index[x] for x in tiers[0]]
        return {(a, b) for a in leaves for b in leaves if above(a) & above(b)}

    lost, found = joined(up) - joined(up & ~removed), lost_route(Paths(wiring), up, removed)
    assert found in lost if lost else found is None


@pytest.mark.parametrize("counter", ["link_downs", "symbol_errors"])
def test_the_commands_of_two_incidents_never_take_both_uplinks(counter):
    rig = Rig(jobs=()).step(3)
    for names in (["l0:51"], ["l0:51", "l0:52"]):
        for _ in range(20):
            for name in names:
                rig.add(name, **{counter: 1 if counter == "link_downs" else 3000})
            rig.step()
        assert sum(x.severity != "info" for x in rig.snapshot.incidents) == len(names)
        assert sum(len(x.commands) for x in rig.snapshot.incidents) <= 1


def test_advice_and_command_agree_on_a_trunk_whose_loss_would_only_slow_jobs():
    rig = Rig(pods=2).step(3)
    rig.step(3, lambda: rig.bounce("l0:51"))
    assert "Disable s1:1 meanwhile only if the fault costs more" in rig.incident.lead.action
    assert [x.target for x in rig.incident.commands] == ["s1:1"]


@pytest.mark.parametrize(("end", "targets"), [("s1:1", ["s1:1"]), ("l0:51", [])])
def test_a_link_that_was_disabled_by_hand_keeps_its_undo(end, targets):
    rig = Rig(jobs=()).step(3)
    rig.step(3, lambda: rig.bounce("l0:51"))
    rig.down(end)
    rig.set(end, enabled=0)
    assert [x.target for x in rig.step(2).incident.commands] == targets
