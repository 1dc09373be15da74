"""Computes the loss and the coverage between two times, from stored running totals."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fabwatch.model.api import HoursJson
from fabwatch.model.cost import Waste
from fabwatch.model.estimate import range_json
from fabwatch.model.json_types import rounded_known
from fabwatch.util.units import HOUR, iso_time, rounded

_MAX_ROW_GAP = 2 * HOUR  # The rows of two hours in succession are never further apart.
_DIGITS = 7

TotalsRow = Mapping[str, Any]  # As `Snapshot.running_totals` makes it.


class _Span(NamedTuple):
    start: float
    end: float
    added: Mapping[str, float]
    paced: bool
    scheduled: bool


class Totals:
    def __init__(self, rows: Iterable[TotalsRow]) -> None:
        self._spans = list(_spans(sorted(rows, key=lambda row: row["time"])))
        self._ends = [span.end for span in self._spans]
        self.first = self._spans[0].start if self._spans else None

    def between(self, start: float, end: float) -> HoursJson:
        """Sum the losses between two times. What fabwatch did not see is unknown, not zero."""
        added: dict[str, float] = defaultdict(float)
        paced = scheduled = False
        for span in self._spans[bisect_left(self._ends, start) :]:
            if span.start >= end:
                break
            share = (min(span.end, end) - max(span.start, start)) / (span.end - span.start)
            paced |= span.paced and share > 0
            scheduled |= span.scheduled and share > 0
            for name, amount in span.added.items():
                added[name] += amount * share
        known = any(added.values())

        def hours(name: str) -> float | None:
            return rounded(added[name], _DIGITS) if known else None

        return {
            "start": iso_time(start),
            "end": iso_time(end),
            "seen": rounded_known(min(added["seen"] / (end - start), 1), 4) if end > start else 0.0,
            "modelled": range_json(added["low"], added["expected"], added["high"])
            if known
            else None,
            "modelled_by_cause": {x: rounded_known(added[x], _DIGITS) for x in Waste if added[x]},
            "observed": hours("observed") if paced else None,
            "planned": hours("planned"),
            "stranded": hours("stranded") if scheduled else None,
        }


def _spans(rows: list[TotalsRow]) -> Iterator[_Span]:
    reached: dict[str, float] = {}
    before = None
    for row in rows:
        now, totals = row["time"], _flat(row)
        if before is None:
            # A first row that has seen more than its own hour follows rows that were pruned.
            reached = totals if totals["seen"] > _MAX_ROW_GAP else {}
        elif _restarted(reached, totals, now - before):
            reached = {}
        # After a crash, totals go back to the last checkpoint. What is counted again counts once.
        added = {name: max(total - reached.get(name, 0), 0) for name, total in totals.items()}
        reached = reached | {name: reached.get(name, 0) + added[name] for name in totals}
        start = now - max(added["seen"], 1)
        if before is not None and before < now:
            start = before if now - before <= _MAX_ROW_GAP else max(start, before)
        if any(added.values()):
            paced = bool(row.get("paced") or added["observed"])
            yield _Span(start, now, added, paced, bool(row.get("scheduled") or added["stranded"]))
        before = now


def _restarted(before: Mapping[str, float], now: Mapping[str, float], gap: float) -> bool:
    """Whether the totals restarted: they fell, and cover no more than the gap between rows."""
    fell = any(now.get(name, 0) < total * (1 - 1e-5) for name, total in before.items())
    return fell and now["seen"] <= gap


def _flat(row: TotalsRow) -> dict[str, float]:
    return {
        **row["gpu_hours_lost"],
        **row["gpu_hours_lost_to"],
        "stranded": row["gpu_hours_stranded"],
        "observed": row["observed_hours"],
        "planned": row["planned_hours"],
        "seen": row["seen_seconds"],
    }
