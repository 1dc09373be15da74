"""The rule for faults in forwarding tables."""

from fabwatch.model.settings import Duration, Positive, Settings


class RoutingRule(Settings):
    after: Duration
    after_per_switch: Duration
    clear_after: Duration
    imbalance: Positive
