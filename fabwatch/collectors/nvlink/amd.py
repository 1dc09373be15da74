"""Reads AMD GPUs' xGMI and PCIe links."""

import asyncio
import itertools
from collections.abc import Callable
from typing import TypeVar

from fabwatch.collectors import commands
from fabwatch.collectors.nvlink.reading import TIMEOUT, Reading
from fabwatch.formats.amd.metric import parse_metric, pcie_rows
from fabwatch.formats.amd.records import card, parse_list
from fabwatch.formats.amd.xgmi import disabled_links, has_link_up, parse_xgmi, xgmi_links
from fabwatch.formats.gpus import pcie_port
from fabwatch.model.address_table import host_addresses
from fabwatch.model.batch import Row
from fabwatch.util.errors import ParseError, SourceError

_Parsed = TypeVar("_Parsed")
# With no option, `metric` also reads the xGMI error status, which the driver clears when read.
_METRIC = "metric", "--pcie", "--usage"


def tool() -> str:
    return commands.find_tool("amd-smi", "amd-smi-lib")


async def count_gpus() -> int:
    try:
        return len(await _ask(parse_list, "list"))
    except SourceError:
        return 0


async def _ask(parse: Callable[[str], _Parsed], *arguments: str) -> _Parsed:
    output = await commands.run(tool(), *arguments, "--json", seconds=TIMEOUT)
    try:
        if parsed := await asyncio.to_thread(parse, output.stdout):
            return parsed
        reason = "no GPU is listed"
    except ParseError as error:
        reason = str(error)
    raise SourceError(f"amd-smi {arguments[0]}: {output.error_text if output.status else reason}")


class AmdGpus:
    def __init__(self, host: str, is_excluded: Callable[[int], bool]) -> None:
        self._host, self._is_excluded = host, is_excluded
        self._numbers: dict[str, int] = {}  # By card, as each GPU was first numbered.
        self._had_link_up = False

    @property
    def expected(self) -> set[int]:
        return {index for index in self._numbers.values() if not self._is_excluded(index)}

    async def read(self) -> Reading:
        listed = await _ask(parse_list, "list")
        for address, index in listed.items():
            free = (x for x in itertools.count(index) if x not in self._numbers.values())
            self._numbers.setdefault(address, next(free))
        # From the tool's numbers, which change when it drops a GPU or one is partitioned.
        first = {now: self._numbers[x] for x, now in listed.items()}
        wanted = {now: index for now, index in first.items() if not self._is_excluded(index)}
        addresses = {index: host_addresses(x) for x, index in self._numbers.items()}
        reading = Reading({}, [], set(), [], addresses=addresses)
        for index in sorted(self.expected - set(wanted.values())):
            reading.rows.append(Row(pcie_port(self._host, index), gauges={"up": 0}))
            reading.problems.append(f"gpu{index}: amd-smi does not list it")
        which = () if wanted == first else ("-g", *map(str, wanted))
        for read in (self._read_xgmi, self._read_pcie) if wanted else ():
            try:
                await read(reading, wanted, which)
            except SourceError as error:
                reading.problems.append(str(error))
        if wanted and not reading.rows and not reading.answering:
            raise SourceError(reading.problems[0] if reading.problems else "amd-smi read no GPU")
        return reading

    async def _read_xgmi(
        self, reading: Reading, wanted: dict[int, int], which: tuple[str, ...]
    ) -> None:
        listed = (await _ask(parse_xgmi, "xgmi", *which)).values()
        numbered = {self._numbers.get(card(gpu.address)): gpu for gpu in listed}
        gpus = {index: numbered[index] for index in wanted.values() if index in numbered}
        self._had_link_up |= has_link_up(gpus)
        found = xgmi_links(gpus, self._host, self._had_link_up)
        reading.problems.extend(disabled_links(found))
        linked = [index for index, gpu in found.gpus.items() if gpu.links]
        if has_link_up(gpus):  # Newer versions print N/A for a GPU whose links are all down.
            for index in found.unread:
                found.gpus[index].has_state = True
        reading.links.update(found.gpus)
        reading.rows.extend(found.totals)
        reading.answering.update(linked)
        reading.problems.extend(f"gpu{x}: amd-smi gives no xGMI states" for x in found.unread)
        if linked and not self._had_link_up:
            reading.problems.append("this amd-smi or driver gives no xGMI states")

    async def _read_pcie(
        self, reading: Reading, wanted: dict[int, int], which: tuple[str, ...]
    ) -> None:
        listed = await _ask(parse_metric, *_METRIC, *which)
        links = {wanted[now]: link for now, link in listed.items() if now in wanted}
        reading.rows.extend(pcie_rows(links, self._host))
        reading.answering.update(index for index, link in links.items() if link.lanes)
