"""Each receiver's temperature, light and bit errors."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from fabwatch.emulator.fabric import Conditions
from fabwatch.emulator.modules import module_of
from fabwatch.model.catalogue import CODEWORD_BITS
from fabwatch.model.topology import Medium
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools, Counts, Doubles
from fabwatch.util.units import DAY, HOUR

_CORRECTABLE = 15
_BURSTINESS, _BAD_BURSTINESS = 0.1, 0.45  # The chance that a wrong symbol is followed by another.
_PAST_RETRANSMISSION = 1e-3  # The share of uncorrectable codewords that reach a packet.
_DAILY_SWING = 3.0  # Degrees either way.
_WANDER, _WANDER_TIME, _JITTER, _RETRAINING = 0.08, HOUR, 0.05, 0.12  # In decades.
_COHERENT_DECADES = 2.3  # How many more decades of BER the FEC of a coherent link corrects.
_Q_AT_SENSITIVITY = 5.61  # A BER of 1e-8.
_LOG_BERS = np.linspace(-13, -1.5, 116)


@dataclass(frozen=True, slots=True)
class Signal:
    log_ber: Doubles
    celsius: Doubles
    tx_dbm: Doubles
    rx_dbm: Doubles
    bias_ma: Doubles
    corrected_bits: Counts
    corrected_codewords: Doubles
    ber_failures: Counts  # Codewords lost to the raw BER itself.
    uncorrected_codewords: Counts  # The above, plus the rare ones that healthy links have.
    symbol_errors: Counts


class LinkPhysics:
    """Models each link's signal.

    Healthy BERs follow a survey of one real fabric. Their slope with temperature is an assumption.
    """

    def __init__(self, wiring: Wiring, random: np.random.Generator) -> None:
        ports, self._random, self._far = len(wiring), random, wiring.far
        self._copper = wiring.has_medium[Medium.COPPER]
        self._coherent = wiring.has_medium[Medium.COHERENT]
        self._log_ber = np.clip(random.normal(-8.4, 0.7, ports), -11, -6.9) - self._copper
        self._log_ber[self._coherent] = random.uniform(-4.5, -3.7, int(self._coherent.sum()))
        self._per_degree = random.uniform(0.01, 0.06, ports) * ~self._copper
        self._celsius = random.normal(46, 3, ports).clip(36, 54)[module_of(wiring)]
        self._tx_dbm = random.normal(1.5, 0.5, ports)
        self._path_db = random.uniform(0.5, 2, ports)
        self._spare_db = random.uniform(3, 4.5, ports)
        self._bias_ma = random.normal(8, 0.4, ports)
        self._background_error_ratio = np.where(
            random.random(ports) < 0.5, 0, 10 ** random.uniform(-17, -14, ports)
        )
        self._wander = random.normal(0, _WANDER, ports)
        self._trained = np.zeros(ports)

    def usual(self) -> dict[str, Doubles]:
        """Return each healthy receiver's levels, without their noise."""
        sensor = np.where(self._copper, np.nan, 0)
        return {
            "log_ber": self._log_ber,
            "rx_dbm": self._tx_dbm[self._far] - self._path_db + sensor,
            "celsius": self._celsius + sensor,
        }

    def advance(self, now: Conditions, bits: Doubles) -> Signal:
        random, ports = self._random, len(bits)
        noise = random.standard_normal((2, ports))
        warmer = _DAILY_SWING * math.sin(2 * math.pi * now.by / DAY) + now.warming
        log_ber = self._raw_ber(now, warmer, noise)

        ber_failures = np.zeros(ports, np.uint64)
        equivalent = log_ber - _COHERENT_DECADES * self._coherent
        poor = np.flatnonzero((equivalent > -6) | now.bursty)
        lost = _chances(_place(equivalent[poor], now.bursty[poor]), _CORRECTABLE + 1)
        ber_failures[poor] = random.poisson(lost * bits[poor] / CODEWORD_BITS)
        uncorrected = ber_failures + random.poisson(self._background_error_ratio * bits).astype(
            np.uint64
        )
        symbols = uncorrected * _PAST_RETRANSMISSION + now.symbol_error_ratio * bits
        symbols += now.downs * 200.0  # A link makes errors as it drops.

        sensor = np.where(self._copper, np.nan, 0)
        tx_dbm = self._tx_dbm - 0.01 * warmer + 0.02 * noise[0] - now.laser_loss - now.dark_lane
        rx_dbm = tx_dbm[self._far] - self._path_db - now.path_loss + 0.03 * noise[1]
        corrected = random.poisson(10**log_ber * bits).astype(np.uint64)
        codewords = np.maximum(bits / CODEWORD_BITS, 1)
        return Signal(
            log_ber=log_ber,
            celsius=self._celsius + warmer + 0.1 * noise[1] + sensor,
            tx_dbm=tx_dbm + sensor,
            rx_dbm=rx_dbm + sensor,
            bias_ma=self._bias_ma * (1 + 0.003 * warmer + 0.08 * now.laser_loss) + sensor,
            corrected_bits=corrected,
            corrected_codewords=-codewords * np.expm1(corrected / codewords * (_BURSTINESS - 1)),
            ber_failures=ber_failures,
            uncorrected_codewords=uncorrected,
            symbol_errors=random.poisson(symbols).astype(np.uint64),
        )

    def histogram(self, now: Conditions, signal: Signal, bits: Doubles) -> list[Counts]:
        """Count the codewords with each number of wrong symbols that FEC can correct."""
        bins, codewords = [], bits / CODEWORD_BITS
        ports = np.arange(len(bits))
        # A coherent link's own FEC has no such bins. These agree with the codewords that it loses.
        place = _place(signal.log_ber - _COHERENT_DECADES * self._coherent, now.bursty)
        for wrong in range(_CORRECTABLE + 1):
            bins.append(np.zeros(len(bits), np.uint64))
            if ports.size:
                mean = _chances(place, wrong) * codewords
                bins[-1][ports] = self._random.poisson(mean)
                if (likely := mean > 1e-6).mean() < 0.8:  # Most links never reach the high bins.
                    ports, place, codewords = ports[likely], place[likely], codewords[likely]
        return bins

    def _raw_ber(self, now: Conditions, warmer: Doubles, noise: Doubles) -> Doubles:
        kept = math.exp(-(now.by - now.after) / _WANDER_TIME)
        self._wander = self._wander * kept + noise[0] * (_WANDER * math.sqrt(1 - kept**2))
        retrained = np.flatnonzero(now.downs)
        self._trained[retrained] = self._random.normal(0, _RETRAINING, len(retrained))
        floor = np.maximum(self._log_ber + now.worsening, now.min_log_ber)
        # A link with light to spare sits on its error floor, and ignores the first few decibels.
        lost = now.path_loss + now.laser_loss[self._far]
        for port in np.flatnonzero(lost):
            q = _Q_AT_SENSITIVITY * 10 ** ((self._spare_db[port] - lost[port]) / 10)
            floor[port] = math.log10(10 ** floor[port] + math.erfc(q / math.sqrt(2)) / 2)
        moves = self._trained + self._wander + warmer * self._per_degree + noise[1] * _JITTER
        log_ber: Doubles = np.minimum(floor + moves, _LOG_BERS[-1])
        return log_ber


def wrong_symbols(ber: float, burstiness: float = _BURSTINESS) -> list[float]:
    """Return the probabilities of 0 to 15 wrong symbols in a codeword, and then of more than 15.

    Bursts of geometric length arrive at random, and Panjer's recursion sums their symbols.
    """
    bursts = CODEWORD_BITS / 10 * -math.expm1(10 * math.log1p(-ber)) * (1 - burstiness)
    lengths = np.arange(1, 60)
    weights = lengths * (1 - burstiness) * burstiness ** (lengths - 1.0)
    chances = [math.exp(-bursts)]
    for wrong in range(1, 60):
        chances.append(bursts / wrong * float(np.dot(weights[:wrong], chances[::-1])))
    correctable, tail = chances[: _CORRECTABLE + 1], sum(chances[_CORRECTABLE + 1 :])
    return [*correctable, max(tail, 1 - sum(correctable)) if tail > 1e-9 else tail]


@cache
def _log_chances() -> Doubles:
    """Tabulate by wrong symbols, and then by `_place`."""
    both = (_BURSTINESS, _BAD_BURSTINESS)
    return np.log([wrong_symbols(10**ber, each) for each in both for ber in _LOG_BERS]).T.copy()


def _place(log_ber: Doubles, bursty: Bools) -> Doubles:
    """Return where each receiver falls in the table, with a fraction."""
    steps = (log_ber - _LOG_BERS[0]) / (_LOG_BERS[1] - _LOG_BERS[0])
    place: Doubles = steps.clip(0, len(_LOG_BERS) - 1.001) + bursty * len(_LOG_BERS)
    return place


def _chances(place: Doubles, wrong: int) -> Doubles:
    logs, below = _log_chances()[wrong], place.astype(np.intp)
    chances: Doubles = np.exp(logs[below] + np.diff(logs)[below] * (place - below))
    return chances
