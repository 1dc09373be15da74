"""Findings, which are what detectors report. Ports are indices into the engine's wiring."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from fabwatch.model.estimate import NOTHING, Range
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Caution, PartType, Remedies, action_text, stored_remedy
from fabwatch.util.records import record


class Severity(StrEnum):
    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"

    @property
    def level(self) -> int:
        return _LEVELS[self]


_LEVELS = {severity: level for level, severity in enumerate(Severity)}


class Subject(NamedTuple):
    """What an incident is about. A link is named by the index of its lead port."""

    type: Literal["link", PartType]
    name: int | str


class Outage(NamedTuple):
    """The downs of one link that happened between `after` and `by`."""

    link: int
    after: float
    by: float
    times: int
    seconds: Range  # How long each lasted.


@record
class TrafficEffect:
    """What a finding does to traffic. Jobs that cross `links` are at risk even if nothing else."""

    links: tuple[int, ...] = ()
    since: float | None = None  # When the lasting effects below began. None if there are none.
    capacity_lost: Range = NOTHING  # Per link. Adaptive routing can spread traffic around it.
    blocked: Range = NOTHING  # The share of time that traffic is held back, whatever the routing.
    resends: bool = False  # `blocked` is time spent retraining or sending again, not congestion.
    error_ratio: float = 0.0  # Errors that reach packets, per bit.
    down: bool = False
    outages: tuple[Outage, ...] = ()  # New since the last step: each is charged once.
    priced: bool = True  # If false, the effect is real but its size is unknown.

    @property
    def is_blackhole(self) -> bool:
        """Whether the links work, and routes lose the packets for them."""
        return self.down and self.blocked.high > 0


class CostInput(NamedTuple):
    """What the pricing stage needs to know about one unresolved incident."""

    harms: list[TrafficEffect]
    warns: bool
    is_mitigated: bool = False  # Its links are isolated, so its past stalls will not recur.


@record
class Finding:
    kind: Kind
    severity: Severity
    subject: Subject
    ports: tuple[int, ...]
    began_at: float
    summary: str
    cause: str
    remedies: Remedies  # In the order in which to try them.
    evidence: Mapping[str, Any]
    harm: TrafficEffect | None = None
    affected_ports: tuple[int, ...] = ()
    magnitude: float = 0.0  # The fault's size, for comparison with itself at another time.
    members: tuple["Finding", ...] = ()  # The findings that this one stands for.
    clear_after: float | None = None  # Set if its incident should clear sooner than others.
    caution: Caution | None = None  # Set if a remedy takes something down.
    is_back_up: bool = False  # Its link works again, so the remedies are not needed for now.
    failed_repairs: int = 0  # How many repairs in a row did not hold, if that chose the remedies.
    recovered: tuple["Finding", ...] = ()  # Earlier members that recovered with no repair.
    last_seen_at: float | None = None  # When a symptom's latest bad sample ended. None is now.
    is_dated: bool = False  # `began_at` is the time of a log line.

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """Let pydantic read findings of format 1 too, in whichever record they are stored."""
        from pydantic_core import core_schema  # The command line imports this module without it.

        return core_schema.no_info_before_validator_function(_from_format_1, handler(source))

    @property
    def current_remedies(self) -> Remedies:
        return () if self.is_back_up else self.remedies

    @property
    def action(self) -> str:
        """What to do, in words, with what that would do to running jobs."""
        if self.is_back_up:
            return "None, while it stays up."
        text = action_text(self.remedies)
        if count := self.failed_repairs:
            text += f" {'The last repair' if count == 1 else f'{count} repairs'} did not hold."
        return (
            f"{self.caution.before} {text} {self.caution.after}".strip() if self.caution else text
        )

    @property
    def scope(self) -> tuple[int, ...]:
        """The ports that the finding is confined to. A fabric-wide one has none."""
        return () if self.kind.traits.fabric_wide else self.ports or self.affected_ports

    @property
    def cut_off(self) -> tuple[int, ...]:
        """The adapters between which wrong routes lose packets."""
        return self.affected_ports if self.is_in_tables else ()

    @property
    def is_in_tables(self) -> bool:
        """Whether it is a fault in the routes themselves, and not a symptom of one."""
        return self.kind is Kind.ROUTING and "problem" in self.evidence

    @property
    def rank(self) -> tuple[int, int]:
        """The sort key among an incident's findings. The lowest leads the incident."""
        return -_LEVELS[self.severity], self.kind.precedence


def _from_format_1(stored: Any) -> Any:
    """Split a stored `action` into its remedy (`bare_action`) and the caution around that."""
    if not isinstance(stored, dict) or "action" not in stored:
        return stored
    bare = stored.get("bare_action") or stored["action"]
    before, found, after = stored["action"].partition(bare)
    caution = Caution(before.strip(), after.strip()) if found and before else None
    nested = {x: list(map(_from_format_1, stored.get(x, ()))) for x in ("members", "recovered")}
    split = {"remedies": [stored_remedy(bare)], "caution": caution, "is_back_up": not found}
    return stored | nested | split
