"""Each source's health: its failures, its warnings, and the ports that it excludes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, NamedTuple

from typing_extensions import TypedDict

from fabwatch.model.finding import Severity
from fabwatch.model.json_types import Doc, SchemaOf, Time
from fabwatch.model.remedy import Remedy
from fabwatch.model.topology import Port
from fabwatch.util.hostnames import matches_any
from fabwatch.util.units import optional_time, rounded

_STALLED = "its sweep is taking far longer than usual"


class SourceState(StrEnum):
    STARTING = "starting"
    UP = "up"
    PARTLY_FAILING = "partly failing"
    FAILING = "failing"


class AgentFailure(NamedTuple):
    """An agent that has stopped reporting, or that has a failing collector."""

    agent: str
    nodes: frozenset[str]  # The nodes whose ports it reports.
    interval: float  # The agent's own reporting interval.
    since: float  # Never before the daemon began to listen for it.
    reason: str
    announced: bool = False  # It announced that it was stopping, as before a reboot.
    collector: str | None = None  # If set, the agent reports, and this collector of it fails.


class DeadTarget(NamedTuple):
    """An exporter or a switch that is configured and does not answer."""

    address: str
    node: str
    since: float
    reason: str


class SourceWarning(NamedTuple):
    """Something wrong with a source that still answers, such as its clock."""

    topic: str  # Names its incident.
    severity: Severity
    since: float
    summary: str
    cause: str
    remedy: Remedy


class Exclusion(NamedTuple):
    """The ports that a source's `exclude` covers."""

    names: tuple[str, ...] = ()  # Patterns for a node, `node:port` or a GUID.
    devices: tuple[str, ...] = ()  # Patterns for a port, or for the device that it is part of.
    nodes: frozenset[str] | None = None  # The nodes that `devices` apply to. None is all.

    def covers(self, port: Port) -> bool:
        if self.names:
            guid = port.identity.partition(":")[0]
            if matches_any(self.names, port.node, str(port), guid):
                return True
        if self.nodes is not None and port.node not in self.nodes:
            return False
        devices = port.port, port.port.partition("/")[0]
        return matches_any(self.devices, *devices)

    @classmethod
    def on_host(cls, host: str, devices: tuple[str, ...]) -> "Exclusion":
        return cls(devices=devices, nodes=frozenset({host}))


class SourceJson(TypedDict):
    name: str
    up: bool
    state: Annotated[str, SchemaOf(SourceState)]
    targets: int | None
    failing: int | None
    last_success: Time | None
    error: str | None
    note: str | None
    duration_seconds: float | None
    bad_readings: Annotated[dict[str, int], Doc("The readings that were left out, by reason.")]


@dataclass(frozen=True, slots=True)
class SourceHealth:
    name: str
    started_at: float
    last_success: float | None = None
    error: str | None = None  # Why the last attempt failed.
    note: str | None = None  # How the source is being read, or what it lacks.
    duration: float | None = None
    sweeps: int = 0
    failures: int = 0
    skipped: int = 0
    absences: tuple[AgentFailure, ...] = ()  # Only for a source that agents feed.
    stalled: bool = False  # The running sweep is overdue, but has not timed out yet.
    # These are for a source that queries many exporters, switches, agents, GPUs or ports.
    targets: int | None = None
    failing: int | None = None
    dead_targets: tuple[DeadTarget, ...] = ()
    warnings: tuple[SourceWarning, ...] = ()
    exclusions: tuple[Exclusion, ...] = ()
    bad_readings: Mapping[str, int] = field(default_factory=dict)  # The engine fills it in.

    @property
    def state(self) -> SourceState:
        some_report = any(absence.collector for absence in self.absences)
        all_fail = self.targets and self.failing == self.targets and not some_report
        if self.error or self.stalled or all_fail:
            return SourceState.FAILING
        if self.last_success is None:
            return SourceState.STARTING
        if self.failing or any(x.severity is not Severity.INFO for x in self.warnings):
            return SourceState.PARTLY_FAILING
        return SourceState.UP

    @property
    def up(self) -> bool:
        """Whether its sweeps succeed. Some of its targets may still be failing."""
        return self.last_success is not None and self.error is None and not self.stalled

    def to_json(self) -> SourceJson:
        return {
            "name": self.name,
            "up": self.up,
            "state": self.state,
            "targets": self.targets,
            "failing": self.failing,
            "last_success": optional_time(self.last_success),
            "error": self.error or (_STALLED if self.stalled else None),
            "note": self.note,
            "duration_seconds": None if self.duration is None else rounded(self.duration),
            "bad_readings": dict(self.bad_readings),
        }
