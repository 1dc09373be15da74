"""What the rest of a link says of one reading: its other end, and its other counters."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from fabwatch.engine.ingest.claims.bounds import ALL_ONES, FULL_BYTE, PER_DOWN, PHYSICAL, TRAFFIC
from fabwatch.engine.ingest.claims.check import UNLEARNT, Claim
from fabwatch.engine.ingest.counters import CounterTrack
from fabwatch.model.batch import SourceInfo
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, is_in

MANY_PORTS = 4  # When this many ports read alike at once, the source is the likelier cause.


class Claims(NamedTuple):
    """One batch's unusual readings, by counter."""

    source: SourceInfo
    owner: int
    by_counter: Mapping[str, Claim]


class Fabric(NamedTuple):
    """What the readings are judged against. The arrays are by port."""

    tracks: Mapping[str, CounterTrack]
    far: Indices
    bit_rate: Floats  # The most that it could carry.
    spacing: Floats
    not_down: Bools
    read_once: Bools  # Before this step.
    reset_after: Doubles  # These two are written to.
    reset_by: Doubles
    withdrawn: list[tuple[str, int, int]]  # Downs that were taken back: counter, port, how many.


class Traffic:
    """What one batch's traffic counters say of each port's whole reading."""

    def __init__(self, ports: int) -> None:
        self.old = np.zeros(ports, np.bool_)
        self.ones = self.old.copy()  # One of its counters, of any kind, read all ones.
        self.fallen = self.old.copy()  # It was reset, and is still below where it was.
        self.restarted = self.old.copy()  # It has counted on since, so the reset was real.
        self.back = self.old.copy()  # It has gone on from where it was, so the reset was false.
        self.withheld = self.old.copy()
        self.leapt = self.old.copy()  # It gained more than the link carries.


class Evidence:
    """Weighs one step's claims against each other, and against its ordinary readings."""

    def __init__(self, fabric: Fabric, boot_downs: int, batches: Sequence[Claims]) -> None:
        self._fabric, self._boot_downs = fabric, boot_downs
        doubted = (name for name, x in fabric.tracks.items() if x.check.doubts.size)
        if PER_DOWN.keys() & chain(doubted, *(x.by_counter for x in batches)):  # Else unused.
            self.downs, self._counts_downs = self._downs_claimed(batches)

    def is_expected(self, name: str, ports: Indices, gain: Doubles) -> Bools:
        """Whether a sudden gain needs no second reading, as when a reboot takes a link down."""
        fabric, check = self._fabric, self._fabric.tracks[name].check
        if name in PER_DOWN:
            far, at = fabric.far[ports], fabric.tracks[name].at
            was_away = (at[far] > -np.inf) & (at[far] <= at[ports]) & ~self._counts_downs[far]
            seen: Bools = (far != ports) & ((self.downs[far] > 0) | was_away)
            seen |= ~fabric.not_down[ports]
            return seen & (gain <= PER_DOWN[name] * self._boot_downs)
        # The first gain of a counter that moves on healthy links only shows what is usual.
        expected: Bools = (check.usual_bits[ports] == UNLEARNT) & check.bound.is_busy
        expected |= name in TRAFFIC
        return expected

    def is_denied(self, name: str, ports: Indices, gain: Doubles, most: float | Doubles) -> Bools:
        """Whether these are more downs than `most`, and the other end counted none."""
        if name not in PER_DOWN:
            return np.zeros(len(ports), np.bool_)
        far = self._fabric.far[ports]
        denied: Bools = (far != ports) & self._counts_downs[far] & (self.downs[far] == 0)
        denied &= gain > PER_DOWN[name] * most
        return denied

    def is_backed(self, name: str, ports: Indices) -> Bools:
        """Whether these ports' links show other signs of a burst in this counter."""
        fabric, far = self._fabric, self._fabric.far[ports]
        backed: Bools = ~fabric.not_down[ports] | ~fabric.not_down[far]
        track = fabric.tracks[name]
        if name in PER_DOWN:  # An end that was reset may have lost its count.
            backed |= (self.downs[far] > 0) | (fabric.reset_by[far] > track.at[ports])
        else:
            backed |= track.check.usual_bits[ports] > (track.check.bound.headroom or 0)
            if len(ports) < MANY_PORTS:
                backed |= track.check.peek(far)["held"] & (far != ports)
        for other in fabric.tracks.keys() & (*PHYSICAL, "corrected_bits"):
            track = fabric.tracks[other]
            # False downs may come in a row that is all false, so only the other end backs them.
            for ends in (far,) if name in PER_DOWN else (ports, far):
                if track.check.doubts.size:
                    held = track.check.peek(ends)
                    backed |= (
                        held["held"] & ~is_in(held["raw"], ALL_ONES) & (held["raw"] != FULL_BYTE)
                    )
            if other in PHYSICAL:
                # Healthy links have stray errors too, but hardly ever in a burst's numbers.
                stray = track.check.bound.floor * (name in PER_DOWN and other != "link_recoveries")
                backed |= (track.delta[ports] > stray) | (track.delta[far] > stray)
        return backed

    def has_counted_on(self, ports: Indices, at: Doubles) -> Bools:
        """Whether some traffic counter rose in this reading, so that not all of it is old."""
        rose = np.zeros(len(ports), np.bool_)
        for track in filter(None, map(self._fabric.tracks.get, TRAFFIC)):
            rose |= (track.delta[ports] > 0) & (track.at[ports] >= at)
        return rose

    def _downs_claimed(self, batches: Sequence[Claims]) -> tuple[Doubles, Bools]:
        """Return, by port, how far its down counter rose in this step, and whether it was read."""
        downs, read = np.zeros(len(self._fabric.far)), np.zeros(len(self._fabric.far), np.bool_)
        for name in PER_DOWN.keys() & self._fabric.tracks.keys():
            track = self._fabric.tracks[name]
            downs, read = np.fmax(downs, track.delta), read | ~np.isnan(track.delta)
            for ports, counter, _ in filter(None, (x.by_counter.get(name) for x in batches)):
                before, last = track.check.peek(ports)["before"], track.last[ports]
                last = np.where(counter.raw >= before, np.maximum(last, before), last)
                downs[ports] += np.maximum(counter.raw, last) - last
        return downs, read
