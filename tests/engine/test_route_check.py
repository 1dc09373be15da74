"""The check of forwarding tables. A leaf has hosts on ports 1 to 4, then s0 and s1."""

import random
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import numpy as np
import pytest

from fabwatch.model.routes import NO_ROUTE
from tests.support.routed import Routed, fat_tree, ring

L0, L1, L2 = "h0 h1 h2 h3", "h4 h5 h6 h7", "h10 h11 h8 h9"
KNOWN = pytest.mark.parametrize(
    "known",
    [{}, {"lids": False}, {"lids": False, "states": False}],
    ids=["discovered", "no LIDs", "a plan"],
)


def tree(**shape):
    return Routed(fat_tree(**shape))


@KNOWN
@pytest.mark.parametrize("lmc", [0, 2])
@pytest.mark.parametrize(
    "cables",
    [
        fat_tree(),
        fat_tree((9, 1, 2), spines=4),
        fat_tree(trunks=3),
        fat_tree()[:-1],
        fat_tree((4,), spines=0),
        [*fat_tree(), ("s0", "hstore")],
        ring(3),
    ],
    ids=["even", "uneven", "parallel", "a trunk short", "one switch", "storage", "triangle"],
)
def test_healthy_tables_pass(cables, lmc, known):
    fabric = Routed(cables, lmc)
    check, hosts = fabric.check(**known), len(fabric.hosts)
    assert (check.faults, check.gaps, check.leftovers) == ([], [], [])
    assert [x[:26] for x in check.notes] == ["delivery to the right host"] * bool(known)
    assert (check.destinations, check.routes) == (hosts, hosts * (hosts - 1) << lmc)


@KNOWN
@pytest.mark.parametrize(
    ("switch", "number", "fault"),
    [
        ("l1", NO_ROUTE, ("no_route", "l1:None", L1, "h0")),
        ("s0", NO_ROUTE, ("no_route", "s0:None", f"h10 h11 {L1} h8 h9", "h0")),
        ("l1", 2, ("wrong_host", "l1:2", L1, "h0")),
        ("l1", 0, ("wrong_host", "l1:0", L1, "h0")),
        ("l1", 30, ("dead_port", "l1:30", L1, "h0")),
        ("s0", 2, ("loop", "s0:2 l1:5", f"h10 h11 {L1} h8 h9", "h0")),
    ],
)
def test_one_wrong_entry_is_one_fault(switch, number, fault, known):
    assert tree().route(switch, "h0", number).faults(**known) == [fault]


@KNOWN
@pytest.mark.parametrize(
    ("number", "problem", "hops"),
    [
        (NO_ROUTE, "no_route", "l0:None"),
        (1, "wrong_host", "l0:1"),
        (30, "dead_port", "l0:30"),
        (6, "loop", "l0:6 s1:1"),
    ],
)
def test_a_wrong_last_hop_is_found_even_if_only_the_tables_place_the_host(
    number, problem, hops, known
):
    ((*found, _, destination),) = tree().route("l0", "h1", number).faults(**known)
    assert (*found, destination) == (problem, hops, "h1")


def test_entries_that_no_traffic_reaches_do_not_count():
    fabric = tree().route("s1", "h0", 30).route("s0", "s1", NO_ROUTE).route("l0", "l1", 30)
    assert fabric.faults() == []


def test_a_destination_in_no_table_is_one_fault_unless_it_may_be_off():
    fabric = tree()
    for switch in fabric.switches:
        fabric.route(switch, "h5", NO_ROUTE)
    for known in ({}, {"lids": False}):
        assert [(x[0], x[3]) for x in fabric.faults(**known)] == [("no_route", "h5")]
    check = fabric.check(lids=False, states=False)
    assert not check.faults
    assert "h5:mlx5_0 were not checked" in check.gaps[0]
    fabric.down.add(("l1", 2))
    assert fabric.faults() == []


def test_an_empty_table_is_one_fault():
    fabric = tree()
    fabric.out["s1"][:] = NO_ROUTE
    assert [x[:2] for x in fabric.faults()] == [("no_route", "s1:None")]


@KNOWN
def test_entries_for_a_host_that_has_gone_are_no_fault(known):
    check = tree().unplug(("l1", 2)).check(**known)
    assert (check.faults, check.gaps, check.destinations) == ([], [], 11)
    assert check.notes[-1].startswith("routes lead into l1:2, where the cabling has nothing")


def test_a_dead_trunk_is_one_fault():
    fabric = tree()
    fabric.down.add(("s0", 2))
    assert [x[:2] for x in fabric.faults()] == [("dead_port", "l1:5 s0:2")]


@KNOWN
def test_the_ends_of_trunks_that_the_cabling_lacks_are_paired(known):
    faults = tree(hosts=(4, 4, 4, 4), spines=4).unplug(("l1", 5), ("l2", 6)).faults(**known)
    assert sorted(x[:2] for x in faults) == [("dead_port", "l1:5 s0:2"), ("dead_port", "l2:6 s1:3")]


@pytest.mark.parametrize("listed", [True, False])
def test_a_dead_spine_is_one_fault(listed):
    fabric = tree(trunks=2)
    ends = [("s1", number) for number in range(1, 7)]
    fabric.down.update(ends) if listed else fabric.unplug(*ends)
    assert [x[:2] for x in fabric.faults()] == [("dead_port", "l0:7 l0:8 l1:7 l1:8 l2:7 l2:8")]


def test_a_leaf_that_is_cut_off_and_routed_round_is_no_fault_of_the_routes():
    fabric = tree()
    fabric.down |= {("l2", 5), ("l2", 6)}
    for switch in ("l0", "l1", "s0", "s1"):
        fabric.out[switch][9:13] = NO_ROUTE
    assert fabric.faults() == []


@KNOWN
def test_a_switch_with_no_table_is_neither_fault_nor_pass(known):
    for switch in ("s0", "l1"):
        fabric = tree()
        del fabric.out[switch]
        check = fabric.check(**known)
        assert not check.faults
        assert check.gaps == [
            f"there is no table for {switch}, so routes through there are unchecked"
        ]


@KNOWN
def test_tables_of_another_fabric_are_not_judged(known):
    fabric, cables = tree(hosts=(4,) * 4), fat_tree((4,) * 4)
    fabric.out = Routed(cables[::-1]).out
    check = fabric.check(**known)
    assert not check.faults
    assert (
        "different times or fabrics" if known.get("states", 1) else "not checked"
    ) in check.gaps[-1]


@KNOWN
def test_two_subnets_use_the_same_lids(known):
    one, other = tree(), tree(hosts=(2, 3), prefix="b")
    both = Routed(fat_tree() + fat_tree((2, 3), prefix="b"))
    both.lid, both.out = one.lid | other.lid, one.out | other.out
    assert both.faults(**known) == []
    assert both.route("lb1", "hb0", NO_ROUTE).faults(**known) == [
        ("no_route", "lb1:None", "hb2 hb3 hb4", "hb0")
    ]


def test_a_route_by_any_plane_of_a_cable_takes_that_cable():
    fabric = tree().unplug(("l0", 6), ("l1", 6), ("l2", 6))
    del fabric.out["s1"]
    fabric.out["s0"][1:13] = np.repeat([1, 2, 3], 4)
    assert fabric.faults(has_planes=True) == []
    assert fabric.faults() != []


def test_the_lid_that_dump_fts_omits_is_not_missing():
    fabric = tree()
    fabric.out = {x: np.append(out[:12], np.uint8(NO_ROUTE)) for x, out in fabric.out.items()}
    assert fabric.faults() != []
    for lids in (True, False):
        check = fabric.check(lids=lids, omits_last=True)
        assert not check.faults
        assert "h11:mlx5_0 were not checked" in check.notes[-1]


@KNOWN
@pytest.mark.parametrize("shape", [{"hosts": (130, 2)}, {"hosts": (125, 16), "spines": 8}])
def test_the_high_ports_that_dump_fts_omits_are_not_missing(shape, known):
    fabric = tree(**shape)
    assert not fabric.check(**known).gaps
    fabric.out["l0"][fabric.out["l0"] >= 128] = NO_ROUTE
    check = fabric.check(omits_high=True, **known)
    assert not check.faults
    assert ["missing on l0 were not checked. Save `dump_fts -a`" in x for x in check.gaps] == [True]
    fabric.route("l1", "h0", NO_ROUTE)  # It has no cable on such a port.
    assert [x[:2] for x in fabric.faults(omits_high=True, **known)] == [("no_route", "l1:None")]


def test_a_ring_has_one_credit_loop():
    ((problem, hops, *_),) = Routed(ring(5)).faults()
    assert (problem, sorted(x[:2] for x in hops.split())) == (
        "credit_loop",
        ["l0", "l1", "l2", "l3", "l4"],
    )


@pytest.mark.parametrize("spines", [2, 4])
def test_a_leaf_that_uses_one_uplink(spines):
    fabric = tree(spines=spines)
    fabric.out["l0"][5:13] = 5
    assert fabric.faults() == [("imbalance", "l0:5", L0, f"h10 h11 {L1} h8 h9")]
    (fault,) = fabric.check().faults
    assert (len(fault.lids), fault.usual) == (8, 0)
    fabric.out = {x: out for x, out in fabric.out.items() if x[0] == "l" or x == "s0"}
    assert fabric.faults() == []  # The other spines may be dead.


def test_the_first_hosts_of_small_leaves_may_share_an_uplink():
    fabric = tree(hosts=(4, 1, 1, 1, 1, 1, 1), spines=4)
    fabric.out["l0"][5:11] = 5
    assert fabric.faults() == []


def walk(fabric, source, goal):
    """Follow one route. Return what is wrong with it, if anything, and the ports that it takes."""
    node, taken = fabric.peer[source, 1][0], []
    while node in fabric.out:
        end = node, int(fabric.out[node][fabric.lid[goal]])
        if end[1] in (0, NO_ROUTE):
            return "no_route" if end[1] else "wrong_host", taken
        if end in taken:
            return "loop", []
        if end not in fabric.peer or fabric.down & {end, fabric.peer[end]}:
            return "dead_port", taken
        taken.append(end)
        node = fabric.peer[end][0]
    return "wrong_host" if node in fabric.hosts and node != goal else None, taken


@pytest.mark.parametrize("seed", range(150))
def test_damaged_tables_give_what_a_walk_of_every_route_gives(seed):
    rng = random.Random(seed)
    hosts = [rng.randint(1, 4) for _ in range(rng.randint(3, 5))]
    cables = fat_tree(hosts, rng.randint(2, 3), rng.randint(1, 2))
    fabric = Routed(ring(rng.randint(4, 7)) if seed % 5 == 0 else cables)
    for _ in range(rng.randint(1, 3)):
        number = rng.choice([NO_ROUTE, *range(9)])
        fabric.route(rng.choice(fabric.switches), rng.choice(fabric.hosts), number)
    if seed % 3 == 0:
        fabric.down.add(rng.choice([x for x, y in fabric.peer.items() if "h" not in x[0] + y[0]]))
    if seed % 7 == 0:
        del fabric.out[rng.choice(fabric.switches)]

    expected, waits = set(), TopologicalSorter()
    for pair in ((a, b) for a in fabric.hosts for b in fabric.hosts if a != b):
        problem, taken = walk(fabric, *pair)
        expected |= {(problem, *pair)} if problem else set()
        for before, after in pairwise(taken):
            waits.add(before, after)
    check, ports = fabric.check(), fabric.wiring.ports
    found = [
        (fault.problem, ports[a].node, ports[b].node)
        for fault in check.faults
        if fault.problem not in ("credit_loop", "imbalance")
        for flows in fault.flows
        for a in flows.sources
        for b in flows.destinations
        if a != b
    ]
    assert sorted(found) == sorted(expected)
    try:
        waits.prepare()
        has_cycle = False
    except CycleError:
        has_cycle = True
    assert any(x.problem == "credit_loop" for x in check.faults) == has_cycle
