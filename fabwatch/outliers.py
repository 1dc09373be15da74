"""Compares each port with those of the same technology, over several measures at once."""

import threading
from collections.abc import Iterator

import numpy as np

from fabwatch.model.arrays import Doubles, Indices
from fabwatch.model.rules import OutlierRule
from fabwatch.model.snapshot import Outlier, Snapshot

# The least spread that a measure is given, so that identical peers make no trifle stand out.
_LEAST_SPREAD = {
    "raw_ber": 0.3,
    "rx_power_dbm": 0.3,
    "tx_power_dbm": 0.3,
    "bias_ma": 0.2,
    "temperature_celsius": 2.0,
}
_MOST_IN_A_FIT = 500
_OWN_NOISE = 0.4  # In spreads. Measures that move as one must not make the covariance singular.
_MOSTLY_KNOWN = 0.5


class WatchList:
    """Fits in a thread of its own, so that no sweep waits for it."""

    def __init__(self, rule: OutlierRule) -> None:
        self._rule = rule
        self._compared: object = None
        self._thread: threading.Thread | None = None
        self.outliers: tuple[Outlier, ...] = ()

    def offer(self, snapshot: Snapshot) -> None:
        if snapshot.profiles is not self._compared and not (
            self._thread and self._thread.is_alive()
        ):
            self._compared = snapshot.profiles
            self._thread = threading.Thread(target=self._fit, args=(snapshot,), daemon=True)
            self._thread.start()

    def _fit(self, snapshot: Snapshot) -> None:
        self.outliers = find_outliers(self._rule, snapshot)


def find_outliers(rule: OutlierRule, snapshot: Snapshot) -> tuple[Outlier, ...]:
    if len(snapshot.profiles) < rule.measures:
        return ()
    names = list(snapshot.profiles)
    table = np.column_stack([snapshot.profiles[name] for name in names]).astype(np.float64)
    found: list[Outlier] = []
    for ports in _alike(snapshot, len(table)):
        ports = ports[(~np.isnan(table[ports])).sum(axis=1) >= rule.measures]
        if len(ports) >= rule.peers:
            used = np.flatnonzero((~np.isnan(table[ports])).mean(axis=0) >= _MOSTLY_KNOWN)
            found += _among(rule, ports, table[np.ix_(ports, used)], [names[at] for at in used])
    return tuple(found)


def _alike(snapshot: Snapshot, size: int) -> Iterator[Indices]:
    """Adapters and switches take different modules, and cool them differently."""
    wiring = snapshot.wiring
    traits = [snapshot.gauges.get(name) for name in ("speed_gbps", "lanes")]
    kinds = wiring.on_host.astype(np.intp)
    for trait in (*wiring.has_medium.values(), *(x for x in traits if x is not None)):
        values, codes = np.unique(trait, return_inverse=True)
        kinds = kinds * len(values) + codes
    kinds = np.where(wiring.current, kinds, -1)[:size]
    for kind in np.unique(kinds[kinds >= 0]):
        yield np.flatnonzero(kinds == kind)


def _among(rule: OutlierRule, ports: Indices, table: Doubles, names: list[str]) -> list[Outlier]:
    centred = table - np.nanmedian(table, axis=0)
    spread = 1.4826 * np.nanmedian(np.abs(centred), axis=0)
    scores = np.nan_to_num(centred / np.maximum(spread, [_LEAST_SPREAD[name] for name in names]))
    standing_out = scores >= rule.deviations
    suspects = np.flatnonzero(standing_out.sum(axis=1) >= rule.measures)
    if not suspects.size:
        return []
    from scipy.special import chdtri  # Both are slow to import.
    from sklearn.covariance import MinCovDet

    # A robust covariance knows that warm modules have more errors, and is not fooled by bad links.
    random = np.random.default_rng(0)
    sample = random.permutation(scores)[:_MOST_IN_A_FIT]
    sample += random.normal(0, _OWN_NOISE, sample.shape)
    model = MinCovDet(support_fraction=0.9, random_state=0).fit(sample)
    # A measure that is better than usual is no reason to watch a link.
    squared = model.mahalanobis(np.maximum(scores[suspects], 0))
    limit = chdtri(len(names), rule.chance)
    return [
        Outlier(
            int(ports[row]),
            float(np.sqrt(distance)),
            len(ports) - 1,
            {names[at]: float(scores[row, at]) for at in np.flatnonzero(standing_out[row])},
        )
        for row, distance in zip(suspects, squared, strict=True)
        if distance > limit
    ]
