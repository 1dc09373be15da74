"""Estimates, which are always ranges."""

import math
from collections.abc import Callable, Iterable
from typing import cast

from typing_extensions import TypedDict

from fabwatch.util.records import record
from fabwatch.util.units import rounded


class RangeJson(TypedDict):
    low: float
    expected: float
    high: float


def range_json(low: float, expected: float, high: float) -> RangeJson:
    """Round to 7 significant digits. This is the costliest part of a long list of incidents."""
    if math.isfinite(low + expected + high):
        return {
            "low": float(f"{low:.7g}"),
            "expected": float(f"{expected:.7g}"),
            "high": float(f"{high:.7g}"),
        }
    ends = {"low": rounded(low, 7), "expected": rounded(expected, 7), "high": rounded(high, 7)}
    return cast(RangeJson, ends)  # Only a finding's evidence has such a range.


@record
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
        """Apply a function to the ranges' lows, to their expected values and to their highs."""
        return cls.around(*map(function, *[(x.low, x.expected, x.high) for x in ranges]))

    @classmethod
    def around(cls, one: float, expected: float, other: float) -> "Range":
        """Return the range that holds all three values."""
        if one <= expected <= other:
            return cls(one, expected, other)
        return cls(min(one, other, expected), expected, max(one, other, expected))

    def __add__(self, other: "Range") -> "Range":
        if self is NOTHING or other is NOTHING:  # A fast path: most terms are zero.
            return other if self is NOTHING else self
        return Range(self.low + other.low, self.expected + other.expected, self.high + other.high)

    def __mul__(self, factor: float) -> "Range":
        if self is NOTHING or factor == 1:
            return self
        return Range(self.low * factor, self.expected * factor, self.high * factor)

    def to_json(self) -> RangeJson:
        if self is NOTHING:
            return {"low": 0.0, "expected": 0.0, "high": 0.0}
        return range_json(self.low, self.expected, self.high)


NOTHING = Range()


def worse(one: Range, other: Range) -> Range:
    if one is other:
        return one
    return Range(
        max(one.low, other.low), max(one.expected, other.expected), max(one.high, other.high)
    )


def worst(ranges: Iterable[Range]) -> Range:
    """Return the highest of each end, for ranges of 0 or more."""
    low = expected = high = 0.0
    for each in ranges:
        low = each.low if each.low > low else low
        expected = each.expected if each.expected > expected else expected
        high = each.high if each.high > high else high
    return Range(low, expected, high)


def total(ranges: Iterable[Range]) -> Range:
    """Add ranges up, without building one for each partial sum."""
    low = expected = high = 0.0
    for each in ranges:
        low, expected, high = low + each.low, expected + each.expected, high + each.high
    return Range(low, expected, high) if low or high else NOTHING
