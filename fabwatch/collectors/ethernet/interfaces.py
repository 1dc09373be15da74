"""Finds this host's Ethernet ports in `/sys/class/net`, and names each after its adapter."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from fabwatch.collectors.base import read_files
from fabwatch.collectors.sysfs import bond_legs, driver_name, is_virtual, pci_address
from fabwatch.formats.ethernet.ethtool import STATE_FILES, is_representor
from fabwatch.formats.infiniband.sysfs import NETDEV
from fabwatch.model.drivers import RDMA, RDMA_ADDED, rdma_count
from fabwatch.model.source_health import Exclusion
from fabwatch.model.topology import Port, PortType, adapter_port_name
from fabwatch.util.hostnames import matches_any

_ETHERNET = "1"
_RDMA_FILES = tuple({x for value in RDMA for x in (*RDMA[value], *RDMA_ADDED.get(value, ()))})


class Interface(NamedTuple):
    port: Port
    state: dict[str, str]
    rdma_counters: dict[str, int]  # By value. `ethtool -S` does not show these.
    driver: str = ""
    pci: str = ""
    is_slingshot: bool = False  # Its link repeats what FEC cannot correct.


class _AdapterPort(NamedTuple):
    device: Path
    number: int

    @property
    def name(self) -> str:
        return adapter_port_name(self.device.name, self.number)


class InterfaceFinder:
    def __init__(
        self, root: Path, host: str, patterns: tuple[str, ...], exclude: tuple[str, ...]
    ) -> None:
        self._root, self._host, self._patterns, self._exclude = root, host, patterns, exclude
        # By interface. It is remembered, since a port's GID table can be empty while it is down.
        self._listed_by: dict[str, _AdapterPort] = {}
        self._unmapped: set[str] = set()  # Physical interfaces reported under their own names.
        self.exclusion = Exclusion.on_host(host, exclude)

    def read(self) -> dict[str, Interface]:
        folders = find_interfaces(self._root, self._patterns, self._exclude)
        self._read_gid_tables(folders)
        found = {x: self._adapter_port(x) for x in folders}
        claims = Counter(port.name for port in found.values() if port)
        # Two interfaces must not share a port name, or one would hide the other's faults.
        interfaces = {
            x.name: _read_interface(
                self._host, x, port if port and claims[port.name] == 1 else None
            )
            for x, port in found.items()
        }
        self._update_exclusion(interfaces)
        return interfaces

    def _read_gid_tables(self, folders: list[Path]) -> None:
        """Learn the interface of each port of a multi-port device, on any PCI function."""
        known = {name: x for name, x in self._listed_by.items() if x.device.exists()}
        for device in {x.name: x for folder in folders for x in _adapters(folder)}.values():
            ports = [x for x in device.glob("ports/*") if x.name.isdecimal()]
            for port in ports if len(ports) > 1 else ():
                if name := read_files(port, (NETDEV,)).get(NETDEV, "").strip():
                    known[name] = _AdapterPort(device, int(port.name))
        self._listed_by = known

    def _adapter_port(self, folder: Path) -> _AdapterPort | None:
        if _is_representor(folder):
            return None
        if listed := self._listed_by.get(folder.name):
            return listed
        if len(devices := _adapters(folder)) != 1:
            return None
        device = devices[0]
        # A bond's RDMA device sits under its first leg, but stands for all of them.
        if "bond" in device.name or bond_legs(folder):
            return None
        siblings = [
            x for x in folder.glob("device/net/*") if not _is_representor(self._root / x.name)
        ]
        if len(siblings) <= 1:
            return _AdapterPort(device, 1)
        index = read_files(folder, ("dev_port",)).get("dev_port", "0").strip()
        fits = index.isdecimal() and len(siblings) <= len(list(device.glob("ports/*")))
        return _AdapterPort(device, int(index) + 1) if fits else None

    def _update_exclusion(self, interfaces: dict[str, Interface]) -> None:
        """Exclude ports that are filtered out or renamed, so they are not reported as missing."""
        read = {each.port.port for each in interfaces.values()}
        folders = [x for x in self._root.glob("*") if _is_physical(x)]
        self._unmapped |= read & {folder.name for folder in folders}
        names = self._unmapped & interfaces.keys()
        for folder in folders if self._exclude or self._patterns else ():
            if folder.name not in interfaces:
                names |= {folder.name, *(device.name for device in _adapters(folder))}
        names -= {name.partition("/")[0] for name in read}
        self.exclusion = Exclusion.on_host(self._host, (*self._exclude, *sorted(names)))


def find_interfaces(
    root: Path, patterns: tuple[str, ...] = (), exclude: tuple[str, ...] = ()
) -> list[Path]:
    """Find the interfaces that match the patterns, else the physical ones, else all."""
    folders = [
        folder
        for folder in sorted(root.glob("*"))
        if not matches_any(exclude, folder.name)
        and not any(matches_any(exclude, device.name) for device in _adapters(folder))
    ]
    if patterns:
        return [folder for folder in folders if matches_any(patterns, folder.name)]
    folders = [x for x in folders if read_files(x, ("type",)).get("type", "").strip() == _ETHERNET]
    return [x for x in folders if _is_physical(x) and not _is_representor(x)] or folders


def _is_physical(folder: Path) -> bool:
    return (folder / "device").exists() and not is_virtual(folder)


def _is_representor(folder: Path) -> bool:
    return is_representor(read_files(folder, ("phys_port_name",)))


def _adapters(folder: Path) -> list[Path]:
    """List the RDMA or Slingshot devices of an interface's PCI function."""
    return [*folder.glob("device/infiniband/*"), *folder.glob("device/cxi/*")]


def _read_interface(host: str, folder: Path, adapter: _AdapterPort | None) -> Interface:
    """Read an interface. It is named after its adapter, as in sysfs and the cabling plan."""
    state, driver = read_files(folder, STATE_FILES), driver_name(folder)
    pci = pci_address(folder)
    if not adapter:
        port_type = PortType.ADAPTER if _is_physical(folder) else PortType.NETWORK
        return Interface(Port(host, folder.name, type=port_type), state, {}, driver, pci)
    texts = read_files(adapter.device / f"ports/{adapter.number}/hw_counters", _RDMA_FILES)
    counts = {name: int(text) for name, text in texts.items() if text.strip().isdecimal()}
    counters = {x: count for x in RDMA if (count := rdma_count(x, counts)) is not None}
    port = Port(host, adapter.name, type=PortType.ADAPTER)
    return Interface(port, state, counters, driver, pci, adapter.device.parent.name == "cxi")
