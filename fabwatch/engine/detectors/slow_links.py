"""Finds links that are slower than their peers, for use where there is no history or plan.

Speeds are often mixed on purpose, so a slow link is only unusual unless no design explains it.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.topology import Tier
from fabwatch.model.wiring import Wiring, name_pattern
from fabwatch.util.arrays import NO_PORTS, Bools, Floats, Indices, anywhere, which
from fabwatch.util.identity import IdentityWatcher

# Sources give one speed differently (400 or 425, 54.5 or 56). Every real step down is larger.
SAME_SPEED = 0.9
MIN_PEERS = 3

_USUAL_SHARE = 0.75
_FAR_SLOWER = 0.2  # A link may be a generation or two behind on purpose, but no more.
_SPLIT_LANES = 2
_WIDTHS = np.array([4, 8])  # The lanes of a port that is not split.
_ASSUMED_LANE_GBPS = 100
_SDR_GBPS = 2.5  # For each lane.
_RARE_SHARE = 1 / 16  # Of its peers. A speed that is more common than this may be a design.
_MAX_ALIKE = 16  # More slow links than this at one speed are reported together.


class SlowLinks(NamedTuple):
    links: tuple[int, ...]
    gbps: float
    lanes: float
    usual_gbps: float | None  # None if the peers have only their four lanes in common.
    is_fault: bool
    is_assumed: bool  # The source gives only lanes, so the speeds are in proportion to those.


class PeerComparison:
    """Compares peers: links that join like-named nodes, or start at like-named adapters."""

    def __init__(self) -> None:
        self._cabling = IdentityWatcher()
        self._groups = self._roles = NO_PORTS

    def slow_links(self, readings: Readings) -> list[SlowLinks]:
        wiring = readings.wiring
        speed, lanes, allowed = (
            np.fmin(each, each[wiring.far])
            for each in map(readings.latest, ("speed_gbps", "lanes", "max_speed_gbps"))
        )
        at_max = speed >= SAME_SPEED * allowed
        if anywhere(assumed := np.isnan(speed) & (lanes > 0)):
            rates = (speed / lanes)[(speed > 0) & (lanes > 0)]
            speed[assumed] = lanes[assumed] * (
                np.median(rates) if rates.size else _ASSUMED_LANE_GBPS
            )
        compared = (speed > 0) & readings.not_down & readings.not_down[wiring.far]
        compared &= ~wiring.inside_host & ~(at_max & (lanes == _SPLIT_LANES))
        links = wiring.links[compared[wiring.links]]
        # The maximum may be only what is enabled, so a link that runs at it is still compared.
        suspect = compared & np.isnan(wiring.planned_gbps)
        suspect &= (speed < SAME_SPEED * speed[links].max(initial=0)) | (lanes == 1)
        suspect[readings.rules.ignored] = False
        if not suspect.any():
            return []
        if self._cabling.changed(wiring):
            self._groups = _peer_groups(wiring, name_pattern)
            # A storage or management adapter has the very same name on every host.
            self._roles = _peer_groups(wiring, str)
        fabric = _Fabric(readings, speed, lanes, at_max, assumed, links)
        found = list(fabric.lone_faults(_split(links, self._roles, suspect)))
        suspect[[each.links[0] for each in found]] = False
        for peers in _split(links, self._groups, suspect):
            found += fabric.compare(peers[suspect[peers]], peers)
        return found


class _Fabric:
    def __init__(
        self,
        readings: Readings,
        speed: Floats,
        lanes: Floats,
        at_max: Bools,
        assumed: Bools,
        links: Indices,
    ) -> None:
        self._wiring = wiring = readings.wiring
        self._speed, self._lanes, self._at_max = speed, lanes, at_max
        self._assumed, self._links = assumed, links
        self._has_logical_state = ~np.isnan(readings.latest("active"))
        links = links[~wiring.has_tier[Tier.SCALE_UP][links]]  # NVLink has speeds of its own.
        self._usual_gbps, self._usual_lane_gbps = _usual(speed[links]), self._lane_gbps(links)
        self._mostly_four = 2 * np.count_nonzero(lanes[links] == 4) >= max(len(links), 1)
        self._uncabled = links[wiring.peer[links] < 0]

    def compare(self, suspects: Indices, peers: Indices) -> Iterator[SlowLinks]:
        usual, share = self._usual_gbps, _FAR_SLOWER
        if len(peers) > MIN_PEERS:
            usual, share = _usual(self._speed[peers]), SAME_SPEED
        is_slow = self._speed[suspects] < share * usual
        is_narrow = (self._lanes[suspects] == 1) & self._mostly_four
        if not (suspects := suspects[is_slow | is_narrow]).size:
            return
        peers_lane_gbps = self._lane_gbps(peers)
        lane_gbps = peers_lane_gbps or self._usual_lane_gbps
        unusual: dict[tuple[float, float | None], list[int]] = {}
        for link in suspects.tolist():
            gbps = self._speed.item(link)
            is_slower = gbps < share * usual
            expected = usual if is_slower else None
            # A link that lost lanes keeps its lane rate. Another lane rate is another design.
            lost_lanes = self._lanes[link] == 1 and SAME_SPEED < lane_gbps / gbps < 1 / SAME_SPEED
            if self._fell_back(link, is_slower, lost_lanes):
                yield self._slow([link], expected, is_fault=True)
            elif is_slower or lost_lanes or peers_lane_gbps:
                unusual.setdefault((gbps, expected), []).append(link)
        for (_, expected), alike in unusual.items():
            for links in [alike] if len(alike) > _MAX_ALIKE else [[link] for link in alike]:
                yield self._slow(links, expected, is_fault=False)

    def _lane_gbps(self, links: Indices) -> float:
        """Return the median lane rate of the links with over two lanes, or 0 if there are none."""
        wide = links[self._lanes[links] > _SPLIT_LANES]
        return float(np.median(self._speed[wide] / self._lanes[wide])) if wide.size else 0

    def _fell_back(self, link: int, is_slower: bool, lost_lanes: bool) -> bool:
        """Whether InfiniBand fell back to one lane or to SDR, neither of which is ever designed."""
        wiring, lanes, ends = self._wiring, self._lanes[link], list(self._wiring.ends(link))
        is_sdr = is_slower and self._speed[link] <= _SDR_GBPS * lanes
        # A RoCE adapter has a GUID and a logical state too, but its switch has neither.
        if sum(wiring.ports[end].guid is not None for end in ends) == 2:
            return bool(is_sdr or (lanes == 1 and self._mostly_four))
        # A trace has no GUIDs. "Active" proves less, so the rate must also rule out slow Ethernet.
        is_fallback = (is_sdr and lanes == 4) or (lost_lanes and self._mostly_four)
        return bool(is_fallback and self._has_logical_state[ends].sum() == 2)

    def lone_faults(self, roles: list[Indices]) -> Iterator[SlowLinks]:
        """Find the links that alone at their nodes are slower than others in the same role."""
        wiring, speed, links = self._wiring, self._speed, self._links
        usual, one_lane = np.zeros_like(speed), np.zeros(len(speed), np.bool_)
        rare = one_lane.copy()
        for peers in (each for each in roles if len(each) > MIN_PEERS):
            gbps = _usual(speed[peers])
            if (slow := peers[speed[peers] < SAME_SPEED * gbps]).size:
                usual[slow], one_lane[slow] = gbps, self._fell_to_one_lane(slow, peers, gbps)
                rare[slow] = len(slow) <= _RARE_SHARE * len(peers)
        slow, ends = which(usual > 0), np.concatenate([links, wiring.far[links]])
        nodes = wiring.node_of[np.stack([slow, wiring.far[slow]])]
        # A breakout cable has several legs at one switch, and all of an older node is slow.
        legs = np.bincount(wiring.node_of[np.union1d(slow, wiring.far[slow])])
        fastest = np.zeros(len(wiring.nodes), np.float32)
        np.maximum.at(fastest, wiring.node_of[ends], speed[ends])
        is_exception = rare[slow] & (fastest[nodes].min(axis=0) >= SAME_SPEED * usual[slow])
        is_exception &= (self._lanes[slow] != 1) & (speed[slow] >= _FAR_SLOWER * usual[slow])
        is_fault = (one_lane[slow] | is_exception) & (legs[nodes].max(axis=0) == 1)
        for link in slow[is_fault & ~self._at_max[slow]].tolist():
            if wiring.peer[link] >= 0 or self._may_stand_alone(link):
                yield self._slow([link], usual.item(link), is_fault=True)

    def _fell_to_one_lane(self, links: Indices, peers: Indices, usual: float) -> Bools:
        """Whether each has the speed of one of its peers' lanes, and is not known to have more."""
        lanes, speed = self._lanes[links], self._speed[links]
        narrow = np.count_nonzero(self._lanes[peers] <= _SPLIT_LANES)
        lane_gbps = self._lane_gbps(peers)
        share = speed[:, None] / (lane_gbps or usual / _WIDTHS)
        fits = ((share > SAME_SPEED) & (share < 1 / SAME_SPEED)).any(axis=1)
        fell: Bools = fits & ~(lanes > 1) & (narrow <= (1 - _USUAL_SHARE) * len(peers))
        return fell

    def _may_stand_alone(self, port: int) -> bool:
        """Whether a port with no known peer is no breakout's leg, going by the others like it."""
        wiring = self._wiring
        alike = self._uncabled[self._speed[self._uncabled] == self._speed[port]]
        on_switches = wiring.node_of[alike[~wiring.on_host[alike]]]
        if wiring.on_host[port]:
            return len(np.unique(on_switches)) == len(on_switches)
        # Anything may be plugged into a switch, unless another switch has the other end.
        return len(alike) == len(on_switches) == 2

    def _slow(self, links: list[int], usual: float | None, is_fault: bool) -> SlowLinks:
        gbps, lanes = self._speed.item(links[0]), self._lanes.item(links[0])
        return SlowLinks(tuple(links), gbps, lanes, usual, is_fault, self._assumed.item(links[0]))


def _usual(speeds: Floats) -> float:
    """Return the speed that most links have, or 0 if they have none in common."""
    values, counts = np.unique(speeds, return_counts=True)
    agreed = counts.max(initial=0) >= max(MIN_PEERS, _USUAL_SHARE * len(speeds))
    return float(values[counts.argmax()]) if agreed else 0


def _split(links: Indices, groups: Indices, suspect: Bools) -> list[Indices]:
    """Return the links of each group that has a suspect."""
    links = links[np.isin(groups[links], groups[suspect])]
    ordered = links[np.argsort(groups[links], kind="stable")]
    return np.split(ordered, which(np.diff(groups[ordered]) > 0) + 1)


def _peer_groups(wiring: Wiring, adapter_key: Callable[[str], str]) -> Indices:
    """Return a number for each port, which its link shares with its peers."""
    patterns: dict[str, int] = {}

    @cache
    def number(name: str, key: Callable[[str], str] = name_pattern) -> int:
        return patterns.setdefault(key(name), len(patterns))

    near = np.array([number(node.name) for node in wiring.nodes])[wiring.node_of]
    far = near[wiring.far]
    # A host's links are like each other, whichever switch they go to.
    hosts = which(wiring.on_host)
    far[hosts] = [number(wiring.ports[port].port, adapter_key) for port in hosts.tolist()]
    groups: Indices = np.minimum(near, far) * len(patterns) + np.maximum(near, far)
    groups[wiring.far[hosts]] = groups[hosts]
    return groups
