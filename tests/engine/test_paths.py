"""Which jobs cross a link between switches, and what its faults cost them."""

import numpy as np
import pytest

from fabwatch.model.routes import NO_ROUTE, ForwardingTable, Routes
from fabwatch.model.topology import Link, Node, Role, Tier, Topology
from tests.support.rig import HALF, Rig, job, port, triple

EVERY_HOST = tuple(f"h{number}" for number in range(1, 9))


def loss(bandwidth_left):
    return 1 - 1 / (1 + 0.3 * (1 / bandwidth_left - 1))


def two_pods(profile, routing, **more):
    """Four hosts to a leaf, which has two uplinks."""
    jobs = (job(nodes=EVERY_HOST, profile=profile),)
    return Rig(hosts=8, pods=2, jobs=jobs, impact={"routing": routing}, **more).step()


def cabled(pairs, jobs, tier=None):
    rig = Rig(jobs=jobs)
    rig.peer = dict(pairs) | {b: a for a, b in pairs}
    names = sorted({name.partition(":")[0] for name in rig.peer})
    nodes = tuple(Node(x, Role.HOST if x[0] == "h" else Role.SWITCH) for x in names)
    rig.plan = Topology(nodes, tuple(Link(port(a), port(b), tier=tier) for a, b in pairs))
    rig.gauges = {name: {"up": 1, "speed_gbps": 400, "lanes": 4} for name in rig.peer}
    rig.counters = {name: {"link_downs": 0} for name in rig.peer}
    return rig.step()


def slowed(rig, *links):
    for link in links:
        rig.set_link(link, **HALF)
    return rig.step(3).snapshot.jobs[0].utilization_loss


def test_adaptive_routing_hides_a_slow_uplink_from_a_ring_but_not_from_an_all_to_all():
    assert slowed(two_pods("data", "adaptive"), "l0:51").expected == 0
    # Each of four hosts sends four sevenths of its data out, over two links.
    assert triple(slowed(two_pods("expert", "adaptive"), "l0:51")) == pytest.approx(
        [loss(0.75)] * 3
    )


def test_bad_uplinks_of_one_leaf_add_up_and_those_of_two_do_not():
    assert slowed(two_pods("expert", "adaptive"), "l0:51", "l0:52").expected == pytest.approx(
        loss(0.5)
    )
    assert slowed(two_pods("expert", "adaptive"), "l0:51", "l1:52").expected == pytest.approx(
        loss(0.75)
    )


def tables(spine_for):
    """Host N's rail R has address 10 R + N, and other leaves reach it by `spine_for(N)`."""
    out = {
        name: np.full(40, NO_ROUTE, np.uint8) for name in [*(f"l{x}" for x in range(8)), "s1", "s2"]
    }
    for rail in range(4):
        for host in range(1, 9):
            address, leaf = 10 * rail + host, (host - 1) // 4 * 4 + rail
            for name, table in out.items():
                table[address] = leaf + 1 if name[0] == "s" else 50 + spine_for(host)
            out[f"l{leaf}"][address] = host
    return Routes(tuple(ForwardingTable(name, None, table) for name, table in out.items()))


@pytest.mark.parametrize(("link", "left"), [("l0:51", 0.5), ("l0:52", 1)])
def test_forwarding_tables_say_which_uplink_a_ring_takes(link, left):
    rig = two_pods("data", "unknown")
    rig.inputs["routes"] = tables(lambda host: 1 if host in (1, 5) else 2)
    assert triple(slowed(rig, link)) == pytest.approx([loss(left)] * 3)
    (slow,) = (x for x in rig.snapshot.incidents if x.kind == "degraded")
    assert slow.impact.jobs == (("train",) if left < 1 else ())


def test_tables_that_do_not_fit_the_fabric_are_not_believed():
    rig = two_pods("data", "static")
    rig.inputs["routes"] = Routes(tables(lambda host: 2).tables[:-2])
    assert slowed(rig, "l0:52").high == pytest.approx(loss(0.5))


def test_an_uplink_that_carries_nothing_beside_busy_ones_costs_nothing():
    rig = two_pods("data", "static")
    rig.load(0.5, [name for name in rig.peer if name not in rig.ends("l0:51")])
    assert slowed(rig.step(2), "l0:51").high == 0


def test_on_a_ring_of_switches_only_jobs_whose_shortest_path_takes_a_link_cross_it():
    pairs = [(f"h{x}:mlx5_0", f"s{x}:1") for x in range(7)]
    pairs += [(f"s{x}:2", f"s{(x + 1) % 7}:3") for x in range(7)]
    jobs = job("over", ("h0", "h3")), job("round", ("h6", "h4")), job("beside", ("h2", "h5"))
    rig = cabled(pairs, jobs)
    slowed(rig, "s1:2")
    assert rig.incident.impact.jobs == ("over",)


def test_an_nvlink_is_one_of_its_gpus_many_and_slows_a_one_host_job():
    pairs = [(f"h1:gpu{g}/link{x}", f"nv{x}:{g}") for g in range(2) for x in range(4)]
    rig = cabled(pairs, (job(nodes=("h1",), gpus=2),), Tier.SCALE_UP)
    assert slowed(rig, "h1:gpu0/link1").expected == pytest.approx(loss(3.5 / 4))


def test_a_front_end_link_costs_nothing():
    pairs = [(f"h{x}:eth0", f"s:{x}") for x in (1, 2, 3)]
    assert slowed(cabled(pairs, (job(),), Tier.FRONT_END), "h1:eth0").high == 0
