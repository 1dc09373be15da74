"""The config's `[actions]`: what fabwatch does without asking, and the limits on every action."""

from typing import Literal

from pydantic import Field

from fabwatch.model.settings import Count, Duration, Fraction, Period, Settings
from fabwatch.util.hostnames import same_host
from fabwatch.util.units import MINUTE


class ActionsSettings(Settings):
    # What fabwatch does, and undoes, without asking. The rest is proposed to a person.
    automatic: tuple[Literal["isolate", "drain"], ...] = ()
    # With two daemons, the host name of the one that may act, and that writes to jobs' owners.
    primary: str | None = None
    min_uplinks: Fraction = 0.5  # The share of its uplinks' capacity that every switch keeps.
    max_per_hour: Count = 4  # The most links that are isolated in an hour, and the most hosts.
    max_isolated: Count = 10  # The most links that fabwatch keeps isolated at once.
    max_drained: Count = 10  # The most hosts that fabwatch keeps drained at once.
    # How often in 30 days a link or host is brought back automatically. After that a person must.
    max_tries: int = Field(default=2, ge=0)
    # A repaired link must work for this long before its host is undrained.
    undrain_after: Duration = 10 * MINUTE
    storm_faults: int = Field(default=5, ge=2)  # This many new faults trip the breaker.
    storm_within: Period = 10 * MINUTE  # The time within which they must come.

    def is_primary(self, host: str) -> bool:
        return not self.primary or same_host(self.primary, host)
