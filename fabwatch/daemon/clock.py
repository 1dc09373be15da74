"""The daemon's clock, which ignores short jumps of the host's, and redating after a lasting one."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from fabwatch.model.controls import Silence
from fabwatch.model.incident import Incident
from fabwatch.store.checkpoint import CLOCK_SLACK, ClockChange
from fabwatch.util.units import MINUTE, duration_text, iso_time

FOLLOW_JUMP_AFTER = MINUTE  # A jump is followed only once it has lasted this long.
_TOLERANCE = 2.0  # Seconds. A leap second does not count as a jump.
_SLEW = 0.05  # The clock runs this much slow to lose a lead: one minute in twenty minutes.

log = logging.getLogger(__name__)


class Clock(Protocol):
    """A source of time. The demo has one that starts in the past and runs at `speed`."""

    speed: float

    def now(self) -> float: ...


class _Offset(NamedTuple):
    """Wall time minus monotonic time. After `since`, it slews from `start` down to `target`."""

    since: float
    start: float
    target: float

    def at(self, running: float) -> float:
        return max(self.target, self.start - _SLEW * (running - self.since))


class SteadyClock:
    """Wall time that advances monotonically and steps only in `follow`: the engine needs that."""

    speed = 1.0

    def __init__(
        self, wall: Callable[[], float] = time.time, monotonic: Callable[[], float] = time.monotonic
    ) -> None:
        self.wall, self._monotonic = wall, monotonic
        self._jump: _Offset | None = None
        self._offset = self._read()  # Replaced whole, since any thread may ask the time.

    def now(self) -> float:
        offset, running = self._offset, self._monotonic()
        return running + offset.at(running)

    def not_before(self, moment: float) -> None:
        if (lead := moment - self.now()) > 0:
            log.warning(
                "the host's clock is %s behind the stored state: running slow until they agree",
                duration_text(lead),
            )
            running = self._monotonic()
            self._offset = _Offset(running, moment - running, self._offset.target)

    def check(self) -> float | None:
        """Compare with the host's clock. If that has jumped, return how many seconds ago."""
        host, jump = self._read(), self._jump
        if abs(host.target - self._offset.target) <= _TOLERANCE:
            if jump:
                lasted = duration_text(host.since - jump.since)
                log.warning("the host's clock is back after %s: the jump was ignored", lasted)
            self._slew_to(host)
            return None
        lead = self._offset.at(host.since) - host.target
        if not jump or abs(host.target - jump.target) > _TOLERANCE:
            jump = self._jump = host
            log.warning(
                "the host's clock jumped %s %s, to %s: ignoring that unless it lasts",
                duration_text(abs(host.target - self._offset.target)),
                "forward" if host.target > self._offset.target else "back",
                iso_time(round(host.since + host.target)),
            )
        if host.since - jump.since >= FOLLOW_JUMP_AFTER and -_TOLERANCE <= lead <= CLOCK_SLACK:
            log.warning("the host's clock has stayed there: running slow until they agree")
            self._slew_to(host)
            return None
        return host.since - jump.since

    def follow(self) -> None:
        self._offset, self._jump = self._read(), None
        log.warning("following the host's clock to %s", iso_time(round(self.now())))

    def _slew_to(self, host: _Offset) -> None:
        self._offset, self._jump = host._replace(start=self._offset.at(host.since)), None

    def _read(self) -> _Offset:
        wall, running = self.wall(), self._monotonic()
        return _Offset(running, wall - running, wall - running)


def redate_silence(silence: Silence, now: float, change: ClockChange) -> Silence:
    """Move a silence onto the new clock. An active one keeps the time that it had left."""
    if change.undone and silence.holds_at(now) and not silence.moved:
        return replace(silence, report=None)  # A window may have seemed to end.
    if not silence.holds_at(change.was):
        is_too_late = silence.resumes is not None and now < change.was
        return (is_too_late and silence.occurrence_from(now)) or silence
    shift = now - change.was
    starts, ends = silence.starts + shift, silence.ends + shift
    resumes = silence.resumes and ends
    return replace(silence, starts=starts, ends=ends, resumes=resumes, moved=not change.undone)


def redate_incident(incident: Incident, now: float, change: ClockChange) -> Incident:
    """Move an incident onto the new clock. Its past changes only if the old clock was wrong."""
    cleared_at = incident.cleared_at and min(incident.cleared_at, now)
    if not change.undone:  # With `cleared_at` in the future, an open incident could not resolve.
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
