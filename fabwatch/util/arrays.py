"""Names for the array types of per-port columns, and quick ways to search them.

On a small fabric a step's time goes on calls, and NumPy's `flatnonzero`, `any` and `max` each cost
four times what these do.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Counts = NDArray[np.uint64]
Doubles = NDArray[np.float64]
Floats = NDArray[np.float32]
Indices = NDArray[np.intp]

NO_PORTS: Indices = np.zeros(0, np.intp)
_BLOCK = 49152


def which(mask: Bools) -> Indices:
    return mask.nonzero()[0]


def anywhere(mask: Bools) -> bool:
    return mask.size > 0 and mask.item(mask.argmax())


def largest(values: NDArray[Any]) -> float:
    """Return the maximum, or NaN if any value is NaN."""
    return values.item(values.argmax()) if values.size else -math.inf


def smallest(values: NDArray[Any]) -> float:
    """Return the minimum, or NaN if any value is NaN."""
    return values.item(values.argmin()) if values.size else math.inf


def has_nan(values: Floats | Doubles) -> bool:
    return math.isnan(largest(values))


def is_in(values: NDArray[Any], ordered: NDArray[Any]) -> Bools:
    """Return which values are among the `ordered` ones, which must be sorted."""
    if not ordered.size:
        return np.zeros(len(values), np.bool_)
    found: Bools = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return found


def union(one: Indices, other: Indices) -> Indices:
    """Merge two arrays that are each sorted and distinct."""
    if not (one.size and other.size):
        return one if one.size else other
    both = np.concatenate([one, other[~is_in(other, one)]])
    both.sort()
    return both


def is_same(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Whether two arrays of one type have the same bits, so that NaN equals NaN."""
    if one is other or len(one) != len(other):
        return one is other
    if len(one) <= _BLOCK:
        return one.tobytes() == other.tobytes()
    return all(one[block].tobytes() == other[block].tobytes() for block in blocks(len(one)))


@lru_cache(maxsize=64)
def blocks(size: int) -> tuple[slice, ...]:
    """Split this many rows into blocks whose working arrays fit in a core's cache."""
    return tuple(slice(x, min(x + _BLOCK, size)) for x in range(0, size, _BLOCK))


def within(rows: Indices, block: slice) -> Indices:
    """Return those of these sorted rows that are in a block, counted from its start."""
    if not block.start and rows.item(-1) < block.stop:
        return rows
    own: Indices = (
        rows[rows.searchsorted(block.start) : rows.searchsorted(block.stop)] - block.start
    )
    return own


def without(values: Indices, others: Indices) -> Indices:
    """Return the values that are not among the others, in their order."""
    return values[~is_in(values, np.sort(others))] if others.size else values


def grown(values: NDArray[Any], size: int, fill: float) -> NDArray[Any]:
    if len(values) >= size:
        return values
    return np.concatenate([values, np.full(size - len(values), fill, values.dtype)])


def ranges(starts: Indices, ends: Indices) -> Indices:
    """Concatenate `arange(start, end)` for each start and end."""
    lengths = ends - starts
    shifts = starts - (lengths.cumsum() - lengths)
    every: Indices = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
    return every
