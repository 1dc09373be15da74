"""The ports to query, and the interface of the direct reader and the command reader."""

from dataclasses import dataclass, replace
from typing import Protocol

from fabwatch.model.batch import Counter
from fabwatch.model.source_health import Exclusion
from fabwatch.model.topology import Port, Topology
from fabwatch.util.arrays import Bools, Floats, Indices, which

STATE_SWEEPS = 6


@dataclass(frozen=True, eq=False)
class Targets:
    """The ports of a fabric that are cabled or should be, and how to address each."""

    topology: Topology
    ports: tuple[Port, ...]
    lids: Indices  # 0 for a port with no address yet.
    numbers: Indices
    far: Indices  # Its own row, for a port whose cable no scan has seen.
    on_switch: Bools
    port_guids: tuple[int, ...]  # A switch's ports have its node GUID.
    # The rows of excluded ports. Their LID is 0, so nothing queries them.
    excluded: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.ports)

    def node_at(self, lid: int) -> str | None:
        return next((self.ports[row].node for row in which(self.lids == lid)), None)

    def routes_from(self, lid: int) -> dict[int, str]:
        """Find a shortest directed route from the port with that LID to each other LID."""
        lids, far = self.lids.tolist(), self.far.tolist()
        rows: dict[int, list[int]] = {}
        for row in which(self.lids > 0).tolist():
            rows.setdefault(lids[row], []).append(row)
        routes, queue = {lid: "0"}, [lid]
        for near in queue:
            for row in rows.get(near, ()):
                if (beyond := lids[far[row]]) not in routes:
                    routes[beyond] = f"{routes[near]},{self.numbers[row]}"
                    queue.append(beyond)
        return {each: route for each, route in routes.items() if each}

    def without(self, patterns: tuple[str, ...]) -> "Targets":
        exclusion = Exclusion(names=patterns)
        rows = [row for row, port in enumerate(self.ports) if exclusion.covers(port)]
        lids = self.lids.copy()
        lids[rows] = 0
        return replace(self, lids=lids, excluded=tuple(rows))


class Reader(Protocol):
    """Reads whole columns, in which a port that was not queried or did not answer is unknown."""

    async def counters(self, targets: Targets, wanted: Bools) -> dict[str, Counter]: ...

    async def states(self, targets: Targets, urgent: Bools, turn: int) -> dict[str, Floats]:
        """Query the urgent ports now, and every port once in `STATE_SWEEPS` sweeps."""
