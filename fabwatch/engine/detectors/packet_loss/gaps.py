"""Follows the gap between what one end of a link sends and what the other receives.

The gap also moves when the ends are read at different moments. But that part comes back, and a
loss does not. So the furthest that the gap has fallen measures the noise.
"""

from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.peers import peer_classes, sampled
from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.ingest.counters import CounterTrack
from fabwatch.engine.step import Step
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, anywhere, union, which

_TIMES_NOISE = 2
_SKEW_NOISE = 0.1  # Of the time between the ends' readings: what interpolation may leave.
_KEPT = 0.9  # Of a surplus, each window: a receiver that always counts more is not all noise.
_NOISE_KEPT = 0.94  # Each window, so that one job's start does not hide a small loss for hours.
_FALL_KEPT = 0.99
_ALIKE, ALIKE_WINDOWS = 0.2, 4  # Jitter keeps ends from agreeing, but they come this close.
_MAX_WAIT = 5  # Windows, for a sample of each end that were read together.


class Windows(NamedTuple):
    """What each sender did since it was last compared, in packets. Only the `due` ones count."""

    due: Bools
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
        self.at[tx.broken] = self.at[far[rx.broken]] = np.nan

    def compare(self, step: Step, known: Bools, tx: CounterTrack, rx: CounterTrack) -> Windows:
        """Compare the `known` senders. That is nearly all, so the others are only put back."""
        far, at = step.wiring.far, tx.at
        total, received = tx.total, rx.total.take(far)
        if self._scale != 1:
            total, received = total * self._scale, received * self._scale
        gap, skew = total - received, (rx.at.take(far) - at).astype(np.float32)
        sent, grown = (total - self.sent).astype(np.float32), (gap - self.gap).astype(np.float32)
        seconds = (at - self.at).astype(np.float32)
        afresh, down = np.isnan(self.at), step.ever_down
        settled = self.at[down] - step.rules.at(down).rates.settle
        afresh[down] = ~(step.down_log.disturbed_at[down] < settled)
        afresh &= known
        # A source may repeat its last values, so wait until both ends have moved.
        due = known & ~afresh & (seconds > 0) & (sent > 0) & (self.skew - skew < seconds)
        if (apart := which(due & (np.abs(skew) > np.abs(self.skew) + step.interval / 2))).size:
            # One end missed a sample. Waiting for the next adds less noise than a guess at it.
            spacing = np.maximum(step.readings.spacing[apart], self._rules.rates.window)
            due[apart] = seconds[apart] > _MAX_WAIT * spacing
        if (still := which(due & (received - (self.sent - self.gap) < 0.5))).size:
            # A port that goes on sending is truly read, even if it receives nothing.
            due[still] = total[far[still]] > self.sent[far[still]]
        rate, before = sent / seconds, self.rate
        new = which(np.isnan(before))
        earlier, before[new] = before[idle := which(~due)], rate[new]
        windows = Windows(
            due, seconds, sent, grown + skew * rate - self.skew * before, rate - before
        )
        rate[idle], self.rate = earlier, rate
        restarted, idle = idle[afresh[idle]], idle[~afresh[idle]]
        self.rate[restarted], self.excess[restarted] = np.nan, 0
        self._replace(idle, at=at.copy(), sent=total.copy(), gap=gap, skew=skew)
        return windows

    def _replace(self, kept: Indices, **columns: Floats | Doubles) -> None:
        """Take these arrays as the columns, with the old values at the `kept` ports."""
        for name, values in columns.items():
            values[kept] = getattr(self, name)[kept]
            setattr(self, name, values)

    def rises(self, step: Step, windows: Windows, followed: Indices) -> tuple[Indices, Floats]:
        """Add the windows. Return where the gap has risen by more than noise, and that amount.

        The amount is good only for those senders and the `followed` ones.
        """
        due, seconds, sent, missing, _ = windows
        rule, zero = step.rules.every.packet_loss, np.zeros(len(sent), np.float32)
        allowed = rule.share / 2 * sent + rule.packets * seconds
        surplus = np.maximum(self.surplus * _KEPT - missing - allowed, zero, dtype=np.float32)
        peak = np.maximum(self.peak * _KEPT, (sent - np.minimum(missing, zero)) / seconds)
        self._replace(
            which(~due),
            excess=np.maximum(self.excess + missing - allowed, zero, dtype=np.float32),
            surplus=surplus,
            fallen=np.maximum(self.fallen * _FALL_KEPT - missing, zero),
            peak=peak,
            noise=np.maximum(self.noise * _NOISE_KEPT, surplus / peak),
        )
        if anywhere(unproven := due & ~self.agreed):
            self.agreed |= unproven & (np.abs(missing) < allowed) & (allowed < rule.share * sent)
        if anywhere(new := due & (self.alike < ALIKE_WINDOWS)):
            is_alike = np.abs(missing) + allowed < _ALIKE * sent
            self.alike += new & is_alike
            self.alike -= new & ~is_alike & (self.alike > 0)
        bound = peak * np.float32(rule.timing)
        if (rose := which(due & (self.excess > bound))).size:
            ports = union(rose, followed)
            noise = _TIMES_NOISE * self._noise_of(step, ports, due)
            unsure = np.maximum(noise, _SKEW_NOISE * np.abs(self.skew[ports]))
            bound[ports] = np.maximum(bound[ports], peak[ports] * unsure)
            rose = rose[(self.excess[rose] > bound[rose]) & (missing[rose] > allowed[rose])]
            self.excess[rose] = 0
        return rose, bound

    def _noise_of(self, step: Step, ports: Indices, due: Bools) -> Floats:
        """Return the noise of these links. One that has been lucky takes its peers' median."""
        far, is_apart = step.wiring.far, np.abs(self.skew) > step.rules.every.packet_loss.timing
        groups = 2 * peer_classes(step.wiring) + is_apart  # Ends read together have far less.
        noise: Floats = np.maximum(self.noise[ports], self.noise[far[ports]])
        for group in set(groups[ports].tolist()):
            peers, own = sampled(which(due & (groups == group))), groups[ports] == group
            theirs = np.maximum(self.noise[peers], self.noise[far[peers]])
            theirs.sort()
            noise[own] = np.maximum(noise[own], theirs[len(peers) // 2])
        return noise
