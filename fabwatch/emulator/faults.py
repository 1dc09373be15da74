"""Applies each fault to the fabric, and reports its ground truth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fabwatch.emulator import scenario
from fabwatch.emulator.fabric import Conditions
from fabwatch.model.topology import Port
from fabwatch.util.arrays import Doubles, Indices
from fabwatch.util.units import HOUR, MINUTE, iso_time

# The events that must not raise an alert, each with its default duration.
HARMLESS = {
    "bounce": 8.0,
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
}
# During a boot, firmware brings a link up and the driver takes it down again. These are the
# outages, as shares of the boot time.
_BOOT_OUTAGES = ((0, 0.5), (0.7, 0.75), (0.93, 1))
_ROOM_WARMS_IN = 30 * MINUTE
_RETRAINS_IN = 8.0
_DEAD_DB = 45


@dataclass(eq=False)
class Fault:
    spec: scenario.AnyFault
    ports: Indices  # The port that it is on, or all those of the node.
    end: float
    random: np.random.Generator
    tree: tuple[Indices, Doubles] | None = None
    next_down: float = math.nan
    first_uncorrected: float | None = None

    def apply(self, now: Conditions) -> None:
        spec, ports, start = self.spec, self.ports, self.spec.start
        if start > now.by or self.end <= now.after:
            return
        during = (min(now.by, self.end) - max(now.after, start)) / (now.by - now.after)
        match spec:
            case scenario.Flap():
                self._flap(spec, now)
            case scenario.LinkOutageSpec():
                now.outage(ports, start, self.end)
                now.disabled[ports] |= spec.kind == "shutdown" and self.end > now.by
            case scenario.NodeOutageSpec():
                self._node_outage(now)
            case scenario.Degraded() if self.end > now.by:
                now.width[ports] = now.width[ports ^ 1] = spec.width
            case scenario.BerDrift():
                now.worsening[ports] += spec.decades * self._progress(now, spec.over)
                now.bursty[ports] |= spec.bursty
            case scenario.Optics():
                self._optics(spec, now)
            case scenario.BerShift():
                now.worsening[ports] += spec.decades
                if spec.kind == "retrain":
                    now.outage(ports, start, start + _RETRAINS_IN)
            case scenario.PoorLink():
                now.min_log_ber[ports] = math.log10(spec.raw_ber)
            case scenario.WeakModule():
                now.worsening[ports] += 1.2
                now.laser_loss[ports] += 1.2
                now.path_loss[ports] += 1.2
                now.warming[ports] += 8
            case scenario.Saturated():
                now.saturated[ports] = True
            case scenario.Imbalance():
                now.weight[ports[0]] = spec.ratio
            case scenario.LinkErrors():
                now.symbol_error_ratio[ports] += spec.ratio * during
            case scenario.Congestion():
                self._congest(spec, now, during)
            case scenario.WarmRoom():
                ramp = min(now.by - start, self.end - now.by, _ROOM_WARMS_IN) / _ROOM_WARMS_IN
                now.warming += spec.celsius * max(0, ramp)
            case scenario.Everywhere(kind="clear_counters"):
                now.reset[:] = True
            case scenario.Everywhere(kind="collector_gap") if self.end > now.by:
                now.silent[:] = True
            case scenario.LostSamples():
                now.silent |= self.random.random(len(now.silent)) < spec.share

    def truth(self, names: Sequence[Port], origin: float, elapsed: float) -> dict[str, Any]:
        spec = self.spec
        ports = self.ports[:1] if isinstance(spec, scenario.Imbalance) else self.ports
        ends = [end for port in ports.tolist() for end in (port, port ^ 1)]
        first = self.first_uncorrected
        return {
            "kind": spec.kind,
            "harmless": spec.kind in HARMLESS,
            "start": iso_time(origin + spec.start),
            "end": iso_time(origin + self.end) if self.end <= elapsed else None,
            "ports": [names[end].to_json() for end in ends],
            "first_uncorrected_at": None if first is None else iso_time(origin + first),
            "settings": spec.model_dump(exclude={"kind", *scenario.FaultSpec.model_fields}),
        }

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
                now.warming[ports] += 40 * progress
            case "loose_module":
                now.worsening[ports] += 2.2
            case "dead_lane":
                now.dark_lane[ports] = _DEAD_DB
                now.width[ports] = now.width[ports ^ 1] = 0.5

    def _flap(self, spec: scenario.Flap, now: Conditions) -> None:
        if math.isnan(self.next_down):
            self.next_down = spec.start
        while self.next_down <= min(now.by, self.end):
            now.outage(self.ports, self.next_down, self.next_down + spec.down_for)
            if self.next_down + spec.down_for > now.by:
                break
            self.next_down += max(spec.every * self.random.uniform(0.5, 1.5), spec.down_for + 1)

    def _node_outage(self, now: Conditions) -> None:
        start, length = self.spec.start, self.end - self.spec.start
        if self.spec.kind == "reboot":
            for begins, ends in _BOOT_OUTAGES:
                now.outage(self.ports, start + begins * length, start + ends * length)
        else:
            now.outage(self.ports, start, self.end)
        now.silent[self.ports] |= self.end > now.by
        now.reset[self.ports] |= self.end <= now.by

    def _congest(self, spec: scenario.Congestion, now: Conditions, during: float) -> None:
        assert self.tree
        victims, strength = self.tree
        stall = 0.97 if spec.root == "pause_storm" else spec.stall
        jitter = self.random.uniform(0.85, 1.15, len(victims))
        now.stall[victims] = np.maximum(now.stall[victims], stall * strength * jitter * during)
        if spec.root in ("slow_receiver", "pause_storm"):
            now.stall[self.ports] = now.pause_sent[self.ports ^ 1] = stall * during
        if during > 0.5:
            now.forced_load[self.ports] = 0.98 - now.stall[self.ports]
