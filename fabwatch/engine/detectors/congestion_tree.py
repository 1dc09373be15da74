"""Follows stalls hop by hop to the port that causes them."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Bools, Floats, Indices, which

BUSY = 0.05  # Of line rate.

_EXPLAINS = 0.25  # A port downstream explains a stall if it stalls at least this share as much.
_UNEVEN = 0.75  # Parallel links below this share of the root's load have room to spare.
_FROZEN = 0.05  # The load of a port that is paused for good.
_STANDS_OUT = 1.5  # Times the median load of its switch.
_HYSTERESIS = 0.05  # Another port must be this much fuller to take over as the root.


class Root(StrEnum):
    INCAST = "incast"
    HASH_COLLISION = "hash_collision"
    OVERSUBSCRIBED = "oversubscribed"
    SLOW_RECEIVER = "slow_receiver"
    PAUSE_STORM = "pause_storm"
    BAD_LINK = "bad_link"
    BLIND = "blind"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Traffic:
    """Traffic by port, in the sending direction, as shares of time. NaN is unknown."""

    wiring: Wiring
    stall: Floats
    load: Floats
    pause_sent: Floats
    stalled: Bools
    blind: Bools  # The wait counter is saturated. The worst port's saturates first.
    saturated: float  # The load at which a port is a bottleneck.
    faulty: Collection[int]  # Links that have some other finding.
    down: Collection[int]
    roots: Collection[int]  # The roots that the last step found.


def trace(traffic: Traffic) -> dict[int, list[int]]:
    """Group the stalled ports under the egress port at the root of their tree."""
    hops = _Hops(traffic)
    root_of: dict[int, int] = {}
    trees: dict[int, list[int]] = {}
    for start in hops.stalled:
        path, port = [], start
        while port not in root_of:
            path.append(port)
            following = hops.after(port)
            if following == port or following in path:  # A cycle is a deadlock: any port will do.
                root_of[port] = port
            else:
                port = following
        for passed in path:
            root_of[passed] = root_of[port]
        trees.setdefault(root_of[port], []).append(start)
    # Between peer switches a trail can loop. Merge it into a tree that leaves the same switch.
    wiring = traffic.wiring
    for root in [x for x in trees if traffic.stalled[x] and not wiring.on_host[wiring.far[x]]]:
        onward = wiring.ports_of(wiring.node_of[wiring.far[root]]).tolist()
        others = {root_of[port] for port in onward if port in root_of} & trees.keys() - {root}
        if others and wiring.peer[root] != NO_PEER and wiring.climb[root] == 0:
            trees[max(others, key=lambda other: len(trees[other]))] += trees.pop(root)
    return trees


def classify(traffic: Traffic, root: int) -> Root:
    wiring, load = traffic.wiring, traffic.load[root]
    far = int(wiring.far[root])
    if wiring.link_of[root] in traffic.faulty:
        return Root.BAD_LINK
    if traffic.blind[root] and not load >= traffic.saturated - _HYSTERESIS:
        return Root.BLIND
    if load >= traffic.saturated - _HYSTERESIS or not traffic.stalled[root]:
        if far != root and wiring.on_host[far]:
            return Root.INCAST
        parallel = wiring.parallel(root)
        siblings = traffic.load[parallel[parallel != root]]
        siblings = siblings[~np.isnan(siblings)]
        uneven = siblings.size and siblings.mean() < _UNEVEN * load
        return Root.HASH_COLLISION if uneven else Root.OVERSUBSCRIBED
    paused = max(traffic.stall[root], np.nan_to_num(traffic.pause_sent[far])) > 0.5
    if paused and load < _FROZEN and not np.isnan(traffic.pause_sent[far]):
        return Root.PAUSE_STORM
    return Root.SLOW_RECEIVER if far != root and wiring.on_host[far] else Root.UNKNOWN


class _Hops:
    """Guesses each stall's next hop: routes are unknown, so it takes the likeliest egress."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, wiring = traffic, traffic.wiring
        ports = which(traffic.stalled)
        self.stalled: list[int] = ports.tolist()
        self._stall = dict(zip(self.stalled, traffic.stall[ports].tolist(), strict=True))
        self._climb = dict(zip(self.stalled, wiring.climb[ports].tolist(), strict=True))
        self._on_node: dict[int, list[int]] = {}  # The likeliest first.
        # The last step's roots sort first, and then the most stalled ports.
        self._rank = {x: (x not in traffic.roots, -stall) for x, stall in self._stall.items()}
        for port in sorted(self.stalled, key=self._rank.__getitem__):
            self._on_node.setdefault(wiring.node_of.item(port), []).append(port)
        self._is_root, self._is_faulty, self._is_down = (
            _marked(each, len(wiring)) for each in (traffic.roots, traffic.faulty, traffic.down)
        )
        self._bottlenecks: dict[tuple[int, int, int], int | None] = {}

    def after(self, port: int) -> int:
        """Return the port that this one waits for, or the port itself at the end of a trail."""
        traffic, wiring = self._traffic, self._traffic.wiring
        far = wiring.peer.item(port)
        if port not in self._stall or (far != NO_PEER and wiring.on_host.item(far)):
            return port
        if far == NO_PEER:
            beside = self._on_node[wiring.node_of.item(port)]
            return next(x for x in beside if wiring.peer.item(x) == NO_PEER)
        # A packet that has turned towards the hosts never climbs again.
        node, steepest = wiring.node_of.item(far), 0 if self._climb[port] < 0 else 1
        enough = _EXPLAINS * self._stall[port]
        for each in self._on_node.get(node, ()):
            if each != far and self._stall[each] >= enough and self._climb[each] <= steepest:
                return each
        if traffic.load[port] >= traffic.saturated:  # Some devices count queueing as waiting.
            return port
        # What comes down to a switch has the same ways out, whichever link it came by.
        way = node, steepest, far if steepest else NO_PEER
        if way not in self._bottlenecks:
            ports = wiring.ports_of(node)
            egress = ports[(ports != far) & (wiring.climb[ports] <= steepest)]
            self._bottlenecks[way] = self._bottleneck(egress)
        bottleneck, is_faulty = self._bottlenecks[way], wiring.link_of.item(port) in traffic.faulty
        if bottleneck is not None and not (
            is_faulty and traffic.load[bottleneck] < traffic.saturated
        ):
            return bottleneck
        if is_faulty:
            return port
        # The switch holds traffic back for no visible reason: its feeders make one incident.
        feeders = wiring.peer[wiring.ports_of(node)].tolist()
        return min(
            (x for x in feeders if x in self._stall), key=self._rank.__getitem__, default=port
        )

    def _bottleneck(self, egress: Indices) -> int | None:
        traffic, wiring = self._traffic, self._traffic.wiring
        if not egress.size:
            return None
        links, load = wiring.link_of[egress], np.fmax(traffic.load[egress], 0)
        load[self._is_root[egress]] += _HYSTERESIS
        faulty, down = self._is_faulty[links], self._is_down[links]
        full = load >= traffic.saturated
        if count := np.count_nonzero(full):
            fullest = egress.item((load + (full & faulty)).argmax())
            # Trunks that overflow because one of them is missing are that link's fault.
            if wiring.climb[fullest] > 0 and count > 1:
                missing = egress[down & faulty & (wiring.climb[egress] > 0)]
                return int(missing[0]) if missing.size else fullest
            return fullest
        degraded = egress[faulty & ~down]
        if degraded.size:
            return int(degraded[0])
        # Traffic comes in bursts at line rate, so a bottleneck's average can be well below it.
        busiest, busy = int(np.argmax(load)), load[load > BUSY]
        stands_out = busy.size > 1 and load[busiest] >= _STANDS_OUT * np.median(busy)
        if stands_out:
            return int(egress[busiest])
        blind = egress[traffic.blind[egress] & ~down]
        # If most counters are saturated, saturation does not point to any one port.
        return (
            int(blind[np.argmin(traffic.load[blind])]) if 0 < blind.size < len(egress) / 2 else None
        )


def _marked(ports: Collection[int], size: int) -> Bools:
    marks = np.zeros(size, np.bool_)
    marks[list(ports)] = True
    return marks
