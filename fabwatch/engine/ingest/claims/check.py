"""Picks out one counter's unusual readings, and remembers the ports that are in doubt."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.ingest.claims.bounds import Bound
from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.model.batch import Counter
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import (
    NO_PORTS,
    Bools,
    Bytes,
    Counts,
    Doubles,
    Floats,
    Indices,
    anywhere,
    is_in,
    largest,
    which,
)

UNLEARNT = 0
_RELEARN_EVERY = 8  # Samples.
_MAX_BITS = 62
_MAX_GAIN = 2**_MAX_BITS - 1  # More is a fall, which has wrapped round.
_EXPONENT_BIAS = 126  # Of a float32, as `frexp` counts it.
_STEADY_BITS = 5  # A Poisson count with a mean of 32 is never 0.

Doubts = NDArray[Any]
_DOUBT = np.dtype(
    [
        ("port", np.intp),
        ("raw", np.uint64),  # The port's latest reading...
        ("at", np.float64),
        ("held", np.bool_),  # ...which counts if the next one agrees.
        ("backed", np.bool_),  # The link showed other signs of it.
        ("strikes", np.uint8),  # Readings in a row that were not counted.
        ("before", np.uint64),  # What the counter fell from, or 0.
        ("before_at", np.float64),
    ]
)
_BLANK = np.zeros(1, _DOUBT)
_BLANK["at"] = -np.inf


class Claim(NamedTuple):
    """Readings of one counter, from the source in use, that have yet to be judged."""

    ports: Indices
    counter: Counter
    at: Doubles

    def part(self, rows: Indices) -> "Claim":
        if len(rows) == len(self.ports):  # Rows are distinct and in order.
            return self
        return Claim(self.ports[rows], self.counter.part(rows), self.at[rows])


class Check(PortArrays):
    usual_bits = column(np.uint8, UNLEARNT)  # A gain with no more bits than this is ordinary.

    def __init__(self, bound: Bound, time_error: float) -> None:
        super().__init__()
        self.bound, self._time_error = bound, time_error
        self.doubts: Doubts = np.zeros(0, _DOUBT)  # In order of port.
        self.claims: list[Claim] = []  # From the batch that is being added.
        self._waiting: list[Indices] = []  # The ports of this step's claims.
        self.bit_rate = 0.0  # Of the fabric's fastest link.
        self.scale = 1.0
        self._samples = 0

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self.scale = codec.value("scale", float, self.scale)
        self._samples = codec.value("samples", int, self._samples)
        fields = {x: codec.array(x, self.doubts[x].copy()) for x in _DOUBT.names or ()}
        self.doubts = np.zeros(len(fields["port"]), _DOUBT)
        for name, values in fields.items():
            self.doubts[name][: len(values)] = values  # An older checkpoint may lack one.

    def erase(self, ports: Indices) -> None:
        super().erase(ports)
        self.drop(ports)

    def possible(self, span: Any, bit_rate: Any) -> Any:
        """The most that the counter can gain in so many seconds, in the catalogue's units."""
        return (self.bound.per_second + self.bound.per_bit * bit_rate) * (span + self._time_error)

    def is_unusual(self, rows: Selection, gained: Counts, span: Any, scale: float) -> Bools:
        floor = self._floor(span) / scale
        unusual: Bools = gained > (floor if isinstance(floor, np.ndarray) else np.uint64(floor))
        if self.bound.headroom is not None:
            unusual &= gained >> self.usual_bits[rows] != 0
        return unusual

    def sudden(self, ports: Selection, gained: Counts, span: Floats, shortest: float) -> Indices:
        """Return the positions of the gains that must be judged. `span` is by port."""
        most, floor = largest(gained), self._floor(shortest) / self.scale
        if most <= min(floor, _MAX_GAIN):
            return NO_PORTS
        if self.bound.headroom is None:
            some = which(gained > int(min(floor, _MAX_GAIN)))
        elif not (some := which((gained >> self.usual_bits[ports]).astype(np.bool_))).size:
            return some
        ports, gained = ports_at(ports, some), gained[some]
        sudden: Bools = self.is_unusual(ports, gained, span[ports], self.scale) | (
            gained > _MAX_GAIN
        )
        return some[sudden]

    def in_doubt(self, rows: Selection) -> Bools | None:
        """Return the rows with an earlier reading that is not settled, or None if no port has."""
        if not (self.doubts.size or self._waiting):
            return None
        in_doubt = np.zeros(self.size, np.bool_)
        for ports in (self.doubts["port"], *self._waiting):
            in_doubt[ports] = True
        return in_doubt[rows]

    def usually_moves(self, rows: Selection) -> Bools:
        """Whether a sample with no gain would be a surprise, or too little is known to say."""
        bits = self.usual_bits[rows]
        moves: Bools = (bits == UNLEARNT) | (bits > (self.bound.headroom or 0) + _STEADY_BITS)
        return moves

    def defer(self, claim: Claim) -> None:
        """Keep readings to be judged. Later ones of the same ports must wait their turn."""
        self.claims.append(claim)
        self.suspect(claim.ports)

    def suspect(self, ports: Indices) -> None:
        """Have these ports' readings judged for the rest of this step, however they look."""
        self._waiting.append(ports)

    def pop_claims(self) -> Claim:
        """Return the claims of the batch that was just added, as one."""
        claims, self.claims = self.claims, []
        if len(claims) == 1:
            return claims[0]
        ports, counters, times = zip(*claims, strict=True)
        raw, ceiling = np.concatenate([x.raw for x in counters]), counters[0].ceiling
        if isinstance(ceiling, np.ndarray):
            ceiling = np.concatenate([x.ceiling for x in counters])
        counter = Counter(raw, counters[0].scale, ceiling)
        return Claim(np.concatenate(ports), counter, np.concatenate(times))

    def learn(self, ports: Indices, gained: Counts) -> None:
        if self.bound.headroom is not None:
            bits = self._bits(gained.astype(np.float32))
            self.usual_bits[ports] = np.maximum(self.usual_bits[ports], bits)

    def end_step(self, delta: Floats, moved: Indices | None) -> None:
        """Follow the step's gains, now and then: up at once, and down by halves.

        `moved` are the ports that gained, unless they are many.
        """
        self._samples, self._waiting = self._samples + 1, []
        if self.bound.headroom is not None and self._samples % _RELEARN_EVERY == 1:
            bits = np.maximum(self.usual_bits, 2) - 1
            ports = slice(None) if moved is None else moved
            gained = delta[ports] / np.float32(self.scale)
            bits[ports] = np.maximum(bits[ports], self._bits(gained))
            self.usual_bits += (bits - self.usual_bits) * (delta >= 0)

    def latest(self, last: Counts) -> Counts:
        """Return each port's latest reading, counted or not, given the `last` that were."""
        if self.doubts.size:
            last = last.copy()
            last[self.doubts["port"]] = self.doubts["raw"]
        return last

    def peek(self, ports: Indices) -> Doubts:
        """Return a row for each of these ports. It is blank if the port is not in doubt."""
        if not self.doubts.size:
            doubts = _BLANK.repeat(len(ports))
        else:
            doubts = self.doubts.take(self.doubts["port"].searchsorted(ports), mode="clip")
            if not anywhere(others := doubts["port"] != ports):
                return doubts
            doubts[others] = _BLANK
        doubts["port"] = ports
        return doubts

    def pop(self, ports: Indices) -> Doubts:
        doubts = self.peek(ports)
        self.drop(ports)
        return doubts

    def drop(self, ports: Indices) -> None:
        if self.doubts.size:
            self.doubts = self.doubts.compress(~is_in(self.doubts["port"], np.sort(ports)))

    def put(self, doubts: Doubts) -> None:
        if doubts.size:
            if self.doubts.size:  # As bytes, since NumPy is slow to match the fields.
                both = np.concatenate([self.doubts.view(np.uint8), doubts.view(np.uint8)])
                doubts = both.view(_DOUBT)
            self.doubts = doubts.take(doubts["port"].argsort(kind="stable"))

    def _floor(self, span: Any) -> Any:
        if self.bound.floor == np.inf:
            return self.possible(span, self.bit_rate)
        return self.bound.floor + (self.bound.floor_rate * span if self.bound.floor_rate else 0)

    def _bits(self, gained: Floats) -> Bytes:
        """Return how many bits each gain has, with the headroom. It is 0 for no gain."""
        exponents = (gained.view(np.int32) >> 23).astype(np.uint8)  # `frexp` is ten times slower.
        lowest = _EXPONENT_BIAS - (self.bound.headroom or 0)
        bits: Bytes = np.minimum(np.maximum(exponents, lowest + 1) - lowest, _MAX_BITS)
        bits *= gained > 0
        return bits
