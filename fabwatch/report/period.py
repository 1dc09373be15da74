"""Builds a period's report as JSON, from a daemon's records or from an offline run."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fabwatch.model.actions import Action, ActionState, ActionVerb
from fabwatch.model.cost import LostMoneyJson, Price
from fabwatch.model.estimate import NOTHING, RangeJson, range_json
from fabwatch.model.incident import IncidentJson
from fabwatch.model.period import PeriodActionsJson, PeriodJson, ReportJson
from fabwatch.model.run import BounceJson
from fabwatch.model.snapshot import Snapshot
from fabwatch.report import hardware
from fabwatch.report.period_text import WELL_SEEN, modelled
from fabwatch.report.repair_times import ENTRY_TYPES, Entry, RepairTimes
from fabwatch.report.text import seconds
from fabwatch.report.totals import Totals
from fabwatch.util.units import DAY, HOUR, MINUTE, iso_time, rounded

_MAX_BARS = 40  # In a period.
_WIDTHS = (MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, DAY, 7 * DAY)
_MAX_TRACE_INCIDENTS = 200


@dataclass(frozen=True, slots=True)
class Past:
    """What is known of a period and of the one before it."""

    fabric: str
    totals: Totals
    incidents: Sequence[IncidentJson]
    bounces: Sequence[BounceJson]  # The period's own.
    price: Price | None = None
    warnings: Sequence[str] = ()
    is_trace: bool = False  # Then there is no period before, and totals are finer than hours.
    log: Sequence[Entry] = ()
    actions: Sequence[Action] = ()


def period_report(past: Past, start: float, end: float, max_incidents: int) -> ReportJson:
    known = [each for each in past.incidents if each["merged_into"] is None]
    first = start if past.is_trace else 2 * start - end
    own = known if past.is_trace else _during(known, start, end)
    faults = list(filter(hardware.is_hardware_fault, own))
    ids = {each["id"] for each in own}
    before = [] if past.is_trace else _during(known, first, start)
    earlier = [x for x in before if x["id"] not in ids and hardware.is_hardware_fault(x)]
    recorded = end - max(start, past.totals.first or start)
    width = _width(max(recorded / _MAX_BARS, MINUTE if past.is_trace else HOUR))
    repairs = RepairTimes([*faults, *earlier], past.log)
    period = _period(past, own, repairs, start, end, width)
    previous = None if past.is_trace else _period(past, before, repairs, first, start, width)
    return {
        "fabric": past.fabric,
        "records_begin": iso_time(round(past.totals.first)) if past.totals.first else None,
        "period": period,
        "previous": previous,
        "change": _change(period, previous) if previous else None,
        "work": hardware.work_list(faults),
        "offenders": hardware.offenders(
            faults, earlier, past.bounces, Counter(repairs.failed["id"])
        ),
        "incidents": sorted(own, key=_costliest_first)[:max_incidents],
        "warnings": list(past.warnings),
        "actions": _actions(past, start, end),
    }


def _actions(past: Past, start: float, end: float) -> PeriodActionsJson:
    done = [x for x in past.actions if x.state is ActionState.DONE and start < x.at <= end]
    missed = [
        x.would_have_saved
        for x in past.actions
        if x.proposed_at is not None and start < x.proposed_at <= end and x.verb.takes_out
        if x.state not in (ActionState.DONE, ActionState.PENDING)
    ]
    saved = sum(missed, NOTHING).to_json() if missed else None
    return {
        "done": {verb: sum(x.verb is verb for x in done) for verb in ActionVerb},
        "automatic": sum(x.is_automatic for x in done),
        "not_carried_out": len(missed),
        "would_have_saved": saved,
        "money": _money(past.price, saved),
    }


def _money(price: Price | None, hours: RangeJson | None) -> LostMoneyJson | None:
    if not (price and hours):
        return None
    lost = range_json(*(hours[x] * price.per_gpu_hour for x in ("low", "expected", "high")))
    return {"currency": price.currency, "lost": lost}


def _during(incidents: Iterable[IncidentJson], start: float, end: float) -> list[IncidentJson]:
    return [
        each
        for each in incidents
        if seconds(each["began_at"]) <= end
        and (each["resolved_at"] is None or seconds(each["resolved_at"]) > start)
    ]


def _period(
    past: Past,
    incidents: Sequence[IncidentJson],
    repairs: RepairTimes,
    start: float,
    end: float,
    width: float,
) -> PeriodJson:
    figures = past.totals.between(start, end)
    severities = [each["severity"] for each in incidents]
    edges = _edges(max(start, past.totals.first or end), end, width)
    return {
        **figures,
        "money": _money(past.price, figures["modelled"]),
        "incidents": {name: severities.count(name) for name in ("critical", "warning", "info")},
        "unpriced": sum(not each["impact"]["priced"] for each in incidents),
        "repairs": repairs.between(start, end, [x["id"] for x in incidents]),
        "series": [past.totals.between(*each) for each in pairwise(edges)],
    }


def _width(minimum: float) -> float:
    return next((each for each in _WIDTHS if each >= minimum), math.ceil(minimum / DAY) * DAY)


def _edges(start: float, end: float, width: float) -> list[float]:
    """Split a period at round times in UTC. The first and the last part may be short."""
    inner = range(math.floor(start / width) + 1, math.ceil(end / width))
    return [start, *(place * width for place in inner), end] if end > start else []


def _change(period: PeriodJson, previous: PeriodJson) -> float | None:
    """Return the change in modelled GPU-hours, if both periods were seen well enough."""
    now, before = modelled(period), modelled(previous)
    if not (now and before) or min(period["seen"], previous["seen"]) < WELL_SEEN:
        return None
    return rounded(now["expected"] - before["expected"], 7)


def _costliest_first(incident: IncidentJson) -> tuple[float, ...]:
    impact = incident["impact"]
    hours = impact["gpu_hours_lost"]["expected"]
    return -hours, incident["severity"] == "info", -impact["gpus_at_risk"], incident["id"]


class TraceLog:
    def __init__(self) -> None:
        self._rows: dict[float, dict[str, Any]] = {}
        self._bounces: list[BounceJson] = []
        self._log: list[Entry] = []
        self._last: Snapshot | None = None

    def add(self, snapshot: Snapshot) -> None:
        minute = snapshot.time // MINUTE if self._last else -1  # The first row is the start.
        self._rows[minute], self._last = snapshot.running_totals(), snapshot
        self._bounces += (bounce.to_json() for bounce in snapshot.bounces)
        self._log += (
            (x.incident, x.time, x.type) for x in snapshot.log_entries if x.type in ENTRY_TYPES
        )

    def report(
        self, fabric: str, start: float, incidents: list[IncidentJson], warnings: list[str]
    ) -> ReportJson:
        assert self._last
        known = Totals(self._rows.values()), incidents, self._bounces
        past = Past(
            fabric, *known, self._last.impact.cost.price, warnings, is_trace=True, log=self._log
        )
        return period_report(past, round(start, 3), round(self._last.time, 3), _MAX_TRACE_INCIDENTS)
