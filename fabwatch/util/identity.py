"""Detects changes by object identity, so that unchanged inputs need no work."""

import operator


class IdentityWatcher:
    """Watches objects that are replaced when they change, such as a wiring or a setting."""

    def __init__(self) -> None:
        self._seen: tuple[object, ...] = ()

    def changed(self, *objects: object) -> bool:
        """Whether any argument is a different object from the one in the last call."""
        seen, self._seen = self._seen, objects
        return not seen or any(map(operator.is_not, seen, objects))
