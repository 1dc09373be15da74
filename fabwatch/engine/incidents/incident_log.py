"""Writes the event log's entries about incidents, by comparing each with how it was last logged."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fabwatch.engine.common.rate_limit import RateLimit
from fabwatch.model.controls import Remark, Repair, RepairState
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.finding import Severity
from fabwatch.model.incident import Event, Incident
from fabwatch.model.kinds import Kind
from fabwatch.util.records import replace
from fabwatch.util.units import HOUR

_VERDICTS = {RepairState.HELD: EntryType.REPAIR_HELD, RepairState.FAILED: EntryType.REPAIR_FAILED}


class _State(NamedTuple):
    """The fields of an incident whose changes are logged."""

    is_open: bool
    kind: Kind
    severity: Severity
    fault: EntryType  # CLEARED, UNVERIFIED, or RECURRED while the fault shows.
    acknowledged: Remark | None
    repair: Repair | None


class _History:
    """One incident's state as the log has it, and the rate limit on its entries."""

    def __init__(self, state: _State) -> None:
        self.logged = self.latest = state
        self.skipped = 0  # Changes since `logged` that the rate limit kept out.
        self.kind_changed_at = self.fault_changed_at = 0.0  # For entries that are written late.
        self._limit = RateLimit(HOUR)

    def observe(self, now: float, new: _State) -> None:
        self.skipped += new != self.latest
        if new.kind is not self.latest.kind:
            self.kind_changed_at = now
        if new.fault is not self.latest.fault:
            self.fault_changed_at = now
        self.latest = new

    def is_due(self, now: float, new: _State) -> bool:
        """Whether to log a change now. A fault that comes and goes must not flood the log."""
        old = self.logged
        if new.repair != old.repair or new.acknowledged not in (None, old.acknowledged):
            return True
        if not (old.is_open and new.is_open):  # `incident.clear_after` already limits these.
            return old.is_open != new.is_open
        return new.severity is not old.severity or self._limit.allow(now)


class IncidentLog:
    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}  # By incident.

    def restore(self, incidents: Iterable[Incident]) -> None:
        self._histories |= {each.id: _History(_state(each)) for each in incidents}

    def forget(self, incidents: Iterable[int]) -> None:
        for incident in incidents:
            self._histories.pop(incident, None)

    def update(
        self, now: float, events: Sequence[Event], unresolved: Sequence[Incident]
    ) -> list[LogEntry]:
        """Return the entries for one step, in order."""
        incidents = [*(event.incident for event in events), *unresolved]
        entries = [x for each in incidents if not each.merged_into for x in self._log(now, each)]
        # Merges come last, because the incident that absorbs others may only just have opened.
        if parts := [each for each in incidents if each.merged_into]:
            by_id: dict[int | None, Incident] = {each.id: each for each in incidents}
            for part in parts:
                whole = by_id[part.merged_into]
                entries.append(_entry(now, EntryType.MERGED, part, merged_into=whole.id))
                absorbed = _entry(now, EntryType.MERGED, whole, absorbed=part.id)
                entries.append(replace(absorbed, ports=part.ports))
            self.forget(part.id for part in parts)
        return entries

    def _log(self, now: float, incident: Incident) -> list[LogEntry]:
        new = _state(incident)
        if not (history := self._histories.get(incident.id)):
            self._histories[incident.id] = _History(new)
            return [_entry(now, EntryType.OPENED, incident, kind=new.kind, severity=new.severity)]
        if new == history.latest == history.logged:
            return []
        history.observe(now, new)
        if new == history.logged or not history.is_due(now, new):
            return []
        entries = sorted(_changes(now, incident, history), key=lambda entry: entry.time)
        if entries and history.skipped > 1:  # The latest change is not skipped: this is its entry.
            after = {**(entries[0].after or {}), "skipped": history.skipped - 1}
            entries[0] = replace(entries[0], after=after)
        history.logged, history.skipped = new, 0
        return entries


def _state(incident: Incident) -> _State:
    fault = EntryType.RECURRED if incident.cleared_at is None else EntryType.CLEARED
    return _State(
        incident.resolved_at is None,
        incident.kind,
        incident.severity,
        EntryType.UNVERIFIED if incident.unverified else fault,
        incident.acknowledged,
        incident.repair and incident.repair.verdict,
    )


def _changes(now: float, incident: Incident, history: _History) -> Iterator[LogEntry]:
    old, new = history.logged, history.latest
    reason = {"reason": incident.unverified} if incident.unverified else {}
    if new.is_open and not old.is_open:
        yield _entry(now, EntryType.REOPENED, incident, kind=new.kind, severity=new.severity)
    elif new.is_open:
        if new.kind is not old.kind:
            changed = _entry(
                history.kind_changed_at, EntryType.KIND_CHANGED, incident, kind=new.kind
            )
            yield replace(changed, before={"kind": old.kind})
        if new.severity is not old.severity:
            escalated = _entry(now, EntryType.ESCALATED, incident, severity=new.severity)
            yield replace(escalated, before={"severity": old.severity})
        if new.fault is not old.fault:
            yield _entry(history.fault_changed_at, new.fault, incident, **reason)
    if new.acknowledged and new.acknowledged != old.acknowledged:
        yield _signed(_entry(now, EntryType.ACKNOWLEDGED, incident), new.acknowledged)
    if incident.repair and new.repair != old.repair:
        yield _repair_entry(now, incident, incident.repair)
    if old.is_open and not new.is_open:
        yield _entry(incident.resolved_at or now, EntryType.RESOLVED, incident, **reason)


def _repair_entry(now: float, incident: Incident, repair: Repair) -> LogEntry:
    if repair.state is RepairState.TESTING:
        scope = {"covers": list(repair.covers), "left_open": list(repair.left_open)}
        return _signed(_entry(now, EntryType.REPAIRED, incident, **scope), repair.remark)
    if repair.state is RepairState.UNTESTED:
        return _entry(now, EntryType.UNVERIFIED, incident, repair="untested", reason=repair.reason)
    return _entry(now, _VERDICTS[repair.state], incident)


def _entry(time: float, change: EntryType, incident: Incident, **after: Any) -> LogEntry:
    text = incident.lead.summary
    return LogEntry(time, change, incident.id, ports=incident.ports, text=text, after=after or None)


def _signed(entry: LogEntry, remark: Remark) -> LogEntry:
    return replace(entry, time=remark.at, by=remark.by, text=remark.comment)
