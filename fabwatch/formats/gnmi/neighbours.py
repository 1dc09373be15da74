"""Finds the far end of each port from a switch's LLDP leaves, and builds the cabling."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from fabwatch.formats.ethernet.lldp import INTERFACE_NAME
from fabwatch.formats.gnmi.leaves import Leaf, best_text
from fabwatch.model.topology import Link, Medium, Node, Port, Role, Topology, port_from_name
from fabwatch.util.hostnames import short_host

_OPAQUE = re.compile(r"[0-9.]+|(?:[0-9a-fA-F]{2}[:.-]?){6}")


def far_end(leaves: list[Leaf], outlived: float) -> Port | None:
    """Return the far end of a port, or None unless it has exactly one neighbour.

    Not every switch reports that a neighbour has gone, so a neighbour is dropped once another has
    been heard `outlived` seconds later.
    """
    neighbours: dict[str, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        if leaf.meaning.neighbour:
            neighbours[leaf.meaning.neighbour].append(leaf)
    heard = [(max(x.heard for x in own), _end(own)) for own in neighbours.values()]
    latest = max((time for time, _ in heard), default=0)
    ends = {
        end: named for time, (end, named) in heard if all(end[:2]) and time >= latest - outlived
    }
    # An adapter's firmware can send LLDP as well as its host, but gives no system name.
    chosen = [end for end, named in ends.items() if named] or list(ends)
    return chosen[0] if len(chosen) == 1 else None


def cabling(
    switches: Collection[str], ends: Mapping[Port, Port], media: Mapping[Port, Medium]
) -> Topology:
    """Build the cabling, listing each cable once even if both ends report it."""
    # Hosts that all call themselves "localhost" are not one host.
    claims = Counter(ends.values())
    links: dict[frozenset[Port], Link] = {}
    for near, far in ends.items():
        if claims[far] == 1 and near != far and ends.get(far, near) == near:
            medium = media.get(near) or media.get(far)
            end = far if far.node in switches else port_from_name(far.node, far.port)
            links.setdefault(frozenset((near, far)), Link(near, end, medium=medium))
    nodes = {link.b.node: Node(link.b.node) for link in links.values()}
    nodes = {name: Node(name, Role.SWITCH) for name in switches} | {
        name: node for name, node in nodes.items() if name not in switches
    }
    return Topology(tuple(nodes.values()), tuple(links.values()))


def _end(leaves: list[Leaf]) -> tuple[Port, bool]:
    """Return a neighbour's port, named as the host collector would, and whether it has a name."""
    name = short_host(best_text(leaves, "peer_name"))
    port, description = best_text(leaves, "peer_port"), best_text(leaves, "peer_description")
    if _OPAQUE.fullmatch(port) and INTERFACE_NAME.fullmatch(description):
        port = description
    return Port(name or best_text(leaves, "peer_chassis").lower(), port), bool(name)
