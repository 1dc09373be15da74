from dataclasses import replace

import pytest

from fabwatch.engine.engine import Engine
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.snapshot import Inputs
from fabwatch.model.topology import Link, Topology
from tests.support.rig import Rig, names, port, rules

PAIR = "h2:mlx5_0", "h2:mlx5_1"


def swapped(topology, one, other):
    ends = {str(link.a): link.a for link in topology.links}
    exchange = {ends[one]: ends[other], ends[other]: ends[one]}
    return Topology(
        topology.nodes, tuple(x._replace(a=exchange.get(x.a, x.a)) for x in topology.links)
    )


def test_a_swap_against_the_plan_is_one_incident_that_says_how_to_mend_it():
    rig = Rig()
    rig.discovered = swapped(rig.plan, "h1:mlx5_0", "h2:mlx5_0")
    assert rig.step().open == [("miswired", "warning")]
    assert names(rig.incident.ports) == {"h1:mlx5_0", "h2:mlx5_0", "l0:1", "l0:2"}
    assert "h1:mlx5_0 to l0:1" in rig.incident.lead.action
    rig.discovered = rig.plan
    assert rig.minutes(6).pages == [("opened", "miswired"), ("resolved", "miswired")]


def test_with_no_plan_a_swap_is_found_against_the_rails():
    rig = Rig(hosts=8)
    rig.discovered, rig.plan = swapped(rig.plan, *PAIR), None
    assert rig.step().open == [("miswired", "warning")]
    assert names(rig.incident.ports) == {*PAIR, "l0:2", "l1:2"}


def test_a_plan_that_breaks_the_rails_on_purpose_is_obeyed():
    rig = Rig(hosts=8)
    rig.discovered = rig.plan = swapped(rig.plan, *PAIR)
    assert rig.step().events == []


def test_a_fabric_that_is_not_rail_optimised_has_no_wrong_rails():
    rig = Rig(hosts=8)
    for host in (1, 2):
        rig.plan = swapped(rig.plan, f"h{host}:mlx5_0", f"h{host}:mlx5_1")
        rig.plan = swapped(rig.plan, f"h{host}:mlx5_2", f"h{host}:mlx5_3")
    assert rig.step().events == []


def test_ends_that_never_agreed_on_their_speed_are_not_one_cable():
    rig = Rig()
    rig.set("l0:51", speed_gbps=200)
    findings = {finding.kind: finding for finding in rig.minutes(6).incident.findings}
    assert findings["miswired"].evidence["against"] == "ends"


def test_a_module_that_is_paired_unusually():
    rig = Rig()
    rig.parts = {name: "HOST-SR4" if name[0] == "h" else "TWIN-SR8" for name in rig.peer}
    rig.parts = {name: part for name, part in rig.parts.items() if "h" in rig.peer[name] + name}
    rig.parts["h3:mlx5_1"] = "HOST-DR4"
    assert rig.step().open == [("miswired", "info")]
    assert "pairs module TWIN-SR8 with HOST-DR4, not with HOST-SR4" in rig.incident.summary


def test_moving_a_cable_ends_the_old_link_s_incident():
    rig = Rig()
    rig.discovered, rig.plan = rig.plan, None
    rig.step().bounce("l0:1", times=2)
    rig.step().discovered = swapped(replace(rig.discovered), "h1:mlx5_0", "h2:mlx5_0")
    assert rig.step().pages == [("opened", "flap"), ("resolved", "flap")]
    rig.add("l0:1", link_downs=2)
    assert rig.step(2).incident.id == 2
    assert names(rig.incident.ports) == {"l0:1", "h2:mlx5_0"}


@pytest.mark.parametrize("order", [1, -1])
def test_a_host_port_that_its_switch_knows_by_another_name_is_one_link(order):
    def batch(source, read, host_port):
        links = (Link(port("sw:Ethernet1"), port(host_port)),)
        rows = [Row(port(read), {}, {"up": 1})]
        return Batch.from_rows(SourceInfo(source), 0, rows, Topology((), links))

    batches = [batch("gnmi", "sw:Ethernet1", "h1:ens1"), batch("ethtool", *["h1:mlx5_0"] * 2)]
    wiring = Engine(rules(), 10).step(0, batches[::order], Inputs())[0].wiring
    assert list(map(wiring.link_name, wiring.links)) == ["h1:mlx5_0 ↔ sw:Ethernet1"]
