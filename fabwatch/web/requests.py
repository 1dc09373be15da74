"""The parameters and bodies that routes accept, and how they are validated."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_origin

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fabwatch.formats.settings_file import validate
from fabwatch.model.finding import Severity
from fabwatch.model.json_types import Doc
from fabwatch.model.kinds import Kind
from fabwatch.model.settings import Period, Settings
from fabwatch.store.records import KEPT_FOR
from fabwatch.util.errors import InputError
from fabwatch.util.moments import parse_moment
from fabwatch.util.units import DAY, HOUR

_MAX_HOURS = KEPT_FOR / HOUR
_MAX_TEXT = 500
_PAST = "an ISO 8601 time, Unix seconds, `tue 14:00` in UTC, or a duration ago such as `30d`"
_FUTURE = "An ISO 8601 time, Unix seconds, `tue 14:00` in UTC, or a duration from now such as `2h`."
_END = "NODE,PORT,IP,GID,LID, any of which may be empty"

_Model = TypeVar("_Model", bound=BaseModel)
_Number = Annotated[int, Field(ge=0, lt=10**15)]
_Text = Annotated[str, Field(min_length=1, max_length=_MAX_TEXT)]
_Filter = Annotated[str, Field(max_length=_MAX_TEXT)]
_Name = Annotated[str, Field(min_length=1, max_length=2000)]


class Query(BaseModel):
    """Parameters in the path and the query. A description completes "NAME must be ..."."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class IdQuery(Query):
    id: _Number = Field(description="an incident's or a silence's number")


class JobQuery(Query):
    name: str = Field(description="a job's id or, if no job has that id, its title")


class FileQuery(Query):
    name: str = Field(description="the file's path")


class ListQuery(Query):
    offset: _Number = Field(default=0, description="a whole number of items to skip")
    limit: int = Field(default=5000, ge=1, le=10_000, description="a page size from 1 to 10000")

    @property
    def rows(self) -> slice:
        return slice(self.offset, self.offset + self.limit)


class IncidentsQuery(ListQuery):
    state: Literal["unresolved", "open", "acknowledged", "testing", "resolved", "all"] = Field(
        default="unresolved",
        description="one of unresolved, open, acknowledged, testing, resolved, all",
    )
    severity: Severity | None = Field(default=None, description=f"one of {', '.join(Severity)}")
    kind: Kind | None = Field(default=None, description=f"one of {', '.join(Kind)}")
    node: _Filter = Field(default="", description="a host or switch at either end of its links")
    rack: _Filter = Field(default="", description="a rack at either end of its links")
    link: _Filter = Field(default="", description="one of its links: NODE:PORT, or a cable's label")
    q: _Filter = Field(default="", description="words that it must all have, or a number as `#12`")
    since: _Filter = Field(default="", description=f"{_PAST}, at or after which it was open")
    until: _Filter = Field(default="", description=f"{_PAST}, before which it began")


class LinkQuery(Query):
    name: _Text = Field(
        description="NODE:PORT, GUID:PORT, a cable's label, or an incident's number such as `#12`"
    )
    hours: float = Field(
        default=24,
        gt=0,
        le=_MAX_HOURS,
        description=f"how far to look back, above 0 and at most {_MAX_HOURS:.0f}",
    )


class CheckQuery(Query):
    host: tuple[str, ...] = Field(description="host names or Slurm host lists")


class WhatIfQuery(Query):
    target: tuple[str, ...] = Field(
        description="nodes, racks, ports as NODE:PORT, or cables' labels"
    )


class NamesQuery(Query):
    end: tuple[_Text, ...] = Field(max_length=1000, description=f"up to 1000 of {_END}")


class SuspectsQuery(Query):
    end: tuple[_Text, ...] = Field(max_length=8, description=f"up to 8 of {_END}")
    seconds: float = Field(default=DAY, gt=0, lt=1e10, description="the period's length, above 0")
    until: float | None = Field(
        default=None, gt=-1e12, lt=1e12, description="its end in Unix seconds. The default is now"
    )


def moment(name: str, text: str, now: float) -> float:
    try:
        return parse_moment(text, now)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None


def period(times: Mapping[str, str], now: float, default: float) -> tuple[float, float]:
    """Parse a period's start and end, which are given by their parameters' names."""
    start, end = (moment(name, text, now) if text else None for name, text in times.items())
    end = now if end is None else min(end, now)
    start = end - default if start is None else start
    if not 0 <= start < end:
        raise InputError("the period must start in the past, after 1970 and before its end")
    return start, end


class PeriodQuery(Query):
    since: str = Field(default="", description=_PAST)
    until: str = Field(default="", description=f"{_PAST}. The default is now")

    def period(self, now: float, default: float) -> tuple[float, float]:
        return period({"since": self.since, "until": self.until}, now, default)


class ReportQuery(Query):
    start: str = Field(default="", description=f"{_PAST}. The default is a week before the end")
    end: str = Field(default="", description=f"{_PAST}. The default is now")


class PageQuery(ListQuery):
    limit: int = Field(default=50, ge=1, le=500, description="a page size from 1 to 500")


class OverviewQuery(PageQuery):
    which: Severity | Kind | Literal[""] = Field(default="", description="a severity or a kind")


class IncidentViewQuery(IdQuery):
    whole: bool = Field(default=False, description="true, to list all of its ports")


class NodeQuery(PageQuery):
    name: _Text = Field(description="the name of a switch or a host")


class MapQuery(Query):
    incident: _Number | None = Field(default=None, description="the number of an incident to draw")
    node: _Text | None = Field(default=None, description="the name of a node whose links to draw")
    cell: _Number | None = Field(default=None, description="the number of a cell to zoom in on")
    rack: _Text | None = Field(default=None, description="a rack or a chassis to show alone")
    faulty: bool = Field(default=False, description="show only nodes with a fault, or hit by one")


class SearchQuery(PageQuery):
    q: _Text = Field(description="part of the name of a node, link, job or incident")
    type: Literal["", "node", "link", "job"] = Field(default="", description="node, link or job")


class AuthorBody(Settings):
    by: str | None = Field(
        default=None, max_length=200, description="Who is doing this. A named user's is ignored."
    )


class EndSilenceBody(AuthorBody, extra="ignore"):
    """Who ends a silence. Other keys, such as a comment, are ignored."""

    skip: bool = Field(default=False, description="End only this occurrence of a schedule.")


class RemarkBody(AuthorBody):
    comment: str | None = Field(default=None, max_length=2000)


class RepairBody(RemarkBody):
    links: tuple[_Name, ...] = Field(
        default=(), max_length=1000, description="The repaired links of a shared incident."
    )


class SilenceBody(RemarkBody):
    """A silence covers what matches all of the given `incident`, `nodes` and `kinds`.

    Give either `ends_at` or `duration`. It must end within 90 days. With `every`, give no
    `duration`: `starts_at` and `ends_at` then limit the schedule, which otherwise has no end.
    """

    incident: int | None = None
    nodes: tuple[_Name, ...] = Field(
        default=(),
        max_length=1000,
        description="Nodes, NODE:PORT, cables, racks, shell patterns or host lists.",
    )
    kinds: tuple[Kind, ...] = ()
    maintenance: bool = Field(default=False, description="A maintenance window takes only `nodes`.")
    starts_at: str | None = Field(default=None, description=_FUTURE)
    ends_at: str | None = Field(default=None, description=_FUTURE)
    duration: Annotated[Period, Doc(type=["string", "number"])] | None = Field(
        default=None, description='Seconds, or text such as "2h".'
    )
    every: _Text | None = Field(
        default=None, description='A weekly schedule, such as "Tue 02:00-04:00 Europe/Berlin".'
    )
    request_id: _Text | None = Field(
        default=None, description="Any unique text. Sending it again makes no second silence."
    )


def parse_query(model: type[_Model], request: web.Request) -> _Model:
    given = {
        name: request.query.getall(name)
        if get_origin(field.annotation) is tuple
        else request.query[name]
        for name, field in model.model_fields.items()
        if name in request.query
    }
    try:
        return model.model_validate({**given, **request.match_info})
    except ValidationError as failure:
        error = failure.errors()[0]
    name = str(error["loc"][0])
    expected = model.model_fields[name].description
    if error["type"] == "missing":
        raise InputError(f"give ?{name}=, which must be {expected}")
    if error["type"] == "string_too_long":
        expected = f"at most {_MAX_TEXT} characters long"
    raise InputError(f"{name} must be {expected}")


async def parse_body(model: type[_Model], request: web.Request) -> _Model:
    try:
        data: Any = json.loads(await request.read() or "{}")
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise InputError("the body must be a JSON object")
    return validate(model, data, Path())
