"""The daemon's time: the host's, without its jumps."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from fabwatch.store.checkpoint import CLOCK_SLACK
from fabwatch.util.units import MINUTE, duration_text, iso_time

HOLD = MINUTE  # A jump that is undone sooner is never followed.
_TOLERANCE = 2.0  # Seconds. A leap second is no jump.
_SLEW = 0.05  # Running this much slow, it sheds a lead of one minute in twenty.

log = logging.getLogger(__name__)


class Clock(Protocol):
    """The demo's runs faster, and starts in the past."""

    speed: float

    def now(self) -> float: ...


class _Offset(NamedTuple):
    """Of wall time from monotonic time. From `since`, it slews from `start` down to `target`."""

    since: float
    start: float
    target: float

    def at(self, running: float) -> float:
        return max(self.target, self.start - _SLEW * (running - self.since))


class SteadyClock:
    """Counts monotonic time. It steps only in `follow`, since the engine cannot go back."""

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
        if host.since - jump.since >= HOLD and -_TOLERANCE <= lead <= CLOCK_SLACK:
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
