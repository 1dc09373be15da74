"""Adds up a fault that comes and goes, and keeps it reported between its episodes."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import Part
from fabwatch.engine.common.port_rows import sync_records
from fabwatch.model.rules import Rules
from fabwatch.model.rules.by_link import LinkRules
from fabwatch.model.rules.links import EpisodeWindow
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Doubles, Indices
from fabwatch.util.units import DAY, HOUR, MINUTE, duration_text, rounded

_BRIEF = 2 * MINUTE  # Episodes begin at least this far apart, so that one flicker counts once.
_MIN_EPISODES = 3  # However long they last.
# A fault is over after this many of its longest gaps. If its episodes come at random, the gap
# after the third is longer than that 4 times in 100, and later gaps ever more rarely.
_QUIET_GAPS = 6
_MIN_QUIET = 30 * MINUTE
_RELAPSE = 6 * HOUR  # A warning that returns later than this reopens its incident instead.


class Recurrence(NamedTuple):
    """The episodes of one port whose fault keeps coming back."""

    since: float
    last: float
    episodes: int
    total: float  # Of the samples' sizes.
    peak: float  # The size of the worst sample.
    until: float  # When it clears, unless it comes back.

    @property
    def text(self) -> str:
        return f"{self.episodes} times in {duration_text(self.last - self.since)}"

    @property
    def evidence(self) -> dict[str, object]:
        hours = rounded((self.last - self.since) / 3600)
        return {"episodes": self.episodes, "episode_hours": hours}


@dataclass(slots=True)
class Episode:
    port: int = 0
    began: float = math.nan  # The start of its first sample.
    last: float = math.nan  # The end of its latest.
    span: float = 0.0
    total: float = 0.0
    peak: float = -math.inf
    ongoing: bool = True

    def is_brief_at(self, time: float) -> bool:
        margin = self.span + MINUTE
        is_near = self.began - margin < time < self.last + margin
        return is_near and self.last - self.began <= 2 * margin


class Episodes(Part):
    """The recent episodes of one fault. Healthy ports have none, so they are plain objects.

    A port is `recurring` once it has enough episodes in one of the windows. A long episode counts
    as several.
    """

    def __init__(self, windows: Callable[[Rules], Sequence[EpisodeWindow]]) -> None:
        """`windows` picks them from a link's rules."""
        self._windows = windows
        self.by_port: dict[int, list[Episode]] = {}  # The oldest first.
        self.ongoing: set[int] = set()  # The ports whose latest episode has not ended.
        self.recurring: dict[int, Recurrence] = {}
        # A heap of when to look for each port's old episodes, and the rules that it follows from.
        self._due: list[tuple[float, int]] = []
        self._rules: LinkRules | None = None

    def memory(self, rules: Rules) -> float:
        """Return for how long a link with these rules keeps an episode."""
        return max((window.within for window in self._windows(rules)), default=0)

    @cached_property
    def peaks(self) -> tuple[Indices, Doubles]:
        """Every episode's port, in ascending order, and its peak."""
        every = [x for _, own in sorted(self.by_port.items()) for x in own]
        return np.array([x.port for x in every], np.intp), np.array([x.peak for x in every])

    def sync_state(self, codec: StateCodec) -> None:
        every = sync_records(codec, Episode, [x for own in self.by_port.values() for x in own])
        self.recurring = codec.value("recurring", dict[int, Recurrence], self.recurring)
        if codec.loading:
            self.by_port, self._rules = {}, None
            for each in every:
                self.by_port.setdefault(each.port, []).append(each)
            self.ongoing = {each.port for each in every if each.ongoing}

    def erase(self, ports: Indices) -> None:
        self.forget(ports)

    def forget(self, ports: Indices) -> None:
        for port in ports.tolist() if self.by_port or self.recurring else ():
            self.keep(port, [])
            self.recurring.pop(port, None)

    def keep(self, port: int, episodes: list[Episode]) -> None:
        """Drop all of a port's episodes but these."""
        if len(episodes) == len(self.by_port.get(port, ())):
            return
        vars(self).pop("peaks", None)
        if episodes:
            self.by_port[port] = episodes
        else:
            self.by_port.pop(port, None)
        if not (episodes and episodes[-1].ongoing):
            self.ongoing.discard(port)

    def expire(self, rules: LinkRules, now: float, renewed: Indices) -> None:
        """Drop what is too old, and all of the `renewed` ports. Call this in every step."""
        if renewed.size:
            self.forget(renewed)
        if rules is not self._rules:
            self._rules, self._due = rules, [(-math.inf, port) for port in sorted(self.by_port)]
        while self._due and self._due[0][0] < now:
            _, port = heapq.heappop(self._due)
            memory = self.memory(rules.of(port))
            self.keep(
                port, own := [x for x in self.by_port.get(port, ()) if x.last + memory >= now]
            )
            if own:
                heapq.heappush(self._due, (own[0].last + memory, port))
        if self.recurring:
            self.recurring = {port: x for port, x in self.recurring.items() if now < x.until}

    def end(self, is_over: Callable[[int], object]) -> None:
        """End the episodes of the ports that are seen to be well again."""
        for port in list(filter(is_over, self.ongoing)) if self.ongoing else ():
            self.ongoing.remove(port)
            self.by_port[port][-1].ongoing = False

    def excuse(self, disturbed_at: Doubles) -> None:
        """Drop the brief episodes that came just as their link went down or trained."""
        for port, own in list(self.by_port.items()) if self.by_port else ():
            if (at := disturbed_at.item(port)) > -math.inf:
                self.keep(port, [x for x in own if not x.is_brief_at(at)])

    def add(
        self, rules: LinkRules, port: int, at: float, span: float, size: float, warned: bool = False
    ) -> None:
        """Record a faulty sample.

        For a port that is `warned` of anyway, a prompt second one is enough: its alert would flap.
        """
        if not (windows := self._windows(rules.of(port))):
            return
        if not (own := self.by_port.setdefault(port, [])):
            heapq.heappush(self._due, (-math.inf, port))
        if not own or (not own[-1].ongoing and at - span - own[-1].began >= _BRIEF):
            own.append(Episode(port, at - span))
        latest = own[-1]
        latest.last, latest.span, latest.ongoing = at, span, True
        latest.total, latest.peak = latest.total + size, max(latest.peak, size)
        self.ongoing.add(port)
        vars(self).pop("peaks", None)
        if known := self.recurring.get(port):
            self.recurring[port] = _recurrence([x for x in own if x.last >= known.since])
        elif len(own) > 1 and (within := _recurs_within(windows, own, warned)):
            self.recurring[port] = _recurrence([x for x in own if x.last >= at - within])


def _recurs_within(windows: Sequence[EpisodeWindow], own: list[Episode], warned: bool) -> float:
    """Return the shortest window that has enough of a port's episodes, or 0."""
    at = own[-1].last
    for window in sorted(windows, key=lambda window: window.within):
        # Its first and last samples may have caught only a moment of it.
        lasted = [x.last - x.began - 2 * x.span for x in own if at - x.last <= window.within]
        most = window.episodes / _MIN_EPISODES
        if sum(max(min(1 + x // _BRIEF, most), 1) for x in lasted) >= window.episodes - 1e-6:
            return window.within
    return _RELAPSE if warned and at - own[-2].last <= _RELAPSE else 0


def _recurrence(own: list[Episode]) -> Recurrence:
    gap = max([0, *[y.began - x.last + y.span for x, y in pairwise(own)]])
    quiet = max(_MIN_QUIET, min(_QUIET_GAPS * gap, max(DAY, 2 * gap)))
    total, peak, end = sum([x.total for x in own]), max([x.peak for x in own]), own[-1].last
    return Recurrence(own[0].began, end, len(own), total, peak, end + quiet)
