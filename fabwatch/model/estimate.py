"""An estimate is always a range."""

from collections.abc import Callable
from dataclasses import dataclass

from fabwatch.util.units import rounded


@dataclass(frozen=True, slots=True)
class Range:
    low: float = 0.0
    expected: float = 0.0
    high: float = 0.0

    def __post_init__(self) -> None:
        if self.low > self.expected or self.expected > self.high:
            raise ValueError("a range needs low <= expected <= high")

    @classmethod
    def exactly(cls, value: float) -> "Range":
        return cls(value, value, value)

    @classmethod
    def across(cls, function: Callable[..., float], *ranges: "Range") -> "Range":
        """A function's results at the ranges' lows, at their expected values and at their highs."""
        expected = function(*[each.expected for each in ranges])
        ends = function(*[each.low for each in ranges]), function(*[each.high for each in ranges])
        return cls(min(*ends, expected), expected, max(*ends, expected))

    def __add__(self, other: "Range") -> "Range":
        if self is NOTHING or other is NOTHING:  # So are most terms of most sums.
            return other if self is NOTHING else self
        return Range(self.low + other.low, self.expected + other.expected, self.high + other.high)

    def __mul__(self, factor: float) -> "Range":
        if self is NOTHING or factor == 1:
            return self
        return Range(self.low * factor, self.expected * factor, self.high * factor)

    def to_json(self) -> dict[str, float | None]:
        return {name: rounded(getattr(self, name), 7) for name in ("low", "expected", "high")}


NOTHING = Range()


def worse(one: Range, other: Range) -> Range:
    if one is other:
        return one
    return Range(
        max(one.low, other.low), max(one.expected, other.expected), max(one.high, other.high)
    )
