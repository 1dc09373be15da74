"""The interface of every actuator. `daemon/` adds the guards, the record and timeouts.

Each method gets the `isolate` or `drain` action, also when that is being undone. It may have been
stored by an earlier run, so an actuator keeps nothing about it in memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from fabwatch.collectors.base import Source
from fabwatch.model.actions import Action, ActionVerb
from fabwatch.model.secret_settings import SecretSettings
from fabwatch.model.settings import Period
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port


class Service(Enum):
    IN = auto()  # In service, as far as the field that this actuator writes can say.
    OUT = auto()  # As `apply` leaves it, with the action's label if the device keeps one.
    OUT_BY_OTHERS = auto()  # Out of service in a way that this action cannot have caused.


class DeviceState(NamedTuple):
    service: Service
    detail: str  # A clause for people, such as "node001 is drained by root: bad DIMM".


class Actuator(ABC):
    """Takes links or hosts out of service. A device that cannot be asked raises FabwatchError."""

    verbs: ClassVar[tuple[ActionVerb, ...]]  # ISOLATE, DRAIN or both.
    disables: ClassVar[bool] = True  # False: the link stays trained, which is preferred.
    timeout = 30.0  # Seconds for each call. `Config.actuators` sets it.

    async def prepare(self, action: Action, snapshot: Snapshot) -> Action:
        """Put the end to change first in `ports`, or correct a host's name. Write nothing.

        Raise NotFoundError, with the reason, if the target is not one of this actuator's.
        """
        return action

    async def own_path(self, action: Action, snapshot: Snapshot) -> str | None:
        """Say how the action would cut this actuator off from what it must later undo."""
        return None

    async def isolated(self, snapshot: Snapshot) -> list[Port]:
        """List the ports that anyone has taken out of service in a way that leaves them up."""
        return []

    @abstractmethod
    async def read(self, action: Action, snapshot: Snapshot) -> DeviceState:
        """Ask the device now. Never guess: an answer that is unclear is an error."""

    @abstractmethod
    async def apply(self, action: Action, snapshot: Snapshot) -> None:
        """Take the target out. `read` has just said IN, and is asked again even if this raises."""

    @abstractmethod
    async def undo(self, action: Action, snapshot: Snapshot) -> None:
        """Bring the target back. `read` has just said OUT."""

    async def release(self, action: Action, snapshot: Snapshot) -> None:  # noqa: B027
        """Remove the action's own marks, after someone else has undone it or taken it over."""

    @abstractmethod
    async def check(self) -> str:
        """For `doctor`: check that the device answers, and say what was found. Change nothing."""

    async def close(self) -> None:  # noqa: B027
        """End the actuator's processes and connections."""


class ActuatorContext(NamedTuple):
    """The config's collectors and schedulers. An actuator takes the keys it lacks from them."""

    settings: Sequence[SecretSettings] = ()
    sources: Sequence[Source[object]] = ()


class ActuatorSettings(SecretSettings):
    name: str | None = None  # The name in the record of actions. The default is the type.
    timeout: Period = 30.0  # The time allowed for one read or write.

    def build(self, context: ActuatorContext) -> Actuator:
        """Make the actuator, with no I/O but reading its secrets."""
        raise NotImplementedError
