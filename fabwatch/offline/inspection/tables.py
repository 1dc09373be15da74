"""Users' tables, and the schedulers' lists of jobs and nodes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fabwatch.formats.schedulers import slurm_topology
from fabwatch.formats.schedulers.saved import job_format
from fabwatch.formats.tables import small_tables, trace
from fabwatch.formats.tables.columns import ParsedTable
from fabwatch.formats.tables.containers.part import NoHeaderError
from fabwatch.formats.tables.table import limited_parts, parse_table
from fabwatch.model.batch import MISSING, Batch
from fabwatch.model.job import Measure
from fabwatch.model.topology import Details, Module, Node, Role, Topology
from fabwatch.model.trace import ModuleColumn, ModuleLog, Trace, joined
from fabwatch.offline.inspection.contents import SOURCE, Contents, InputFile, running_jobs
from fabwatch.util.units import iso_time, list_some, plural

_NO_PORTS = (
    "Slurm's topology has no port numbers: a link says only which switch or block a node belongs"
    " to, and each port is named after its far end"
)


def read_table(file: InputFile) -> Contents | None:
    plan = small_tables.topology_format(file.cable_list)
    readers: Sequence[Callable[[], Contents]] = (
        partial(_whole_trace if file.whole_trace else _trace, file),
        partial(_whole, file, plan, lambda table: _topology(plan.parse(table))),
        partial(_whole, file, small_tables.JOBS, partial(_jobs, now=file.now)),
        partial(_whole, file, small_tables.HOSTS, _hosts),
        *(partial(_whole, file, small_tables.PACE, _pace, measure.value) for measure in Measure),
        *(partial(_whole, file, each, _hosts) for each in small_tables.HOSTS_BY_ADDRESS),
    )
    near_misses = []
    for read in readers:
        try:
            return read()
        except NoHeaderError as error:
            near_misses += [error] if error.nearly else []
    if near_misses:
        raise max(near_misses, key=lambda error: error.found)
    return None


def _whole(
    file: InputFile,
    format: small_tables.TableFormat[Any],
    read: Callable[[ParsedTable], Contents],
    *more: str,
) -> Contents:
    required = (*format.required, *more) if more else format.required
    contents = read(table := parse_table(file.data, required))
    contents.warnings += table.left_out(format.columns)
    return contents


def _whole_trace(file: InputFile) -> Contents:
    parsed = trace.parse_trace(parse_table(file.data, trace.REQUIRED, trace.MAX_ROWS))
    return Contents("trace", warnings=list(parsed.warnings), trace=parsed)


def _trace(file: InputFile) -> Contents:
    """Find each port's latest values, reading the trace in parts to bound memory."""
    parser = trace.TraceParser()
    kept: list[Trace] = []
    for table in limited_parts(file.data, trace.REQUIRED, trace.MAX_ROWS):
        kept = [_latest_rows(joined([*kept, parser.parse(table)]))]
    parsed = parser.finished(kept[0])
    counters, gauges = {}, {}
    for name, counter in parsed.counters.items():
        counters[name] = replace(counter, raw=np.full(len(parsed.ports), MISSING))
        counters[name].raw[parsed.port[parsed.known(name)]] = counter.raw[parsed.known(name)]
    for name, gauge in parsed.gauges.items():
        gauges[name] = np.full(len(parsed.ports), np.nan, np.float32)
        gauges[name][parsed.port[parsed.known(name)]] = gauge[parsed.known(name)]
    nodes = [Node(name) for name in dict.fromkeys(port.node for port in parsed.ports)]
    values = Batch(SOURCE, parsed.ports, 0, counters, gauges, details=_latest_modules(parsed))
    return Contents("trace", nodes, values=values, warnings=list(parsed.warnings))


def _latest_rows(part: Trace) -> Trace:
    if not len(part.time):
        return part
    groups = [(part.port, rows) for rows, _ in part.names_by_rows()]
    if part.modules:
        places = part.modules.place
        groups.append((part.port * (places.max() + 1) + places, places >= 0))
    keep = np.zeros(len(part.time), np.bool_)
    for keys, rows in groups:
        keep[rows] |= ~pd.Index(keys[rows]).duplicated("last")
    return part.rows(keep)


def _latest_modules(parsed: Trace) -> dict[int, Details]:
    if not parsed.modules:
        return {}
    log = ModuleLog(len(parsed.ports))
    latest: dict[int, Module] = {}
    changes = np.flatnonzero(pd.Series(parsed.modules.place).groupby(parsed.port).diff() != 0)
    for rows in np.split(changes, np.flatnonzero(np.diff(parsed.time[changes])) + 1):
        modules = ModuleColumn(parsed.modules.place[rows], parsed.modules.named)
        latest |= log.changes(parsed.port[rows], modules)
    return {port: Details(module) for port, module in latest.items()}


def _topology(topology: Topology) -> Contents:
    return Contents("topology", topology.nodes, topology.links)


def _jobs(table: ParsedTable, now: float) -> Contents:
    running = [x for x in small_tables.parse_jobs(table) if x.runs_at(now) and x.outcome is None]
    return running_jobs("jobs", running, len(table.lines))


def _hosts(table: ParsedTable) -> Contents:
    listed = small_tables.parse_hosts(table)
    hosts = {entry.host: entry.rack for entry in listed.values()}
    for entry in listed.addresses.values():
        hosts.setdefault(entry.host, entry.rack)
    return Contents("hosts", [Node(name, Role.HOST, rack) for name, rack in hosts.items()])


def _pace(table: ParsedTable) -> Contents:
    """Summarise a pace table in a warning, since `Contents` has no field for throughput."""
    paces = small_tables.parse_pace(table)
    hosts = dict.fromkeys(pace.host for pace in paces if pace.host)
    jobs = list(dict.fromkeys(pace.job for pace in paces if pace.job))
    note = f"the table holds {plural(len(paces), 'measurement')}"
    note += f" from {iso_time(paces[0].time)} to {iso_time(paces[-1].time)}" if paces else ""
    note += f", of the jobs {list_some(jobs)}" if jobs else ""
    return Contents("pace", [Node(host, Role.HOST) for host in hosts], warnings=[note])


def read_jobs(file: InputFile) -> Contents | None:
    if not (saved := job_format(file.head)):
        return None
    listing = saved.read(file.text())
    contents = running_jobs(saved.name, listing.running(), len(listing.entries))
    contents.warnings += listing.warnings
    return contents


def read_topology_conf(file: InputFile) -> Contents:
    topology = slurm_topology.parse_topology_conf(file.text())
    return Contents("slurm-topology", topology.nodes, topology.links, warnings=[_NO_PORTS])


def read_topology_yaml(file: InputFile) -> Contents:
    topology, others = slurm_topology.parse_topology_yaml(file.text())
    warnings = [_NO_PORTS, *[f"left out the other topologies: {list_some(others)}"] * bool(others)]
    return Contents("slurm-topology", topology.nodes, topology.links, warnings=warnings)
