"""Snapshots for the map's tests."""

from fabwatch.model.topology import Link, Node, Port, Role, Topology
from tests.support.rig import Rig
from tests.support.stage import snapshot_of


def congested():
    """An incast into h1, which stalls h2, h5 and h6."""
    rig = Rig(hosts=8, pods=2)
    rig.load(0.5)
    for name in rig.peer:
        rig.rate(name, tx_stall_seconds=0.005)
    rig.minutes(20).load(0.98, ["l0:1"])
    for name in ("s1:1", "s2:1", "l4:51", "l4:52", "h5:mlx5_0", "h6:mlx5_0", "h2:mlx5_0"):
        rig.rate(name, tx_stall_seconds=0.4)
        rig.load(0.3, [name])
    return rig.minutes(13).snapshot


def racked(hosts, down):
    """Racks of 32 hosts and a leaf. Hosts in `down` have lost one link of two."""
    racks = range(-(-hosts // 32))
    nodes = [Node(f"h{x}", Role.HOST, f"R{x // 32}") for x in range(hosts)]
    nodes += [Node(f"leaf{x}", Role.SWITCH, f"R{x}") for x in racks]
    links = [
        Link(Port(f"h{x}", f"mlx5_{rail}"), Port(f"leaf{x // 32}", str(x % 32 + 32 * rail + 1)))
        for rail in (0, 1)
        for x in range(hosts)
    ]
    links += [Link(Port(f"leaf{x}", "65"), Port("spine", str(x + 1))) for x in racks]
    return snapshot_of(Topology((*nodes, Node("spine", Role.SWITCH)), tuple(links)), down)
