"""Rail-optimised fat trees: adapter i of every host in a pod goes to the pod's leaf i."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fabwatch.model.arrays import Indices
from fabwatch.model.errors import InputError
from fabwatch.model.topology import Link, Medium, Node, Port, Role, Tier, Topology
from fabwatch.model.wiring import Wiring

GBPS, LANES = 400.0, 4

NAMED = {
    "default": "hosts=127",
    "small": "hosts=16,rails=4,radix=16",
    "three-level": "hosts=512,levels=3",
}
_DEFAULTS = {"hosts": 127, "rails": 8, "radix": 64, "levels": 2}
_HOSTS_PER_RACK = 4
_MOST_ADAPTERS = 1_000_000


@dataclass(frozen=True, eq=False)
class Fabric:
    topology: Topology
    wiring: Wiring
    hosts: tuple[str, ...]
    rails: int
    # By port that sends upward, -1 for the rest: its group of links that share traffic evenly.
    group: Indices
    # For each level above the hosts' links: by host and rail, the group that its traffic takes.
    groups_above: tuple[Indices, ...]

    def adapters(self, hosts: Indices) -> Indices:
        """Those hosts' ports, by host and rail."""
        return 2 * (hosts[:, None] * self.rails + np.arange(self.rails))


def build_fabric(name: str) -> Fabric:
    """Take one of NAMED, or a shape such as "hosts=1024,rails=8,radix=64,levels=3"."""
    hosts, rails, radix, levels = _shape(name)
    half = radix // 2
    leaves = -(-hosts // half) * rails
    if levels == 3:  # Whole blocks only, so that every spine has all its leaves.
        leaves = -(-leaves // half) * half
    if half % rails or leaves > (radix if levels == 2 else radix * half):
        raise InputError(
            f"fabric {name!r} cannot be built: half the radix must be a multiple of the rails,"
            f" and {hosts:,} hosts may need levels=3 or a larger radix"
        )
    host_names = tuple(_names("node", hosts, 3))
    leaf_names = _names("leaf", leaves)
    leaf_of = (np.arange(hosts) // half * rails)[:, None] + np.arange(rails)
    cables = [
        (Port(host_names[host], f"mlx5_{rail}"), Port(leaf_names[leaf], str(host % half + 1)), -1)
        for (host, rail), leaf in np.ndenumerate(leaf_of)
    ]
    groups_above = [leaf_of]
    if levels == 2:
        cables += _trunks(leaf_names, _names("spine", _uppers(leaves, radix)), half, range(leaves))
    else:
        cables += _three_levels(leaf_names, radix)
        groups_above.append(leaves + leaf_of // half)
    return _assemble(cables, host_names, rails, tuple(groups_above))


_Cable = tuple[Port, Port, int]  # The lower end, the upper end, and the group.


def _shape(name: str) -> tuple[int, ...]:
    shape = dict(_DEFAULTS)
    for part in NAMED.get(name, name).split(","):
        match = re.fullmatch(r"(\w+)=([0-9]{1,7})", part.strip())
        if not match or match[1] not in shape:
            raise InputError(
                f"unknown fabric {name!r}; use {', '.join(NAMED)}, or a shape such as"
                " hosts=1024,rails=8,radix=64,levels=3"
            )
        shape[match[1]] = int(match[2])
    hosts, rails, radix, levels = shape.values()
    if hosts < 2 or rails < 1 or not 4 <= radix <= 256 or radix % 2 or levels not in (2, 3):
        raise InputError(
            f"fabric {name!r}: it needs 2 or more hosts, an even radix from 4 to 256,"
            " and 2 or 3 levels"
        )
    if hosts * rails > _MOST_ADAPTERS:
        raise InputError(f"fabric {name!r}: the limit is {_MOST_ADAPTERS:,} adapters")
    return hosts, rails, radix, levels


def _names(prefix: str, count: int, width: int = 2) -> list[str]:
    return [f"{prefix}{number:0{max(width, len(str(count)))}}" for number in range(1, count + 1)]


def _uppers(lowers: int, radix: int) -> int:
    """The fewest switches, two at least, that take equal trunks from every lower one."""
    half = radix // 2
    return next(n for n in range(2, half + 1) if half % n == 0 and lowers * (half // n) <= radix)


def _trunks(lowers: list[str], uppers: list[str], half: int, groups: range) -> Iterator[_Cable]:
    trunk = half // len(uppers)
    for place, (lower, group) in enumerate(zip(lowers, groups, strict=True)):
        for uplink in range(half):
            upper = Port(uppers[uplink // trunk], str(place * trunk + uplink % trunk + 1))
            yield Port(lower, str(half + uplink + 1)), upper, group


def _three_levels(leaves: list[str], radix: int) -> Iterator[_Cable]:
    half = radix // 2
    blocks = len(leaves) // half
    spines, per_plane = _names("spine", len(leaves)), _uppers(blocks, radix)
    cores = _names("core", half * per_plane)
    for start in range(0, len(leaves), half):
        block = slice(start, start + half)
        yield from _trunks(leaves[block], spines[block], half, range(start, start + half))
    for plane in range(half):
        above = cores[plane * per_plane : (plane + 1) * per_plane]
        yield from _trunks(
            spines[plane::half], above, half, range(len(leaves), len(leaves) + blocks)
        )


def _assemble(
    cables: list[_Cable], hosts: tuple[str, ...], rails: int, groups_above: tuple[Indices, ...]
) -> Fabric:
    nodes = {
        name: Node(name, Role.HOST, f"R{index // _HOSTS_PER_RACK + 1:02}")
        for index, name in enumerate(hosts)
    }
    ports = tuple(port for cable in cables for port in cable[:2])
    switches = sorted({port.node for port in ports} - nodes.keys())
    nodes |= {name: Node(name, Role.SWITCH, f"N{i // 8 + 1:02}") for i, name in enumerate(switches)}
    links = tuple(
        Link(a, b, GBPS, Tier.SCALE_OUT, Medium.OPTICAL, f"C{number:05}")
        for number, (a, b, _) in enumerate(cables, 1)
    )
    place = {name: index for index, name in enumerate(nodes)}
    group = np.full(len(ports), -1, np.intp)
    group[::2] = [cable[2] for cable in cables]
    wiring = Wiring(
        ports=ports,
        nodes=tuple(nodes.values()),
        node_of=np.array([place[port.node] for port in ports], np.intp),
        peer=np.arange(len(ports)) ^ 1,
        current=np.ones(len(ports), np.bool_),
        cables={2 * index: link for index, link in enumerate(links)},
    )
    return Fabric(Topology(wiring.nodes, links), wiring, hosts, rails, group, groups_above)
