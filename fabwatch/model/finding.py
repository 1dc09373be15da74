"""What a detector says. Ports are indices into the engine's wiring."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from fabwatch.model.estimate import NOTHING, Range
from fabwatch.model.kinds import Kind as Kind


class Severity(StrEnum):
    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"

    @property
    def level(self) -> int:
        return _LEVELS[self]


# The kinds that a cable, a connector or a module can cause.
PHYSICAL = frozenset(kind for kind in Kind if kind.traits.physical)

_LEVELS = {severity: level for level, severity in enumerate(Severity)}


class Subject(NamedTuple):
    """What an incident is about. A link is named by the index of its lead port."""

    type: Literal["link", "node", "cable", "rack", "source"]
    name: int | str


class Outage(NamedTuple):
    """Losses of one link that happened between two times."""

    link: int
    after: float
    by: float
    times: int
    seconds: Range  # How long each lasted.


@dataclass(frozen=True, slots=True)
class TrafficEffect:
    """What a finding does to traffic. Jobs that cross `links` are at risk even if nothing else."""

    links: tuple[int, ...] = ()
    since: float | None = None  # When the lasting effects below began. None if there are none.
    capacity_lost: Range = NOTHING  # Of each link; adaptive routing can spread around it.
    blocked: Range = NOTHING  # The share of time that traffic is held back, whatever the routing.
    error_ratio: float = 0.0  # Errors that reach packets, per bit.
    down: bool = False
    outages: tuple[Outage, ...] = ()  # New since the last step: each is charged once.


class CostInput(NamedTuple):
    """What there is to price of one unresolved incident."""

    harms: list[TrafficEffect]
    warns: bool


@dataclass(frozen=True, slots=True)
class Finding:
    kind: Kind
    severity: Severity
    subject: Subject
    ports: tuple[int, ...]
    began_at: float
    summary: str
    cause: str
    action: str
    evidence: Mapping[str, Any]
    harm: TrafficEffect | None = None
    affected_ports: tuple[int, ...] = ()
    magnitude: float = 0.0  # How bad it is, to compare it with itself at another time.
    members: tuple["Finding", ...] = ()  # The findings that this one stands for.
    clear_after: float | None = None  # If its incident should clear sooner than others do.
    bare_action: str = ""  # `action` without the words on running jobs, once those are added.
    recovered: tuple["Finding", ...] = ()  # Earlier members that work again, with no repair marked.

    @property
    def scope(self) -> tuple[int, ...]:
        """The ports that it is confined to. None for a manager, whichever links wait for it."""
        return () if self.kind.traits.fabric_wide else self.ports or self.affected_ports

    @property
    def rank(self) -> tuple[int, int]:
        """The lowest leads."""
        return -self.severity.level, self.kind.precedence
