"""From the values of many series to one column of a batch, with no Python loop."""

from collections.abc import Sequence

import numpy as np

from fabwatch.formats.infiniband.ib_rates import ACTIVE, DOWN, LANE_GBPS
from fabwatch.formats.prometheus.meanings import SeriesMapping
from fabwatch.model.batch import MISSING, Counter
from fabwatch.util.arrays import Doubles, Floats

# DCGM marks a blank with the few numbers from these up: for 32-bit, float and 64-bit fields.
_BLANK_32, _BLANK_FLOAT, _BLANK_64 = 0x7FFFFFF0, 2**47, 9.2e18
_BLANKS = 16
_LINKED = (5, 6)  # LinkUp and LinkErrorRecovery.
_NOMINAL = np.array(sorted({0, *(n * x for n in (1, 2, 4, 8, 12) for x in LANE_GBPS.values())}))
_NANOSECOND = 1e-9
_MAX_GAUGE = 1e30


class ColumnBuilder:
    def __init__(self, ports: int, members: Sequence[tuple[int, int, SeriesMapping]]) -> None:
        """`members` are each series' place, its port's row, and its meaning."""
        self._ports, self._unit = ports, _NANOSECOND if "_seconds" in members[0][2].value else 1
        slots: dict[tuple[int, str], int] = {}
        self._slot = np.array([slots.setdefault((r, x.part), len(slots)) for _, r, x in members])
        self._row = np.array([row for row, _ in slots])
        self._place = np.array([place for place, _, _ in members])
        self._scale = np.array([meaning.scale for _, _, meaning in members], np.float64)
        codes = [meaning.code for _, _, meaning in members]
        self._coded = {code: np.array([x == code for x in codes]) for code in set(codes) if code}
        self._ceiling = np.full(ports, MISSING)
        for _, row, meaning in members:
            self._ceiling[row] = meaning.ceiling or MISSING

    def counter(self, values: Doubles) -> Counter:
        totals = self._totals(values) / self._unit
        known = (totals >= 0) & (totals < 2.0**64)
        raw = np.where(known, totals, 0).round().astype(np.uint64)
        return Counter(np.where(known, raw, MISSING), self._unit, self._ceiling)

    def gauge(self, values: Doubles) -> Floats:
        return self._totals(values).astype(np.float32)

    def _totals(self, values: Doubles) -> Doubles:
        own = values[self._place]
        own = np.where(np.abs(own) < _MAX_GAUGE, own, np.nan) * self._scale
        for code, members in self._coded.items():
            own[members] = _decoded(code, own[members])
        parts = np.full(len(self._row), np.nan)
        np.fmax.at(parts, self._slot, own)
        totals = np.full(self._ports, np.nan)
        totals[self._row] = 0
        np.add.at(totals, self._row, parts)  # With a part missing, the sum is missing.
        return totals


def _decoded(code: str, values: Doubles) -> Doubles:
    match code:
        case "physical state":  # RoCE calls any port without a link "Disabled", so that is "down".
            return np.where(values > 0, np.isin(values, _LINKED), np.nan)
        case "logical state":  # Down, Init, Armed and Active become -1, 0, 0 and 1.
            states = [values == DOWN, (values > DOWN) & (values < ACTIVE), values >= ACTIVE]
            return np.select(states, [-1, 0, 1], np.nan)
        case "flags":
            return values % 2
        case "signalling rate":
            nominal = _NOMINAL[np.searchsorted(_NOMINAL[1:], values * 1.001, side="right")]
            return np.where(values > 0, nominal, np.nan)
    is_blank = values >= _BLANK_64
    for blank in (_BLANK_32, _BLANK_FLOAT):
        is_blank |= (values >= blank) & (values < blank + _BLANKS)
    return np.where(is_blank, np.nan, values)
