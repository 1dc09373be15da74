"""Runs a scenario on a virtual clock, and reads out counters as real devices keep them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fabwatch.emulator.circuits import CircuitSchedule
from fabwatch.emulator.counters import DeviceCounters, Increments
from fabwatch.emulator.fabric import GBPS, Conditions, EmulatedFabric
from fabwatch.emulator.link_physics import LinkPhysics, Signal
from fabwatch.emulator.modules import module_details
from fabwatch.emulator.packets import Packets
from fabwatch.emulator.placing import Placer
from fabwatch.emulator.scenario import Scenario
from fabwatch.emulator.shapes import build_fabric
from fabwatch.emulator.truth import GroundTruth
from fabwatch.emulator.workload import EmulatedWorkload
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.catalogue import FEC_BINS
from fabwatch.model.topology import Link, Port, Topology
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Doubles, Floats

_DARK_DBM = -40.0
_RAMPS = ("ber_drift", "optics")


class Emulator:
    def __init__(self, scenario: Scenario, seed: int, start: float, name: str = "emulator") -> None:
        self.source, self.scenario, self._start = SourceInfo(name), scenario, start
        self.fabric = fabric = _as_planned(build_fabric(scenario.fabric), scenario)
        # A caller that narrows counters itself names those that it reads, before the first
        # sample. It then gets only those, 64 bits wide.
        self.wanted: Collection[str] | None = None
        placing, _, packets, jobs, counters = np.random.default_rng(seed).spawn(5)
        self._workload = EmulatedWorkload(fabric, scenario, start, jobs)
        placer = Placer(fabric, self._workload, scenario.pfc, placing)
        self._faults = list(map(placer.place, scenario.fault))
        self._physics = link_physics(fabric.wiring, seed)
        self._packets = Packets(fabric, scenario, self._workload, packets)
        self._counters = DeviceCounters(fabric, counters)
        self._elapsed = -scenario.interval
        self._ports, self.cabling = self._as_cabled()
        self.circuits = CircuitSchedule(self._faults, start)
        self._seen = self._discovered()
        self._details = module_details(fabric)
        self._was_down = np.zeros(len(self._ports), np.bool_)
        self.jobs = self._workload.jobs
        # The ports that an actuator has disabled. It replaces the set, which `sample` only reads.
        self.isolated: frozenset[Port] = frozenset()
        self._isolated_since: dict[Port, float] = {}
        self.shut_down: frozenset[Port] = frozenset()  # By a `shutdown` event, at the last sample.

    def sample(self, time: float) -> Batch:
        """Advance to `time`, and read every port that answers. The arrays must not be changed."""
        elapsed = max(time - self._start, self._elapsed + 1e-3)
        now = Conditions(len(self.fabric.wiring), self._elapsed, elapsed)
        self._elapsed = elapsed
        ports = self._names(elapsed)
        disabled = self._isolate(now, ports)
        for fault in self._faults:
            fault.apply(now)
        now.merge_outages()
        self.shut_down = frozenset(ports[row] for row in np.flatnonzero(now.disabled).tolist())
        now.disabled[disabled] = True
        now.downs[now.isolated & ~self._was_down] = 1
        for swapped in self.circuits.swaps(now.after, now.by):
            self._counters.swap(swapped)
            self._seen = self._discovered()
        bits = GBPS * 1e9 * now.width * now.seconds_up
        signal = self._physics.advance(now, bits)
        for fault in self._faults:
            started = fault.spec.start <= elapsed and fault.first_uncorrected is None
            if started and fault.spec.kind in _RAMPS and signal.ber_failures[fault.ports].any():
                fault.first_uncorrected = elapsed
        names = self._counters.names(self.wanted)
        increments = self._increments(now, signal, bits, FEC_BINS[1] in names)
        wide = self.scenario.wide_counters or self.wanted is not None
        counters = self._counters.advance(now, increments, names, wide)
        gauges = _gauges(now, signal, self.fabric.lanes)
        if self.circuits.swaps(-math.inf, elapsed):
            places = np.argsort(self.circuits.rows(len(self._ports), elapsed))
            counters = {name: replace(x, raw=x.raw[places]) for name, x in counters.items()}
            gauges = {name: values[places] for name, values in gauges.items()}
        return Batch(self.source, self._ports, time, counters, gauges, self._seen, self._details)

    def truth(self) -> list[dict[str, Any]]:
        """List the ground truth of every fault that has begun."""
        begun = (fault for fault in self._faults if fault.spec.start <= self._elapsed)
        truths = (
            (GroundTruth(self._workload, self._names(x.spec.start), self._start), x) for x in begun
        )
        return [truth.describe(fault, self._elapsed) for truth, fault in truths]

    def _isolate(self, now: Conditions, ports: Sequence[Port]) -> list[int]:
        """Take the isolated links down, from the last sample on. Return their disabled ends."""
        since = {port: self._isolated_since.get(port, now.after) for port in self.isolated}
        self._isolated_since, rows = since, list(map(ports.index, since))
        for row, start in zip(rows, since.values(), strict=True):
            now.isolated[[row, row ^ 1]] = True
            now.outage(np.array([row]), start, math.inf)
        return rows

    def _names(self, elapsed: float) -> Sequence[Port]:
        """Return the port that is at each end of each link, at a time."""
        if not self.circuits.swaps(-math.inf, elapsed):
            return self._ports
        return [self._ports[row] for row in self.circuits.rows(len(self._ports), elapsed)]

    def _discovered(self) -> Topology:
        """Return the cabling as LLDP shows it, which does not see a circuit switch."""
        if not self.cabling.circuit_ports:
            return self.cabling
        names = self._names(self._elapsed)
        return Topology(self.cabling.nodes, tuple(map(Link, names[::2], names[1::2])))

    def _as_cabled(self) -> tuple[tuple[Port, ...], Topology]:
        """Return the ports and cabling, with the two cables of each miswired fault swapped."""
        ports, plan = list(self.fabric.wiring.ports), self.fabric.topology
        for fault in self._faults:
            if fault.spec.kind == "miswired":
                one, other = fault.ports.tolist()
                ports[one], ports[other] = ports[other], ports[one]
        links = (link._replace(a=ports[2 * index]) for index, link in enumerate(plan.links))
        return tuple(ports), replace(plan, links=tuple(links))

    def _increments(
        self, now: Conditions, signal: Signal, bits: Doubles, histogram: bool
    ) -> Increments:
        background = self._counters.background(now.seconds)
        counted = self._packets.count(now, signal.symbol_errors, background)
        counted.columns |= {
            "uncorrected_codewords": signal.uncorrected_codewords,
            "corrected_codewords": signal.corrected_codewords,
            "corrected_bits": signal.corrected_bits,
            "rx_bits": bits,
        }
        failed = np.flatnonzero(signal.uncorrected_codewords)
        counted.add("link_replays", failed ^ 1, signal.uncorrected_codewords[failed])
        for ports, counts in counted.sparse.get("link_replays", ()):
            counted.add("rx_replays", ports ^ 1, counts)
        if histogram:
            bins = self._physics.histogram(now, signal, bits)
            counted.columns |= zip(FEC_BINS, bins, strict=True)
        down = now.down_for > 0
        ports = np.flatnonzero(self._was_down | (now.downs > 0))
        downs = now.downs[ports].astype(np.int64)
        counted.add("link_downs", ports, downs)
        counted.add("link_transitions", ports, 2 * downs + self._was_down[ports] - down[ports])
        self._was_down = down
        return counted


def link_physics(wiring: Wiring, seed: int) -> LinkPhysics:
    """Return the links as an emulator with this seed has them."""
    return LinkPhysics(wiring, np.random.default_rng(seed).spawn(2)[1])


def _as_planned(fabric: EmulatedFabric, scenario: Scenario) -> EmulatedFabric:
    """Remove from the plan what the scenario leaves out."""
    nodes, links = fabric.topology.nodes, fabric.topology.links
    if not scenario.plan_racks:
        nodes = tuple(node._replace(rack=None) for node in nodes)
    if not scenario.plan_speeds:
        links = tuple(link._replace(speed_gbps=None) for link in links)
    return replace(fabric, topology=replace(fabric.topology, nodes=nodes, links=links))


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
    gauges = {name: each.astype(np.float32) for name, each in values.items()}
    silent = np.flatnonzero(now.silent)
    for gauge in gauges.values():
        gauge[silent] = np.nan
    return gauges
