"""The rules for congestion."""

from pydantic import Field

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
