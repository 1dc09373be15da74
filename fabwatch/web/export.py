"""The route that serves the stored past as Parquet tables."""

import math
from collections.abc import Mapping
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, BinaryIO, Literal

from aiohttp import web
from pydantic import Field

from fabwatch.model.snapshot import Snapshot
from fabwatch.util.errors import FabwatchError
from fabwatch.web.requests import PeriodQuery, period
from fabwatch.web.routing import Context, RouteTable

ROUTES = RouteTable()

_PARQUET = "application/vnd.apache.parquet"


class ExportQuery(PeriodQuery):
    table: Literal["incidents", "events", "links", "jobs"] = Field(
        description="one of incidents, events, links, jobs"
    )

    def period(self, now: float, default: float = 0) -> tuple[float, float]:
        start, end = period({"since": self.since or "1970-01-01", "until": self.until}, now, 0)
        return start, end if self.until else math.inf  # The clock may have been set back.


@ROUTES.add(
    "Reads",
    "GET /api/v1/export/{table:[^/.]+}.parquet",
    "A flat table of all that is stored, or of a period",
    media_type=_PARQUET,
)
async def _export(ctx: Context, query: ExportQuery) -> web.Response:
    def write() -> BinaryIO:
        snapshot = ctx.published.snapshot
        period = query.period(snapshot.time)
        unstored = {} if query.table == "jobs" else ctx.backend.records.links.unstored(snapshot)
        known = _live(snapshot, query.table, *period), unstored
        try:
            with NamedTemporaryFile(prefix="fabwatch-", suffix=".parquet") as file:
                ctx.analyse("export:export", query.table, file.name, *period, *known)
                return Path(file.name).open("rb")  # It is sent in pieces, and then closed.
        except OSError as error:
            raise FabwatchError(f"the daemon cannot make a temporary file: {error}") from None

    await ctx.published.wait_for_first_step()
    headers = {"Content-Disposition": f'attachment; filename="{query.table}.parquet"'}
    body = await ctx.published.run("worker", write)
    return web.Response(body=body, headers=headers, content_type=_PARQUET)


def _live(snapshot: Snapshot, table: str, start: float, end: float) -> list[Mapping[str, Any]]:
    """The store's open incidents are some minutes old, and it has no running job."""

    def overlaps(first: float | None, last: float | None) -> bool:
        return (first or 0) <= end and (last or math.inf) >= start

    if table == "incidents":
        incidents = *snapshot.resolved, *snapshot.incidents
        return [x.to_json() for x in incidents if overlaps(x.began_at, x.resolved_at)]
    runs = snapshot.jobs if table == "jobs" else ()
    return [x.timeline_json() for x in runs if x.job.nodes and overlaps(x.job.start, x.ended)]
