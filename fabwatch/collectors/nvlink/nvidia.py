"""Reads NVIDIA GPUs' NVLinks, PCIe links and fabric health."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fabwatch.collectors.base import Periodic, read_files
from fabwatch.collectors.nvlink.reading import Reading
from fabwatch.collectors.nvlink.smi import Smi
from fabwatch.formats import pcie
from fabwatch.formats.gpus import pcie_port
from fabwatch.formats.nvidia.nvlink import add_expectations
from fabwatch.formats.nvidia.query import Gpu
from fabwatch.formats.nvidia.slots import within_slots
from fabwatch.model.address_table import host_addresses
from fabwatch.model.batch import Row
from fabwatch.util.errors import ParseError, SourceError
from fabwatch.util.tasks import DaemonThreadExecutor


class NvidiaGpus:
    def __init__(
        self,
        host: str,
        is_excluded: Callable[[int], bool],
        devices: Path,
        matrix_timer: Periodic | None,
    ) -> None:
        """Take sysfs's folder of PCI `devices`. With no timer, `topo -m` is never run."""
        self._host, self._devices, self._matrix_timer = host, devices, matrix_timer
        self._smi, self._reader = Smi(host, is_excluded), DaemonThreadExecutor()
        self._served: dict[str, str | None] = {}
        self._slots: dict[int, int | None] = {}
        self._bridges: dict[int, str] = {}

    @property
    def expected(self) -> set[int]:
        return self._smi.expected

    async def read(self) -> Reading:
        gpus, links, lost, problems = await self._smi.read()
        if problems and not gpus and not lost:
            raise SourceError(f"nvidia-smi read no GPU: {problems[0]}")
        if self._matrix_timer and self._matrix_timer.is_due():
            self._matrix_timer.restart()
            with suppress(SourceError, ParseError):
                self._served = await self._smi.served_gpus()
        try:
            self._slots = await self._reader.call(lambda: self._read_slots(gpus))
        except SourceError as error:
            problems.append(f"sysfs: {error}")
        problems += add_expectations(links, self._host)
        for index in links.keys() & gpus.keys():
            links[index].is_off = gpus[index].has_mig
        limited = within_slots(gpus, self._slots)
        rows = [gpu.row(self._host, index) for index, gpu in limited.items()]
        rows += [Row(pcie_port(self._host, index), gauges={"up": 0}) for index in lost]
        problems += [f"gpu{index}: {x.problem}" for index, x in gpus.items() if x.problem]
        answering = {index for index, gpu in gpus.items() if not gpu.is_lost}
        rack = next((gpu.rack for gpu in gpus.values() if gpu.rack), None)
        addresses = {
            index: host_addresses(gpu.address, bridge=self._bridges.get(index, ""))
            for index, gpu in gpus.items()
        }
        return Reading(links, rows, answering, problems, self._served, rack, addresses)

    def _read_slots(self, gpus: dict[int, Gpu]) -> dict[int, int | None]:
        slots = {index: (self._devices / x.address).resolve().parent for index, x in gpus.items()}
        self._bridges = {index: slot.name for index, slot in slots.items()}
        return {
            index: pcie.width(read_files(slot, ("max_link_width",)).get("max_link_width", ""))
            for index, slot in slots.items()
        }
