"""Actions, which take a link or a host out of service or bring it back, and their guards."""

import shlex
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, NamedTuple, cast

from typing_extensions import TypedDict

from fabwatch.model.estimate import NOTHING, Range, RangeJson
from fabwatch.model.json_types import Doc, SchemaOf, Time
from fabwatch.model.topology import Port, PortJson
from fabwatch.util.hostnames import same_host, short_host
from fabwatch.util.units import iso_time, optional_time

AUTOMATIC = "fabwatch"  # The author of what no person asked for.


class ActionVerb(StrEnum):
    ISOLATE = "isolate"
    RESTORE = "restore"
    DRAIN = "drain"
    UNDRAIN = "undrain"

    @property
    def on_link(self) -> bool:
        return self in (ActionVerb.ISOLATE, ActionVerb.RESTORE)

    @property
    def takes_out(self) -> bool:
        return self in (ActionVerb.ISOLATE, ActionVerb.DRAIN)

    @property
    def opposite(self) -> "ActionVerb":
        verbs = list(ActionVerb)
        return verbs[verbs.index(self) ^ 1]

    @property
    def past(self) -> str:
        return f"{self.removesuffix('e')}ed"


class ActionState(StrEnum):
    """The values are stored, so add to them and rename none."""

    PROPOSED = "proposed"  # The guards allow it, and it waits for a person.
    BLOCKED = "blocked"  # A fault calls for it, and a guard refuses for now.
    WITHDRAWN = "withdrawn"  # It was proposed or blocked, and is no longer called for.
    REFUSED = "refused"  # A person asked for it, and a guard refused.
    PENDING = "pending"  # The intent is stored. The device may or may not have changed.
    DONE = "done"  # The device was read back, and has changed.
    FAILED = "failed"  # The device was read back, and has not changed.


class Guard(StrEnum):
    COST = "cost"
    UPLINKS = "uplinks"
    DRAINED = "drained"
    CAPS = "caps"
    JOBS = "jobs"
    HOSTS = "hosts"
    OWN_PATH = "own_path"
    MANAGER = "manager"
    DATA = "data"
    MAINTENANCE = "maintenance"
    SILENCE = "silence"
    BREAKER = "breaker"
    PRIMARY = "primary"
    DEVICE = "device"

    @property
    def can_force(self) -> bool:
        """Whether it guards only cost or capacity, which an admin may choose to spend."""
        return self in (Guard.COST, Guard.UPLINKS, Guard.DRAINED, Guard.CAPS)


class GuardJson(TypedDict):
    name: Annotated[str, SchemaOf(Guard)]
    ok: bool
    reason: Annotated[str, Doc("What it found, whether or not it refuses.")]
    can_force: bool


class GuardVerdict(NamedTuple):
    guard: Guard
    ok: bool
    reason: str
    guards_jobs: bool = False  # In this case, though the guard can be forced in others.

    @property
    def can_force(self) -> bool:
        return self.guard.can_force and not self.guards_jobs

    def to_json(self) -> GuardJson:
        guard = self.guard
        return {"name": guard, "ok": self.ok, "reason": self.reason, "can_force": self.can_force}


class ShellCommandJson(TypedDict):
    verb: Annotated[str, SchemaOf(ActionVerb)]
    target: str
    command: Annotated[str, Doc("For a POSIX shell. It bypasses fabwatch's guards.")]
    undo: str


class ShellCommand(NamedTuple):
    """How to do an action by hand, with the device's or the scheduler's own tool."""

    verb: ActionVerb
    target: str
    command: str
    undo: str

    def to_json(self) -> ShellCommandJson:
        return cast(ShellCommandJson, self._asdict())


class ActionJson(TypedDict):
    id: int
    verb: Annotated[str, SchemaOf(ActionVerb)]
    target: Annotated[str, Doc("A host, or one end of a link as NODE:PORT.")]
    state: Annotated[str, SchemaOf(ActionState)]
    by: Annotated[str, Doc("The authenticated user, or `fabwatch`.")]
    at: Annotated[Time, Doc("When it entered this state.")]
    reason: Annotated[str, Doc("Why it was refused, is blocked or failed. Otherwise `comment`.")]
    comment: Annotated[str, Doc("The person's comment, or the incident's summary.")]
    ports: list[PortJson]
    incident: int | None
    actuator: str | None
    forced: Annotated[list[str], Doc("The guards that an admin overrode.")]
    undoes: Annotated[int | None, Doc("The action that a `restore` or an `undrain` undoes.")]
    in_effect: Annotated[bool, Doc("Whether it keeps its target out of service, or may.")]
    ended_at: Annotated[Time | None, Doc("When it stopped being in effect.")]
    proposed_at: Time | None
    would_have_saved: Annotated[RangeJson, Doc("GPU-hours, had it been done when proposed.")]


@dataclass(frozen=True, slots=True)
class Action:
    id: int
    verb: ActionVerb
    target: str
    state: ActionState
    at: float
    by: str = AUTOMATIC
    comment: str = ""
    problem: str | None = None  # Why it was refused, is blocked, failed or cannot be checked.
    ports: tuple[Port, ...] = ()  # A link's ends. The actuator changes the first.
    incident: int | None = None
    actuator: str | None = None
    # One line that no other action has. Where a device keeps a reason, this marks it as ours.
    label: str = ""
    forced: tuple[Guard, ...] = ()
    undoes: int | None = None
    ended_at: float | None = None
    ended_by: str | None = None  # None if the device was changed without fabwatch.
    watch_until: float | None = None  # A write that seems to have failed may land until then.
    proposed_at: float | None = None
    would_have_saved: Range = NOTHING
    counted: tuple[float, Range] | None = None  # When that was last added to, and the loss by then.
    fault_cost: Range = NOTHING  # The GPUs that were being lost when it began.
    is_rollback: bool = False  # It undoes an automatic action that has done harm.

    @property
    def in_effect(self) -> bool:
        has_begun = self.state in (ActionState.PENDING, ActionState.DONE)
        return self.verb.takes_out and has_begun and self.ended_at is None

    @property
    def is_waiting(self) -> bool:
        return self.state in (ActionState.PROPOSED, ActionState.BLOCKED)

    @property
    def is_unsettled(self) -> bool:
        """Whether its write may have landed, or may yet land, unknown to the record."""
        return self.watch_until is not None

    @property
    def is_automatic(self) -> bool:
        return self.by == AUTOMATIC

    @property
    def is_guarded(self) -> bool:
        """A person's undo is the way back from a mistake, so next to nothing stands in its way."""
        return self.verb.takes_out or (self.is_automatic and not self.is_rollback)

    @property
    def identities(self) -> set[str]:
        """What identifies its target. Ports are renamed, and a scheduler may omit a domain."""
        return {x.identity for x in self.ports} or {short_host(self.target).lower()}

    def same_target(self, other: "Action") -> bool:
        is_same = self.identities == other.identities
        return is_same and (self.verb.on_link or same_host(self.target, other.target))

    def has_end_on(self, host: str) -> bool:
        return any(same_host(port.node, host) for port in self.ports)

    def covers(self, other: "Action") -> bool:
        """Whether it keeps the other's target out. A cable that was moved off its port is free."""
        if self.ports:
            return self.ports[0].identity in other.identities
        return self.same_target(other)

    def to_json(self) -> ActionJson:
        return {
            "id": self.id,
            "verb": self.verb,
            "target": self.target,
            "state": self.state,
            "by": self.by,
            "at": iso_time(self.at),
            "reason": self.problem or self.comment,
            "comment": self.comment,
            "ports": [port.to_json() for port in self.ports],
            "incident": self.incident,
            "actuator": self.actuator,
            "forced": list(self.forced),
            "undoes": self.undoes,
            "in_effect": self.in_effect,
            "ended_at": optional_time(self.ended_at),
            "proposed_at": optional_time(self.proposed_at),
            "would_have_saved": self.would_have_saved.to_json(),
        }


class BreakerJson(TypedDict):
    tripped: Annotated[bool, Doc("If true, nothing is automatic until a person resets it.")]
    at: Annotated[Time | None, Doc("When it last tripped or was reset.")]
    reason: str | None


class Breaker(NamedTuple):
    reason: str | None = None  # Why it is tripped. None if it is not.
    at: float | None = None

    def to_json(self) -> BreakerJson:
        at = optional_time(self.at)
        return {"tripped": self.reason is not None, "at": at, "reason": self.reason}


NEVER_TRIPPED = Breaker()


class Assessment(NamedTuple):
    """The guards' verdicts on an action, and the GPUs lost without and with it."""

    verdicts: tuple[GuardVerdict, ...]
    cost_without: Range = NOTHING
    cost_with: Range = NOTHING

    def refusals(self, force: bool = False) -> list[GuardVerdict]:
        return [x for x in self.verdicts if not x.ok and not (force and x.can_force)]


class ActionRequest(NamedTuple):
    """A person's request for an action."""

    verb: ActionVerb
    target: str
    by: str
    comment: str | None = None
    force: bool = False
    dry_run: bool = False


class OutcomeJson(TypedDict):
    verb: Annotated[str, SchemaOf(ActionVerb)]
    target: str
    ports: list[PortJson]
    actuator: str | None
    dry_run: bool
    ok: Annotated[bool, Doc("It was done and read back or, in a dry run, the guards allow it.")]
    error: Annotated[str | None, Doc("Why it is not `ok`.")]
    guards: list[GuardJson]
    gpus_lost_without: Annotated[RangeJson, Doc("The work that is lost if nothing is done.")]
    gpus_lost_with: RangeJson
    undo: Annotated[str, Doc("The fabwatch command that undoes it.")]
    action: Annotated[ActionJson | None, Doc("Its record. Null in a dry run.")]


class Outcome(NamedTuple):
    action: Action
    assessment: Assessment
    dry_run: bool
    error: str | None = None

    def to_json(self) -> OutcomeJson:
        action, assessment = self.action, self.assessment
        return {
            "verb": action.verb,
            "target": action.target,
            "ports": [port.to_json() for port in action.ports],
            "actuator": action.actuator,
            "dry_run": self.dry_run,
            "ok": self.error is None,
            "error": self.error,
            "guards": [verdict.to_json() for verdict in assessment.verdicts],
            "gpus_lost_without": assessment.cost_without.to_json(),
            "gpus_lost_with": assessment.cost_with.to_json(),
            "undo": fabwatch_command(action.verb.opposite, action.target),
            "action": None if self.dry_run else action.to_json(),
        }


def fabwatch_command(verb: ActionVerb, target: str) -> str:
    return shlex.join(["fabwatch", verb, *["--"] * target.startswith("-"), target])
