"""Adds up a fault that comes and goes, and keeps it reported between its episodes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import column
from fabwatch.engine.common.port_rows import PortLog
from fabwatch.model.rules import Rules
from fabwatch.model.rules.by_link import LinkRules
from fabwatch.model.rules.links import EpisodeWindow
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, anywhere, which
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


class Episodes(PortLog):
    """The recent episodes of one fault, a row for each. Healthy ports have no rows.

    A port is `recurring` once it has enough episodes in one of the windows. A long episode counts
    as several.
    """

    began = column(np.float64, np.nan)  # The start of its first sample.
    last = column(np.float64, np.nan)  # The end of its latest.
    span = column(np.float32, 0)
    total = column(np.float32, 0)
    peak = column(np.float32, -np.inf)
    ongoing = column(np.bool_, True)

    def __init__(self, windows: Callable[[Rules], Sequence[EpisodeWindow]]) -> None:
        """`windows` picks them from a link's rules."""
        super().__init__()
        self._windows = windows
        self.recurring: dict[int, Recurrence] = {}

    def memory(self, rules: Rules) -> float:
        """Return for how long a link with these rules keeps an episode."""
        return max((window.within for window in self._windows(rules)), default=0)

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self.recurring = codec.value("recurring", dict[int, Recurrence], self.recurring)

    def forget(self, ports: Indices) -> None:
        super().forget(ports)
        if ports.size and self.recurring:
            for port in self.recurring.keys() & ports.tolist():
                del self.recurring[port]

    def expire(self, rules: LinkRules, now: float, renewed: Indices) -> None:
        """Drop what is too old, and all of the `renewed` ports. Call this in every step."""
        self.forget(renewed)
        if self.size and anywhere(old := self.last < now - rules.each(self.memory, self.port)):
            self.drop(old)
        if self.recurring:
            self.recurring = {port: x for port, x in self.recurring.items() if now < x.until}

    def end(self, is_over: Callable[[Indices], Bools]) -> None:
        """End the episodes of the ports that are seen to be well again."""
        if anywhere(self.ongoing):
            rows = which(self.ongoing)
            self.ongoing[rows] = ~is_over(self.port[rows])

    def excuse(self, disturbed_at: Doubles) -> None:
        """Drop the brief episodes that came just as their link went down or trained."""
        if self.size:
            at, margin = disturbed_at[self.port], self.span + MINUTE
            near = (self.began - margin < at) & (at < self.last + margin)
            self.drop(near & (self.last - self.began <= 2 * margin))

    def add(
        self,
        rules: LinkRules,
        ports: Indices,
        at: Doubles,
        span: Floats,
        sizes: Floats,
        warned: Bools | bool = False,
    ) -> None:
        """Record a faulty sample of each of these ports, which are in ascending order.

        For a port that is `warned` of anyway, a prompt second one is enough: its alert would flap.
        """
        for own, chosen in rules.split(ports) if ports.size else ():
            if windows := self._windows(own):
                some = np.broadcast_to(warned, len(ports))[chosen]
                self._add(windows, ports[chosen], at[chosen], span[chosen], sizes[chosen], some)

    def _add(
        self,
        windows: Sequence[EpisodeWindow],
        ports: Indices,
        at: Doubles,
        span: Floats,
        sizes: Floats,
        warned: Bools,
    ) -> None:
        rows = which(np.isin(self.port, ports))
        latest = np.full(len(ports), -1)
        np.maximum.at(latest, ports.searchsorted(self.port[rows]), rows)
        new = latest < 0
        old = latest[~new]
        new[~new] = ~self.ongoing[old] & ((at - span)[~new] - self.began[old] >= _BRIEF)
        latest[new] = added = self.size + np.arange(np.count_nonzero(new))
        self.append(ports[new], began=(at - span)[new])
        self.last[latest], self.span[latest], self.ongoing[latest] = at, span, True
        self.total[latest] += sizes
        self.peak[latest] = np.maximum(self.peak[latest], sizes)
        if len(rows) + len(added) > len(ports) or self.recurring:
            self._judge(windows, ports, at, np.concatenate([rows, added]), warned)

    def _judge(
        self,
        windows: Sequence[EpisodeWindow],
        ports: Indices,
        at: Doubles,
        rows: Indices,
        warned: Bools,
    ) -> None:
        owner = ports.searchsorted(self.port[rows])
        age = at[owner] - self.last[rows]
        # Its first and last samples may have caught only a moment of it.
        lasted = np.maximum(self.last[rows] - self.began[rows] - 2 * self.span[rows], 0)
        within = np.zeros(len(ports))  # The shortest window that has enough.
        for window in sorted(windows, key=lambda window: -window.within):
            weight = np.minimum(1 + lasted // _BRIEF, window.episodes / _MIN_EPISODES)
            score = np.bincount(owner, np.maximum(weight, 1) * (age <= window.within))
            within[score >= window.episodes - 1e-6] = window.within
        relapsed = warned & (np.bincount(owner, age <= _RELAPSE) > 1)
        within[relapsed & (within == 0)] = _RELAPSE
        known = np.isin(ports, list(self.recurring))
        for index in which(known | (within > 0)).tolist():
            port = ports.item(index)
            own = rows[owner == index]
            oldest = self.recurring[port].since if known[index] else at[index] - within[index]
            self.recurring[port] = self._recurrence(own[self.last[own] >= oldest])

    def _recurrence(self, rows: Indices) -> Recurrence:
        began, last = self.began[rows], self.last[rows]
        gap = (began[1:] - last[:-1] + self.span[rows[1:]]).max(initial=0)
        quiet = max(_MIN_QUIET, min(_QUIET_GAPS * gap, max(DAY, 2 * gap)))
        total, peak = float(self.total[rows].sum()), float(self.peak[rows].max())
        end = last.item(-1)
        return Recurrence(began.item(0), end, len(rows), total, peak, end + float(quiet))
