"""Sorts ports into classes of peers, and finds what is usual in a class."""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from fabwatch.model.topology import Tier
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Bytes, Floats, Indices, which

CLASSES = 16 * len(Tier)

# A value is common if a class has it on this share of its links, with this many nodes at each end.
# The links of fewer nodes may share a fault, so it takes more of them.
_WIDESPREAD = ((0.15, 3), (0.25, 2), (0.4, 1))
_LINKS = 3  # However small the class is.
_MAX_SAMPLED = 4096
_CLASSES = WeakKeyDictionary[Wiring, Bytes]()
_NAMES = WeakKeyDictionary[Wiring, NDArray[np.int32]]()


class Usual(NamedTuple):
    median: float = 0.0
    common: float = 0.0  # The highest value that is too widespread to be one part's fault.


def peer_classes(wiring: Wiring) -> Bytes:
    """Return each port's class. Peers have the same technology, tier, and role at each end."""
    if (classes := _CLASSES.get(wiring)) is None:
        has_guid = np.fromiter((x.guid is not None for x in wiring.ports), np.bool_, len(wiring))
        traits = has_guid, wiring.inside_host, wiring.on_host, wiring.on_host[wiring.far]
        classes = np.zeros(len(wiring), np.uint8)
        for bit, trait in enumerate(traits):
            classes[trait] |= 1 << bit
        for number, tier in enumerate(Tier):
            if tier is not Tier.SCALE_OUT:
                classes[wiring.has_tier[tier]] |= 16 * number
        _CLASSES[wiring] = classes
    return classes


def port_names(wiring: Wiring) -> NDArray[np.int32]:
    """Number the ports that may be adapters by name. Those of one name are taken to be a rail."""
    if (names := _NAMES.get(wiring)) is None:
        numbers: dict[str, int] = {}
        ports = which(wiring.on_host | (wiring.peer == NO_PEER)).tolist()
        names = np.zeros(len(wiring), np.int32)
        names[ports] = [numbers.setdefault(wiring.ports[x].port, len(numbers)) for x in ports]
        _NAMES[wiring] = names
    return names


def by_class(wiring: Wiring, ports: Indices, fewest: int) -> Iterator[tuple[int, Indices]]:
    """Yield each class that has enough of these ports, and its ports. A large one is sampled."""
    classes = peer_classes(wiring)[ports]
    for each in which(np.bincount(classes) >= fewest).tolist():
        yield each, sampled(ports[classes == each])


def sampled(ports: Indices) -> Indices:
    """Return a few thousand of the ports. The stride is odd, so that it meets every rail."""
    return ports[:: len(ports) // _MAX_SAMPLED | 1]


def are_too_few(some: int, peers: int) -> bool:
    """Whether 0 is usual among peers if only `some` of them have more."""
    return some <= peers // 2 and (some < _LINKS or some <= peers * _WIDESPREAD[0][0])


def usual_among(wiring: Wiring, ports: Indices, values: Floats) -> Usual:
    """Return what is usual among peers, given a value for each of them."""
    count = len(values)
    if are_too_few(int(np.count_nonzero(values)), count):
        return Usual()
    order = values.argsort()
    median = values.item(order[(count - 1) // 2])
    for share, nodes in _WIDESPREAD:
        top = order[-max(_LINKS, int(count * share) + 1) :]
        if (common := values.item(top[0])) <= median:
            break
        ends = ports[top], wiring.far[ports[top]]
        if all(len(set(wiring.node_of[end].tolist())) >= nodes for end in ends):
            return Usual(median, common)
    return Usual(median, median)
