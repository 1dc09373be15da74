"""Carries log lines from agents to the daemon once each, though reports are lost and repeated.

An agent numbers its lines, and repeats the recent ones in every report. The daemon keeps the
number of the next line that it expects from each agent.
"""

import secrets
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from fabwatch.formats.agent_lines import decode_line, encode_line, shifted
from fabwatch.formats.agent_report import NumberedLines
from fabwatch.formats.logs.storms import summarise
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.log_line import LogLine
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.errors import ParseError
from fabwatch.util.units import DAY, HOUR, list_some, plural

_NEW_IN_A_REPORT = 200
_REPEATED = 600  # So each line is in at least four reports.
_REPEATED_FOR = HOUR
_MAX_UNSENT = 2000  # The rest of a backlog waits in its log.
_MIN_SKEW = 2.0  # Seconds. A smaller difference may be the report's delay, and not the clock's.
_FORGET_AFTER = 30 * DAY
_LOSS_SHOWN_FOR = DAY


class Outbox:
    """An agent's lines that are unsent, or recent enough to repeat."""

    def __init__(self) -> None:
        self._series, self._first = secrets.token_hex(8), 0
        self._lines: list[str] = []
        self._sent_at: list[float] = []  # For the first lines, which the broker has accepted.
        self._released: int | None = None  # How many may be sent. None if it reads no log.

    @property
    def is_full(self) -> bool:
        return len(self._lines) - len(self._sent_at) >= _MAX_UNSENT

    def sync_state(self, codec: StateCodec) -> None:
        self._series = codec.value("series", str, self._series)
        self._first = codec.value("first", int, self._first)
        self._lines = codec.value("lines", list[str], self._lines)
        self._sent_at = codec.value("sent_at", list[float], self._sent_at)

    def add(self, lines: Iterable[LogLine]) -> None:
        self._lines += map(encode_line, lines)

    def release(self) -> None:
        """Let the lines be sent. Save them first, or a crash could give their numbers to others."""
        self._released = len(self._lines)

    def renumber(self) -> None:
        """Start a new series, because the stored numbers may have been used already."""
        self._series = secrets.token_hex(8)

    def next_report(self, now: float) -> NumberedLines | None:
        if self._released is None:
            return None
        expired = sum(abs(now - each) > _REPEATED_FOR for each in self._sent_at)
        old = max(expired, len(self._sent_at) - _REPEATED)
        del self._lines[:old], self._sent_at[:old]
        self._first, self._released = self._first + old, self._released - old
        lines = self._lines[: min(len(self._sent_at) + _NEW_IN_A_REPORT, self._released)]
        # With no lines, `first` still tells a daemon that was away how many it missed.
        return NumberedLines(series=self._series, first=self._first, lines=tuple(lines))

    def accepted(self, report: NumberedLines, now: float) -> None:
        self._sent_at += [now] * (len(report.lines) - len(self._sent_at))


class _Expected(NamedTuple):
    series: str
    number: int  # Of the next line.
    heard: float = 0
    latest: float = 0  # The time of the latest line, by the agent's clock.
    known_until: float = 0  # The same for the series before, whose lines this one may have again.


class Inbox:
    """The daemon's record of which lines each agent has delivered."""

    def __init__(self, name: str) -> None:
        self._source = SourceInfo(f"{name}/log")
        self._expected: dict[str, _Expected] = {}  # By topic.
        self._consumed: dict[str, _Expected] = {}
        self._changed: set[str] = set()
        self._lines: list[LogLine] = []
        self._lost: dict[str, tuple[int, float]] = {}  # How many and when, by agent.

    def sync_state(self, codec: StateCodec) -> None:
        self._consumed = codec.pairs("positions", str, _Expected, self._consumed)
        if codec.loading:
            newest = max((x.heard for x in self._consumed.values()), default=0)
            recent = (x for x in self._consumed.items() if newest - x[1].heard < _FORGET_AFTER)
            self._consumed = dict(recent)
            self._expected = dict(self._consumed)

    def read(self, topic: str, agent: str, given: NumberedLines, skew: float, now: float) -> None:
        """Take the new lines of an agent's latest report. `skew` turns its times into ours."""
        end = given.first + len(given.lines)
        known = self._expected.get(topic) or _Expected(given.series, given.first)
        # A report with room to spare has the agent's last line. If we are past that line, the
        # agent's state was restored from an old copy.
        is_behind = len(given.lines) < _NEW_IN_A_REPORT and end < known.number
        if known.series != given.series or is_behind:
            first = given.first if known.series == given.series else 0
            known = _Expected(given.series, first, 0, known.latest, known.latest)
        if end <= known.number and known.heard:
            return
        # Whole seconds, so that a line which is given again after a crash has the same time.
        skew = round(skew) if abs(skew) > _MIN_SKEW else 0
        lost, latest = max(given.first - known.number, 0), known.latest
        for text in given.lines[max(known.number - given.first, 0) :]:
            try:
                line = decode_line(text)
            except ParseError:
                lost += 1
                continue
            assert line.time
            if line.time > known.known_until:
                self._lines.append(shifted(line, skew, now))
                latest = max(latest, min(line.last_time or line.time, now - skew + _MIN_SKEW))
        if lost:
            self._lost[agent] = self._lost.get(agent, (0, now))[0] + lost, now
        self._expected[topic] = known._replace(number=end, heard=now, latest=latest)
        self._changed.add(topic)

    def summarise(self) -> None:
        self._lines = summarise(self._lines)

    def drain(self, now: float) -> list[Batch]:
        if not self._changed:
            return []
        numbers = {topic: self._expected[topic] for topic in self._changed}
        lines, self._lines, self._changed = self._lines, [], set()
        acknowledge = partial(self._consumed.update, numbers)
        return [Batch(self._source, (), now, lines=lines, acknowledge=acknowledge)]

    def note(self, now: float) -> str | None:
        self._lost = {x: each for x, each in self._lost.items() if now - each[1] < _LOSS_SHOWN_FOR}
        if not (count := sum(each[0] for each in self._lost.values())):
            return None
        return (
            f"{plural(count, 'log line')} lost or unreadable ({list_some(sorted(self._lost), 3)})"
        )
