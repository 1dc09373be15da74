"""Encodes and decodes the reports that agents publish. docs/agents.md describes the bytes.

Each report stands alone and holds running totals, so any of them may be lost or repeated.
"""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fabwatch.model.address_table import AddressTable
from fabwatch.model.batch import MISSING, Batch
from fabwatch.model.topology import (
    Details,
    Link,
    Medium,
    Module,
    Node,
    Port,
    PortType,
    Role,
    Tier,
    Topology,
    port_from_name,
)
from fabwatch.util.arrays import Counts, Doubles, Floats
from fabwatch.util.errors import ParseError

VERSION = 1
MAX_BYTES = 16 << 20  # Of a message, zipped or not.
MAX_READINGS = 64
MAX_TEXT = 1024

_MAGIC = b"FW"
_LENGTH = struct.Struct("<I")
_LATEST = 1e12  # Seconds.

_Text = Annotated[str, Field(max_length=MAX_TEXT)]
_Whole = Annotated[int, Field(ge=0, lt=2**64)]
_Time = Annotated[float, Field(gt=-_LATEST, lt=_LATEST)]
_Size = Annotated[float, Field(gt=0, lt=_LATEST)]
_Byte = Annotated[int, Field(ge=0, lt=256)]
_Patterns = tuple[_Text, ...]
_Port = tuple[_Text, _Text, _Whole | None, _Whole | None, _Text | None]


class NewerVersionError(ParseError):
    """The agent is newer than this program."""


class OversizedError(ParseError):
    def __init__(self) -> None:
        super().__init__(f"a report is limited to {MAX_BYTES >> 20} MiB")


class _Json(BaseModel):
    """A JSON object whose unknown keys are ignored, so that a newer agent can add keys."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


class NumberedLines(_Json):
    """An agent's recent log lines. Each is JSON text, so that a repeat costs no parsing."""

    series: _Text  # It changes when the numbers start again.
    first: _Whole  # The number of the first line.
    lines: tuple[Annotated[str, Field(max_length=16 * MAX_TEXT)], ...] = Field(max_length=10_000)


class Head(_Json):
    """A report's header. Times other than `wall` are on the agent's monotonic clock."""

    run: _Whole  # When the agent started, in nanoseconds.
    sequence: _Whole
    sent: _Time
    wall: _Time  # The host's clock at `sent`.
    interval: _Size
    # For each collector: its name, the time of its last success (or its start), and its error.
    health: tuple[tuple[_Text, _Time, _Text | None], ...] = Field((), max_length=MAX_READINGS)
    farewell: Literal["goodbye", "will"] | None = None
    # What each collector excludes: patterns for names, and for devices of its own nodes.
    exclude: tuple[tuple[_Patterns, _Patterns], ...] = Field((), max_length=MAX_READINGS)
    log: NumberedLines | None = None


class _Module(_Json):
    vendor: _Text | None = None
    part: _Text | None = None
    serial: _Text | None = None
    medium: Medium | None = None
    firmware: _Text | None = None
    length_m: Annotated[float, Field(gt=0)] | None = None
    made: _Text | None = None


class _Details(_Json):
    module: _Module | None = None
    down_reason: _Text | None = None
    gpu: _Text | None = None
    rack: _Text | None = None
    firmware: _Text | None = None


class _Node(_Json):
    name: _Text
    role: Role | None = None
    rack: _Text | None = None
    nameless: bool = False
    chassis: _Text | None = None


class _Link(_Json):
    a: _Port
    b: _Port
    port_types: tuple[PortType | None, PortType | None] = (None, None)
    speed_gbps: Annotated[float, Field(ge=0)] | None = None
    tier: Tier | None = None
    medium: Medium | None = None
    cable: _Text | None = None


class _Layout(_Json):
    source: _Text
    kind: _Text
    rank: int = Field(ge=0, lt=100)
    ports: list[_Port]
    port_types: list[PortType] | None = None  # Older agents send none.
    counters: list[tuple[_Text, _Size, bool]] = Field(max_length=1024)
    gauges: list[_Text] = Field(max_length=1024)
    details: list[tuple[_Whole, _Details]]
    topology: tuple[list[_Node], list[_Link]] | None
    # The rows of an `AddressTable`. Older agents send none.
    addresses: list[tuple[_Whole, _Byte, _Whole, Annotated[int, Field(ge=0, lt=8)], _Byte]] = []


class CounterSpec(NamedTuple):
    name: str
    scale: float
    narrow: bool  # It has ceilings below 64 bits.


@dataclass(frozen=True, eq=False, slots=True)
class BatchLayout:
    """Everything in a batch except its numbers. A layout rarely changes, so it is cached."""

    digest: bytes
    source: str
    kind: str  # The collector's type, which is the same on every agent.
    rank: int
    ports: tuple[Port, ...]
    counters: tuple[CounterSpec, ...]
    gauges: tuple[str, ...]
    details: Mapping[int, Details]
    topology: Topology | None
    addresses: AddressTable


class DecodedBatch(NamedTuple):
    """A decoded batch. Its arrays are indexed by column and then by port."""

    layout: BatchLayout
    time: Doubles
    downs: Counts  # The link downs that the `up` gauge has shown since the agent started.
    counters: Counts
    ceilings: Counts  # Of the narrow counters.
    gauges: Floats


def pack(kind: str, batch: Batch, downs: Counts) -> bytes:
    """Encode one batch as a part of a report."""
    size, cabling = len(batch.ports), batch.topology
    ceilings = {
        name: np.full(size, counter.ceiling, np.uint64)
        for name, counter in batch.counters.items()
        if np.any(counter.ceiling != MISSING)
    }
    layout = {
        "source": batch.source.name,
        "kind": kind,
        "rank": batch.source.rank,
        "ports": list(map(_untyped, batch.ports)),
        "port_types": [port.type for port in batch.ports],
        "counters": [(x, float(each.scale), x in ceilings) for x, each in batch.counters.items()],
        "gauges": list(batch.gauges),
        "details": [(row, _known(details)) for row, details in batch.details.items()],
        "topology": cabling
        and [list(map(_known, cabling.nodes)), list(map(_cable, cabling.links))],
    }
    if addresses := _addresses(batch):
        layout["addresses"] = addresses
    wholes = downs, *(counter.raw for counter in batch.counters.values()), *ceilings.values()
    numbers = [np.full(size, batch.time, "<f8"), *(np.asarray(each, "<u8") for each in wholes)]
    numbers += [np.asarray(each, "<f4") for each in batch.gauges.values()]
    return _framed(_json(layout)) + _framed(b"".join(each.tobytes() for each in numbers))


def encode(head: Head, parts: Sequence[bytes] = ()) -> bytes:
    body = _framed(_json(head.model_dump(exclude_defaults=True))) + b"".join(parts)
    return _MAGIC + bytes([VERSION]) + zlib.compress(body)


def decode(payload: bytes, known: Mapping[bytes, BatchLayout]) -> tuple[Head, list[DecodedBatch]]:
    """Decode a report. `known` caches the layouts already parsed, by digest."""
    frames = list(_frames(_unzipped(payload)))
    if len(frames) % 2 == 0:
        raise ParseError("the report is cut short")
    readings = []
    try:
        head = Head.model_validate_json(bytes(frames[0]))
        for text, numbers in zip(frames[1::2], frames[2::2], strict=True):
            digest = hashlib.sha256(text).digest()
            readings.append(_reading(known.get(digest) or _layout(digest, bytes(text)), numbers))
    except ValidationError as failure:
        error = failure.errors(include_url=False, include_input=False)[0]
        raise ParseError(f"{'.'.join(map(str, error['loc']))}: {error['msg']}") from None
    return head, readings


def _known(record: Details | Module | Node | Link) -> dict[str, object]:
    given = ((x, value) for x, value in record._asdict().items() if value not in (None, False))
    return {name: _known(x) if isinstance(x, Module) else x for name, x in given}


def _addresses(batch: Batch) -> list[tuple[int, ...]]:
    table, scan = batch.addresses, batch.topology
    if scan and scan.addresses:
        rows = {port: row for row, port in enumerate(batch.ports)}
        table = scan.addresses.renumbered(np.array([rows.get(x, -1) for x in scan.addressed]))
    return list(zip(*(x.tolist() for x in table.columns.values()), strict=True))


def _cable(link: Link) -> dict[str, object]:
    ends = {"a": _untyped(link.a), "b": _untyped(link.b), "port_types": [link.a.type, link.b.type]}
    return _known(link) | ends


def _untyped(port: Port) -> _Port:
    """Give a port as version 1's five items. Its type has a key of its own."""
    return port.node, port.port, port.guid, port.number, port.label


def _typed(port: _Port, port_type: PortType | None) -> Port:
    return Port(*port, port_type or port_from_name(*port[:2]).type)


def _link(given: _Link) -> Link:
    a, b = map(_typed, (given.a, given.b), given.port_types)
    return Link(a, b, given.speed_gbps, given.tier, given.medium, given.cable)


def _json(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=np.generic.item)
    return text.encode(errors="replace")


def _framed(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def _unzipped(payload: bytes) -> bytes:
    if not payload.startswith(_MAGIC) or payload[2:3] in (b"", b"\0"):
        raise ParseError("not an agent's report")
    if payload[2] > VERSION:
        raise NewerVersionError(f"version {payload[2]} is newer than {VERSION}")
    zipped = zlib.decompressobj()
    try:
        body = zipped.decompress(payload[3:], MAX_BYTES + 1)
    except zlib.error:
        raise ParseError("the report is damaged") from None
    if len(body) > MAX_BYTES:
        raise OversizedError
    if not zipped.eof or zipped.unused_data:
        raise ParseError("the report is cut short, or has something after it")
    return body


def _frames(body: bytes) -> Iterator[memoryview]:
    rest = memoryview(body)
    for _ in range(1 + 2 * MAX_READINGS):
        if len(rest) < _LENGTH.size:
            break
        end = _LENGTH.size + _LENGTH.unpack_from(rest)[0]
        if end > len(rest):
            break
        yield rest[_LENGTH.size : end]
        rest = rest[end:]
    if rest:
        raise ParseError("the report's parts do not add up to its length")


def _layout(digest: bytes, text: bytes) -> BatchLayout:
    given = _Layout.model_validate_json(text)
    if any(row >= len(given.ports) for row, _ in given.details):
        raise ParseError("the report has details for a port that it does not list")
    if any(row >= len(given.ports) for row, *_ in given.addresses):
        raise ParseError("the report has an address for a port that it does not list")
    if given.port_types and len(given.port_types) != len(given.ports):
        raise ParseError("the report does not have one type for each port")
    topology = None
    if given.topology:
        nodes, links = given.topology
        topology = Topology(tuple(Node(**vars(x)) for x in nodes), tuple(map(_link, links)))
    details = {
        row: Details(**vars(x))._replace(module=Module(**vars(x.module)) if x.module else None)
        for row, x in given.details
    }
    ports = tuple(map(_typed, given.ports, given.port_types or repeat(None)))
    counters = tuple(map(CounterSpec._make, given.counters))
    named = given.source, given.kind, given.rank
    described = details, topology, AddressTable.from_rows(given.addresses)
    return BatchLayout(digest, *named, ports, counters, tuple(given.gauges), *described)


def _reading(layout: BatchLayout, numbers: memoryview) -> DecodedBatch:
    size, counters = len(layout.ports), len(layout.counters)
    wide = 2 + counters + sum(column.narrow for column in layout.counters)
    if len(numbers) != size * (8 * wide + 4 * len(layout.gauges)):
        raise ParseError("the numbers do not fit the ports and columns")
    wholes: NDArray[Any] = np.frombuffer(numbers[: 8 * wide * size], "<u8").reshape(wide, size)
    gauges = np.frombuffer(numbers[8 * wide * size :], "<f4").reshape(len(layout.gauges), size)
    time = wholes[0].view("<f8")
    with np.errstate(invalid="ignore"):
        if not (np.abs(time) < _LATEST).all():
            raise ParseError("a sample has no valid time")
        gauges = np.where(np.isfinite(gauges), gauges, np.float32(np.nan))
    return DecodedBatch(
        layout, time, wholes[1], wholes[2 : 2 + counters], wholes[2 + counters :], gauges
    )
