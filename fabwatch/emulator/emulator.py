"""Runs a scenario on a virtual clock, and reads out counters as real devices keep them."""

from typing import Any

import numpy as np

from fabwatch.emulator.conditions import Conditions
from fabwatch.emulator.fabric import GBPS, LANES, build_fabric
from fabwatch.emulator.faults import place
from fabwatch.emulator.link_physics import LinkPhysics, Signal
from fabwatch.emulator.scenario import Scenario
from fabwatch.emulator.workload import Workload
from fabwatch.model.arrays import Doubles, Floats
from fabwatch.model.batch import MISSING, Batch, Counter, Source

_NARROW_BITS = {"link_downs": 8, "symbol_errors": 16, "rx_errors": 16}
_PACKET_BYTES = 4096
_USUAL_STALL = 0.008  # Per unit of load: some waiting is normal.
_DARK_DBM = -40.0


class Emulator:
    def __init__(self, scenario: Scenario, seed: int, start: float, name: str = "emulator") -> None:
        self.source, self.scenario, self._start = Source(name), scenario, start
        self.fabric = build_fabric(scenario.fabric)
        ports = len(self.fabric.wiring)
        placing, physics, self._random = np.random.default_rng(seed).spawn(3)
        self._workload = Workload(self.fabric, scenario.job, start)
        self._faults = place(scenario.fault, self.fabric, self._workload, placing)
        self._physics = LinkPhysics(ports, physics)
        self._waits = _USUAL_STALL * self._random.lognormal(0, 0.5, ports)
        self._elapsed = -scenario.interval
        self.jobs = self._workload.jobs
        # A fabric is never new: old errors must page no one.
        self._totals = {
            "link_downs": self._random.poisson(1.5, ports // 2).repeat(2).astype(np.uint64),
            "symbol_errors": self._random.poisson(0.5, ports).astype(np.uint64) * np.uint64(40),
        }

    def sample(self, time: float) -> Batch:
        """Advance to `time`, and read every port that answers."""
        elapsed = max(time - self._start, self._elapsed + 1e-3)
        now = Conditions(len(self.fabric.wiring), self._elapsed, elapsed)
        self._elapsed = elapsed
        for fault in self._faults:
            fault.apply(now)
        seconds_up = np.maximum(now.by - now.after - now.seconds_down, 0)
        bits = GBPS * 1e9 * now.lanes / LANES * seconds_up
        signal = self._physics.advance(now, bits)
        for fault in self._faults:
            started = fault.spec.start <= elapsed and fault.first_uncorrected is None
            if started and signal.overwhelmed[fault.ports].any():
                fault.first_uncorrected = elapsed
        counters = self._count(now, self._increments(now, signal, bits, seconds_up))
        wiring = self.fabric.wiring
        return Batch(self.source, wiring.ports, time, counters, _gauges(now, signal))

    def truth(self) -> list[dict[str, Any]]:
        """Every fault that has begun."""
        begun = (fault for fault in self._faults if fault.spec.start <= self._elapsed)
        return [fault.truth(self.fabric, self._start, self._elapsed) for fault in begun]

    def _increments(
        self, now: Conditions, signal: Signal, bits: Doubles, seconds_up: Doubles
    ) -> dict[str, Any]:
        noise = 1 + 0.03 * self._random.standard_normal(len(bits))
        load = self._workload.load(now) * noise
        stall = np.minimum(now.stall + self._waits * load * noise**8, 1)
        load = np.where(np.isnan(now.forced_load), load * (1 - now.stall), now.forced_load)
        sent = np.minimum(load.clip(0) * GBPS * 1e9 * seconds_up, bits) / 8
        received = sent[self.fabric.wiring.far]
        return {
            "tx_bytes": sent,
            "rx_bytes": received,
            "tx_packets": sent / _PACKET_BYTES,
            "rx_packets": received / _PACKET_BYTES,
            "link_downs": now.downs,
            "symbol_errors": signal.symbol_errors,
            "rx_errors": signal.symbol_errors * received * 8 / np.maximum(bits, 1),
            "uncorrected_codewords": signal.uncorrected_codewords,
            "corrected_bits": signal.corrected_bits,
            "rx_bits": bits,
            "tx_wait_ticks": stall * seconds_up / self.scenario.wait_tick,
            "tx_pause_seconds": now.pause_sent * seconds_up * 1e6,
        }

    def _count(self, now: Conditions, increments: dict[str, Any]) -> dict[str, Counter]:
        counters = {}
        for name, increment in increments.items():
            ceiling = (1 << _NARROW_BITS.get(name, 64)) - 1
            total = increment.astype(np.uint64) + self._totals.get(name, np.uint64(0))
            total[now.reset] = 0
            self._totals[name] = total = np.minimum(total, np.uint64(ceiling))
            scale = 1e-6 if name == "tx_pause_seconds" else 1
            counters[name] = Counter(np.where(now.silent, MISSING, total), scale, ceiling)
        return counters


def _gauges(now: Conditions, signal: Signal) -> dict[str, Floats]:
    up = now.down_for == 0
    values = {
        "up": up,
        "enabled": ~now.disabled,
        "speed_gbps": np.where(up, GBPS * now.lanes / LANES, np.nan),
        "lanes": np.where(up, now.lanes, np.nan),
        "temperature_celsius": signal.celsius,
        "tx_power_dbm": np.where(now.disabled, _DARK_DBM, signal.tx_dbm),
        "rx_power_dbm": np.where(up, signal.rx_dbm, _DARK_DBM),
    }
    return {
        name: np.where(now.silent, np.nan, each).astype(np.float32) for name, each in values.items()
    }
