"""The route that says what changed."""

from typing import get_args

from pydantic import Field

from fabwatch.model.api import ChangePageJson
from fabwatch.model.changes import ChangeType
from fabwatch.model.names import find, resolve
from fabwatch.model.snapshot import Snapshot
from fabwatch.store.changes import ChangeLog, Scope
from fabwatch.util.units import DAY
from fabwatch.web.answers import latest_totals, storage_warnings
from fabwatch.web.requests import ListQuery, PeriodQuery
from fabwatch.web.routing import Context, Json, RouteTable

ROUTES = RouteTable()


class ChangesQuery(PeriodQuery, ListQuery):
    type: tuple[ChangeType, ...] = Field(
        default=(), description=f"any of {', '.join(get_args(ChangeType))}"
    )
    name: str = Field(default="", max_length=500, description="a node, a rack, a link or a cable")
    fold: bool = Field(default=False, description="true to list each burst of one type only once")


@ROUTES.add("Reads", "GET /api/v1/changes", "What changed, in a week unless `since` is given")
async def _changes(ctx: Context, query: ChangesQuery) -> Json[ChangePageJson]:
    def answer(snapshot: Snapshot) -> ChangePageJson:
        period, name = query.period(snapshot.time, 7 * DAY), query.name.strip()
        scope = _scope(snapshot, ctx.backend.records.changes, name) if name else None
        wanted = query.rows, query.type, scope, query.fold
        found: ChangePageJson = ctx.analyse(
            "changes:changes", *period, *wanted, latest_totals(snapshot), warnings, not query.until
        )
        return found

    warnings = storage_warnings(ctx.published.health())
    return await ctx.cached(answer, "worker")


def _scope(snapshot: Snapshot, log: ChangeLog, name: str) -> Scope:
    """Find a name's ports, now and in the past. What has been removed is only in the store."""
    wiring = snapshot.wiring
    if not find(snapshot, name):
        ends = (end.strip() for end in name.replace("<->", "↔").split("↔"))
        if stored := log.scope((), {name.removeprefix("rack "), *ends}):
            return stored
    named = resolve(snapshot, name)
    if named.nodes:
        names = {named.name, *(wiring.nodes[x].name for x in named.nodes)}
        return log.scope((wiring.ports[x] for x in named.ports), names)
    ports = [wiring.ports[end] for link in named.links(wiring) for end in wiring.ends(link)]
    return log.scope(ports, set(map(str, ports)))
