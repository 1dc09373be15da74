"""Collects this host's InfiniBand and RoCE ports from sysfs."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from fabwatch.collectors.base import Collector, CollectorContext, CollectorSettings, read_files
from fabwatch.formats.infiniband.sysfs import COUNTER_FILES, STATE_FILES, parse_guid, parse_port
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.settings import ConfigPath
from fabwatch.model.source_health import Exclusion
from fabwatch.model.topology import Node, Port, PortType, Role, Topology, adapter_port_name
from fabwatch.util.errors import SetupError, SourceError
from fabwatch.util.hostnames import matches_any, short_host
from fabwatch.util.tasks import DaemonThreadExecutor

ROOT = Path("/sys/class/infiniband")
_RANK = 2  # Its error counters are narrow, and on RoCE it sees only RDMA traffic.


class SysfsSettings(CollectorSettings):
    type: Literal["sysfs"] = "sysfs"  # This host's InfiniBand and RoCE ports.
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
        self._reader = DaemonThreadExecutor()
        self._virtual: set[str] = set()

    async def collect(self) -> Batch:
        root, exclude = self._settings.root, self._settings.exclude
        rows = await self._reader.call(lambda: read_ports(root, self._host, exclude))
        # Virtual functions come and go with their pods, so they are read but raise no incident.
        self._virtual |= await self._reader.call(lambda: _virtual_functions(root))
        self.exclusion = Exclusion.on_host(self._host, (*exclude, *sorted(self._virtual)))
        return Batch.from_rows(self.source, self._clock(), rows, self._topology)


def _virtual_functions(root: Path) -> set[str]:
    """List the virtual functions. In a virtual machine, which has nothing else, list none."""
    virtual = {link.parent.parent.name for link in root.glob("*/device/physfn")}
    return virtual if len(virtual) < len(list(root.glob("*"))) else set()


def this_host() -> str:
    return short_host(socket.gethostname())


def port_folders(root: Path, exclude: tuple[str, ...] = ()) -> Iterator[tuple[str, int, Path]]:
    """Yield each port's device, number and folder."""
    for device in sorted(os.listdir(root)):  # noqa: PTH208
        if not matches_any(exclude, device):
            try:
                numbers = os.listdir(root / device / "ports")  # noqa: PTH208
            except OSError:
                continue
            for number in sorted(filter(str.isdecimal, numbers), key=int):
                yield device, int(number), root / device / "ports" / number


def find_ports(root: Path, host: str, exclude: tuple[str, ...] = ()) -> dict[Port, Path]:
    """Map each port to its folder."""
    try:
        folders = list(port_folders(root, exclude))
    except PermissionError:
        raise SetupError(f"no permission to read {root}") from None
    except OSError as error:
        raise SourceError(f"{root}: {error.strerror}; is the RDMA driver loaded?") from None
    ports = {}
    for device, number, folder in folders:
        guid = parse_guid(read_files(root / device, ("node_guid",)).get("node_guid", ""))
        name = adapter_port_name(device, number)
        ports[Port(host, name, guid, number if guid else None, type=PortType.ADAPTER)] = folder
    # Cloned or virtual devices can share a GUID, and are still different ports.
    if len({port.identity for port in ports}) < len(ports):
        return {port._replace(guid=None, number=None): folder for port, folder in ports.items()}
    return ports


def read_ports(root: Path, host: str, exclude: tuple[str, ...] = ()) -> list[Row]:
    rows = [
        parse_port(port, read_files(folder, STATE_FILES + COUNTER_FILES))
        for port, folder in find_ports(root, host, exclude).items()
    ]
    if not any(row.counters or row.gauges for row in rows):
        raise SourceError(f"{root} holds no port that can be read")
    return rows
