"""Generates the OpenAPI description from the routes' type hints."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from fabwatch.model.api import ErrorJson
from fabwatch.web.routing import Route

_Schema = dict[str, Any]

_ABOUT = (
    "Times are ISO 8601 in UTC. Unknown is null or absent, never zero. Writes always need a"
    " user, and reads need one when the daemon listens beyond loopback. Answers may gain fields."
)
_ERRORS = {
    "400": "A parameter or the body is wrong.",
    "401": "The token is missing or wrong.",
    "403": "The user's role is too low, or what the proxy sent is refused.",
    "404": "Nothing has that name or number.",
    "503": "No source has been read yet, or the store cannot be read.",
}


class _Generator(GenerateJsonSchema):
    def normalize_name(self, name: str) -> str:
        return super().normalize_name(name).removesuffix("Json")

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def describe(routes: Sequence[Route], version: str) -> _Schema:
    types = dict.fromkeys(x for route in routes for x in (route.query, route.body, route.response))
    found, shared = TypeAdapter.json_schemas(
        [(x, "validation", TypeAdapter(x)) for x in (*types, ErrorJson) if x],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Generator,
    )
    schemas = {annotation: schema for (annotation, _), schema in found.items()}
    components: _Schema = shared["$defs"]
    for schema in components.values():
        del schema["title"]
        if "enum" in schema:  # An enum's docstring is for developers.
            schema.pop("description", None)
    # A query is described by its parameters, and is no component.
    schemas |= {x: components.pop(x.__name__) for x in {route.query for route in routes} if x}
    paths: dict[str, _Schema] = {}
    for route in routes:
        path = re.sub(r"\{(\w+):.*\}", r"{\1}", route.pattern)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, path, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "fabwatch", "version": version, "description": _ABOUT},
        "servers": [{"url": "../..", "description": "Relative, so that it works behind a proxy."}],
        "security": [{"token": []}, {}],
        "tags": [{"name": "Page", "description": "For the page alone. Any release may change it."}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {
                f"Error{code}": {"description": text, **_content(schemas[ErrorJson])}
                for code, text in _ERRORS.items()
            },
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, path: str, schemas: Mapping[Any, _Schema]) -> _Schema:
    content, errors = _content({"type": "string"}, route.media_type), {}
    if route.response:
        content = _content(schemas[route.response])
        errors = {code: {"$ref": f"#/components/responses/Error{code}"} for code in _ERRORS}
    elif path == "/readyz":
        errors = {"503": {"description": "The daemon is not ready."}}
    statuses = {route.status: "Success.", **route.other_statuses}
    answers = {str(code): {"description": text, **content} for code, text in statuses.items()}
    operation: _Schema = {
        "summary": route.summary,
        "tags": [route.tag],
        "parameters": _parameters(path, schemas[route.query]) if route.query else [],
        "responses": answers | errors,
    }
    if route.body:
        has_required = any(x.is_required() for x in route.body.model_fields.values())
        required = has_required or route.status == 201
        operation["requestBody"] = _content(schemas[route.body]) | {"required": required}
        operation["description"] = f"Needs the role `{route.role.value}` or higher."
        operation["security"] = [{"token": []}]
    elif path.startswith("/static/"):
        operation["security"] = []
    return operation


def _parameters(path: str, query: _Schema) -> list[_Schema]:
    return [
        {
            "name": name,
            "in": "path" if f"{{{name}}}" in path else "query",
            "required": name in query.get("required", ()),
            "schema": {x: value for x, value in field.items() if x != "description"},
            "description": f"{field['description'][0].upper()}{field['description'][1:]}.",
        }
        for name, field in query["properties"].items()
    ]


def _content(schema: _Schema, media_type: str = "application/json") -> _Schema:
    return {"content": {media_type: {"schema": schema}}}
