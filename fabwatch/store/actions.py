"""The record of actions, and the breaker. Each change is queued with its entry in the event log."""

from dataclasses import replace

from fabwatch.model.actions import NEVER_TRIPPED, Action, ActionState, Breaker
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.state_codec import encode
from fabwatch.store.database import Database
from fabwatch.store.event_log import EventLog
from fabwatch.util.units import DAY

TRIES_COUNT_FOR = 30 * DAY


class ActionLog:
    """Stores actions and the breaker.

    `recent` has the actions that are live, and those that caps and tries count, oldest first.
    """

    def __init__(self, database: Database, event_log: EventLog) -> None:
        self._database, self._event_log = database, event_log
        self.recent: dict[int, Action] = {}
        self.breaker = NEVER_TRIPPED
        self._last_id = 0

    def load(self, now: float) -> None:
        database = self._database
        query = "SELECT record FROM actions WHERE live OR at > ? ORDER BY id"
        self.recent = {x.id: x for x in database.records(Action, query, now - TRIES_COUNT_FOR)}
        self._last_id = database.last("id", "actions") or 0
        self.breaker = next(
            iter(database.records(Breaker, "SELECT record FROM breaker")), self.breaker
        )

    def forget_old(self, now: float) -> None:
        def is_needed(action: Action) -> bool:
            kept_for = TRIES_COUNT_FOR if action.state is ActionState.DONE else DAY
            return _is_live(action) or (action.ended_at or action.at) > now - kept_for

        self.recent = {x: action for x, action in self.recent.items() if is_needed(action)}

    def numbered(self, action: Action) -> Action:
        """Give a new action its id."""
        if action.id:
            return action
        self._last_id += 1
        return replace(action, id=self._last_id)

    def put(self, action: Action) -> None:
        before, self.recent[action.id] = self.recent.get(action.id), action
        values = {
            "at": action.ended_at or action.at,
            "live": _is_live(action),
            "record": encode(Action, action),
        }
        self._database.write("actions", {"id": action.id}, values)
        if entry := _entry(before, action):
            self._event_log.append(entry)

    def set_breaker(self, breaker: Breaker, by: str | None = None) -> None:
        assert breaker.at is not None
        self.breaker = breaker
        self._database.write("breaker", {"id": 1}, {"record": encode(Breaker, breaker)})
        change = EntryType.BREAKER_TRIPPED if breaker.reason else EntryType.BREAKER_RESET
        self._event_log.append(LogEntry(breaker.at, change, by=by, text=breaker.reason))

    def page(self, offset: int, limit: int) -> tuple[list[Action], int]:
        """Return a page of all actions, the latest first, and their number. This blocks."""
        recent = dict(self.recent)  # They may be newer than their rows.
        stored = (number for (number,) in self._database.rows("SELECT id FROM actions"))
        numbers = sorted({*stored, *recent}, reverse=True)
        own = numbers[offset : offset + limit]
        query = "SELECT record FROM actions WHERE id BETWEEN ? AND ?"
        found = self._database.records(Action, query, own[-1], own[0]) if own else []
        known = {x.id: x for x in found} | recent
        return [known[x] for x in own if x in known], len(numbers)

    def between(self, start: float, end: float) -> list[Action]:
        """Return the actions that were proposed in a period, or last changed state in it."""
        recent = dict(self.recent)
        query = "SELECT record FROM actions WHERE at >= ? OR live"
        known = {x.id: x for x in self._database.records(Action, query, start)} | recent
        return [
            action
            for _, action in sorted(known.items())
            if any(x is not None and start <= x < end for x in (action.at, action.proposed_at))
        ]


def _is_live(action: Action) -> bool:
    return action.in_effect or action.is_waiting or action.is_unsettled


def _entry(before: Action | None, action: Action) -> LogEntry | None:
    """Describe a change. A proposal that the guards allow only now and then is logged once."""
    state: str = action.state
    time, by, text = action.at, action.by, action.problem or action.comment
    if action.ended_at and before and not before.ended_at:
        state, time, text = "ended", action.ended_at, action.problem or ""
        if not action.problem:  # Its undo has an entry.
            return None
        by = action.ended_by or ""
    elif before and (
        before.state is action.state
        or (action.is_waiting and before.is_waiting and before.proposed_at == action.proposed_at)
    ):
        return None
    after = {"id": action.id, "verb": action.verb, "target": action.target, "state": state}
    after |= {"forced": list(action.forced)} if action.forced else {}
    return LogEntry(
        time, EntryType.ACTION, action.incident, None, action.ports, by or None, text, after=after
    )
