"""The routes that write. Each answers once its effect is published, and says if it is stored."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from aiohttp import web
from pydantic import Field

from fabwatch.engine.impact.what_if import links_of
from fabwatch.engine.incidents.silences import covered
from fabwatch.formats.name_patterns import parse_patterns
from fabwatch.formats.settings_file import validate
from fabwatch.model.controls import Command, Remark, Silence
from fabwatch.model.finding import Kind
from fabwatch.model.settings import Period, Settings
from fabwatch.model.topology import Port
from fabwatch.util.errors import InputError, NotFoundError
from fabwatch.util.units import DAY, parse_duration, parse_moment
from fabwatch.web import answers
from fabwatch.web.backend import Backend
from fabwatch.web.published import Published

MAX_SILENCE = 90 * DAY

_Name = Annotated[str, Field(min_length=1, max_length=2000)]


class RemarkBody(Settings):
    by: str | None = Field(default=None, max_length=200)
    comment: str | None = Field(default=None, max_length=2000)


class RepairBody(RemarkBody):
    links: tuple[_Name, ...] = Field(default=(), max_length=1000)


class SilenceBody(RemarkBody):
    incident: int | None = None
    nodes: tuple[_Name, ...] = Field(default=(), max_length=1000)
    kinds: tuple[Kind, ...] = ()
    maintenance: bool = False
    starts_at: str | None = None
    ends_at: str | None = None
    duration: Period | None = None


_Body = TypeVar("_Body", bound=RemarkBody)


class ControlRoutes:
    def __init__(self, published: Published, backend: Backend) -> None:
        self._published, self._backend = published, backend

    async def ack(self, request: web.Request) -> web.Response:
        self._published.need_a_sweep()
        return await self._command("ack", request, await _body(request, RemarkBody))

    async def repaired(self, request: web.Request) -> web.Response:
        self._published.need_a_sweep()
        body = await _body(request, RepairBody)
        ports = self._repaired_ports(int(request.match_info["id"]), body.links)
        return await self._command("repaired", request, body, ports)

    async def add_silence(self, request: web.Request) -> web.Response:
        self._published.need_a_sweep()
        body, now = await _body(request, SilenceBody), self._backend.now()
        starts, ends = _times(body, now)
        key, patterns = self._target(body)
        remark = Remark(now, body.by, body.comment)
        covers = key, body.kinds, body.nodes, patterns, body.maintenance
        asked = Silence(0, starts, ends, remark, *covers, incident=body.incident)
        silence = await self._backend.add_silence(asked)
        return self._answer(silence.to_json(now), status=201)

    async def end_silence(self, request: web.Request) -> web.Response:
        self._published.need_a_sweep()
        silence = await self._backend.end_silence(int(request.match_info["id"]))
        return self._answer(silence.to_json(self._backend.now()))

    async def _command(
        self,
        verb: Literal["ack", "repaired"],
        request: web.Request,
        body: RemarkBody,
        ports: tuple[Port, ...] = (),
    ) -> web.Response:
        number = int(request.match_info["id"])
        remark = Remark(self._backend.now(), body.by, body.comment)
        await self._backend.command(Command(verb, number, remark, ports))
        return self._answer(answers.incident(self._published.snapshot, number))

    def _answer(self, document: dict[str, Any], status: int = 200) -> web.Response:
        reason = self._backend.write_error
        warning = reason and (
            f"This is in effect, but not stored yet: fabwatch {reason}."
            " It is stored once that is mended; a restart before then loses it."
        )
        told = {"stored": not reason, "warning": warning}
        return web.json_response(document | told, status=status)

    def _repaired_ports(self, number: int, names: tuple[str, ...]) -> tuple[Port, ...]:
        snapshot, ports = self._published.snapshot, list[Port]()
        known = (x for x in (*snapshot.incidents, *snapshot.resolved) if x.id == number)
        if not (incident := next(known, None)):
            raise NotFoundError(f"there is no recent incident {number}")
        wiring = snapshot.wiring
        own = {port for x in (*incident.findings, *incident.lead.recovered) for port in x.ports}
        for name in names:
            ends = [x for link in links_of(wiring, name) for x in wiring.ends(link) if x in own]
            if not ends:
                raise InputError(f"{name!r} is not a link of incident {number}")
            ports += (wiring.ports[end] for end in ends)
        return tuple(ports)

    def _target(self, body: SilenceBody) -> tuple[str | None, tuple[str, ...]]:
        snapshot, key = self._published.snapshot, None
        if body.maintenance and (not body.nodes or body.kinds or body.incident is not None):
            raise InputError("a maintenance window takes nodes, and no incident or kinds")
        if body.incident is not None:
            key = answers.incident(snapshot, body.incident)["key"]
        elif not (body.nodes or body.kinds):
            raise InputError("say what to silence: an incident, nodes or kinds")
        for name in body.nodes:  # A typing error would otherwise show only when the pages came.
            if not covered(snapshot.wiring, parse_patterns([name])).any():
                raise NotFoundError(f"no known node or port matches {name!r}")
        return key, parse_patterns(body.nodes)


async def _body(request: web.Request, model: type[_Body]) -> _Body:
    try:
        data: Any = json.loads(await request.read() or "{}")
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise InputError("the body must be a JSON object")
    return validate(model, data, Path())


def _times(body: SilenceBody, now: float) -> tuple[float, float]:
    """One that was to start in the past starts now, and ends when it would have."""
    if bool(body.ends_at) == bool(body.duration):
        raise InputError('give one of ends_at and duration, such as "2h": every silence expires')
    asked = _moment(body.starts_at, now) if body.starts_at else now
    ends = _moment(body.ends_at, now) if body.ends_at else asked + (body.duration or 0)
    starts = max(asked, now)
    if not starts < ends <= now + MAX_SILENCE:
        raise InputError("it must end after it starts, in the future, and within 90 days")
    return starts, ends


def _moment(text: str, now: float) -> float:
    """A silence lies ahead, so a duration counts forwards, and not back as in a report."""
    with suppress(ValueError):
        return now + parse_duration(text)
    try:
        return parse_moment(text, now)
    except ValueError:
        raise InputError(
            f"expected a time such as 2026-01-31T14:00Z, or 2h from now, got {text!r}"
        ) from None
