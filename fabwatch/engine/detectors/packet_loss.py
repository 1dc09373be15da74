"""Detects a link that loses packets with no error counter moving.

The gap between one end's sent and the other's received also moves when the ends are read at
different moments. But that part comes back, and a loss does not. So the furthest that the gap has
fallen measures the noise, and a loss must widen it by more than that, several times over.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.peers import CLASSES, by_class, peer_classes, usual_among
from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.common.port_rows import PortRows
from fabwatch.engine.ingest.counters import GAP_INTERVALS, Change, CounterTrack
from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, anywhere, which
from fabwatch.util.units import rounded

_RISES = 3
_ALONE = 5  # Times the wait between the next two rises.
_TIMES_NOISE = 2
_TIMES_PEERS = 3  # Where the peers' ends differ too, they count different things.
_SKEW_NOISE = 0.1  # Of the time between the ends' readings: what interpolation may leave.
_KEPT = 0.9  # Of a surplus, each window: a receiver that always counts more is not all noise.
_NOISE_KEPT = 0.94  # Each window, so that one job's start does not hide a small loss for hours.
_FALL_KEPT = 0.99
_MAX_BUSIER = 4  # A nearly idle direction says little about the other's timing.
_WANDERING = 0.02  # The share of senders.
_NOT_ONE_LINK = 0.5  # Ends that have always differed by this share are not cabled to each other.
_ALIKE, _ALIKE_WINDOWS = 0.2, 4  # Jitter keeps ends from agreeing, but they come this close.

# What may account for the gap, at the sender and at the receiver.
_AT_SENDER = ("tx_discards", "tx_pause_frames")
_AT_RECEIVER = (
    "rx_errors",
    "rx_discards",
    "symbol_errors",
    "uncorrected_codewords",
    "rx_pause_frames",
    "relay_errors",
    "rx_constraint_errors",
)
_EXPLAINING = Kind.LINK_ERRORS, Kind.RETRAINING, Kind.MISWIRED


class _Windows(NamedTuple):
    """What some senders did since they were last compared. Amounts are in packets."""

    ports: Indices
    seconds: Floats
    sent: Floats
    missing: Floats


class _Gaps(PortArrays):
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

    def compare(self, step: Step, ports: Indices, tx: CounterTrack, rx: CounterTrack) -> _Windows:
        far = step.wiring.far[ports]
        total, at = tx.total[ports] * self._scale, tx.at[ports]
        gap, skew = total - rx.total[far] * self._scale, (rx.at[far] - at).astype(np.float32)
        sent, grown = (total - self.sent[ports]).astype(np.float32), gap - self.gap[ports]
        seconds = (at - self.at[ports]).astype(np.float32)
        afresh = ~(step.down_log.disturbed_at[ports] < self.at[ports] - self._rules.rates.settle)
        # A source may repeat its last values, so wait until both ends have moved.
        due = ~afresh & (seconds > 0) & (sent > 0) & (skew - self.skew[ports] > -seconds)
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
        return _Windows(ports, seconds, sent, missing)

    def rises(self, step: Step, windows: _Windows) -> tuple[Bools, Floats]:
        """Add the windows. Return where the gap has risen by more than noise, and that amount."""
        rule, (ports, seconds, sent, missing) = self._rules.packet_loss, windows
        allowed = rule.share / 2 * sent + rule.packets * seconds
        excess = np.maximum(self.excess[ports] + missing - allowed, 0)
        surplus = np.maximum(self.surplus[ports] * _KEPT - missing - allowed, 0)
        self.fallen[ports] = np.maximum(self.fallen[ports] * _FALL_KEPT - missing, 0)
        busier = (sent - np.minimum(missing, 0)) / seconds
        self.peak[ports] = peak = np.maximum(self.peak[ports] * _KEPT, busier)
        faded = self.noise[ports] * _NOISE_KEPT
        self.noise[ports], self.surplus[ports] = np.maximum(faded, surplus / peak), surplus
        self.agreed[ports] |= (np.abs(missing) < allowed) & (allowed < rule.share * sent)
        if (new := which(self.alike[ports] < _ALIKE_WINDOWS)).size:
            is_alike = np.abs(missing[new]) + allowed[new] < _ALIKE * sent[new]
            self.alike[ports[new]] = np.maximum(self.alike[ports[new]] + 2 * is_alike - 1, 0)
        bound = peak * np.float32(rule.timing)
        if anywhere(excess > bound):
            noise = _TIMES_NOISE * self._noise_of(step.wiring, ports)
            unsure = np.maximum(noise, _SKEW_NOISE * np.abs(self.skew[ports]))
            bound = np.maximum(bound, peak * unsure)
        rose = (excess > bound) & (missing > allowed)
        self.excess[ports] = np.where(rose, 0, excess)
        return rose, bound

    def _noise_of(self, wiring: Wiring, ports: Indices) -> Floats:
        """Return the noise of each link. One that has been lucky takes its peers' median."""
        noise = np.maximum(self.noise, self.noise[wiring.far])
        usual = np.zeros((2, CLASSES), np.float32)
        is_apart = np.abs(self.skew[ports]) > self._rules.packet_loss.timing
        for apart in (0, 1):  # Ends that are read together have far less.
            for each, peers in by_class(wiring, ports[is_apart == apart], 1):
                usual[apart, each] = np.sort(noise[peers])[len(peers) // 2]
        peers_noise = usual[is_apart.view(np.uint8), peer_classes(wiring)[ports]]
        most: Floats = np.maximum(noise[ports], peers_noise)
        return most


class _Losses(PortRows):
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
    missing_back = column(np.float64, 0)  # In the other direction.
    share = column(np.float32, 0)  # As of the latest rise.
    began = column(np.float64, np.nan)
    reported = column(np.bool_, False)

    def __init__(self, rules: Rules, unit: str) -> None:
        super().__init__()
        self._rules, self.gaps = rules, _Gaps(rules, unit)

    def parts(self) -> dict[str, Part]:
        return {"gaps": self.gaps}

    def add(self, step: Step, windows: _Windows) -> None:
        rose, bound = self.gaps.rises(step, windows)
        if self.size:
            known = np.isin(windows.ports, self.port)
            rows = self.rows_for(windows.ports[known])
            self.windows[rows] += 1
            self.sent[rows] += windows.sent[known]
            self.missing[rows] += windows.missing[known]
            self.largest[rows] = np.maximum(self.largest[rows], windows.missing[known])
            far = step.wiring.far[windows.ports]
            back = np.isin(far, self.port)
            self.missing_back[self.rows_for(far[back])] += windows.missing[back]
            came_back = (self.missing[rows] < -bound[known]) & ~self.reported[rows]
            self.forget(windows.ports[known][came_back])
        if not anywhere(rose):
            return
        ports = windows.ports[rose]
        at = self.gaps.at[ports]
        self.forget(ports[self._starts_afresh(self.rows_for(ports), bound[rose])])
        rows = self.rows_for(ports)
        new = self.rises[rows] == 0
        self.first[rows[new]], self.began[rows[new]] = at[new], (at - windows.seconds[rose])[new]
        self.first_rate[rows[new]] = self.gaps.rate[ports[new]]
        self.first_counted[rows[new]] = _counted(step, ports[new])
        self.first_fallen[rows[new]] = self.gaps.fallen[ports[new]]
        self.rises[rows] += 1
        self.last[rows] = at
        self.share[rows] = np.clip(self.missing[rows] / np.maximum(self.sent[rows], 1), 0, 1)
        ready = (self.rises[rows] >= _RISES) & ~self.reported[rows]
        ready &= at - self.first[rows] >= self._rules.packet_loss.hold
        if anywhere(ready):
            self.reported[rows[ready]] = self._is_loss(step, rows[ready], bound[rose][ready])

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
        rule, gaps, readings = self._rules.packet_loss, self.gaps, step.readings
        ports, missing, share = self.port[rows], self.missing[rows], self.share[rows]
        # One jump may be a wrong reading, so the other windows must show the loss without it.
        is_loss: Bools = missing - self.largest[rows] > self._from_timing(step, rows, bound)
        is_loss &= missing > 2 * (_counted(step, ports) - self.first_counted[rows])
        peers, agreed = self._peers_share(step, ports), gaps.agreed[ports]
        least = np.where(np.isnan(peers), rule.share_without_peers, rule.share_from_start)
        least[agreed] = rule.share
        if gaps.unit == "bytes":  # Ends differ in which headers they count, most on small packets.
            least = np.where(agreed, rule.share_from_start, rule.share_without_peers)
            is_loss &= agreed | (readings.smooth_load[ports] > rule.load_for_bytes)
        is_loss &= share >= np.fmax(least, _TIMES_PEERS * peers)
        is_loss &= agreed | (gaps.alike[ports] == _ALIKE_WINDOWS) | (share < _NOT_ONE_LINK)
        return is_loss

    def _from_timing(self, step: Step, rows: Indices, bound: Floats) -> Doubles:
        """Return how many packets may only seem to be missing, because of when ends were read."""
        gaps, spacing, ports = self.gaps, step.readings.spacing, self.port[rows]
        far = step.wiring.far[ports]
        # If one end lags unseen, the gap grows for as long as the load does...
        lag = np.maximum(np.maximum(spacing[ports], spacing[far]), self._rules.rates.window)
        ramp = (lag + np.abs(gaps.skew[ports])) * np.abs(gaps.rate[ports] - self.first_rate[rows])
        # ...and if the lag drifts, the other direction gains what this one misses.
        busier = np.minimum(gaps.rate[ports] / gaps.rate[far], _MAX_BUSIER)
        mirrored = 2 * busier * -self.missing_back[rows]
        # Where many other gaps rise too, the noise may add up like a random walk.
        senders = np.count_nonzero(gaps.rate > self._rules.packet_loss.packets)
        wanders = np.count_nonzero((self.rises > 1) & ~self.reported) - 1 > _WANDERING * senders
        times = np.maximum(wanders * np.sqrt(self.windows[rows]), _RISES - 1)
        most: Doubles = np.fmax(np.maximum(ramp, times * bound + self.first_fallen[rows]), mirrored)
        return most

    def _peers_share(self, step: Step, ports: Indices) -> Floats:
        """Return the share that each port's busy peers commonly miss. NaN if it has none."""
        wiring, rule = step.wiring, self._rules.packet_loss
        busy = which(self.gaps.rate * rule.share_without_peers > rule.packets)
        shares = np.full(len(ports), np.nan, np.float32)
        lately = np.maximum(self.missing / np.maximum(self.sent, 1), 0).astype(np.float32)
        for each, peers in by_class(wiring, busy, self._rules.rates.peers):
            usual = usual_among(wiring, peers, self.of(lately, peers))
            shares[peer_classes(wiring)[ports] == each] = usual.common
        return shares

    def expire(self) -> None:
        """Forget what has stopped. Time counts only while the ends are compared."""
        rule, quiet = self._rules.rates, self.gaps.at[self.port] - self.last
        apart = (self.last - self.first) / np.maximum(self.rises - 1, 1)
        longest = np.where(self.rises > 1, rule.memory, 2 * rule.quiet)
        longest = np.where(self.reported, np.maximum(rule.quiet, 2 * _RISES * apart), longest)
        self.drop(quiet > longest)


def _counted(step: Step, senders: Indices) -> Doubles:
    """Return the total of the counters that can explain a gap."""
    total = np.zeros(len(senders))
    for names, ports in ((_AT_SENDER, senders), (_AT_RECEIVER, step.wiring.far[senders])):
        for track in filter(None, map(step.readings.counters.get, names)):
            total += np.nan_to_num(track.total[ports])
    return total


class PacketLossDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._losses = {unit: _Losses(rules, unit) for unit in ("packets", "bytes")}
        self._compared_at = -np.inf

    def parts(self) -> dict[str, Part]:
        return {**self._losses}

    def update(self, step: Step) -> Iterator[Finding]:
        wiring, counters = step.wiring, step.readings.counters
        age = step.now - self._compared_at
        if is_due := not 0 <= age < self._rules.rates.window - step.interval / 2:
            self._compared_at = step.now
        left = wiring.peer >= 0 if is_due else None  # Bytes serve where packets are not counted.
        for unit, losses in self._losses.items():
            tx, rx, gaps = counters.get(f"tx_{unit}"), counters.get(f"rx_{unit}"), losses.gaps
            if not tx or not rx:
                continue
            if left is not None and anywhere(left):
                known = left & ~np.isnan(tx.total + rx.total[wiring.far])
                left, ports = left & ~known, which(known)
            else:
                ports = step.renewed[:0]
            if not ports.size and not gaps.size:
                continue
            gaps.fit(len(wiring))
            if step.renewed.size:
                renewed = np.concatenate([step.renewed, wiring.far[step.renewed]])
                gaps.forget(renewed)
                losses.forget(renewed)
            gaps.note_breaks(wiring.far, tx, rx)
            if ports.size:
                losses.add(step, gaps.compare(step, ports, tx, rx))
                if losses.size:
                    losses.expire()
        return self._findings(step)

    def _findings(self, step: Step) -> Iterator[Finding]:
        found = [
            (losses.share.item(row), losses.port.item(row), row, losses)
            for losses in self._losses.values()
            for row in which(losses.reported).tolist()
        ]
        if not found:
            return
        warnings = (x for x in step.findings if x.severity is not Severity.INFO)
        told = {x.subject for x in warnings if x.kind in _EXPLAINING}
        shares = {port: share for share, port, _, _ in found}
        for _, port, row, losses in sorted(found, key=lambda each: -each[0]):
            if (subject := step.subject(port)) not in told:
                told.add(subject)
                yield self._finding(step, losses, row, shares.get(step.wiring.far.item(port)))

    def _finding(self, step: Step, losses: _Losses, row: int, back: float | None) -> Finding:
        wiring, port, share = step.wiring, losses.port.item(row), losses.share.item(row)
        far, last, began = wiring.far.item(port), losses.last.item(row), losses.began.item(row)
        sender, receiver = str(wiring.ports[port]), str(wiring.ports[far])
        apart = max((last - began) / losses.rises.item(row), self._rules.rates.window)
        ongoing = step.now - last <= GAP_INTERVALS * apart
        other_way = f", and {back * 100:.2g} % the other way" if back else ""
        return Finding(
            kind=Kind.PACKET_LOSS,
            severity=Severity.WARNING,
            subject=step.subject(port),
            ports=wiring.ends(port),
            began_at=began,
            summary=(
                f"{wiring.link_name(port)} loses {rounded(share * 100, 2):g} % of the packets from"
                f" {sender} to {receiver}{other_way}"
            ),
            cause=(
                f"{receiver} receives less than {sender} sends, and no error or discard counter"
                " accounts for it: a faulty module, cable or port."
            ),
            remedies=at_port(wiring, far, Verb.RESEAT_CABLE, Verb.MOVE_TO_SPARE_PORT),
            evidence={
                "counter": f"rx_{losses.gaps.unit}",
                "sender": sender,
                "receiver": receiver,
                "share_lost": rounded(share),
                "packets_lost": round(losses.missing.item(row)),
            },
            magnitude=share,
            harm=TrafficEffect(
                (wiring.link_of.item(port),),
                began if ongoing else None,
                error_ratio=share / (8 * self._rules.impact.packet_bytes),
            ),
            last_seen_at=last,
        )
