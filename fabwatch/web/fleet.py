"""The route that says what fails most."""

from typing import get_args

from pydantic import Field

from fabwatch.model.fleet import FleetField, FleetJson
from fabwatch.model.snapshot import Snapshot
from fabwatch.util.units import YEAR
from fabwatch.web.requests import ListQuery, PeriodQuery
from fabwatch.web.routing import Context, Json, RouteTable

ROUTES = RouteTable()


class FleetQuery(PeriodQuery, ListQuery):
    by: FleetField = Field(default="part", description=f"one of {', '.join(get_args(FleetField))}")


@ROUTES.add("Reads", "GET /api/v1/fleet", "What fails most, over a year unless `since` is given")
async def _fleet(ctx: Context, query: FleetQuery) -> Json[FleetJson]:
    def answer(snapshot: Snapshot) -> FleetJson:
        period = query.period(snapshot.time, YEAR)
        found: FleetJson = ctx.analyse(
            "fleet:fleet", *period, query.by, query.rows, not query.until
        )
        return found

    return await ctx.cached(answer, "worker")
