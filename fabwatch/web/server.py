"""The routes. They read only the published snapshot, and never the fabric."""

import asyncio
import errno
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from fabwatch.engine.impact.what_if import what_if
from fabwatch.formats import hostlist
from fabwatch.model.address import Address
from fabwatch.util.errors import FabwatchError, InputError, NotFoundError
from fabwatch.web import answers, api, fitness, openapi, reports, views
from fabwatch.web.access import Access
from fabwatch.web.backend import Backend
from fabwatch.web.connections import Connections
from fabwatch.web.controls import ControlRoutes
from fabwatch.web.page import Page
from fabwatch.web.published import Lane, Published

MAX_BODY_BYTES = 256 << 10

_QUICK_PAGE = 500
_ID = "{id:[0-9]{1,15}}"
_NEEDS_TOKEN = "this needs the daemon's token, as `Authorization: Bearer`"
_OTHER_HOST = "; to read by this host name without it, set external_url"
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_STATUSES = ((NotFoundError, 404), (InputError, 400), (FabwatchError, 503))
_BAD_REQUESTS = (HttpProcessingError, web.RequestPayloadError)

log = logging.getLogger(__name__)
# aiohttp logs a traceback for each request that is not HTTP, as from a port scanner.
log.addFilter(lambda x: not (x.exc_info and isinstance(x.exc_info[1], _BAD_REQUESTS)))


class _Routes:
    def __init__(self, published: Published, backend: Backend) -> None:
        self._published, self._backend = published, backend

    async def healthz(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(self, request: web.Request) -> web.Response:
        if self._published.stalled:
            raise web.HTTPServiceUnavailable(text="every step fails; the log says why\n")
        if not self._published.ready:
            raise web.HTTPServiceUnavailable(text="no source has been read yet\n")
        return web.Response(text="ok\n")

    async def metrics(self, request: web.Request) -> web.Response:
        zipped = "gzip" in request.headers.get("Accept-Encoding", "")
        headers = {"Content-Type": _METRICS_TYPE, "Vary": "Accept-Encoding"}
        headers |= {"Content-Encoding": "gzip"} if zipped else {}
        return web.Response(body=await self._published.metrics(zipped), headers=headers)

    async def listing(self, request: web.Request) -> web.Response:
        query = api.parse_query(request.path.rpartition("/")[2], request.query)
        # While the disk is full, the store lacks the latest.
        records = None if self._published.health().trouble else self._backend.records
        lane: Lane = "slow" if query.limit > _QUICK_PAGE or query.state != "unresolved" else "quick"
        return await self._published.json(query, lambda x: api.listing(x, query, records), lane)

    async def incident(self, request: web.Request) -> web.Response:
        number, records = int(request.match_info["id"]), self._backend.records
        return await self._published.json(number, lambda x: answers.incident(x, number, records))

    async def impact(self, request: web.Request) -> web.Response:
        return await self._published.json("impact", answers.impact)

    async def health(self, request: web.Request) -> web.Response:
        return web.json_response(asdict(self._published.health()))

    async def openapi(self, request: web.Request) -> web.Response:
        return web.json_response(openapi.description(self._published.health().version))

    async def job(self, request: web.Request) -> web.Response:
        name, records = request.match_info["name"], self._backend.records
        return await self._published.json(
            ("job", name), lambda x: answers.job(x, name, records), "slow"
        )

    async def what_if(self, request: web.Request) -> web.Response:
        targets = hostlist.expand_bracketed(request.query.getall("target", ()))
        if not targets:
            raise InputError("give a switch, NODE:PORT or a cable as ?target=")
        self._published.need_a_fresh_sweep()
        rules = self._published.rules
        return await self._published.json(
            ("what-if", targets), lambda x: what_if(rules, x, targets), "slow"
        )

    async def check(self, request: web.Request) -> web.Response:
        self._published.need_a_fresh_sweep()
        # Jobs wait for this, so it does not queue behind other answers.
        snapshot, hosts = self._published.snapshot, request.query.getall("host", ())
        return web.json_response(await asyncio.to_thread(fitness.check, snapshot, hosts))


def _guard(access: Access, page: Page) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if access.allows(request):
            return await handler(request)
        why = _NEEDS_TOKEN + _OTHER_HOST * access.is_other_host(request)
        # The page holds no data, and asks for the token.
        refusal = await page.index(request) if request.path == "/" else _error(why)
        refusal.set_status(401)
        refusal.headers["WWW-Authenticate"] = "Bearer"
        return refusal

    return guard


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except FabwatchError as error:
        return _error(str(error), next(x for kind, x in _STATUSES if isinstance(error, kind)))
    except web.HTTPClientError as error:
        return _error(f"{error.reason}; the routes are in /api/v1/openapi.json", error.status)


def _error(text: str, status: int = 400) -> web.Response:
    return web.json_response({"error": text}, status=status)


def application(
    published: Published, backend: Backend, access: Access, *inner: Middleware
) -> web.Application:
    routes, controls = _Routes(published, backend), ControlRoutes(published, backend)
    page = Page()
    middlewares = [_guard(access, page), _errors_as_json, *inner]
    app = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
    app.add_routes(
        [
            web.get("/", page.index),
            web.get("/static/{name:.+}", page.static),
            web.get("/healthz", routes.healthz),
            web.get("/readyz", routes.readyz),
            web.get("/metrics", routes.metrics),
            *(web.get(f"/api/v1/{name}", routes.listing) for name in api.LISTS),
            web.get(f"/api/v1/incidents/{_ID}", routes.incident),
            web.get("/api/v1/impact", routes.impact),
            web.get("/api/v1/health", routes.health),
            web.get("/api/v1/openapi.json", routes.openapi),
            web.get("/api/v1/check", routes.check),
            web.get("/api/v1/what-if", routes.what_if),
            web.get("/api/v1/jobs/{name:.+}", routes.job),
            *views.routes(published, backend),
            *reports.routes(published, backend),
            web.post(f"/api/v1/incidents/{_ID}/ack", controls.ack),
            web.post(f"/api/v1/incidents/{_ID}/repaired", controls.repaired),
            web.post("/api/v1/silences", controls.add_silence),
            web.delete(f"/api/v1/silences/{_ID}", controls.end_silence),
        ]
    )
    return app


@asynccontextmanager
async def serve(
    published: Published,
    backend: Backend,
    access: Access,
    address: Address,
    connections: Connections | None = None,
) -> AsyncIterator[Address]:
    """Yields the address in use, which for port 0 the system chooses."""
    connections = connections or Connections()
    app = application(published, backend, access, connections.middleware)
    runner = web.AppRunner(app, access_log=None, logger=log, shutdown_timeout=0.5)
    await runner.setup()
    assert runner.server
    async with AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        try:
            listening = connections.listen(runner.server, address, access.tls)
            port = await stack.enter_async_context(listening)
        except (OSError, UnicodeError) as error:
            raise FabwatchError(
                f"cannot listen on {address}: {_reason(error)}; choose another with --listen"
            ) from None
        yield Address(address.host, port)


def _reason(error: Exception) -> str:
    number = getattr(error, "errno", None) or 0
    if number == errno.EADDRINUSE:
        return "the port is already in use"
    return os.strerror(number).lower() if number > 0 else "this host has no such address"
