"""mlxlink's and UFM's formats."""

import numpy as np

from fabwatch.formats.excerpt import json_in
from fabwatch.formats.infiniband import mlxlink, mlxlink_values, ufm_fields
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.text import read_content
from fabwatch.model.batch import Batch, Row
from fabwatch.model.topology import Node, Port, Role, port_from_name
from fabwatch.offline.inspection.contents import HOST, SOURCE, Contents, InputFile
from fabwatch.util.errors import ParseError
from fabwatch.util.units import plural

_AVERAGES = "raw_ber and effective_ber are averages since the counters were last cleared"


def read_mlxlink(file: InputFile) -> Contents:
    output = mlxlink.parse_mlxlink(file.text())
    if not output.readings and not output.failures:
        raise ParseError("the tool's output is cut off before its first value", 1)
    warnings = [f"the tool failed: {failure}" for failure in output.failures]
    rows: dict[Port, Row] = {}  # If a port is read several times, the last reading wins.
    nodes = {}
    for index, reading in enumerate(output.readings, 1):
        if bus := mlxlink_values.describe_pcie(reading.fields):
            warnings.append(f"left out the adapter's PCIe link, which is not a network port: {bus}")
            continue
        if reading.device and "lid-" in reading.device:
            node, name = Node(reading.device), reading.port or "1"
        else:
            unnamed = file.stem + f"-{index}" * (len(output.readings) > 1)
            name = "/".join(filter(None, (reading.device or unnamed, reading.port)))
            node = Node(HOST, Role.HOST)
        nodes[node.name], port = node, port_from_name(node.name, name)
        rows[port] = mlxlink_values.parse_port(port, reading.fields)
    values = Batch.from_rows(SOURCE, 0, list(rows.values()))
    return Contents(
        "mlxlink", list(nodes.values()), values=values, warnings=warnings + _caveat(values)
    )


def read_ufm(file: InputFile) -> Contents | None:
    is_forwarded = ufm_fields.is_forwarded(file.head)
    if not is_forwarded and not ufm_fields.find_header(file.head):
        return None
    from fabwatch.formats.infiniband import ufm, ufm_fabric  # Slow to import.

    if is_forwarded:
        telemetry = ufm.parse_forwarded(json_in(file.text()))
    else:
        telemetry = ufm.parse_csv(read_content(file.data))
    values = ufm_fabric.UfmFabric(Namer()).batch(SOURCE, telemetry)
    assert values.topology
    broken = [f"left out {plural(telemetry.skipped, 'broken row')}"] if telemetry.skipped else []
    return Contents(
        "ufm-telemetry",
        values.topology.nodes,
        values.topology.links,
        values,
        warnings=broken + _caveat(values),
        taken_at=float(np.max(values.time)),
    )


def _caveat(values: Batch) -> list[str]:
    return [_AVERAGES] if values.gauges.keys() & {"raw_ber", "effective_ber"} else []
