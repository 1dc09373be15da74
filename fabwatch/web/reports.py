"""The route for a period's report."""

import math
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from fabwatch.model.snapshot import DaemonHealth, Snapshot
from fabwatch.report.period import Past, period_report
from fabwatch.report.totals import Totals
from fabwatch.store.records import Records
from fabwatch.util.errors import InputError
from fabwatch.util.units import DAY, parse_moment
from fabwatch.web.backend import Backend
from fabwatch.web.published import Published

_USUAL_PERIOD = 7 * DAY
_MAX_INCIDENTS = 20


def routes(published: Published, backend: Backend) -> list[web.RouteDef]:
    async def answer(request: web.Request) -> web.Response:
        asked = {name: text for name in ("start", "end") if (text := request.query.get(name))}
        health = published.health()
        return await published.json(
            ("report", *asked.items()), lambda x: report(x, health, backend.records, asked), "slow"
        )

    return [web.get("/api/v1/report", answer)]


def report(
    snapshot: Snapshot, health: DaemonHealth, records: Records, asked: Mapping[str, str]
) -> dict[str, Any]:
    start, end = _period(asked, snapshot.time)
    # The store is some minutes behind the snapshot.
    incidents = {each["id"]: each for each in records.incidents_between(2 * start - end, end)}
    incidents |= {each.id: each.to_json() for each in (*snapshot.resolved, *snapshot.incidents)}
    # Every row, since the last one before the period may be from long before it.
    rows = records.totals(-math.inf, math.inf)
    if snapshot.tally.seen_seconds:  # Until its first step, a daemon shows an empty snapshot.
        rows.append(snapshot.running_totals())
    past = Past(
        health.fabric,
        Totals(rows),
        list(incidents.values()),
        records.link_events(start, math.nextafter(end, math.inf)),
        snapshot.impact.cost.price,
        [f"{health.trouble}, so the latest may be missing."] if health.trouble else [],
    )
    return period_report(past, start, end, _MAX_INCIDENTS)


def _period(asked: Mapping[str, str], now: float) -> tuple[float, float]:
    times = {}
    for name, text in asked.items():
        try:
            times[name] = parse_moment(text, now)
        except ValueError as error:
            raise InputError(f"{name}: {error}") from None
    end = min(times.get("end", now), now)
    start = times.get("start", end - _USUAL_PERIOD)
    if not 0 <= start < end:
        raise InputError("the period must start in the past, after 1970 and before its end")
    return start, end
