"""Finds the values of gauges that cannot be true."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Protocol

import numpy as np

from fabwatch.engine.ingest.claims.bounds import PER_DOWN
from fabwatch.engine.ingest.counters import CounterTrack
from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.model.catalogue import split_lane
from fabwatch.model.topology import Medium
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import (
    NO_PORTS,
    Bools,
    Floats,
    Indices,
    anywhere,
    largest,
    smallest,
    which,
)

DARK_DBM = -30.0

_LIGHT = ("rx_power_dbm", "tx_power_dbm")

_RANGES = {
    "raw_ber": (0, 0.5),  # A coin toss does no worse.
    "effective_ber": (0, 0.5),
    "rx_power_dbm": (-np.inf, 30),  # One watt.
    "tx_power_dbm": (-np.inf, 30),
    "osnr_db": (-np.inf, 100),
    "lanes": (-np.inf, 64),
    "speed_gbps": (-np.inf, 25_600),  # 64 lanes of 400 Gb/s.
    "max_speed_gbps": (-np.inf, 25_600),
}
_COLDEST = -60
_UNCORRECTABLE_BER = 5e-3  # RS(544, 514) mends 15 symbols of a codeword, and this spoils 27.
_ERRORS = ("symbol_errors", "rx_errors", "uncorrected_codewords", "link_downs", "link_transitions")
_USUAL_LANES = 4
_STRAY_ERRORS = 25  # A healthy link has a few now and then.


class Known(Protocol):
    """What is known of the links so far."""

    wiring: Wiring

    @property
    def counters(self) -> Mapping[str, CounterTrack]: ...

    def latest(self, name: str) -> Floats: ...


def false_rows(
    known: Known, name: str, rows: Selection, values: Floats, max_celsius: float
) -> Indices:
    """Return the rows where a gauge is out of range, or shows no signal on a link that works."""
    if not (limits := _range_of(name, max_celsius)):
        return NO_PORTS
    false = _outside(values, *limits)
    value, lane = split_lane(name)
    if value in _LIGHT and not smallest(values) > DARK_DBM:
        dark = which((values <= DARK_DBM) & ~np.isnan(known.latest(name)[rows]))
        if dark.size:
            false = np.concatenate([false, dark[_works(known, ports_at(rows, dark), lane)]])
    elif value == "raw_ber" and not largest(values) <= _UNCORRECTABLE_BER:
        is_coherent = known.wiring.has_medium[Medium.COHERENT][rows]  # Its FEC is far stronger.
        high = which((values > _UNCORRECTABLE_BER) & ~is_coherent)
        if known.counters.keys() & ("symbol_errors", "rx_errors", "uncorrected_codewords"):
            false = np.union1d(false, high[_works(known, ports_at(rows, high), lane)])
    return false


def _works(known: Known, ports: Indices, lane: int | None) -> Bools:
    """Whether these ports' links are up at their full width, and have no errors."""
    latest, counters = known.latest, known.counters
    # A state can outlive one lane's light, so only traffic shows that a dark lane works.
    works: Bools = (latest("up")[ports] == 1) & (lane is None)
    for name in counters.keys() & ("tx_bytes", "rx_bytes"):
        works |= counters[name].delta[ports] > 0
    for ends in (ports, known.wiring.far[ports]) if anywhere(works) else ():
        lanes = latest("expected_lanes")[ends]
        lanes[np.isnan(lanes)] = _USUAL_LANES
        gbps = np.fmax(latest("expected_speed_gbps")[ends], known.wiring.planned_gbps[ends])
        speed = latest("speed_gbps")[ends]
        works &= (latest("up")[ends] != 0) & ~(speed < gbps)
        works &= (speed >= gbps) | ~(latest("lanes")[ends] < lanes)
        for name in counters.keys() & _ERRORS:
            works &= ~(counters[name].delta[ends] > (0 if name in PER_DOWN else _STRAY_ERRORS))
    return works


@lru_cache(1024)
def _range_of(name: str, max_celsius: float) -> tuple[float, float] | None:
    value = split_lane(name)[0]
    return (_COLDEST, max_celsius) if value == "temperature_celsius" else _RANGES.get(value)


def _outside(values: Floats, low: float, high: float) -> Indices:
    if largest(values) <= high and (low == -np.inf or smallest(values) >= low):
        return NO_PORTS
    return which((values < low) | (values > high))
