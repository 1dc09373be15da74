"""Follows the gap between what one end of a link sends and what the other receives.

The gap also moves when the ends are read at different moments. But that part comes back, and a
loss does not. So the furthest that the gap has fallen measures the noise.
"""

from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.peers import CLASSES, by_class, peer_classes
from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.ingest.counters import Change, CounterTrack
from fabwatch.engine.step import Step
from fabwatch.model.rules import Rules
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools, Floats, Indices, anywhere, which

_TIMES_NOISE = 2
_SKEW_NOISE = 0.1  # Of the time between the ends' readings: what interpolation may leave.
_KEPT = 0.9  # Of a surplus, each window: a receiver that always counts more is not all noise.
_NOISE_KEPT = 0.94  # Each window, so that one job's start does not hide a small loss for hours.
_FALL_KEPT = 0.99
_ALIKE, ALIKE_WINDOWS = 0.2, 4  # Jitter keeps ends from agreeing, but they come this close.
_MAX_WAIT = 5  # Windows, for a sample of each end that were read together.


class Windows(NamedTuple):
    """What some senders did since they were last compared. Amounts are in packets."""

    ports: Indices
    seconds: Floats
    sent: Floats
    missing: Floats
    speedup: Floats  # The packets a second, less those of the window before.


class Gaps(PortArrays):
    """Each sender's gap, in one unit: packets, or bytes taken as full packets."""

    at = column(np.float64, np.nan)  # NaN if the ends must start afresh.
    sent = column(np.float64, 0)
    gap = column(np.float64, 0)
    skew = column(np.float32, 0)  # How much later the receiver was read.
    rate = column(np.float32, np.nan)
    peak = column(np.float32, 0)  # The highest rate lately. It fades as a surplus does.
    excess = column(np.float32, 0)  # How far the gap has risen, since it last counted as a rise.
    surplus = column(np.float32, 0)  # How far it has fallen.
    fallen = column(np.float32, 0)  # The same over hours: what it may yet regain with no loss.
    noise = column(np.float32, 0)  # The furthest that it fell lately, in seconds of traffic.
    agreed = column(np.bool_, False)
    alike = column(np.int8, 0)  # Windows that were alike, less the others. It stays at the top.

    def __init__(self, rules: Rules, unit: str) -> None:
        super().__init__()
        self._rules, self.unit = rules, unit
        self._scale = 1 if unit == "packets" else 1 / rules.impact.packet_bytes

    def note_breaks(self, far: Indices, tx: CounterTrack, rx: CounterTrack) -> None:
        """Start afresh where either total has missed something, as across a reset."""
        for track in (tx, rx):
            if track.sampled and anywhere(odd := track.change != Change.COUNTED):
                ports = which(odd & (track.change != Change.MISSING) & (track.change != Change.GAP))
                self.at[ports if track is tx else far[ports]] = np.nan

    def compare(self, step: Step, ports: Indices, tx: CounterTrack, rx: CounterTrack) -> Windows:
        far = step.wiring.far[ports]
        total, at = tx.total[ports] * self._scale, tx.at[ports]
        gap, skew = total - rx.total[far] * self._scale, (rx.at[far] - at).astype(np.float32)
        sent, grown = (total - self.sent[ports]).astype(np.float32), gap - self.gap[ports]
        seconds = (at - self.at[ports]).astype(np.float32)
        settle = step.rules.at(ports).rates.settle
        afresh = ~(step.down_log.disturbed_at[ports] < self.at[ports] - settle)
        # A source may repeat its last values, so wait until both ends have moved.
        due = ~afresh & (seconds > 0) & (sent > 0) & (skew - self.skew[ports] > -seconds)
        if (apart := which(np.abs(skew) > np.abs(self.skew[ports]) + step.interval / 2)).size:
            # One end missed a sample. Waiting for the next adds less noise than a guess at it.
            spacing = np.maximum(step.readings.spacing[ports[apart]], self._rules.rates.window)
            due[apart] &= seconds[apart] > _MAX_WAIT * spacing
        if anywhere(still := due & (total - gap < self.sent[ports] - self.gap[ports] + 0.5)):
            # A port that goes on sending is truly read, even if it receives nothing.
            due[still] = tx.total[far[still]] * self._scale > self.sent[far[still]]
        moved = which(due | afresh)
        before, earlier = self.rate[ports[due]], self.skew[ports[due]]
        for own, values in ((self.at, at), (self.sent, total), (self.gap, gap), (self.skew, skew)):
            own[ports[moved]] = values[moved]
        if anywhere(afresh):
            self.rate[ports[afresh]], self.excess[ports[afresh]] = np.nan, 0
        ports, sent, seconds = ports[due], sent[due], seconds[due]
        self.rate[ports] = rate = sent / seconds
        before = np.where(np.isnan(before), rate, before)
        missing = grown[due].astype(np.float32) + skew[due] * rate - earlier * before
        return Windows(ports, seconds, sent, missing, rate - before)

    def rises(self, step: Step, windows: Windows) -> tuple[Bools, Floats]:
        """Add the windows. Return where the gap has risen by more than noise, and that amount."""
        ports, seconds, sent, missing, _ = windows
        rule = step.rules.at(ports).packet_loss
        allowed = rule.share / 2 * sent + rule.packets * seconds
        excess = np.maximum(self.excess[ports] + missing - allowed, 0)
        surplus = np.maximum(self.surplus[ports] * _KEPT - missing - allowed, 0)
        self.fallen[ports] = np.maximum(self.fallen[ports] * _FALL_KEPT - missing, 0)
        busier = (sent - np.minimum(missing, 0)) / seconds
        self.peak[ports] = peak = np.maximum(self.peak[ports] * _KEPT, busier)
        faded = self.noise[ports] * _NOISE_KEPT
        self.noise[ports], self.surplus[ports] = np.maximum(faded, surplus / peak), surplus
        self.agreed[ports] |= (np.abs(missing) < allowed) & (allowed < rule.share * sent)
        if (new := which(self.alike[ports] < ALIKE_WINDOWS)).size:
            is_alike = np.abs(missing[new]) + allowed[new] < _ALIKE * sent[new]
            self.alike[ports[new]] = np.maximum(self.alike[ports[new]] + 2 * is_alike - 1, 0)
        bound = peak * np.float32(rule.timing)
        if anywhere(excess > bound):
            noise = _TIMES_NOISE * self._noise_of(step.wiring, ports, rule.timing)
            unsure = np.maximum(noise, _SKEW_NOISE * np.abs(self.skew[ports]))
            bound = np.maximum(bound, peak * unsure)
        rose = (excess > bound) & (missing > allowed)
        self.excess[ports] = np.where(rose, 0, excess)
        return rose, bound

    def _noise_of(self, wiring: Wiring, ports: Indices, timing: float) -> Floats:
        """Return the noise of each link. One that has been lucky takes its peers' median."""
        noise = np.maximum(self.noise, self.noise[wiring.far])
        usual = np.zeros((2, CLASSES), np.float32)
        is_apart = np.abs(self.skew[ports]) > timing
        for apart in (0, 1):  # Ends that are read together have far less.
            for each, peers in by_class(wiring, ports[is_apart == apart], 1):
                usual[apart, each] = np.sort(noise[peers])[len(peers) // 2]
        peers_noise = usual[is_apart.view(np.uint8), peer_classes(wiring)[ports]]
        most: Floats = np.maximum(noise[ports], peers_noise)
        return most
