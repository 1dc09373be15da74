"""The routes. They read only the published snapshot, and never the fabric."""

import errno
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from fabwatch.model.address import Address
from fabwatch.model.errors import FabwatchError, InputError
from fabwatch.web import api, page
from fabwatch.web.published import Published

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PAGE_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class _Routes:
    def __init__(self, published: Published) -> None:
        self._published = published

    async def healthz(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(self, request: web.Request) -> web.Response:
        if not self._published.ready:
            raise web.HTTPServiceUnavailable(text="no source has been read yet\n")
        return web.Response(text="ok\n")

    async def page(self, request: web.Request) -> web.Response:
        body = await self._published.render("page", page.render)
        headers = {"Content-Security-Policy": _PAGE_POLICY}
        return web.Response(body=body, content_type="text/html", charset="utf-8", headers=headers)

    async def metrics(self, request: web.Request) -> web.Response:
        zipped = "gzip" in request.headers.get("Accept-Encoding", "")
        headers = {"Content-Type": _METRICS_TYPE, "Vary": "Accept-Encoding"}
        headers |= {"Content-Encoding": "gzip"} if zipped else {}
        return web.Response(body=await self._published.metrics(zipped), headers=headers)

    async def listing(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in api.LISTS:
            return web.json_response({"error": f"try {', '.join(api.LISTS)}"}, status=404)
        try:
            query = api.parse_query(name, request.query)
        except InputError as error:
            return web.json_response({"error": str(error)}, status=400)
        body = await self._published.render(query, lambda snapshot, _: api.render(snapshot, query))
        return web.Response(body=body, content_type="application/json")


@asynccontextmanager
async def serve(published: Published, address: Address) -> AsyncIterator[Address]:
    """Yields the address in use, which for port 0 the system chooses."""
    routes, app = _Routes(published), web.Application()
    app.router.add_get("/", routes.page)
    app.router.add_get("/healthz", routes.healthz)
    app.router.add_get("/readyz", routes.readyz)
    app.router.add_get("/metrics", routes.metrics)
    app.router.add_get("/api/v1/{name}", routes.listing)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *address).start()
        except (OSError, UnicodeError) as error:
            raise FabwatchError(
                f"cannot listen on {address}: {_reason(error)}; choose another with --listen"
            ) from None
        yield Address(address.host, runner.addresses[0][1])
    finally:
        await runner.cleanup()


def _reason(error: Exception) -> str:
    number = getattr(error, "errno", None) or 0
    if number == errno.EADDRINUSE:
        return "the port is already in use"
    return os.strerror(number).lower() if number > 0 else "this host has no such address"
