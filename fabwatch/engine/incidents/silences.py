"""Which links and incidents the silences cover."""

from collections.abc import Sequence

import numpy as np

from fabwatch.model.controls import Silence
from fabwatch.model.finding import Finding
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools
from fabwatch.util.hostnames import NodeSelector


class Silences:
    def __init__(self) -> None:
        self.active: list[Silence] = []
        self.ends: dict[int, float] = {}
        self._wiring: Wiring | None = None
        self._covered: dict[int, Bools] = {}

    def update(self, now: float, wiring: Wiring, silences: Sequence[Silence]) -> None:
        """Find the active silences. Their ports are cached until the wiring changes."""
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
        """Return when an incident's silence ends. A silence must cover all of its links."""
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
    """Return both ends of every link that has an end whose name matches."""
    names = NodeSelector(patterns, ignore_case=True)
    if names.has_ports:
        named = np.array([names.matches_port(x.node, x.port) for x in wiring.ports], np.bool_)
    else:
        named = np.array([names.matches(x.name) for x in wiring.nodes], np.bool_)[wiring.node_of]
    ports: Bools = (named | named[wiring.far]) & wiring.current
    return ports
