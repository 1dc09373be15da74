from collections import Counter

import numpy as np
import pytest

from fabwatch.emulator.shapes import fat_tree
from fabwatch.model.routes import NO_ROUTE
from tests.benchmarks.impact_cases import SHAPES, cabled, draw_case, two_level
from tests.oracles.flows.collectives import Collective, Job, rank_pairs
from tests.oracles.flows.network import CutOffError, Network
from tests.oracles.flows.sharing import Traffic, fair_rates
from tests.oracles.flows.simulation import Routing, Simulation

# Two leaves of four hosts, with one link from each leaf to each of four spines.
TREE = two_level(hosts=8, rails=1, down=4, spines=4)
ZIGZAG = (1, 5, 2, 6, 3, 7, 4, 8)  # Every hop of this ring crosses the spines.


def job(hosts, collective="ring", comm_share=0.3, name="job"):
    return Job(name, tuple(f"node{host:03}" for host in hosts), collective, comm_share)


def link(topology, a, b):
    return next(i for i, k in enumerate(topology.links) if (k.a.node, k.b.node) == (a, b))


def loss(topology, routing, only, remaining):
    return Simulation(topology, routing).run([only], remaining).losses[only.name]


def at_rate(rate, comm_share=0.3):
    return pytest.approx(1 - 1 / (1 - comm_share + comm_share / rate), abs=1e-6)


def tables(remaining, topology=TREE):
    routes = Simulation(topology, Routing.STATIC).run([], remaining).routes
    return {table.switch: table.out_port.tolist() for table in routes.tables}


@pytest.mark.parametrize(
    ("capacity", "crossings", "rates"),
    [
        pytest.param([9], [[1], [1], [1]], [3, 3, 3], id="equal shares"),
        pytest.param([10, 4], [[1, 1], [1, 0], [0, 1]], [2, 8, 2], id="parking lot"),
        pytest.param(
            [10, 2, 2.6, 4, 5],
            np.column_stack([np.ones(4), np.eye(4)]),
            [2, 2.6, 2.7, 2.7],
            id="what small demands leave is split evenly",
        ),
        pytest.param([0, 6], [[1, 1], [0, 1]], [0, 6], id="a dead link"),
    ],
)
def test_max_min_sharing(capacity, crossings, rates):
    traffics = [Traffic(np.array(crossed, float)) for crossed in crossings]
    assert fair_rates(traffics, np.array(capacity, float)) == pytest.approx(rates)


@pytest.mark.parametrize(
    ("collective", "hosts", "dimensions", "peers"),
    [
        ("ring", 5, 2, [1]),
        ("all-to-all", 4, 2, [1, 2, 3]),
        ("pipeline", 5, 2, [1]),
        ("halo", 12, 2, [1, 2, 3, 9]),
        ("halo", 27, 3, [1, 2, 3, 6, 9, 18]),
        ("halo", 7, 3, [1, 6]),
    ],
)
def test_whom_the_first_rank_sends_to(collective, hosts, dimensions, peers):
    pattern = job(range(hosts), collective)._replace(halo_dimensions=dimensions)
    senders, receivers = rank_pairs(pattern)
    assert sorted(receivers[senders == 0]) == peers
    assert Counter(senders) == Counter(receivers)


def test_rails_follow_the_natural_order_of_port_names():
    network = Network(two_level(hosts=2, rails=12, down=12, spines=1))
    [channels] = network.uplink[network.adapters(["node002"])]
    assert [network.senders[c].port for c in channels] == [f"mlx5_{rail}" for rail in range(12)]


@pytest.mark.parametrize("routing", Routing)
@pytest.mark.parametrize("collective", Collective)
def test_one_adapter_at_half_speed_halves_the_collective(routing, collective):
    rails = fat_tree(16, 4, 16, 2).topology
    slow = {link(rails, "node003", "leaf02"): 0.5}
    jobs = [job(range(1, 9), collective), job(range(9, 17), name="bystander")]
    losses = Simulation(rails, routing).run(jobs, slow).losses
    assert losses == pytest.approx({"job": 0.231, "bystander": 0}, abs=5e-4)


@pytest.mark.parametrize(
    ("routing", "hosts", "left", "rate"),
    [
        pytest.param("adaptive", ZIGZAG, 0.5, 3.5 / 4, id="spraying pools a slow uplink"),
        pytest.param("adaptive", ZIGZAG, 0, 3 / 4, id="spraying pools the survivors"),
        pytest.param("adaptive", range(1, 9), 0, 1, id="an ordered ring has room to spare"),
        pytest.param("static", ZIGZAG, 0.25, 0.25, id="a slow link keeps its flow"),
        pytest.param("static", ZIGZAG, 0, 0.5, id="a rerouted flow doubles up"),
        pytest.param("static", (2, 6), 0.25, 1, id="other routes miss it"),
    ],
)
def test_a_bad_uplink(routing, hosts, left, rate):
    assert loss(TREE, routing, job(hosts), {link(TREE, "leaf01", "spine01"): left}) == at_rate(rate)


def test_parallel_cables_add_up():
    trunked = two_level(hosts=8, rails=1, down=4, spines=2, trunk=2)
    down = {link(trunked, "leaf01", "spine01"): 0}
    assert loss(trunked, "adaptive", job(ZIGZAG), down) == at_rate(3 / 4)


def test_a_flow_with_a_choice_makes_room_for_one_without():
    tree = two_level(hosts=6, rails=1, down=2, spines=2)
    # From leaf01 there is only spine02, and traffic from leaf02 can leave that alone.
    jobs = [job((1, 5), name="boxed in"), job((3, 6), name="free")]
    losses = Simulation(tree, "adaptive").run(jobs, {link(tree, "leaf01", "spine01"): 0}).losses
    assert losses == pytest.approx({"boxed in": 0, "free": 0}, abs=1e-3)


def test_adaptive_routing_takes_a_detour_and_static_does_not():
    adapters = [("node001", "a"), ("node002", "b")]
    triangle = cabled(adapters, [("a", "b"), ("a", "c"), ("b", "c")])
    slow = {link(triangle, "a", "b"): 0.25}
    assert loss(triangle, "adaptive", job((1, 2)), slow) == at_rate(1)
    assert loss(triangle, "static", job((1, 2)), slow) == at_rate(0.25)


@pytest.mark.parametrize("routing", Routing)
def test_jobs_share_a_link_only_while_both_communicate(routing):
    narrow = two_level(hosts=4, rails=1, down=2, spines=1)
    jobs = [job((1, 3), comm_share=0.4, name="a"), job((2, 4), comm_share=0.4, name="b")]
    losses = Simulation(narrow, routing).run(jobs, {link(narrow, "leaf01", "spine01"): 0.5}).losses
    # The volume is 0.4 (1 - 0.4 / 2), and a phase p moves p / 2 (1 - p / (0.6 + p) / 2) of it.
    phase = max(np.roots([1, -0.08, -0.768]))
    assert losses == pytest.approx(dict.fromkeys("ab", 1 - 1 / (0.6 + phase)))


@pytest.mark.parametrize("routing", Routing)
def test_a_job_on_one_host_loses_nothing(routing):
    assert loss(TREE, routing, job([1]), {0: 0.5}) == 0


def test_tables_are_d_mod_k():
    healthy = tables({})
    assert healthy["leaf01"] == [NO_ROUTE, 1, 2, 3, 4, 5, 6, 7, 8]
    assert healthy["leaf02"] == [NO_ROUTE, 5, 6, 7, 8, 1, 2, 3, 4]
    assert healthy["spine03"] == [NO_ROUTE, 1, 1, 1, 1, 2, 2, 2, 2]


def test_every_tier_of_a_three_level_tree_is_balanced():
    tree = fat_tree(32, 2, 8, 3).topology
    one_each_way = job([host + block for host in range(1, 9) for block in (0, 16)])
    adapter = link(tree, "node001", "leaf01")
    # Had two flows shared a link when healthy, a half-speed adapter would cost nothing more.
    assert loss(tree, "static", one_each_way, {adapter: 0.5}) == at_rate(0.5)


def test_only_the_routes_of_a_dead_link_move():
    uplink = link(TREE, "leaf01", "spine01")
    healthy, after = tables({}), tables({uplink: 0})
    assert tables({uplink: 0.25}) == healthy
    assert np.flatnonzero(np.not_equal(after["leaf01"], healthy["leaf01"])).tolist() == [5]
    assert np.flatnonzero(np.not_equal(after["leaf02"], healthy["leaf02"])).tolist() == [1]


@pytest.mark.parametrize("routing", Routing)
@pytest.mark.parametrize("down", [("node001", "a"), ("a", "b")])
def test_hosts_do_not_forward_and_a_cut_is_no_slowdown(routing, down):
    adapters = [("node001", "a"), ("node002", "b"), ("node003", "a"), ("node003", "b")]
    bridged = cabled(adapters, [("a", "b")])
    with pytest.raises(CutOffError):
        loss(bridged, routing, job((1, 2)), {link(bridged, *down): 0})


@pytest.mark.parametrize(
    ("jobs", "remaining", "message"),
    [
        ([job((1, 99))], {}, "node099 is not a host"),
        ([job((1, 1))], {}, "each host once"),
        ([job((1, 2), comm_share=1.5)], {}, "comm_share"),
        ([job((1, 2)), job((3, 4))], {}, "a name of its own"),
        ([], {99: 0.5}, "link 99"),
        ([], {0: -1}, "link 0"),
    ],
)
def test_bad_input_is_named(jobs, remaining, message):
    with pytest.raises(ValueError, match=message):
        Simulation(TREE, "adaptive").run(jobs, remaining)


@pytest.fixture(scope="module")
def cases():
    return [draw_case(seed) for seed in range(100)]


@pytest.mark.slow
def test_drawn_cases_repeat_and_mostly_hurt_between_switches(cases):
    assert draw_case(7).losses == cases[7].losses
    assert {case.shape for case in cases} == set(SHAPES)
    kept = [case for case in cases if max(case.losses.values()) >= 0.02]
    assert sum(not case.on_host_link for case in kept) >= len(kept) / 2 >= 10


@pytest.mark.slow
def test_drawn_tables_lead_to_one_adapter_an_address_over_live_links(cases):
    for case in [case for case in cases if case.routes][:12]:
        live = [k for i, k in enumerate(case.topology.links) if case.remaining.get(i, 1)]
        peer = {end[:2]: far for k in live for end, far in (k[:2], k[1::-1])}
        out = {table.switch: table.out_port.tolist() for table in case.routes.tables}
        adapters = [k.a for k in live if k.a.node not in out]
        reached = set()
        for address in range(1, len(adapters) + 1):
            ends = {peer[adapter[:2]] for adapter in adapters}
            for _ in range(10):
                ends = {
                    peer[end.node, str(out[end.node][address])] if end.node in out else end
                    for end in ends
                }
            assert len(ends) == 1
            reached |= ends
        assert reached == set(adapters)
