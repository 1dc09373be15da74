"""Which links and incidents the silences cover."""

from collections.abc import Sequence

import numpy as np

from fabwatch.model.controls import Names, Silence
from fabwatch.model.finding import Finding
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools


class Silences:
    def __init__(self) -> None:
        self.active: list[Silence] = []
        self.ends: dict[int, float] = {}
        self._wiring: Wiring | None = None
        self._covered: dict[int, Bools] = {}

    def update(self, now: float, wiring: Wiring, silences: Sequence[Silence]) -> None:
        known = self._covered if wiring is self._wiring else {}
        self.active, self._wiring = [each for each in silences if each.holds_at(now)], wiring
        self.ends = {each.id: each.ends for each in silences}
        self._covered = {
            each.id: known[each.id] if each.id in known else covered(wiring, each.patterns)
            for each in self.active
            if each.patterns
        }

    def ports(self, silence: Silence) -> Bools:
        return self._covered[silence.id]

    def until(self, key: str, lead: Finding) -> float | None:
        """A switch that fails is not silenced by one of its hosts: every link must be covered."""
        ports = list(lead.scope)
        ends = [
            each.ends
            for each in self.active
            if each.key in (None, key)
            and (not each.kinds or lead.kind in each.kinds)
            and (not each.patterns or (ports and self._covered[each.id][ports].all()))
        ]
        return max(ends, default=None)


def covered(wiring: Wiring, patterns: Sequence[str]) -> Bools:
    """Both ends of every link that has an end of such a name."""
    names = Names(patterns)
    if names.has_ports:
        named = np.fromiter(map(names.has_port, wiring.ports), np.bool_, len(wiring))
    else:
        named = np.array([names.has(node.name) for node in wiring.nodes], np.bool_)[wiring.node_of]
    ports: Bools = (named | named[wiring.far]) & wiring.current
    return ports
