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
from fabwatch.engine.ingest.counters import GAP_INTERVALS, WRAP, CounterTrack
from fabwatch.model.batch import Counter, SourceInfo
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import Bools, Counts, anywhere, is_in, largest, which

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
            if anywhere(is_in(claim.counter.raw, ALL_ONES)):
                before = self._fabric.tracks[name].check.peek(claim.ports)["before"]
                traffic.ones[claim.ports[self._is_sentinel(name, claim, before)]] = True
        for name in sorted(claims.by_counter, key=lambda x: (x not in TRAFFIC, x not in PER_DOWN)):
            self._judge(name, claims, traffic)
        return traffic.old

    def end_step(self, is_last: bool) -> None:
        """Note which held gains the rest of the step backs. At the end of the input, none waits."""
        for name, track in self._fabric.tracks.items():
            doubts = track.check.doubts
            if not doubts.size or not (held := which(doubts["held"])).size:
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
        if (rows := which(is_new)).size == len(doubts):
            doubts = self._decide(name, claims.source, claim, doubts, traffic)
        elif rows.size:
            doubts[rows] = self._decide(
                name, claims.source, claim.part(rows), doubts[rows], traffic
            )
        track.check.put(doubts.compress(np.logical_or(doubts["strikes"], doubts["before"])))

    def _decide(
        self, name: str, source: SourceInfo, claim: Claim, doubts: Doubts, traffic: Traffic
    ) -> Doubts:
        """Judge new readings, and return what is then in doubt."""
        fabric, (ports, counter, at) = self._fabric, claim
        track, raw, scale = fabric.tracks[name], counter.raw, float(counter.scale)
        check, is_traffic, stuck = track.check, name in TRAFFIC, raw == counter.ceiling

        def blame(reason: BadReason, rows: Bools) -> None:
            if anywhere(rows):
                if (
                    check.bound.is_busy
                ):  # After a true clear, a small count soon passes its old value.
                    rows = rows & (np.maximum(raw, track.last[ports]) > _SMALL_COUNT)
                self._bad.add(source.name, reason, name, ports[rows])

        # Readings that say nothing.
        last, ones = track.last[ports], self._is_sentinel(name, claim, doubts["before"])
        blame(BadReason.SENTINEL, ones)
        none = np.zeros(len(ports), np.bool_)  # Most readings need few of the tests below.
        skipped = ones | (traffic.ones[ports] & stuck & (raw != last)) if anywhere(stuck) else ones
        if not is_traffic and anywhere(is_old := traffic.old[ports]):
            skipped = skipped | (is_old & (raw < last))

        # What these readings show of the earlier ones that are in doubt.
        back = released = stays = settled = none
        if largest(doubts["before"]):
            back = self._resets.has_returned(name, claim, doubts, traffic) & ~skipped
        if anywhere(back):
            blame(BadReason.ZERO, back & (last == 0))
            blame(BadReason.OLD, back)
            self._resets.undo(name, doubts, back)
        if anywhere(held := doubts["held"] & ~skipped):
            agree = held & (raw >= doubts["raw"])
            blame(BadReason.SPIKE, (held ^ agree) & (raw >= last))
            waits, released = self._confirm(name, claim, doubts, agree)
            skipped = skipped | waits
        if largest(doubts["strikes"]):
            stays, settled = self._settle(name, claim, doubts, skipped)

        # What they are themselves.
        last, since, is_read = track.last[ports], track.at[ports], ~skipped
        gained, span, wrapped, fell = raw - last, at - since, none, none
        if anywhere(is_lower := raw < last):
            wrapped = is_lower & (raw > 0) & (last < WRAP) & (gained + WRAP < WRAP // 4)
            wrapped &= ~traffic.fallen[ports] & ~track.saturated[ports] & is_read
            fell = is_lower & ~wrapped & is_read
            gained = np.where(wrapped, gained + WRAP, gained * ~is_lower)
        gain, possible = gained * scale, check.possible(span, fabric.bit_rate[ports])
        impossible, old, reset = is_read & (gain > possible), none, none
        if anywhere(stays):
            impossible |= stays & ~settled & (raw > last)
        if anywhere(fell):
            is_gap = span > GAP_INTERVALS * fabric.spacing[ports]
            old = fell & ((raw > last // 2) | (raw * scale > possible)) & (~is_gap | stays)
            old &= ~traffic.fallen[ports] & (not source.final)
            blame(BadReason.OLD, old)
            reset = fell & ~old
            remember(doubts, reset, last, since)
            self._resets.record(name, ports[reset], since[reset], at[reset])
        blame(BadReason.IMPOSSIBLE, impossible)
        # Zeros that end with a leap in traffic were not true, even if they came first of all.
        if anywhere(is_first := last == 0):
            is_first &= (raw > 0) & ~back & is_read
            if name in PER_DOWN:  # Nor were first or widespread ones that end with unseen downs.
                unseen = is_first & self._evidence.is_denied(name, ports, gain, 1)
                is_new = fabric.read_once[ports[unseen]] & (not source.final)
                traffic.back[ports[unseen]] |= is_new | (np.count_nonzero(unseen) >= MANY_PORTS)
            is_first &= impossible if is_traffic else traffic.back[ports]
            track.rebase(ports[is_first], raw[is_first], at[is_first])
        counts_on = withheld = none
        if anywhere(has_fallen := doubts["before"] > 0):
            counts_on = has_fallen & (gained > 0) & ~settled & is_read & ~impossible
            withheld = self._resets.is_withheld(name, ports, doubts, traffic)
            if check.bound.never_rests:
                withheld |= check.usually_moves(ports)
            withheld &= has_fallen & (raw == last)
            if is_traffic:
                traffic.restarted[ports[counts_on]] = True
            doubts["before"][(traffic.restarted[ports] | counts_on) & ~reset] = 0
        if is_traffic:
            traffic.old[ports[old & ~self._evidence.has_counted_on(ports, at)]] = True
            traffic.leapt[ports[impossible]] = True
            traffic.fallen[ports[has_fallen & ~old]] = True
            traffic.back[ports[back | is_first]] = traffic.withheld[ports[withheld]] = True

        refused = (skipped | old | impossible | withheld) & ~is_first
        believed = ~(refused | is_first)
        sudden = none if source.final else check.is_unusual(ports, gained, span, scale)
        if name in PER_DOWN and anywhere(traffic.leapt) and not source.final:
            # The other end proves nothing if the whole batch may be from another time.
            sudden |= traffic.leapt[ports] & (gained > 0)
        elif anywhere(sudden):
            sudden &= ~self._evidence.is_expected(name, ports, gain)
        sudden = sudden & believed & ~wrapped
        believed ^= sudden
        if anywhere(released):
            # A gain that has just been confirmed keeps its own time, unless this one adds to it.
            believed &= ~released | (gained > 0) | stuck
        if (rows := which(believed)).size:
            track.count(*claim.part(rows), wrapped[rows])
            check.learn(ports[rows], gained[rows])

        if anywhere(kept := skipped & doubts["held"]):
            kept &= ones | (raw >= doubts["raw"])
            raw, at = np.where(kept, doubts["raw"], raw), np.where(kept, doubts["at"], at)
        strikes = np.minimum(doubts["strikes"], 254) + 1
        strikes[settled] = 1
        doubts["strikes"], doubts["held"] = strikes * (refused | sudden), sudden | kept
        doubts["raw"], doubts["at"] = raw, at
        doubts["backed"] &= kept
        return doubts

    def _is_sentinel(self, name: str, claim: Claim, before: Counts) -> Bools:
        track, (ports, counter, at) = self._fabric.tracks[name], claim
        if anywhere(ones := is_in(counter.raw, ALL_ONES)):
            ones &= counter.raw != counter.ceiling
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
        stays &= ((previous > last) | (raw < last)) & (has_stood | ~is_in(previous, ALL_ONES))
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
        if name in PHYSICAL and name not in PER_DOWN:  # A full counter is also all ones.
            waits = (doubts["raw"] == counter.ceiling) & (doubts["raw"] >= FULL_BYTE)
        else:
            most = self._rules.node_down.boot_downs
            waits = self._evidence.is_denied(name, ports, gained.astype(np.float64), most)
        if anywhere(waits):
            waits &= agree & ~doubts["backed"]
            waits &= (counter.raw == doubts["raw"]) & (doubts["strikes"] < self._rule.samples)
        if anywhere(waits):
            waits[waits] = ~self._evidence.is_backed(name, ports[waits])
        released = agree & ~waits
        rows = which(released)
        held = Counter(doubts["raw"], counter.scale, counter.ceiling).part(rows)
        track.count(ports[rows], held, doubts["at"][rows])
        track.check.learn(ports[rows], gained[rows])
        doubts["held"][rows] = doubts["strikes"][rows] = 0
        return waits, released


def _is_old(track: CounterTrack, doubts: Doubts) -> Bools:
    is_old: Bools = (doubts["strikes"] > 0) & (doubts["raw"] < track.last[doubts["port"]])
    return is_old
