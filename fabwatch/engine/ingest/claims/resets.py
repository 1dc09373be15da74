"""Tells a counter that was reset from one that only read low for a while."""

import numpy as np

from fabwatch.engine.ingest.claims.bounds import PER_DOWN, TRAFFIC
from fabwatch.engine.ingest.claims.check import Claim, Doubts
from fabwatch.engine.ingest.claims.evidence import Evidence, Fabric, Traffic
from fabwatch.model.rules.sources import BadReadingsRule
from fabwatch.util.arrays import Bools, Counts, Doubles, Indices, anywhere

RETURNS_WITHIN_SAMPLES = 10
_MAX_ZEROED_PORTS = 10_000  # Each is judged in every step, for hours after a real clear.
_ONE_READING = 2.5  # Spacings, from the reading before a single false one to the reading after.
_FALL_ON_RESTART = ("tx_bytes", "rx_bytes", "rx_bits", *PER_DOWN)


class Resets:
    def __init__(self, rule: BadReadingsRule, fabric: Fabric, evidence: Evidence) -> None:
        self._rule, self._fabric, self._evidence = rule, fabric, evidence

    def record(self, name: str, ports: Indices, after: Doubles, by: Doubles) -> None:
        if name in _FALL_ON_RESTART:
            new = self._fabric.reset_by[ports] < by
            self._fabric.reset_after[ports[new]] = after[new]
            self._fabric.reset_by[ports[new]] = by[new]

    def has_returned(self, name: str, claim: Claim, doubts: Doubts, traffic: Traffic) -> Bools:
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
                likely &= ~(
                    (self._evidence.downs[fabric.far[ports]] > 0)
                    & (self._evidence.downs[ports] == 0)
                )
                if sent := fabric.tracks.get("tx_bytes"):
                    # A count of one that alone stayed at 0 was cleared, as when an agent restarts.
                    is_lone = (before <= PER_DOWN[name]) & (sent.at[ports] > -np.inf)
                    is_lone &= ~self._evidence.is_denied(name, ports, gain, 0)
                    likely &= ~(is_lone & (span > _ONE_READING * fabric.spacing[ports]))
            likely |= gain > track.check.possible(at - track.at[ports], fabric.bit_rate[ports])
            denied = traffic.fallen[ports] | traffic.restarted[ports]
            # Errors that could fill a counter again in one sample would not have let it read 0.
            is_full_again = (before == counter.ceiling) & (track.last[ports] == 0)
            back &= traffic.back[ports] | (likely & ~denied) | is_full_again
            before[~back & (counter.raw >= before)] = 0
        patience = RETURNS_WITHIN_SAMPLES * fabric.spacing[ports]
        is_late = span > np.maximum(self._rule.returns_within, patience)
        if name not in TRAFFIC and len(ports) <= _MAX_ZEROED_PORTS:
            # Downs and large counts that sit at 0 get longer to return.
            is_large = (before > track.check.bound.floor) | (name in PER_DOWN)
            is_late &= ~(is_large & (counter.raw == 0) & (span < self._rule.within))
        before[is_late & ~back & ~self.is_withheld(name, ports, doubts, traffic)] = 0
        return back

    def undo(self, name: str, doubts: Doubts, back: Bools) -> None:
        fabric, undone = self._fabric, doubts[back]
        ports, track = undone["port"], fabric.tracks[name]
        track.rebase(ports, undone["before"], undone["before_at"])
        if name in _FALL_ON_RESTART:
            ports = ports[fabric.reset_by[ports] > undone["before_at"]]
            fabric.reset_after[ports] = fabric.reset_by[ports] = -np.inf
        for field in ("before", "strikes", "held"):
            doubts[field][back] = 0

    def is_withheld(self, name: str, ports: Indices, doubts: Doubts, traffic: Traffic) -> Bools:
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


def remember(doubts: Doubts, rows: Bools, last: Counts, at: Doubles) -> None:
    """Note what counters fell from. One that falls twice may yet return to the first value."""
    rows = rows & (last > doubts["before"])
    doubts["before"][rows], doubts["before_at"][rows] = last[rows], at[rows]
