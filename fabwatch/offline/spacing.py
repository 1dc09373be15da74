"""How far apart a trace's samples are, found in bounded memory."""

from collections import Counter

import numpy as np

from fabwatch.model.trace import Trace
from fabwatch.util.arrays import Doubles

_DIGITS = 5  # Spacings are rounded, so that there are only so many to count.


class Spacings:
    """Counts the gaps between each port's successive samples of a value."""

    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()
        self._last: dict[str, Doubles] = {}  # For each value, by port.

    def next_trace(self) -> None:
        self._last = {}

    def add(self, part: Trace) -> None:
        """Add a part of a trace. Parts must come in time order."""
        narrow = part.port.astype(np.min_scalar_type(len(part.ports)))  # It sorts much faster.
        by_port = np.argsort(narrow, kind="stable")
        previous = np.full(len(part.time), -np.inf)
        for group, (known, names) in enumerate(part.names_by_rows()):
            for name in set(names) - self._last.keys():
                self._last[name] = np.full(len(part.ports), -np.inf)
            rows = by_port[known[by_port]]
            port, time = part.port[rows], part.time[rows]
            firsts = np.flatnonzero(np.diff(port, prepend=-1))
            ports, before, ends = port[firsts], np.roll(time, 1), time[np.roll(firsts, -1) - 1]
            before[firsts] = np.max([self._last[name][ports] for name in names], axis=0)
            previous[rows] = np.maximum(previous[rows], before) if group else before
            for name in names:
                self._last[name][ports] = ends
        spacing = part.time - previous
        spacing = spacing[(spacing > 1e-6) & np.isfinite(spacing)]
        scale = 10 ** (_DIGITS - np.ceil(np.log10(spacing)))
        values, counts = np.unique(np.round(spacing * scale) / scale, return_counts=True)
        self._counts.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    def median(self) -> float | None:
        if not self._counts:
            return None
        values, counts = np.array(sorted(self._counts.items())).T
        total = self._counts.total()
        middle = np.searchsorted(counts.cumsum(), [(total - 1) // 2, total // 2], side="right")
        return float(values[middle].mean())
