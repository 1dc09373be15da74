"""Turns the groups that a shape matched into a `LogLine`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv6Address
from typing import Any

from fabwatch.formats.hostlist import expand
from fabwatch.formats.logs.prefixes import Record
from fabwatch.formats.logs.shapes import Groups, Shape
from fabwatch.model.log_line import Endpoint, LineType, LogLine, Origin
from fabwatch.util.errors import ParseError
from fabwatch.util.units import printable

MAX_TEXT = 600
_MAX_FIELD = 200
_MAX_NODES = 256


def _pci(text: str) -> str:
    """Write an address as sysfs does. NVIDIA drops the function, or pads the domain."""
    *domain, bus, device = text.lower().split(":")
    return (
        f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{device}{'' if '.' in device else '.0'}"
    )


def _number(text: str, base: int = 10) -> int:
    if not 0 <= (value := int(text, 16 if text.startswith("0x") else base)) < 2**64:
        raise ValueError(text)
    return value


_READERS: dict[str, Callable[[str], object]] = {
    "pci": _pci,
    "guid": lambda text: _number(text, 16),
    "lid": _number,
    "code": _number,
    "path": lambda text: tuple(map(int, text.split(",")))[1:],  # The leading 0 is no hop.
    "link": lambda text: f"link{int(text)}",
    "guid_in_gid": lambda text: int(IPv6Address(text)) % 2**64 or None,
}
_STORED_AS = {"link": "port", "guid_in_gid": "guid"}


def build_lines(shape: Shape, record: Record, groups: Groups) -> list[LogLine]:
    """Return one line or, where Slurm gives a list of nodes, one for each."""
    # A row with no type only adds to another's line, so any type will do.
    line = _line(shape.type or LineType.LINK_ERROR, shape.origin, record, groups)
    if line.type is LineType.NODE_FAILED and (nodes := groups.get("node")):
        with suppress(ParseError):  # A longer list stays as it is written.
            names = expand(printable(nodes), 16 if line.origin is Origin.JOB else _MAX_NODES)
            return [replace(line, at=Endpoint(name[:_MAX_FIELD])) for name in names] or [line]
    return [line]


def _line(type: LineType, origin: Origin, record: Record, groups: Groups) -> LogLine:
    own: dict[str, Any] = {}
    peer: dict[str, Any] = {}
    for group, text in groups.items():
        if text and group not in ("process", "stamp"):
            name = group.removeprefix("peer_")
            with suppress(ValueError):  # The rest of the line still counts.
                value = _READERS.get(name, str)(printable(text[:_MAX_FIELD]).strip())
                (own if name == group else peer)[_STORED_AS.get(name, name)] = value
    reason, code, job = own.pop("reason", None), own.pop("code", None), own.pop("job", None)
    # A manager's or a scheduler's line is about other nodes than the one that logged it.
    is_local = origin not in (Origin.MANAGER, Origin.SCHEDULER) or type is LineType.MANAGER_STATE
    if is_local and record.host:
        own.setdefault("node", printable(record.host[:_MAX_FIELD]))
    return LogLine(
        type,
        Origin.JOB if record.is_users else origin,
        printable(record.text[:MAX_TEXT]).strip(),
        Endpoint(**own),
        Endpoint(**peer) if peer else None,
        record.time,
        record.uptime,
        reason,
        code,
        job,
        record.count,
        year_is_guessed=record.year_is_guessed,
    )
