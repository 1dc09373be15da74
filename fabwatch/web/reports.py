"""Gathers what a period's report needs from the daemon's snapshot and store."""

import math
from collections.abc import Mapping

from fabwatch.model.api import ReportJson
from fabwatch.model.snapshot import DaemonHealth, Snapshot
from fabwatch.report.period import Past, period_report
from fabwatch.report.repair_times import ENTRY_TYPES
from fabwatch.report.totals import Totals
from fabwatch.report.words import seconds
from fabwatch.store.records import Records
from fabwatch.util.errors import InputError
from fabwatch.util.units import DAY, parse_moment

_DEFAULT_PERIOD = 7 * DAY
_MAX_INCIDENTS = 20


def report(
    snapshot: Snapshot, health: DaemonHealth, records: Records, period: Mapping[str, str]
) -> ReportJson:
    start, end = _period(period, snapshot.time)
    # The store is some minutes behind the snapshot.
    incidents = {each["id"]: each for each in records.incidents_between(2 * start - end, end)}
    incidents |= {each.id: each.to_json() for each in (*snapshot.resolved, *snapshot.incidents)}
    # Read every row, since the last one before the period may be from long before it.
    rows = records.totals(-math.inf, math.inf)
    if snapshot.tally.seen_seconds:  # Until its first step, a daemon shows an empty snapshot.
        rows.append(snapshot.running_totals())
    first_opened = min((seconds(x["opened_at"]) for x in incidents.values()), default=end)
    past = Past(
        health.fabric,
        Totals(rows),
        list(incidents.values()),
        records.link_events(start, math.nextafter(end, math.inf)),
        snapshot.impact.cost.price,
        [f"{health.storage_error}, so the latest events may be missing."]
        if health.storage_error
        else [],
        log=records.log_between(first_opened - 1, math.inf, ENTRY_TYPES),
    )
    return period_report(past, start, end, _MAX_INCIDENTS)


def _period(period: Mapping[str, str], now: float) -> tuple[float, float]:
    times: dict[str, float] = {}
    for name, text in period.items():
        try:
            times |= {name: parse_moment(text, now)} if text else {}
        except ValueError as error:
            raise InputError(f"{name}: {error}") from None
    end = min(times.get("end", now), now)
    start = times.get("start", end - _DEFAULT_PERIOD)
    if not 0 <= start < end:
        raise InputError("the period must start in the past, after 1970 and before its end")
    return start, end
