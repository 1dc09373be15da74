"""Checks a source's timestamps against the daemon's clock.

The engine accepts only samples that are later than the last. One sample from the future would
therefore block the true samples of every source until that time.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fabwatch.model.batch import Batch
from fabwatch.model.finding import Severity
from fabwatch.model.remedy import Remedy, Verb
from fabwatch.model.source_health import SourceWarning
from fabwatch.model.topology import Port
from fabwatch.util.units import MINUTE, duration_text, list_some

MAX_AHEAD = 20.0  # Seconds. A smaller error is not reported.
_MAX_LAG = 10 * MINUTE  # From taking a sample to serving it, for a source that sweeps slowly.
_FAULT_LASTS = 10 * MINUTE


class ClockFault:
    """Records when a clock was found wrong. One bad time stays visible for some minutes."""

    def __init__(self) -> None:
        self._first = self._last = -math.inf

    def record(self, now: float) -> None:
        self._first, self._last = self.since(now) or now, now

    def since(self, now: float) -> float | None:
        return self._first if now - self._last < _FAULT_LASTS else None


class SourceClock:
    """Replaces the impossible timestamps of a source's new samples with their arrival time."""

    def __init__(self) -> None:
        self.fault, self.error = ClockFault(), ""
        self._ports: tuple[Port, ...] = ()
        self._stated = self._given = np.zeros(0)
        self._read_at = -math.inf

    def redate(self, batch: Batch, now: float) -> Batch:
        """Correct a batch's times. A repeated sample keeps its time, and a row with none has 0."""
        stated = np.broadcast_to(batch.time, len(batch.ports))
        before, given = self._stated, self._given
        if batch.ports is not self._ports:
            rows = {port.identity: row for row, port in enumerate(self._ports)}
            old = np.array([rows.get(port.identity, -1) for port in batch.ports], np.intp)
            before, given = np.append(before, 0)[old], np.append(given, 0)[old]
        new = (stated != before) & (stated > 0)
        # A sample that the last reading lacked cannot be much older than that reading.
        behind = new & (before > 0) & (stated < self._read_at - _MAX_LAG)
        wrong = behind | (new & (stated > now + MAX_AHEAD))
        if wrong.any():
            offset = float(np.median(stated[wrong])) - now
            self.error = f"{duration_text(abs(offset))} {'ahead' if offset > 0 else 'behind'}"
            self.fault.record(now)
        time = np.where(new, np.where(behind, now, np.minimum(stated, now)), given)
        self._ports, self._read_at = batch.ports, now
        self._stated, self._given = np.where(new, stated, before), time
        return replace(batch, time=time)


def wrong_clock(names: Sequence[str], since: float, error: str = "wrong") -> SourceWarning:
    return SourceWarning(
        topic="clock",
        severity=Severity.INFO,
        since=since,
        summary=f"the clock of {list_some(names)} is {error}",
        cause="Its timestamps are wrong, so fabwatch dates its samples by when they arrive.",
        remedy=Remedy(Verb.CHECK_NTP, detail=list_some(names)),
    )
