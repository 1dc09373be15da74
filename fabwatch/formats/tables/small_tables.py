"""The topology, jobs, hosts and pace tables, whose rows become Python objects."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from ipaddress import IPv6Address
from itertools import repeat
from typing import Generic, NamedTuple, TypeVar

import pyarrow as pa

from fabwatch.formats import hostlist
from fabwatch.formats.schedulers import slurm_fields
from fabwatch.formats.schedulers.listing import Phase
from fabwatch.formats.tables import cell_text, cells
from fabwatch.formats.tables.cable_cells import CableCells, PlanRole
from fabwatch.formats.tables.cable_headers import COLUMNS, FACTS, CableHeader, CableList
from fabwatch.formats.tables.cell_text import Quantity, job_name, port_name
from fabwatch.formats.tables.columns import Column, ParsedTable
from fabwatch.formats.tables.containers.part import NoHeaderError
from fabwatch.formats.tables.cross_connects import PlanRow, join, split, unmarked_switches
from fabwatch.formats.tables.table import MAX_ROWS, limited_parts
from fabwatch.formats.text import Content
from fabwatch.model.address_table import parse_ip
from fabwatch.model.catalogue import normalize_name
from fabwatch.model.job import Job, JobThroughput, Measure, Outcome
from fabwatch.model.plan_names import respellings
from fabwatch.model.topology import (
    HostEntry,
    HostsTable,
    Link,
    Module,
    Node,
    Port,
    Role,
    Topology,
    port_from_name,
)
from fabwatch.util.arrays import Doubles
from fabwatch.util.errors import ParseError
from fabwatch.util.units import MINUTE, iso_time, list_some

_Parsed = TypeVar("_Parsed")

_SPAN = ("start", "end")  # Of a cross-connect.
_TEXTS = ("name", "comment")
_NAMES = ("state", "profile", "partition")
_OWNERS = ("user", "username", "owner")
_NUMBERS = ("comm_share", "checkpoint_minutes", "restart_minutes")
_ADDRESSES = ("address", "ip", "gid", "ip_address", "ipv4", "ipv6")
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}
_GUID = re.compile(r"(?:0x)?([0-9a-f]{1,16})", re.IGNORECASE)


class TableFormat(NamedTuple, Generic[_Parsed]):
    parse: Callable[[ParsedTable], _Parsed]
    required: tuple[str, ...]
    optional: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.required, *self.optional


def _required(
    table: ParsedTable, name: str, read: Callable[[str], str] = cell_text.name
) -> list[str]:
    return [text or "" for text in cells.texts(table.require(name), read)]


def _texts(
    table: ParsedTable, name: str, read: Callable[[str], str | None] = str
) -> list[str | None]:
    column = table.columns.get(normalize_name(name))
    return cells.texts(column, read) if column else [None] * len(table.lines)


def _names(
    table: ParsedTable, name: str, read: Callable[[str], str] = cell_text.name
) -> list[str | None]:
    return _texts(table, name, lambda text: cell_text.optional_name(text, read))


def _as_text(cell: str) -> str:
    """Escape a cell so that a spreadsheet will not run it as a formula. `_texts` undoes this."""
    return f"'{cell}" if cell_text.FORMULA.match(cell) else cell


def _numbers(
    table: ParsedTable, name: str, low: float, high: float = 1e9, quantity: Quantity | None = None
) -> list[float | None]:
    quantity = quantity or Quantity(usual=high, units={"%": 0.01} if high == 1 else {})
    values = _optional(table, name, lambda column: cells.numbers(column, quantity))
    for row, value in enumerate(values):
        if value is not None and not low <= value <= high:
            raise table.columns[normalize_name(name)].error(
                row, f"a number from {low:g} to {high:g}"
            )
    return values


def _times(table: ParsedTable, name: str) -> list[float | None]:
    return _optional(table, name, cells.times)


def _optional(
    table: ParsedTable, name: str, read: Callable[[Column], Doubles]
) -> list[float | None]:
    column = table.columns.get(normalize_name(name))
    values = read(column).tolist() if column else [math.nan] * len(table.lines)
    return [None if math.isnan(value) else value for value in values]


def parse_topology(table: ParsedTable, site: CableList | None = None) -> Topology:
    cable = CableCells(table, site or CableList())
    table, nodes = cable.without_other_rows(), dict[str, Node]()
    ends, circuit_switches = [], set()
    written = {side: _required(table, f"node_{side}") for side in "ab"}
    same = respellings(dict.fromkeys(written["a"] + written["b"]))
    table.warnings.extend(f"{name} is taken to be {first}" for name, first in same.items())
    for side in "ab":
        names = [same.get(name, name) for name in written[side]]
        ports = _required(table, f"port_{side}", port_name)
        ends.append(list(map(port_from_name, names, ports)))
        roles, racks = cable.roles(side), cable.names(f"rack_{side}")
        for name, role, rack in zip(names, roles, racks, strict=True):
            if role is PlanRole.OCS:
                circuit_switches.add(name)
            else:
                known = nodes.get(name, Node(name))
                nodes[name] = Node(
                    name, known.role or (Role(role) if role else None), known.rack or rack
                )
    listed = map(
        Link,
        *ends,
        cable.speeds(),
        cable.tiers(),
        cable.media(),
        cable.names("cable"),
        repeat(None),
        cable.modules(),
        cable.installed(),
    )
    rows = list(map(PlanRow, table.lines.tolist(), listed, *(_times(table, x) for x in _SPAN)))
    circuit_switches |= unmarked_switches(rows)
    cables, cross_connects = list[PlanRow](), list[PlanRow]()
    for row in rows:
        if row.link.a == row.link.b:
            raise table.origin.error(f"{row.link.a} is cabled to itself", row.line)
        is_circuit = row.is_inside_node and row.link.a.node in circuit_switches
        (cross_connects if is_circuit else cables).append(row)
    plan = Topology(tuple(nodes.values()), tuple(_without_conflicts(table, cables)))
    return join(plan, circuit_switches, cross_connects, table.skip) if circuit_switches else plan


def _without_conflicts(table: ParsedTable, rows: Iterable[PlanRow]) -> Iterator[Link]:
    cabled: dict[Port, tuple[Port, int]] = {}
    for line, link, *_ in rows:
        both_ways = (link.a, link.b), (link.b, link.a)
        taken = [end for end, far in both_ways if end in cabled and cabled[end][0] != far]
        if taken:  # Real plans have such conflicts, so skip the row and keep the rest.
            other, where = cabled[taken[0]]
            table.skip(line, f"{taken[0]} is cabled to {other} on {table.origin.place(where)}")
        elif link.a not in cabled:  # Plans often list each cable from both ends.
            cabled[link.a], cabled[link.b] = (link.b, line), (link.a, line)
            yield link


def write_topology(topology: Topology) -> str:
    nodes = {node.name: node for node in topology.nodes}
    text = io.StringIO()
    has_circuits = any(link.circuit for link in topology.links)
    has_facts = any(link.module or link.installed for link in topology.links)
    unused = {"length_unit", *_SPAN * (not has_circuits), *FACTS * (not has_facts)}
    writer = csv.DictWriter(
        text, [x for x in COLUMNS if x not in unused], extrasaction="ignore", lineterminator="\n"
    )
    writer.writeheader()
    for _, link, *span in split(topology.links):
        a, b = (nodes.get(port.node) for port in link[:2])
        roles = (x.role if x else PlanRole.OCS for x in (a, b))
        speed = f"{link.speed_gbps:g}" if link.speed_gbps else None
        details = speed, link.tier, link.medium, link.cable, a and a.rack, b and b.rack
        start, end, installed = (iso_time(x) if x else None for x in (*span, link.installed))
        module = link.module or Module()
        length = f"{module.length_m:.4f} m" if module.length_m else None  # 1.500 reads two ways.
        facts = *module[:3], length, None, installed
        cells = *link.a[:2], *link.b[:2], *roles, *details, start, end, *facts
        writer.writerow({x: _as_text(cell or "") for x, cell in zip(COLUMNS, cells, strict=True)})
    return text.getvalue()


def parse_jobs(table: ParsedTable) -> tuple[Job, ...]:
    """Return the jobs that run or have run. The `state` column overrides the times."""
    jobs, host_lists = [], _names(table, "nodes")
    places = map(table.origin.place, table.lines.tolist())
    hostlist.check_total(zip(places, (each or "" for each in host_lists), strict=True))
    columns = zip(
        table.lines.tolist(),
        _required(table, "job", job_name),
        host_lists,
        _numbers(table, "gpus", 0, quantity=Quantity(whole=True)),
        _times(table, "start"),
        _times(table, "end"),
        _numbers(table, "comm_share", 0, 1),
        zip(*(_names(table, name) for name in _NAMES), strict=True),
        zip(*(_texts(table, name) for name in _TEXTS), strict=True),
        _owners(table),
        _numbers(table, "checkpoint_minutes", 0),
        _numbers(table, "restart_minutes", 0),
        strict=True,
    )
    for line, name, nodes, gpus, start, end, comm_share, names, texts, user, *minutes in columns:
        (state, profile, partition), (title, comment) = names, texts
        try:
            phase, outcome = _state(state) if state else (None, None)
            hosts = slurm_fields.parse_hosts(nodes or "")
        except ParseError as error:
            raise table.origin.error(str(error), line) from None
        over = phase in (Phase.ENDING, Phase.ENDED)
        if phase in (Phase.WAITING, Phase.PAUSED) or (over and not hosts):
            continue
        if over and end is None:
            table.skip(line, f"job {name} is over but has no end")
            continue
        if gpus is None or not gpus.is_integer():
            raise table.origin.error("gpus: expected a whole number", line)
        if start is not None and end is not None and end < start:
            raise table.origin.error(f"job {name} ends before it starts", line)
        if not hosts:
            raise table.origin.error("nodes: expected a host list such as node[01-04]", line)
        checkpoint, restart = (None if each is None else each * MINUTE for each in minutes)
        end = None if phase is Phase.RUNNING else end  # A running job's end is only its time limit.
        job = Job(name, hosts, int(gpus), start, end, comm_share, checkpoint, restart, profile)
        jobs.append(
            replace(
                job, outcome=outcome, title=title, partition=partition, comment=comment, user=user
            )
        )
    return tuple(jobs)


def _owners(table: ParsedTable) -> list[str | None]:
    column = next((table.columns[x] for x in _OWNERS if x in table.columns), None)
    if column is None:
        return [None] * len(table.lines)
    return cells.read_each(column, cell_text.name, table.warnings)


def _state(text: str) -> slurm_fields.State:
    if outcome := _OUTCOMES.get(text.lower()):
        return Phase.ENDED, outcome
    return slurm_fields.parse_state(text.replace("+", " ").split())  # Such as "CANCELLED by 1000".


def parse_hosts(table: ParsedTable) -> HostsTable:
    names = _required(table, "host")
    entries = list(map(HostEntry, names, _names(table, "device"), _names(table, "rack")))
    columns = zip(*(_texts(table, name) for name in _ADDRESSES), strict=True)
    written = [re.findall(r"[^\s,;]+", " ".join(filter(None, row))) for row in columns]
    hosts = HostsTable()
    for row, (guid, entry) in enumerate(zip(_guids(table), entries, strict=True)):
        if guid is None and not written[row] and "guid" in table.columns:
            raise table.columns["guid"].error(row, "a value")
        if guid is not None and hosts.setdefault(guid, entry) != entry:
            raise table.columns["guid"].error(row, "each GUID only once")
    hosts.addresses = _by_address(table, written, entries)
    return hosts


def _by_address(
    table: ParsedTable, written: list[list[str]], entries: list[HostEntry]
) -> dict[IPv6Address, HostEntry]:
    """A bad address only warns, since an inventory's column of that name may hold anything."""
    found: dict[IPv6Address, HostEntry] = {}
    bad, shared = [], dict[IPv6Address, str]()
    for line, texts, entry in zip(table.lines.tolist(), written, entries, strict=True):
        for text in texts:
            if not (address := parse_ip(text)):
                bad.append(f"{text[:80]!r} on {table.origin.place(line)}")
            elif (first := found.setdefault(address, entry)).host != entry.host:
                shared[address] = f"{text[:80]!r} ({first.host} and {entry.host})"
            elif first != entry:  # A host's address, in the row of each of its adapters.
                found[address] = HostEntry(entry.host, rack=entry.rack)
    for what, texts in (("is no IP address or GID", bad), ("two hosts have", [*shared.values()])):
        table.warnings.extend([f"skipped what {what}: {list_some(texts)}"] if texts else [])
    return {address: entry for address, entry in found.items() if address not in shared}


def _guids(table: ParsedTable) -> list[int | None]:
    column = table.columns.get("guid")
    if column and pa.types.is_integer(column.cells.type) and not table.origin.sheets:  # Parquet.
        return [guid and guid % 2**64 for guid in column.cells.to_pylist()]
    return [None if x is None else int(x, 16) for x in _names(table, "guid", _hexadecimal)]


def hosts_format(data: Content) -> TableFormat[HostsTable]:
    """Choose by the header, which needs a column of GUIDs or one of addresses."""
    for format in (HOSTS, *HOSTS_BY_ADDRESS):
        with suppress(NoHeaderError):
            next(limited_parts(data, format.required, MAX_ROWS), None)
            return format
    return HOSTS


def _hexadecimal(text: str) -> str:
    match = _GUID.fullmatch(text.replace(":", ""))
    # Digits alone may be decimal, or what is left when a spreadsheet took them for a number.
    if not match or (text.isdecimal() and len(text) != 16):
        raise ValueError("a GUID such as 0x0002c90300000050")
    return match[1]


def parse_pace(table: ParsedTable) -> tuple[JobThroughput, ...]:
    """Return the measurements in time order, skipping empty cells."""
    for either in (("job", "host"), tuple(Measure)):
        if not any(normalize_name(name) in table.columns for name in either):
            raise ParseError(f"no column named {' or '.join(either)}; the header needs one of them")
    paces = []
    columns = zip(
        table.lines.tolist(),
        _times(table, "time"),
        _names(table, "job", job_name),
        _names(table, "host"),
        _numbers(table, Measure.STEP_SECONDS, 1e-6),
        _numbers(table, Measure.TENSOR_ACTIVITY, 0, 1),
        strict=True,
    )
    for line, time, job, host, step, activity in columns:
        if time is None:
            raise table.origin.error("time: expected a value, got nothing", line)
        if not job and not host:
            raise table.origin.error("expected a job or a host, got neither", line)
        for measure, value in ((Measure.STEP_SECONDS, step), (Measure.TENSOR_ACTIVITY, activity)):
            if value is not None:
                paces.append(JobThroughput(time, measure, value, job, host))
    return tuple(sorted(paces, key=lambda pace: pace.time))


def topology_format(site: CableList | None) -> TableFormat[Topology]:
    header = CableHeader(site or CableList())
    return TableFormat(
        partial(parse_topology, site=site), header, (*COLUMNS[len(header) :], "status")
    )


JOBS = TableFormat(
    parse_jobs, ("job", "nodes", "gpus"), ("start", "end", *_NUMBERS, *_NAMES, *_TEXTS, *_OWNERS)
)
HOSTS = TableFormat(parse_hosts, ("guid", "host"), ("device", "rail", "rack", *_ADDRESSES))
HOSTS_BY_ADDRESS = tuple(HOSTS._replace(required=(name, "host")) for name in _ADDRESSES)
PACE = TableFormat(parse_pace, ("time",), ("job", "host", "step_seconds", "tensor_activity"))
