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
from fabwatch.engine.ingest.counters import GAP_INTERVALS, WRAP, CounterTrack, part_of
from fabwatch.model.batch import Counter, SourceInfo
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import Bools, Counts, Doubles, Floats, Indices, anywhere, which

_ALL_ONES = np.array([2**bits - 1 for bits in (16, 31, 32, 48, 63)], np.uint64)
_RETURNS_WITHIN_SAMPLES = 10
_SMALL_COUNT = 1000
_MANY_PORTS = 4
_MAX_ZEROED_PORTS = 10_000  # Each is judged in every step, for hours after a real clear.
_ONE_READING = 2.5  # Spacings, from the reading before a single false one to the reading after.
_FULL_BYTE = 255
_PHYSICAL = ("symbol_errors", "rx_errors", "uncorrected_codewords", "link_recoveries", *PER_DOWN)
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
    withdrawn: list[tuple[str, int, int]]  # Downs that were taken back: counter, port, how many.


class _Traffic:
    """What one batch's traffic counters say of each port's whole reading."""

    def __init__(self, ports: int) -> None:
        self.old = np.zeros(ports, np.bool_)
        self.ones = self.old.copy()  # One of its counters, of any kind, read all ones.
        self.fallen = self.old.copy()  # It was reset, and is still below where it was.
        self.restarted = self.old.copy()  # It has counted on since, so the reset was real.
        self.back = self.old.copy()  # It has gone on from where it was, so the reset was false.
        self.withheld = self.old.copy()
        self.leapt = self.old.copy()  # It gained more than the link carries.


class Judge:
    """Judges one step's claims, once all its ordinary readings are in."""

    def __init__(
        self, rules: Rules, fabric: Fabric, bad: BadReadings, batches: Sequence[Claims]
    ) -> None:
        self._rules, self._rule, self._fabric, self._bad = rules, rules.bad_readings, fabric, bad
        self._boot_downs = rules.node_down.boot_downs
        self._downs, self._counts_downs = self._downs_claimed(batches)

    def judge(self, claims: Claims) -> Bools:
        """Count what is true in one batch. Return the ports whose whole reading is old."""
        traffic = _Traffic(len(self._fabric.far))
        for name, claim in claims.by_counter.items():
            before = self._fabric.tracks[name].check.peek(claim.ports)["before"]
            traffic.ones[claim.ports[self._is_sentinel(name, claim, before)]] = True
        for name in sorted(claims.by_counter, key=lambda x: (x not in TRAFFIC, x not in PER_DOWN)):
            self._judge(name, claims, traffic)
        return traffic.old

    def release_held(self) -> None:
        """Count the gains that wait for a next reading, since none is coming."""
        for name, track in self._fabric.tracks.items():
            doubts = track.check.doubts
            if (held := doubts[doubts["held"]]).size:
                ports = held["port"]
                gain = (held["raw"] - track.last[ports]).astype(np.float64)
                could = (held["at"] - track.at[ports]) / max(self._rules.impact.retrain.low, 1e-3)
                held = held[~self._is_denied(name, ports, gain, self._boot_downs + could)]
                track.check.pop(held["port"])
                track.count(held["port"], Counter(held["raw"], track.check.scale), held["at"])

    def _judge(self, name: str, claims: Claims, traffic: _Traffic) -> None:
        track, claim = self._fabric.tracks[name], claims.by_counter[name]
        doubts = track.check.pop(claim.ports)
        is_new = (claim.at > doubts["at"]) | (claim.counter.raw != doubts["raw"])
        is_new &= (claim.at > track.at[claim.ports]) & (claim.at >= doubts["at"])
        is_new &= track.owner[claim.ports] == claims.owner
        if name in TRAFFIC:
            traffic.old[claim.ports[~is_new & _is_old(track, doubts)]] = True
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
        track, raw, scale = fabric.tracks[name], counter.raw, float(counter.scale)
        check, is_traffic, stuck = track.check, name in TRAFFIC, raw == counter.ceiling

        def blame(reason: BadReason, rows: Bools) -> None:
            if check.bound.is_busy:  # After a true clear, a small count soon passes its old value.
                rows = rows & (np.maximum(raw, track.last[ports]) > _SMALL_COUNT)
            self._bad.add(source.name, reason, name, ports[rows])

        # Readings that say nothing.
        last, ones = track.last[ports], self._is_sentinel(name, claim, doubts["before"])
        blame(BadReason.SENTINEL, ones)
        skipped = ones | (traffic.ones[ports] & stuck & (raw != last))
        if not is_traffic:
            skipped |= traffic.old[ports] & (raw < last)

        # What these readings show of the earlier ones that are in doubt.
        back = self._has_returned(name, claim, doubts, traffic) & ~skipped
        blame(BadReason.ZERO, back & (last == 0))
        blame(BadReason.OLD, back)
        self._undo_reset(name, doubts, back)
        held = doubts["held"] & ~skipped
        blame(BadReason.SPIKE, held & (raw < doubts["raw"]) & (raw >= last))
        waits, released = self._confirm(name, claim, doubts, held & (raw >= doubts["raw"]))
        skipped |= waits
        stays, settled = self._settle(name, claim, doubts, skipped)

        # What they are themselves.
        last, since = track.last[ports], track.at[ports]
        wrapped = (raw > 0) & (raw < last) & (last < WRAP) & (raw + WRAP - last < WRAP // 4)
        wrapped &= ~traffic.fallen[ports] & ~track.saturated[ports] & ~skipped
        fell, span = (raw < last) & ~wrapped & ~skipped, at - since
        gained = np.where(wrapped, raw + WRAP - last, np.maximum(raw, last) - last)
        gain, possible = gained * scale, check.possible(span, fabric.bit_rate[ports])
        is_gap = span > GAP_INTERVALS * fabric.spacing[ports]
        old = fell & ((raw > last // 2) | (raw * scale > possible)) & (~is_gap | stays)
        old &= ~traffic.fallen[ports] & (not source.final)
        impossible = ~skipped & ((gain > possible) | (stays & ~settled & (raw > last)))
        blame(BadReason.OLD, old)
        blame(BadReason.IMPOSSIBLE, impossible)
        reset = fell & ~old
        _remember(doubts, reset, last, since)
        self._record_resets(name, ports[reset], since[reset], at[reset])
        # Zeros that end with a leap in traffic were not true, even if they came first of all.
        is_first = (last == 0) & (raw > 0) & ~back & ~skipped
        if name in PER_DOWN:  # Nor were those that end with many ports' downs, seen by no peer.
            unseen = is_first & self._is_denied(name, ports, gain, 1)
            traffic.back[ports[unseen]] |= np.count_nonzero(unseen) >= _MANY_PORTS
        is_first &= impossible if is_traffic else traffic.back[ports]
        track.rebase(ports[is_first], raw[is_first], at[is_first])
        has_fallen = doubts["before"] > 0
        counts_on = has_fallen & (gained > 0) & ~settled & ~skipped & ~impossible
        withheld = has_fallen & (raw == last) & self._is_withheld(name, ports, doubts, traffic)
        if check.bound.never_rests:
            withheld |= has_fallen & (raw == last) & check.usually_moves(ports)
        if is_traffic:
            traffic.old[ports[old & ~self._has_counted_on(ports, at)]] = True
            traffic.leapt[ports[impossible]] = True
            traffic.fallen[ports[has_fallen & ~old]] = True
            traffic.restarted[ports[counts_on]] = True
            traffic.back[ports[back | is_first]] = traffic.withheld[ports[withheld]] = True
        doubts["before"][(traffic.restarted[ports] | counts_on) & ~reset] = 0

        refused = (skipped | old | impossible | withheld) & ~is_first
        believed = ~refused & ~is_first
        sudden = check.is_unusual(ports, gained, span, scale)
        if name in PER_DOWN and anywhere(traffic.leapt):
            # The other end proves nothing if the whole batch may be from another time.
            sudden |= traffic.leapt[ports] & (gained > 0)
        else:
            sudden &= ~self._is_expected(name, ports, gain)
        sudden &= believed & ~wrapped & (not source.final)
        # A gain that has just been confirmed keeps its own time, unless this reading adds to it.
        rows = which(believed & ~sudden & ~(released & (gained == 0) & ~stuck))
        track.count(ports[rows], part_of(counter, 0, rows)[0], at[rows], wrapped[rows])
        check.learn(ports[rows], gained[rows])

        kept = skipped & doubts["held"] & (ones | (raw >= doubts["raw"]))
        strikes = np.where(settled, 1, np.minimum(doubts["strikes"], 254) + 1)
        doubts["strikes"], doubts["held"] = np.where(refused | sudden, strikes, 0), sudden | kept
        doubts["raw"][~kept], doubts["at"][~kept] = raw[~kept], at[~kept]
        return doubts

    def _is_sentinel(self, name: str, claim: Claim, before: Counts) -> Bools:
        track, (ports, counter, at) = self._fabric.tracks[name], claim
        ones: Bools = np.isin(counter.raw, _ALL_ONES) & (counter.raw != counter.ceiling)
        if anywhere(ones):
            gained, span = counter.raw - track.last[ports], at - track.at[ports]
            ones &= track.check.is_unusual(ports, gained, span, counter.scale) | (
                before > counter.raw
            )
        return ones

    def _has_counted_on(self, ports: Indices, at: Doubles) -> Bools:
        """Whether some traffic counter rose in this reading, so that not all of it is old."""
        rose = np.zeros(len(ports), np.bool_)
        for track in filter(None, map(self._fabric.tracks.get, TRAFFIC)):
            rose |= (track.delta[ports] > 0) & (track.at[ports] >= at)
        return rose

    def _settle(
        self, name: str, claim: Claim, doubts: Doubts, skipped: Bools
    ) -> tuple[Bools, Bools]:
        """Return the counters that stay where they jumped or fell, and those now followed."""
        track, raw = self._fabric.tracks[name], claim.counter.raw
        ports, previous = doubts["port"], doubts["raw"]
        last = track.last[ports]
        stays = (doubts["strikes"] > 0) & ~doubts["held"] & ~skipped & (raw >= previous)
        stays &= ((previous > last) | (raw < last)) & ~np.isin(previous, _ALL_ONES)
        moves_on = (raw > previous) & (previous > last)
        settled = stays & (moves_on | (doubts["strikes"] >= self._rule.samples - 1))
        if (
            name in TRAFFIC
        ):  # A replica that lags counts on too, and may answer many polls in a row.
            lags = (raw < last) & (raw > last // 2) & (doubts["strikes"] < _RETURNS_WITHIN_SAMPLES)
            settled &= ~(lags & (claim.at - track.at[ports] < self._rule.returns_within))
        elif name in PER_DOWN:
            for row in which(settled & (raw < last)).tolist():
                downs = int(last[row] - raw[row]) // PER_DOWN[name]
                self._fabric.withdrawn.append((name, ports.item(row), downs))
        _remember(doubts, settled & (raw < last), last, track.at[ports])
        track.rebase(ports[settled], previous[settled], doubts["at"][settled])
        return stays, settled

    def _record_resets(self, name: str, ports: Indices, after: Doubles, by: Doubles) -> None:
        if name in _FALL_ON_RESTART:
            new = self._fabric.reset_by[ports] < by
            self._fabric.reset_after[ports[new]] = after[new]
            self._fabric.reset_by[ports[new]] = by[new]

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
                if sent := fabric.tracks.get("tx_bytes"):
                    # A count of one that alone stayed at 0 was cleared, as when an agent restarts.
                    is_lone = (before <= PER_DOWN[name]) & (sent.at[ports] > -np.inf)
                    is_lone &= ~self._is_denied(name, ports, gain, 0)
                    likely &= ~(is_lone & (span > _ONE_READING * fabric.spacing[ports]))
            likely |= gain > track.check.possible(at - track.at[ports], fabric.bit_rate[ports])
            denied = traffic.fallen[ports] | traffic.restarted[ports]
            # Errors that could fill a counter again in one sample would not have let it read 0.
            is_full_again = (before == counter.ceiling) & (track.last[ports] == 0)
            back &= traffic.back[ports] | (likely & ~denied) | is_full_again
            before[~back & (counter.raw >= before)] = 0
        patience = _RETURNS_WITHIN_SAMPLES * fabric.spacing[ports]
        is_late = span > np.maximum(self._rule.returns_within, patience)
        if name not in TRAFFIC and len(ports) <= _MAX_ZEROED_PORTS:
            # Downs and large counts that sit at 0 get longer to return.
            is_large = (before > track.check.bound.floor) | (name in PER_DOWN)
            is_late &= ~(is_large & (counter.raw == 0) & (span < self._rule.within))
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
        gained = doubts["raw"] - track.last[ports]
        waits = self._is_denied(name, ports, gained.astype(np.float64), self._boot_downs)
        if name in _PHYSICAL and name not in PER_DOWN:  # A full counter is also all ones.
            waits = (doubts["raw"] == counter.ceiling) & (doubts["raw"] >= _FULL_BYTE)
            waits &= self._is_quiet(name, ports)
        waits &= agree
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
        withheld &= fabric.not_down[ports]
        return withheld

    def _is_expected(self, name: str, ports: Indices, gain: Doubles) -> Bools:
        """Whether a sudden gain needs no second reading, as when a reboot takes a link down."""
        fabric, check = self._fabric, self._fabric.tracks[name].check
        if name in PER_DOWN:
            far, at = fabric.far[ports], fabric.tracks[name].at
            was_away = (at[far] > -np.inf) & (at[far] <= at[ports]) & ~self._counts_downs[far]
            seen: Bools = (far != ports) & ((self._downs[far] > 0) | was_away)
            seen |= ~fabric.not_down[ports]
            return seen & (gain <= PER_DOWN[name] * self._boot_downs)
        # The first gain of a counter that moves on healthy links only shows what is usual.
        expected: Bools = (check.usual_bits[ports] == UNLEARNT) & check.bound.is_busy
        expected |= name in TRAFFIC
        return expected

    def _is_quiet(self, name: str, ports: Indices) -> Bools:
        """Whether a counter had no errors of late, and its link shows no other sign of any."""
        fabric, check = self._fabric, self._fabric.tracks[name].check
        quiet: Bools = check.usual_bits[ports] <= (check.bound.headroom or 0)
        for other in fabric.tracks.keys() & _PHYSICAL:
            track = fabric.tracks[other]
            for ends in (ports, fabric.far[ports]):
                held = track.check.peek(ends)
                quiet &= ~(track.delta[ends] > 0) & fabric.not_down[ends]
                quiet &= ~held["held"] | np.isin(held["raw"], (_FULL_BYTE, *_ALL_ONES))
        return quiet

    def _is_denied(self, name: str, ports: Indices, gain: Doubles, most: float | Doubles) -> Bools:
        """Whether these are more downs than `most`, and the other end counted none."""
        if name not in PER_DOWN:
            return np.zeros(len(ports), np.bool_)
        far = self._fabric.far[ports]
        denied: Bools = (far != ports) & self._counts_downs[far] & (self._downs[far] == 0)
        denied &= gain > PER_DOWN[name] * most
        return denied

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
