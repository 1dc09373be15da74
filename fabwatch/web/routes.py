"""Every HTTP route. The server and the OpenAPI description are both built from this table."""

import asyncio
from functools import cache
from typing import Any

from aiohttp import web

from fabwatch.engine.impact.what_if import what_if
from fabwatch.formats import hostlist
from fabwatch.model import api
from fabwatch.model.controls import Command, Remark
from fabwatch.model.names import find
from fabwatch.model.period import ReportJson
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port
from fabwatch.store.records import Records
from fabwatch.util.errors import FabwatchError, InputError
from fabwatch.web import (
    actions,
    answers,
    changes,
    controls,
    export,
    fitness,
    fleet,
    openapi,
    page,
    requests,
    risk,
)
from fabwatch.web.published import Lane
from fabwatch.web.requests import IdQuery, ListQuery
from fabwatch.web.routing import Context, Json, RouteTable
from fabwatch.web.views import fabric_map, incidents, link, lists, search, silences, suspects

ROUTES = RouteTable()

_ISOLATED_TIMEOUT = 5.0  # Seconds. An actuator's own is longer than a client waits.

_ID = "{id:[0-9]{1,15}}"
_MAX_QUICK_PAGE = 500
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_View = Json[dict[str, Any]]


@cache
def description(version: str) -> dict[str, Any]:
    return openapi.describe(ROUTES, version)


def _lane(query: ListQuery) -> Lane:
    return "slow" if query.limit > _MAX_QUICK_PAGE else "quick"


def _complete_records(ctx: Context) -> Records | None:
    """While the disk is full, the store lacks the latest incidents."""
    return None if ctx.published.health().storage_error else ctx.backend.records


@ROUTES.add("Reads", "GET /api/v1/incidents", "Incidents: the costliest first, then resolved ones")
async def _incidents(ctx: Context, query: requests.IncidentsQuery) -> Json[api.IncidentPageJson]:
    records = _complete_records(ctx)
    lane = "slow" if query.state in ("resolved", "all") else _lane(query)
    return await ctx.cached(
        lambda x: answers.incidents(x, query, records, ctx.published.encoded), lane
    )


@ROUTES.add("Reads", "GET /api/v1/links", "Links, each cable once")
async def _links(ctx: Context, query: ListQuery) -> Json[api.LinkPageJson]:
    return await ctx.cached(lambda x: answers.links(x, query), _lane(query))


@ROUTES.add("Reads", "GET /api/v1/jobs", "Running jobs")
async def _jobs(ctx: Context, query: ListQuery) -> Json[api.JobPageJson]:
    return await ctx.cached(lambda x: answers.jobs(x, query), _lane(query))


ROUTES.add_cached("Reads", "GET /api/v1/sources", "The sources' health", answers.sources)
ROUTES.add_cached(
    "Reads", "GET /api/v1/coverage", "The faults that the sources cannot show", answers.coverage
)
ROUTES.add_cached(
    "Reads", "GET /api/v1/subnets", "InfiniBand subnets and their managers", answers.subnets
)
ROUTES.add_cached(
    "Reads",
    "GET /api/v1/silences",
    "Silences and maintenance windows, the latest first",
    answers.silences,
)


@ROUTES.add("Reads", f"GET /api/v1/incidents/{_ID}", "One incident, with its timeline")
async def _incident(ctx: Context, query: IdQuery) -> Json[api.IncidentDetailJson]:
    records = ctx.backend.records
    return await ctx.cached(lambda x: answers.incident_detail(x, query.id, records), "incident")


@ROUTES.add("Reads", "GET /api/v1/link", "One link, with its history, incidents and bounces")
async def _link(ctx: Context, query: requests.LinkQuery) -> Json[api.LinkDetailJson]:
    ctx.published.require_ready()
    daemon = ctx.published.health().fabric, ctx.backend
    return await ctx.cached(lambda x: link.link(*daemon, x, query.name, query.hours), "link")


ROUTES.add_cached("Reads", "GET /api/v1/impact", "What the whole cluster is losing", answers.impact)


@ROUTES.add("Reads", "GET /api/v1/jobs/{name:.+}", "Whether the network harmed a job")
async def _job(ctx: Context, query: requests.JobQuery) -> Json[api.JobDetailJson]:
    return await ctx.cached(lambda x: answers.job(x, query.name, ctx.backend.records), "slow")


@ROUTES.add("Reads", "GET /api/v1/names", "The nodes and ports that have these addresses")
async def _names(ctx: Context, query: requests.NamesQuery) -> Json[api.NamesJson]:
    return await ctx.json(lambda: suspects.names(ctx.published.snapshot, query), "slow")


@ROUTES.add("Reads", "GET /api/v1/link-events", "Bounces and incidents of some hosts or adapters")
async def _link_events(ctx: Context, query: requests.SuspectsQuery) -> Json[api.SuspectLinksJson]:
    return await ctx.cached(lambda x: suspects.links(x, ctx.backend, query), "slow")


@ROUTES.add("Reads", "GET /api/v1/check", "Whether hosts are fit for a new job")
async def _check(ctx: Context, query: requests.CheckQuery) -> Json[api.CheckJson]:
    ctx.published.require_fresh()
    return await ctx.json(lambda: fitness.check(ctx.published.snapshot, query.host), "check")


@ROUTES.add("Reads", "GET /api/v1/what-if", "Whether it is safe to take switches or links down now")
async def _what_if(ctx: Context, query: requests.WhatIfQuery) -> Json[api.WhatIfJson]:
    def answer(snapshot: Snapshot) -> api.WhatIfJson:
        if not (targets := hostlist.expand_bracketed(query.target, lambda x: find(snapshot, x))):
            raise InputError("give a switch, NODE:PORT or a cable as ?target=")
        return what_if(ctx.published.rules, snapshot, targets, isolated=isolated)

    ctx.published.require_fresh()
    try:
        async with asyncio.timeout(_ISOLATED_TIMEOUT):
            isolated: tuple[Port, ...] | str = tuple(await ctx.actions.isolated())
    except (FabwatchError, TimeoutError) as error:
        isolated = str(error) or "the actuator does not answer"
    return await ctx.cached(answer, "slow", isolated)


@ROUTES.add("Reads", "GET /api/v1/report", "Losses in a period and the one before, and a work list")
async def _report(ctx: Context, query: requests.ReportQuery) -> Json[ReportJson]:
    health, records, period = ctx.published.health(), ctx.backend.records, query.model_dump()
    return await ctx.cached(
        lambda x: answers.report(x, health, records, period, ctx.analyse), "worker"
    )


@ROUTES.add("Reads", "GET /api/v1/health", "The daemon's and its receivers' health")
async def _health(ctx: Context) -> Json[api.HealthJson]:
    health = ctx.published.health()
    return await ctx.json(lambda: answers.health(health), "status")


@ROUTES.add("Reads", "GET /api/v1/whoami", "The caller's name and role")
async def _whoami(ctx: Context) -> Json[api.UserJson]:
    name, role = (ctx.user.name, ctx.user.role.value) if ctx.user else (None, None)
    return await ctx.json(lambda: {"name": name, "role": role}, "status")


@ROUTES.add("Reads", "GET /api/v1/openapi.json", "This description")
async def _openapi(ctx: Context) -> Json[dict[str, Any]]:
    version = ctx.published.health().version
    return await ctx.json(lambda: description(version), "quick")


@ROUTES.add("Writes", f"POST /api/v1/incidents/{_ID}/ack", "Acknowledge an incident")
async def _ack(
    ctx: Context, query: IdQuery, body: requests.RemarkBody
) -> Json[api.WrittenIncidentJson]:
    remark = Remark(ctx.backend.now(), controls.author(ctx, body), body.comment)
    return await controls.run_command(ctx, Command("ack", query.id, remark))


@ROUTES.add("Writes", f"POST /api/v1/incidents/{_ID}/repaired", "Record a repair, and test it")
async def _repaired(
    ctx: Context, query: IdQuery, body: requests.RepairBody
) -> Json[api.WrittenIncidentJson]:
    ports = await ctx.published.run(
        "write", lambda: controls.repaired_ports(ctx.published.snapshot, query.id, body.links)
    )
    remark = Remark(ctx.backend.now(), controls.author(ctx, body), body.comment)
    return await controls.run_command(ctx, Command("repaired", query.id, remark, ports))


@ROUTES.add("Writes", "POST /api/v1/silences", "Add a silence or a maintenance window", 201)
async def _add_silence(ctx: Context, body: requests.SilenceBody) -> Json[api.WrittenSilenceJson]:
    snapshot, now = ctx.published.snapshot, ctx.backend.now()
    body = body.model_copy(update={"by": controls.author(ctx, body)})
    silence = await ctx.published.run("write", lambda: controls.new_silence(snapshot, body, now))
    return await controls.silence_response(ctx, await ctx.backend.add_silence(silence), now)


@ROUTES.add("Writes", f"DELETE /api/v1/silences/{_ID}", "End a silence now")
async def _end_silence(
    ctx: Context, query: IdQuery, body: requests.EndSilenceBody
) -> Json[api.WrittenSilenceJson]:
    silence = await ctx.backend.end_silence(query.id, controls.author(ctx, body), body.skip)
    return await controls.silence_response(ctx, silence, ctx.backend.now())


ROUTES.extend(actions.ROUTES)
ROUTES.extend(changes.ROUTES)
ROUTES.extend(fleet.ROUTES)
ROUTES.extend(risk.ROUTES)
ROUTES.extend(export.ROUTES)


@ROUTES.add("Probes", "GET /healthz", "Whether the daemon answers")
async def _healthz(ctx: Context) -> web.Response:
    return web.Response(text="ok\n")


@ROUTES.add("Probes", "GET /readyz", "Whether a source has been read")
async def _readyz(ctx: Context) -> web.Response:
    if ctx.published.stalled:
        raise web.HTTPServiceUnavailable(text="every step fails; the log says why\n")
    if not ctx.published.ready:
        raise web.HTTPServiceUnavailable(text="no source has been read yet\n")
    return web.Response(text="ok\n")


@ROUTES.add("Probes", "GET /metrics", "Metrics for Prometheus")
async def _metrics(ctx: Context) -> web.Response:
    zipped = "gzip" in ctx.request.headers.get("Accept-Encoding", "")
    headers = {"Content-Type": _METRICS_TYPE, "Vary": "Accept-Encoding"}
    headers |= {"Content-Encoding": "gzip"} if zipped else {}
    return web.Response(body=await ctx.published.metrics(zipped), headers=headers)


@ROUTES.add("Page", "GET /", "The page, which holds no data", media_type="text/html")
async def _index(ctx: Context) -> web.Response:
    return page.response("index.html")


@ROUTES.add("Page", "GET /static/{name:.+}", "A file of the page", media_type="*/*")
async def _static(ctx: Context, query: requests.FileQuery) -> web.Response:
    return page.response(query.name)


@ROUTES.add("Page", "GET /api/v1/views/status", "How fresh the data is, and what is failing")
async def _status_view(ctx: Context) -> _View:
    state = ctx.published.snapshot, ctx.published.health(), ctx.backend.now(), ctx.published.ready
    revision = {"revision": ctx.published.revision}
    return await ctx.json(lambda: incidents.status(*state) | revision, "status")


ROUTES.add_cached(
    "Page", "GET /api/v1/views/overview", "Totals, and incidents in brief", incidents.overview
)


@ROUTES.add("Page", "GET /api/v1/views/incident", "One incident, with long lists cut short")
async def _incident_view(ctx: Context, query: requests.IncidentViewQuery) -> _View:
    records = ctx.backend.records
    return await ctx.cached(lambda x: incidents.one_incident(x, query, records), "incident")


@ROUTES.add("Page", "GET /api/v1/views/map", "The fabric by tier")
async def _map_view(ctx: Context, query: requests.MapQuery) -> _View:
    return await ctx.cached(lambda x: fabric_map.fabric_map(x, query, ctx.backend.records))


ROUTES.add_cached("Page", "GET /api/v1/views/node", "A node's links", lists.node)
ROUTES.add_cached("Page", "GET /api/v1/views/jobs", "Jobs with their verdicts", lists.jobs)
ROUTES.add_cached("Page", "GET /api/v1/views/actions", "Waiting and current actions", lists.actions)
ROUTES.add_cached(
    "Page", "GET /api/v1/views/silences", "Silences with their incidents", silences.silences
)


@ROUTES.add("Page", "GET /api/v1/views/incidents", "Incidents in brief, stored ones too")
async def _incidents_view(ctx: Context, query: requests.IncidentsQuery) -> _View:
    records = _complete_records(ctx)
    return await ctx.cached(lambda x: incidents.listed(x, query, records), "search")


@ROUTES.add("Page", "GET /api/v1/views/search", "Nodes, links, jobs and incidents")
async def _search_view(ctx: Context, query: requests.SearchQuery) -> _View:
    records = _complete_records(ctx)
    return await ctx.cached(lambda x: search.search(x, query, records), "search")
