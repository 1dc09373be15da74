"""What a loss is made of, what it is in money, and how it compares with a measurement."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from fabwatch.model.estimate import NOTHING, Range
from fabwatch.model.job import Measure
from fabwatch.util.units import rounded


class Waste(StrEnum):
    BANDWIDTH = "bandwidth"
    RETRANSMISSION = "retransmission"
    CONGESTION = "congestion"
    STALLS = "stalls"
    ABORTS = "aborts"  # The restart, and the work since the last checkpoint.


class Price(NamedTuple):
    per_gpu_hour: float
    currency: str


@dataclass(frozen=True, slots=True)
class Cost:
    """Of an incident, a job or the cluster: the rate now, and the running total."""

    gpus_lost: Range = NOTHING
    hours_by_waste: Mapping[Waste, Range] = field(default_factory=dict)
    price: Price | None = None

    @property
    def gpu_hours_lost(self) -> Range:
        return sum(self.hours_by_waste.values(), NOTHING)

    def to_json(self) -> dict[str, Any]:
        hours, money = self.gpu_hours_lost, None
        if self.price:
            money = {
                "currency": self.price.currency,
                "lost": (hours * self.price.per_gpu_hour).to_json(),
                "per_hour": (self.gpus_lost * self.price.per_gpu_hour).to_json(),
            }
        return {
            "gpus_lost": self.gpus_lost.to_json(),
            "gpu_hours_lost": hours.to_json(),
            "gpu_hours_lost_to": {x: each.to_json() for x, each in self.hours_by_waste.items()},
            "money": money,
        }


def added(one: Mapping[Waste, Range], other: Mapping[Waste, Range]) -> dict[Waste, Range]:
    return {**one, **{waste: one.get(waste, NOTHING) + each for waste, each in other.items()}}


@dataclass(frozen=True, slots=True)
class Observation:
    """A job's measured pace beside the estimate of its loss."""

    job: str
    measure: Measure
    before: float
    now: float
    loss: float
    estimate: Range
    agrees: bool

    def to_json(self) -> dict[str, Any]:
        return {
            "job": self.job,
            "measure": self.measure,
            "before": rounded(self.before, 4),
            "now": rounded(self.now, 4),
            "utilization_loss": rounded(self.loss),
            "estimate": self.estimate.to_json(),
            "agrees": self.agrees,
        }
