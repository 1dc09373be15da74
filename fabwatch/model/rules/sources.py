"""The rules for sources that fail, or give bad readings."""

from fabwatch.model.settings import Count, Period, Settings


class SourceDownRule(Settings):
    intervals: Count
    node_silence: Period
    node_samples: Count
