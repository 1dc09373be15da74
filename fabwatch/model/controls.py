"""What people tell a running daemon: acknowledgements, repairs, silences and maintenance."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import translate
from typing import Any, Literal, NamedTuple

from fabwatch.model.finding import Kind
from fabwatch.model.topology import Port
from fabwatch.util.units import iso_time, plural


class Remark(NamedTuple):
    at: float
    by: str | None = None
    comment: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {"at": iso_time(self.at), "by": self.by, "comment": self.comment}


class Command(NamedTuple):
    verb: Literal["ack", "repaired"]
    incident: int
    remark: Remark
    ports: tuple[Port, ...] = ()  # Of a shared incident, those that were repaired, if it says.


class RepairState(StrEnum):
    TESTING = "testing"
    HELD = "held"
    FAILED = "failed"
    UNTESTED = "untested"  # Its links were removed first.


class Repair(NamedTuple):
    state: RepairState
    remark: Remark
    covers: tuple[str, ...] = ()  # The links or nodes that it is taken to have mended.
    left_open: tuple[str, ...] = ()  # The others of a shared incident.
    reason: str | None = None  # Why it cannot be tested.

    def to_json(self) -> dict[str, Any]:
        return {
            "state": self.state,
            **self.remark.to_json(),
            "covers": list(self.covers),
            "left_open": list(self.left_open),
            "reason": self.reason,
        }


class WindowReport(NamedTuple):
    silence: int
    links: int
    worse: tuple[str, ...]  # A sentence for each link that came back worse, or not at all.
    missing: int = 0  # How many of those did not come back.
    unchecked: tuple[str, ...] = ()  # A sentence for each link that could not be compared.

    @property
    def verdict(self) -> str:
        counts = {
            "did not come back": self.missing,
            "came back worse": len(self.worse) - self.missing,
            "could not be checked": len(self.unchecked),
        }
        links = plural(self.links, "link")
        said = [
            f"{links} {text}" if count == self.links else f"{count:,} of {links} {text}"
            for text, count in counts.items()
            if count
        ]
        return "; ".join(said) or (f"{links} as before" if self.links else "no link to check")


@dataclass(frozen=True, slots=True)
class Silence:
    """It covers an incident that fits all of `key`, `kinds` and `nodes` that are given."""

    id: int
    starts: float
    ends: float
    remark: Remark
    key: str | None = None
    kinds: tuple[Kind, ...] = ()
    nodes: tuple[str, ...] = ()  # As typed.
    patterns: tuple[str, ...] = ()  # The same, with host lists expanded.
    maintenance: bool = False
    report: WindowReport | None = None
    incident: int | None = None  # The one that `key` was taken from.
    moved: bool = False  # Its times have followed a jump of the clock.

    def holds_at(self, time: float) -> bool:
        return self.starts <= time < self.ends

    def to_json(self, now: float) -> dict[str, Any]:
        return {
            "id": self.id,
            "state": "ended" if now >= self.ends else "pending" if now < self.starts else "active",
            "starts_at": iso_time(self.starts),
            "ends_at": iso_time(self.ends),
            "incident": self.incident,
            "key": self.key,
            "kinds": list(self.kinds),
            "nodes": list(self.nodes),
            "maintenance": self.maintenance,
            "by": self.remark.by,
            "comment": self.remark.comment,
            "came_back_worse": self.report and list(self.report.worse),
            "not_checked": self.report and list(self.report.unchecked),
            "verdict": self.report and self.report.verdict,
        }


class Names:
    """Shell patterns for nodes, or for ports as NODE:PORT. Case does not matter."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._exact = {pattern.lower() for pattern in patterns}
        wild = [translate(x) for x in self._exact if "*" in x or "?" in x or "[" in x]
        self._wild = re.compile("|".join(wild) or "(?!)")
        self.has_ports = any(":" in pattern for pattern in self._exact)

    def has(self, name: str) -> bool:
        return name.lower() in self._exact or bool(self._wild.match(name.lower()))

    def has_port(self, port: Port) -> bool:
        return self.has(port.node) or (self.has_ports and self.has(str(port)))
