"""A period's report, as JSON."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fabwatch.model.cost import Price
from fabwatch.report import hardware
from fabwatch.report.documents import Document, seconds
from fabwatch.report.totals import Totals
from fabwatch.util.units import DAY, HOUR, MINUTE, iso_time, rounded

WELL_SEEN = 0.9  # Of a period. With less, its total says too little to be set beside another.

_MAX_BARS = 40  # In a period.
_WIDTHS = (MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, DAY, 7 * DAY)


@dataclass(frozen=True, slots=True)
class Past:
    """What is known of a period and of the one before it."""

    fabric: str
    totals: Totals
    incidents: Sequence[Document]
    bounces: Sequence[Document]  # The period's own.
    price: Price | None = None
    warnings: Sequence[str] = ()
    is_trace: bool = False  # Then there is no period before, and totals are finer than hours.


def period_report(past: Past, start: float, end: float, most_incidents: int) -> dict[str, Any]:
    known = [each for each in past.incidents if each["merged_into"] is None]
    first = start if past.is_trace else 2 * start - end
    own = known if past.is_trace else _during(known, start, end)
    faults = list(filter(hardware.is_hardware_fault, own))
    ids = {each["id"] for each in own}
    before = [] if past.is_trace else _during(known, first, start)
    earlier = [x for x in before if x["id"] not in ids and hardware.is_hardware_fault(x)]
    recorded = end - max(start, past.totals.first or start)
    width = _width(max(recorded / _MAX_BARS, MINUTE if past.is_trace else HOUR))
    period = _period(past, own, start, end, width)
    previous = None if past.is_trace else _period(past, before, first, start, width)
    return {
        "fabric": past.fabric,
        "records_begin": past.totals.first and iso_time(round(past.totals.first)),
        "period": period,
        "previous": previous,
        "change": previous and _change(period, previous),
        "work": hardware.work_list(faults),
        "offenders": hardware.offenders(faults, earlier, past.bounces),
        "incidents": sorted(own, key=_costliest_first)[:most_incidents],
        "warnings": list(past.warnings),
    }


def _during(incidents: Iterable[Document], start: float, end: float) -> list[Document]:
    return [
        each
        for each in incidents
        if seconds(each["began_at"]) <= end
        and (each["resolved_at"] is None or seconds(each["resolved_at"]) > start)
    ]


def _period(
    past: Past, incidents: Sequence[Document], start: float, end: float, width: float
) -> dict[str, Any]:
    figures, money = past.totals.between(start, end), None
    if past.price and (hours := figures["modelled"]):
        lost = {name: rounded(each * past.price.per_gpu_hour, 7) for name, each in hours.items()}
        money = {"currency": past.price.currency, "lost": lost}
    severities = [each["severity"] for each in incidents]
    edges = _edges(max(start, past.totals.first or end), end, width)
    return figures | {
        "money": money,
        "incidents": {name: severities.count(name) for name in ("critical", "warning", "info")},
        "unpriced": sum(not each["impact"]["priced"] for each in incidents),
        "repairs": hardware.repairs(filter(hardware.is_hardware_fault, incidents), start, end),
        "series": [past.totals.between(*each) for each in pairwise(edges)],
    }


def _width(least: float) -> float:
    return next((each for each in _WIDTHS if each >= least), math.ceil(least / DAY) * DAY)


def _edges(start: float, end: float, width: float) -> list[float]:
    """At round times in UTC, so that the first and the last stretch may be short."""
    inner = range(math.floor(start / width) + 1, math.ceil(end / width))
    return [start, *(place * width for place in inner), end] if end > start else []


def _change(period: Document, previous: Document) -> float | None:
    """In modelled GPU-hours, if both periods were seen well enough to be compared."""
    if min(period["seen"], previous["seen"]) < WELL_SEEN:
        return None
    if any(each["unpriced"] and not each["modelled"]["high"] for each in (period, previous)):
        return None
    return rounded(period["modelled"]["expected"] - previous["modelled"]["expected"], 7)


def _costliest_first(incident: Document) -> tuple[float, ...]:
    impact = incident["impact"]
    hours = impact["gpu_hours_lost"]["expected"]
    return -hours, incident["severity"] == "info", -impact["gpus_at_risk"], incident["id"]
