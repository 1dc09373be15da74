"""Renders totals and extremes for each switch and tier, whichever ports have their own series."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fabwatch.model.catalogue import COUNTERS
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.topology import Tier
from fabwatch.model.wiring import NO_PEER, Wiring
from fabwatch.util.arrays import Doubles, Indices
from fabwatch_exporters.metrics.text import Chunks, Texts, family, labels, texts

_Key = tuple[str, ...]
_Grouping = tuple[Indices, list[_Key]]  # Each port's place among the keys, or _NO_GROUP.

_NO_GROUP = -1
_SUMMED = (
    "tx_bytes",
    "tx_stall_seconds",
    "link_downs",
    "symbol_errors",
    "rx_errors",
    "uncorrected_codewords",
)
_EXTREMES = (
    ("max_load_ratio", "load", np.fmax, "Share of its line rate that the busiest port sends."),
    ("max_stall_ratio", "stall", np.fmax, "Share of time that the most stalled port cannot send."),
    ("max_raw_ber_ratio", "raw_ber", np.fmax, "The worst port's bit error ratio before FEC."),
    ("min_rx_power_dbm", "rx_power_dbm", np.fmin, "The lowest received optical power."),
    (
        "max_temperature_celsius",
        "temperature_celsius",
        np.fmax,
        "The temperature of the hottest module.",
    ),
)


class GroupRenderer:
    """Renders the groups. A total grows by what its current ports counted since the last scrape.

    A plain sum of ports' totals would fall when one of them was replaced or recabled.
    """

    def __init__(self) -> None:
        self._scopes = (
            _Scope("switch", ("node",), _by_switch),
            _Scope("tier", ("tier", "level"), _by_tier),
        )
        self._wiring: Wiring | None = None
        self._counted: dict[str, Doubles] = {}

    def render(self, snapshot: Snapshot) -> Chunks:
        if snapshot.wiring is not self._wiring:
            for scope in self._scopes:
                scope.regroup(snapshot.wiring)
            self._wiring = snapshot.wiring
        for name in _SUMMED:
            if name in snapshot.totals:
                added = self._added(name, snapshot.totals[name])
                for scope in self._scopes:
                    yield from scope.total(name, added)
        gauges = {**snapshot.gauges, "load": snapshot.load, "stall": snapshot.stall}
        for scope in self._scopes:
            if (up := gauges.get("up")) is not None:
                yield from scope.series("ports_up", "Ports that are up.", scope.sums(up))
            for name, value, extreme, text in _EXTREMES:
                if (column := gauges.get(value)) is not None:
                    yield from scope.series(name, text, scope.reduce(extreme, column))

    def _added(self, name: str, totals: Doubles) -> Doubles:
        before, self._counted[name] = self._counted.get(name, totals), totals
        added = totals.copy()
        added[: len(before)] -= np.fmax(before, 0)  # A port that was unknown started from 0.
        return np.maximum(added, 0)  # A total that went back must not hide the others' gains.


class _Scope:
    def __init__(self, name: str, keys: Sequence[str], group: Callable[[Wiring], _Grouping]):
        self._name, self._label_names, self._group = name, keys, group
        self._rows: dict[_Key, int] = {}  # Each group's row in the totals, even after it has gone.
        self._totals: dict[str, Doubles] = {}
        self._ports = self._starts = self._present = np.zeros(0, np.intp)
        self._labels: Texts = None

    def regroup(self, wiring: Wiring) -> None:
        groups, keys = self._group(wiring)
        ports = np.flatnonzero(wiring.current & (groups != _NO_GROUP))
        self._ports = ports[np.argsort(groups[ports], kind="stable")]
        self._starts = np.flatnonzero(np.diff(groups[self._ports], prepend=_NO_GROUP))
        present = [keys[each] for each in groups[self._ports[self._starts]].tolist()]
        rows = [self._rows.setdefault(key, len(self._rows)) for key in present]
        self._present = np.array(rows, np.intp)
        named = enumerate(self._label_names)
        self._labels = labels(**{name: texts([key[at] for key in present]) for at, name in named})

    def total(self, name: str, added: Doubles) -> Chunks:
        old = self._totals.get(name, np.zeros(0))
        totals = self._totals[name] = np.append(old, np.full(len(self._rows) - len(old), np.nan))
        before = totals[self._present]
        totals[self._present] = np.fmax(before, np.fmax(before, 0) + self.sums(added))
        return self.series(f"{name}_total", COUNTERS[name], totals[self._present])

    def series(self, name: str, text: str, values: NDArray[Any]) -> Chunks:
        return family(f"{self._name}_{name}", text, self._labels, values)

    def sums(self, column: NDArray[Any]) -> NDArray[Any]:
        """Sum a column by group. A sum is unknown only if every port's value is."""
        values = column[self._ports]
        unknown = np.isnan(values)
        values[unknown] = 0
        sums = np.add.reduceat(values, self._starts)
        return np.where(np.logical_and.reduceat(unknown, self._starts), np.nan, sums)

    def reduce(self, how: np.ufunc, column: NDArray[Any]) -> NDArray[Any]:
        return how.reduceat(column[self._ports], self._starts)


def _by_switch(wiring: Wiring) -> _Grouping:
    return np.where(wiring.on_host, _NO_GROUP, wiring.node_of), [(x.name,) for x in wiring.nodes]


def _by_tier(wiring: Wiring) -> _Grouping:
    """Group ports by tier and level. Both ends of a link are in the same group."""
    near = wiring.levels[wiring.node_of]
    low, high = np.minimum(near, near[wiring.far]), np.maximum(near, near[wiring.far])
    placed = (low > 0) & (wiring.peer != NO_PEER)
    pairs, pair_of = np.unique((low * len(wiring) + high)[placed], return_inverse=True)
    special = {"unknown": ~placed, "host": low == 0, "inside": wiring.inside_host}
    levels = [*("{}-{}".format(*divmod(pair, len(wiring))) for pair in pairs.tolist()), *special]
    level = np.zeros(len(wiring), np.intp)
    level[placed] = pair_of
    for name, ports in special.items():
        level[ports] = levels.index(name)
    tiers = list(Tier)
    default = tiers.index(Tier.SCALE_OUT)
    tier = np.select([wiring.has_tier[each] for each in tiers], range(len(tiers)), default)
    return tier * len(levels) + level, [(each, name) for each in tiers for name in levels]
