"""Keeps what a report needs of a run of the engine over the past."""

from typing import Any

from fabwatch.model.snapshot import Snapshot
from fabwatch.report.documents import Document, seconds
from fabwatch.report.period import Past, period_report
from fabwatch.report.totals import Totals
from fabwatch.util.units import MINUTE

_MAX_INCIDENTS = 200


class TraceLog:
    def __init__(self) -> None:
        self._rows: dict[float, Document] = {}
        self._bounces: list[Document] = []
        self._last: Snapshot | None = None

    def note(self, snapshot: Snapshot) -> None:
        minute = snapshot.time // MINUTE if self._last else -1  # The first row is the start.
        self._rows[minute], self._last = snapshot.running_totals(), snapshot
        self._bounces += (bounce.to_json() for bounce in snapshot.bounces)

    def report(self, fabric: str, analysis: Document) -> dict[str, Any]:
        """`analysis` is what `analyze --json` prints."""
        price = self._last.impact.cost.price if self._last else None
        known = Totals(self._rows.values()), analysis["incidents"], self._bounces
        past = Past(fabric, *known, price, analysis["warnings"], is_trace=True)
        times = seconds(analysis["start"]), seconds(analysis["end"])
        return period_report(past, *times, _MAX_INCIDENTS)
