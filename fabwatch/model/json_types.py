"""Annotations for the TypedDicts that define the API's JSON.

A TypedDict costs no more to build than a dict, mypy checks its fields, and pydantic derives the
OpenAPI description from it. A field that stored documents of an earlier release lack is
`NotRequired`. This module does not import pydantic, which is slow to load.
"""

from typing import Annotated, Any, cast

from fabwatch.util.units import rounded


class Doc:
    """Adds a description, or other JSON Schema keywords, to a field."""

    def __init__(self, description: str = "", **keywords: object) -> None:
        self._keywords = keywords | ({"description": description} if description else {})

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | self._keywords


class SchemaOf:
    """Makes pydantic treat a field as another type.

    Enum fields are `Annotated[str, SchemaOf(Kind)]`, because parsed JSON holds plain strings.
    """

    def __init__(self, annotation: object) -> None:
        self._annotation = annotation

    def __get_pydantic_core_schema__(self, _: object, handler: Any) -> Any:
        return handler.generate_schema(self._annotation)


Time = Annotated[str, Doc(format="date-time")]


def rounded_known(value: float, digits: int = 3) -> float:
    """Round a value that is always finite, for a field that is never null."""
    return cast(float, rounded(value, digits))
