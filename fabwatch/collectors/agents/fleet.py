"""Turns all agents' messages into a few batches. It does no I/O and reads no clock."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from fabwatch.collectors.agents.lines import Inbox
from fabwatch.collectors.agents.table import Placement, Table
from fabwatch.collectors.budget import MAX_PORTS, MAX_PORTS_PER_NODE
from fabwatch.collectors.clocks import ClockFault, wrong_clock
from fabwatch.formats.agent_report import (
    DecodedBatch,
    Head,
    NewerVersionError,
    OversizedError,
    decode,
)
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.source_health import AgentFailure, Exclusion, SourceWarning
from fabwatch.util.arrays import largest
from fabwatch.util.errors import ParseError
from fabwatch.util.units import DAY, list_some, plural, printable

_DELAYS_KEPT = 6
_OVERDUE = 2  # Intervals.
_SKEW = 60  # Seconds.
_FAREWELL_REASONS = {"goodbye": "was stopped", "will": "lost its connection to the broker"}
_MAX_AGENTS = 100_000
_MAX_TABLES = 64
_TOO_MANY = "beyond this daemon's limits"


class AgentState:
    """Tracks one agent: the order of its reports, its clock offset and its failures."""

    def __init__(self, number: int, name: str, head: Head, arrived: float) -> None:
        self.number, self.name = number, name
        self.head, self.last_seen = head, arrived
        self.places: dict[str, Placement] = {}  # By source.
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


class Message(NamedTuple):
    topic: str
    payload: bytes
    arrived: float


class HeartbeatCheck(NamedTuple):
    """The fields of a `SourceHealth` that come from the agents."""

    note: str
    absences: tuple[AgentFailure, ...]
    targets: int
    failing: int
    warnings: tuple[SourceWarning, ...]
    exclusions: tuple[Exclusion, ...]


class Fleet:
    def __init__(self, name: str) -> None:
        self._name = name
        self._agents: dict[str, AgentState] = {}  # By topic.
        self._numbers = itertools.count(1)
        self._tables: dict[tuple[int, str], Table] = {}
        self._postponed: list[Message] = []
        self._last_unreadable = ""
        self.ignored: Counter[str] = Counter()
        self.lines = Inbox(name)

    def __len__(self) -> int:
        return len(self._agents)

    def gather(self, messages: Iterable[Message]) -> list[Batch]:
        """Return batches with the latest new sample of each port."""
        waiting, self._postponed = self._postponed, []
        new_topics = set()
        for message in itertools.chain(waiting, messages):
            # A first sample is only a baseline, so a later one must not take its place.
            if message.topic in new_topics:
                self._postponed.append(message)
            elif self._read(message):
                new_topics.add(message.topic)
        self.lines.summarise()
        return [batch for _, table in sorted(self._tables.items()) for batch in table.drain()]

    def check_heartbeats(self, now: float, reconnected_by: float) -> HeartbeatCheck:
        agents = {topic: x for topic, x in self._agents.items() if now - x.last_seen < DAY}
        self._agents = agents
        absences = tuple(x for each in agents.values() for x in each.failures(now, reconnected_by))
        skewed = {x.name: since for x in agents.values() if (since := x.clock_fault.since(now))}
        groups = {
            "silent": [x.agent for x in absences if not (x.announced or x.collector)],
            "stopped": [x.agent for x in absences if x.announced],
            "failing": [f"{x.collector} on {x.agent}" for x in absences if x.collector],
            "clock-skewed": list(skewed),
        }
        notes = [plural(len(agents), "agent") if agents else "no agent has published yet"]
        notes += [
            f"{len(x):,} {word} ({list_some(sorted(x), 3)})" for word, x in groups.items() if x
        ]
        if self.ignored:
            counts = ", ".join(f"{count:,} {why}" for why, count in sorted(self.ignored.items()))
            notes.append(f"messages ignored: {counts}{self._last_unreadable}")
        notes += filter(None, [self.lines.note(now)])
        failing = len({absence.agent for absence in absences})
        warnings = (wrong_clock(sorted(skewed), min(skewed.values())),) if skewed else ()
        exclusions = _exclusions(agents.values())
        return HeartbeatCheck(
            "; ".join(notes), absences, len(agents), failing, warnings, exclusions
        )

    def _read(self, message: Message) -> bool:
        """Read one message, and return whether it held its agent's first samples."""
        topic, payload, arrived = message
        agent = self._agents.get(topic)
        known = {x.layout.digest: x.layout for x in agent.places.values()} if agent else {}
        try:
            head, readings = decode(payload, known)
        except ParseError as error:
            kinds = {NewerVersionError: "of a newer version", OversizedError: "oversized"}
            self.ignored[kinds.get(type(error), "malformed")] += 1
            self._last_unreadable = f" (the last unreadable was on {printable(topic[:200])})"
            return False
        lines, head = head.log, head.model_copy(update={"log": None}) if head.log else head
        reason = agent.reason_to_ignore(head, arrived) if agent else None
        if not (reason or self._has_room(agent, readings)):
            reason = _TOO_MANY
        if reason:
            self.ignored[reason] += 1
            return False
        if agent:
            agent.update(head, arrived)
        elif head.farewell:
            return False
        else:
            name = printable(unquote(topic.rpartition("/")[2])[:255])
            agent = self._agents[topic] = AgentState(next(self._numbers), name, head, arrived)
        if lines:
            skew = head.sent + agent.offset - head.wall
            self.lines.read(topic, agent.name, lines, skew, arrived)
        is_first = bool(readings) and not agent.places
        for reading in readings:
            self._put(agent, reading)
        return is_first

    def _has_room(self, agent: AgentState | None, readings: Sequence[DecodedBatch]) -> bool:
        if not agent and len(self._agents) >= _MAX_AGENTS:
            return False
        placed = [place.layout for place in agent.places.values()] if agent else []
        new = [reading.layout for reading in readings if reading.layout not in placed]
        if not new:
            return True
        listed = sum(len(reading.layout.ports) for reading in readings)
        if agent and agent.rows > listed + MAX_PORTS_PER_NODE:  # Its port names keep changing.
            return False
        tables = self._tables.keys() | {(layout.rank, layout.kind) for layout in new}
        ports = sum(map(len, self._tables.values())) + sum(len(layout.ports) for layout in new)
        return len(tables) <= _MAX_TABLES and ports <= MAX_PORTS

    def _put(self, agent: AgentState, reading: DecodedBatch) -> None:
        layout = reading.layout
        place = agent.places.get(layout.source)
        if not place or place.layout is not layout:
            key = layout.rank, layout.kind
            if key not in self._tables:
                self._tables[key] = Table(
                    SourceInfo(f"{self._name}/{layout.kind}/{layout.rank}", layout.rank)
                )
            table, before = self._tables[key], len(self._tables[key])
            place = agent.places[layout.source] = table.place(agent.number, layout)
            agent.rows += len(table) - before
            agent.nodes |= {port.node for port in layout.ports}
        place.table.put(place, agent.redate(reading), agent.number, agent.head.run, agent.offset)


def _exclusions(agents: Iterable[AgentState]) -> tuple[Exclusion, ...]:
    """Make one exclusion for each set of patterns, covering the nodes of the agents that use it."""
    nodes: dict[tuple[tuple[str, ...], tuple[str, ...]], set[str]] = {}
    for agent in agents:
        for patterns in agent.head.exclude:
            nodes.setdefault(patterns, set()).update(agent.nodes)
    return tuple(Exclusion(*patterns, frozenset(each)) for patterns, each in nodes.items())
