"""One link's record of losses, with each witness's reports merged."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from fabwatch.engine.outages.link_state import Downtime, Sighting

_KEPT_PER_LINK = 64


class Verdict(Enum):
    PENDING = auto()
    UNEXPLAINED = auto()
    EXPLAINED = auto()


@dataclass(eq=False, slots=True)
class Loss:
    """A link went down `times` times in (`after`, `by`]. 0 times: it was down when first seen."""

    link: int
    after: float
    by: float
    times: int
    noticed: float
    verdict: Verdict = Verdict.PENDING
    downtime: Downtime | None = None  # Only if a sample caught the link down.
    ended: float | None = None
    charged: bool = False
    reported: dict[tuple[int, str], int] = field(default_factory=dict)

    @property
    def seconds_seen_down(self) -> float:
        return max(0.0, self.downtime.seen - self.downtime.since) if self.downtime else 0.0


@dataclass(slots=True)
class History:
    losses: list[Loss] = field(default_factory=list)
    dropped: int = 0  # Unexplained downs among the losses that no longer fit.

    def merge(self, link: int, sighting: Sighting, now: float, slack: float) -> list[Loss]:
        """Record a sighting, and return the losses that it is about.

        Both ends count a down, and a poll may catch it too, each at its own moment. Only what
        a witness reports beyond the losses that it has not yet reported is new.
        """
        witness, left = (sighting.port, sighting.witness), sighting.times
        about = []
        for loss in self.losses:
            until = math.inf if loss.ended is None else max(loss.by, loss.ended)
            overlaps = loss.after - slack < sighting.by and sighting.after < until + slack
            same = min(left, loss.times - loss.reported.get(witness, 0))
            if overlaps and same > 0:
                loss.reported[witness] = loss.reported.get(witness, 0) + same
                left -= same
                about.append(loss)
        if left:
            about.append(Loss(link, sighting.after, sighting.by, left, now))
            about[-1].reported[witness] = left
            self.add(about[-1])
        return about

    def add(self, loss: Loss) -> None:
        self.losses.append(loss)
        if len(self.losses) > _KEPT_PER_LINK:
            oldest = self.losses.pop(0)
            self.dropped += oldest.times * (oldest.verdict is Verdict.UNEXPLAINED)
