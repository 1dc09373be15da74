"""Finds links that are slower than their peers, for use where there is no history or plan.

Speeds are often mixed on purpose, so a slow link is only unusual unless no design explains it.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.topology import Tier
from fabwatch.model.wiring import Wiring, name_pattern
from fabwatch.util.arrays import Floats, Indices, which
from fabwatch.util.identity import IdentityWatcher

# Sources give one speed differently (400 or 425, 54.5 or 56). Every real step down is larger.
SAME_SPEED = 0.9
MIN_PEERS = 3

_USUAL_SHARE = 0.75
_FAR_SLOWER = 0.2  # A link may be a generation or two behind on purpose, but no more.
_SPLIT_LANES = 2
_SDR_GBPS = 2.5  # For each lane.
_MAX_SAMPLED = 256  # Enough peers to show what is usual for an adapter.
_MAX_ALIKE = 16  # More slow links than this at one speed are reported together.


class SlowLinks(NamedTuple):
    links: tuple[int, ...]
    gbps: float
    lanes: float
    usual_gbps: float | None  # None if the peers have only their four lanes in common.
    is_fault: bool


class PeerComparison:
    """Compares peers: links that join like-named nodes, or start at like-named adapters."""

    def __init__(self) -> None:
        self._cabling, self._groups = IdentityWatcher(), np.zeros(0, np.intp)

    def slow_links(self, readings: Readings) -> list[SlowLinks]:
        wiring = readings.wiring
        speed, lanes, allowed = (
            np.fmin(each, each[wiring.far])
            for each in map(readings.latest, ("speed_gbps", "lanes", "max_speed_gbps"))
        )
        at_max = speed >= SAME_SPEED * allowed
        compared = (speed > 0) & readings.not_down & readings.not_down[wiring.far]
        compared &= ~wiring.inside_host & ~wiring.has_tier[Tier.SCALE_UP]
        compared &= ~(at_max & (lanes == _SPLIT_LANES))
        links = wiring.links[compared[wiring.links]]
        suspect = compared & ~at_max & np.isnan(wiring.planned_gbps)
        suspect &= (speed < SAME_SPEED * speed[links].max(initial=0)) | (lanes == 1)
        if not suspect.any():
            return []
        if self._cabling.changed(wiring):
            self._groups = _peer_groups(wiring)
        fabric = _Fabric(wiring, speed, lanes, links)
        ordered = links[np.argsort(self._groups[links], kind="stable")]
        groups = np.split(ordered, which(np.diff(self._groups[ordered]) > 0) + 1)
        return [slow for x in groups for slow in fabric.compare(x[suspect[x]], x)]


class _Fabric:
    def __init__(self, wiring: Wiring, speed: Floats, lanes: Floats, links: Indices) -> None:
        self._wiring, self._speed, self._lanes = wiring, speed, lanes
        self._usual_gbps = _usual(speed[links])
        self._mostly_four = 2 * np.count_nonzero(lanes[links] == 4) >= len(links)
        one_lane = links[lanes[links] == 1]
        ends = np.union1d(one_lane, wiring.far[one_lane])
        self._one_lane_ports = np.bincount(wiring.node_of[ends], minlength=len(wiring.nodes))

    def compare(self, suspects: Indices, peers: Indices) -> Iterator[SlowLinks]:
        usual, share = self._usual_gbps, _FAR_SLOWER
        if len(peers) > MIN_PEERS:
            usual, share = _usual(self._speed[peers]), SAME_SPEED
        is_slow = self._speed[suspects] < share * usual
        unusual: dict[float, list[int]] = {}
        for link in suspects[is_slow | (self._lanes[suspects] == 1)].tolist():
            gbps = self._speed.item(link)
            is_slower = gbps < share * usual
            if self._fell_back(link, is_slower) or (is_slower and self._is_lone_fault(link, peers)):
                yield self._slow([link], usual if is_slower else None, is_fault=True)
            elif is_slower:
                unusual.setdefault(gbps, []).append(link)
        for alike in unusual.values():
            for links in [alike] if len(alike) > _MAX_ALIKE else [[link] for link in alike]:
                yield self._slow(links, usual, is_fault=False)

    def _fell_back(self, link: int, is_slower: bool) -> bool:
        """Whether InfiniBand fell back to one lane or to SDR, neither of which is ever designed."""
        wiring, lanes = self._wiring, self._lanes[link]
        # A RoCE adapter has a GUID too, but its switch has none.
        if sum(wiring.ports[end].guid is not None for end in wiring.ends(link)) < 2:
            return False
        is_sdr = is_slower and self._speed[link] <= _SDR_GBPS * lanes
        return bool(is_sdr or (lanes == 1 and self._mostly_four))

    def _is_lone_fault(self, link: int, peers: Indices) -> bool:
        """Whether a link is on one lane, and is neither a breakout nor a management port."""
        wiring, ends = self._wiring, list(self._wiring.ends(link))
        # A breakout cable has several legs at one switch.
        if self._lanes[link] != 1 or self._one_lane_ports[wiring.node_of[ends]].max() > 1:
            return False
        if wiring.on_host[ends[0]]:  # A management port has the same name on every host.
            name = wiring.ports[ends[0]].port
            peers = peers[:_MAX_SAMPLED]
            peers = peers[[wiring.ports[wiring.ends(x)[0]].port == name for x in peers]]
        elif len(ends) == 1:  # Anything may be plugged into a switch port.
            return False
        wide = np.count_nonzero(self._lanes[peers] > _SPLIT_LANES)
        return bool(wide >= max(MIN_PEERS, _USUAL_SHARE * len(peers)))

    def _slow(self, links: list[int], usual: float | None, is_fault: bool) -> SlowLinks:
        gbps, lanes = self._speed.item(links[0]), self._lanes.item(links[0])
        return SlowLinks(tuple(links), gbps, lanes, usual, is_fault)


def _usual(speeds: Floats) -> float:
    """Return the speed that most links have, or 0 if they have none in common."""
    values, counts = np.unique(speeds, return_counts=True)
    agreed = counts.max() >= max(MIN_PEERS, _USUAL_SHARE * len(speeds))
    return float(values[counts.argmax()]) if agreed else 0


def _peer_groups(wiring: Wiring) -> Indices:
    """Return a number for each port, which its link shares with its peers."""
    patterns: dict[str, int] = {}

    @cache
    def number(name: str) -> int:
        return patterns.setdefault(name_pattern(name), len(patterns))

    near = np.array([number(node.name) for node in wiring.nodes])[wiring.node_of]
    far = near[wiring.far]
    # A host's links are like each other, whichever switch they go to.
    hosts = which(wiring.on_host)
    far[hosts] = [number(wiring.ports[port].port) for port in hosts.tolist()]
    groups: Indices = np.minimum(near, far) * len(patterns) + np.maximum(near, far)
    groups[wiring.far[hosts]] = groups[hosts]
    return groups
