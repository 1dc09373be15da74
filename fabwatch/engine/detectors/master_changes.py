"""Writes an entry of the event log when a subnet gets a new master subnet manager."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.step import Step
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.subnet import Subnet


class _Master(NamedTuple):
    """Where no collector asks the managers, only the LID that the ports report is known."""

    lid: int
    guid: int | None = None
    node: str | None = None

    def __str__(self) -> str:
        return f"{self.node} (LID {self.lid})" if self.node else f"LID {self.lid}"

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"guid": self.guid and f"{self.guid:#018x}"}


class MasterChanges(Part):
    def __init__(self) -> None:
        self._masters: dict[str | None, _Master] = {}  # By source.
        self._logged: dict[int, int] = {}  # The latest change to each master: from which one.

    def sync_state(self, codec: StateCodec) -> None:
        self._masters = codec.pairs("by_source", str | None, _Master, self._masters)
        self._logged = codec.pairs("logged", int, int, self._logged)

    def update(self, step: Step, subnets: Iterable[Subnet]) -> list[LogEntry]:
        entries = []
        for subnet in subnets:
            if not (new := _master(subnet)):
                continue
            old, self._masters[subnet.source] = self._masters.get(subnet.source, new), new
            old_id, new_id = old.guid or old.lid, new.guid or new.lid
            # Two collectors may watch one subnet, and then both see the same change.
            if old_id not in (new_id, self._logged.get(new_id)):
                self._logged.pop(old_id, None)
                self._logged[new_id] = old_id
                entries.append(_entry(step, old, new))
        return entries


def _master(subnet: Subnet) -> _Master | None:
    if master := subnet.last_master:
        return _Master(master.lid, master.guid, master.node)
    return _Master(subnet.lids[0]) if len(subnet.lids) == 1 else None


def _entry(step: Step, old: _Master, new: _Master) -> LogEntry:
    """The entry's ports are those of the new master's adapter, or else of its host."""
    wiring = step.wiring
    node = wiring.find_node(new.node or "")
    ports = [] if node is None else [wiring.ports[x] for x in wiring.ports_of(node).tolist()]
    return LogEntry(
        step.now,
        EntryType.MASTER_CHANGED,
        ports=tuple([port for port in ports if port.guid == new.guid] or ports),
        text=f"The master subnet manager changed from {old} to {new}.",
        before=old.to_json(),
        after=new.to_json(),
    )
