"""Runs a scenario on a virtual clock, and reads out counters as real devices keep them."""

from typing import Any

import numpy as np

from fabwatch.emulator.fabric import GBPS, Conditions
from fabwatch.emulator.link_physics import LinkPhysics, Signal
from fabwatch.emulator.placing import Placer
from fabwatch.emulator.scenario import Scenario
from fabwatch.emulator.shapes import build_fabric
from fabwatch.emulator.workload import EmulatedWorkload
from fabwatch.model.batch import MISSING, Batch, Counter, SourceInfo
from fabwatch.model.catalogue import FEC_BINS
from fabwatch.model.topology import Port, Topology
from fabwatch.util.arrays import Doubles, Floats

_NARROW_BITS = {"link_downs": 8, "symbol_errors": 16, "rx_errors": 16}
_PACKET_BYTES = 4096
_USUAL_STALL = 0.008  # Per unit of load: some waiting is normal.
_DARK_DBM = -40.0
_MICROSECOND = 1e-6
_RAMPS = ("ber_drift", "optics")


class Emulator:
    def __init__(self, scenario: Scenario, seed: int, start: float, name: str = "emulator") -> None:
        self.source, self.scenario, self._start = SourceInfo(name), scenario, start
        self.fabric = build_fabric(scenario.fabric)
        ports = len(self.fabric.wiring)
        placing, physics, self._random = np.random.default_rng(seed).spawn(3)
        self._workload = EmulatedWorkload(self.fabric, scenario.job, start)
        self._faults = list(map(Placer(self.fabric, self._workload, placing).place, scenario.fault))
        self._physics = LinkPhysics(self.fabric.wiring, physics)
        self._ports, self.cabling = self._as_cabled()
        self._waits = _USUAL_STALL * self._random.lognormal(0, 0.5, ports)
        self._elapsed = -scenario.interval
        self.jobs = self._workload.jobs
        # Counters start above zero, as on a real fabric. Old errors must not raise alerts.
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
        bits = GBPS * 1e9 * now.width * seconds_up
        signal = self._physics.advance(now, bits)
        for fault in self._faults:
            started = fault.spec.start <= elapsed and fault.first_uncorrected is None
            if started and fault.spec.kind in _RAMPS and signal.ber_failures[fault.ports].any():
                fault.first_uncorrected = elapsed
        counters = self._count(now, self._increments(now, signal, bits, seconds_up))
        gauges = _gauges(now, signal, self.fabric.lanes)
        return Batch(self.source, self._ports, time, counters, gauges, self.cabling)

    def truth(self) -> list[dict[str, Any]]:
        """List the ground truth of every fault that has begun."""
        begun = (fault for fault in self._faults if fault.spec.start <= self._elapsed)
        return [fault.truth(self._ports, self._start, self._elapsed) for fault in begun]

    def _as_cabled(self) -> tuple[tuple[Port, ...], Topology]:
        """Return the ports and cabling, with the two cables of each miswired fault swapped."""
        ports, plan = list(self.fabric.wiring.ports), self.fabric.topology
        for fault in self._faults:
            if fault.spec.kind == "miswired":
                one, other = fault.ports.tolist()
                ports[one], ports[other] = ports[other], ports[one]
        links = (link._replace(a=ports[2 * index]) for index, link in enumerate(plan.links))
        return tuple(ports), Topology(plan.nodes, tuple(links))

    def _increments(
        self, now: Conditions, signal: Signal, bits: Doubles, seconds_up: Doubles
    ) -> dict[str, Any]:
        noise = 1 + 0.03 * self._random.standard_normal(len(bits))
        load = self._workload.load(now) * noise
        stall = np.minimum(now.stall + self._waits * load * noise**8, 1)
        load = np.where(np.isnan(now.forced_load), load * (1 - now.stall), now.forced_load)
        sent = np.minimum(load.clip(0) * GBPS * 1e9 * seconds_up, bits) / 8
        received = sent[self.fabric.wiring.far]
        waiting: dict[str, Any] = {"tx_wait_ticks": stall * seconds_up / self.scenario.wait_tick}
        if self.fabric.ethernet:
            waiting = {
                "tx_stall_seconds": stall * seconds_up / _MICROSECOND,
                "ecn_marks": sent / _PACKET_BYTES * np.maximum(load - 0.9, 0),
                **dict(zip(FEC_BINS, self._physics.histogram(now, signal, bits), strict=True)),
            }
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
            "tx_pause_seconds": now.pause_sent * seconds_up / _MICROSECOND,
            **waiting,
        }

    def _count(self, now: Conditions, increments: dict[str, Any]) -> dict[str, Counter]:
        counters = {}
        for name, increment in increments.items():
            bits = 64 if self.fabric.ethernet else _NARROW_BITS.get(name, 64)
            ceiling = (1 << bits) - 1
            total = increment.astype(np.uint64) + self._totals.get(name, np.uint64(0))
            total[now.reset] = 0
            if bits < 64:
                total[now.saturated] = ceiling
            self._totals[name] = total = np.minimum(total, np.uint64(ceiling))
            scale = _MICROSECOND if name.endswith("_seconds") else 1
            counters[name] = Counter(np.where(now.silent, MISSING, total), scale, ceiling)
        return counters


def _gauges(now: Conditions, signal: Signal, lanes: int) -> dict[str, Floats]:
    up = now.down_for == 0
    values = {
        "up": up,
        "enabled": ~now.disabled,
        "speed_gbps": np.where(up, GBPS * now.width, np.nan),
        "lanes": np.where(up, np.maximum(np.round(lanes * now.width), 1), np.nan),
        "temperature_celsius": signal.celsius,
        "tx_power_dbm": np.maximum(signal.tx_dbm - 99 * now.disabled, _DARK_DBM),
        "rx_power_dbm": np.maximum(signal.rx_dbm - 99 * ~up, _DARK_DBM),
        "bias_ma": signal.bias_ma,
    }
    return {
        name: np.where(now.silent, np.nan, each).astype(np.float32) for name, each in values.items()
    }
