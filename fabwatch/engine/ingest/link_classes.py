"""Finds the links that each of `[[rules.override]]` selects."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

import numpy as np

from fabwatch.engine.detectors.slow_links import SAME_SPEED
from fabwatch.engine.ingest.readings import Readings
from fabwatch.model.rules import Override, Rules
from fabwatch.model.rules.by_link import LinkRules
from fabwatch.model.topology import Details, Module
from fabwatch.model.wiring import Wiring, covered
from fabwatch.util.arrays import Bools, Floats
from fabwatch.util.hostnames import NodeSelector
from fabwatch.util.identity import IdentityWatcher


class LinkClasses:
    """`expected_gbps` is the speed that each port should have: a slow link keeps its class."""

    def __init__(self, rules: Rules, expected_gbps: Callable[[Readings], Floats]) -> None:
        self._rules, self._expected_gbps = LinkRules(rules), expected_gbps
        self._hardware, self._but_for_speed = IdentityWatcher(), list[Bools]()

    def update(self, readings: Readings) -> LinkRules:
        """Return the rules by link. It is the same object until a link changes its class."""
        base, wiring, details = self._rules.base, readings.wiring, readings.inventory.details
        if not base.override:
            return self._rules
        if self._hardware.changed(wiring, details):
            self._but_for_speed = list(_matches(base.override, wiring, details))
        matches, gbps = [], cache(lambda: self._expected_gbps(readings))
        for override, ports in zip(base.override, self._but_for_speed, strict=True):
            if override.speed_gbps:
                ratios = gbps() / np.array(override.speed_gbps, np.float32)[:, None]
                is_near: Bools = np.any((ratios > SAME_SPEED) & (ratios < 1 / SAME_SPEED), axis=0)
                ports = ports & (is_near | is_near[wiring.far])
            matches.append(ports)
        known = self._rules.matches
        if not known or not all(map(np.array_equal, matches, known)):
            self._rules = LinkRules(base, matches)
        return self._rules


def _matches(
    overrides: Sequence[Override], wiring: Wiring, known: Mapping[int, Details]
) -> Iterator[Bools]:
    @cache
    def column(name: str) -> tuple[list[str], np.ndarray]:
        """Return the values that one fact has, and each port's place among them."""
        places: dict[str | None, int] = {}
        values = (_FACTS[name](wiring, port, known) for port in range(len(wiring)))
        place_of = np.array([places.setdefault(x, len(places)) for x in values], np.intp)
        return [x or "" for x in places], place_of

    for override in overrides:
        ports = covered(wiring, override.nodes) if override.nodes else wiring.current
        for name in _FACTS:
            if patterns := getattr(override, name):
                (values, place_of), wanted = column(name), NodeSelector(patterns, ignore_case=True)
                fits = np.array([bool(x) and wanted.matches(x) for x in values], np.bool_)[place_of]
                ports = ports & (fits | fits[wiring.far])
        yield ports


def _module(wiring: Wiring, port: int, known: Mapping[int, Details]) -> Module:
    return wiring.details(port, known).module or Module()


def _medium(wiring: Wiring, port: int, known: Mapping[int, Details]) -> str | None:
    """The cable's medium, or else the module's. A coherent link is not also an optical one."""
    media = [medium for medium, ports in wiring.has_medium.items() if ports.item(port)]
    return media[-1] if media else _module(wiring, port, known).medium


_FACTS: dict[str, Callable[[Wiring, int, Mapping[int, Details]], str | None]] = {
    "rack": lambda wiring, port, known: wiring.details(port, known).rack,
    "tier": lambda wiring, port, _: wiring.tier(port),
    "medium": _medium,
    "part": lambda wiring, port, known: _module(wiring, port, known).part,
}
