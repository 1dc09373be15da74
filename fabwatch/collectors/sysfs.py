"""Collects this host's InfiniBand, RoCE, EFA and Slingshot ports from sysfs."""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Literal

from fabwatch.collectors.base import Collector, CollectorContext, CollectorSettings, read_files
from fabwatch.formats.ethernet import ethtool, slingshot
from fabwatch.formats.infiniband.host_ports import (
    SMI,
    HostPorts,
    host_ports,
    physical_numbers,
    unread_drivers,
)
from fabwatch.formats.infiniband.sysfs import (
    COUNTER_FILES,
    DEVICE_FILES,
    GID,
    LID_FILES,
    NETDEV,
    STATE_FILES,
    Device,
    is_infiniband,
    parse_guid,
)
from fabwatch.model.address_table import host_addresses
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.settings import ConfigPath
from fabwatch.model.source_health import Exclusion
from fabwatch.model.topology import Node, Port, PortType, Role, Topology
from fabwatch.util.errors import SetupError, SourceError
from fabwatch.util.hostnames import matches_any, short_host
from fabwatch.util.tasks import DaemonThreadExecutor

ROOT = Path("/sys/class/infiniband")
_RANK = 2  # Its error counters are narrow, and on RoCE it sees only RDMA traffic.
_INTERFACE_FILES = (*ethtool.STATE_FILES, "phys_port_name", "dev_port")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_GID_TABLE, _GID_BLOCK = 256, 8
_NVSWITCH_MARK = "SW_MNG"  # In the vital product data, as the field SMDL.


class SysfsSettings(CollectorSettings):
    type: Literal["sysfs"] = "sysfs"  # This host's InfiniBand, RoCE, EFA and Slingshot ports.
    root: ConfigPath = ROOT  # The sysfs folder that lists the devices.
    host: str | None = None  # This host's name. The default is its short name.
    exclude: tuple[str, ...] = ()  # Names or patterns of devices to leave unopened.

    def build(self, name: str, context: CollectorContext) -> Collector:
        return SysfsCollector(name, self, context)


class SysfsCollector(Collector):
    def __init__(self, name: str, settings: SysfsSettings, context: CollectorContext) -> None:
        self.source = SourceInfo(name, _RANK)
        self._settings, self._clock = settings, context.clock
        self._host = settings.host or this_host()
        self._topology = Topology((Node(self._host, Role.HOST),), ())
        self._thread = DaemonThreadExecutor()
        self._reader = SysfsReader(settings.root, self._host, settings.exclude)
        self._silenced: set[str] = set()

    async def collect(self) -> Batch:
        found = await self._thread.call(self._reader.read)
        # Virtual functions come and go with their pods, so they are read but raise no incident.
        self._silenced |= {*self._reader.smi_devices, *(x.port.port for x in found.other_rows)}
        self._silenced -= {row.port.port for row in found.rows}
        devices = (*self._settings.exclude, *sorted(self._silenced))
        self.exclusion = Exclusion.on_host(self._host, devices)
        self.note = "; ".join(found.warnings) or None
        rows = found.rows if self._is_only_sweep else found.rows + found.other_rows
        return Batch.from_rows(self.source, self._clock(), rows, self._topology)


class SysfsReader:
    """Reads the devices in one folder: `/sys/class/infiniband`, or a copy of it."""

    def __init__(self, root: Path, host: str, exclude: tuple[str, ...] = ()) -> None:
        self._root, self._host, self._exclude = root, host, exclude
        self._physical: set[str] = set()  # A port that is down may no longer name its interface.
        self._manages_nvswitch: dict[Path, bool] = {}  # That is slow to read, and never changes.
        self.smi_devices: list[str] = []

    def read(self, counters: bool = True) -> HostPorts:
        folders = self._folders()
        devices = [self._device(x, counters) for x in folders if not _is_slingshot(x)]
        self.smi_devices = [x.name for x in devices if SMI.fullmatch(x.name)]
        found = host_ports(self._host, devices, self._physical)
        for folder in filter(_is_slingshot, folders):
            self._add_slingshot(found, folder)
        if counters and not any(row.counters or row.gauges for row in found.rows):
            raise SourceError(f"{self._root} holds no port that can be read")
        self._physical |= {row.port.port for row in found.rows}
        listed = {x.name: [y.name for y in x.glob("ports/*/hw_counters/*")] for x in folders}
        drivers = {x.name: driver_name(x) for x in folders}
        found.warnings += unread_drivers(found.rows, listed, drivers) if counters else []
        return found

    def _folders(self) -> list[Path]:
        root = self._root
        beside = sorted(root.parent.glob("cxi/*")) if root.name == ROOT.name else []
        try:
            folders = [root / name for name in sorted(os.listdir(root))]  # noqa: PTH208
        except PermissionError:
            raise SetupError(f"no permission to read {root}") from None
        except OSError as error:
            if not beside:
                raise SourceError(f"{root}: {error.strerror}; is the RDMA driver loaded?") from None
            folders = []
        return [x for x in folders + beside if not self._is_excluded(x)]

    def _is_excluded(self, folder: Path) -> bool:
        """Whether `exclude` names a device, or the adapter whose planes it has."""
        parents = folder.glob("device/infiniband/*") if SMI.fullmatch(folder.name) else ()
        return any(matches_any(self._exclude, x.name) for x in (folder, *parents))

    def _device(self, folder: Path, counters: bool) -> Device:
        numbers = []
        with suppress(OSError):  # Not glob: the fabric simulator's sysfs can only be listed.
            numbers = sorted(map(int, filter(str.isdecimal, os.listdir(folder / "ports"))))  # noqa: PTH208
        function = Path(os.path.realpath(folder / "device"))
        device = Device(
            folder.name,
            read_files(folder, DEVICE_FILES),
            {x: read_files(folder / f"ports/{x}", ("link_layer", NETDEV, GID)) for x in numbers},
            pci_address(folder),
            is_virtual(folder),
        )
        if not all(map(is_infiniband, device.ports.values())):
            self._add_interfaces(device, folder)
        elif numbers and not device.is_virtual:
            if function not in self._manages_nvswitch:
                data = read_files(function, ("vpd",)).get("vpd", "")
                self._manages_nvswitch[function] = _NVSWITCH_MARK in data
            device.manages_nvswitch = self._manages_nvswitch[function]
        for path in folder.glob("device/net/*") if not device.interfaces else ():
            index = read_files(path, ("dev_port",)).get("dev_port", "").strip()
            device.ipoib[path.name] = int(index) + 1 if index.isdecimal() else 1
        # A device can have hundreds of representors, and each read is a command to its firmware.
        wanted = STATE_FILES + COUNTER_FILES * counters
        for number in physical_numbers(device, self._physical):
            files, port = device.ports[number], folder / f"ports/{number}"
            files |= read_files(port, wanted)
            files |= read_files(port, LID_FILES) if is_infiniband(files) else _read_gids(port)
        return device

    def _add_interfaces(self, device: Device, folder: Path) -> None:
        net = self._root.parent / "net"
        paths = {x.name: x for x in folder.glob("device/net/*")}
        # A port's interface may belong to another PCI function of the card.
        for name in {*paths, *(x.get(NETDEV, "").strip() for x in device.ports.values())} - {""}:
            if (net / name).exists() and not (net / name / "bonding").exists():
                paths[name] = net / name
        legs = {name: leg for x in paths.values() for name, leg in bond_legs(x).items()}
        device.bond_legs = tuple(legs)
        device.interfaces = {x: read_files(y, _INTERFACE_FILES) for x, y in (paths | legs).items()}

    def _add_slingshot(self, found: HostPorts, folder: Path) -> None:
        files = read_files(folder / "device", slingshot.FILES)
        interfaces = [read_files(x, ("carrier_down_count",)) for x in folder.glob("device/net/*")]
        port = Port(self._host, folder.name, type=PortType.ADAPTER)
        found.rows.append(slingshot.parse_port(port, files, interfaces[0] if interfaces else {}))
        names = (x.name for x in folder.glob("device/net/*"))
        found.rows[-1].addresses = host_addresses(pci_address(folder), names)
        found.taken_at = slingshot.taken_at(files) or found.taken_at


def this_host() -> str:
    return short_host(socket.gethostname())


def pci_address(folder: Path) -> str:
    """Return the PCI address of a device or an interface, or "" if it has none."""
    name = Path(os.path.realpath(folder / "device")).name
    return name if _PCI_ADDRESS.fullmatch(name) else ""


def is_virtual(folder: Path) -> bool:
    """Whether a device or an interface is a virtual function or a subfunction."""
    return any(os.path.lexists(folder / "device" / name) for name in ("physfn", "sfnum"))


def driver_name(folder: Path) -> str:
    link = folder / "device/driver"
    return link.readlink().name if link.is_symlink() else ""


def bond_legs(interface: Path) -> dict[str, Path]:
    """Return the legs of the bond that an interface is in, if they share one RDMA device."""
    bond = Path(os.path.realpath(interface / "master"))
    names = read_files(bond, ("bonding/slaves",)).get("bonding/slaves", "").split()
    legs = {x: y if (y := bond / f"lower_{x}").exists() else bond.parent / x for x in names}
    with_device = [leg for leg in legs.values() if any(leg.glob("device/infiniband/*"))]
    is_one_card = len(set(map(driver_name, legs.values()))) == 1
    return legs if is_one_card and len(legs) > len(with_device) == 1 else {}


def _read_gids(port: Path) -> dict[str, str]:
    """Read a RoCE port's GIDs. The kernel fills the table from the start, but may leave gaps."""
    gids: dict[str, str] = {}
    for first in range(0, _GID_TABLE, _GID_BLOCK):
        block = read_files(port, tuple(f"gids/{first + x}" for x in range(_GID_BLOCK)))
        if not (used := {path: text for path, text in block.items() if parse_guid(text)}):
            break
        gids |= used
    return gids


def _is_slingshot(folder: Path) -> bool:
    has_port = any((folder / "device" / name).is_dir() for name in ("telemetry", "port"))
    return has_port and not (folder / "ports").exists()


def find_ports(root: Path, host: str, exclude: tuple[str, ...] = ()) -> list[Port]:
    return [row.port for row in SysfsReader(root, host, exclude).read(counters=False).rows]
