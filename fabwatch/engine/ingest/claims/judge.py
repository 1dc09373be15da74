"""Decides what each unusual reading of a counter was.

| Reading | What happens |
|---|---|
| All ones, or a gain that the link cannot make | It is left out |
| A little lower than the last | It is old or torn, and is left out |
| Far lower | It is a reset, which is undone if the counter goes on from where it was |
| A sudden gain | It counts once the other end or the next reading agrees |

A counter that stays where it jumped or went back to is followed from there.
"""

from collections.abc import Sequence

import numpy as np

from fabwatch.engine.ingest.bad_readings import BadReadings, BadReason
from fabwatch.engine.ingest.claims.bounds import ALL_ONES, FULL_BYTE, PER_DOWN, PHYSICAL, TRAFFIC
from fabwatch.engine.ingest.claims.check import Claim, Doubts
from fabwatch.engine.ingest.claims.evidence import MANY_PORTS, Claims, Evidence, Fabric, Traffic
from fabwatch.engine.ingest.claims.resets import RETURNS_WITHIN_SAMPLES, Resets, remember
from fabwatch.engine.ingest.counters import GAP_INTERVALS, WRAP, CounterTrack, part_of
from fabwatch.model.batch import Counter, SourceInfo
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import Bools, Counts, anywhere, which

_SMALL_COUNT = 1000


class Judge:
    """Judges one step's claims, once all its ordinary readings are in."""

    def __init__(
        self, rules: Rules, fabric: Fabric, bad: BadReadings, batches: Sequence[Claims]
    ) -> None:
        self._rules, self._rule, self._fabric, self._bad = rules, rules.bad_readings, fabric, bad
        self._evidence = Evidence(fabric, rules.node_down.boot_downs, batches)
        self._resets, self._batches = Resets(self._rule, fabric, self._evidence), batches

    def judge(self, claims: Claims) -> Bools:
        """Count what is true in one batch. Return the ports whose whole reading is old."""
        traffic = Traffic(len(self._fabric.far))
        for name, claim in claims.by_counter.items():
            before = self._fabric.tracks[name].check.peek(claim.ports)["before"]
            traffic.ones[claim.ports[self._is_sentinel(name, claim, before)]] = True
        for name in sorted(claims.by_counter, key=lambda x: (x not in TRAFFIC, x not in PER_DOWN)):
            self._judge(name, claims, traffic)
        return traffic.old

    def end_step(self, is_last: bool) -> None:
        """Note which held gains the rest of the step backs. At the end of the input, none waits."""
        for name, track in self._fabric.tracks.items():
            doubts = track.check.doubts
            if not (held := which(doubts["held"])).size:
                continue
            if name in PHYSICAL:
                doubts["backed"][held] |= self._evidence.is_backed(name, doubts["port"][held])
            if is_last:
                self._release(name, doubts[held])

    def _release(self, name: str, held: Doubts) -> None:
        """Count gains that no next reading will confirm, unless the other end denies them."""
        track, ports = self._fabric.tracks[name], held["port"]
        gain = (held["raw"] - track.last[ports]).astype(np.float64)
        unseen = np.maximum(held["at"] - track.at[self._fabric.far[ports]], 0)
        most = 1 + unseen / max(self._rules.impact.retrain.low, 1e-3)
        denied = self._evidence.is_denied(name, ports, gain, most) & ~held["backed"]
        for source, owner, _ in self._batches:
            own = ports[denied & (track.owner[ports] == owner)]
            self._bad.add(source.name, BadReason.UNCONFIRMED, name, own)
        held = held[~denied]
        track.check.pop(held["port"])
        track.count(held["port"], Counter(held["raw"], track.check.scale), held["at"])

    def _judge(self, name: str, claims: Claims, traffic: Traffic) -> None:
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
        self, name: str, source: SourceInfo, claim: Claim, doubts: Doubts, traffic: Traffic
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
        back = self._resets.has_returned(name, claim, doubts, traffic) & ~skipped
        blame(BadReason.ZERO, back & (last == 0))
        blame(BadReason.OLD, back)
        self._resets.undo(name, doubts, back)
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
        remember(doubts, reset, last, since)
        self._resets.record(name, ports[reset], since[reset], at[reset])
        # Zeros that end with a leap in traffic were not true, even if they came first of all.
        is_first = (last == 0) & (raw > 0) & ~back & ~skipped
        if name in PER_DOWN:  # Nor were first or widespread ones that end with unseen downs.
            unseen = is_first & self._evidence.is_denied(name, ports, gain, 1)
            is_new = fabric.read_once[ports[unseen]] & (not source.final)
            traffic.back[ports[unseen]] |= is_new | (np.count_nonzero(unseen) >= MANY_PORTS)
        is_first &= impossible if is_traffic else traffic.back[ports]
        track.rebase(ports[is_first], raw[is_first], at[is_first])
        has_fallen = doubts["before"] > 0
        counts_on = has_fallen & (gained > 0) & ~settled & ~skipped & ~impossible
        withheld = (
            has_fallen & (raw == last) & self._resets.is_withheld(name, ports, doubts, traffic)
        )
        if check.bound.never_rests:
            withheld |= has_fallen & (raw == last) & check.usually_moves(ports)
        if is_traffic:
            traffic.old[ports[old & ~self._evidence.has_counted_on(ports, at)]] = True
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
            sudden &= ~self._evidence.is_expected(name, ports, gain)
        sudden &= believed & ~wrapped & (not source.final)
        # A gain that has just been confirmed keeps its own time, unless this reading adds to it.
        rows = which(believed & ~sudden & ~(released & (gained == 0) & ~stuck))
        track.count(ports[rows], part_of(counter, 0, rows)[0], at[rows], wrapped[rows])
        check.learn(ports[rows], gained[rows])

        kept = skipped & doubts["held"] & (ones | (raw >= doubts["raw"]))
        strikes = np.where(settled, 1, np.minimum(doubts["strikes"], 254) + 1)
        doubts["strikes"], doubts["held"] = np.where(refused | sudden, strikes, 0), sudden | kept
        doubts["raw"][~kept], doubts["at"][~kept] = raw[~kept], at[~kept]
        doubts["backed"] &= kept
        return doubts

    def _is_sentinel(self, name: str, claim: Claim, before: Counts) -> Bools:
        track, (ports, counter, at) = self._fabric.tracks[name], claim
        ones: Bools = np.isin(counter.raw, ALL_ONES) & (counter.raw != counter.ceiling)
        if anywhere(ones):
            gained, span = counter.raw - track.last[ports], at - track.at[ports]
            ones &= track.check.is_unusual(ports, gained, span, counter.scale) | (
                before > counter.raw
            )
        return ones

    def _settle(
        self, name: str, claim: Claim, doubts: Doubts, skipped: Bools
    ) -> tuple[Bools, Bools]:
        """Return the counters that stay where they jumped or fell, and those now followed."""
        track, raw = self._fabric.tracks[name], claim.counter.raw
        ports, previous = doubts["port"], doubts["raw"]
        last = track.last[ports]
        stays = (doubts["strikes"] > 0) & ~doubts["held"] & ~skipped & (raw >= previous)
        # All ones is no level, unless the counter stood there and now counts on from it.
        has_stood = (doubts["strikes"] >= self._rule.samples) & (raw - previous < previous // 2)
        stays &= ((previous > last) | (raw < last)) & (has_stood | ~np.isin(previous, ALL_ONES))
        moves_on = (raw > previous) & (previous > last)
        settled = stays & (moves_on | (doubts["strikes"] >= self._rule.samples - 1))
        if name in TRAFFIC:
            # A replica that lags counts on too, and may answer many polls in a row.
            lags = (raw < last) & (raw > last // 2) & (doubts["strikes"] < RETURNS_WITHIN_SAMPLES)
            settled &= ~(lags & (claim.at - track.at[ports] < self._rule.returns_within))
        elif name in PER_DOWN:
            for row in which(settled & (raw < last)).tolist():
                downs = int(last[row] - raw[row]) // PER_DOWN[name]
                self._fabric.withdrawn.append((name, ports.item(row), downs))
        remember(doubts, settled & (raw < last), last, track.at[ports])
        track.rebase(ports[settled], previous[settled], doubts["at"][settled])
        return stays, settled

    def _confirm(
        self, name: str, claim: Claim, doubts: Doubts, agree: Bools
    ) -> tuple[Bools, Bools]:
        """Count the held gains that these readings agree with. Return those left, and those not."""
        if not anywhere(agree):
            return agree, agree
        track, (ports, counter, _) = self._fabric.tracks[name], claim
        gained = doubts["raw"] - track.last[ports]
        most = self._rules.node_down.boot_downs
        waits = self._evidence.is_denied(name, ports, gained.astype(np.float64), most)
        if name in PHYSICAL and name not in PER_DOWN:  # A full counter is also all ones.
            waits = (doubts["raw"] == counter.ceiling) & (doubts["raw"] >= FULL_BYTE)
        waits &= agree & ~doubts["backed"]
        waits &= (counter.raw == doubts["raw"]) & (doubts["strikes"] < self._rule.samples)
        if anywhere(waits):
            waits[waits] = ~self._evidence.is_backed(name, ports[waits])
        released = agree & ~waits
        rows = which(released)
        held, _ = part_of(Counter(doubts["raw"], counter.scale, counter.ceiling), 0, rows)
        track.count(ports[rows], held, doubts["at"][rows])
        track.check.learn(ports[rows], gained[rows])
        doubts["held"][rows] = doubts["strikes"][rows] = 0
        return waits, released


def _is_old(track: CounterTrack, doubts: Doubts) -> Bools:
    is_old: Bools = (doubts["strikes"] > 0) & (doubts["raw"] < track.last[doubts["port"]])
    return is_old
