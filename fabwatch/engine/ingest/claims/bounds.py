"""How much each counter can gain, and how much it may gain before a second reading must agree."""

from typing import NamedTuple

import numpy as np

from fabwatch.model.catalogue import CODEWORD_BITS, FEC_BINS, split_lane
from fabwatch.model.rules.sources import BadReadingsRule

# Each counter of traffic, and the one that counts the same traffic at the other end.
TRAFFIC = {
    "tx_bytes": "rx_bytes",
    "rx_bytes": "tx_bytes",
    "tx_packets": "rx_packets",
    "rx_packets": "tx_packets",
    "rx_bits": "rx_bits",
}
PER_DOWN = {"link_downs": 1, "link_transitions": 2}
PHYSICAL = ("symbol_errors", "rx_errors", "uncorrected_codewords", "link_recoveries", *PER_DOWN)
ALL_ONES = np.array([2**bits - 1 for bits in (16, 31, 32, 48, 63)], np.uint64)
FULL_BYTE = 255

_PACKET_BITS = 8 * 26  # InfiniBand's bare headers. Ethernet's shortest frame is longer.
_LINE_MARGIN = 2  # A sweep can read a port late once and early next, under even timestamps.
_PRIORITIES = 8  # Each is paused on its own, and their times are added up.
_SHORTER_TICK = 100  # A stall from PortXmitWait reads this high if a tick is 64 bits at 1.6 Tb/s.


class Bound(NamedTuple):
    """A gain is ordinary up to `floor + floor_rate * seconds`, or near the port's recent gains."""

    per_second: float = 0  # The most that it can gain...
    per_bit: float = 0  # ...or the most for each bit that the link can carry.
    floor: float = np.inf  # If infinite, every possible gain is ordinary.
    floor_rate: float = 0
    headroom: int | None = None  # Doublings over the recent gains. None: they do not count.
    is_busy: bool = False  # It moves on healthy links.
    never_rests: bool = False  # It moves on idle ones too, so a false gain of 0 would mislead.


def bound_of(name: str, rule: BadReadingsRule) -> Bound:
    value, retrains = split_lane(name)[0], 1 / rule.fastest_retrain
    if value in PER_DOWN:
        return Bound(per_second=PER_DOWN[value] * retrains, floor=PER_DOWN[value])
    if value in TRAFFIC:
        bits = {"bytes": 8, "packets": _PACKET_BITS, "bits": 1}[value[3:]]
        return Bound(per_bit=_LINE_MARGIN / bits)
    if value.endswith("_seconds"):
        most = _SHORTER_TICK if value == "tx_stall_seconds" else _PRIORITIES
        return Bound(per_second=_LINE_MARGIN * most, floor=0, floor_rate=1.1, headroom=1)
    if value in FEC_BINS or value == "corrected_codewords":
        return _BUSY._replace(per_bit=_LINE_MARGIN / CODEWORD_BITS, never_rests=True)
    if value in ("corrected_bits", "tx_wait_ticks"):
        return _BUSY._replace(per_bit=1, never_rests=value == "corrected_bits")
    if value.startswith(("ecn_", "cnp_")) or value.endswith("_pause_frames"):
        return _BUSY._replace(per_bit=1 / _PACKET_BITS, floor=2**16)
    if value == "symbol_errors":
        return _QUIET._replace(per_bit=1)
    return _QUIET._replace(floor=1) if value in _RARE else _QUIET


_BUSY = Bound(floor=2**20, headroom=8, is_busy=True)  # A fault can add two decades at once.
_QUIET = Bound(per_bit=1 / _PACKET_BITS, floor=8, headroom=3)
# A few of these are already a fault.
_RARE = ("link_recoveries", "integrity_errors", "buffer_overruns")
