"""Each receiver's temperature, light and bit errors."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from fabwatch.emulator.conditions import Conditions
from fabwatch.model.arrays import Counts, Doubles
from fabwatch.model.units import DAY, HOUR

CODEWORD_BITS = 5440  # RS(544,514), which corrects up to 15 symbols of 10 bits.
_CORRECTABLE = 15
_BURSTINESS = 0.1  # The chance that a wrong symbol is followed by another.
_PAST_RETRANSMISSION = 1e-3  # The share of uncorrectable codewords that reach a packet.
_DAILY_SWING = 3.0  # Degrees either way.
_WANDER, _WANDER_TIME, _JITTER, _RETRAINING = 0.08, HOUR, 0.05, 0.12  # In decades.


@dataclass(frozen=True, slots=True)
class Signal:
    celsius: Doubles
    tx_dbm: Doubles
    rx_dbm: Doubles
    corrected_bits: Counts
    overwhelmed: Counts  # Codewords lost to the raw BER itself.
    uncorrected_codewords: Counts  # Those, and the strays that healthy links have.
    symbol_errors: Counts


class LinkPhysics:
    """Healthy BERs follow one real fabric's survey. The slope with temperature is an assumption."""

    def __init__(self, ports: int, random: np.random.Generator) -> None:
        self._random = random
        self._log_ber = np.clip(random.normal(-8.4, 0.7, ports), -11, -6.9)
        self._per_degree = random.uniform(0.01, 0.06, ports)
        self._celsius = random.normal(48, 3, ports).clip(38, 56)
        self._tx_dbm = random.normal(1.5, 0.5, ports)
        self._path_db = random.uniform(0.5, 2, ports)
        self._stray = np.where(random.random(ports) < 0.5, 0, 10 ** random.uniform(-17, -14, ports))
        self._wander = random.normal(0, _WANDER, ports)
        self._trained = np.zeros(ports)

    def advance(self, now: Conditions, bits: Doubles) -> Signal:
        random, ports = self._random, len(bits)
        kept = math.exp(-(now.by - now.after) / _WANDER_TIME)
        noise = random.standard_normal((2, ports))
        self._wander = self._wander * kept + noise[0] * (_WANDER * math.sqrt(1 - kept**2))
        retrained = np.flatnonzero(now.downs)
        self._trained[retrained] = random.normal(0, _RETRAINING, len(retrained))

        warmer = _DAILY_SWING * math.sin(2 * math.pi * now.by / DAY) + now.warming
        log_ber = self._log_ber + self._trained + self._wander + now.worsening
        log_ber += warmer * self._per_degree + noise[1] * _JITTER
        log_ber = np.minimum(log_ber, -2)
        tx_dbm = self._tx_dbm - 0.01 * warmer + 0.02 * noise[0]

        overwhelmed = np.zeros(ports, np.uint64)
        poor = np.flatnonzero(log_ber > -6)
        ratio = 10 ** np.interp(log_ber[poor], *_codeword_error_curve())
        overwhelmed[poor] = random.poisson(ratio * bits[poor] / CODEWORD_BITS)
        uncorrected = overwhelmed + random.poisson(self._stray * bits).astype(np.uint64)
        symbols = uncorrected * _PAST_RETRANSMISSION + now.symbol_error_ratio * bits
        symbols += now.downs * 200.0  # A link makes errors as it drops.
        return Signal(
            celsius=self._celsius + warmer + 0.1 * noise[1],
            tx_dbm=tx_dbm,
            rx_dbm=tx_dbm[np.arange(ports) ^ 1] - self._path_db + 0.03 * noise[1],
            corrected_bits=random.poisson(10**log_ber * bits).astype(np.uint64),
            overwhelmed=overwhelmed,
            uncorrected_codewords=uncorrected,
            symbol_errors=random.poisson(symbols).astype(np.uint64),
        )


def codeword_error_ratio(ber: float) -> float:
    """Bursts of geometric length arrive at random; Panjer's recursion sums their symbols."""
    bursts = CODEWORD_BITS / 10 * (1 - (1 - ber) ** 10) * (1 - _BURSTINESS)
    lengths = np.arange(1, 200)
    weights = lengths * (1 - _BURSTINESS) * _BURSTINESS ** (lengths - 1.0)
    chances = [math.exp(-bursts)]
    for wrong in range(1, 200):
        chances.append(bursts / wrong * float(np.dot(weights[:wrong], chances[::-1])))
    return sum(chances[_CORRECTABLE + 1 :])


@cache
def _codeword_error_curve() -> tuple[Doubles, Doubles]:
    log_ber = np.linspace(-6, -2, 41)
    return log_ber, np.log10([codeword_error_ratio(10**each) for each in log_ber])
