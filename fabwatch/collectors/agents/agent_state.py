"""Tracks one agent: the order of its reports, its clock offset and its failures."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from fabwatch.collectors.agents.table import Place
from fabwatch.collectors.clocks import ClockFault
from fabwatch.formats.agent_report import DecodedBatch, Head
from fabwatch.model.source_health import AgentFailure
from fabwatch.util.arrays import largest
from fabwatch.util.units import printable

_DELAYS_KEPT = 6
_OVERDUE = 2  # Intervals.
_SKEW = 60  # Seconds.
_FAREWELL_REASONS = {"goodbye": "was stopped", "will": "lost its connection to the broker"}


class AgentState:
    def __init__(self, number: int, name: str, head: Head, arrived: float) -> None:
        self.number, self.name = number, name
        self.head, self.last_seen = head, arrived
        self.places: dict[str, Place] = {}  # By source.
        self.nodes: frozenset[str] = frozenset()
        self.offset = arrived - head.sent  # Add this to the agent's times to get ours.
        self._delays = deque([self.offset], _DELAYS_KEPT)
        self._farewell = head.farewell
        self.rows = 0  # The table rows that its ports use, including ports that have gone.
        self.clock_fault = ClockFault()
        self._check_clock()

    def redate(self, reading: DecodedBatch) -> DecodedBatch:
        """Limit sample times to the report's time. A future sample would block the true ones."""
        ahead = largest(reading.time) - self.head.sent
        if ahead > _SKEW:
            self.clock_fault.record(self.last_seen)
        return (
            reading._replace(time=np.minimum(reading.time, self.head.sent))
            if ahead > 0
            else reading
        )

    def reason_to_ignore(self, head: Head, arrived: float) -> str | None:
        """Return "late" or "repeated" for a report that should be ignored, else None."""
        last = self.head
        if head.run < last.run:  # An older run is late, unless the clock went back at a restart.
            replaced = arrived - self.last_seen > _OVERDUE * last.interval and not head.farewell
            return None if replaced else "late"
        if head.run > last.run or head.sequence > last.sequence or head.farewell == "will":
            return None
        return "repeated" if head.sequence == last.sequence else "late"

    def update(self, head: Head, arrived: float) -> None:
        if head.farewell == "will":  # The will was written at the start, so its times are stale.
            self._farewell = self._farewell or head.farewell
            return
        if head.run != self.head.run or head.sent < self.head.sent:
            self._delays.clear()
        # The report that came fastest shows best how the two clocks differ. Small changes are
        # ignored, so that a sample which a slow source repeats keeps its time.
        self._delays.append(arrived - head.sent)
        if abs(min(self._delays) - self.offset) > head.interval / 20:
            self.offset = min(self._delays)
        self.head, self.last_seen, self._farewell = head, arrived, head.farewell
        self._check_clock()

    def failures(self, now: float, reconnected_by: float) -> Iterator[AgentFailure]:
        """List what is failing. Every agent has had time to reconnect by `reconnected_by`."""
        who = self.name, self.nodes, self.head.interval
        if self._farewell or now - self.last_seen > _OVERDUE * self.head.interval:
            reason = _FAREWELL_REASONS.get(self._farewell or "", "has fallen silent")
            yield AgentFailure(
                *who, max(self.last_seen, reconnected_by), reason, self._farewell == "goodbye"
            )
            return
        for collector, since, error in self.head.health:
            if error:
                since = min(since, self.head.sent) + self.offset
                yield AgentFailure(*who, since, printable(error), False, printable(collector))

    def _check_clock(self) -> None:
        if abs(self.head.wall - self.head.sent - self.offset) > _SKEW:
            self.clock_fault.record(self.last_seen)
