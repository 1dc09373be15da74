"""NVLink's and PCIe's formats."""

from fabwatch.formats.nvidia import matrix, nvlink, query
from fabwatch.formats.nvidia.siblings import add_expectations
from fabwatch.model.batch import Row
from fabwatch.model.topology import Details, Port
from fabwatch.offline.inspection.contents import HOST, Contents, File, Readers, one_host


def read_nvlink(file: File) -> Contents | None:
    if not nvlink.recognise(file.head):
        return None
    gpus = nvlink.parse_nvlink(file.text(), HOST)
    add_expectations(gpus, HOST)
    rows = [gpu.links[link] for gpu in gpus.values() for link in sorted(gpu.links)]
    contents = one_host("nvidia-smi-nvlink", HOST, rows)
    contents.warnings = [f"gpu{index} lists no link" for index, x in gpus.items() if not x.links]
    if rows and not any(row.counters or row.gauges for row in rows):
        contents.warnings.append("fabwatch uses none of these values; save nvlink -s, -e or -gt d")
    return contents


def read_query(file: File) -> Contents | None:
    if not query.recognise(file.head):
        return None
    attached, listed = query.parse_query(file.text())
    gpus, warnings = dict(enumerate(listed)), []
    if attached != len(listed):
        by_minor = {gpu.minor: gpu for gpu in listed if gpu.minor is not None}
        gpus = by_minor if len(by_minor) == len(listed) else gpus
        warnings.append(f"it lists {len(listed)} of {attached} GPUs, so their numbers are a guess")
    warnings += [f"gpu{index}: {x.fabric_trouble}" for index, x in gpus.items() if x.fabric_trouble]
    contents = one_host("nvidia-smi-query", HOST, [x.row(HOST, i) for i, x in gpus.items()])
    contents.warnings = warnings
    return contents


def read_matrix(file: File) -> Contents | None:
    if not matrix.recognise(file.head):
        return None
    served = matrix.served_gpus(matrix.parse_matrix(file.text()))
    rows = [Row(Port(HOST, name), details=Details(gpu=gpu)) for name, gpu in served.items()]
    contents = one_host("nvidia-smi-topo", HOST, rows)
    if not any(served.values()):
        contents.warnings.append("no adapter is nearer to one GPU than to the others")
    return contents


READERS: Readers = (
    ("nvidia-smi -q -x output", read_query),
    ("nvidia-smi nvlink -s, -e and -gt output", read_nvlink),
    ("nvidia-smi topo -m output", read_matrix),
)
