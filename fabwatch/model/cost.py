"""Costs: GPU-hours lost by cause, their price, and measurements to compare them with."""

from collections.abc import Mapping
from dataclasses import field
from enum import StrEnum
from typing import Annotated, NamedTuple

from typing_extensions import TypedDict

from fabwatch.model.estimate import NOTHING, Range, RangeJson
from fabwatch.model.job import Measure
from fabwatch.model.json_types import Doc, SchemaOf, rounded_known
from fabwatch.util.records import record


class Waste(StrEnum):
    BANDWIDTH = "bandwidth"
    RETRANSMISSION = "retransmission"
    CONGESTION = "congestion"
    STALLS = "stalls"
    ABORTS = "aborts"  # The restart, and the work since the last checkpoint.


class Price(NamedTuple):
    per_gpu_hour: float
    currency: str


class LostMoneyJson(TypedDict):
    currency: str
    lost: RangeJson


class MoneyJson(LostMoneyJson):
    per_hour: RangeJson


class TotalCostJson(TypedDict):
    gpu_hours_lost: RangeJson
    gpu_hours_lost_to: dict[str, RangeJson]
    money: MoneyJson | None


class CostJson(TotalCostJson):
    gpus_lost: Annotated[RangeJson, Doc("The work being lost now, in GPUs.")]


class ObservationJson(TypedDict):
    job: str
    measure: Annotated[str, SchemaOf(Measure)]
    before: float
    now: float
    utilization_loss: float
    estimate: RangeJson
    agrees: bool


@record
class Cost:
    """The cost of an incident, a job or the cluster: the rate now, and the running total."""

    gpus_lost: Range = NOTHING
    hours_by_waste: Mapping[Waste, Range] = field(default_factory=dict)
    price: Price | None = None

    @property
    def gpu_hours_lost(self) -> Range:
        return sum(self.hours_by_waste.values(), NOTHING)

    def to_json(self) -> CostJson:
        return {"gpus_lost": self.gpus_lost.to_json(), **self.total_json()}

    def total_json(self) -> TotalCostJson:
        hours = self.gpu_hours_lost
        total = hours.to_json()
        money: MoneyJson | None = None
        if self.price:
            money = {
                "currency": self.price.currency,
                "lost": (hours * self.price.per_gpu_hour).to_json(),
                "per_hour": (self.gpus_lost * self.price.per_gpu_hour).to_json(),
            }
        return {
            "gpu_hours_lost": total,
            "gpu_hours_lost_to": {
                x: total if each is hours else each.to_json()
                for x, each in self.hours_by_waste.items()
            },
            "money": money,
        }


def added(one: Mapping[Waste, Range], other: Mapping[Waste, Range]) -> dict[Waste, Range]:
    total = dict(one)
    for waste, each in other.items():
        total[waste] = total[waste] + each if waste in total else each
    return total


@record
class Observation:
    """A job's measured throughput, compared with its estimated loss."""

    job: str
    measure: Measure
    before: float
    now: float
    loss: float
    estimate: Range
    agrees: bool

    def to_json(self) -> ObservationJson:
        return {
            "job": self.job,
            "measure": self.measure,
            "before": rounded_known(self.before, 4),
            "now": rounded_known(self.now, 4),
            "utilization_loss": rounded_known(self.loss),
            "estimate": self.estimate.to_json(),
            "agrees": self.agrees,
        }
