"""The output of tools that run on one machine: nvidia-smi, ethtool, lldpctl and SONiC's."""

import itertools
from collections.abc import Collection, Iterator

from fabwatch.formats.ethernet import ethtool, lldp, sonic, transcript
from fabwatch.formats.infiniband import sysfs
from fabwatch.formats.nvidia import nvlink, query
from fabwatch.formats.nvidia.nvlink import add_expectations, all_links_inactive
from fabwatch.formats.text import json_in
from fabwatch.model.batch import Batch, Row
from fabwatch.model.catalogue import CounterAlias
from fabwatch.model.topology import (
    Details,
    Node,
    Port,
    PortType,
    Role,
    adapter_port_name,
    port_from_name,
)
from fabwatch.offline.inspection.contents import HOST, SOURCE, SWITCH, Contents, InputFile, one_host


def read_nvlink(file: InputFile) -> Contents:
    text = file.text()
    gpus = nvlink.parse_nvlink(text, HOST)
    add_expectations(gpus, HOST)
    rows = [gpu.links[link] for gpu in gpus.values() for link in sorted(gpu.links)]
    contents = _with_lost("nvidia-smi-nvlink", rows, nvlink.lost_gpus(text), gpus)
    contents.warnings += [f"gpu{index} lists no link" for index, x in gpus.items() if not x.links]
    if all_links_inactive(gpus):
        contents.warnings.append("no GPU has an NVLink up, which is a fault unless MIG is on")
    if rows and not any(row.counters or row.gauges for row in rows):
        contents.warnings.append("fabwatch uses none of these values; save nvlink -s, -e or -gt d")
    return contents


def read_query(file: InputFile) -> Contents:
    text = file.text()
    attached, listed = query.parse_query(text)
    lost = nvlink.lost_gpus(text)
    gpus, warnings = dict(zip(_free_numbers(lost.values()), listed, strict=False)), []
    if attached != len(listed) + sum(number is not None for number in lost.values()):
        by_minor = {gpu.minor: gpu for gpu in listed if gpu.minor is not None}
        if len(by_minor) == len(listed) and by_minor.keys().isdisjoint(lost.values()):
            gpus = by_minor
        warnings.append(f"only {len(listed)} of {attached} GPUs are listed, so numbers are a guess")
    warnings += [f"gpu{index}: {x.fabric_problem}" for index, x in gpus.items() if x.fabric_problem]
    rows = [gpu.row(HOST, index) for index, gpu in gpus.items()]
    contents = _with_lost("nvidia-smi-query", rows, lost, gpus)
    contents.warnings += warnings
    return contents


def read_lost_gpus(file: InputFile) -> Contents | None:
    """Read the error that older drivers print in place of all output once a GPU is lost."""
    lost = nvlink.lost_gpus(file.head)
    return _with_lost("nvidia-smi-query", [], lost, ()) if lost else None


def _with_lost(
    format: str, rows: list[Row], lost: dict[str, int | None], listed: Collection[int]
) -> Contents:
    """Add a PCIe link that is down for each GPU that nvidia-smi could not reach."""
    free, down, warnings = _free_numbers([*listed, *lost.values()]), {}, []
    for address, number in lost.items():
        index = next(free) if number is None else number
        down[index] = Row(query.pcie_port(HOST, index), gauges={"up": 0})
        guess = f". Its address is {address}, and its number is a guess" if number is None else ""
        warnings.append(f"gpu{index}: {query.LOST_TEXT}{guess}")
    return one_host(format, HOST, [*rows, *down.values()], warnings)


def _free_numbers(taken: Collection[int | None]) -> Iterator[int]:
    return (index for index in itertools.count() if index not in taken)


def read_matrix(file: InputFile) -> Contents:
    served = query.served_gpus(query.parse_matrix(file.text()))
    rows = [
        Row(Port(HOST, name, type=PortType.ADAPTER), details=Details(gpu=gpu))
        for name, gpu in served.items()
    ]
    contents = one_host("nvidia-smi-topo", HOST, rows)
    if not any(served.values()):
        contents.warnings.append("no adapter is nearer to one GPU than to the others")
    return contents


def read_lldp(file: InputFile) -> Contents:
    warnings: list[str] = []
    if lldp.recognise(file.head):
        neighbours = lldp.parse_lldp(json_in(file.text()), warnings.append)
    else:
        neighbours = lldp.parse_plain_lldp(file.text(), warnings.append)
    topology = lldp.cabling(HOST, neighbours)
    if not (neighbours or warnings):
        warnings.append("no neighbours")
    return Contents("lldp", topology.nodes, topology.links, warnings=warnings)


def read_fec_json(file: InputFile) -> Contents:
    rows = []
    for name, counts in ethtool.parse_fec_json(json_in(file.text())).items():
        rows.append(Row(port_from_name(HOST, name)))
        for value, count in counts.items():
            rows[-1].count(CounterAlias(value), count)
    return one_host("ethtool-fec", HOST, rows)


def read_sonic(file: InputFile) -> Contents:
    rows = sonic.parse_sonic(file.text(), SWITCH, file.stem)
    return Contents("sonic", [Node(SWITCH, Role.SWITCH)], values=Batch.from_rows(SOURCE, 0, rows))


def read_rdma_dump(file: InputFile) -> Contents:
    ports = sysfs.parse_rdma_dump(file.text())
    rows = [
        sysfs.parse_port(Port(HOST, adapter_port_name(*x), type=PortType.ADAPTER), ports[x])
        for x in ports
    ]
    return one_host("rdma-counters", HOST, rows)


def read_ethtool(file: InputFile) -> Contents:
    kinds, rows, warnings = transcript.parse_transcript(file.text(), HOST, file.stem)
    return one_host(f"ethtool-{kinds[0]}" if len(kinds) == 1 else "ethtool", HOST, rows, warnings)
