"""This host's InfiniBand and RoCE ports, from sysfs."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from fabwatch.collectors.base import Collector, CollectorSettings, Surroundings, matches, read_files
from fabwatch.collectors.threads import BlockingReader
from fabwatch.formats.ib_names import short_host
from fabwatch.formats.sysfs import COUNTER_FILES, STATE_FILES, parse_guid, parse_port
from fabwatch.model.batch import Batch, Row, Source
from fabwatch.model.errors import SetupError, SourceError
from fabwatch.model.settings import ConfigPath
from fabwatch.model.topology import Node, Port, Role, Topology, adapter_port_name

ROOT = Path("/sys/class/infiniband")
_RANK = 2  # Its error counters are narrow, and on RoCE it sees only RDMA traffic.


class SysfsSettings(CollectorSettings):
    type: Literal["sysfs"] = "sysfs"
    root: ConfigPath = ROOT
    host: str | None = None
    exclude: tuple[str, ...] = ()

    def build(self, name: str, surroundings: Surroundings) -> Collector:
        return SysfsCollector(name, self, surroundings)


class SysfsCollector(Collector):
    def __init__(self, name: str, settings: SysfsSettings, surroundings: Surroundings) -> None:
        self.source = Source(name, _RANK)
        self._settings, self._clock = settings, surroundings.clock
        self._host = settings.host or this_host()
        self._topology = Topology((Node(self._host, Role.HOST),), ())
        self._reader = BlockingReader()

    async def collect(self) -> Batch:
        root, exclude = self._settings.root, self._settings.exclude
        rows = await self._reader.call(lambda: read_ports(root, self._host, exclude))
        return Batch.from_rows(self.source, self._clock(), rows, self._topology)


def this_host() -> str:
    return short_host(socket.gethostname())


def port_folders(root: Path, exclude: tuple[str, ...] = ()) -> Iterator[tuple[str, int, Path]]:
    """Each port's device, number and folder."""
    for device in sorted(os.listdir(root)):  # noqa: PTH208
        if not matches(device, exclude):
            try:
                numbers = os.listdir(root / device / "ports")  # noqa: PTH208
            except OSError:
                continue
            for number in sorted(filter(str.isdecimal, numbers), key=int):
                yield device, int(number), root / device / "ports" / number


def read_ports(root: Path, host: str, exclude: tuple[str, ...] = ()) -> list[Row]:
    try:
        folders = list(port_folders(root, exclude))
    except PermissionError:
        raise SetupError(f"no permission to read {root}") from None
    except OSError as error:
        raise SourceError(f"{root}: {error.strerror}; is the RDMA driver loaded?") from None
    rows = []
    for device, number, folder in folders:
        guid = parse_guid(read_files(root / device, ("node_guid",)).get("node_guid", ""))
        port = Port(host, adapter_port_name(device, number), guid, number if guid else None)
        rows.append(parse_port(port, read_files(folder, STATE_FILES + COUNTER_FILES)))
    if not any(row.counters or row.gauges for row in rows):
        raise SourceError(f"{root} holds no port that can be read")
    # Cloned or virtual devices can share a GUID, and are still different ports.
    if len({row.port.identity for row in rows}) < len(rows):
        for row in rows:
            row.port = Port(row.port.node, row.port.port)
    return rows
