"""Finds the ports that mlxlink can read, and the arguments that address each."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fabwatch.collectors import sysfs
from fabwatch.collectors.infiniband.reader import Targets
from fabwatch.formats.infiniband.ibnetdiscover import Device
from fabwatch.formats.infiniband.panel import QUANTUM, UNSPLIT_PORTS
from fabwatch.model.topology import Node, Port, Role, Topology

_SWITCH_IB = (0xCB20, 0xCF08)


class PollTarget(NamedTuple):
    port: Port
    device: str  # For -d.
    place: str | None = None  # For -p.


class ReachablePorts(NamedTuple):
    targets: tuple[PollTarget, ...]
    topology: Topology
    ports: int  # The number of ports that are not excluded, whether reachable or not.


def in_band(targets: Targets, switches: Mapping[int, Device], via: str) -> ReachablePorts:
    """List a fabric's ports. `via` is the suffix of each LID that names the local adapter."""
    reachable = []
    for port, lid, on_switch in zip(
        targets.ports, targets.lids.tolist(), targets.on_switch.tolist(), strict=True
    ):
        switch = switches.get(port.guid or 0)
        place = panel_place(switch, port.number or 0) if switch else None
        # The tool takes each port of an adapter for a device of its own, as mlx5 presents it.
        if lid and (place if on_switch else port.number == 1):
            reachable.append(PollTarget(port, f"lid-{lid}{via}", place))
    return ReachablePorts(tuple(reachable), targets.topology, len(targets) - len(targets.excluded))


def panel_place(switch: Device, number: int) -> str | None:
    """Return the panel position that -p takes. An unknown model gives None, not a wrong cable."""
    if switch.device_id not in UNSPLIT_PORTS:
        return str(number) if switch.device_id in _SWITCH_IB else None
    second_half = ""
    if switch.ports >= 2 * UNSPLIT_PORTS[switch.device_id]:  # The tool refuses a first half's /1.
        number, second_half = (number + 1) // 2, "/2" * (number % 2 == 0)
    if switch.device_id == QUANTUM:
        return f"{number}{second_half}"
    return f"{(number + 1) // 2}/{2 - number % 2}{second_half}"


def local(root: Path, host: str, exclude: tuple[str, ...]) -> ReachablePorts:
    """List this host's ports, named as the sysfs collector names them."""
    ports = sysfs.find_ports(root, host, exclude)
    reachable = tuple(
        PollTarget(port, port.port) for port in ports if port.port.startswith("mlx5_")
    )
    return ReachablePorts(reachable, Topology((Node(host, Role.HOST),), ()), len(ports))
