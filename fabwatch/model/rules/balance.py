"""The rules for links and rails that carry too much or too little."""

from fabwatch.model.settings import Duration, Fraction, Positive, Settings


class ImbalanceRule(Settings):
    ratio: Positive
    least_load: Fraction
    hold: Duration
