"""A scenario's `[[source]]` and `[[source_fault]]` tables."""

from collections.abc import Collection
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fabwatch.emulator.source_table import FAMILIES, SOURCE_TYPES, SourceType
from fabwatch.model.catalogue import COUNTERS
from fabwatch.model.settings import Count, Duration, Period, Settings
from fabwatch.util.units import MINUTE


def _one_of(names: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names:
            raise ValueError(f"expected one of {', '.join(names)}")
        return name

    return AfterValidator(check)


_CounterName = Annotated[str, _one_of(COUNTERS)]


class SourceSpec(Settings):
    type: Annotated[str, _one_of(SOURCE_TYPES)] = "emulator"
    refresh: Duration | None = None  # The time between new values. The default is the type's.
    stale: bool = False  # Between refreshes, it gives the old values under new timestamps.
    sweep: Duration = 0.0  # Half of the nodes are read up to this long before their timestamp.
    without: tuple[Annotated[str, _one_of(FAMILIES)], ...] = ()

    @property
    def resolved(self) -> SourceType:
        """Return the source's type, with this source's refresh period and missing counters."""
        real = SOURCE_TYPES[self.type]
        lacks = {name for family in self.without for name in FAMILIES[family]}
        return real._replace(
            counters={name: bits for name, bits in real.counters.items() if name not in lacks},
            gauges=tuple(name for name in real.gauges if name not in lacks),
            refresh=real.refresh if self.refresh is None else self.refresh,
        )


class SourceFaultSpec(Settings):
    """The keys common to all faults of sources. With no `node`, a random one is chosen."""

    source: str | None = None  # A source's type. The default is the first source.
    start: Duration = 0.0
    samples: Count = 1  # It spoils at least this many readings in a row...
    duration: Duration = 0.0  # ...and all those in this time.
    every: Period | None = None  # It comes back at about this spacing.
    scope: Literal["port", "node", "all"] = "port"
    node: str | None = None
    port: str | int | None = None


class OldReading(SourceFaultSpec):
    kind: Literal["repeat", "old_reading", "torn_sweep"]
    scope: Literal["port", "node", "all"] = "all"
    age: Duration = 3 * MINUTE  # How far the replica that gives an `old_reading` lags.


class Zeros(SourceFaultSpec):
    kind: Literal["zeros"]
    scope: Literal["port", "node", "all"] = "node"


class TornValue(SourceFaultSpec):
    kind: Literal["torn_value"]
    counter: _CounterName = "tx_bytes"


class AllOnes(SourceFaultSpec):
    kind: Literal["all_ones"]
    counter: _CounterName | None = None  # The default is every counter.
    bits: Literal[16, 32, 64] = 32


class TooHigh(SourceFaultSpec):
    kind: Literal["too_high"]
    counter: _CounterName = "link_downs"
    by: Count = Field(default=200, le=2**62)


class GaugeSentinel(SourceFaultSpec):
    kind: Literal["false_heat", "false_dark"]


class WrongClock(SourceFaultSpec):
    kind: Literal["wrong_clock"]
    scope: Literal["port", "node", "all"] = "node"
    seconds: float = -90  # Added to its timestamps.


class TwoAgents(SourceFaultSpec):
    kind: Literal["two_agents"]
    scope: Literal["port", "node", "all"] = "node"


AnySourceFault = Annotated[
    OldReading | Zeros | TornValue | AllOnes | TooHigh | GaugeSentinel | WrongClock | TwoAgents,
    Field(discriminator="kind"),
]
