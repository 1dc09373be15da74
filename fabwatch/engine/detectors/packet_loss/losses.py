"""Decides which of the gaps that have risen are losses."""

import numpy as np

from fabwatch.engine.common.peers import by_class, peer_classes, usual_among
from fabwatch.engine.common.port_arrays import Part, column
from fabwatch.engine.common.port_rows import PortRows
from fabwatch.engine.detectors.packet_loss.gaps import ALIKE_WINDOWS, Gaps, Windows
from fabwatch.engine.step import Step
from fabwatch.model.rules import Rules
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, anywhere, is_in, which

_RISES = 3
_ALONE = 5  # Times the wait between the next two rises.
_TIMES_PEERS = 3  # Where the peers' ends differ too, they count different things.
_MAX_BUSIER = 4  # A nearly idle direction says little about the other's timing.
_WANDERING = 0.02  # The share of senders.
_NOT_ONE_LINK = 0.5  # Ends that have always differed by this share are not cabled to each other.
_STEADY_WINDOWS = 5
_STEADY = 1.5  # The most that a steady share changes by, from one window to the next.

# What may account for the gap, at the sender and at the receiver.
_AT_SENDER = ("tx_discards", "tx_pause_frames")
_AT_RECEIVER = (
    "rx_errors",
    "rx_discards",
    "symbol_errors",
    "uncorrected_codewords",
    "rx_replays",
    "rx_pause_frames",
    "relay_errors",
    "rx_constraint_errors",
)


class Losses(PortRows):
    """The senders whose gaps have risen lately. The sums start after the first rise."""

    rises = column(np.int32, 0)
    first = column(np.float64, np.nan)
    last = column(np.float64, np.nan)
    first_rate = column(np.float32, np.nan)
    first_fallen = column(np.float32, 0)
    first_counted = column(np.float64, np.nan)  # The total of the counters that explain a gap.
    windows = column(np.int32, 0)
    sent = column(np.float64, 0)
    missing = column(np.float64, 0)
    largest = column(np.float32, 0)  # The most that is missing from one window.
    regained = column(np.float32, 0)  # The most that came back in one.
    speedup = column(np.float32, 0)  # The most that the rate rose from one window to the next,
    slowdown = column(np.float32, 0)  # and the most that it fell.
    missing_back = column(np.float64, 0)  # In the other direction.
    share = column(np.float32, 0)  # As of the latest rise.
    # The latest windows that each missed about the same share as the one before.
    steady = column(np.int32, 0)
    steady_share = column(np.float32, np.nan)
    began = column(np.float64, np.nan)
    reported = column(np.bool_, False)

    def __init__(self, rules: Rules, unit: str) -> None:
        super().__init__()
        self._rules, self.gaps = rules, Gaps(rules, unit)

    def parts(self) -> dict[str, Part]:
        return {"gaps": self.gaps}

    def add(self, step: Step, windows: Windows) -> None:
        rose, bound = self.gaps.rises(step, windows, self.port[windows.due[self.port]])
        if self.size:
            self._add_to_sums(step, windows, bound)
        if rose.size:
            self._add_rises(step, rose, windows.seconds[rose], bound[rose])
        if not self.size:
            return
        rows = which(windows.due[self.port])
        self._follow_share(step, windows, rows)
        if not (rows := rows[~self.reported[rows]]).size:
            return
        ports = self.port[rows]
        ready = is_in(ports, rose) & (self.rises[rows] >= _RISES)
        ready |= self._is_steady(rows) & (self.missing[rows] > bound[ports])
        ready &= self.gaps.at[ports] - self.first[rows] >= step.rules.at(ports).packet_loss.hold
        if anywhere(ready):
            self._measure(rows[ready])
            self.reported[rows[ready]] = self._is_loss(step, rows[ready], bound[ports[ready]])

    def _add_to_sums(self, step: Step, windows: Windows, bound: Floats) -> None:
        rows = which(windows.due[self.port])
        ports = self.port[rows]
        missing, speedup = windows.missing[ports], windows.speedup[ports]
        self.windows[rows] += 1
        self.sent[rows] += windows.sent[ports]
        self.missing[rows] += missing
        for most, values in (
            (self.largest, missing),
            (self.regained, -missing),
            (self.speedup, speedup),
            (self.slowdown, -speedup),
        ):
            most[rows] = np.maximum(most[rows], values)
        far = step.wiring.far[self.port]
        self.missing_back += np.where(windows.due[far], windows.missing[far], 0)
        self.forget(ports[(self.missing[rows] < -bound[ports]) & ~self.reported[rows]])

    def _add_rises(self, step: Step, ports: Indices, seconds: Floats, bound: Floats) -> None:
        at = self.gaps.at[ports]
        self.forget(ports[self._starts_afresh(self.rows_for(ports), bound)])
        rows = self.rows_for(ports)
        new = self.rises[rows] == 0
        self.first[rows[new]], self.began[rows[new]] = at[new], (at - seconds)[new]
        self.first_rate[rows[new]] = self.gaps.rate[ports[new]]
        self.first_counted[rows[new]] = _counted(step, ports[new])
        self.first_fallen[rows[new]] = self.gaps.fallen[ports[new]]
        self.rises[rows] += 1
        self.last[rows] = at
        self._measure(rows)

    def _measure(self, rows: Indices) -> None:
        self.share[rows] = (self.missing[rows] / np.maximum(self.sent[rows], 1)).clip(0, 1)

    def _follow_share(self, step: Step, windows: Windows, rows: Indices) -> None:
        """Add the two directions' shares, since what timing takes from one it gives the other."""
        ports, sent, missing = self.port[rows], windows.sent, windows.missing
        far = step.wiring.far[ports]
        is_paired = windows.due[far] & (sent[far] * _MAX_BUSIER > sent[ports])
        share = missing[ports] / sent[ports] + np.where(is_paired, missing[far] / sent[far], 0)
        before = self.steady_share[rows]
        goes_on = (share < _STEADY * before) & (before < _STEADY * share)
        self.steady[rows], self.steady_share[rows] = self.steady[rows] * goes_on + 1, share

    def _is_steady(self, rows: Indices) -> Bools:
        """Whether the same share keeps going missing, and not only in the other direction."""
        is_own = _MAX_BUSIER * self.missing[rows] > self.steady_share[rows] * self.sent[rows]
        is_steady: Bools = is_own & (self.steady[rows] >= _STEADY_WINDOWS)
        return is_steady

    def _starts_afresh(self, rows: Indices, bound: Floats) -> Bools:
        """Whether to drop the earlier rises of gaps that have just risen again."""
        ports, first, last = self.port[rows], self.first[rows], self.last[rows]
        at, missing, before = self.gaps.at[ports], self.missing[rows], self.first_rate[rows]
        # They were noise if the gap has only regained its height, or one came alone, long ago.
        afresh: Bools = missing < bound / 2
        afresh |= (self.rises[rows] == 2) & (last - first > _ALONE * (at - last))
        # After a large and lasting change of load, a fresh start proves a loss sooner.
        rates = np.array([self.gaps.rate[ports], self.sent[rows] / (at - first)])
        changed = (rates > 2 * before).all(axis=0) | (2 * rates < before).all(axis=0)
        afresh |= changed & (missing < self._rules.rates.window * np.abs(rates[0] - before))
        afresh &= (self.rises[rows] > 0) & ~self.reported[rows]
        return afresh

    def _is_loss(self, step: Step, rows: Indices, bound: Floats) -> Bools:
        ports, missing, share = self.port[rows], self.missing[rows], self.share[rows]
        rule, gaps, readings = step.rules.at(ports).packet_loss, self.gaps, step.readings
        # One jump may be a wrong reading, so the other windows must show the loss without it.
        is_loss: Bools = missing - self.largest[rows] > self._from_timing(step, rows, bound)
        is_loss &= missing > 2 * (_counted(step, ports) - self.first_counted[rows])
        peers, agreed = self._peers_share(step, ports), gaps.agreed[ports]
        least = np.where(np.isnan(peers), rule.share_without_peers, rule.share_from_start)
        least = np.where(agreed, rule.share, least)
        if gaps.unit == "bytes":  # Ends differ in which headers they count, most on small packets.
            least = np.where(agreed, rule.share_from_start, rule.share_without_peers)
            is_loss &= agreed | (readings.smooth_load[ports] > rule.load_for_bytes)
        # Ends that have agreed count the same things, so a steady gap is real on peers too.
        is_plain = agreed & self._is_steady(rows) & (share >= rule.share_without_peers)
        is_loss &= share >= np.fmax(least, _TIMES_PEERS * peers * ~is_plain)
        is_loss &= agreed | (gaps.alike[ports] == ALIKE_WINDOWS) | (share < _NOT_ONE_LINK)
        return is_loss

    def _from_timing(self, step: Step, rows: Indices, bound: Floats) -> Doubles:
        """Return how many packets may only seem to be missing, because of when ends were read."""
        gaps, spacing, ports = self.gaps, step.readings.spacing, self.port[rows]
        far = step.wiring.far[ports]
        # If one end lags unseen, the gap grows for as long as the load does...
        lag = np.maximum(np.maximum(spacing[ports], spacing[far]), self._rules.rates.window)
        # ...but it then falls as the load turns back, which bounds the lag.
        swing = np.maximum(np.minimum(self.speedup[rows], self.slowdown[rows]), 1e-9)
        lag = np.minimum(lag + np.abs(gaps.skew[ports]), 2 * (self.regained[rows] + bound) / swing)
        ramp = lag * np.abs(gaps.rate[ports] - self.first_rate[rows])
        # If the lag drifts, the other direction gains what this one misses.
        busier = np.minimum(gaps.rate[ports] / gaps.rate[far], _MAX_BUSIER)
        mirrored = 2 * busier * -self.missing_back[rows]
        # Where many other gaps rise too, the noise may add up like a random walk.
        senders = np.count_nonzero(gaps.rate > step.rules.every.packet_loss.packets)
        wanders = np.count_nonzero((self.rises > 1) & ~self.reported) - 1 > _WANDERING * senders
        times = np.maximum(wanders * np.sqrt(self.windows[rows]), _RISES - 1)
        noise = np.where(self._is_steady(rows), bound, times * bound + self.first_fallen[rows])
        most: Doubles = np.fmax(np.maximum(ramp, noise), mirrored)
        return most

    def _peers_share(self, step: Step, ports: Indices) -> Floats:
        """Return the share that each port's busy peers commonly miss. NaN if it has none."""
        wiring, rule = step.wiring, step.rules.every.packet_loss
        busy = which(self.gaps.rate * rule.share_without_peers > rule.packets)
        shares = np.full(len(ports), np.nan, np.float32)
        lately = np.maximum(self.missing / np.maximum(self.sent, 1), 0).astype(np.float32)
        for each, peers in by_class(wiring, busy, self._rules.rates.peers):
            usual = usual_among(wiring, peers, self.of(lately, peers))
            shares[peer_classes(wiring)[ports] == each] = usual.common
        return shares

    def expire(self, step: Step) -> None:
        """Forget what has stopped. Time counts only while the ends are compared."""
        rule, quiet = step.rules.at(self.port).rates, self.gaps.at[self.port] - self.last
        apart = (self.last - self.first) / np.maximum(self.rises - 1, 1)
        longest = np.where(self.rises > 1, rule.memory, 2 * rule.quiet)
        longest = np.where(self.reported, np.maximum(rule.quiet, 2 * _RISES * apart), longest)
        self.drop(quiet > longest)


def _counted(step: Step, senders: Indices) -> Doubles:
    """Return the total of the counters that can explain a gap."""
    total = np.zeros(len(senders))
    for names, ports in ((_AT_SENDER, senders), (_AT_RECEIVER, step.wiring.far[senders])):
        for track in filter(None, map(step.readings.counters.get, names)):
            total += np.fmax(track.total[ports], 0)
    return total
