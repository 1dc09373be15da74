"""Each link's state, and its history of downs. Several observations of a down become one event."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.common.statistics import copy_where
from fabwatch.engine.ingest.counters import CounterTrack
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.run import Bounce
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Doubles, Floats, Indices, which
from fabwatch.util.identity import IdentityWatcher

if TYPE_CHECKING:
    from fabwatch.engine.ingest.logs.logs import Logs

_MAX_EVENTS_PER_LINK = 64


class DownObservation(NamedTuple):
    """One counter or state shows that a link went down `times` times in (`after`, `by`]."""

    port: int
    signal: str
    after: float
    by: float
    times: int


class Downtime(NamedTuple):
    since: float
    seen: float  # The latest sample that showed it down.


class LinkState(PortArrays):
    down_since = column(np.float64, np.nan)
    up_at = column(np.float64, -np.inf)  # The latest sample that showed the port up.
    changed_at = column(np.float64, -np.inf)
    disabled_until = column(np.float64, -np.inf)  # Infinite while it is shut down.
    shut_at = column(np.float64, -np.inf)  # When its latest shutdown first showed.
    was_isolation = column(np.bool_, False)  # That was fabwatch's, so the time is exact.
    between_transitions = column(np.bool_, False)  # The next transition will be an up.

    def __init__(self, forget_after: float) -> None:
        super().__init__()
        self._forget_after = forget_after
        self._shutdowns = IdentityWatcher()
        self._isolated: list[int] = []
        self.down: dict[int, Downtime] = {}  # Links that should carry data and cannot.
        self.inactive: dict[int, Downtime] = {}  # Down links that are trained but not Active.

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self.down = codec.value("down", dict[int, Downtime], self.down)
        self._isolated = codec.value("isolated", list[int], self._isolated)

    def update(self, now: float, readings: Readings, logs: "Logs") -> list[DownObservation]:
        self.fit(readings.size)
        self._record_shutdowns(readings)
        for port in self._isolated - readings.isolated.keys():
            if readings.latest("enabled")[port] != 0:
                self.disabled_until[port] = now
        self._isolated = list(readings.isolated)
        for port, since in readings.isolated.items():
            self._shut(port, since, is_isolation=True)
        for port, at in readings.restored:  # A crash may have lost the steps that saw it isolated.
            self.disabled_until[port] = max(self.disabled_until[port], at)
        observations = [*self._logged(now, readings, logs), *self._polled(readings)]
        # An XDR cable's planes count their own downs, as lanes.
        for name in (x for x in readings.counters if x.startswith("link_downs")):
            if downs := readings.sampled(name):
                observations += _counted(name, downs, downs.delta)
        if track := readings.sampled("link_transitions"):
            observations += _counted("link_transitions", track, self._downs_among(readings))
        self._find_down_links(now, readings)
        return observations

    def _record_shutdowns(self, readings: Readings) -> None:
        enabled = readings.gauges.get("enabled")
        if (
            enabled
            and enabled.sampled
            and self._shutdowns.changed(readings.wiring, enabled.setting)
        ):
            shut = (enabled.value == 0) & (self.disabled_until < np.inf)
            self.shut_at[shut], self.disabled_until[shut] = enabled.at[shut], np.inf
            self.was_isolation[shut] = False
            back = (self.disabled_until == np.inf) & (enabled.value != 0)
            self.disabled_until[back] = enabled.at[back]

    def _shut(self, port: int, at: float, is_isolation: bool = False) -> None:
        if self.disabled_until[port] < np.inf:
            self.shut_at[port], self.disabled_until[port] = at, np.inf
            self.was_isolation[port] = is_isolation

    def isolated_at(self, ends: Sequence[int]) -> float:
        """When a link was isolated, if that was its latest shutdown. Otherwise -inf."""
        last = max(ends, key=self.shut_at.item)
        return self.shut_at.item(last) if self.was_isolation[last] else -math.inf

    def _logged(self, now: float, readings: Readings, logs: "Logs") -> Iterator[DownObservation]:
        """Apply logged shutdowns, and yield the logged downs that no counter will show."""
        enabled = readings.latest("enabled")
        for port, at in list(logs.shut.items()):
            ends = [port, readings.wiring.far.item(port)]
            if not np.isnan(enabled[port]):  # A source reads that itself.
                del logs.shut[port]
            elif self.up_at[ends].max() > at + logs.max_skew:  # The line of its return was lost.
                del logs.shut[port]
                self.disabled_until[port] = self.up_at[ends].max()
            else:
                self._shut(port, at)
        for port, at in logs.enabled.items():
            self.disabled_until[port] = at
        for each in logs.downs:
            if readings.logged[each.port]:
                self.up_at[each.port] = max(self.up_at[each.port], each.after)
            # A late line may be of a down that a poll has shown, by another clock.
            is_new = readings.logged[each.port] or now - each.by <= 2 * logs.max_skew
            if is_new and not any(map(readings.counts_downs, readings.wiring.ends(each.port))):
                yield each

    def _polled(self, readings: Readings) -> Iterator[DownObservation]:
        up = readings.gauges.get("up")
        if not up or not up.sampled:
            return
        # A port can leave Active only by going down, so Init is the rest of the same outage.
        is_down = (up.value == 0) | ~np.isnan(readings.inactive_since)
        for port in which(is_down == np.isnan(self.down_since)).tolist():
            at = self.changed_at[port] = float(np.fmax(up.at[port], readings.inactive_since[port]))
            self.down_since[port] = at if is_down[port] else np.nan
            if is_down[port] and self.up_at[port] > -np.inf and not readings.logged[port]:
                yield DownObservation(port, "state", self._last_up(readings, port, at), at, 1)
            elif is_down[port]:
                self.between_transitions[port] = True
        copy_where(self.up_at, up.at, (up.value > 0) & ~is_down)

    def _last_up(self, readings: Readings, port: int, before: float) -> float:
        """States may be read less often than counts, so a count that rose dates a down better."""
        times = [self.up_at.item(port)]
        if downs := readings.sampled("link_downs"):
            rose = (end for end in readings.wiring.ends(port) if downs.delta[end] > 0)
            times += (downs.at.item(end) - downs.span.item(end) for end in rose)
        return max((time for time in times if time < before), default=times[0])

    def _downs_among(self, readings: Readings) -> Floats:
        """Count the downs among transitions, which alternate between down and up."""
        track = readings.counters["link_transitions"]
        downs, ports = np.zeros(self.size, np.float32), track.moved
        downs[ports] = (track.delta[ports] + ~self.between_transitions[ports]) // 2
        self.between_transitions[ports] ^= track.delta[ports] % 2 == 1
        # State and counters are read at different moments: trust the state once both are steady.
        is_down = ~np.isnan(self.down_since)
        if (ports := which(self.between_transitions != is_down)).size:
            calm = self.changed_at[ports] < track.at[ports] - track.span[ports]
            calm &= (track.delta[ports] == 0) & ~np.isnan(readings.latest("up")[ports])
            self.between_transitions[ports[calm]] = is_down[ports[calm]]
        return downs

    def _find_down_links(self, now: float, readings: Readings) -> None:
        self.down, self.inactive = {}, {}
        if (ports := readings.down).size:
            far, seen = readings.wiring.far[ports], readings.gauges["up"].at[ports]
            used = (self.up_at[ports] > -np.inf) | (far != ports)
            for row in which(~used & readings.wiring.inside_host[ports]).tolist():
                used[row] = readings.wiring.is_pcie(ports.item(row))  # A lost GPU.
            ports = ports[used & (self.up_at[far] <= seen)]  # The other end has no later news.
            self._add(self.down, now, readings, ports, self.down_since, "up")
        if (ports := readings.inactive).size:
            since = np.fmin(self.down_since, readings.inactive_since)
            self._add(self.down, now, readings, ports, since, "active")
            self._add(self.inactive, now, readings, ports, readings.inactive_since, "active")

    def _add(
        self,
        found: dict[int, Downtime],
        now: float,
        readings: Readings,
        ports: Indices,
        since: Doubles,
        gauge: str,
    ) -> None:
        wiring, seen = readings.wiring, readings.gauges[gauge].at[ports]
        enabled_at = np.maximum(self.disabled_until[ports], self.disabled_until[wiring.far[ports]])
        real = (enabled_at < np.inf) & (now - seen < self._forget_after) & wiring.current[ports]
        real &= ~np.isnan(since[ports])
        columns = wiring.link_of[ports], np.maximum(since[ports], enabled_at), seen
        for link, start, last in zip(*(x[real].tolist() for x in columns), strict=True):
            other = found.get(link, Downtime(start, last))
            found[link] = Downtime(min(start, other.since), max(last, other.seen))


def _counted(name: str, track: CounterTrack, downs: Floats) -> Iterator[DownObservation]:
    for port in (x for x in track.moved.tolist() if downs.item(x) > 0):
        at = float(track.at[port])
        yield DownObservation(port, name, at - float(track.span[port]), at, int(downs[port]))


class DownVerdict(StrEnum):
    PENDING = auto()
    UNEXPLAINED = auto()
    EXPLAINED = auto()


@dataclass(eq=False)
class LinkDownEvent:
    """A link went down `times` times in (`after`, `by`]. 0 times: it was down when first seen."""

    link: int
    after: float
    by: float
    times: int
    noticed: float
    verdict: DownVerdict = DownVerdict.PENDING
    downtime: Downtime | None = None  # Only if a sample caught the link down.
    ended: float | None = None
    charged: bool = False
    reported: dict[str, int] = field(default_factory=dict)
    logged_at: float | None = None  # When a log says that it first went down.

    @property
    def key(self) -> tuple[int, float]:
        return self.link, self.after

    @cached_property
    def name(self) -> str:
        return str(self.key)

    def as_bounce(self, wiring: Wiring) -> Bounce:
        ports = tuple(wiring.ports[end] for end in wiring.ends(self.link))
        is_explained = self.verdict is DownVerdict.EXPLAINED
        return Bounce(ports, self.by, self.times, is_explained, self.after, self.logged_at)

    @property
    def seconds_seen_down(self) -> float:
        return max(0.0, self.downtime.seen - self.downtime.since) if self.downtime else 0.0


@dataclass(slots=True)
class LinkDownHistory:
    losses: list[LinkDownEvent] = field(default_factory=list)
    dropped: int = 0  # Unexplained downs among the events that no longer fit.
    dropped_since: float | None = None  # When the first of those was.

    def merge(
        self, link: int, observation: DownObservation, now: float, slack: float, skew: float
    ) -> list[LinkDownEvent]:
        """Record an observation, and return the events that it is about.

        Both ends count a down, and a poll may catch it too, each at its own moment. So the
        observed downs first go to overlapping events that this port and signal have not yet
        reported. Only those left over make a new event. An event that the other end saw first may
        be dated `skew` apart, since that end has its own clock.
        """
        signal, left = f"{observation.port} {observation.signal}", observation.times
        about = []
        for event in self.losses:
            until = math.inf if event.ended is None else max(event.by, event.ended)
            first = next(iter(event.reported), signal)
            apart = slack if first.startswith(f"{observation.port} ") else max(slack, skew)
            overlaps = observation.after < until + apart and event.after - apart < observation.by
            if overlaps and (same := min(left, event.times - event.reported.get(signal, 0))) > 0:
                event.reported[signal] = event.reported.get(signal, 0) + same
                left -= same
                about.append(event)
        if left:
            about.append(LinkDownEvent(link, observation.after, observation.by, left, now))
            about[-1].reported[signal] = left
            self.add(about[-1])
        return about

    def add(self, event: LinkDownEvent) -> None:
        self.losses.append(event)
        if len(self.losses) > _MAX_EVENTS_PER_LINK:
            oldest = self.losses.pop(0)
            self.dropped += oldest.times * (oldest.verdict is DownVerdict.UNEXPLAINED)
            if self.dropped and self.dropped_since is None:
                self.dropped_since = oldest.by
