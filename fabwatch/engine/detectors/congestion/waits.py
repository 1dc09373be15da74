"""Measures how long each port waits, from paused time, wait ticks or pause frames."""

import math

import numpy as np

from fabwatch.engine.common.port_arrays import PortArrays, column
from fabwatch.engine.common.statistics import smooth
from fabwatch.engine.detectors.congestion.traffic import BUSY, MEMBER, Directions, Measure, Traffic
from fabwatch.engine.ingest.readings import LOAD_SMOOTHING
from fabwatch.engine.step import Step
from fabwatch.model.rules.congestion import CongestionRule
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import NO_PEER
from fabwatch.util.arrays import (
    NO_PORTS,
    Bools,
    Bytes,
    Floats,
    Indices,
    anywhere,
    has_nan,
    largest,
    smallest,
    which,
    without,
)
from fabwatch.util.identity import IdentityWatcher
from fabwatch.util.units import HOUR, MINUTE

SAMPLES = 3
MAX_PAUSE_BITS = 65535 * 512  # The longest that one frame can pause a link for, by IEEE 802.1Qbb.

_MIN_BUSY = 16
_MAX_SAMPLED = 4096
_MIN_LOAD = 0.25  # A stalled port sends little, which must not bring its threshold to zero.
_RISES_IN, _FALLS_IN = 3 * HOUR, 20 * MINUTE  # Slowly, so that a spreading tree stands out.
_CLEARLY = 2  # Times the stall that stands out.
_LOAD_MEMORY = 10 * MINUTE
_TICK_BIT_RATE = 400e9  # The speed that `tick_uncertainty` is given for.
_SLOWLY = 6  # Times that memory.


class Waits(PortArrays):
    stall = column(np.float32, np.nan)
    pause_sent = column(np.float32, np.nan)
    load_before = column(np.float32, np.nan)
    stall_before = column(np.float32, 0)
    received = column(np.float32, np.nan)  # These two are loads, kept for ports with no known peer.
    received_before = column(np.float32, np.nan)
    in_tree_at = column(np.float64, -np.inf)

    def __init__(self, rule: CongestionRule) -> None:
        super().__init__()
        self._rule, self._usual = rule, UsualStall(rule)
        self._known: Directions | None = None
        self._cabling, self._alone = IdentityWatcher(), NO_PORTS

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self._usual.sync_state(codec.within("usual"))

    def measure(self, step: Step) -> Traffic | None:
        """Take in this step's samples. Return None if no port waits or marks much."""
        wiring, readings = step.wiring, step.readings
        self.fit(len(wiring))
        if self._cabling.changed(wiring):
            self._known = None
            self._alone = which((wiring.peer == NO_PEER) & ~wiring.inside_host & wiring.current)
        self._smooth(step)
        rules = step.rules.at(self._directions(step).port) if step.rules.varies else step.rules.base
        rule = self._rule_at_speed(step, rules.congestion)
        load = self._directed(readings.smooth_load, self.received)
        stall, measure = self._stalls(step)
        waiting = (measure != Measure.TICKS) & (stall >= MEMBER * rule.stall)
        usual: Floats | float = 0
        if anywhere(doubtful := measure != Measure.SECONDS):
            in_tree = self.in_tree_at > step.now - step.rules.every.congestion.hold - step.interval
            typical = doubtful & ~self._directed(in_tree, in_tree)
            usual = self._usual.update(stall, load, typical, step.interval)
            waiting |= doubtful & (stall >= usual) & (stall >= rule.stall / rule.tick_uncertainty)
        if anywhere(waiting):  # A link that is down has only the stall that it had before.
            waiting[: self.size] &= readings.working_gbps > 0
        marks = self._marks(step)
        if not anywhere(waiting) and (marks is None or not anywhere(marks >= rule.few_marks)):
            return None
        track = readings.counters.get("tx_stall_seconds")
        blind = track.saturated if track else np.zeros(self.size, np.bool_)
        is_new, some = waiting.copy(), which(waiting[: self.size])
        is_new[some] = stall[some] > _CLEARLY * self.stall_before[some]
        return Traffic(
            self._directions(step),
            step,
            rule,
            stall=stall,
            measure=measure,
            waiting=waiting,
            barely=(measure == Measure.TICKS) & (stall < _CLEARLY * usual),
            is_new=is_new,
            load=load,
            load_before=self._directed(self.load_before, self.received_before),
            marks=np.full_like(stall, np.nan) if marks is None else marks,
            blind=np.concatenate([blind, np.zeros(len(self._alone), np.bool_)]),
        )

    def remember(self, step: Step, traffic: Traffic | None, congested: Indices) -> None:
        """Update what each direction carries, and how much it waits, when it is not congested.

        One that only waits is followed slowly, so that a wait which does no harm becomes usual.
        """
        load, span = (
            self._directed(step.readings.smooth_load, self.received),
            np.float32(step.interval),
        )
        before = self._directed(self.load_before, self.received_before)
        waiting = which(traffic.waiting) if traffic else NO_PORTS
        slowly = without(waiting[waiting < self.size], congested)
        # Move all as if they were free, and then put back the few that are not.
        held = np.concatenate([waiting, congested])
        sent = held[held < self.size]
        loads, stalls = before[held], self.stall_before[sent]
        smooth(before, load, span, _LOAD_MEMORY)
        self.stall_before *= math.exp(-step.interval / _LOAD_MEMORY)
        if traffic:
            before[held], self.stall_before[sent] = loads, stalls
            for average, values in ((before, load), (self.stall_before, traffic.stall)):
                own = average[slowly]
                smooth(own, values[slowly], span / _SLOWLY, _LOAD_MEMORY)
                average[slowly] = own
        if self._alone.size:
            self.load_before, self.received_before[self._alone] = np.split(before, [self.size])

    def _directions(self, step: Step) -> Directions:
        heard, known = step.readings.heard > -np.inf, self._known
        if not known or anywhere(known.heard != heard):
            known = self._known = Directions(step.wiring, self._alone, heard)
        return known

    def _directed(self, sent: np.ndarray, received: np.ndarray) -> np.ndarray:
        return np.concatenate([sent, received[self._alone]]) if self._alone.size else sent

    def _smooth(self, step: Step) -> None:
        readings, hold = step.readings, step.rules.every.congestion.hold
        shortest = smallest(hold) if isinstance(hold, np.ndarray) else hold
        self.stall = self.stall.copy()  # Snapshots hold the old one.
        averages = {"tx_stall_seconds": self.stall, "tx_pause_seconds": self.pause_sent}
        if self._alone.size:
            averages["rx_bytes"] = self.received
        for name, average in averages.items():
            if track := readings.counters.get(name):
                share = track.delta / track.span
                if name == "rx_bytes":
                    share = np.minimum(share * 8 / readings.bit_rate, np.float32(1))
                smooth(average, share, track.span, LOAD_SMOOTHING)
                # A port that is blind or silent is not known to be stalled any more.
                if anywhere(track.saturated):
                    average[track.saturated] = np.nan
                if (late := which((track.at < step.now - shortest) & (average >= 0))).size:
                    hold = step.rules.at(late).congestion.hold
                    max_age = np.maximum(hold, SAMPLES * readings.spacing[late])
                    average[late[step.now - track.at[late] > max_age]] = np.nan

    def _rule_at_speed(self, step: Step, rule: CongestionRule) -> CongestionRule:
        """A tick may be the time of so many bits, so a faster fabric's is less certain still."""
        readings = step.readings
        if rule.tick_uncertainty == 1 or "tx_wait_ticks" not in readings.counters:
            return rule
        if (times := largest(readings.bit_rate) / _TICK_BIT_RATE) < 1.5:
            return rule
        return rule.model_copy(update={"tick_uncertainty": rule.tick_uncertainty * times})

    def _stalls(self, step: Step) -> tuple[Floats, Bytes]:
        """Take each stall from the best counter that either end of the link has."""
        if "tx_pause_seconds" in step.readings.counters:
            stall = self._either_end(step, self.stall, self.pause_sent)
        else:
            stall = self._directed(self.stall, self.pause_sent)
        signals = [step.signals.get(name) for name in ("rx_pause_frames", "tx_pause_frames")]
        # Only Ethernet times its stalls. Seconds with no count of pauses may be converted ticks.
        in_ticks = ~np.isnan(self.stall) & np.isnan(self.pause_sent)
        for each in filter(None, signals):
            in_ticks &= np.isnan(each.rate)
        measure = np.zeros(len(stall), np.uint8)
        if self._rule.tick_uncertainty > 1:
            measure[: self.size] = in_ticks
        if any(signals) and has_nan(stall):
            share = step.rules.every.congestion.frame_share
            seconds = np.float32(share * MAX_PAUSE_BITS) / step.readings.bit_rate
            unknown = np.full_like(seconds, np.nan)
            frames = self._either_end(step, *(x.rate * seconds if x else unknown for x in signals))
            measure[np.isnan(stall) & ~np.isnan(frames)] = Measure.FRAMES
            stall = np.where(np.isnan(stall), frames, stall)
        return stall, measure

    def _either_end(self, step: Step, at_sender: Floats, at_receiver: Floats) -> Floats:
        if has_nan(at_sender):
            unknown, at_sender = which(np.isnan(at_sender)), at_sender.copy()
            unknown = unknown[step.wiring.peer[unknown] != NO_PEER]
            at_sender[unknown] = at_receiver[step.wiring.far[unknown]]
        return self._directed(at_sender, at_receiver)

    def _marks(self, step: Step) -> Floats | None:
        """A switch counts the marks that it makes, and a host those that reach it."""
        marks, answers = step.signals.get("ecn_marks"), step.signals.get("cnp_sent")
        if not (known := marks or answers):
            return None
        on_host, unknown = step.wiring.on_host, np.float32(np.nan)
        made = marks.share if marks else np.full(self.size, unknown)
        arrived = np.fmax(known.share, answers.share) if answers else known.share
        return self._either_end(
            step, np.where(on_host, unknown, made), np.where(on_host, arrived, unknown)
        )


class UsualStall:
    """Learns how long busy ports normally wait per unit of load, in whatever tick they count."""

    def __init__(self, rule: CongestionRule) -> None:
        self._rule = rule
        self._median_and_tail: list[float] = []

    def sync_state(self, codec: StateCodec) -> None:
        known = codec.array("median_and_tail", np.array(self._median_and_tail, np.float64))
        self._median_and_tail = known.tolist()

    def update(self, stall: Floats, load: Floats, typical: Bools, interval: float) -> Floats:
        """Return the stall above which each port stands out."""
        some = slice(None, None, len(stall) // _MAX_SAMPLED | 1)
        stalls, loads = stall[some], load[some]
        busy = which((loads > BUSY) & (stalls >= 0) & typical[some])
        if (count := len(busy)) >= _MIN_BUSY:
            waits = stalls[busy] / loads[busy]
            waits.sort()
            latest = [waits.item(count // 2), waits.item(count * 99 // 100)]
            self._median_and_tail = [
                old + (new - old) * interval / (interval + (_RISES_IN if new > old else _FALLS_IN))
                for old, new in zip(self._median_and_tail or latest, latest, strict=True)
            ]
        if not self._median_and_tail:
            return np.zeros_like(stall)
        rule, (median, tail) = self._rule, self._median_and_tail
        # A tree that predates fabwatch is itself the tail, so the threshold needs a cap.
        threshold = max(rule.times_tail * tail, rule.times_usual * median)
        threshold = min(threshold, rule.most_times_usual * median)
        thresholds: Floats = np.fmax(load, _MIN_LOAD)
        thresholds *= threshold
        return thresholds
