"""Recognises a file or a sysfs folder, and says what it holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fabwatch.collectors import sysfs
from fabwatch.files import naming, read_bytes
from fabwatch.formats import ethtool, hosts_table, ibnetdiscover, jobs_table, topology_table, trace
from fabwatch.formats.ib_names import Namer
from fabwatch.formats.node_name_map import parse_node_name_map
from fabwatch.formats.table import NoHeaderError, Table, parse_table
from fabwatch.formats.text import decode
from fabwatch.model.batch import MISSING, Batch, Row, Source
from fabwatch.model.errors import InputError, ParseError, SourceError
from fabwatch.model.job import Job
from fabwatch.model.topology import Link, Node, Port, Role
from fabwatch.model.units import rounded

SUPPORTED = (
    "ibnetdiscover output, ethtool -S output, a copy of /sys/class/infiniband, a node name map,"
    " and trace, topology, jobs or hosts tables (CSV, TSV, JSON Lines or Parquet)"
)
_SOURCE = Source("file")
_LOOKED_AT = 1 << 20  # Bytes that are enough to recognise a format.


@dataclass(slots=True)
class Contents:
    format: str
    nodes: Sequence[Node] = ()
    links: Sequence[Link] = ()
    values: Batch | None = None
    jobs: Sequence[Job] = ()
    warnings: list[str] = field(default_factory=list)

    def to_json(self, wait_tick: float) -> dict[str, Any]:
        return {
            "format": self.format,
            "nodes": [{"name": node.name, "role": node.role} for node in self.nodes],
            "links": [link.to_json() for link in self.links],
            "ports": _ports(self.values, wait_tick) if self.values else [],
            "jobs": [{"job": x.name, "nodes": list(x.nodes), "gpus": x.gpus} for x in self.jobs],
            "warnings": self.warnings,
        }


def inspect(path: Path, now: float) -> Contents:
    if path.is_dir():
        return _sysfs(path)
    data = read_bytes(path)
    with naming(path):
        head = "" if data.startswith(b"PAR1") else decode(data[:_LOOKED_AT])
        if ibnetdiscover.recognise(head):
            return _ibnetdiscover(decode(data))
        if contents := _table(data, now):
            return contents
        if ethtool.recognise(head):
            statistics = ethtool.parse_statistics(decode(data))
            row = ethtool.parse_interface(Port("host", path.name.partition(".")[0]), statistics, {})
            return _host("ethtool-statistics", "host", [row])
        if names := _name_map(head):
            return Contents("node-name-map", [Node(name) for name in names.values()])
    raise InputError(f"{path}: not a format that fabwatch knows. It reads {SUPPORTED}")


def _name_map(text: str) -> dict[int, str]:
    try:
        return parse_node_name_map(text)
    except ParseError:
        return {}


def _sysfs(path: Path) -> Contents:
    roots = [path, path / "infiniband", path / "class/infiniband", path / "sys/class/infiniband"]
    for root in roots:
        try:
            host = sysfs.this_host() if root.resolve() == sysfs.ROOT else path.resolve().name
            return _host("sysfs", host, sysfs.read_ports(root, host))
        except SourceError:
            continue
    raise InputError(f"{path}: no DEVICE/ports/N folders in it. fabwatch reads {SUPPORTED}")


def _host(name: str, host: str, rows: list[Row]) -> Contents:
    return Contents(name, [Node(host, Role.HOST)], values=Batch.from_rows(_SOURCE, 0, rows))


def _ibnetdiscover(text: str) -> Contents:
    found = ibnetdiscover.parse_ibnetdiscover(text)
    topology, ports = Namer().name(found)
    rows = []
    for end, port in ports.items():
        _, lanes, speed = found.cables[end]
        rows.append(
            Row(port, {}, {"up": 1, "speed_gbps": speed or np.nan, "lanes": lanes or np.nan})
        )
    return Contents(
        "ibnetdiscover", topology.nodes, topology.links, Batch.from_rows(_SOURCE, 0, rows)
    )


def _table(data: bytes, now: float) -> Contents | None:
    readers: Sequence[tuple[Any, Callable[[Table], Contents]]] = (
        (trace, _trace),
        (topology_table, _topology),
        (jobs_table, lambda table: _jobs(table, now)),
        (hosts_table, _hosts),
    )
    for module, read in readers:
        try:
            table = parse_table(data, module.REQUIRED)
        except NoHeaderError:
            continue
        contents = read(table)
        if module is not trace:
            contents.warnings += table.left_out([*module.REQUIRED, *module.OPTIONAL])
        return contents
    return None


def _trace(table: Table) -> Contents:
    """Each port's latest values."""
    parsed = trace.parse_trace(table)
    counters, gauges = {}, {}
    for name, counter in parsed.counters.items():
        counters[name] = replace(counter, raw=np.full(len(parsed.ports), MISSING))
        counters[name].raw[parsed.port[parsed.known(name)]] = counter.raw[parsed.known(name)]
    for name, gauge in parsed.gauges.items():
        gauges[name] = np.full(len(parsed.ports), np.nan, np.float32)
        gauges[name][parsed.port[parsed.known(name)]] = gauge[parsed.known(name)]
    nodes = [Node(name) for name in dict.fromkeys(port.node for port in parsed.ports)]
    values = Batch(_SOURCE, parsed.ports, 0, counters, gauges)
    return Contents("trace", nodes, values=values, warnings=list(parsed.warnings))


def _topology(table: Table) -> Contents:
    topology = topology_table.parse_topology(table)
    return Contents("topology", topology.nodes, topology.links)


def _jobs(table: Table, now: float) -> Contents:
    jobs = jobs_table.parse_jobs(table)
    running = [job for job in jobs if job.runs_at(now)]
    left_out = len(jobs) - len(running)
    warnings = [f"left out the jobs that are not running now: {left_out}"] if left_out else []
    return Contents("jobs", jobs=running, warnings=warnings)


def _hosts(table: Table) -> Contents:
    hosts = {entry.host: entry.rack for entry in hosts_table.parse_hosts(table).values()}
    return Contents("hosts", [Node(name, Role.HOST, rack) for name, rack in hosts.items()])


def _ports(batch: Batch, wait_tick: float) -> list[dict[str, Any]]:
    ports: list[dict[str, Any]] = [
        port.to_json() | {"values": {}, "saturated": []} for port in batch.ports
    ]
    for name, counter in batch.with_derived(wait_tick).items():
        stuck = (counter.raw == counter.ceiling).tolist()
        for port, raw, is_stuck in zip(ports, counter.raw.tolist(), stuck, strict=True):
            if raw != int(MISSING):
                scaled = raw * counter.scale
                port["values"][name] = scaled if counter.scale >= 1 else round(scaled, 9)
                port["saturated"] += [name] if is_stuck else []
    for name, gauge in batch.gauges.items():
        for port, value in zip(ports, gauge.tolist(), strict=True):
            if math.isfinite(value):
                port["values"][name] = int(value) if value.is_integer() else rounded(value, 6)
    return ports
