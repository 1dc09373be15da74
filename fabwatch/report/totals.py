"""Computes the loss and the coverage between two times, from stored running totals."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fabwatch.model.cost import Waste
from fabwatch.model.estimate import range_json
from fabwatch.model.json_types import rounded_known
from fabwatch.model.period import HoursJson
from fabwatch.util.units import HOUR, iso_time, rounded

_MAX_ROW_GAP = 2 * HOUR  # The rows of two hours in succession are never further apart.
_DIGITS = 7
_HOURS = "gpu_hours_stranded", "observed_hours", "planned_hours"
_AMOUNTS = ["low", "expected", "high", *Waste, *_HOURS, "seen_seconds"]
_REQUIRED = "time", "low", "expected", "high", "seen_seconds"
_COLUMNS = ["time", "paced", "scheduled", *_AMOUNTS]


def check_row(row: dict[str, Any]) -> dict[str, Any]:
    """Raise ValueError if a stored row is damaged. A total that is missing would read as a fall."""
    try:
        flat = _flattened(row)
    except (KeyError, TypeError):
        flat = {}
    if not all(
        isinstance(flat.get(x, None if x in _REQUIRED else 0), int | float) for x in _COLUMNS
    ):
        raise ValueError("not a row of totals")
    return row


def _flattened(row: Mapping[str, Any]) -> dict[str, Any]:
    return {**row, **row["gpu_hours_lost"], **row["gpu_hours_lost_to"]}


class Totals:
    """Sums the rows of `Snapshot.running_totals`. `spans` has what each added, and when."""

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        frame = pd.DataFrame([*map(_flattened, rows)], columns=_COLUMNS, dtype=float)
        frame = frame.fillna(0).sort_values("time", kind="stable", ignore_index=True)
        totals, end, before = frame[_AMOUNTS], frame["time"], frame["time"].shift()
        gap, seen = end - before, totals["seen_seconds"]
        # The totals restarted if they fell, and cover no more than the gap between rows.
        run = ((totals < totals.shift() * (1 - 1e-5)).any(axis=1) & (seen <= gap)).cumsum()
        # After a crash, totals go back to the last checkpoint. What is counted again counts once.
        reached = totals.groupby(run).cummax()
        added = reached - reached.groupby(run).shift(fill_value=0)
        # A first row that has seen more than its own hour follows rows that were pruned.
        added.loc[before.isna() & (seen > _MAX_ROW_GAP)] = 0
        start = end - added["seen_seconds"].clip(lower=1)
        start = start.mask((gap > 0) & ((gap <= _MAX_ROW_GAP) | (start < before)), before)
        self.spans = added.assign(
            start=start,
            end=end,
            paced=frame["paced"] + added["observed_hours"],
            scheduled=frame["scheduled"] + added["gpu_hours_stranded"],
        )[added.any(axis=1)]
        self.first = float(self.spans["start"].iloc[0]) if len(self.spans) else None

    def between(self, start: float, end: float) -> HoursJson:
        """Sum the losses between two times. What fabwatch did not see is unknown, not zero."""
        first, last = self.spans["start"].to_numpy(), self.spans["end"].to_numpy()
        share = (np.minimum(last, end) - np.maximum(first, start)).clip(0) / (last - first)
        added = dict(zip(self.spans, (share @ self.spans.to_numpy()).tolist(), strict=True))
        known = any(added[x] for x in _AMOUNTS)
        stranded, observed, planned = (rounded(added[x], _DIGITS) for x in _HOURS)
        seen = min(added["seen_seconds"] / (end - start), 1) if end > start else 0.0
        return {
            "start": iso_time(start),
            "end": iso_time(end),
            "seen": rounded_known(seen, 4),
            "modelled": range_json(*(added[x] for x in _AMOUNTS[:3])) if known else None,
            "modelled_by_cause": {x: rounded_known(added[x], _DIGITS) for x in Waste if added[x]},
            "observed": observed if added["paced"] else None,
            "planned": planned if known else None,
            "stranded": stranded if added["scheduled"] else None,
        }
