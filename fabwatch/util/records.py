"""Dataclasses that are cheap to build and to copy, for the values that every step makes."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, dataclass_transform

__all__ = ["record", "replace"]

_Record = TypeVar("_Record")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[_Record]) -> type[_Record]:
    """Make a dataclass that only mypy keeps frozen. `frozen=True` triples the cost of building."""
    return dataclass(slots=True, unsafe_hash=True)(cls)


@cache
def _layout(cls: Any) -> tuple[Callable[[Any], tuple[Any, ...]], dict[str, int]]:
    places = {each.name: place for place, each in enumerate(fields(cls))}
    return attrgetter(*places), places


if TYPE_CHECKING:  # mypy checks the names and types of the changes only for this one.
    from dataclasses import replace
else:

    def replace(original, /, **changes):
        """`dataclasses.replace`, for a class whose fields are all positional arguments."""
        read, places = _layout(type(original))
        values = list(read(original))
        for name, value in changes.items():
            values[places[name]] = value
        return type(original)(*values)
