"""Collects GPUs' links from nvidia-smi or amd-smi, and adapters' PCIe links from sysfs."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from fabwatch.collectors import sysfs
from fabwatch.collectors.base import (
    Collector,
    CollectorContext,
    CollectorSettings,
    Periodic,
    read_files,
)
from fabwatch.collectors.nvlink import amd, smi
from fabwatch.collectors.nvlink.nvidia import NvidiaGpus
from fabwatch.collectors.nvlink.reading import Reading
from fabwatch.formats import pcie
from fabwatch.formats.gpus import add_inactive
from fabwatch.model.address_table import host_addresses
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.settings import ConfigPath
from fabwatch.model.source_health import Exclusion, SourceHealth
from fabwatch.model.topology import Details, Node, Port, PortType, Role, Topology
from fabwatch.util.errors import SetupError, SourceError
from fabwatch.util.hostnames import matches_any
from fabwatch.util.tasks import DaemonThreadExecutor
from fabwatch.util.units import HOUR, list_some

_MATRIX_EVERY = HOUR


class NvlinkSettings(CollectorSettings):
    type: Literal["nvlink"] = "nvlink"  # This host's NVLink, xGMI and PCIe links.
    root: ConfigPath = sysfs.ROOT  # The sysfs folder that lists the adapters.
    host: str | None = None  # This host's name. The default is its short name.
    # Names or patterns of GPUs (`gpu7`) and RDMA devices to leave out.
    exclude: tuple[str, ...] = ()

    def build(self, name: str, context: CollectorContext) -> Collector:
        return NvlinkCollector(name, self, context)


async def find_gpus() -> tuple[int, str]:
    """Count this host's GPUs, and name the sort of link between them."""
    if count := await smi.count_gpus():
        return count, "NVLink"
    return await amd.count_gpus(), "xGMI"


class NvlinkCollector(Collector):
    def __init__(self, name: str, settings: NvlinkSettings, context: CollectorContext) -> None:
        self.source = SourceInfo(name)
        self._settings, self._clock = settings, context.clock
        self._host = settings.host or sysfs.this_host()
        self._topology = Topology((Node(self._host, Role.HOST),), ())
        self.exclusion = Exclusion.on_host(self._host, settings.exclude)
        self._reader = DaemonThreadExecutor()
        self._gpus: NvidiaGpus | amd.AmdGpus | None = None
        # By GPU:
        self._answering: set[int] = set()
        self._links_seen: dict[int, set[int]] = {}

    async def collect(self) -> Batch:
        if not self._gpus or not self._gpus.expected:  # A driver may load after fabwatch starts.
            self._gpus = await self._choose_tool()
        try:
            reading = await self._gpus.read()
        except SourceError:
            self._answering = set()
            raise
        time, self._answering = self._clock(), reading.answering
        rows = list(self._link_rows(reading))
        try:
            rows += await self._reader.call(lambda: self._read_adapters(reading.served))
        except SourceError as error:
            reading.problems.append(f"sysfs: {error}")
        if not (rows := rows + reading.rows):
            raise SourceError("every GPU is excluded, and there is no adapter to watch")
        by_name = {f"gpu{index}": x for index, x in reading.addresses.items()}
        for row in rows:
            row.addresses = by_name.get(row.port.port.partition("/")[0], row.addresses)
        self.note = list_some(reading.problems, 3, "; ") or None
        return Batch.from_rows(self.source, time, rows, self._topology)

    def describe(self, health: SourceHealth) -> SourceHealth:
        expected = self._gpus.expected if self._gpus else set()
        failing = len(expected - self._answering) if expected else None
        return replace(super().describe(health), targets=len(expected) or None, failing=failing)

    async def _choose_tool(self) -> NvidiaGpus | amd.AmdGpus:
        exclude = self._settings.exclude

        def is_excluded(index: int) -> bool:
            return matches_any(exclude, f"gpu{index}")

        with suppress(SetupError):
            if amd.tool() and not await smi.count_gpus():
                return amd.AmdGpus(self._host, is_excluded)
        try:
            smi.tool()
        except SetupError as error:
            raise SetupError(f"{error}. AMD GPUs need amd-smi instead") from None
        # `nvidia-smi topo` opens every device, including those that are excluded.
        matrix_timer = None if exclude else Periodic(self._clock, _MATRIX_EVERY)
        devices = self._settings.root.parent.parent / "bus/pci/devices"
        return NvidiaGpus(self._host, is_excluded, devices, matrix_timer)

    def _link_rows(self, reading: Reading) -> Iterator[Row]:
        for index, gpu in reading.links.items():
            seen = self._links_seen.setdefault(index, set())
            seen.update(link for link, row in gpu.links.items() if "up" in row.gauges)
            if gpu.has_state:
                add_inactive(gpu, self._host, index, seen)
            for _, row in sorted(gpu.links.items()):
                if "up" in row.gauges:
                    row.gauges["enabled"] = float(row.gauges["up"] or not gpu.is_off)
                row.details = Details(rack=reading.rack)
                yield row

    def _read_adapters(self, served: Mapping[str, str | None]) -> list[Row]:
        rows = []
        for name, device in _adapters(self._settings.root, self._settings.exclude):
            files, slot = (
                read_files(device, pcie.FILES),
                read_files(device.parent, pcie.LIMIT_FILES),
            )
            port = Port(self._host, f"{name}/pcie", type=PortType.PCIE)
            row = pcie.parse_device(port, files, slot)
            row.details = Details(gpu=served.get(name))
            row.addresses = host_addresses(device.name, bridge=device.parent.name)
            if row.gauges:
                rows.append(row)
        return rows


def _adapters(root: Path, exclude: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    """List one device for each PCIe link, skipping a card's other and virtual functions."""
    cards = set()
    for folder in sorted(root.glob("*")):
        if not matches_any(exclude, folder.name):
            device = (folder / "device").resolve()
            if (card := device.with_suffix("")) not in cards and not any(device.glob("physfn")):
                cards.add(card)
                yield folder.name, device
