"""Moves incidents and silences onto a clock that has jumped."""

from dataclasses import replace

from fabwatch.model.controls import Silence
from fabwatch.model.incident import Incident
from fabwatch.store.checkpoint import ClockChange


def moved_silence(silence: Silence, now: float, change: ClockChange) -> Silence:
    """One that was in force keeps the time that it had left."""
    if change.undone and silence.holds_at(now) and not silence.moved:
        return replace(silence, report=None)  # A window may have seemed to end.
    if not silence.holds_at(change.was):
        return silence
    shift = now - change.was
    starts, ends = silence.starts + shift, silence.ends + shift
    return replace(silence, starts=starts, ends=ends, moved=not change.undone)


def moved_incident(incident: Incident, now: float, change: ClockChange) -> Incident:
    """Its dates are rewritten only once the other clock is known to have been the wrong one."""
    cleared_at = incident.cleared_at and min(incident.cleared_at, now)
    if not change.undone:  # An open one would otherwise wait for that time to resolve.
        return incident if incident.resolved_at else replace(incident, cleared_at=cleared_at)
    resolved_at = incident.resolved_at
    if resolved_at and not incident.opened_at <= resolved_at <= now:
        resolved_at = cleared_at = now
    return replace(
        incident,
        began_at=min(incident.began_at, now),
        opened_at=min(incident.opened_at, now),
        resolved_at=resolved_at,
        cleared_at=cleared_at,
        findings=tuple(replace(x, began_at=min(x.began_at, now)) for x in incident.findings),
    )
