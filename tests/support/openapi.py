"""Holds answers to the OpenAPI description."""

from openapi_schema_validator import OAS31Validator, oas31_format_checker


def check_answer(description, method, path, status, answer):
    described = description["paths"][path][method]["responses"][str(status)]
    if "$ref" in described:
        described = description["components"]["responses"][described["$ref"].rpartition("/")[2]]
    schema = described["content"]["application/json"]["schema"]
    whole = _closed(schema | {"components": description["components"]})
    OAS31Validator(whole, format_checker=oas31_format_checker).validate(answer)


def _closed(schema):
    """Clients must allow for new fields, but here a field that is not described is a fault."""
    if isinstance(schema, list):
        return [_closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {name: _closed(each) for name, each in schema.items()}
    return closed | ({"additionalProperties": False} if "properties" in schema else {})
