"""The HTTP server. It reads only the published snapshot and the store, never the fabric."""

import errno
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from fabwatch.model.address import Address
from fabwatch.util.errors import FabwatchError, InputError, NotFoundError
from fabwatch.web import page
from fabwatch.web.access import Access
from fabwatch.web.connections import Connections
from fabwatch.web.published import Published
from fabwatch.web.routes import ROUTES
from fabwatch.web.routing import ActionRunner, Backend
from fabwatch.web.users import ForbiddenError

MAX_BODY_BYTES = 256 << 10

_NEEDS_TOKEN = "send your token, or the daemon's, in the header `Authorization: Bearer TOKEN`"
_OTHER_HOST = "; to read by this host name without it, set external_url"
_STATUSES = ((ForbiddenError, 403), (NotFoundError, 404), (InputError, 400), (FabwatchError, 503))
_BAD_REQUESTS = (HttpProcessingError, web.RequestPayloadError)

log = logging.getLogger(__name__)
# aiohttp logs a traceback for each request that is not HTTP, as from a port scanner.
log.addFilter(lambda x: not (x.exc_info and isinstance(x.exc_info[1], _BAD_REQUESTS)))


def _guard(access: Access) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if access.allows(request):
            return await handler(request)
        why = _NEEDS_TOKEN + _OTHER_HOST * (
            access.is_other_host(request) and not access.guards_reads
        )
        # The page holds no data, and asks for the token.
        refusal = page.response("index.html") if request.path == "/" else _error(why)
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
    published: Published,
    backend: Backend,
    actions: ActionRunner,
    access: Access,
    *inner: Middleware,
) -> web.Application:
    middlewares = [_errors_as_json, _guard(access), *inner]
    app = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
    app.add_routes(route.bind(published, backend, actions, access) for route in ROUTES)
    return app


@asynccontextmanager
async def serve(
    published: Published,
    backend: Backend,
    actions: ActionRunner,
    access: Access,
    address: Address,
    connections: Connections | None = None,
) -> AsyncIterator[Address]:
    """Serve the routes, and yield the address in use. For port 0, the system chooses a port."""
    connections = connections or Connections()
    app = application(published, backend, actions, access, connections.middleware)
    runner = web.AppRunner(app, access_log=None, logger=log, shutdown_timeout=0.5)
    await runner.setup()
    assert runner.server
    async with AsyncExitStack() as stack:
        stack.callback(published.worker.close)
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
