"""Turns the emulator's true readings into what real sources would give."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.source_faults import SourceFault, with_rows_from
from fabwatch.emulator.source_specs import AnySourceFault, SourceSpec
from fabwatch.model.batch import MISSING, Batch, Counter, SourceInfo
from fabwatch.model.topology import Details
from fabwatch.util.arrays import Counts, Floats
from fabwatch.util.errors import InputError

_STREAM = 1  # Keeps these random numbers apart from the emulator's.
_MAX_SWEEP = 0.9  # Of the time since the emulator was last read.
_SLACK = 1e-3  # Seconds. A refresh that is this nearly due is due.
# Each ratio that a source derives, from the emulator's counts of errors and of bits.
_RATIOS = {
    "raw_ber": ("corrected_bits", "rx_bits"),
    "effective_ber": ("uncorrected_codewords", "rx_bits"),
}


class EmulatedSources:
    """The scenario's sources. If it has none, the emulator's true batch is passed on."""

    def __init__(self, emulator: Emulator, seed: int, start: float) -> None:
        self._emulator, self._start, scenario = emulator, start, emulator.scenario
        self._random = np.random.default_rng([seed, _STREAM])
        self._sampled_at = start
        specs = scenario.source or ((SourceSpec(),) if scenario.source_fault else ())
        types = [spec.type for spec in specs]
        if len(set(types)) < len(types):
            raise InputError("the scenario lists one type of source twice")
        self.sources = [EmulatedSource(x, emulator, self._random.spawn(1)[0]) for x in specs]
        for fault in scenario.source_fault:
            if (name := fault.source or types[0]) not in types:
                raise InputError(f"the {fault.kind} fault names {name!r}, which is not a source")
            self.sources[types.index(name)].add_fault(fault)
        if scenario.source:
            names = {x for each in self.sources for x in (*each.type.counters, *each.type.gauges)}
            emulator.wanted = names | {x for name in names for x in _RATIOS.get(name, ())}

    def read(self, time: float) -> list[Batch]:
        """Advance to `time`, and return what every source gives."""
        if not self.sources:
            return [self._emulator.sample(time)]
        elapsed = time - self._start
        if due := [source for source in self.sources if source.is_due(elapsed)]:
            sweep = max(source.spec.sweep for source in due)
            sweep = min(sweep, _MAX_SWEEP * (time - self._sampled_at))
            early = None
            if sweep > 0:
                early = self._emulator.sample(time - sweep * self._random.uniform(0.5, 1))
            true, self._sampled_at = self._emulator.sample(time), time
            for source in due:
                source.refresh(true, early, elapsed)
        return [batch for source in self.sources for batch in source.latest(time)]

    def truth(self) -> list[dict[str, Any]]:
        """List the ground truth of every fault of a source that has spoilt a reading."""
        return [
            truth
            for source in self.sources
            for fault in source.faults
            for truth in fault.truth(source.spec.type, self._start)
        ]


class EmulatedSource:
    """One source: its own ports, values and widths, as of its last refresh."""

    def __init__(self, spec: SourceSpec, emulator: Emulator, random: np.random.Generator) -> None:
        self.spec, self.type, self._random = spec, spec.resolved, random
        self.info = SourceInfo(spec.type, self.type.rank)
        wiring = emulator.fabric.wiring
        sees = {"all": wiring.current, "hosts": wiring.on_host, "switches": ~wiring.on_host}
        self.rows = np.flatnonzero(sees[self.type.ends])
        self._selection = slice(None) if self.type.ends == "all" else self.rows
        ports = [port for link in emulator.cabling.links for port in link[:2]]
        self.ports = tuple(ports[row] for row in self.rows)
        is_early = random.random(len(wiring.nodes)) < 0.5
        self._early_rows = np.flatnonzero(is_early[wiring.node_of[self.rows]])
        self.faults: list[SourceFault] = []
        self._refreshed, self._refreshed_at = -math.inf, -math.inf
        self._batches: list[Batch] = []
        self._totals: dict[str, Counts] = {}  # As of the last refresh, for the ratios.
        self._true_details: Mapping[int, Details] | None = None
        self._details: Mapping[int, Details] = {}

    def add_fault(self, spec: AnySourceFault) -> None:
        self.faults.append(SourceFault(spec, self.ports, self._random.spawn(1)[0]))

    def is_due(self, elapsed: float) -> bool:
        return elapsed + _SLACK >= self._refreshed + self.type.refresh

    def refresh(self, true: Batch, early: Batch | None, elapsed: float) -> None:
        """Take new values. `early` is the truth as it was when the sweep began."""
        period = self.type.refresh
        self._refreshed = (elapsed + _SLACK) // period * period if period else elapsed
        self._refreshed_at = float(np.max(true.time))
        batch = self._select(true)
        if early and self.spec.sweep:
            batch = with_rows_from(batch, self._select(early), self._early_rows)
        batch = self._as_reported(batch)
        extra: list[Batch] = []
        for fault in self.faults:
            batch, *more = fault.apply(batch, elapsed)
            extra += more
        self._batches = [*extra, batch]

    def latest(self, time: float) -> list[Batch]:
        if not self.spec.stale or time == self._refreshed_at:
            return self._batches
        return [replace(x, time=x.time + (time - self._refreshed_at)) for x in self._batches]

    def _select(self, true: Batch) -> Batch:
        rows = self._selection
        counters = {name: replace(x, raw=x.raw[rows]) for name, x in true.counters.items()}
        gauges = {name: values[rows] for name, values in true.gauges.items()}
        topology = true.topology if self.type.sees_cabling else None
        if self.type.sees_modules and true.details is not self._true_details:
            self._true_details = known = true.details
            self._details = {n: known[x] for n, x in enumerate(self.rows.tolist()) if x in known}
        return Batch(self.info, self.ports, true.time, counters, gauges, topology, self._details)

    def _as_reported(self, true: Batch) -> Batch:
        """Keep the values that this source has, at its own widths."""
        counters, gauges = {}, {}
        for name, bits in self.type.counters.items():
            if counter := true.counters.get(name):
                counters[name] = _narrowed(counter, bits)
        for name in self.type.gauges:
            values = true.gauges[name] if name in true.gauges else self._derived_gauge(name, true)
            if values is not None:
                gauges[name] = values
        self._totals = {name: counter.raw for name, counter in true.counters.items()}
        return replace(true, counters=counters, gauges=gauges)

    def _derived_gauge(self, name: str, true: Batch) -> Floats | None:
        if self.spec.type == "emulator":
            return None
        if name == "active" and "tx_wait_ticks" in true.counters:  # Only InfiniBand has either.
            return np.where(true.gauges["up"] == 1, np.float32(1), np.float32(np.nan))
        if name not in _RATIOS:
            return None
        errors, bits = (self._increase(each, true) for each in _RATIOS[name])
        return (errors / np.where(bits > 0, bits, np.nan)).astype(np.float32)

    def _increase(self, name: str, true: Batch) -> Floats:
        raw = true.counters[name].raw
        last = self._totals.get(name, raw)
        return np.where((raw != MISSING) & (raw >= last), raw - last, np.nan).astype(np.float32)


def _narrowed(counter: Counter, bits: int) -> Counter:
    if bits == 64:
        return counter
    ceiling, raw = np.uint64(2**bits - 1), counter.raw
    raw = np.where(raw == MISSING, MISSING, np.minimum(raw, ceiling))
    return Counter(raw, counter.scale, int(ceiling))
