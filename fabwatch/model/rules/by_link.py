"""Each link's own rules: the fabric's, under the overrides that match it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from fabwatch.model.rules import Rules
from fabwatch.model.rules.overrides import Key
from fabwatch.util.arrays import Bools, Doubles, Indices, which

_EVERY = slice(None)


class LinkRules:
    """Rules by port. Both ends of a link have the same.

    `matches` has, for each override, the ports that it selects. Without it, all have `base`.
    """

    def __init__(self, base: Rules, matches: Sequence[Bools] = ()) -> None:
        self.base, self.matches = base, matches
        self._is_ignored = np.zeros(len(matches[0]) if matches else 0, np.bool_)
        # The ports that match the same overrides are a class.
        self._class_of, limits = np.zeros(len(self._is_ignored), np.intp), [dict[Key, Any]()]
        for override, ports in zip(base.override, matches, strict=False):
            if override.ignore is not None:
                self._is_ignored[ports] = override.ignore
            if own := override.limits:
                before, rank = np.unique(self._class_of[ports], return_inverse=True)
                self._class_of[ports] = len(limits) + rank
                limits += [limits[each] | own for each in before.tolist()]
        self.ignored = which(self._is_ignored)
        used, self._class_of = np.unique(self._class_of, return_inverse=True)
        limits = [limits[each] for each in used.tolist() or [0]]
        self.classes: list[Rules] = [_with(base, each) for each in limits]
        self.varies = any(limits)
        # Rounded as readings are, so that one just at its limit is not over it. Times need doubles.
        self._numbers = {
            key: np.array([value_of(x, key) for x in self.classes], np.float32).astype(np.float64)
            for key, value in reduce(dict.__or__, limits).items()
            if isinstance(value, int | float)
        }

    def of(self, port: int) -> Rules:
        return self.classes[self._class_of.item(port)] if self.varies else self.base

    def at(self, ports: Indices | slice) -> Rules:
        """Return rules in which each number that an override sets is an array, for these ports.

        The others stay numbers, so the same NumPy code serves both. In an array, None is NaN.
        """
        if not self._numbers:
            return self.base
        classes = self._class_of[ports]
        rules: Rules = _with(self.base, {x: each[classes] for x, each in self._numbers.items()})
        return rules

    @cached_property
    def every(self) -> Rules:
        """`at`, for all ports."""
        return self.at(_EVERY)

    def each(self, value: Callable[[Rules], float], ports: Indices) -> Doubles | float:
        """Return a value that follows from the rules, for each of these ports."""
        if not self.varies:
            return value(self.base)
        return np.array(list(map(value, self.classes)), np.float64)[self._class_of[ports]]

    def split(self, ports: Indices | slice) -> Iterator[tuple[Rules, Indices | slice]]:
        """Yield the rules that these ports have, each with its ports' positions among them."""
        if not self.varies:
            yield self.base, _EVERY
            return
        classes = self._class_of[ports]
        for each in which(np.bincount(classes) > 0).tolist():
            yield self.classes[each], which(classes == each)

    def ignores(self, ports: Sequence[int]) -> bool:
        """Whether there are some ports, and all are on ignored links."""
        return bool(self.ignored.size and ports and self._is_ignored[list(ports)].all())

    def watched(self, ports: Indices) -> Indices:
        """Leave out the ports of ignored links."""
        return ports[~self._is_ignored[ports]] if self.ignored.size else ports

    def matching(self, port: int) -> list[int]:
        """Return the numbers of the overrides that select a port. The first override is 1."""
        return [number for number, ports in enumerate(self.matches, 1) if ports[port]]

    def unmatched(self) -> Iterator[str]:
        """Name each override that selects no link, since it may hold a typo."""
        for number, ports in enumerate(self.matches, 1):
            if not ports.any():
                yield f"rules.override[{number}] matches no link"


def value_of(rules: Rules, key: Key) -> Any:
    return reduce(_child, key, rules)


def _child(section: Any, name: str) -> Any:
    return section[name] if isinstance(section, dict) else getattr(section, name)


def _with(section: Any, values: Mapping[Key, Any]) -> Any:
    """Copy nested sections, with these values in place of theirs."""
    if () in values or not values:
        return values.get((), section)
    inner: dict[str, dict[Key, Any]] = {}
    for key, value in values.items():
        inner.setdefault(key[0], {})[key[1:]] = value
    update = {name: _with(_child(section, name), each) for name, each in inner.items()}
    return section | update if isinstance(section, dict) else section.model_copy(update=update)
