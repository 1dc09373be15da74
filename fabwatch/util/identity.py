"""Detects changes by object identity, so that unchanged inputs need no work."""

import operator
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class IdentityWatcher:
    """Watches objects that are replaced when they change, such as a wiring or a setting."""

    def __init__(self) -> None:
        self._seen: tuple[object, ...] = ()

    def changed(self, *objects: object) -> bool:
        """Whether any argument is a different object from the one in the last call."""
        seen, self._seen = self._seen, objects
        return not seen or any(map(operator.is_not, seen, objects))


class Cache(dict[_Key, _Value]):
    """Results that hold for as long as some objects stay the same."""

    def __init__(self) -> None:
        self._inputs = IdentityWatcher()

    def renew(self, in_use: int, *objects: object) -> None:
        """Start afresh if an object has changed, or if far more results are kept than `in_use`."""
        if self._inputs.changed(*objects) or len(self) > 2 * in_use + 64:
            self.clear()
