"""Finds the ports that log lines are about, and adds those that only a log knows."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from fabwatch.engine.ingest.logs.recent import FABRIC, Located
from fabwatch.model.addresses import AddressBook, Location, switch_name
from fabwatch.model.log_line import Endpoint, LineType, LogLine, Origin
from fabwatch.model.topology import Port, PortType, port_from_name
from fabwatch.util.arrays import Bools

STATES = {
    LineType.LINK_DOWN: False,
    LineType.FLAP_PROTECTION: False,
    LineType.LINK_INIT: True,
    LineType.LINK_UP: True,
}
# These are about a whole adapter or GPU, whichever of its ports they may name.
OF_DEVICES = frozenset(
    {LineType.MODULE_HOT, LineType.ADAPTER_HOT, LineType.FIRMWARE_HUNG}
    | {LineType.GPU_LOST, LineType.NVLINK_FATAL}
)
_OF_ANY_CARD = LineType.PCIE_ERROR, LineType.PCIE_FATAL
UNKNOWN_HOST = "host"


class Locator:
    """Works on one step's lines. `is_read` marks the ports that another source reads.

    A kernel logs one port as `eth0` and as `mlx5_0`, so `names` keeps one for each PCI address.
    """

    def __init__(
        self,
        book: AddressBook,
        is_read: Bools,
        manager: Location | None,
        names: dict[tuple[str, str], str],
    ) -> None:
        self._book, self._wiring, self._names = book, book.wiring, names
        self._is_read, self._manager = is_read, manager

    def unknown_ports(self, lines: Sequence[LogLine]) -> Iterator[Port]:
        """Yield the ports to add. None may be a known link under another name."""
        for line in (each for each in lines if each.origin is not Origin.JOB):
            if line.type in STATES or line.type is LineType.ADMIN_DOWN:
                at, found = self._find(line)
                is_new = not found or (found.port is None and self._is_unread(found.node, line))
                if is_new and at.node and at.port and self._may_be_in_fabric(line, found):
                    if at.pci:
                        self._names[at.node, at.pci] = at.port
                    yield port_from_name(self._node_name(line, found), at.port)
            elif line.type in OF_DEVICES and not self._ports(line, found := self._find(line)[1]):
                yield _pcie_port(self._node_name(line, found), line)

    def locate(self, now: float, line: LogLine, max_skew: float) -> Located | None:
        """Return None for a line about something that is not in the fabric."""
        time = line.time if line.time is not None and line.time <= now + max_skew else now
        if found := self._find(line)[1]:
            node = self._wiring.nodes[found.node].name
            ports = self._ports(line, found)
            # Disks and bridges log PCIe errors too.
            is_other = line.type in _OF_ANY_CARD and not ports and "mlx5_core" not in line.text
            return None if is_other else Located(line, time, node, ports)
        return Located(line, time, FABRIC) if line.origin is Origin.MANAGER else None

    def _find(self, line: LogLine) -> tuple[Endpoint, Location | None]:
        at, near = line.at, self._manager if line.origin is Origin.MANAGER else None
        if line.origin is Origin.KERNEL and not at.node:
            at = at._replace(node=UNKNOWN_HOST)
        if name := self._names.get((at.node or "", at.pci or "")):
            at = at._replace(port=name)
        if line.type is LineType.NO_ANSWER and at.path:
            port = near and self._book.last_hop(near, at.path)
            return at, None if port is None else Location(self._wiring.node_of.item(port), port)
        found = self._book.locate(at, near)
        # UFM names both ends of a link, in either order.
        if line.origin is Origin.MANAGER and line.peer and not (found and found.port is not None):
            other = self._book.locate(line.peer, near)
            if other and other.port is not None:
                return line.peer, other
        return at, found

    def _ports(self, line: LogLine, found: Location | None) -> tuple[int, ...]:
        if not found:
            return ()
        ports = [] if found.port is None else [found.port]
        if line.at.pci and (line.type in OF_DEVICES or not ports) and line.type not in STATES:
            ports += self._book.device_ports(found.node, line.at.pci)
        if line.type in OF_DEVICES - {LineType.MODULE_HOT} and not ports:
            ports = self._book.device_ports(found.node, _card(line))
        if (line.type in OF_DEVICES or line.at.pci) and line.type not in STATES and not ports:
            stand_in = _pcie_port(self._wiring.nodes[found.node].name, line)
            own = self._wiring.ports_of(found.node).tolist()
            ports = [x for x in own if self._wiring.ports[x] == stand_in]
        return tuple(dict.fromkeys(ports))

    def _node_name(self, line: LogLine, found: Location | None) -> str:
        if found:
            return self._wiring.nodes[found.node].name
        return switch_name(self._book.named(line.at).node or UNKNOWN_HOST)

    def _is_unread(self, node: int, line: LogLine) -> bool:
        """A host's port has several names, so it must have no link that is read at either end."""
        wiring = self._wiring
        ports = wiring.ports_of(node)
        ports = ports[~wiring.inside_host[ports]]
        if line.origin is not Origin.SWITCH:
            ports = np.concatenate([ports, wiring.far[ports]])
        return not self._is_read[ports].any()

    def _may_be_in_fabric(self, line: LogLine, found: Location | None) -> bool:
        if line.origin is Origin.KERNEL:  # A container's interface has no PCI address.
            return bool(line.at.pci) and (bool(found) or not self._has_nameless)
        # A manager's name for a node need not be that of the collector that reads it.
        return line.origin is Origin.SWITCH or bool(found) or not self._reads_infiniband

    @cached_property
    def _has_nameless(self) -> bool:
        return any(node.nameless for node in self._wiring.nodes)

    @cached_property
    def _reads_infiniband(self) -> bool:
        return bool(self._is_read[self._book.lids > 0].any())


def _pcie_port(node: str, line: LogLine) -> Port:
    """Stand for a card that no source knows by its PCI address."""
    return Port(node, f"{_card(line) or 'unknown card'}/pcie", type=PortType.PCIE)


def _card(line: LogLine) -> str:
    """Drop the function from the PCI address, since each of a card's logs the same fault."""
    return (line.at.pci or "").partition(".")[0]
