"""What the page asks for beyond the lists."""

from aiohttp import web

from fabwatch.model.finding import Kind, Severity
from fabwatch.store.records import KEPT_FOR
from fabwatch.util.errors import InputError
from fabwatch.util.units import HOUR
from fabwatch.web.backend import Backend
from fabwatch.web.published import Published
from fabwatch.web.views import fabric_map, incidents, link, lists, search

PAGE, MAX_PAGE = 50, 500

_MAX_HOURS = KEPT_FOR / HOUR
_MAX_NAME = 500


class _Views:
    def __init__(self, published: Published, backend: Backend) -> None:
        self._published, self._backend = published, backend

    async def link(self, request: web.Request) -> web.Response:
        name = _text(request, "name", "NODE:PORT, a cable's label or an incident's number")
        hours, published = _hours(request), self._published
        published.need_a_sweep()
        known = published.rules, published.health().fabric, self._backend
        return await published.json(
            ("link", name, hours), lambda x: link.link(*known, x, name, hours), "slow"
        )

    async def status(self, request: web.Request) -> web.Response:
        published = self._published
        known = published.snapshot, published.health(), self._backend.now(), published.ready
        return web.json_response(incidents.status(*known))

    async def overview(self, request: web.Request) -> web.Response:
        which, page = request.query.get("which", ""), _page(request)
        if which not in ("", *Severity, *Kind):
            raise InputError("which must be a severity or a kind")
        return await self._published.json(
            ("overview", which, page), lambda x: incidents.overview(x, which, *page)
        )

    async def incident(self, request: web.Request) -> web.Response:
        if (number := _whole(request, "id")) is None:
            raise InputError("give the incident's number as ?id=")
        records = self._backend.records
        return await self._published.json(
            ("incident", number), lambda x: incidents.one_incident(x, number, records)
        )

    async def map(self, request: web.Request) -> web.Response:
        node = _text(request, "node", "a switch or a host") if "node" in request.query else None
        focus = fabric_map.Focus(_whole(request, "incident"), node, _whole(request, "cell"))
        return await self._published.json(("map", focus), lambda x: fabric_map.fabric_map(x, focus))

    async def node(self, request: web.Request) -> web.Response:
        name, page = _text(request, "name", "a switch or a host"), _page(request)
        return await self._published.json(
            ("node", name, page), lambda x: lists.node(x, name, *page)
        )

    async def jobs(self, request: web.Request) -> web.Response:
        page = _page(request)
        return await self._published.json(("jobs", page), lambda x: lists.jobs(x, *page))

    async def silences(self, request: web.Request) -> web.Response:
        page = _page(request)
        return await self._published.json(("silences", page), lambda x: lists.silences(x, *page))

    async def search(self, request: web.Request) -> web.Response:
        text = _text(request, "q", "what to look for")
        return await self._published.json(("search", text), lambda x: search.search(x, text))


def routes(published: Published, backend: Backend) -> list[web.RouteDef]:
    views = _Views(published, backend)
    names = ("status", "overview", "incident", "map", "node", "jobs", "silences", "search")
    return [
        web.get("/api/v1/link", views.link),
        *(web.get(f"/api/v1/views/{name}", getattr(views, name)) for name in names),
    ]


def _page(request: web.Request) -> tuple[int, int]:
    limit = _whole(request, "limit")
    if limit is not None and not 0 < limit <= MAX_PAGE:
        raise InputError(f"limit must be from 1 to {MAX_PAGE}")
    return _whole(request, "offset") or 0, limit or PAGE


def _whole(request: web.Request, parameter: str) -> int | None:
    if (text := request.query.get(parameter)) is None:
        return None
    if not (text.isdecimal() and len(text) <= 15):
        raise InputError(f"{parameter} must be a whole number")
    return int(text)


def _text(request: web.Request, parameter: str, what: str) -> str:
    text = request.query.get(parameter, "")
    if not 0 < len(text) <= _MAX_NAME:
        raise InputError(f"give {what} as ?{parameter}=, in at most {_MAX_NAME} characters")
    return text


def _hours(request: web.Request) -> float:
    try:
        hours = float(request.query.get("hours", 24))
    except ValueError:
        hours = 0
    if not 0 < hours <= _MAX_HOURS:
        raise InputError(f"hours must be a number above 0, and at most {_MAX_HOURS:.0f}")
    return hours
