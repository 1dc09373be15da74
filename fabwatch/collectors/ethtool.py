"""This host's Ethernet ports, from `ethtool -S` and their state in sysfs."""

import asyncio
from pathlib import Path
from typing import Literal

from fabwatch.collectors import commands
from fabwatch.collectors.base import Collector, CollectorSettings, Surroundings, matches, read_files
from fabwatch.collectors.sysfs import this_host
from fabwatch.collectors.threads import BlockingReader
from fabwatch.formats.ethtool import STATE_FILES, parse_interface, parse_statistics
from fabwatch.model.batch import Batch, Source
from fabwatch.model.errors import SourceError
from fabwatch.model.settings import ConfigPath
from fabwatch.model.topology import Node, Port, Role, Topology, adapter_port_name

ROOT = Path("/sys/class/net")
_RANK = 0  # It reads the physical port, where sysfs sees only RDMA traffic.
_ETHERNET = "1"
_AT_ONCE = 4
_SECONDS = 10


class EthtoolSettings(CollectorSettings):
    type: Literal["ethtool"] = "ethtool"
    root: ConfigPath = ROOT
    host: str | None = None
    interfaces: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def build(self, name: str, surroundings: Surroundings) -> Collector:
        return EthtoolCollector(name, self, surroundings)


class EthtoolCollector(Collector):
    def __init__(self, name: str, settings: EthtoolSettings, surroundings: Surroundings) -> None:
        self.source = Source(name, _RANK)
        self._settings, self._clock = settings, surroundings.clock
        self._host = settings.host or this_host()
        self._topology = Topology((Node(self._host, Role.HOST),), ())
        self._reader = BlockingReader()
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._has_statistics: set[str] = set()

    async def collect(self) -> Batch:
        tool = commands.find_tool("ethtool", "ethtool")
        interfaces = await self._reader.call(self._read_states)
        if not interfaces:
            raise SourceError(f"{self._settings.root} holds no Ethernet interface to watch")
        read = await asyncio.gather(*(self._statistics(tool, name) for name in interfaces))
        rows = []
        for (name, (port, files)), statistics in zip(interfaces.items(), read, strict=True):
            if statistics:
                self._has_statistics.add(name)
            elif name in self._has_statistics:
                # The kernel's count is another number than the driver's: it must not stand in.
                files.pop("carrier_down_count", None)
            rows.append(parse_interface(port, statistics, files))
        return Batch.from_rows(self.source, self._clock(), rows, self._topology)

    async def _statistics(self, tool: str, interface: str) -> dict[str, int]:
        async with self._slots:
            try:
                output = await commands.run(tool, "-S", interface, seconds=_SECONDS)
            except SourceError:
                return {}
        return parse_statistics(output.stdout)

    def _read_states(self) -> dict[str, tuple[Port, dict[str, str]]]:
        settings = self._settings
        folders = find_interfaces(settings.root, settings.interfaces, settings.exclude)
        return {
            folder.name: (Port(self._host, _port_name(folder)), read_files(folder, STATE_FILES))
            for folder in folders
        }


def find_interfaces(
    root: Path, patterns: tuple[str, ...] = (), exclude: tuple[str, ...] = ()
) -> list[Path]:
    """Those named, else the physical ones, else whatever a container or a namespace has."""
    folders = [folder for folder in sorted(root.glob("*")) if not matches(folder.name, exclude)]
    if patterns:
        return [folder for folder in folders if matches(folder.name, patterns)]
    folders = [x for x in folders if read_files(x, ("type",)).get("type", "").strip() == _ETHERNET]
    physical = [
        x for x in folders if (x / "device").exists() and not (x / "device/physfn").exists()
    ]
    return physical or folders


def _port_name(folder: Path) -> str:
    """The RDMA device, which is what sysfs and the cabling plan call the port."""
    devices = list(folder.glob("device/infiniband/*"))
    index = read_files(folder, ("dev_port",)).get("dev_port", "0").strip()
    siblings = len(list(folder.glob("device/net/*")))
    if (
        len(devices) != 1
        or not index.isdecimal()
        or siblings > len(list(devices[0].glob("ports/*")))
    ):
        return folder.name
    return adapter_port_name(devices[0].name, int(index) + 1 if siblings > 1 else 1)
