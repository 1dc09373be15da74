"""The rules for links and rails that carry too much or too little."""

from fabwatch.model.settings import Duration, Fraction, Positive, Settings


class ImbalanceRule(Settings):
    ratio: Positive
    least_load: Fraction
    hold: Duration


class UnusedLinkRule(Settings):
    idle_share: Fraction
    least_total: Positive
    most_idle: Fraction
    hold: Duration


class IdleRailRule(Settings):
    idle_share: Fraction
    least_load: Fraction
    used_by: Fraction
    like_others: Fraction
    same_total: Fraction
    doubled: Positive
    hold: Duration
