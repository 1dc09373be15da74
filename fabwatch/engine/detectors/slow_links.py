"""Finds links that are slower than their peers, for use where there is no history or plan."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fabwatch.engine.detectors.degraded import SAME_SPEED
from fabwatch.model.remedy import Remedies, Verb, at_port
from fabwatch.model.wiring import NO_PEER, Wiring, name_pattern
from fabwatch.util.arrays import Bools, Doubles, Floats
from fabwatch.util.units import plural

MIN_PEERS = 3
_USUAL_SHARE = 0.75
_FAR_SLOWER = 0.2
_SPLIT_LANES = 2
_VERBS = Verb.CHECK_INTENDED_SPEED, Verb.RESEAT_CABLE, Verb.REPLACE_CABLE


class SlowLink(NamedTuple):
    link: int
    gbps: float
    usual_gbps: float
    narrow: bool  # It has fewer lanes than most of its peers.
    summary: str
    remedies: Remedies

    @property
    def shortfall(self) -> float:
        return 1 - self.gbps / self.usual_gbps


def slow_links(
    wiring: Wiring, gauge: Callable[[str], Floats | Doubles], live: Bools
) -> Iterator[SlowLink]:
    speed, lanes, max_speed = (
        np.fmin(each, each[wiring.far])
        for each in map(gauge, ("speed_gbps", "lanes", "max_speed_gbps"))
    )
    split = (lanes == _SPLIT_LANES) & (speed >= max_speed)
    groups = _peer_groups(wiring, (speed > 0) & live & ~split & ~wiring.inside_host)
    everyone = [link for links in groups for link in links]
    commonest = Counter(speed[everyone].tolist()).most_common(1)
    mostly_four = _mostly(lanes[everyone] == 4)
    for links in groups:
        # One of a kind may be a generation or two behind on purpose, but no more.
        peers, share, ((usual, count),) = everyone, _FAR_SLOWER, commonest
        if len(links) > MIN_PEERS:
            peers, share = links, SAME_SPEED
            ((usual, count),) = Counter(speed[links].tolist()).most_common(1)
        agreed = count >= max(MIN_PEERS, _USUAL_SHARE * len(peers))
        for link in links:
            gbps, expected = float(speed[link]), usual if agreed else 0
            narrow = gbps < share * expected and _mostly(lanes[peers] > lanes[link])
            if gbps >= share * expected:
                # Speeds are often mixed on purpose. One InfiniBand lane among fours never is.
                in_band = wiring.peer[link] != NO_PEER and wiring.ports[link].guid is not None
                if not (lanes[link] == 1 and in_band and mostly_four):
                    continue
                expected, narrow = 4 * gbps, True
            if np.isnan(wiring.planned_gbps[link]):
                width = "" if np.isnan(lanes[link]) else f" on {plural(int(lanes[link]), 'lane')}"
                summary = f"{wiring.link_name(link)} runs at {gbps:g} Gb/s{width}, where its peers"
                others = f"run at {usual:g}" if agreed and expected == usual else "have 4"
                remedies = at_port(wiring, wiring.ends(link)[0], *_VERBS)
                yield SlowLink(link, gbps, expected, narrow, f"{summary} {others}", remedies)


def _mostly(holds: Bools) -> bool:
    return 2 * int(np.count_nonzero(holds)) >= len(holds)


def _peer_groups(wiring: Wiring, chosen: Bools) -> list[list[int]]:
    patterns = [name_pattern(node.name) for node in wiring.nodes]
    alike: dict[tuple[str, ...], list[int]] = {}
    for link in wiring.links[chosen[wiring.links]].tolist():
        ends = wiring.ends(link)
        # A host's links are like each other, whichever switch they go to.
        kind = sorted(patterns[wiring.node_of[end]] for end in ends)
        if wiring.on_host[ends[0]]:
            kind = [patterns[wiring.node_of[ends[0]]], name_pattern(wiring.ports[ends[0]].port)]
        alike.setdefault(tuple(kind), []).append(link)
    return list(alike.values())
