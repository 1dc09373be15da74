"""Finds the two devices of a multi-plane XDR adapter, and the directed routes from its ports."""

from collections.abc import Container, Iterable
from pathlib import Path
from typing import NamedTuple

from fabwatch.formats.infiniband.ibnetdiscover import Discovery, End

ROOT = Path("/sys/class/infiniband")
_MAX_HOPS = 63

Routes = dict[End, bytes]  # The port to leave by at each hop. A switch is under its port 0.


class DevicePair(NamedTuple):
    """`gsi`, such as mlx5_0, takes the queries for counters. `smi` takes subnet management."""

    gsi: str
    smi: str
    planes: tuple[int, ...]  # The ports of `smi`.


def route_text(route: bytes) -> str:
    """Write a route as the infiniband-diags commands take it."""
    return ",".join(map(str, [0, *route]))


def find_pair(device: str | None, root: Path = ROOT) -> DevicePair | None:
    """Return the pair of `device`, or of the first active adapter, if that is multi-plane.

    The two devices have one node GUID, and the SMI device has a port for each plane.
    """
    ports = {each.name: sorted(each.glob("ports/[1-9]")) for each in sorted(root.glob("*"))}
    usable = [
        name
        for state in ("4: ACTIVE", "")
        for name, own in ports.items()
        for port in own
        if _read(port / "link_layer") == "InfiniBand" and _read(port / "state").startswith(state)
    ]
    chosen = device or next(iter(usable), None)
    guids = {name: _read(root / name / "node_guid").strip("0:") for name in ports}
    if not chosen or not guids.get(chosen):
        return None
    twins = sorted((x for x in ports if guids[x] == guids[chosen]), key=lambda x: len(ports[x]))
    gsi, smi = twins[0], twins[-1]
    if len(ports[gsi]) == len(ports[smi]):
        return None
    return DevicePair(gsi, smi, tuple(int(port.name) for port in ports[smi]))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def directed_routes(scan: Discovery, origins: Iterable[End], avoid: Container[End] = ()) -> Routes:
    """Find a shortest route over a scan's cables, from any of this node's ports to each other.

    No route uses a cable that has an end in `avoid`.
    """
    exits: dict[End, list[tuple[int, End]]] = {}

    def node(end: End) -> End:
        return (end[0], 0) if scan.devices[end[0]].is_switch else end

    for end, cable in scan.cables.items():
        if end not in avoid and cable.far not in avoid:
            exits.setdefault(node(end), []).append((end[1], node(cable.far)))
    routes = dict.fromkeys(origins, b"")
    queue = list(routes)
    for near in queue:
        for number, far in exits.get(near, ()):
            if far not in routes and len(routes[near]) < _MAX_HOPS:
                routes[far] = routes[near] + bytes([number])
                queue += [far] if far[1] == 0 else []  # Only a switch forwards.
    return routes
