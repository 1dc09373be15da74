"""Routes as data. A handler's type hints define its parameters, its body and its response."""

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, get_args

from aiohttp import web

from fabwatch.model.action_settings import ActionsSettings
from fabwatch.model.actions import Action, ActionRequest, Breaker, Outcome
from fabwatch.model.controls import Command, Silence
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Port
from fabwatch.store.history.history import History
from fabwatch.store.records import Records
from fabwatch.web.access import Access
from fabwatch.web.published import Lane, Published, encode_json
from fabwatch.web.requests import parse_body, parse_query
from fabwatch.web.users import ForbiddenError, Role, User

_Body = TypeVar("_Body")
_Handler = Callable[..., Awaitable[web.Response]]


class ActionRunner(Protocol):
    @property
    def settings(self) -> ActionsSettings: ...

    @property
    def actuator_names(self) -> Sequence[str]: ...

    def page(self, offset: int, limit: int) -> tuple[list[Action], int]:
        """Return some actions, the latest first, and how many there are. This blocks."""

    async def isolated(self) -> list[Port]:
        """Ask the devices for the ports that anyone has isolated, or raise FabwatchError."""

    async def request(self, request: ActionRequest) -> Outcome: ...

    async def forget(self, number: int, by: str) -> Action: ...

    async def reset_breaker(self, by: str) -> Breaker: ...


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

    async def end_silence(self, number: int, by: str | None, skip: bool) -> Silence: ...


class Json(web.Response, Generic[_Body]):
    """A JSON response. Its type parameter is checked by mypy, and described in OpenAPI."""


@dataclass(frozen=True, slots=True)
class Context:
    """What a handler works with. It does its work through `cached` or `json`, in a thread."""

    published: Published
    backend: Backend
    actions: ActionRunner
    request: web.Request
    cache_key: Hashable
    user: User | None  # None for an anonymous reader, where reads are open.

    def require(self, role: Role, what: str = "this") -> User:
        """Return the user, or refuse the request with 403 if their role is lower than this."""
        if (user := self.user) and user.role >= role:
            return user
        has = f"{user.name} has the role {user.role.value}" if user else "the request has no user"
        raise ForbiddenError(f"{what} needs the role {role.value}, and {has}")

    def author(self, by: str | None) -> str:
        """Return the name to record a write under. `by` is the name that its body claims."""
        return self.require(Role.VIEWER).author(by)

    async def cached(
        self, make: Callable[[Snapshot], _Body], lane: Lane = "quick", given: Hashable = None
    ) -> Json[_Body]:
        """Build the response once for each snapshot, path, query and other `given` input."""
        key = self.cache_key, given
        body = await self.published.render(key, lambda x, _: encode_json(make(x)), lane)
        return Json(body=body, content_type="application/json")

    def analyse(self, function: str, *arguments: object) -> Any:
        """Call a function of `fabwatch.analytics` on the database. Use it in the "worker" lane."""
        return self.published.worker.call(function, self.backend.records.reader(), *arguments)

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
    role: Role = Role.VIEWER  # The lowest that may use it.
    other_statuses: Mapping[int, str] = {}  # What the handler may set, with the same type of JSON.

    def bind(
        self, published: Published, backend: Backend, actions: ActionRunner, access: Access
    ) -> web.RouteDef:
        async def handle(request: web.Request) -> web.Response:
            if self.body:  # Wait for it first, so that a slow sender cannot outlast a revocation.
                await request.read()
            context = Context(published, backend, actions, request, None, access.identify(request))
            if self.role > Role.VIEWER:  # The server has checked whether a read needs a user.
                context.require(self.role)
            given = {"query": parse_query(self.query, request)} if self.query else {}
            key = self.pattern, *given.values()
            if self.body:
                given["body"] = await parse_body(self.body, request)
                published.require_ready()
            response = await self.handler(replace(context, cache_key=key), **given)
            if response.status not in self.other_statuses:
                response.set_status(self.status)
            return response

        return web.route(self.method, self.pattern, handle)  # A GET route also serves HEAD.


class RouteTable(list[Route]):
    def add(
        self,
        tag: str,
        route: str,
        summary: str,
        status: int = 200,
        media_type: str = "text/plain",
        role: Role | None = None,
        other_statuses: Mapping[int, str] | None = None,
    ) -> Callable[[_Handler], None]:
        """Register the decorated handler. `route` is a method and a path, as in "GET /healthz".

        By default a read needs a viewer, and a write an operator.
        """

        def register(handler: _Handler) -> None:
            method, pattern = route.split()
            hints = handler.__annotations__
            response = next(iter(get_args(hints["return"])), None)
            types = hints.get("query"), hints.get("body"), response
            needs = role or (Role.VIEWER if method == "GET" else Role.OPERATOR)
            added = Route(tag, method, pattern, summary, status, media_type, handler, *types, needs)
            self.append(added._replace(other_statuses=other_statuses or {}))

        return register

    def add_cached(self, tag: str, route: str, summary: str, build: Callable[..., object]) -> None:
        """Register a quick read that `build` makes from the snapshot and an optional `query`."""

        async def handler(ctx: Context, **query: object) -> web.Response:
            return await ctx.cached(lambda snapshot: build(snapshot, **query))

        method, pattern = route.split()
        types = build.__annotations__.get("query"), None, build.__annotations__["return"]
        self.append(Route(tag, method, pattern, summary, 200, "application/json", handler, *types))
