"""An InfiniBand subnet's managers. Without a master, a link that trains never becomes Active."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, NamedTuple, cast

from typing_extensions import TypedDict

from fabwatch.model.json_types import Doc, SchemaOf, Time
from fabwatch.util.units import iso_time, list_some, optional_time


class ManagerState(StrEnum):
    """A manager's states, in the order of their codes in SMInfo."""

    NOT_ACTIVE = "not_active"
    DISCOVERING = "discovering"
    STANDBY = "standby"
    MASTER = "master"


class ManagerJson(TypedDict):
    guid: str
    lid: int
    priority: int
    state: Annotated[str, SchemaOf(ManagerState)]
    node: str | None


class SubnetJson(TypedDict):
    source: Annotated[str | None, Doc("The collector that queries its managers, if one does.")]
    ok: Annotated[bool | None, Doc("Whether it has exactly one master. Null if that is unknown.")]
    summary: str
    managers: Annotated[list[ManagerJson], Doc("The managers that answer.")]
    last_master: ManagerJson | None
    last_master_at: Time | None
    handovers: int


class Manager(NamedTuple):
    guid: int  # The GUID of its port.
    lid: int
    priority: int
    state: ManagerState
    node: str | None = None

    def __str__(self) -> str:
        return f"{self.node or f'{self.guid:#018x}'} (LID {self.lid})"

    def to_json(self) -> ManagerJson:
        return cast(ManagerJson, self._asdict() | {"guid": f"{self.guid:#018x}"})


def has_master(managers: Iterable[Manager]) -> bool:
    return any(each.state is ManagerState.MASTER for each in managers)


@dataclass(frozen=True, slots=True)
class Subnet:
    source: str | None  # None if no collector queries the managers.
    managers: tuple[Manager, ...] | None = None  # The managers that answer. None if unknown.
    last_master: Manager | None = None
    last_master_at: float | None = None
    handovers: int = 0
    lids: tuple[int, ...] = ()  # The managers that ports name, if none can be asked.

    def in_state(self, *states: ManagerState) -> list[Manager]:
        return [each for each in self.managers or () if each.state in states]

    @property
    def masters(self) -> list[Manager]:
        return self.in_state(ManagerState.MASTER)

    @property
    def is_sound(self) -> bool | None:
        return None if self.managers is None else len(self.masters) == 1

    @property
    def last_seen_text(self) -> str:
        if not self.last_master or self.last_master_at is None:
            return "fabwatch has not seen one"
        return f"the last was {self.last_master}, at {iso_time(round(self.last_master_at))}"

    @property
    def summary(self) -> str:
        if self.source is None:
            named = (
                f"ports name LID {list_some(list(map(str, self.lids)))}, but " if self.lids else ""
            )
            return f"cannot tell: {named}only the infiniband collector can ask if one is running"
        if self.managers is None:
            return f"cannot tell: {self.source} has no recent answer; {self.last_seen_text}"
        masters = " and ".join(map(str, self.masters))
        others = [
            f"{each} is {each.state.replace('_', ' ')}"
            for each in self.managers
            if each.state is not ManagerState.MASTER
        ]
        if len(self.masters) == 1:
            return "; ".join([f"{masters} is master", *(others or ["there is no standby"])])
        lead = f"{masters} are each master" if masters else f"no master; {self.last_seen_text}"
        return "; ".join([lead, *others])

    def to_json(self) -> SubnetJson:
        return {
            "source": self.source,
            "ok": self.is_sound,
            "summary": self.summary,
            "managers": [each.to_json() for each in self.managers or ()],
            "last_master": self.last_master.to_json() if self.last_master else None,
            "last_master_at": optional_time(self.last_master_at),
            "handovers": self.handovers,
        }
