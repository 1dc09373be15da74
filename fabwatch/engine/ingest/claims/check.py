"""Picks out one counter's unusual readings, and remembers the ports that are in doubt."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.ingest.claims.bounds import Bound
from fabwatch.engine.ingest.port_index import Selection
from fabwatch.model.batch import Counter
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.arrays import Bools, Counts, Doubles, Floats, Indices, largest, smallest

UNLEARNT = 0
_RELEARN_EVERY = 8  # Samples.
_MAX_BITS = 62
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


class Claim(NamedTuple):
    """Readings of one counter, from the source in use, that have yet to be judged."""

    ports: Indices
    counter: Counter
    at: Doubles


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
        self.pop(ports)

    def possible(self, span: Any, bit_rate: Any) -> Any:
        """The most that the counter can gain in so many seconds, in the catalogue's units."""
        return (self.bound.per_second + self.bound.per_bit * bit_rate) * (span + self._time_error)

    def is_unusual(self, rows: Selection, gained: Counts, span: Any, scale: float) -> Bools:
        floor = self._floor(span) / scale
        unusual: Bools = gained > (floor if isinstance(floor, np.ndarray) else np.uint64(floor))
        if self.bound.headroom is not None:
            unusual &= gained >> self.usual_bits[rows] != 0
        return unusual

    def suspects(self, rows: Selection, gained: Counts, span: Floats, scale: float) -> Bools | None:
        """Return the rows that must be judged, or None if there is plainly none."""
        suspects, self.scale = None, scale
        if most := largest(gained):
            is_usual = self.bound.headroom and not int(most) >> int(smallest(self.usual_bits[rows]))
            if not is_usual and most * scale > self._floor(smallest(span)):
                suspects = self.is_unusual(rows, gained, span, scale)
        if (in_doubt := self.in_doubt(rows)) is not None:
            suspects = in_doubt if suspects is None else suspects | in_doubt
        return suspects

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
            bits = self._bits(gained) * (gained > 0)
            self.usual_bits[ports] = np.maximum(self.usual_bits[ports], bits)

    def end_step(self, delta: Floats) -> None:
        """Follow the step's gains, now and then: up at once, and down by halves."""
        self._samples, self._waiting = self._samples + 1, []
        if self.bound.headroom is not None and self._samples % _RELEARN_EVERY == 1:
            lower = np.maximum(self.usual_bits, 2) - 1
            if largest(delta) == 0:
                self.usual_bits = lower
                return
            bits = np.maximum(lower, self._bits(delta / np.float32(self.scale)) * (delta > 0))
            self.usual_bits = np.where(np.isnan(delta), self.usual_bits, bits).astype(np.uint8)

    def latest(self, last: Counts) -> Counts:
        """Return each port's latest reading, counted or not, given the `last` that were."""
        if self.doubts.size:
            last = last.copy()
            last[self.doubts["port"]] = self.doubts["raw"]
        return last

    def peek(self, ports: Indices) -> Doubts:
        """Return a row for each of these ports. It is blank if the port is not in doubt."""
        doubts = np.zeros(len(ports), _DOUBT)
        doubts["port"], doubts["at"] = ports, -np.inf
        if known := self.doubts.size:
            rows = np.minimum(np.searchsorted(self.doubts["port"], ports), known - 1)
            found = self.doubts["port"][rows] == ports
            doubts[found] = self.doubts[rows[found]]
        return doubts

    def pop(self, ports: Indices) -> Doubts:
        doubts = self.peek(ports)
        if self.doubts.size:
            self.doubts = self.doubts[~np.isin(self.doubts["port"], ports)]
        return doubts

    def put(self, doubts: Doubts) -> None:
        if doubts.size:
            doubts = np.concatenate([self.doubts, doubts])
            self.doubts = doubts[np.argsort(doubts["port"], kind="stable")]

    def _floor(self, span: Any) -> Any:
        if self.bound.floor == np.inf:
            return self.possible(span, self.bit_rate)
        return self.bound.floor + (self.bound.floor_rate * span if self.bound.floor_rate else 0)

    def _bits(self, gained: Counts | Floats) -> NDArray[np.int32]:
        bits: NDArray[np.int32] = np.frexp(gained)[1] + (self.bound.headroom or 0)
        return bits.clip(1, _MAX_BITS)
