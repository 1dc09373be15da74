"""The input and the result of a file reader."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fabwatch.engine.detectors.no_manager import no_manager
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.scan import Zeros
from fabwatch.formats.prometheus.last_change import LastChanges
from fabwatch.formats.tables.cable_headers import CableList
from fabwatch.formats.text import HEAD_BYTES, Content, decode, read_content
from fabwatch.model.batch import MISSING, Batch, Row, SourceInfo
from fabwatch.model.job import Job
from fabwatch.model.log_line import events
from fabwatch.model.topology import NO_DETAILS, Link, Node, Port, Role
from fabwatch.model.trace import Trace
from fabwatch.offline.logs.reading import Log
from fabwatch.util.units import iso_time, list_some, rounded

SOURCE = SourceInfo("file")
HOST, SWITCH = "host", "switch"  # For a file that does not say which machine it came from.
PLACEHOLDERS = (HOST, SWITCH)
NOT_COMPARED = "which only analyze compares"


class InputFile(NamedTuple):
    path: Path
    data: Content
    head: str  # The start of the text, which is enough to recognise its format.
    now: float
    namer: Namer | None = None  # With the config's hosts table and pattern.
    whole_trace: bool = False  # Keep every row of a trace, not only the latest values.
    cable_list: CableList | None = None

    @property
    def stem(self) -> str:
        """The name to give a port that the file does not name."""
        return self.path.name.partition(".")[0] or self.path.name

    def text(self) -> str:
        return decode(read_content(self.data))

    def holding(self, text: str) -> "InputFile":
        """Stand for one part of the file."""
        return self._replace(data=text.encode(), head=text[:HEAD_BYTES])


@dataclass(slots=True)
class Contents:
    format: str
    nodes: Sequence[Node] = ()
    links: Sequence[Link] = ()
    values: Batch | None = None
    jobs: Sequence[Job] = ()
    warnings: list[str] = field(default_factory=list)
    taken_at: float | None = None  # When it was read from the fabric, if the file says.
    # The rest is for comparing one file with another.
    variant: str = ""  # Options of one tool whose counters cannot be compared with each other.
    partial: bool = False  # It lists only the ports that have something to report.
    names_hosts: bool = False  # A parallel shell said which host each port is on.
    zeros: Zeros | None = None
    complete: frozenset[str] = frozenset()  # The nodes whose unlisted ports have no link.
    port_guids: Mapping[Port, int] = field(default_factory=dict)
    lids: Mapping[Port, int] = field(default_factory=dict)
    last_changes: LastChanges | None = None  # From SNMP, in place of a count of link downs.
    trace: Trace | None = None
    parts: Sequence["Contents"] = ()  # Each tool's or time's reading, if the file holds several.
    addresses: frozenset[str] = frozenset()  # Where its nodes were asked, as HOST or HOST:PORT.
    log: Log | None = None

    @property
    def ports(self) -> list[Port]:
        cabled = (port for link in self.links for port in (link.a, link.b))
        return list(dict.fromkeys((*(self.values.ports if self.values else ()), *cabled)))

    def with_samples(self, samples: Sequence["Contents"], file: InputFile) -> "Contents":
        """Add the samples of a file that holds several times."""
        if len(samples) > 1 and file.whole_trace:
            self.parts = samples
            self.warnings = list(dict.fromkeys(x for each in samples for x in each.warnings))
        elif len(samples) > 1:
            self.warnings.append(f"it holds {len(samples)} samples, {NOT_COMPARED}")
        return self

    def set_apart(self, path: Path) -> None:
        """Compare it with no other file, since a name here may mean another port there."""
        self.variant, self.partial = str(path), True

    def was_checked(self, ports: Sequence[Port]) -> list[bool]:
        """Tell whether each port's counters were read, by a tool that omits those at zero."""
        zeros, nodes = self.zeros, {port.node for port in self.ports}
        return [
            bool(zeros and (zeros.everywhere or x.node in nodes) and not _among(x, zeros.failed))
            for x in ports
        ]

    def to_json(self, wait_tick: float) -> dict[str, Any]:
        return {
            "format": self.format,
            "nodes": [_node(node) for node in self.nodes],
            "links": list(map(_link, self.links)),
            "ports": _ports(self.values, wait_tick) if self.values else [],
            "jobs": [_job(job) for job in self.jobs],
            "events": [x.to_json() for x in events(self.log.lines if self.log else ())],
            "warnings": [*self.warnings, *self._inactive_warnings()],
        }

    def _inactive_warnings(self) -> Iterator[str]:
        if not self.values or (active := self.values.gauges.get("active")) is None:
            return
        unknown = np.full(len(active), np.nan, np.float32)
        waiting = (active == 0) & (self.values.gauges.get("up", unknown) != 0)
        if ports := [self.values.ports[row] for row in np.flatnonzero(waiting).tolist()]:
            named = list_some(list(map(str, ports)))
            yield f"these ports are trained but not Active, and so carrying no data: {named}"
            stuck = set(ports)
            both_ends = sum(1 for x in self.links if {x.a, x.b} <= stuck)
            lids = self.values.gauges.get("sm_lid", unknown)
            if summary := no_manager(active, lids, len(ports) - both_ends):
                yield summary[0].lower() + summary[1:]


def _among(port: Port, names: Sequence[str]) -> bool:
    """Tell whether a port's node is named, allowing for the GUID that a duplicate name gets."""
    return port.node in names or port.node.rpartition("-")[0] in names


def one_host(format: str, host: str, rows: list[Row], warnings: Sequence[str] = ()) -> Contents:
    values = Batch.from_rows(SOURCE, 0, rows)
    return Contents(format, [Node(host, Role.HOST)], values=values, warnings=list(warnings))


def running_jobs(format: str, running: Sequence[Job], listed: int) -> Contents:
    left_out = listed - len(running)
    warnings = [f"left out the jobs that are not running now: {left_out}"] if left_out else []
    return Contents(format, jobs=running, warnings=warnings)


def _node(node: Node) -> dict[str, Any]:
    chassis = {"chassis": node.chassis} if node.chassis else {}
    return {"name": node.name, "role": node.role, **chassis}


def _link(link: Link) -> dict[str, Any]:
    listed = {
        "module": link.module and link.module.to_json(),
        "installed": link.installed and iso_time(link.installed),
    }
    return link.to_json() | {name: x for name, x in listed.items() if x}


def _job(job: Job) -> dict[str, Any]:
    texts = {"title": job.title, "profile": job.profile, "user": job.user}
    known = {name: text for name, text in texts.items() if text}
    return {
        "job": job.name,
        "nodes": list(job.nodes),
        "gpus": job.gpus if job.gpus_known else None,
        **known,
    }


def _ports(batch: Batch, wait_tick: float) -> list[dict[str, Any]]:
    ports: list[dict[str, Any]] = [
        port.to_json()
        | batch.details.get(row, NO_DETAILS).to_json()
        | {"values": {}, "saturated": []}
        for row, port in enumerate(batch.ports)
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
