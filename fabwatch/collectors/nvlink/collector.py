"""Collects NVLink and GPU PCIe links from nvidia-smi, and adapter PCIe links from sysfs."""

from collections.abc import Iterator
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
from fabwatch.collectors.nvlink.smi import Answers, Smi
from fabwatch.formats import pcie
from fabwatch.formats.nvidia.nvlink import add_expectations, add_inactive
from fabwatch.formats.nvidia.query import Gpu, pcie_port
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.settings import ConfigPath
from fabwatch.model.source_health import Exclusion, SourceHealth
from fabwatch.model.topology import Details, Node, Port, PortType, Role, Topology
from fabwatch.util.errors import ParseError, SourceError
from fabwatch.util.hostnames import matches_any
from fabwatch.util.tasks import DaemonThreadExecutor
from fabwatch.util.units import HOUR, list_some

_MATRIX_EVERY = HOUR


class NvlinkSettings(CollectorSettings):
    type: Literal["nvlink"] = "nvlink"  # This host's NVLinks and PCIe links.
    root: ConfigPath = sysfs.ROOT  # The sysfs folder that lists the adapters.
    host: str | None = None  # This host's name. The default is its short name.
    # Names or patterns of GPUs (`gpu7`) and RDMA devices to leave out.
    exclude: tuple[str, ...] = ()

    def build(self, name: str, context: CollectorContext) -> Collector:
        return NvlinkCollector(name, self, context)


class NvlinkCollector(Collector):
    def __init__(self, name: str, settings: NvlinkSettings, context: CollectorContext) -> None:
        self.source = SourceInfo(name)
        self._settings, self._clock = settings, context.clock
        self._host = settings.host or sysfs.this_host()
        self._topology = Topology((Node(self._host, Role.HOST),), ())
        self._smi = Smi(self._host, lambda index: matches_any(settings.exclude, f"gpu{index}"))
        self.exclusion = Exclusion.on_host(self._host, settings.exclude)
        self._reader = DaemonThreadExecutor()
        self._served: dict[str, str | None] = {}
        self._matrix_timer = Periodic(context.clock, _MATRIX_EVERY)
        # By GPU:
        self._answering: set[int] = set()
        self._links_seen: dict[int, set[int]] = {}

    async def collect(self) -> Batch:
        answers = await self._smi.read()
        time = self._clock()
        self._answering = {index for index, gpu in answers.gpus.items() if not gpu.is_lost}
        if answers.errors and not answers.gpus and not answers.lost:
            raise SourceError(f"nvidia-smi read no GPU: {answers.errors[0]}")
        await self._refresh_matrix()
        rows = list(self._nvlink_rows(answers))
        gpus = answers.gpus
        try:
            gpus, adapters = await self._reader.call(lambda: self._read_sysfs(answers.gpus))
            rows += adapters
        except SourceError as error:
            answers.errors.append(f"sysfs: {error}")
        rows += [gpu.row(self._host, index) for index, gpu in gpus.items()]
        rows += [Row(pcie_port(self._host, index), gauges={"up": 0}) for index in answers.lost]
        if not rows:
            raise SourceError("every GPU is excluded, and there is no adapter to watch")
        fabric = [
            f"gpu{index}: {x.fabric_problem}" for index, x in gpus.items() if x.fabric_problem
        ]
        self.note = list_some(answers.errors + fabric, 3, "; ") or None
        return Batch.from_rows(self.source, time, rows, self._topology)

    def describe(self, health: SourceHealth) -> SourceHealth:
        targets = len(self._smi.expected)
        failing = len(self._smi.expected - self._answering)
        return replace(
            super().describe(health), targets=targets or None, failing=failing if targets else None
        )

    def _nvlink_rows(self, answers: Answers) -> Iterator[Row]:
        add_expectations(answers.links, self._host)
        for index, gpu in answers.links.items():
            seen = self._links_seen.setdefault(index, set())
            seen.update(gpu.links)
            if gpu.has_state:
                add_inactive(gpu, self._host, index, seen)
            has_mig = index in answers.gpus and answers.gpus[index].has_mig
            for _, row in sorted(gpu.links.items()):
                if "up" in row.gauges:
                    row.gauges["enabled"] = float(row.gauges["up"] or not has_mig)
                yield row

    async def _refresh_matrix(self) -> None:
        # `nvidia-smi topo` opens every device, including those that are excluded.
        if self._matrix_timer.is_due() and not self._settings.exclude:
            self._matrix_timer.restart()
            with suppress(SourceError, ParseError):
                self._served = await self._smi.served_gpus()

    def _read_sysfs(self, gpus: dict[int, Gpu]) -> tuple[dict[int, Gpu], list[Row]]:
        root, rows = self._settings.root, []
        for name, device in _adapters(root, self._settings.exclude):
            files, slot = (
                read_files(device, pcie.FILES),
                read_files(device.parent, pcie.LIMIT_FILES),
            )
            port = Port(self._host, f"{name}/pcie", type=PortType.PCIE)
            row = pcie.parse_device(port, files, slot)
            row.details = Details(gpu=self._served.get(name))
            if row.gauges:
                rows.append(row)
        devices = root.parent.parent / "bus/pci/devices"
        return {index: _within_slot(gpu, devices) for index, gpu in gpus.items()}, rows


def _adapters(root: Path, exclude: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    """List one device for each PCIe link, skipping a card's other and virtual functions."""
    cards = set()
    for folder in sorted(root.glob("*")):
        if not matches_any(exclude, folder.name):
            device = (folder / "device").resolve()
            if (card := device.with_suffix("")) not in cards and not any(device.glob("physfn")):
                cards.add(card)
                yield folder.name, device


def _within_slot(gpu: Gpu, devices: Path) -> Gpu:
    """Limit a GPU's maximum PCIe width to its slot's, which nvidia-smi may ignore."""
    slot = read_files((devices / gpu.address).resolve().parent, ("max_link_width",))
    lanes = pcie.width(slot.get("max_link_width", ""))
    if lanes and gpu.max_lanes and (gpu.lanes or 0) <= lanes < gpu.max_lanes:
        return gpu._replace(max_lanes=lanes)
    return gpu
