"""Turns ports' rows into the points of a chart. A point covers the time since the one before."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fabwatch.store.history.rows import COUNTERS, GAUGES, TIMES, Columns, join, since
from fabwatch.util.arrays import Doubles, ranges
from fabwatch.util.units import rounded

_DIGITS = 7  # All that a float32 holds.
_INSTANT = 0.001


def chart(
    ports: Sequence[Sequence[Columns]], start: float, end: float, points: int
) -> list[dict[str, Any]]:
    """Build a series for each port. All get the same times, so a link's ends share an axis."""
    every = [_within(join(parts), start, end) for parts in ports]
    edges = _edges(every, start, end, points)
    return [{"time": edges.tolist(), "values": _values(rows, edges)} for rows in every]


def _within(rows: Columns, start: float, end: float) -> Columns:
    """Select and sort the rows that overlap this time, and add where each starts as `reach`."""
    reach = np.fmin.reduce([rows[name] for name in TIMES if name in rows])
    chosen = np.flatnonzero((rows["time"] >= start) & (reach <= end))
    chosen = chosen[rows["time"][chosen].argsort(kind="stable")]
    wanted = {name: values for name, values in rows.items() if name != "incident"}
    return {name: x[chosen].astype(np.float64) for name, x in (wanted | {"reach": reach}).items()}


def _edges(ports: Sequence[Columns], start: float, end: float, points: int) -> Doubles:
    """Choose the points' times: where rows end, so that none is split, or begin after a gap."""
    ends = np.concatenate([rows["time"] for rows in ports])
    if not ends.size:
        return ends
    first, last = _union(np.concatenate([rows["reach"] for rows in ports]), ends)
    first, last = first.clip(start, end), last.clip(start, end)
    times = np.unique(np.concatenate([first, ends.clip(start, end)]))
    if len(times) > points:
        # Cells are fixed in time and in width, so that a chart does not jitter as it is refreshed.
        width = 2 ** (np.ceil(4 * np.log2((times[-1] - times[0]) / points)) / 4)
        last_in_cell = np.append(np.diff(times // width) > 0, True)
        after_gap = np.append(True, first[1:] - last[:-1] > width)
        times = np.union1d(times[last_in_cell], first[after_gap])
    return times


def _values(rows: Columns, edges: Doubles) -> dict[str, list[float | None]]:
    values: dict[str, Doubles] = {}
    if len(rows["time"]):
        values |= _rates(rows, edges)
        values |= {name: _worst(rows, name, edges) for name in GAUGES if name in rows}
    return {
        name: [value and rounded(value, _DIGITS) for value in each.tolist()]
        for name, each in values.items()
        if np.isfinite(each).any()
    }


def _rates(rows: Columns, edges: Doubles) -> Iterator[tuple[str, Doubles]]:
    """Yield each counter's rates. Most were read at the same times, and most have not moved."""
    seconds: dict[bytes, Doubles] = {}  # How much of each point was read, by the reads' times.
    for name in COUNTERS:
        if name not in rows or not (known := ~np.isnan(rows[name])).any():
            continue
        counts, starts, ends = rows[name][known], rows[since(name)][known], rows["time"][known]
        if (times := starts.tobytes() + ends.tobytes()) not in seconds:
            first, last = _union(starts, ends)
            covered = _spread(last - first, first, last, edges)
            seconds[times] = np.where(covered > 0, covered, np.nan)
        yield name, _counts(counts, starts, ends, edges) / seconds[times]


def _counts(counts: Doubles, starts: Doubles, ends: Doubles, edges: Doubles) -> Doubles:
    if not (moved := counts > 0).any():
        return np.zeros(len(edges))
    counts, starts, ends = counts[moved], starts[moved], ends[moved]
    # A slow counter was last read before its row ended. The next row says when.
    sooner = (starts[1:] > starts[:-1]) & (starts[1:] < ends[:-1])
    ends[:-1][sooner] = starts[1:][sooner]
    return _spread(counts, starts, ends, edges)


def _worst(rows: Columns, name: str, edges: Doubles) -> Doubles:
    worst = np.full(len(edges), np.nan)
    starts = np.minimum(rows["since"], rows["time"] - _INSTANT / 2)
    inside = starts < edges[-1]
    row, point = _overlaps(starts[inside], rows["time"][inside], edges)
    GAUGES[name].at(worst, point, rows[name][inside][row])
    return worst


def _spread(amounts: Doubles, starts: Doubles, ends: Doubles, edges: Doubles) -> Doubles:
    """Divide the amounts among the points, spreading each evenly over its time."""
    row, point = _overlaps(starts, ends, edges)
    after = np.maximum(starts[row], edges[np.maximum(point - 1, 0)])
    seconds = (np.minimum(ends[row], edges[point]) - after).clip(min=0)
    shares = seconds / np.maximum(ends - starts, _INSTANT)[row]
    return np.bincount(point, amounts[row] * shares, len(edges)).astype(np.float64)


def _overlaps(starts: Doubles, ends: Doubles, edges: Doubles) -> tuple[Any, Any]:
    """Find every pair of a row and a point whose times overlap."""
    first = edges.searchsorted(starts, "right")
    count = (np.minimum(edges.searchsorted(ends), len(edges) - 1) - first + 1).clip(min=0)
    return np.repeat(np.arange(len(starts)), count), ranges(first, first + count)


def _union(starts: Doubles, ends: Doubles) -> tuple[Doubles, Doubles]:
    """Merge overlapping intervals."""
    order = starts.argsort()
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    gap = starts[1:] > ends[:-1]
    return starts[np.append(True, gap)], ends[np.append(gap, True)]
