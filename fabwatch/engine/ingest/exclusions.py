"""Applies the sources' `exclude` lists."""

from collections.abc import Callable, Sequence

import numpy as np

from fabwatch.model.source_health import Exclusion, SourceHealth
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools, Indices, which


class Exclusions:
    """Knows which ports are not read, and which links never alert."""

    def __init__(self) -> None:
        self._wiring: Wiring | None = None
        self._covered: dict[Exclusion, tuple[Indices, Indices]] = {}
        self.excluded: Bools = np.zeros(0, np.bool_)  # Ports that are expected to be silent.
        self.ignored: Bools = self.excluded  # Both ends of the links that raise nothing.
        self.in_use = False

    def update(
        self,
        wiring: Wiring,
        sources: Sequence[SourceHealth],
        read_by: Callable[[Indices, Sequence[str]], Bools],
        is_unread: Callable[[Indices], Bools],
    ) -> None:
        """Work out `excluded` and `ignored`. A port that another source reads is in neither."""
        given = {source.name: source.exclusions for source in sources if source.exclusions}
        if not (given or self.in_use) and len(self.excluded) == len(wiring):
            return
        known, self._covered = self._covered if wiring is self._wiring else {}, {}
        self._wiring, self.in_use = wiring, bool(given)
        self.excluded, self.ignored, named = np.zeros((3, len(wiring)), np.bool_)
        if not given:
            return
        for name, exclusions in given.items():
            found = {x: known.get(x) or _covered(wiring, x) for x in exclusions}
            self._covered |= found
            ports, by_name = map(np.concatenate, zip(*found.values(), strict=True))
            others = [source.name for source in sources if source.name != name]
            self.excluded[ports[~read_by(ports, others)]] = True
            named[by_name[~read_by(by_name, others)]] = True
        # An excluded host's links are ignored. An excluded switch's still matter to its hosts.
        left_out = wiring.is_host.copy()
        left_out[wiring.node_of[wiring.current & ~named]] = False
        on_host = left_out[wiring.node_of] & named
        self.ignored = on_host | on_host[wiring.far]
        ports = which(self.excluded)
        unwatched = ports[self.excluded[wiring.far[ports]] | is_unread(wiring.far[ports])]
        self.ignored[unwatched] = self.ignored[wiring.far[unwatched]] = True


def _covered(wiring: Wiring, exclusion: Exclusion) -> tuple[Indices, Indices]:
    """Return the ports that an exclusion covers, and those of them that it covers by name."""
    ports = which(wiring.current)
    if exclusion.nodes is not None and not exclusion.names:
        nodes = [wiring.node_index[x] for x in exclusion.nodes if x in wiring.node_index]
        ports = wiring.ports_of_all(np.array(nodes, np.intp))
    covered = [x for x in ports.tolist() if exclusion.covers(wiring.ports[x])]
    names = Exclusion(exclusion.names)
    named = [x for x in covered if names.covers(wiring.ports[x])]
    return np.array(covered, np.intp), np.array(named, np.intp)
