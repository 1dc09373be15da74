"""Routes as data. A handler's type hints define its parameters, its body and its response."""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, get_args

from aiohttp import web

from fabwatch.model.controls import Command, Silence
from fabwatch.model.snapshot import Snapshot
from fabwatch.store.history.history import History
from fabwatch.store.records import Records
from fabwatch.web.published import Lane, Published, encode_json
from fabwatch.web.requests import parse_body, parse_query

_Body = TypeVar("_Body")
_Handler = Callable[..., Awaitable[web.Response]]


class Backend(Protocol):
    """What the routes need from the daemon, besides the published snapshot."""

    records: Records
    history: History

    @property
    def write_error(self) -> str | None:
        """Why a restart would lose the latest writes. None if they are on disk."""

    def now(self) -> float: ...

    async def command(self, command: Command) -> None: ...

    async def add_silence(self, silence: Silence) -> Silence: ...

    async def end_silence(self, number: int, by: str | None = None) -> Silence: ...


class Json(web.Response, Generic[_Body]):
    """A JSON response. Its type parameter is checked by mypy, and described in OpenAPI."""


@dataclass(frozen=True, slots=True)
class Context:
    """What a handler works with. It does its work through `cached` or `json`, in a thread."""

    published: Published
    backend: Backend
    request: web.Request
    cache_key: Hashable

    async def cached(self, make: Callable[[Snapshot], _Body], lane: Lane = "quick") -> Json[_Body]:
        """Build the response once for each snapshot, path and query."""
        body = await self.published.render(self.cache_key, lambda x, _: encode_json(make(x)), lane)
        return Json(body=body, content_type="application/json")

    async def json(self, make: Callable[[], _Body], lane: Lane) -> Json[_Body]:
        body = await self.published.run(lane, lambda: encode_json(make()))
        return Json(body=body, content_type="application/json")


class Route(NamedTuple):
    tag: str
    method: str
    pattern: str  # The path, with aiohttp's regular expressions.
    summary: str
    status: int
    media_type: str
    handler: _Handler
    query: Any  # The model of its parameters, or None.
    body: Any  # The model of its body, or None. Only writes have one.
    response: Any  # The type of its JSON. None if it serves something else.

    def bind(self, published: Published, backend: Backend) -> web.RouteDef:
        async def handle(request: web.Request) -> web.Response:
            given = {"query": parse_query(self.query, request)} if self.query else {}
            key = self.pattern, *given.values()
            if self.body:
                given["body"] = await parse_body(self.body, request)
                published.require_ready()
            response = await self.handler(Context(published, backend, request, key), **given)
            response.set_status(self.status)
            return response

        return web.route(self.method, self.pattern, handle)  # A GET route also serves HEAD.


class RouteTable(list[Route]):
    def add(
        self, tag: str, route: str, summary: str, status: int = 200, media_type: str = "text/plain"
    ) -> Callable[[_Handler], None]:
        """Register the decorated handler. `route` is a method and a path, as in "GET /healthz"."""

        def register(handler: _Handler) -> None:
            method, pattern = route.split()
            hints = handler.__annotations__
            response = next(iter(get_args(hints["return"])), None)
            types = hints.get("query"), hints.get("body"), response
            self.append(Route(tag, method, pattern, summary, status, media_type, handler, *types))

        return register

    def add_cached(self, tag: str, route: str, summary: str, build: Callable[..., object]) -> None:
        """Register a quick read that `build` makes from the snapshot and an optional `query`."""

        async def handler(ctx: Context, **query: object) -> web.Response:
            return await ctx.cached(lambda snapshot: build(snapshot, **query))

        method, pattern = route.split()
        types = build.__annotations__.get("query"), None, build.__annotations__["return"]
        self.append(Route(tag, method, pattern, summary, 200, "application/json", handler, *types))
