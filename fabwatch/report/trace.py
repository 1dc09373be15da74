"""Collects what a report needs from the snapshots of an offline run."""

from fabwatch.model.api import ReportJson
from fabwatch.model.event_log import LogEntry
from fabwatch.model.incident import IncidentJson
from fabwatch.model.run import BounceJson
from fabwatch.model.snapshot import Snapshot
from fabwatch.report.period import Past, period_report
from fabwatch.report.repair_times import ENTRY_TYPES
from fabwatch.report.totals import Totals, TotalsRow
from fabwatch.util.units import MINUTE

_MAX_INCIDENTS = 200


class TraceLog:
    def __init__(self) -> None:
        self._rows: dict[float, TotalsRow] = {}
        self._bounces: list[BounceJson] = []
        self._log: list[LogEntry] = []
        self._last: Snapshot | None = None

    def add(self, snapshot: Snapshot) -> None:
        minute = snapshot.time // MINUTE if self._last else -1  # The first row is the start.
        self._rows[minute], self._last = snapshot.running_totals(), snapshot
        self._bounces += (bounce.to_json() for bounce in snapshot.bounces)
        self._log += (entry for entry in snapshot.log_entries if entry.type in ENTRY_TYPES)

    def report(
        self, fabric: str, start: float, incidents: list[IncidentJson], warnings: list[str]
    ) -> ReportJson:
        assert self._last
        known = Totals(self._rows.values()), incidents, self._bounces
        past = Past(
            fabric, *known, self._last.impact.cost.price, warnings, is_trace=True, log=self._log
        )
        return period_report(past, round(start, 3), round(self._last.time, 3), _MAX_INCIDENTS)
