"""Applies each fault to the fabric."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fabwatch.emulator import scenario
from fabwatch.emulator.fabric import Conditions
from fabwatch.util.arrays import Doubles, Indices
from fabwatch.util.units import HOUR, MINUTE

# The events that must not raise an alert, each with its default duration.
HARMLESS = {
    "bounce": 8.0,
    "reconfigure": 20.0,
    "shutdown": 30 * MINUTE,
    "reboot": 6 * MINUTE,
    "burst": 3 * MINUTE,
    "warm_room": 3 * HOUR,
    "clear_counters": 0.0,
    "collector_gap": 20 * MINUTE,
    "lost_samples": HOUR,
    "saturated": math.inf,
    "spike": 0.0,
    "retrain": math.inf,
    "poor_link": math.inf,
    "imbalance": HOUR,
    "weak_module": math.inf,
    "all_to_all": HOUR,
}
# The kinds that raise one counter, each with that counter and its default rise a second.
RISING = {
    "replays": ("link_replays", 1000),
    "discards": ("tx_discards", 2),
    "timeouts": ("transport_timeouts", 1),
    "relay_errors": ("relay_errors", 20),
    "rx_constraint_errors": ("rx_constraint_errors", 0.05),
    "tx_constraint_errors": ("tx_constraint_errors", 0.05),
    "integrity_errors": ("integrity_errors", 0.003),
    "buffer_overruns": ("buffer_overruns", 0.003),
    "vl15_dropped": ("vl15_dropped", 2),
}
# InfiniBand drops a blocked queue's packets one at a time, and Ethernet drops the whole queue.
_ETHERNET_DISCARDS = 3000
_REBOOTS_WITHIN = 20.0  # Hosts that reboot together start this far apart at most.
_MAX_ERROR_RATIO = 1e-7  # A climbing ratio stops here.
# During a boot, firmware brings a link up and the driver takes it down again. These are the
# outages, as shares of the boot time.
_BOOT_OUTAGES = ((0, 0.5), (0.7, 0.75), (0.93, 1))
_ROOM_WARMS_IN = 30 * MINUTE
_RETRAINS_IN = 8.0
_DEAD_DB = 45


@dataclass(eq=False)
class Fault:
    spec: scenario.AnyFault
    ports: Indices  # The ports that it is on. Empty for an event that is everywhere.
    end: float
    random: np.random.Generator
    cause_id: int  # Faults with one cause have the same.
    ethernet: bool = False
    pfc: bool = True
    tree: tuple[Indices, Doubles] | None = None
    nodes: list[tuple[Indices, float]] = field(default_factory=list)  # Ports, and lag from 0 to 1.
    first_uncorrected: float | None = None

    def __post_init__(self) -> None:
        self._next_event = self.spec.start
        self._spell = self._spell_from(self.spec.start)

    def apply(self, now: Conditions) -> None:
        if self.spec.start > now.by or self.end + _REBOOTS_WITHIN <= now.after:
            return
        if isinstance(self.spec, scenario.NodeOutageSpec):
            self._node_outage(now)
        elif spells := list(self._spells(now)):
            seconds = sum(min(now.by, end) - max(now.after, start) for start, end in spells)
            self._apply_to_link(now, spells)
            self._apply_to_signal(now, seconds / now.seconds, lasts=spells[-1][1] > now.by)
            self._apply_to_traffic(now, seconds / now.seconds)

    def _spell_from(self, start: float) -> tuple[float, float]:
        if self.spec.active_for is None:
            return start, self.end
        return start, min(start + self._varied(self.spec.active_for), self.end)

    def _varied(self, seconds: float) -> float:
        return seconds * (1 + self.spec.jitter * self.random.uniform(-1, 1))

    def _spells(self, now: Conditions, lag: float = 0) -> Iterator[tuple[float, float]]:
        """Yield the start and end of each time that the fault is active in this interval.

        A spell is yielded again until `lag` after its end.
        """
        spec = self.spec
        while self._spell[0] <= now.by:
            end = self._spell[1]
            if end + lag > now.after:
                yield self._spell
            if end + lag > now.by or not (spec.period and spec.active_for):
                return
            start = end + self._varied(spec.period - spec.active_for)
            self._spell = self._spell_from(start) if start < self.end else (math.inf, math.inf)

    def _events(self, now: Conditions, spell: tuple[float, float], every: float) -> int:
        """Count the events, about `every` apart, that fall in this part of a spell."""
        count, self._next_event = 0, max(self._next_event, spell[0])
        while self._next_event <= min(now.by, spell[1]):
            count += 1
            self._next_event += every * self.random.uniform(0.5, 1.5)
        return count

    def _apply_to_link(self, now: Conditions, spells: list[tuple[float, float]]) -> None:
        """Apply the faults of a link's state, and those of reading it."""
        spec, ports, lasts = self.spec, self.ports, spells[-1][1] > now.by
        covered = ports if ports.size else slice(None)
        match spec:
            case scenario.Flap():
                for spell in spells:
                    self._flap(spec, now, spell)
            case scenario.Retraining():
                count = sum(self._events(now, spell, spec.every) for spell in spells)
                links = np.unique(ports & ~1)
                now.events.append(("link_recoveries", links, np.full(len(links), count, np.uint64)))
            case scenario.LinkOutageSpec() | scenario.Reconfigure():
                for start, end in spells:
                    now.outage(ports, start, end)
                now.disabled[ports] |= spec.kind == "shutdown" and lasts
            case scenario.BerShift(kind="retrain"):
                for start, _ in spells:
                    now.outage(ports, start, start + _RETRAINS_IN)
            case scenario.Degraded() if lasts:
                _narrow(now, ports, spec.width)
            case scenario.Saturated():
                now.saturated[ports] = True
            case scenario.Everywhere(kind="clear_counters"):
                now.reset[covered] = True
            case scenario.Everywhere(kind="collector_gap") if lasts:
                now.silent[covered] = True
            case scenario.LostSamples():
                now.silent[covered] |= self.random.random(len(now.silent[covered])) < spec.share

    def _apply_to_signal(self, now: Conditions, during: float, lasts: bool) -> None:
        """Apply the faults of light, heat and bit errors. `during` is their share of the time."""
        spec, ports = self.spec, self.ports
        match spec:
            case scenario.BerDrift():
                decades = spec.decades * self._progress(now, spec.over)
                now.worsening[ports] += _averaged(decades, during) if spec.period else decades
                now.bursty[ports] |= spec.bursty
            case scenario.Optics() if lasts or not spec.period:
                self._optics(spec, now)
            case scenario.BerShift():
                now.worsening[ports] += spec.decades
            case scenario.PoorLink():
                now.min_log_ber[ports] = math.log10(spec.raw_ber)
            case scenario.WeakModule():
                now.worsening[ports] += 1.2
                now.laser_loss[ports] += 1.2
                now.path_loss[ports] += 1.2
                now.warming[ports] += 8
            case scenario.LinkErrors():
                now.symbol_error_ratio[ports] += self._error_ratio(spec, now) * during
            case scenario.WarmRoom() if lasts:
                start, end = self._spell
                ramp = min(now.by - start, end - now.by, _ROOM_WARMS_IN) / _ROOM_WARMS_IN
                now.warming[ports if ports.size else slice(None)] += spec.celsius * ramp

    def _apply_to_traffic(self, now: Conditions, during: float) -> None:
        spec, ports = self.spec, self.ports
        match spec:
            case scenario.Imbalance():
                now.weight[ports[0]] *= spec.ratio
            case scenario.Unrouted():
                now.weight[np.union1d(ports, ports ^ 1)] *= max(1 - during, 0)
            case scenario.IdleRail():
                now.rails_carried[ports[1]] += now.rails_carried[ports[0]] * during
                now.rails_carried[ports[0]] *= max(1 - during, 0)
            case scenario.SilentLoss():
                ports = ports[~now.isolated[ports]]
                now.loss[ports] = np.minimum(now.loss[ports] + spec.share * during, 1)
            case scenario.RisingCounter():
                self._raise(now, spec.kind, during, spec.rate)
            case scenario.AllToAll():
                now.crowding[ports] = spec.stall * during
            case scenario.Congestion() if not now.isolated[ports].all():
                self._congest(spec, now, during)

    def _raise(self, now: Conditions, kind: str, during: float, rate: float | None = None) -> None:
        counter, usual = RISING[kind]
        if kind == "discards" and self.ethernet:
            usual = _ETHERNET_DISCARDS
        counts = self.random.poisson((rate or usual) * during * now.seconds, len(self.ports))
        now.events.append((counter, self.ports, counts.astype(np.uint64)))

    def _error_ratio(self, spec: scenario.LinkErrors, now: Conditions) -> float:
        if spec.tenfold_every is None:
            return spec.ratio
        decades = (now.by - now.seconds / 2 - spec.start) / spec.tenfold_every
        return spec.ratio * 10 ** max(0, min(decades, math.log10(_MAX_ERROR_RATIO / spec.ratio)))

    def _progress(self, now: Conditions, over: float) -> float:
        return min(1, (now.by - self.spec.start) / over) if over else 1

    def _optics(self, spec: scenario.Optics, now: Conditions) -> None:
        """Apply an optical fault. Its port is the end that a technician should work on."""
        ports, progress = self.ports, self._progress(now, spec.over)
        match spec.cause:
            case "dirty_connector":
                now.path_loss[ports] += spec.db * progress
            case "damaged_fibre":
                now.path_loss[np.union1d(ports, ports ^ 1)] += spec.db * progress
            case "failing_laser":
                now.laser_loss[ports] += spec.db * progress
            case "overheating":
                now.warming[ports] += spec.celsius * progress
            case "loose_module":
                now.worsening[ports] += 2.2
            case "dead_lane":
                now.dark_lane[ports] = _DEAD_DB
                _narrow(now, ports, 0.5)

    def _flap(self, spec: scenario.Flap, now: Conditions, spell: tuple[float, float]) -> None:
        self._next_event = max(self._next_event, spell[0])
        while self._next_event <= min(now.by, spell[1]):
            back_at = min(self._next_event + spec.down_for, spell[1])
            now.outage(self.ports, self._next_event, back_at)
            if back_at > now.by:
                break
            self._next_event += max(spec.every * self.random.uniform(0.5, 1.5), spec.down_for + 1)

    def _node_outage(self, now: Conditions) -> None:
        for spell in self._spells(now, _REBOOTS_WITHIN):
            for ports, delay in self.nodes or [(self.ports, 0)]:
                start, end = (time + delay * _REBOOTS_WITHIN for time in spell)
                if start > now.by or end <= now.after:
                    continue
                if self.spec.kind == "reboot":
                    length = end - start
                    for begins, ends in _BOOT_OUTAGES:
                        now.outage(ports, start + begins * length, start + ends * length)
                else:
                    now.outage(ports, start, end)
                now.silent[ports] |= end > now.by
                now.reset[ports] |= end <= now.by

    def _congest(self, spec: scenario.Congestion, now: Conditions, during: float) -> None:
        assert self.tree
        victims, strength = self.tree
        stall = 0.97 if spec.root == "pause_storm" else spec.stall
        stalls = stall * strength * self.random.uniform(0.85, 1.15, len(victims)) * during
        now.stall[victims] = np.maximum(now.stall[victims], np.minimum(stalls, 1))
        if spec.root in ("incast", "hash_collision"):
            now.marks[self.ports] = spec.marks * during * self.random.uniform(0.85, 1.15)
        else:
            now.stall[self.ports] = stall * during
        if spec.root == "pause_storm":  # A watchdog, or the packets' lifetime, empties the queue.
            self._raise(now, "discards", during)
        elif spec.root == "slow_receiver" and not self.pfc:  # It cannot pause, so it drops.
            dropped = self.random.poisson(_ETHERNET_DISCARDS * during * now.seconds, 1)
            now.events.append(("rx_discards", self.ports[:1] ^ 1, dropped.astype(np.uint64)))
        if during > 0.5:
            now.forced_load[self.ports] = np.maximum(0.98 - now.stall[self.ports], 0.01)


def _narrow(now: Conditions, ports: Indices, width: float) -> None:
    now.width[ports] = now.width[ports ^ 1] = np.minimum(now.width[ports], width)


def _averaged(decades: float, during: float) -> float:
    """Return the rise in an interval's BER, if it was `decades` up for a share of the time."""
    return math.log10(1 + during * (10**decades - 1))
