"""Maps series to ports and values. The map is rebuilt only when the series change."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.ib_rates import ACTIVE, DOWN, LANE_GBPS
from fabwatch.formats.prometheus.exposition import SeriesKey
from fabwatch.formats.prometheus.last_change import DownCounter, LastChanges, at_zero_warning
from fabwatch.formats.prometheus.meanings import (
    LAST_CHANGE,
    UPTIME,
    SeriesMapping,
    is_counter,
    meaning_of,
    unread_errors,
    with_status,
)
from fabwatch.formats.prometheus.naming import ALL_LINKS, Cabling, HostNames, own_port
from fabwatch.formats.prometheus.sensors import Sensors
from fabwatch.formats.prometheus.switches import SwitchNames, target_of
from fabwatch.model.batch import MISSING, Batch, Counter, SourceInfo
from fabwatch.model.topology import Node, Port, Role, Topology
from fabwatch.util.arrays import Doubles, Floats
from fabwatch.util.units import list_some

_SPARE_RANKS = 100_000
# DCGM marks a blank with the few numbers from these up: for 32-bit, float and 64-bit fields.
_BLANK_32, _BLANK_FLOAT, _BLANK_64 = 0x7FFFFFF0, 2**47, 9.2e18
_BLANKS = 16
_LINKED = (5, 6)  # LinkUp and LinkErrorRecovery.
_NOMINAL = np.array(sorted({0, *(n * x for n in (1, 2, 4, 8, 12) for x in LANE_GBPS.values())}))
_STATUS_UP, _STATUSES_DOWN = 1, (2, 3, 5, 6, 7)  # The fourth is "unknown".
_MLX5_PLACEHOLDER_GBPS = 40  # Its rate for an Ethernet mode that it does not know.
_UNREAD, _MAX_UNREAD = "unread", 1000
_NANOSECOND = 1e-9
_MAX_GAUGE = 1e30


class ScrapeLayout:
    def __init__(
        self,
        namer: Namer,
        adapters: Mapping[str, str],
        is_excluded: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self._hosts, self._cabling = HostNames(adapters), Cabling(namer)
        self._switches, self.downs = SwitchNames(), DownCounter()
        self._sensors = Sensors((), self._switches, {})
        self._is_excluded = is_excluded
        self._ranks: dict[tuple[str, str, str], int] = {}
        self.ports: tuple[Port, ...] = ()
        self.topology = Topology((), ())
        self._columns: dict[str, ColumnBuilder] = {}
        self._places = self._rows = self._unread_places = np.zeros(0, np.intp)
        self._unread_names = np.zeros(0, object)
        self._unread: set[str] = set()

    def arrange(
        self, series: Sequence[tuple[str, SeriesKey]], switches: Iterable[str] = ()
    ) -> None:
        """Rebuild the map from the series, each paired with its scrape address or SNMP target.

        `switches` are all the SNMP targets, so that no name depends on which answers first.
        """
        self._switches.learn(series, switches)
        self._hosts.learn(series)
        self._cabling.learn(each for _, each in series)
        placed = list(self.placed(series))
        unread = [place for place, _, meaning in placed if meaning.value == _UNREAD]
        self._unread_places = np.array(unread, np.intp)
        self._unread_names = np.array([series[place][1].name for place in unread], object)
        placed = [each for each in placed if each[2].value != _UNREAD]
        ports: dict[tuple[str, str], Port] = {}
        for _, port, _ in placed:
            if port.guid or port[:2] not in ports:
                ports[port[:2]] = port
        rows = {name: row for row, name in enumerate(sorted(ports))}
        members: dict[str, list[tuple[int, int, SeriesMapping]]] = defaultdict(list)
        for place, port, meaning in self._chosen([x for x in placed if x[2].value]):
            members[meaning.value].append((place, rows[port[:2]], meaning))
        self._columns = {value: ColumnBuilder(len(rows), each) for value, each in members.items()}
        self._places = np.array([x[0] for each in members.values() for x in each], np.intp)
        self._rows = np.array([x[1] for each in members.values() for x in each], np.intp)
        self._sensors = Sensors(series, self._switches, rows)

        roles = {
            port.node: Role.SWITCH if meaning.kind == "snmp" else Role.HOST
            for _, port, meaning in placed
            if meaning.kind not in ("fabric", "own")
        }
        nodes = {name: Node(name, roles[name]) for name in sorted(roles)}
        nodes |= {node.name: node for node in self._cabling.topology.nodes}
        links = (x for x in self._cabling.topology.links if self._keeps(x.a) and self._keeps(x.b))
        # The engine looks ports and cabling up again whenever it is given another object.
        if (topology := Topology(tuple(nodes.values()), tuple(links))) != self.topology:
            self.topology = topology
        if (in_order := tuple(ports[name] for name in rows)) != self.ports:
            self.ports = in_order

    def warnings(self) -> Iterator[str]:
        """Say what the exporters give and fabwatch cannot use."""
        if self._unread:
            named = list_some(sorted(self._unread), 12)
            yield f"these series count errors, and are not read: {named}"
        if switches := self.downs.switches_at_zero():
            yield at_zero_warning(switches)
        if planes := sorted(self._hosts.planes):
            yield (
                "left out the planes of XDR ports, since node_exporter does not say whose they"
                f" are: {list_some(planes)}"
            )

    def host(self, instance: str) -> str:
        """Return the name of the host or switch that is scraped at an address."""
        return self._switches.node(instance) or self._hosts.host(instance)

    def batch(self, source: SourceInfo, values: Doubles, times: Doubles) -> Batch:
        """Build a batch from each series' value and sample time, with NaN for no sample."""
        batch, changes = self.snapshot(source, values, times), self.last_changes(values)
        return self.downs.add(batch, changes) if changes else batch

    def last_changes(self, values: Doubles) -> LastChanges | None:
        if not (changed := self._columns.get(LAST_CHANGE)):
            return None
        uptime, unknown = self._columns.get(UPTIME), np.full(len(self.ports), np.nan)
        return LastChanges(changed.totals(values), uptime.totals(values) if uptime else unknown)

    def snapshot(self, source: SourceInfo, values: Doubles, times: Doubles) -> Batch:
        """Build a batch without SNMP's link downs, which only a run of samples can show."""
        if len(self._unread) < _MAX_UNREAD:
            is_counting = _decoded("dcgm", values[self._unread_places]) > 0
            self._unread |= set(self._unread_names[is_counting].tolist())
        counters, gauges = {}, {}
        for name, column in self._columns.items():
            if is_counter(name):
                counters[name] = column.counter(values)
            elif name not in (LAST_CHANGE, UPTIME):
                gauges[name] = column.gauge(values)
        if "enabled" in gauges:  # A disabled interface's carrier cannot be read.
            up = gauges.setdefault("up", np.full(len(self.ports), np.nan, np.float32))
            up[gauges["enabled"] == 0] = 0
        if (active := gauges.get("active")) is not None:
            up = gauges.setdefault("up", np.full(len(self.ports), np.nan, np.float32))
            up[active < 0] = 0
            up[np.isnan(up) & (active > 0)] = 1  # Some drivers have no physical state.
            active[up == 0] = np.nan
        if (speed := gauges.get("speed_gbps")) is not None:
            speed[(speed <= 0) | (gauges.get("up", 1) == 0)] = np.nan
        state = gauges.get("up", np.full(len(self.ports), np.nan, np.float32))
        for name, gauge in self._sensors.gauges(values, state).items():
            gauges[name] = np.fmax(gauge, gauges.get(name, gauge))
        time = np.zeros(len(self.ports))
        np.fmax.at(time, self._rows, times[self._places])
        time[time == 0] = time.max(initial=0)
        return Batch(source, self.ports, time, counters, gauges, self.topology)

    def placed(
        self, series: Sequence[tuple[str, SeriesKey]]
    ) -> Iterator[tuple[int, Port, SeriesMapping]]:
        """Yield the position, port and meaning of each series that is read."""
        ports: dict[object, Port | None] = {}
        for place, (instance, each) in enumerate(series):
            if not (meaning := self._meaning(instance, each)):
                continue
            if meaning.value == UPTIME:
                own = self._switches.ports(target_of(instance, dict(each.labels))).values()
                yield from ((place, port, meaning) for port in own if self._keeps(port))
                continue
            key = instance, each.name if meaning.kind == "nvlink" else meaning.kind, each.labels
            if key not in ports:
                port = self._port(instance, each, meaning)
                is_kept = port and self._keeps(port, dict(each.labels).get("device", ""))
                ports[key] = port if is_kept else None
            if port := ports[key]:
                yield place, port, meaning

    def _meaning(self, instance: str, series: SeriesKey) -> SeriesMapping | None:
        if not (meaning := meaning_of(series.name)):
            kind = unread_errors(series.name)
            return SeriesMapping(kind, _UNREAD) if kind else None
        if meaning.code == "status":
            return with_status(meaning, dict(series.labels))
        if meaning.kind == "rdma" and meaning.value == "speed_gbps":
            return self._hosts.rate(meaning, instance, dict(series.labels).get("device", ""))
        return meaning

    def _port(self, instance: str, series: SeriesKey, meaning: SeriesMapping) -> Port | None:
        labels = dict(series.labels)
        if meaning.kind == "own":
            return own_port(labels)
        if meaning.kind == "fabric":
            return self._cabling.port(labels)
        if meaning.kind == "snmp":
            return self._switches.port(instance, labels)
        return self._hosts.port(meaning.kind, instance, series.name, labels)

    def _keeps(self, port: Port, device: str = "") -> bool:
        devices = {port.port, port.port.partition("/")[0], device or port.port}
        names = (port.node, *devices, *(f"{port.node}:{each}" for each in devices))
        return not any(map(self._is_excluded, names))

    def _chosen(
        self, placed: list[tuple[int, Port, SeriesMapping]]
    ) -> Iterator[tuple[int, Port, SeriesMapping]]:
        best: dict[tuple[str, str, str], int] = {}
        by_link = set()
        for _, port, meaning in placed:
            key = port.node, port.port, meaning.value
            best[key] = min(meaning.rank, best.get(key, meaning.rank))
            if meaning.kind == "nvlink" and not port.port.endswith(ALL_LINKS):
                by_link.add((port.node, port.port.partition("/")[0] + ALL_LINKS, meaning.value))
        # Bound the memory used if port names keep changing.
        if len(self._ranks) > 2 * len(best) + _SPARE_RANKS:
            self._ranks = {key: rank for key, rank in self._ranks.items() if key in best}
        # A counter keeps the series that it began with: another's count would look like a jump.
        self._ranks = {key: x for key, x in best.items() if is_counter(key[2])} | self._ranks
        best |= self._ranks
        for each in placed:
            key = each[1].node, each[1].port, each[2].value
            if each[2].rank == best[key] and key not in by_link:  # A sum would count faults twice.
                yield each


class ColumnBuilder:
    """Builds one column of a batch from the values of many series, with no Python loop."""

    def __init__(self, ports: int, members: Sequence[tuple[int, int, SeriesMapping]]) -> None:
        """Take each series' position in the scrape, its port's row, and its meaning."""
        self._ports, self._unit = ports, _NANOSECOND if "_seconds" in members[0][2].value else 1
        slots: dict[tuple[int, str], int] = {}
        self._slot = np.array([slots.setdefault((r, x.part), len(slots)) for _, r, x in members])
        self._row = np.array([row for row, _ in slots])
        self._place = np.array([place for place, _, _ in members])
        self._scale = np.array([meaning.scale for _, _, meaning in members], np.float64)
        codes = [meaning.code for _, _, meaning in members]
        self._coded = {code: np.array([x == code for x in codes]) for code in set(codes) if code}
        self._ceiling = np.full(ports, MISSING)
        for _, row, meaning in members:
            self._ceiling[row] = meaning.ceiling or MISSING

    def counter(self, values: Doubles) -> Counter:
        totals = self.totals(values) / self._unit
        known = (totals >= 0) & (totals < 2.0**64)
        raw = np.where(known, totals, 0).round().astype(np.uint64)
        return Counter(np.where(known, raw, MISSING), self._unit, self._ceiling)

    def gauge(self, values: Doubles) -> Floats:
        return self.totals(values).astype(np.float32)

    def totals(self, values: Doubles) -> Doubles:
        own = values[self._place]
        own = np.where(np.abs(own) < _MAX_GAUGE, own, np.nan) * self._scale
        for code, members in self._coded.items():
            own[members] = _decoded(code, own[members])
        parts = np.full(len(self._row), np.nan)
        np.fmax.at(parts, self._slot, own)
        totals = np.full(self._ports, np.nan)
        totals[self._row[~np.isnan(parts)]] = 0
        if (dcgm := self._coded.get("dcgm")) is not None:  # A GPU may support only one part.
            parts[self._slot[dcgm]] = np.nan_to_num(parts[self._slot[dcgm]])
        np.add.at(totals, self._row, parts)  # With a part missing, the sum is missing.
        return totals


def _decoded(code: str, values: Doubles) -> Doubles:
    match code:
        case "physical state":  # RoCE calls any port without a link "Disabled", so that is "down".
            return np.where(values > 0, np.isin(values, _LINKED), np.nan)
        case "logical state":  # Down, Init, Armed and Active become -1, 0, 0 and 1.
            states = [values == DOWN, (values > DOWN) & (values < ACTIVE), values >= ACTIVE]
            return np.select(states, [-1, 0, 1], np.nan)
        case "flags":
            return values % 2
        case "status":
            return np.select(
                [values == _STATUS_UP, np.isin(values, _STATUSES_DOWN)], [1, 0], np.nan
            )
        case "mlx5 rate":
            return np.where(np.isclose(values, _MLX5_PLACEHOLDER_GBPS), np.nan, values)
        case "ifSpeed":  # It sticks at its maximum above 4 Gb/s.
            return np.where(values < 2**32 - 1, values / 1e9, np.nan)
        case "signalling rate":
            nominal = _NOMINAL[np.searchsorted(_NOMINAL[1:], values * 1.001, side="right")]
            return np.where(values > 0, nominal, np.nan)
    is_blank = values >= _BLANK_64
    for blank in (_BLANK_32, _BLANK_FLOAT):
        is_blank |= (values >= blank) & (values < blank + _BLANKS)
    return np.where(is_blank, np.nan, values)
