"""Seeded fabrics, jobs and faults, each with the loss that the flow simulation gives."""

import itertools
import random
from collections import Counter, defaultdict
from functools import cache, partial
from typing import NamedTuple

from fabwatch.emulator.shapes import fat_tree
from fabwatch.model.routes import Routes
from fabwatch.model.topology import Link, Node, Port, Role, Topology
from tests.oracles.flows.collectives import Collective, Job
from tests.oracles.flows.simulation import Routing, Simulation

GBPS = 400.0


class Case(NamedTuple):
    shape: str
    topology: Topology
    routing: Routing
    routes: Routes | None  # After the fault. None if adaptive.
    jobs: tuple[Job, ...]
    fault: str
    remaining: dict[int, float]  # By index in topology.links.
    losses: dict[str, float]
    placement: str
    on_host_link: bool


def cabled(adapters, trunks):
    """From pairs of host and switch, and pairs of switches. Ports are taken in order."""
    hosts, used = dict.fromkeys(host for host, _ in adapters), Counter()

    def free_port(node):
        used[node] += 1
        return Port(node, f"mlx5_{used[node] - 1}" if node in hosts else str(used[node]))

    links = tuple(Link(free_port(a), free_port(b), GBPS) for a, b in [*adapters, *trunks])
    roles = (Node(name, Role.HOST if name in hosts else Role.SWITCH) for name in used)
    return Topology(tuple(roles), links)


def two_level(hosts, rails, down, spines, trunk=1, by_rail=False):
    """A leaf has `down` adapters: one from each host with `by_rail`, else all of a rack's."""
    adapters = []
    for host, rail in itertools.product(range(hosts), range(rails)):
        leaf = host // down * rails + rail if by_rail else host * rails // down
        adapters.append((f"node{host + 1:03}", f"leaf{leaf + 1:02}"))
    leaves = sorted({leaf for _, leaf in adapters})
    uppers = [f"spine{spine + 1:02}" for spine in range(spines) for _ in range(trunk)]
    return cabled(adapters, itertools.product(leaves, uppers))


def dragonfly(groups, size, hosts_per_switch, rails, between_groups):
    """A host's adapters go to neighbouring switches, and a group's global links go round them."""
    names = [[f"switch{g * size + s + 1:02}" for s in range(size)] for g in range(groups)]
    homes = itertools.product(names, range(size), range(hosts_per_switch))
    adapters = [
        (f"node{host + 1:03}", group[(first + rail) % size])
        for host, (group, first, _) in enumerate(homes)
        for rail in range(rails)
    ]
    trunks = [pair for group in names for pair in itertools.combinations(group, 2)]
    turns = [itertools.cycle(group) for group in names]
    for a, b in itertools.combinations(turns, 2):
        trunks += [(next(a), next(b)) for _ in range(between_groups)]
    return cabled(adapters, trunks)


def rail_tree(*shape):
    return fat_tree(*shape).topology


SHAPES = {
    "rail-optimised": [partial(rail_tree, 32, 4, 16, 2), partial(rail_tree, 48, 8, 32, 2)],
    "top-of-rack": [partial(two_level, 32, 4, 16, 8, 2), partial(two_level, 48, 2, 8, 8)],
    "three-level": [partial(rail_tree, 64, 4, 16, 3), partial(rail_tree, 32, 2, 8, 3)],
    "oversubscribed 2:1": [
        partial(two_level, 48, 4, 16, 4, 2),
        partial(two_level, 64, 4, 16, 8, by_rail=True),
    ],
    "oversubscribed 4:1": [
        partial(two_level, 48, 4, 16, 4),
        partial(two_level, 64, 2, 16, 2, 2, by_rail=True),
    ],
    "two sites": [partial(rail_tree, 32, 4, 16, 3, True), partial(rail_tree, 16, 2, 8, 3, True)],
    "dragonfly": [partial(dragonfly, 5, 4, 2, 2, 2), partial(dragonfly, 4, 4, 2, 2, 4)],
}
PLACEMENTS = ("contiguous", "fragmented", "scattered")
FAULTS = {  # With how often each is drawn.
    "slow host link": 4,
    "slow trunk": 14,
    "trunk down": 14,
    "several on one switch": 24,
    "several anywhere": 20,
    "switch down": 14,
    "switch down and trunks": 6,
    "host link and trunks": 2,
}


class Site:
    """A topology, sorted into what faults and jobs are drawn from."""

    def __init__(self, topology):
        self.topology = topology
        self.simulations = {routing: Simulation(topology, routing) for routing in Routing}
        self.hosts = [node.name for node in topology.nodes if node.role is Role.HOST]
        self.host_links, self.trunks_of, leaves = defaultdict(list), defaultdict(list), set()
        for index, link in enumerate(topology.links):
            if link.a.node in self.hosts:
                self.host_links[link.a.node].append(index)
                leaves.add(link.b.node)
            else:
                self.trunks_of[link.a.node].append(index)
                self.trunks_of[link.b.node].append(index)
        self.trunks = sorted(set().union(*self.trunks_of.values()))
        self.uppers = sorted(self.trunks_of.keys() - leaves)
        self._leaves = leaves

    def holds_together(self, remaining):
        """Whether every leaf still reaches every other."""
        reached, todo = set(), [min(self._leaves)]
        while todo:
            if (switch := todo.pop()) not in reached:
                reached.add(switch)
                live = (index for index in self.trunks_of[switch] if remaining.get(index, 1))
                todo += [end.node for index in live for end in self.topology.links[index][:2]]
        return reached >= self._leaves


@cache
def _site(build):
    return Site(build())


def draw_case(seed):
    draw = random.Random(f"impact {seed}")
    shape = draw.choice(list(SHAPES))
    site = _site(draw.choice(SHAPES[shape]))
    # Adaptive routing hides most faults, so it is drawn more often.
    [routing] = draw.choices([Routing.ADAPTIVE, Routing.STATIC], [2, 1])
    placement = draw.choice(PLACEMENTS)
    jobs = _draw_jobs(draw, site.hosts, placement)
    # Every switch of a dragonfly has hosts, so none may go down.
    faults = [fault for fault in FAULTS if site.uppers or "switch down" not in fault]
    [fault] = draw.choices(faults, [FAULTS[fault] for fault in faults])
    while not site.holds_together(remaining := _draw_fault(draw, site, jobs, fault)):
        continue
    losses, routes = site.simulations[routing].run(jobs, remaining)
    known = shape, site.topology, routing, routes, jobs, fault, remaining
    return Case(*known, losses, placement, on_host_link="host link" in fault)


def _draw_jobs(draw, hosts, placement):
    count = draw.randint(1, 4)
    # Hosts go in pairs, two pairs to a job at least, so that a halo's grid has two sides.
    pairs = draw.randint(max(2 * count, len(hosts) // 4), len(hosts) // 2)
    appetites = [draw.random() for _ in range(count)]
    sizes = Counter(draw.choices(range(count), appetites, k=pairs - 2 * count))
    run = {"contiguous": len(hosts), "fragmented": draw.randint(2, 6), "scattered": 1}[placement]
    runs = [hosts[start : start + run] for start in range(0, len(hosts), run)]
    free = itertools.chain(*draw.sample(runs, len(runs)))
    if placement == "contiguous":
        free = itertools.islice(free, draw.randint(0, len(hosts) - 2 * pairs), None)
    jobs = []
    for job in range(count):
        taken = list(itertools.islice(free, 2 * (2 + sizes[job])))
        # Slurm ranks hosts by name. Pods of a Kubernetes job land in any order.
        if placement != "scattered" or draw.random() < 0.5:
            taken.sort()
        pattern = draw.choice(list(Collective)), draw.uniform(0.05, 0.45), draw.choice([2, 3])
        jobs.append(Job(f"job{job + 1}", tuple(taken), *pattern))
    return tuple(jobs)


def _draw_fault(draw, site, jobs, fault):
    def slow():
        return draw.choice([0.5, 0.25])

    def several(links, most):
        chosen = draw.sample(links, draw.randint(2, max(2, most)))
        return {link: draw.choice([0.0, slow()]) for link in chosen}

    def host_link():
        return {draw.choice(site.host_links[draw.choice(draw.choice(jobs).hosts)]): slow()}

    def switch_down():
        return dict.fromkeys(site.trunks_of[draw.choice(site.uppers)], 0.0)

    match fault:
        case "slow host link":
            return host_link()
        case "slow trunk":
            return {draw.choice(site.trunks): slow()}
        case "trunk down":
            return {draw.choice(site.trunks): 0.0}
        case "several on one switch":
            links = draw.choice(list(site.trunks_of.values()))
            return several(links, len(links) // 2)
        case "several anywhere":
            return several(site.trunks, 8)
        case "switch down":
            return switch_down()
        case "switch down and trunks":
            return several(site.trunks, 4) | switch_down()
        case "host link and trunks":
            return several(site.trunks, 4) | host_link()
