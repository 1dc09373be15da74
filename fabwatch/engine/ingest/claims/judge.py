"""Decides what each unusual reading of a counter was.

| Reading | What happens |
|---|---|
| All ones, or a gain that the link cannot make | It is left out |
| A little lower than the last | It is old or torn, and is left out |
| Far lower | It is a reset, which is undone if the counter goes on from where it was |
| A sudden gain | It counts once the other end or the next reading agrees |

A counter that stays where it jumped or went back to is followed from there.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fabwatch.engine.ingest.bad_readings import BadReadings, BadReason
from fabwatch.engine.ingest.claims.bounds import PER_DOWN, TRAFFIC
from fabwatch.engine.ingest.claims.check import UNLEARNT, Claim, Doubts
from fabwatch.engine.ingest.counters import GAP_INTERVALS, CounterTrack, part_of
from fabwatch.model.batch import Counter, SourceInfo
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import Bools, Counts, Doubles, Floats, Indices, anywhere, which

_ALL_ONES = np.array([2**bits - 1 for bits in (16, 31, 32, 48, 63)], np.uint64)
_WRAP = np.uint64(2**32)
_RETURNS_WITHIN_SAMPLES = 10
_FALL_ON_RESTART = ("tx_bytes", "rx_bytes", "rx_bits", *PER_DOWN)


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
    reset_after: Doubles  # These two are written to.
    reset_by: Doubles


class _Traffic:
    """What one batch's traffic counters say of each port's whole reading."""

    def __init__(self, ports: int) -> None:
        self.spoilt, self.fallen, self.restarted, self.back, self.withheld = np.zeros(
            (5, ports), np.bool_
        )


class Judge:
    """Judges one step's claims, once all its ordinary readings are in."""

    def __init__(
        self, rules: Rules, fabric: Fabric, bad: BadReadings, batches: Sequence[Claims]
    ) -> None:
        self._rules, self._rule, self._fabric, self._bad = rules, rules.bad_readings, fabric, bad
        self._downs, self._counts_downs = self._downs_claimed(batches)

    def judge(self, claims: Claims) -> Bools:
        """Count what is true in one batch. Return the ports whose whole reading is spoilt."""
        traffic = _Traffic(len(self._fabric.far))
        for name in sorted(claims.by_counter, key=lambda each: each not in TRAFFIC):
            self._judge(name, claims, traffic)
        return traffic.spoilt

    def release_held(self) -> None:
        """Count the gains that wait for a next reading, since none is coming."""
        for name, track in self._fabric.tracks.items():
            doubts = track.check.doubts
            if (held := doubts[doubts["held"]]).size:
                ports = held["port"]
                gain = (held["raw"] - track.last[ports]).astype(np.float64)
                held = held[~self._is_denied(name, ports, gain, held["at"] - track.at[ports])]
                track.check.pop(held["port"])
                track.count(held["port"], Counter(held["raw"], track.check.scale), held["at"])

    def _judge(self, name: str, claims: Claims, traffic: _Traffic) -> None:
        track, claim = self._fabric.tracks[name], claims.by_counter[name]
        doubts = track.check.pop(claim.ports)
        is_new = (claim.at > doubts["at"]) | (claim.counter.raw != doubts["raw"])
        is_new &= (claim.at > track.at[claim.ports]) & (claim.at >= doubts["at"])
        is_new &= track.owner[claim.ports] == claims.owner
        if name in TRAFFIC:
            traffic.spoilt[claim.ports[~is_new & _is_old(track, doubts)]] = True
        if (rows := which(is_new)).size:
            counter, _ = part_of(claim.counter, 0, rows)
            new = Claim(claim.ports[rows], counter, claim.at[rows])
            doubts[rows] = self._decide(name, claims.source, new, doubts[rows], traffic)
        track.check.put(doubts[(doubts["strikes"] > 0) | (doubts["before"] > 0)])

    def _decide(
        self, name: str, source: SourceInfo, claim: Claim, doubts: Doubts, traffic: _Traffic
    ) -> Doubts:
        """Judge new readings, and return what is then in doubt."""
        fabric, (ports, counter, at) = self._fabric, claim
        track, raw, scale = fabric.tracks[name], counter.raw, counter.scale
        check, is_traffic = track.check, name in TRAFFIC

        def blame(reason: BadReason, rows: Bools) -> None:
            self._bad.add(source.name, reason, name, ports[rows])

        stuck = raw == counter.ceiling
        ones = np.isin(raw, _ALL_ONES) & ~stuck
        ones &= check.is_unusual(ports, raw - track.last[ports], at - track.at[ports], scale)
        blame(BadReason.SENTINEL, ones)
        skipped = ones if is_traffic else ones | traffic.spoilt[ports]

        back = self._has_returned(name, claim, doubts, traffic) & ~skipped
        blame(BadReason.ZERO, back & (track.last[ports] == 0))
        blame(BadReason.OLD, back)
        self._undo_reset(name, doubts, back)

        held = doubts["held"] & ~skipped
        blame(BadReason.SPIKE, held & (raw < doubts["raw"]) & (raw >= track.last[ports]))
        waits, released = self._confirm(name, claim, doubts, held & (raw >= doubts["raw"]))
        skipped = skipped | waits

        # A counter that stays where it jumped or went back to is followed from there.
        last, before_at = track.last[ports], track.at[ports]
        stays = (doubts["strikes"] > 0) & ~doubts["held"] & (raw >= doubts["raw"]) & ~skipped
        stays &= (doubts["raw"] != last) & ~np.isin(doubts["raw"], _ALL_ONES)
        stays &= (doubts["raw"] > last) | (raw < last)
        settled = stays & (doubts["strikes"] + 1 >= self._rule.samples)
        settled |= stays & (raw > doubts["raw"]) & (doubts["raw"] > last)
        _remember(doubts, settled & (raw < last), last, before_at)
        track.rebase(ports[settled], doubts["raw"][settled], doubts["at"][settled])

        last, since = track.last[ports], track.at[ports]
        wrapped = (raw > 0) & (raw < last) & (last < _WRAP) & (raw + _WRAP - last < _WRAP // 4)
        wrapped &= ~traffic.fallen[ports] & ~track.saturated[ports] & ~skipped
        fell, span = (raw < last) & ~wrapped & ~skipped, at - since
        gained = np.where(wrapped, raw + _WRAP - last, np.where(raw < last, 0, raw - last))
        gain, possible = gained * float(scale), check.possible(span, fabric.bit_rate[ports])

        is_gap = span > GAP_INTERVALS * fabric.spacing[ports]
        old = fell & ((raw > last // 2) | (raw * float(scale) > possible)) & (~is_gap | stays)
        old &= ~traffic.fallen[ports] & (not source.final)
        impossible = ~skipped & ((gain > possible) | (stays & ~settled & (raw > last)))
        blame(BadReason.OLD, old)
        blame(BadReason.IMPOSSIBLE, impossible)

        reset = fell & ~old
        _remember(doubts, reset, last, since)
        if name in _FALL_ON_RESTART:
            first = reset & (fabric.reset_by[ports] < at)
            fabric.reset_after[ports[first]], fabric.reset_by[ports[first]] = (
                since[first],
                at[first],
            )
        # Zeros that end with a leap in traffic were not true, even if they came first of all.
        baseline = (last == 0) & ~back & (impossible if is_traffic else traffic.back[ports])
        baseline &= ~skipped & (raw > 0)
        track.rebase(ports[baseline], raw[baseline], at[baseline])

        standing = (doubts["before"] > 0) & (raw == last) & ~skipped
        withheld = standing & self._is_withheld(name, ports, doubts, traffic)
        if is_traffic:
            traffic.spoilt[ports[old | ones]] = True
            traffic.fallen[ports[(doubts["before"] > 0) & ~old]] = True
            traffic.restarted[ports[(doubts["before"] > 0) & (gained > 0) & ~settled]] = True
            traffic.back[ports[back | baseline]] = True
            traffic.withheld[ports[withheld]] = True
        doubts["before"][traffic.restarted[ports] & ~reset] = 0

        refused = (skipped | old | impossible | withheld) & ~baseline
        sudden = ~refused & ~baseline & ~wrapped & check.is_unusual(ports, gained, span, scale)
        sudden &= ~self._is_expected(name, ports, gain, span) & (not source.final)
        counts = ~refused & ~sudden & ~baseline & ~(released & (gained == 0) & ~stuck)
        track.last[ports[counts & wrapped]] -= _WRAP  # The subtraction wraps round too.
        rows = which(counts)
        track.count(ports[rows], part_of(counter, 0, rows)[0], at[rows], wrapped[rows])
        check.learn(ports[counts & (gained > 0)], gained[counts & (gained > 0)])

        kept = skipped & doubts["held"]  # A spoilt reading neither confirms nor denies.
        strikes = np.minimum(doubts["strikes"], 254) + 1
        doubts["strikes"] = np.where(refused | sudden, np.where(settled, 1, strikes), 0)
        doubts["held"] = sudden | kept
        doubts["raw"][~kept], doubts["at"][~kept] = raw[~kept], at[~kept]
        return doubts

    def _has_returned(self, name: str, claim: Claim, doubts: Doubts, traffic: _Traffic) -> Bools:
        """Return the counters that fell, and now go on from where they were."""
        fabric, (ports, counter, at), before = self._fabric, claim, doubts["before"]
        track, span = fabric.tracks[name], at - doubts["before_at"]
        back: Bools = (before > 0) & (counter.raw >= before)
        if name not in TRAFFIC and anywhere(back):
            # With no word from the traffic, it could also be a clear and then a burst.
            gain = (counter.raw - track.last[ports]) * float(counter.scale)
            likely = ~track.check.is_unusual(ports, counter.raw - before, span, counter.scale)
            likely &= before != counter.ceiling
            if name in PER_DOWN:
                likely &= ~((self._downs[fabric.far[ports]] > 0) & (self._downs[ports] == 0))
            likely |= gain > track.check.possible(at - track.at[ports], fabric.bit_rate[ports])
            denied = traffic.fallen[ports] | traffic.restarted[ports]
            back &= traffic.back[ports] | (likely & ~denied)
            before[~back & (counter.raw >= before)] = 0
        patience = _RETURNS_WITHIN_SAMPLES * fabric.spacing[ports]
        is_late = span > np.maximum(self._rule.returns_within, patience)
        before[is_late & ~back & ~self._is_withheld(name, ports, doubts, traffic)] = 0
        return back

    def _undo_reset(self, name: str, doubts: Doubts, back: Bools) -> None:
        fabric, undone = self._fabric, doubts[back]
        ports, track = undone["port"], fabric.tracks[name]
        track.rebase(ports, undone["before"], undone["before_at"])
        if name in _FALL_ON_RESTART:
            ports = ports[fabric.reset_by[ports] > undone["before_at"]]
            fabric.reset_after[ports] = fabric.reset_by[ports] = -np.inf
        for field in ("before", "strikes", "held"):
            doubts[field][back] = 0

    def _confirm(
        self, name: str, claim: Claim, doubts: Doubts, agree: Bools
    ) -> tuple[Bools, Bools]:
        """Count the held gains that these readings agree with. Return those left, and those not."""
        if not anywhere(agree):
            return agree, agree
        track, (ports, counter, _) = self._fabric.tracks[name], claim
        gained, span = doubts["raw"] - track.last[ports], doubts["at"] - track.at[ports]
        waits = agree & self._is_denied(name, ports, gained.astype(np.float64), span)
        waits &= (counter.raw == doubts["raw"]) & (doubts["strikes"] < self._rule.samples)
        released = agree & ~waits
        rows = which(released)
        held, _ = part_of(Counter(doubts["raw"], counter.scale, counter.ceiling), 0, rows)
        track.count(ports[rows], held, doubts["at"][rows])
        track.check.learn(ports[rows], gained[rows])
        doubts["held"][rows] = doubts["strikes"][rows] = 0
        return waits, released

    def _is_withheld(self, name: str, ports: Indices, doubts: Doubts, traffic: _Traffic) -> Bools:
        """Whether a counter that stands where it fell is more likely unread than idle."""
        fabric = self._fabric
        if name not in TRAFFIC:
            return traffic.withheld[ports]
        far = fabric.far[ports]
        withheld: Bools = doubts["strikes"] < self._rule.samples
        withheld &= fabric.tracks[name].at[ports] <= fabric.reset_by[ports]
        if other := fabric.tracks.get(TRAFFIC[name]):
            known = (far != ports) & ~np.isnan(other.delta[far])
            withheld = np.where(known, other.delta[far] > 0, withheld)
        return withheld & fabric.not_down[ports]

    def _is_expected(self, name: str, ports: Indices, gain: Doubles, span: Doubles) -> Bools:
        """Whether a sudden gain needs no second reading."""
        fabric, check = self._fabric, self._fabric.tracks[name].check
        if name in PER_DOWN:
            far = fabric.far[ports]
            seen = ((far != ports) & (self._downs[far] > 0)) | ~fabric.not_down[ports]
            return seen & self._is_plausible(name, gain, span)
        # The first gain of a counter that moves on healthy links only shows what is usual.
        expected: Bools = (check.usual_bits[ports] == UNLEARNT) & check.bound.is_busy
        return expected | (name in TRAFFIC)

    def _is_denied(self, name: str, ports: Indices, gain: Doubles, span: Doubles) -> Bools:
        """Whether these are more downs than links make, and the other end counted none."""
        if name not in PER_DOWN:
            return np.zeros(len(ports), np.bool_)
        far = self._fabric.far[ports]
        quiet = (far != ports) & self._counts_downs[far] & (self._downs[far] == 0)
        return quiet & ~self._is_plausible(name, gain, span)

    def _is_plausible(self, name: str, gain: Doubles, span: Doubles) -> Bools:
        most = self._rules.node_down.boot_downs + span / max(self._rules.impact.retrain.low, 1e-3)
        return gain <= PER_DOWN[name] * most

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


def _is_old(track: CounterTrack, doubts: Doubts) -> Bools:
    is_old: Bools = (doubts["strikes"] > 0) & (doubts["raw"] < track.last[doubts["port"]])
    return is_old


def _remember(doubts: Doubts, rows: Bools, last: Counts, at: Doubles) -> None:
    """Note what counters fell from. One that falls twice may yet return to the first value."""
    rows = rows & (last > doubts["before"])
    doubts["before"][rows], doubts["before_at"][rows] = last[rows], at[rows]
