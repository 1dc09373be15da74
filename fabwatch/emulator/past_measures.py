"""The measures of an emulated past: offsets between links, noise, and signs of coming failures.

The signs are an assumption. No real fabric's records were used to choose their share or their size.
"""

import math

import numpy as np

from fabwatch.emulator.emulator import link_physics
from fabwatch.emulator.past import EmulatedPast
from fabwatch.model.kinds import Kind
from fabwatch.util.arrays import Doubles, Floats, Indices
from fabwatch.util.units import DAY, WEEK

# By the kind of failure, what a usual sign adds at its height. Counts are per day.
_SIGNS = {
    Kind.FLAP: {"log_ber": 0.7, "bounces": 0.4, "retrainings": 1.0},
    Kind.BER_DRIFT: {"log_ber": 1.5},
    Kind.LINK_ERRORS: {"log_ber": 0.4, "fec_tail": 3.0},
    Kind.OPTICS: {"rx_dbm": -2.0, "celsius": 4.0},
    Kind.DEGRADED: {"retrainings": 2.0},
}
_SEEN_IN_LEVELS = [Kind.BER_DRIFT, Kind.OPTICS]
_NOISE = {"log_ber": 0.1, "fec_tail": 0.3, "rx_dbm": 0.1, "celsius": 1.0}  # Of one day's value.
_BACKGROUND = {"bounces": 0.002, "retrainings": 0.01}  # Per link and day.
_SHORTEST, _LONGEST = 2 * DAY, 21 * DAY  # From a sign's start to its height.
_SIZE_SPREAD = 0.4
_TAIL_OVER_LOG_BER = 14.6  # Each decade of BER reaches about one more FEC bin.


class PastMeasures:
    """Gives each port's measures, for a day of the past.

    A share `precursors` of the failures follows a sign. For each failure, `false_alarms` other
    signs come to nothing, and fade as they came. With `leads_to_live`, the past ends as an emulator
    with its seed begins: at its levels, after a week with no counts, and with no FEC histogram.
    """

    def __init__(
        self,
        past: EmulatedPast,
        precursors: float = 0.6,
        false_alarms: float = 0.6,
        leads_to_live: bool = False,
    ) -> None:
        self.past, self._leads_to_live = past, leads_to_live
        self._random = random = np.random.default_rng([past.seed, 1])
        failures, span = past.failures, past.end - past.start
        signs = [(x.link, x.kind, x.at, x.repairs[-1]) for x in failures]
        signs = [x for x in signs if random.random() < precursors]
        kinds, last = [x.kind for x in failures], past.end + _LONGEST
        # The failures that come after the end have signs too.
        coming = precursors, past.end, _SEEN_IN_LEVELS if leads_to_live else kinds
        for share, first, choices in ((false_alarms, past.start, kinds), coming):
            for _ in range(random.poisson(share * len(failures) * (last - first) / span)):
                link, kind = random.choice(past.wiring.links), random.integers(len(choices))
                signs.append((link, choices[kind], random.uniform(first, last), math.inf))
        self._ports: Indices = np.array([x[0] for x in signs], np.intp)
        self._ports = np.where(
            random.random(len(signs)) < 0.5, self._ports, past.wiring.far[self._ports]
        )
        self._peaks, self._repaired = np.array([x[2:] for x in signs]).reshape(-1, 2).T
        self._lengths = random.uniform(_SHORTEST, _LONGEST, len(signs))
        sizes = random.lognormal(0, _SIZE_SPREAD, len(signs))
        self._heights = {
            name: sizes * [_SIGNS[x[1]].get(name, 0) for x in signs]
            for name in _NOISE | _BACKGROUND
        }
        self._usual = link_physics(past.wiring, past.seed).usual()
        if leads_to_live:
            self._usual = {x: y - self._added(x, past.end) for x, y in self._usual.items()}

    def levels(self, time: float) -> dict[str, Floats]:
        levels = {name: usual + self._added(name, time) for name, usual in self._usual.items()}
        if not self._leads_to_live:
            tail = levels["log_ber"] + _TAIL_OVER_LOG_BER + self._added("fec_tail", time)
            levels["fec_tail"] = tail.clip(0, 15)
        return {
            name: self._random.normal(each, _NOISE[name]).astype(np.float32)
            for name, each in levels.items()
        }

    def counts(self, day: int) -> dict[str, Floats]:
        random, ports = self._random, len(self.past.wiring)
        counts = {name: np.zeros(ports, np.float32) for name in _BACKGROUND}
        if not (self._leads_to_live and day * DAY > self.past.end - WEEK - DAY):
            # At the day's start, so that no sign is counted before it has begun.
            shares = self._shares(day * DAY)
            for name, rate in _BACKGROUND.items():
                np.add.at(counts[name], self._ports, random.poisson(shares * self._heights[name]))
                counts[name][random.integers(ports, size=random.poisson(rate * ports / 2))] += 1
        return counts

    def _shares(self, time: float) -> Doubles:
        """Return how much of its height each sign has. A failure stays until it is repaired."""
        away = np.where(self._repaired < math.inf, self._peaks - time, abs(self._peaks - time))
        shares: Doubles = (1 - away / self._lengths).clip(0, 1) * (time < self._repaired)
        return shares

    def _added(self, name: str, time: float) -> Doubles:
        weights = self._shares(time) * self._heights[name]
        return np.bincount(self._ports, weights, len(self.past.wiring)).astype(np.float64)
