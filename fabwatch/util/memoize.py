"""Caches a method's results in its object. `functools.cache` would keep the object alive."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_Method = TypeVar("_Method", bound=Callable[..., Any])


def memoized(method: _Method) -> _Method:
    """Decorate a method whose arguments are hashable, and are passed by position.

    A function will do too. Its results are kept in its first argument, which must never change.
    """
    name = f"_results_of_{method.__name__}"

    @wraps(method)
    def look_up(self: object, *arguments: object) -> Any:
        try:
            return self.__dict__[name][arguments]
        except KeyError:
            results = self.__dict__.setdefault(name, {})
        return results.setdefault(arguments, method(self, *arguments))

    return cast(_Method, look_up)
