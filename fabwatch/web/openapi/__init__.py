"""The OpenAPI description of every route. A test holds it to the routes and their answers."""

from collections.abc import Sequence

from fabwatch.web import api, views
from fabwatch.web.openapi import bodies
from fabwatch.web.openapi.schemas import SCHEMAS
from fabwatch.web.openapi.shapes import COUNT, NUMBER, TEXT, Schema, many, one_of, ref

_ABOUT = (
    "Times are ISO 8601 in UTC. Unknown is null or absent, never zero. Writes always need the"
    " token, and reads need it when the daemon listens beyond loopback. Answers may gain fields."
)
_FAILURES = {
    "400": "A parameter or the body is wrong.",
    "401": "The token is missing or wrong.",
    "404": "Nothing has that name or number.",
    "503": "No source has been read yet, or the store cannot be read.",
}
_MOMENT = "An ISO 8601 time, Unix seconds, or a duration ago such as `30d`."


def description(version: str) -> Schema:
    paths: dict[str, Schema] = {}
    for tag, operations in {
        "Reads": _lists() | _reads(),
        "Writes": _writes(),
        "Probes": _probes(),
        "Page": _page(),
    }.items():
        for route, operation in operations.items():
            method, path = route.split()
            paths.setdefault(path, {})[method.lower()] = operation | {"tags": [tag]}
    return {
        "openapi": "3.1.0",
        "info": {"title": "fabwatch", "version": version, "description": _ABOUT},
        "servers": [{"url": "../..", "description": "Relative, so that it holds behind a proxy."}],
        "security": [{"token": []}, {}],
        "tags": [{"name": "Page", "description": "For the page alone. Any release may change it."}],
        "paths": paths,
        "components": {
            "schemas": SCHEMAS,
            "responses": {
                f"Error{code}": {"description": text, **_content(ref("Error"))}
                for code, text in _FAILURES.items()
            },
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _lists() -> dict[str, Schema]:
    states = one_of(("unresolved", "open", "acknowledged", "resolved", "all"))
    state = _query("state", states | {"default": "unresolved"}, "Which incidents.")
    lists = {
        "incidents": ("Incident", "Incidents, the costliest first", [state]),
        "links": ("Link", "Links, each cable once", []),
        "jobs": ("Job", "The jobs that run", []),
        "sources": ("Source", "The sources' health", []),
        "subnets": ("Subnet", "InfiniBand subnets and their managers", []),
        "silences": ("Silence", "Silences and maintenance windows, the latest first", []),
    }
    paging = _paging(api.PAGE, api.MAX_PAGE)
    return {
        f"GET /api/v1/{name}": _operation(summary, bodies.page_of(name, item), *own, *paging)
        for name, (item, summary, own) in lists.items()
    }


def _reads() -> dict[str, Schema]:
    link = "NODE:PORT, GUID:PORT, a cable's label or an incident's number. `#12` is never a label."
    return {
        "GET /api/v1/incidents/{id}": _operation("One incident", ref("Incident"), _ID),
        "GET /api/v1/link": _operation(
            "One link, with its history, incidents and bounces",
            bodies.LINK,
            _query("name", TEXT, link, required=True),
            _query("hours", NUMBER | {"exclusiveMinimum": 0, "default": 24}, "How far back."),
        ),
        "GET /api/v1/impact": _operation("What the whole cluster is losing", bodies.IMPACT),
        "GET /api/v1/jobs/{name}": _operation(
            "Whether the network harmed a job",
            bodies.JOB,
            _in_path("name", TEXT, "Its id or, failing that, its title."),
        ),
        "GET /api/v1/check": _operation(
            "Whether hosts are fit for a new job",
            bodies.CHECK,
            _query("host", many(TEXT), "Names or host lists.", required=True),
        ),
        "GET /api/v1/what-if": _operation(
            "Whether it is safe to take switches or links down now",
            bodies.WHAT_IF,
            _query("target", many(TEXT), "Nodes, NODE:PORT or cables' labels.", required=True),
        ),
        "GET /api/v1/report": _operation(
            "A period's losses beside the period before, and the work list",
            bodies.REPORT,
            _query("start", TEXT, f"{_MOMENT} By default, a week before the end."),
            _query("end", TEXT, f"{_MOMENT} By default, now."),
        ),
        "GET /api/v1/health": _operation("The daemon's and its receivers' health", bodies.HEALTH),
        "GET /api/v1/openapi.json": _operation("This description", {"type": "object"}),
    }


def _writes() -> dict[str, Schema]:
    incident, silence = bodies.written("Incident"), bodies.written("Silence")
    remark = {"requestBody": _content(bodies.REMARK)}
    new = {"requestBody": _content(bodies.NEW_SILENCE) | {"required": True}}
    writes = {
        "POST /api/v1/incidents/{id}/ack": _operation("Acknowledge", incident, _ID) | remark,
        "POST /api/v1/incidents/{id}/repaired": (
            _operation("Say that it was repaired, and put the repair on test", incident, _ID)
            | {"requestBody": _content(bodies.REPAIR)}
        ),
        "POST /api/v1/silences": (
            _operation("Add a silence or a maintenance window", silence, status="201") | new
        ),
        "DELETE /api/v1/silences/{id}": _operation("End a silence now", silence, _ID),
    }
    return {route: each | {"security": [{"token": []}]} for route, each in writes.items()}


def _probes() -> dict[str, Schema]:
    ready = _plain("Whether a source has been read", "text/plain")
    ready["responses"]["503"] = {"description": "Not yet."}
    return {
        "GET /healthz": _plain("Whether the daemon answers", "text/plain"),
        "GET /readyz": ready,
        "GET /metrics": _plain("Metrics for Prometheus", "text/plain"),
    }


def _page() -> dict[str, Schema]:
    paging = _paging(views.PAGE, views.MAX_PAGE)
    focus = (
        _query("incident", COUNT, "Draw its links and victims."),
        _query("node", TEXT, "Draw its links."),
        _query("cell", COUNT, "Show only the nodes of this cell."),
    )
    asked: dict[str, tuple[str, Sequence[Schema]]] = {
        "status": ("How fresh the data is, and what is failing", []),
        "overview": (
            "Totals, and incidents in brief",
            [_query("which", TEXT, "A kind or a severity."), *paging],
        ),
        "incident": ("One incident, cut to size", [_query("id", COUNT, "Its number.", True)]),
        "map": ("The fabric by tier", focus),
        "node": ("A node's links", [_query("name", TEXT, "A switch or a host.", True), *paging]),
        "jobs": ("Jobs with their verdicts", paging),
        "silences": ("Silences with their incidents", paging),
        "search": ("Nodes, links, jobs and incidents", [_query("q", TEXT, "Any name.", True)]),
    }
    file = {"parameters": [_in_path("name", TEXT, "Its path.")], "security": []}
    return {
        "GET /": _plain("The page, which holds no data", "text/html"),
        "GET /static/{name}": _plain("A file of the page", "*/*") | file,
        **{
            f"GET /api/v1/views/{name}": _operation(summary, {"type": "object"}, *parameters)
            for name, (summary, parameters) in asked.items()
        },
    }


def _operation(summary: str, answer: Schema, *parameters: Schema, status: str = "200") -> Schema:
    failures = {code: {"$ref": f"#/components/responses/Error{code}"} for code in _FAILURES}
    responses = {status: {"description": "Done.", **_content(answer)}, **failures}
    return {"summary": summary, "parameters": list(parameters), "responses": responses}


def _plain(summary: str, kind: str) -> Schema:
    done = {"description": "Done.", "content": {kind: {"schema": TEXT}}}
    return {"summary": summary, "responses": {"200": done}}


def _content(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _query(name: str, schema: Schema, text: str, required: bool = False) -> Schema:
    return {
        "name": name,
        "in": "query",
        "required": required,
        "schema": schema,
        "description": text,
    }


def _in_path(name: str, schema: Schema, text: str) -> Schema:
    return _query(name, schema, text, required=True) | {"in": "path"}


def _paging(usual: int, largest: int) -> list[Schema]:
    return [
        _query("offset", COUNT | {"minimum": 0, "default": 0}, "How many to skip."),
        _query("limit", COUNT | {"minimum": 1, "maximum": largest, "default": usual}, "How many."),
    ]


_ID = _in_path("id", COUNT, "Its number.")
