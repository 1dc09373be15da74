"""Groups the stalled ports into trees, each under what holds it back."""

from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fabwatch.engine.detectors.congestion.bottlenecks import (
    FEW,
    STANDS_OUT,
    full_links,
    fullest,
    onward,
    paused_by_hosts,
)
from fabwatch.engine.detectors.congestion.traffic import Measure, Traffic
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import Indices, largest, which, without

_EXPLAINS = 0.25  # A port downstream explains a stall if it stalls at least this share as much.
_UNEVEN = 0.75  # Parallel links below this share of the root's load have room to spare.
_FULL_ENOUGH = 0.9  # Of the time for which a bottleneck's feeders send or wait.


class Root(StrEnum):
    INCAST = "incast"
    HASH_COLLISION = "hash_collision"
    OVERSUBSCRIBED = "oversubscribed"
    SLOW_RECEIVER = "slow_receiver"
    PAUSE_STORM = "pause_storm"
    BAD_LINK = "bad_link"
    SLOW_LINK = "slow_link"
    BLIND = "blind"
    UNKNOWN = "unknown"
    DIFFUSE = "diffuse"


class Tree(NamedTuple):
    root: int  # A direction. For a root that is a whole switch, the switch's first port.
    kind: Root
    members: Indices  # The directions that wait for it.
    is_switch: bool = False


class Traced(NamedTuple):
    trees: list[Tree]
    diffuse: Indices  # The directions that wait, with no link or switch to blame.
    crowded: Indices  # The full links among many that are full.


def trace(traffic: Traffic, was_root: Indices) -> Traced:
    """Routes are unknown, so a stall is taken to wait for the worst egress that it could use."""
    full, crowded = full_links(traffic, was_root)
    paused = without(paused_by_hosts(traffic), full)
    waiting = which(traffic.waiting)
    roots = np.concatenate([paused, full])
    label = _upstream(traffic, roots, waiting, full)
    # Which of a switch's roots a feeder waits for is unknown, so they share their victims.
    victims = without(waiting[label[waiting] >= 0], roots)
    by_switch = _split(victims, traffic.sender[label[victims]])
    trees = []
    for index, root in enumerate(roots.tolist()):
        members = by_switch.get(traffic.sender.item(root), victims[:0])
        if index < len(paused) or traffic.waiting[root]:
            members = np.append(members, root)
        kind = _why_paused(traffic, root) if index < len(paused) else _why_full(traffic, root)
        trees.append(Tree(root, Root.BAD_LINK if traffic.is_faulty[root] else kind, members))
    left = waiting[label[waiting] < 0]
    if left.size and not crowded.size:
        trees += (faint := _faint_roots(traffic, left))
        left = without(left, np.concatenate([left[:0], *(each.members for each in faint)]))
    trees = [each for each in trees if not _may_be_chance(traffic, each.members)]
    return Traced(trees, left[:0] if _may_be_chance(traffic, left) else left, crowded)


def _may_be_chance(traffic: Traffic, stalled: Indices) -> bool:
    return 0 < len(stalled) <= FEW and all(
        traffic.barely[x] and not traffic.is_slowed[x] for x in stalled
    )


def _upstream(traffic: Traffic, roots: Indices, waiting: Indices, full: Indices) -> Indices:
    """Label each waiting direction with the root that it leads to, or -1."""
    label = np.full(len(traffic.port), -1)
    label[roots] = frontier = roots
    left = waiting[(label[waiting] < 0) & ~traffic.to_host[waiting]]
    strength = traffic.stall.copy()
    strength[full] = np.inf
    while frontier.size and left.size:
        frontier = frontier[strength[frontier].argsort()]  # The strongest is written last.
        via = np.full((2, traffic.unseen + 1), -1)
        for way, some in enumerate((frontier, frontier[traffic.climb[frontier] <= 0])):
            via[way, traffic.sender[some]] = some
        next_hop = via[(traffic.climb[left] < 0).astype(np.intp), traffic.receiver[left]]
        follows = (next_hop >= 0) & (strength[next_hop] >= _EXPLAINS * traffic.stall[left])
        frontier, left = left[follows], left[~follows]
        label[frontier] = label[next_hop[follows]]
    return label


def _split(values: Indices, keys: Indices) -> dict[int, Indices]:
    order = keys.argsort(kind="stable")
    values, keys = values[order], keys[order]
    starts = [0, *(which(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
    return {keys.item(x): values[x:y] for x, y in pairwise(starts) if x < y}


def _why_paused(traffic: Traffic, root: int) -> Root:
    return Root.PAUSE_STORM if traffic.is_frozen[root] else Root.SLOW_RECEIVER


def _why_full(traffic: Traffic, root: int) -> Root:
    if traffic.to_host[root]:
        return Root.INCAST
    parallel = traffic.step.wiring.parallel(root)
    siblings = traffic.load[parallel[parallel != root]]
    siblings = siblings[~np.isnan(siblings)]
    is_uneven = siblings.size and siblings.mean() < _UNEVEN * traffic.load[root]
    return Root.HASH_COLLISION if is_uneven else Root.OVERSUBSCRIBED


def _faint_roots(traffic: Traffic, left: Indices) -> list[Tree]:
    """Explain the stalls that end at a switch with no full link, if few switches are like it."""
    ends = left[onward(traffic, left, left) < _EXPLAINS * traffic.stall[left]]
    ends = ends if ends.size else left  # They wait for each other: a deadlock.
    ends = ends[traffic.stall[ends] >= largest(traffic.stall[ends]) / STANDS_OUT]
    feeders = _split(ends, traffic.receiver[ends])
    if len(feeders) > FEW or traffic.to_host[ends].any():
        return []
    label = _upstream(traffic, ends, left, left[:0])
    left = left[label[left] >= 0]
    trees = []
    for node, own in feeders.items():
        members = left[traffic.receiver[label[left]] == node]
        is_stalled = traffic.is_stalled[own].any()
        if is_stalled and (found := _egress_to_blame(traffic, node, own)):
            trees.append(Tree(*found, members))
    if not traffic.is_stalled[ends].any() or any(each.kind is Root.BAD_LINK for each in trees):
        return trees
    if len(feeders) == 1:
        return trees or _unexplained(traffic, ends, left)
    # Both ends of a link hold traffic back. If no source gives its speed, it may be slow.
    between = which(np.isin(traffic.sender, list(feeders)) & np.isin(traffic.receiver, [*feeders]))
    speed, far = traffic.step.readings.latest("speed_gbps"), traffic.step.wiring.far
    between = between[np.isnan(np.fmax(speed, speed[far])[traffic.port[between]])]
    if not between.size or traffic.unseen in feeders:
        return trees
    slowest = between.item(np.nan_to_num(traffic.load[between]).argmin())
    return [Tree(traffic.step.wiring.link_of.item(slowest), Root.SLOW_LINK, left)]


def _egress_to_blame(traffic: Traffic, node: int, feeders: Indices) -> tuple[int, Root] | None:
    egress = traffic.egress(node)
    if (traffic.climb[feeders] < 0).all():
        egress = egress[traffic.climb[egress] <= 0]
    egress = egress[~traffic.is_down[egress]]
    if (faulty := np.concatenate([x[traffic.is_faulty[x]] for x in (feeders, egress)])).size:
        return faulty.item(0), Root.BAD_LINK
    # Traffic comes in bursts at line rate, so a bottleneck's average can be well below it. But it
    # sends for as long as its feeders have anything to send.
    timed = np.where(traffic.measure[feeders] == Measure.TICKS, 0, traffic.stall[feeders])
    busy_for = min(largest(np.nan_to_num(traffic.load[feeders]) + timed), 1)
    busiest = fullest(traffic, egress)
    if busiest is not None and traffic.load[busiest] >= _FULL_ENOUGH * busy_for:
        return busiest, _why_full(traffic, busiest)
    blind = egress[traffic.blind[egress]]
    if 0 < blind.size < len(egress) / 2:  # If most are saturated, that points to no one port.
        return blind.item(np.nan_to_num(traffic.load[blind]).argmin()), Root.BLIND
    return None


def _unexplained(traffic: Traffic, ends: Indices, members: Indices) -> list[Tree]:
    """Blame the one switch that the stalls lead to, unless they are simply one job's senders."""
    wiring = traffic.step.wiring
    some, every = traffic.hosts_by_job(traffic.sender[ends[traffic.from_host[ends]]])
    is_one_job = ((some > 1) & (2 * some > every))[:-1].any() and traffic.from_host[ends].all()
    ports = traffic.port[ends]
    towards = np.unique(wiring.node_of[np.where(ends < len(wiring), wiring.far[ports], ports)])
    if is_one_job or len(towards) > 1:
        return []
    if ends[0] < len(wiring) and wiring.peer[ends[0]] == NO_PEER:
        return [Tree(ends.item(0), Root.UNKNOWN, members)]
    return [Tree(wiring.ports_of(towards.item()).item(0), Root.UNKNOWN, members, is_switch=True)]
