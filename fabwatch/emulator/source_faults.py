"""Spoils a source's readings as real sources do, and reports the ground truth."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fabwatch.emulator import source_specs as specs
from fabwatch.model.batch import MISSING, Batch
from fabwatch.model.topology import Port
from fabwatch.util.arrays import Counts, Indices
from fabwatch.util.errors import InputError
from fabwatch.util.units import iso_time

_SENTINELS = {"false_heat": ("temperature_celsius", 255.0), "false_dark": ("rx_power_dbm", -40.0)}
_HIGH_WORD = np.uint64(1 << 32)
_SECOND_AGENT_LEADS = 1.0  # Seconds.
_MAX_BASE = 40  # The second agent's totals are up to this much higher.


class SourceFault:
    """One fault of one source. Its times are in seconds from the start of the run."""

    def __init__(
        self, spec: specs.AnySourceFault, ports: tuple[Port, ...], random: np.random.Generator
    ) -> None:
        self.spec, self._random = spec, random
        self._rows = _choose_rows(spec, ports, random)
        self._ports = tuple(ports[row] for row in self._rows)
        self._start, self._spoilt = spec.start, 0  # Of the current or next episode.
        self._first, self._last, self._readings = math.nan, math.nan, 0
        self._old: Batch | None = None
        self._base = np.uint64(random.integers(2, _MAX_BASE))

    def apply(self, batch: Batch, elapsed: float) -> list[Batch]:
        """Return the reading as this fault leaves it, and then any extra one that it adds."""
        spec = self.spec
        if self._spoilt >= spec.samples and elapsed >= self._start + spec.duration:
            wait = spec.every * self._random.uniform(0.5, 1.5) if spec.every else math.inf
            self._start, self._spoilt, self._old = elapsed + wait, 0, None
        if elapsed < self._start:
            if isinstance(spec, specs.OldReading) and self._start < math.inf:
                age = spec.age if spec.kind == "old_reading" else 0
                if self._old is None or elapsed <= self._start - age:
                    self._old = batch
            return [batch]
        self._spoilt, self._readings = self._spoilt + 1, self._readings + 1
        self._first, self._last = min(elapsed, self._first), elapsed
        if isinstance(spec, specs.TwoAgents):
            return [batch, self._second_agent(batch)]
        return [self._spoil(batch)]

    def truth(self, source: str, origin: float) -> list[dict[str, Any]]:
        """Return its ground truth, or nothing if it has not spoilt a reading yet."""
        if not self._readings:
            return []
        spec = self.spec
        return [
            {
                "kind": spec.kind,
                "source": source,
                "start": iso_time(origin + self._first),
                "end": iso_time(origin + self._last),
                "readings": self._readings,
                "ports": [] if spec.scope == "all" else [x.to_json() for x in self._ports],
                "settings": spec.model_dump(exclude={"kind", "source", "start", "node", "port"}),
            }
        ]

    def _spoil(self, batch: Batch) -> Batch:
        spec, rows = self.spec, self._rows
        match spec:
            case specs.OldReading():
                if spec.kind == "torn_sweep":
                    rows = rows[self._random.integers(len(rows)) :]
                return with_rows_from(batch, self._old or batch, rows)
            case specs.Zeros():
                return _change_counters(batch, rows, None, np.zeros_like)
            case specs.AllOnes():
                ones = np.uint64(2**spec.bits - 1)
                return _change_counters(batch, rows, spec.counter, lambda x: np.full_like(x, ones))
            case specs.TooHigh():
                return _change_counters(batch, rows, spec.counter, lambda x: x + np.uint64(spec.by))
            case specs.TornValue():
                return _change_counters(batch, rows, spec.counter, self._tear)
            case specs.WrongClock():
                time = np.full(len(batch.ports), batch.time)
                time[rows] += spec.seconds
                return replace(batch, time=time)
        name, sentinel = _SENTINELS[spec.kind]
        if name not in batch.gauges:
            return batch
        values = batch.gauges[name].copy()
        values[rows] = np.where(np.isnan(values[rows]), np.nan, sentinel)
        return replace(batch, gauges={**batch.gauges, name: values})

    def _tear(self, raw: Counts) -> Counts:
        """Misread by one carry, as when the low word wraps between the reads of the two words."""
        is_low = (raw >= _HIGH_WORD) & (self._random.random(len(raw)) < 0.5)
        return np.where(is_low, raw - _HIGH_WORD, raw + _HIGH_WORD)

    def _second_agent(self, batch: Batch) -> Batch:
        """Read the same ports again, as an agent whose totals began at another time."""
        rows = self._rows
        time = np.broadcast_to(batch.time, len(batch.ports))[rows] - _SECOND_AGENT_LEADS
        counters = {name: replace(x, raw=x.raw[rows]) for name, x in batch.counters.items()}
        gauges = {name: values[rows] for name, values in batch.gauges.items()}
        second = Batch(batch.source, self._ports, time, counters, gauges)
        return _change_counters(second, np.arange(len(rows)), None, lambda x: x + self._base)


def with_rows_from(batch: Batch, other: Batch, rows: Indices) -> Batch:
    """Return a batch with the values of `other` in some rows, and its own timestamps."""

    def mixed(own: Any, others: Any) -> Any:
        values = own.copy()
        values[rows] = others[rows]
        return values

    counters = {
        name: replace(own, raw=mixed(own.raw, other.counters[name].raw))
        for name, own in batch.counters.items()
    }
    gauges = {name: mixed(own, other.gauges[name]) for name, own in batch.gauges.items()}
    return replace(batch, counters=counters, gauges=gauges)


def _change_counters(
    batch: Batch, rows: Indices, only: str | None, change: Callable[[Counts], Counts]
) -> Batch:
    counters = dict(batch.counters)
    for name, counter in batch.counters.items():
        if only in (None, name):
            raw, known = counter.raw.copy(), rows[counter.raw[rows] != MISSING]
            raw[known] = change(raw[known])
            counters[name] = replace(counter, raw=raw)
    return replace(batch, counters=counters)


def _choose_rows(
    spec: specs.AnySourceFault, ports: tuple[Port, ...], random: np.random.Generator
) -> Indices:
    if spec.scope == "all" and spec.node is None:
        return np.arange(len(ports))
    node = spec.node or ports[random.integers(len(ports))].node
    rows = [
        row
        for row, port in enumerate(ports)
        if port.node == node and (spec.port is None or port.port == str(spec.port))
    ]
    if not rows:
        name = node if spec.port is None else f"{node}:{spec.port}"
        raise InputError(f"the {spec.kind} fault names {name}, which its source does not read")
    return np.array([random.choice(rows)] if spec.scope == "port" else rows, np.intp)
