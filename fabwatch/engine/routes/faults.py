"""The result of a check of forwarding tables. Nodes and ports are indices of the wiring."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from fabwatch.util.arrays import Indices

NO_PORT = -1


class Problem(StrEnum):
    NO_ROUTE = "no_route"
    WRONG_HOST = "wrong_host"
    DEAD_PORT = "dead_port"
    LOOP = "loop"
    CREDIT_LOOP = "credit_loop"
    IMBALANCE = "imbalance"


class Hop(NamedTuple):
    """A switch, and the port that its table gives."""

    switch: int
    number: int | None = None  # None if it has no entry. 0 is the switch itself.
    port: int = NO_PORT  # The cabling may not list a port that has no cable.


class Flows(NamedTuple):
    """The traffic from each of these adapter ports to each of those, other than itself."""

    sources: Indices
    destinations: Indices


@dataclass(frozen=True, eq=False)
class RouteFault:
    problem: Problem
    # The first is the one to name. The rest are the other switches with no entry, the other ports
    # that lead into the same dead cable or switch, or the rest of a loop in order.
    hops: tuple[Hop, ...]
    flows: tuple[Flows, ...]  # Cut off. For a credit loop or an imbalance, those that take `hops`.
    lids: tuple[int, ...]  # The destinations' LIDs, where known.
    possible_lids: tuple[int, ...] = ()  # Some of these too, but nothing shows which.
    usual: float = 0  # For an imbalance, the mean number of LIDs on each parallel link.

    @property
    def sources(self) -> Indices:
        return np.unique(np.concatenate([each.sources for each in self.flows]))

    @property
    def destinations(self) -> Indices:
        return np.unique(np.concatenate([each.destinations for each in self.flows]))


@dataclass(eq=False)
class RouteCheck:
    faults: list[RouteFault] = field(default_factory=list)
    # Entries that lead into a port with no link, for LIDs of no known adapter. Its host may be off.
    leftovers: list[RouteFault] = field(default_factory=list)
    switches: int = 0  # Those whose tables were checked.
    destinations: int = 0  # Adapter ports.
    routes: int = 0  # From each adapter port to each LID of another, followed to their ends.
    unread: list[int] = field(default_factory=list)  # Switches with no table that can be used.
    gaps: list[str] = field(default_factory=list)  # What was not checked. With any, it is no pass.
    notes: list[str] = field(default_factory=list)  # Lesser limits, which leave it a pass.
    mismatched: bool = False  # A subnet's tables do not fit its cabling, and were not judged.
