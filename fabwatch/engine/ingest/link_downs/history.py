"""One link's history of downs. Several observations of the same down become one event."""

import math
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property

from fabwatch.engine.ingest.link_downs.link_state import DownObservation, Downtime
from fabwatch.model.run import Bounce
from fabwatch.model.wiring import Wiring

_MAX_EVENTS_PER_LINK = 64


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

    @property
    def key(self) -> tuple[int, float]:
        return self.link, self.after

    @cached_property
    def name(self) -> str:
        return str(self.key)

    def as_bounce(self, wiring: Wiring) -> Bounce:
        ports = tuple(wiring.ports[end] for end in wiring.ends(self.link))
        return Bounce(
            ports, self.by, self.times, self.verdict is DownVerdict.EXPLAINED, after=self.after
        )

    @property
    def seconds_seen_down(self) -> float:
        return max(0.0, self.downtime.seen - self.downtime.since) if self.downtime else 0.0


@dataclass(slots=True)
class LinkDownHistory:
    losses: list[LinkDownEvent] = field(default_factory=list)
    dropped: int = 0  # Unexplained downs among the events that no longer fit.

    def merge(
        self, link: int, observation: DownObservation, now: float, slack: float
    ) -> list[LinkDownEvent]:
        """Record an observation, and return the events that it is about.

        Both ends count a down, and a poll may catch it too, each at its own moment. So the
        observed downs first go to overlapping events that this port and signal have not yet
        reported. Only those left over make a new event.
        """
        signal, left = f"{observation.port} {observation.signal}", observation.times
        about = []
        for event in self.losses:
            until = math.inf if event.ended is None else max(event.by, event.ended)
            overlaps = observation.after < until + slack and event.after - slack < observation.by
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
