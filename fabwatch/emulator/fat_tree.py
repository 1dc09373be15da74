"""Rail-optimised fat trees: adapter i of every host in a pod goes to the pod's leaf i."""

from collections.abc import Iterator

import numpy as np

from fabwatch.emulator.fabric import Cable, Fabric, Stage, assemble, numbered
from fabwatch.model.topology import Medium, Port, Tier


def leaves_needed(hosts: int, rails: int, radix: int, levels: int) -> int:
    half = radix // 2
    leaves = -(-hosts // half) * rails
    # A three-level tree is built of whole blocks, so that every spine has all its leaves.
    return leaves if levels == 2 else -(-leaves // half) * half


def fat_tree(
    hosts: int, rails: int, radix: int, levels: int, between_sites: bool = False
) -> Fabric:
    """Build a fat tree. With `between_sites`, coherent links join the spines of two blocks."""
    half, count = radix // 2, leaves_needed(hosts, rails, radix, levels)
    host_names, leaves = numbered("node", hosts, 3), numbered("leaf", count)
    leaf_of = (np.arange(hosts) // half * rails)[:, None] + np.arange(rails)
    cables = [
        Cable(Port(host_names[host], f"mlx5_{rail}"), Port(leaves[leaf], str(host % half + 1)))
        for (host, rail), leaf in np.ndenumerate(leaf_of)
    ]
    stages = [Stage(leaf_of, np.arange(count))]
    if levels == 2:
        cables += _trunks(leaves, numbered("spine", _uppers(count, radix)), half, range(count))
        return assemble(cables, host_names, stages)

    spines, pools = numbered("spine", count), range(count, count + count // half)
    for start in range(0, count, half):
        block = slice(start, start + half)
        cables += _trunks(leaves[block], spines[block], half, range(start, start + half))
    if between_sites:
        ends = [Port(spine, str(half + 1)) for spine in spines]
        long_haul = count, Medium.COHERENT, Tier.SCALE_ACROSS
        cables += [Cable(a, b, *long_haul) for a, b in zip(ends[:half], ends[half:], strict=True)]
        return assemble(cables, host_names, [*stages, Stage(leaf_of // half, np.full(2, count))])
    per_plane = _uppers(len(pools), radix)
    cores = numbered("core", half * per_plane)
    for plane in range(half):
        above = cores[plane * per_plane : (plane + 1) * per_plane]
        cables += _trunks(spines[plane::half], above, half, pools)
    return assemble(cables, host_names, [*stages, Stage(leaf_of // half, np.array(pools))])


def _uppers(lowers: int, radix: int) -> int:
    """Count the fewest upper switches (two or more) that get equal trunks from each lower one."""
    half = radix // 2
    return next(n for n in range(2, half + 1) if half % n == 0 and lowers * (half // n) <= radix)


def _trunks(lowers: list[str], uppers: list[str], half: int, pools: range) -> Iterator[Cable]:
    trunk = half // len(uppers)
    for place, (lower, pool) in enumerate(zip(lowers, pools, strict=True)):
        for uplink in range(half):
            upper = Port(uppers[uplink // trunk], str(place * trunk + uplink % trunk + 1))
            yield Cable(Port(lower, str(half + uplink + 1)), upper, pool)
