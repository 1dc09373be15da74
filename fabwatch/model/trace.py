"""Many ports' samples over time, as columns."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fabwatch.model.batch import MISSING, Counter
from fabwatch.model.topology import Module, Port
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices

_MISSING = int(MISSING)


class ModuleColumn(NamedTuple):
    """The module that each row of a trace reports."""

    place: Indices  # Into `named`, or -1.
    named: tuple[Module, ...]


@dataclass(frozen=True, slots=True)
class Trace:
    """Rows in time order. Every column has one cell per row."""

    ports: tuple[Port, ...]
    time: Doubles
    port: Indices  # Into `ports`.
    counters: Mapping[str, Counter]
    gauges: Mapping[str, Floats]
    modules: ModuleColumn | None
    warnings: Sequence[str]

    def known(self, name: str) -> Bools:
        """Select the rows that hold a value."""
        if name in self.counters:
            return np.not_equal(self.counters[name].raw, MISSING)
        return ~np.isnan(self.gauges[name])

    def names(self) -> list[str]:
        """List the values that any row holds, checking the first row first since that is quick."""
        first = {name: x.raw.item(0) != _MISSING for name, x in self.counters.items()}
        first |= {name: not math.isnan(values.item(0)) for name, values in self.gauges.items()}
        return [name for name, holds in first.items() if holds or self.known(name).any()]

    def names_by_rows(self) -> list[tuple[Bools, list[str]]]:
        """Group the values by the set of rows that hold them."""
        groups: dict[bytes, tuple[Bools, list[str]]] = {}
        for name in self.names():
            known = self.known(name)
            groups.setdefault(np.packbits(known).tobytes(), (known, []))[1].append(name)
        return list(groups.values())

    def rows(self, which: slice | Indices | Bools) -> "Trace":
        return Trace(
            self.ports,
            self.time[which],
            self.port[which],
            {name: Counter(x.raw[which], x.scale, x.ceiling) for name, x in self.counters.items()},
            {name: values[which] for name, values in self.gauges.items()},
            self.modules and ModuleColumn(self.modules.place[which], self.modules.named),
            self.warnings,
        )

    def before(self, time: float) -> "Trace":
        return self if self.time[-1] < time else self.rows(slice(self.time.searchsorted(time)))

    def since(self, time: float) -> "Trace":
        return (
            self if self.time[0] >= time else self.rows(slice(self.time.searchsorted(time), None))
        )

    def in_time_order(self) -> "Trace":
        if (self.time[1:] >= self.time[:-1]).all():
            return self
        return self.rows(np.argsort(self.time, kind="stable"))


def joined(parts: Sequence[Trace]) -> Trace:
    """Join the parts of one trace. Rows with the same time keep their order."""
    if len(parts) == 1:
        return parts[0]

    def column(pieces: Iterable[Any], unknown: Any) -> Any:
        pairs = zip(parts, pieces, strict=True)
        return np.concatenate([np.full(len(a.time), unknown) if b is None else b for a, b in pairs])

    counters = {name: counter for part in parts for name, counter in part.counters.items()}
    for name, counter in counters.items():
        raw = (part.counters[name].raw if name in part.counters else None for part in parts)
        counters[name] = replace(counter, raw=column(raw, MISSING))
    gauges = {
        name: column((part.gauges.get(name) for part in parts), np.float32(np.nan))
        for name in {name: None for part in parts for name in part.gauges}
    }
    modules = next((part.modules for part in parts if part.modules), None)
    if modules:
        places = (part.modules and part.modules.place for part in parts)
        modules = ModuleColumn(column(places, -1), modules.named)
    time, port = np.concatenate([x.time for x in parts]), np.concatenate([x.port for x in parts])
    return Trace(parts[0].ports, time, port, counters, gauges, modules, ()).in_time_order()


class ModuleLog:
    """Tracks each port's module through a trace. An empty cell keeps the previous value."""

    def __init__(self, ports: int) -> None:
        self._last = np.full(ports, -1, np.intp)
        self._known: dict[int, Module] = {}

    def changes(self, port: Indices, modules: ModuleColumn) -> dict[int, Module]:
        """Apply the rows of one sweep, and return the modules that changed, by port."""
        is_new = (modules.place != self._last[port]) & (modules.place >= 0)
        self._last[port[is_new]] = modules.place[is_new]
        reported: dict[int, Module] = {}
        for at, place in zip(port[is_new].tolist(), modules.place[is_new].tolist(), strict=True):
            reported[at] = _overlay(modules.named[place], reported.get(at, Module()))
        merged = {at: _overlay(new, self._known.get(at, Module())) for at, new in reported.items()}
        changed = {at: x for at, x in merged.items() if x != self._known.get(at, Module())}
        self._known |= changed
        return changed


def _overlay(new: Module, old: Module) -> Module:
    if new.serial and old.serial and new.serial != old.serial:
        return new  # The module was replaced, so the old fields no longer apply.
    return Module(new.vendor or old.vendor, new.part or old.part, new.serial or old.serial)
