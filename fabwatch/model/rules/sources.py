"""The rules for sources that fail, or give bad readings."""

from pydantic import Field

from fabwatch.model.settings import Count, Period, Settings


class SourceDownRule(Settings):
    intervals: Count
    node_silence: Period
    node_samples: Count


class BadReadingsRule(Settings):
    fastest_retrain: Period
    fastest_gbps: float = Field(gt=0)
    time_error: Period
    max_celsius: float
    samples: Count
    returns_within: Period
    longest_refresh: Period
    max_skew: Period
    times: Count
    within: Period
    counts_again: Period
    warn_share: float = Field(gt=0, le=1)
