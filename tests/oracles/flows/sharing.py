"""Max-min fair sharing of channels, by progressive filling."""

from collections.abc import Sequence
from copy import copy

import numpy as np
from scipy.sparse import csr_array

from tests.oracles.flows.network import Bools, Doubles, Indices

_ROUNDING = 1e-9
_MAX_FILLS = 10
_BACK_OFF = 0.2  # What is left of a path's weight for each time that one of its channels filled.


class Traffic:
    """Flows that advance together: a collective gains nothing by running ahead of its slowest."""

    def __init__(self, pinned: Doubles) -> None:
        self.pinned = pinned  # By channel, the demand that has no other way to go.

    def spread(self, full: Bools) -> Doubles | None:
        """Return where more traffic would go, by channel, or None once a flow has no room."""
        return None if self.pinned[full].any() else self.pinned

    def avoiding(self, crowded: Bools) -> "Traffic":
        return self


class SprayedTraffic(Traffic):
    """Each flow is a sub-flow on each of its paths. Those with room take over from the rest."""

    def __init__(
        self, pinned: Doubles, demand: Doubles, paths: csr_array, flow: Indices, weight: Doubles
    ) -> None:
        """`paths` is path by channel. `flow` and `weight` are by path, and `demand` by flow."""
        super().__init__(pinned)
        self._demand, self._flow, self._weight = demand, flow, weight
        self._paths, self._by_channel = paths, paths.T

    def spread(self, full: Bools) -> Doubles | None:
        if super().spread(full) is None:
            return None
        weight = self._weight * (self._paths @ full == 0)
        total = np.bincount(self._flow, weight, len(self._demand))
        if not total.all():
            return None
        sprayed: Doubles = self._by_channel @ (weight * (self._demand / total)[self._flow])
        return self.pinned + sprayed

    def avoiding(self, crowded: Bools) -> Traffic:
        other = copy(self)
        other._weight = self._weight * _BACK_OFF ** (self._paths @ crowded)
        return other


def fair_rates(traffics: Sequence[Traffic], capacity: Doubles) -> Doubles:
    """One fill can leave a flow boxed in by others that had a choice, so those back off in turn."""
    fills = []
    for _ in range(_MAX_FILLS):
        rates, full = _fill(traffics, capacity)
        fills.append(rates)
        pinned = sum(rate * traffic.pinned for rate, traffic in zip(rates, traffics, strict=True))
        crowded = full & (pinned < (1 - 2 * _ROUNDING) * capacity)
        if not crowded.any():
            break
        traffics = [traffic.avoiding(crowded) for traffic in traffics]
    # The fairest fill. Single precision lets equal rates tie.
    return max(fills, key=lambda rates: sorted(rates.astype(np.float32)))


def _fill(traffics: Sequence[Traffic], capacity: Doubles) -> tuple[Doubles, Bools]:
    """Raise all rates together, and stop each when one of its flows meets only full channels."""
    rates, spare, full = np.zeros(len(traffics)), capacity.copy(), capacity == 0
    loads = [traffic.spread(full) for traffic in traffics]
    while rising := {index: load for index, load in enumerate(loads) if load is not None}:
        growth = np.sum(list(rising.values()), axis=0)
        used = np.flatnonzero(growth)
        rise = (spare[used] / growth[used]).min()
        rates[list(rising)] += rise
        spare -= rise * growth
        full = spare <= _ROUNDING * capacity
        for index, load in rising.items():
            if load[full].any():
                loads[index] = traffics[index].spread(full)
    return rates, full
