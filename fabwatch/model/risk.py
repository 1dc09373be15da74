"""The answer to "what fails next?"."""

from typing import Annotated, Literal, NamedTuple

from typing_extensions import TypedDict

from fabwatch.model.api import PageJson
from fabwatch.model.json_types import Doc
from fabwatch.model.period import PlaceJson

WhyNot = Literal["too_little_history", "no_better"]


class ScoreJson(TypedDict):
    weeks: int
    listed: Annotated[int, Doc("The links on those weeks' lists, added up.")]
    hits: Annotated[int, Doc("Those that warned within a week.")]
    failures: Annotated[int, Doc("All links that warned in those weeks, listed or not.")]
    precision: float
    recall: float | None


class ForecastJson(TypedDict):
    method: Literal["model", "plain_rule"]
    why_not_model: WhyNot | None
    summary: str
    model: Annotated[ScoreJson | None, Doc("Its forward test. Null if it has had none.")]
    plain_rule: Annotated[ScoreJson | None, Doc("In the same weeks, if the model was tested.")]
    p_value: Annotated[float | None, Doc("Of the model's lead over the plain rule.")]
    gpu_hours_per_failure: Annotated[float | None, Doc("The mean of past failures' known costs.")]


class RiskLinkJson(TypedDict):
    link: str
    chance: Annotated[float | None, Doc("That it warns within a week. Null if not yet measured.")]
    gpu_hours_at_risk: Annotated[float | None, Doc("The chance, times what a failure would cost.")]
    jobs: Annotated[list[str] | None, Doc("Those on the link now. Null if that is unknown.")]
    gpus: int | None
    reasons: list[str]
    cable: str | None
    at: PlaceJson
    far_end: PlaceJson | None


class RiskJson(ForecastJson, PageJson):
    links: Annotated[list[RiskLinkJson], Doc("The most GPU-hours at risk first.")]
    links_judged: Annotated[int, Doc("Those that are up and watched, and have no open incident.")]


class Suspect(NamedTuple):
    link: int  # Its id in the inventory.
    chance: float | None
    reasons: list[str]
