"""The rules for congestion."""

from pydantic import Field

from fabwatch.model.rules.links import EpisodeWindow
from fabwatch.model.settings import Duration, Fraction, Period, Positive, Settings


class CongestionRule(Settings):
    wait_tick: Period
    tick_uncertainty: float = Field(ge=1)
    stall: Fraction
    hold: Duration
    times_usual: Positive
    times_tail: Positive
    most_times_usual: Positive
    saturated: Fraction
    frame_share: float = Field(gt=0, le=1)
    marks: Fraction
    few_marks: Fraction
    diffuse_slowdown: Fraction
    storm_hold: Duration
    storm_recurs: tuple[EpisodeWindow, ...]
