"""Combines the values of an XDR port's planes into those of the port."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabwatch.formats.infiniband.ibnetdiscover import Discovery, End
from fabwatch.formats.infiniband.planes import PLANES, find_planes
from fabwatch.model.batch import MISSING, Batch, Counter
from fabwatch.model.catalogue import split_lane
from fabwatch.model.topology import NO_DETAILS, Details, Port
from fabwatch.util.arrays import Bools, Counts, Floats, Indices
from fabwatch.util.units import list_some, plural

_NAN = np.float32(np.nan)
_BY_LANE = ("corrected_bits", "link_downs")


class PlaneLayout:
    """Which rows belong to which port, for a source that has a row for each plane."""

    def __init__(self, found: Discovery, ports: Mapping[End, Port]) -> None:
        planes = {end: x for end, x in find_planes(found, ports).items() if end in ports}
        self.ports, self.port_of = tuple(ports.values()), np.arange(len(ports))
        places = {port: at for at, port in enumerate(dict.fromkeys(self.ports if planes else ()))}
        if planes:
            self.ports, self.port_of = tuple(places), np.array([places[x] for x in self.ports])
        self.first_rows = np.unique(self.port_of, return_index=True)[1]
        # The rest is about the ports that have planes.
        self.index = {x: at for at, x in enumerate(dict.fromkeys(ports[end] for end in planes))}
        self.places = np.array([places[port] for port in self.index], np.intp)
        self.rows = np.full((len(self.index), PLANES), -1, np.intp)
        self.expected = np.ones(len(self.index), np.intp)
        self.far = np.full(len(self.index), -1, np.intp)
        self._crossed: dict[frozenset[End], str] = {}
        for row, (end, port) in enumerate(ports.items() if planes else ()):
            if plane := planes.get(end):
                at = self.index[port]
                self.rows[at, plane.slot], self.expected[at] = row, plane.of
                if (cable := found.cables.get(end)) and plane.is_crossed:
                    text = f"plane {plane.slot + 1} of {port} leads to {ports[cable.far]}"
                    self._crossed.setdefault(frozenset((end, cable.far)), text)
                elif cable:
                    self.far[at] = self.index.get(ports[cable.far], -1)

    def crossed_warnings(self) -> list[str]:
        warning = (
            f"XDR planes are miswired: {list_some(sorted(self._crossed.values()))}. Recable them to"
            " follow their ports' other planes; until then, faults on those links may be missing"
        )
        return [warning] if self._crossed else []

    def warnings(self, known: Bools | None = None) -> list[str]:
        """List the warnings, and the ports that lack a `known` row for a plane at both ends."""
        seen = np.count_nonzero(self.rows >= 0 if known is None else self.by_plane(known), axis=1)
        is_partial = seen < self.expected
        count = int(np.count_nonzero((seen > 0) & is_partial & _take(is_partial, self.far, True)))
        warning = (
            f"some planes of {plural(count, 'XDR port')} are not seen, so their speed is unknown"
            " and faults may be missing; a switch chip may be dead"
        )
        return self.crossed_warnings() + [warning] * bool(count)

    def by_plane(self, rows: Bools) -> Bools:
        return _take(rows, self.rows, False)

    def whole_planes(self, rows: Bools) -> Bools:
        """Select every port's row for the planes that the selected rows are on."""
        on_planes = self.rows[:, self.by_plane(rows).any(axis=0)]
        return np.isin(np.arange(len(rows)), on_planes)

    def whole_ports(self, rows: Bools) -> Bools:
        """Add the other planes of the selected rows."""
        ports = np.zeros(len(self.ports), np.bool_)
        ports[self.port_of[rows]] = True
        return ports[self.port_of]


class _Held(NamedTuple):
    raw: Counts  # Each plane's last value.
    was_read: Bools  # Whether each plane had a value in the last batch.
    offset: NDArray[np.int64]  # What the planes that appeared late had counted before.


class PlaneCombiner:
    """Combines successive batches. A port's counter does not jump when a plane comes or goes."""

    def __init__(self) -> None:
        self._layout: PlaneLayout | None = None
        self._held: dict[str, _Held] = {}

    def combine(self, layout: PlaneLayout, batch: Batch) -> Batch:
        if not layout.index:
            return batch
        if layout is not self._layout:
            self._adopt(layout)
        counters = {name: self._counter(layout, name, x) for name, x in batch.counters.items()}
        for name in (x for x in _BY_LANE if x in batch.counters):
            counters |= _lanes(layout, name, batch.counters[name], counters)
        by_plane = {name: _take(x, layout.rows, _NAN) for name, x in batch.gauges.items()}
        gauges = {name: x[layout.first_rows] for name, x in batch.gauges.items()}
        for name, values in _gauges(layout, by_plane).items():
            gauges.setdefault(name, np.full(len(layout.ports), _NAN))[layout.places] = values
        time = batch.time
        if isinstance(time, np.ndarray):
            time = np.zeros(len(layout.ports))
            np.maximum.at(time, layout.port_of, batch.time)
        details: dict[int, Details] = {}
        for row, each in batch.details.items():
            at = layout.port_of.item(row)
            details[at] = details.get(at, NO_DETAILS).over(each)
        return replace(
            batch, ports=layout.ports, time=time, counters=counters, gauges=gauges, details=details
        )

    def _adopt(self, layout: PlaneLayout) -> None:
        old = {x.identity: at for x, at in self._layout.index.items()} if self._layout else {}
        rows = np.array([old.get(port.identity, -1) for port in layout.index], np.intp)
        self._layout = layout
        self._held = {
            name: _Held(*(_take(x, rows, blank) for x, blank in zip(held, (MISSING, 0, 0))))  # noqa: B905
            for name, held in self._held.items()
        }

    def _counter(self, layout: PlaneLayout, name: str, counter: Counter) -> Counter:
        ceilings = np.broadcast_to(np.asarray(counter.ceiling, np.uint64), counter.raw.shape)
        raw, ceiling = (_take(x, layout.rows, MISSING) for x in (counter.raw, ceilings))
        is_read = raw != MISSING
        old = self._held.get(name) or _Held(raw, is_read, np.zeros(len(raw), np.int64))
        held, was_known = np.where(is_read, raw, old.raw), old.raw != MISSING
        total = _total(name, held, layout.expected)
        late = total - _total(name, np.where(was_known, held, MISSING), layout.expected)
        goes_on = was_known.any(axis=1) & ~(was_known & (held < old.raw)).any(axis=1)
        offset = (old.offset + late) * goes_on
        self._held[name] = _Held(held, is_read, offset)
        # One lost reading makes the port's unknown. A plane that stays away keeps its last value.
        is_known = is_read.any(axis=1) & ~(old.was_read & ~is_read).any(axis=1)
        is_known &= split_lane(name)[1] is None
        value = np.where(is_known, np.maximum(total - offset, 0).astype(np.uint64), MISSING)
        is_full = (is_read & (raw == ceiling)).any(axis=1)
        result, limits = counter.raw[layout.first_rows], ceilings[layout.first_rows]
        result[layout.places], limits[layout.places] = value, np.where(is_full, value, MISSING)
        return Counter(result, counter.scale, limits)


def _take(values: NDArray[Any], rows: Indices, blank: object) -> NDArray[Any]:
    """Select rows, where -1 gives `blank`."""
    return np.concatenate([values, np.full((1, *values.shape[1:]), blank, values.dtype)])[rows]


def _total(name: str, planes: Counts, expected: Indices) -> NDArray[np.int64]:
    known = planes != MISSING
    total = np.where(known, planes, np.uint64(0)).sum(axis=1)
    if name == "link_downs":  # Every plane counts a pulled cable, which is one down.
        total = np.where(known, planes, np.uint64(0)).max(axis=1)
    elif name == "tx_wait_ticks":  # The planes wait at the same time.
        total //= expected.astype(np.uint64)
    return np.asarray(total.view(np.int64))


def _lanes(
    layout: PlaneLayout, value: str, counter: Counter, combined: Mapping[str, Counter]
) -> dict[str, Counter]:
    """Give each plane's count as a lane's too, so that the other three do not hide it."""
    lanes = {}
    for slot in range(PLANES):
        name, rows = f"{value}_lane{slot}", layout.rows[:, slot]
        raw = combined[name].raw if name in combined else np.full(len(layout.ports), MISSING)
        usable = np.where(counter.raw == counter.ceiling, MISSING, counter.raw)
        raw[layout.places] = _take(usable, rows, MISSING)
        lanes[name] = Counter(raw)
    return lanes


def _gauges(layout: PlaneLayout, planes: Mapping[str, Floats]) -> dict[str, Floats]:
    """Add up the planes' rates, and otherwise take the highest value: for a BER, the worst."""
    gauges = {name: np.fmax.reduce(values, axis=1) for name, values in planes.items()}
    if (up := planes.get("up")) is None:
        return gauges
    # A plane that is down cannot be reached to be asked, but its far end can.
    up = np.where(np.isnan(up) & (_take(up, layout.far, _NAN) == 0), 0, up)
    is_whole = np.count_nonzero(~np.isnan(up), axis=1) >= layout.expected
    is_up = (up == 1).any(axis=1)
    gauges["up"] = np.where(is_up, 1, np.where(is_whole, 0, _NAN))
    carries = up == 1
    if "active" in planes:  # While the whole port waits for a subnet manager, no plane is missing.
        carries &= (planes["active"] != 0) | (gauges["active"] == 0)[:, None]
    if "speed_gbps" in planes:
        fastest = np.fmax(gauges["speed_gbps"], gauges.get("max_speed_gbps", _NAN))
        gauges["max_speed_gbps"] = fastest * layout.expected
    for name in planes.keys() & {"lanes", "speed_gbps"}:
        total = np.where(carries, planes[name], 0).sum(axis=1)
        gauges[name] = np.where(is_whole & is_up, total, _NAN)
    return gauges
