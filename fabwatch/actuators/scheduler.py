"""What the actuators of Slurm and Kubernetes share: their keys, and finding a host's node."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

from pydantic import ValidationError

from fabwatch.actuators.base import (
    Actuator,
    ActuatorContext,
    ActuatorSettings,
    DeviceState,
    Service,
)
from fabwatch.collectors.schedulers.base import SchedulerSettings
from fabwatch.model.actions import Action, ActionVerb
from fabwatch.model.snapshot import Snapshot
from fabwatch.util.errors import InputError, NotFoundError, SourceError
from fabwatch.util.hostnames import ONE_HOST, same_host

_Node = TypeVar("_Node")
_Settings = TypeVar("_Settings", bound=SchedulerSettings)


def inherit(
    own: ActuatorSettings,
    context: ActuatorContext,
    model: type[_Settings],
    displaces: Mapping[str, Collection[str]],
) -> _Settings:
    """Lay an actuator's keys over its scheduler's. One that differs drops those it `displaces`."""
    given = own.model_dump(exclude_none=True)
    found = [x.model_dump(exclude_none=True) for x in context.settings if isinstance(x, model)]
    if len(found) > 1 and given.keys().isdisjoint(("url", "socket", "bin_dir", "kubeconfig")):
        raise InputError(f"there are {len(found)} such schedulers, so say how to connect to one")
    theirs = found[0] if len(found) == 1 else {}
    dropped = {x for key in given if given[key] != theirs.get(key) for x in displaces.get(key, ())}
    try:
        return model(**{x: theirs[x] for x in theirs.keys() - dropped} | given)
    except ValidationError as error:
        message = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"with its scheduler's keys: {message}") from None


class SchedulerActuator(Actuator, Generic[_Node]):
    verbs = (ActionVerb.DRAIN,)
    scheduler: str

    async def prepare(self, action: Action, snapshot: Snapshot) -> Action:
        if await self._find(action.target):
            return action
        known = await self._names() if ONE_HOST.fullmatch(action.target) else ()
        names = sorted(x for x in known if same_host(x, action.target))
        if len(names) > 1:
            raise InputError(f"{action.target} could be any of {', '.join(names)}")
        if not (names and await self._find(names[0])):
            raise NotFoundError(f"{self.scheduler} has no node {action.target!r}")
        return replace(action, target=names[0])

    async def read(self, action: Action, snapshot: Snapshot) -> DeviceState:
        if node := await self._find(action.target):
            return self._state(action, node)
        return DeviceState(Service.OUT_BY_OTHERS, f"{self.scheduler} has no node {action.target}")

    async def _find(self, name: str) -> _Node | None:
        return await self._get(name) if ONE_HOST.fullmatch(name) else None

    async def _expect(self, action: Action, service: Service) -> _Node:
        """Read the node again just before a write, and refuse if someone has changed it."""
        if not (node := await self._find(action.target)):
            raise NotFoundError(f"{self.scheduler} has no node {action.target!r}")
        if (state := self._state(action, node)).service is not service:
            raise SourceError(state.detail)
        return node

    @abstractmethod
    async def _get(self, name: str) -> _Node | None:
        """Read the node of exactly this name, or return None if there is none."""

    @abstractmethod
    async def _names(self) -> Collection[str]: ...

    @abstractmethod
    def _state(self, action: Action, node: _Node) -> DeviceState: ...
