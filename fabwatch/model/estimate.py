"""Estimates, which are always ranges."""

import math
from collections.abc import Callable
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
        expected = function(*[each.expected for each in ranges])
        ends = function(*[each.low for each in ranges]), function(*[each.high for each in ranges])
        return cls(min(*ends, expected), expected, max(*ends, expected))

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
