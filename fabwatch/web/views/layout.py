"""The order of nodes on the map: by tier, then by rack or by the stem of their names."""

import re
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fabwatch.model.topology import Node
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools, Indices

_TIERS = ("Hosts", "Leaf switches", "Spine switches", "Core switches", "Switches further out")
_UNPLACED = "Switches with no known path to a host"
_MAX_BLOCKS = 80
_DIGITS = re.compile(r"([0-9]{1,18})")


class Tier(NamedTuple):
    name: str
    nodes: Indices
    blocks: list[str]  # For each node, the caption that it stands under. Empty for none.


_cache: WeakKeyDictionary[Wiring, list[Tier]] = WeakKeyDictionary()


def tiers(wiring: Wiring) -> list[Tier]:
    """Group the nodes by tier, the farthest from the hosts first."""
    if wiring not in _cache:
        levels = np.minimum(wiring.levels, len(_TIERS) - 1)
        present = np.bincount(wiring.node_of[wiring.current], minlength=len(levels)) > 0
        _cache[wiring] = [
            _tier(wiring, _TIERS[level] if level >= 0 else _UNPLACED, present & (levels == level))
            for level in np.unique(levels[present])[::-1].tolist()
        ]
    return _cache[wiring]


def natural(name: str) -> list[str | int]:
    """Return a sort key that puts leaf2 before leaf10."""
    return [int(x) if odd % 2 else x for odd, x in enumerate(_DIGITS.split(name.lower()))]


def _tier(wiring: Wiring, name: str, members: Bools) -> Tier:
    indices = np.flatnonzero(members).tolist()
    nodes = [wiring.nodes[index] for index in indices]
    blocks = [""] * len(nodes)
    for caption in (lambda node: node.chassis or node.rack or "", _stem):
        captions = [caption(node) for node in nodes]
        if 1 < len(set(captions)) <= min(_MAX_BLOCKS, len(nodes) / 2):
            blocks = captions
            break
    order = sorted(range(len(nodes)), key=lambda x: (natural(blocks[x]), natural(nodes[x].name)))
    return Tier(name, np.array(indices, np.intp)[order], [blocks[x] for x in order])


def _stem(node: Node) -> str:
    return "unnamed" if node.nameless else node.name.rstrip("0123456789").rstrip("-_")
