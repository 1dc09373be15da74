"""Compares each port with those of the same technology, over several measures at once."""

import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from fabwatch.model.finding import Severity
from fabwatch.model.rules.links import OutlierRule
from fabwatch.model.snapshot import Outlier, Snapshot
from fabwatch.runtime.failures import Failures
from fabwatch.util.arrays import Doubles, Indices
from fabwatch.util.units import DAY

# Each measure's minimum spread, so that a tiny difference from identical peers is no outlier.
_MIN_SPREAD = {
    "raw_ber": 0.3,
    "rx_power_dbm": 0.3,
    "tx_power_dbm": 0.3,
    "bias_ma": 0.2,
    "temperature_celsius": 2.0,
}
_MAX_IN_A_FIT = 500
_OWN_NOISE = 0.4  # In spreads. Measures that move as one must not make the covariance singular.
_MOSTLY_KNOWN = 0.5

_Models = dict[tuple[object, ...], Any]  # By a group's first port, and its measures.


class WatchList:
    def __init__(self, rule: OutlierRule) -> None:
        self.rule = rule
        self._compared: object = None
        self._thread: threading.Thread | None = None
        self._models: _Models = {}
        self._fitted_at = -np.inf
        self._failures = Failures()
        self.outliers: tuple[Outlier, ...] = ()
        self.failed: dict[str, str] = {}  # Errors of the latest comparison.

    def offer(self, snapshot: Snapshot) -> None:
        """Compare in a thread of its own, so that no sweep waits for it."""
        is_busy = self._thread and self._thread.is_alive()
        if snapshot.profiles is not self._compared and not is_busy:
            self._compared = snapshot.profiles
            self._thread = threading.Thread(target=self.compare, args=(snapshot,), daemon=True)
            self._thread.start()

    def compare(self, snapshot: Snapshot) -> None:
        if abs(snapshot.time - self._fitted_at) >= DAY:  # Correlations change slowly.
            self._models, self._fitted_at = {}, snapshot.time
        with self._failures.catch("the watch list"):
            self.outliers = _find_outliers(self.rule, snapshot, self._models)
        self.failed = self._failures.pop_recent()


def _find_outliers(rule: OutlierRule, snapshot: Snapshot, models: _Models) -> tuple[Outlier, ...]:
    if len(snapshot.profiles) < rule.measures:
        return ()
    names = list(snapshot.profiles)
    table = np.column_stack([snapshot.profiles[name] for name in names]).astype(np.float64)
    found: list[Outlier] = []
    # A link that already has a warning needs no watching.
    warning = (x for x in snapshot.incidents if x.severity is not Severity.INFO)
    table[[port for x in warning for port in x.lead.ports if port < len(table)]] = np.nan
    for ports in _peer_groups(snapshot, len(table)):
        ports = ports[(~np.isnan(table[ports])).sum(axis=1) >= rule.measures]
        if len(ports) >= rule.peers:
            used = np.flatnonzero((~np.isnan(table[ports])).mean(axis=0) >= _MOSTLY_KNOWN)
            found += _outliers_in_group(
                rule, ports, table[np.ix_(ports, used)], [names[at] for at in used], models
            )
    return tuple(found)


def _peer_groups(snapshot: Snapshot, size: int) -> Iterator[Indices]:
    """Group the ports by medium, speed and lanes, and by whether they are on a host."""
    wiring = snapshot.wiring
    traits = [snapshot.gauges.get(name) for name in ("speed_gbps", "lanes")]
    kinds = wiring.on_host.astype(np.intp)
    for trait in (*wiring.has_medium.values(), *(x for x in traits if x is not None)):
        values, codes = np.unique(trait, return_inverse=True)
        kinds = kinds * len(values) + codes
    kinds = np.where(wiring.current, kinds, -1)[:size]
    for kind in np.unique(kinds[kinds >= 0]):
        yield np.flatnonzero(kinds == kind)


def _outliers_in_group(
    rule: OutlierRule, ports: Indices, table: Doubles, names: list[str], models: _Models
) -> list[Outlier]:
    centred = table - np.nanmedian(table, axis=0)
    spread = 1.4826 * np.nanmedian(np.abs(centred), axis=0)
    scores = np.nan_to_num(centred / np.maximum(spread, [_MIN_SPREAD[name] for name in names]))
    standing_out = scores >= rule.deviations
    suspects = np.flatnonzero(standing_out.sum(axis=1) >= rule.measures)
    # A measure that is better than usual is no reason to watch a link.
    badness = np.maximum(scores[suspects], 0)
    # The model only removes suspects, whose measures are correlated as their peers' are.
    far_out = chance_beyond((badness**2).sum(axis=1), len(names)) < rule.chance
    if not (suspects := suspects[far_out]).size:
        return []
    if (group := (int(ports[0]), *names)) not in models:
        models[group] = _fit(scores)
    squared = models[group].mahalanobis(badness[far_out])
    far_out = chance_beyond(squared, len(names)) < rule.excused_from
    return [
        Outlier(
            int(ports[row]),
            float(np.sqrt(distance)),
            len(ports) - 1,
            {names[at]: float(scores[row, at]) for at in np.flatnonzero(standing_out[row])},
        )
        for row, distance in zip(suspects[far_out], squared[far_out], strict=True)
    ]


def chance_beyond(squared: Doubles, measures: int) -> Doubles:
    """The tail of chi-squared. scipy.special has it, but takes a tenth of a second to import."""
    half = squared / 2
    tail = np.array([math.erfc(math.sqrt(each)) * (measures % 2) for each in half], np.float64)
    for power in np.arange(measures / 2 - 1, -0.5, -1):
        tail += np.exp(-half) * half**power / math.gamma(power + 1)
    return tail


def _fit(scores: Doubles) -> Any:
    """Fit a robust covariance, which learns that warm modules err more, and ignores bad links."""
    from sklearn.covariance import MinCovDet  # Slow to import.

    random = np.random.default_rng(0)
    sample = random.permutation(scores)[:_MAX_IN_A_FIT]
    sample += random.normal(0, _OWN_NOISE, sample.shape)
    return MinCovDet(support_fraction=0.9, random_state=0).fit(sample)
