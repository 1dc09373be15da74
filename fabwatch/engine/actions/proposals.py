"""Keeps each action that is called for as a proposal, and says when an automatic one is due."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import sub

from fabwatch.engine.actions.commands import called_for
from fabwatch.engine.actions.guards import Guards
from fabwatch.engine.actions.planner import wanted
from fabwatch.model.actions import Action, ActionState, ActionVerb, Assessment, Guard
from fabwatch.model.estimate import NOTHING, Range
from fabwatch.model.snapshot import Snapshot
from fabwatch.util.units import HOUR, MINUTE

_JUDGED_PER_PASS = 4  # Each needs a search of the fabric.
_WAIT_SWEEPS = 2.5  # An automatic action waits so long, to see if its fault is part of a storm.
_MAX_GAP = 15 * MINUTE  # While the daemon is stopped, the fault is not charged either.

_Key = tuple[ActionVerb, frozenset[str], int | None]


@dataclass(slots=True)
class _Progress:
    since: float
    judged_at: float = -math.inf
    refused_until: float = -math.inf
    cost_with: Range = NOTHING


class Proposals:
    """Tracks the proposed actions, and says when an automatic one is due.

    `able` has, for each verb that some actuator has, the name of the first to be tried.
    """

    def __init__(self, guards: Guards, interval: float, able: Mapping[ActionVerb, str]) -> None:
        self._guards, self._interval, self._able = guards, interval, able
        self._progress: dict[_Key, _Progress] = {}

    def update(self, snapshot: Snapshot) -> tuple[list[Action], Action | None]:
        """Return the actions that wait now, of which a new one has no id, and the first due."""
        now, called = snapshot.time, list(wanted(self._guards.site.settings, snapshot))
        known = {_key(x): x for x in snapshot.actions if x.is_waiting}
        keys = [_key(each.action) for each in called]
        self._progress = {x: self._progress.get(x) or _Progress(now) for x in keys}
        ready = (x for x in keys if self._progress[x].refused_until <= now)
        turn = sorted(ready, key=lambda x: self._progress[x].judged_at)[:_JUDGED_PER_PASS]
        waiting, due = list[Action](), None
        for key, (action, needs_person) in zip(keys, called, strict=True):
            progress, is_automatic = self._progress[key], self._is_automatic(action)
            if before := known.get(key):
                news = {x: getattr(action, x) for x in ("comment", "incident", "is_rollback")}
                counted = before.counted if before.incident == action.incident else None
                action = replace(before, counted=counted, **news)
            if action.verb.takes_out:
                action = replace(action, actuator=self._able.get(action.verb))
            if key in turn:
                # Had the earlier proposals been carried out, there would be less to spare.
                earlier = [
                    x for x in waiting if x.state is ActionState.PROPOSED and not is_automatic
                ]
                assessment = self._guards.judge(snapshot, action, as_if=earlier)
                progress.judged_at, progress.cost_with = now, assessment.cost_with
                action = _judged(action, assessment, now, needs_person if is_automatic else None)
                has_waited = now - progress.since >= _WAIT_SWEEPS * self._interval
                if is_automatic and not action.problem and (has_waited or action.is_rollback):
                    due = len(waiting) if due is None else due
            elif not before:
                action = replace(action, problem="the guards have yet to judge it")
            if action.proposed_at is not None and action.verb.takes_out and action.incident:
                action = _with_saving(snapshot, action, progress.cost_with)
            waiting.append(action)
        return waiting, None if due is None else waiting[due]

    def postpone(self, action: Action, until: float) -> None:
        """Leave an action as it is for a while, after a refusal that needed its device."""
        self._progress[_key(action)].refused_until = until

    def _is_automatic(self, action: Action) -> bool:
        verb = action.verb if action.verb.takes_out else action.verb.opposite
        is_allowed = verb in self._guards.site.settings.automatic or action.is_rollback
        return is_allowed and verb in self._able


def _key(action: Action) -> _Key:
    return action.verb, frozenset(action.identities), action.undoes


def _judged(action: Action, assessment: Assessment, now: float, note: str | None) -> Action:
    """A tripped breaker leaves an action to a person, so it is still proposed."""
    refusals = assessment.refusals()
    is_blocked = any(x.guard is not Guard.BREAKER for x in refusals)
    state = ActionState.BLOCKED if is_blocked else ActionState.PROPOSED
    return replace(
        action,
        state=state,
        at=action.at if state is action.state else now,
        problem="; ".join(x.reason for x in refusals) or (note and f"it needs a person: {note}"),
        proposed_at=action.proposed_at or (None if is_blocked else now),
    )


def _with_saving(snapshot: Snapshot, action: Action, cost_with: Range) -> Action:
    """Add the GPU-hours that a proposal would have saved since it was last counted."""
    now, incident = snapshot.time, next(x for x in snapshot.incidents if x.id == action.incident)
    impact, saved = incident.impact, NOTHING
    if action.counted:
        hosts, links = called_for(snapshot.wiring, incident.findings)
        share = 1 / len(links if action.verb.on_link else hosts)
        lost = Range.across(sub, impact.gpu_hours_lost, action.counted[1]) * share
        starts = (x.job.start for x in snapshot.jobs if x.running and x.job.name in impact.jobs)
        if action.verb.on_link:
            spent = cost_with * (min(max(now - action.counted[0], 0), _MAX_GAP) / HOUR)
            ends = lost.low - spent.high, lost.expected - spent.expected, lost.high - spent.low
            saved = Range(*ends)
        elif min((x or 0 for x in starts), default=0) > (action.proposed_at or now):
            saved = lost  # A drain spares only the jobs that start after it.
    counted = now, impact.gpu_hours_lost
    return replace(action, would_have_saved=action.would_have_saved + saved, counted=counted)
