"""Every port's latest values, increments and module, and when it was heard from."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.common.statistics import copy_where
from fabwatch.engine.ingest.counters import GAP_INTERVALS, Change, CounterTrack, GaugeTrack
from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.engine.ingest.presence import Exclusions, Presence
from fabwatch.engine.ingest.sweeps import Sweep, Sweeps
from fabwatch.model.batch import Batch, SourceInfo
from fabwatch.model.catalogue import PCIE_LANE_GBPS
from fabwatch.model.rules import Rules
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import NO_DETAILS, Details, Module
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import Bools, Doubles, Floats, Indices, anywhere, grown, smallest, which
from fabwatch.util.identity import IdentityWatcher

ONLY_WHILE_UP = frozenset({"speed_gbps", "max_speed_gbps", "lanes"})
_FALL_ON_RESTART = ("tx_bytes", "rx_bytes", "rx_bits", "link_downs", "link_transitions")
_RESET = np.uint8(Change.RESET)
_SOURCES_PER_RANK = 1 << 20
_PCIE_LANE_GBPS = np.array([np.nan, *PCIE_LANE_GBPS.values(), np.nan])  # By generation.


class Samples(PortArrays):
    heard = column(np.float64, -np.inf)  # When any counter of the port was last read.
    heard_every = column(np.float32, np.inf)  # Seconds between its last two reads.
    reset_after = column(np.float64, -np.inf)  # Its counters were last reset after this time...
    reset_by = column(np.float64, -np.inf)  # ...and by this one.
    renewed = column(np.bool_, False)  # Repaired or replaced since its PCIe speed was last read.

    wiring: Wiring

    def __init__(self, rules: Rules, interval: float) -> None:
        super().__init__()
        self._rules, self._interval = rules, interval
        self._sources: dict[SourceInfo, int] = {}
        self._unknown: Floats = np.zeros(0, np.float32)
        self._sweeps, self._states = Sweeps(), IdentityWatcher()
        self._exclusions = Exclusions()
        self.inventory, self.presence = Inventory(), Presence()
        self.counters: dict[str, CounterTrack] = {}
        self.gauges: dict[str, GaugeTrack] = {}

    def parts(self) -> dict[str, Part]:
        return {"presence": self.presence}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self.inventory.sync_state(codec)
        self._sources = codec.pairs("sources", SourceInfo, int, self._sources)
        codec.parts("counters", str, self.counters, lambda _: CounterTrack(0, self._interval))
        codec.parts("gauges", str, self.gauges, lambda _: GaugeTrack(0, self._interval))

    def add(self, wiring: Wiring, batches: Sequence[tuple[Batch, Selection]]) -> None:
        """Begin a step with these batches."""
        self.wiring = wiring
        self.fit(len(wiring))
        tracks: list[CounterTrack | GaugeTrack] = [*self.counters.values(), *self.gauges.values()]
        for track in tracks:
            track.fit(self.size)
            track.begin_step()
        swept = [
            (batch, rows, self._sweeps.match(batch.source.name, rows, batch.time, self.size))
            for batch, rows in batches
        ]
        for batch, rows, sweep in swept:
            self._add_counters(batch, rows, sweep)
            if "up" in batch.gauges:
                self._gauge("up").add(rows, batch.gauges["up"], batch.time, sweep)
        self._invalidate("spacing")
        if self._states.changed(self.setting("up")):
            self._invalidate("not_down", "down")
        for batch, rows, sweep in swept:
            self._add_gauges(batch, rows, sweep)

    def exclude(self, sources: Sequence[SourceHealth]) -> None:
        """Apply the sources' `exclude` lists. Call it after `add`."""
        self._exclusions.update(self.wiring, sources, self.read_by, self._is_unread)

    def relearn_pcie_speeds(self, ports: Indices) -> None:
        """After a repair or a replacement, stop assuming the speed that a GPU had under load."""
        if ports.size:
            self.renewed[ports] = ~np.isnan(self.latest("pcie_generation")[ports])

    def _is_unread(self, ports: Indices) -> Bools:
        unread: Bools = (self.heard[ports] == -np.inf) & np.isnan(self.latest("up")[ports])
        return unread

    def read_by(self, ports: Indices, collectors: Sequence[str]) -> Bools:
        """Whether one of the collectors last read each port. `mqtt` covers `mqtt/sysfs/2`."""
        starts = tuple(f"{name}/" for name in collectors)
        theirs = [x for source, x in self._sources.items() if f"{source.name}/".startswith(starts)]
        return np.isin(self.presence.reader[ports], theirs)

    @property
    def excluded(self) -> Bools:
        """The ports that their sources were told not to read."""
        return grown(self._exclusions.excluded, self.size, False)

    @property
    def ignored(self) -> Bools:
        """Both ends of the links that raise nothing, such as those of an excluded host."""
        return grown(self._exclusions.ignored, self.size, False)

    def are_ignored(self, ports: Sequence[int]) -> bool:
        return self._exclusions.in_use and bool(ports) and bool(self.ignored[list(ports)].all())

    def fit(self, ports: int) -> None:
        if ports != len(self._unknown):
            self._unknown = np.full(ports, np.nan, np.float32)
            self._unknown.flags.writeable = False
            self._invalidate("spacing")
        self.presence.fit(ports)
        super().fit(ports)

    def erase(self, ports: Indices) -> None:
        super().erase(ports)
        self.inventory.erase(ports)
        for track in (*self.counters.values(), *self.gauges.values()):
            track.erase(ports)

    def totals(self) -> dict[str, Doubles]:
        return {name: track.total for name, track in self.counters.items()}

    def totals_behind(self) -> dict[str, Bools]:
        """Return, by counter, the ports whose totals a crash may have set back."""
        return {
            name: x for name, track in self.counters.items() if (x := track.behind()) is not None
        }

    def sampled(self, name: str) -> CounterTrack | None:
        """A counter, if any port had a sample of it in this step."""
        track = self.counters.get(name)
        return track if track and track.sampled else None

    def rate(self, name: str) -> Floats | None:
        track = self.sampled(name)
        return track.delta / track.span if track else None

    def latest(self, name: str) -> Floats:
        """A gauge's last known values."""
        track = self.gauges.get(name)
        return track.value if track else self._unknown

    def setting(self, name: str) -> Floats:
        """A gauge's last known values, as the same object until one of them changes."""
        track = self.gauges.get(name)
        return track.setting if track else self._unknown

    def seen_since(self, port: int, time: float) -> bool:
        """Whether any source has said anything about the port since then."""
        return self.heard.item(port) > time or any(x.at[port] > time for x in self.gauges.values())

    def unseen_since(self, time: float) -> Bools:
        unseen: Bools = self.heard <= time
        for gauge in self.gauges.values():
            unseen &= gauge.at <= time
        return unseen

    def all_watched(self, now: float) -> bool:
        """A quick check that `is_watched` holds for every port. It may give a false no."""
        downs = self.counters.get("link_downs")
        on_time = now - smallest(self.heard) <= GAP_INTERVALS * self._interval
        return on_time and not (anywhere(self.ignored) or (downs and anywhere(downs.saturated)))

    def is_watched(self, ports: Indices, now: float) -> Bools:
        """Whether these ports are being read, with a count of downs that has not stuck."""
        heard, watched = self.heard[ports], self._is_on_time(ports, now)
        if downs := self.counters.get("link_downs"):
            watched &= ~downs.saturated[ports]
        if up := self.gauges.get("up"):  # A log of events is silent until something changes.
            watched |= (heard == -np.inf) & (up.at[ports] > -np.inf)
        return watched & ~self.ignored[ports]

    def silent_ports(self, now: float) -> Indices:
        """Return the ports whose counters were being read, and are now overdue."""
        if not (late := which(self.heard < now - GAP_INTERVALS * self._interval)).size:
            return late
        late = late[self.heard[late] > -np.inf]
        return late[~self._is_on_time(late, now)]

    def _is_on_time(self, ports: Indices, now: float) -> Bools:
        on_time: Bools = now - self.heard[ports] <= GAP_INTERVALS * self.spacing[ports]
        return on_time

    def was_silent(self, port: int) -> bool:
        """Whether the port's last reset came after missed samples, as it does in a reboot."""
        return bool(self.reset_by[port] > self.reset_after[port] + GAP_INTERVALS * self._interval)

    @cached_property
    def spacing(self) -> Floats:
        """Each port's usual seconds between samples. It is never less than the interval."""
        spacing: Floats = np.maximum(self.heard_every, np.float32(self._interval))
        spacing[spacing == np.inf] = self._interval
        return spacing

    @cached_property
    def not_down(self) -> Bools:
        not_down: Bools = self.latest("up") != 0
        return not_down

    @cached_property
    def down(self) -> Indices:
        """The ports whose last known state is down."""
        return which(~self.not_down)

    def _invalidate(self, *names: str) -> None:
        """Clear these cached properties."""
        for name in names:
            vars(self).pop(name, None)

    def _add_counters(self, batch: Batch, rows: Selection, sweep: Sweep | None) -> None:
        if not batch.counters:
            return
        source = self._sources.setdefault(
            batch.source, batch.source.rank * _SOURCES_PER_RANK + len(self._sources) + 1
        )
        answered = np.zeros(len(batch.ports), np.bool_)
        for name, counter in batch.with_derived(self._rules.congestion.wait_tick).items():
            if name not in self.counters:
                self.counters[name] = CounterTrack(self.size, self._interval)
            answered |= self.counters[name].add(rows, counter, batch.time, source, sweep)
        heard = self.heard[rows]
        later = answered & (batch.time > heard)
        for name in _FALL_ON_RESTART:
            if name in batch.counters and self.counters[name].fell:
                fell = which((self.counters[name].change[rows] == _RESET) & later)
                ports, now = ports_at(rows, fell), np.broadcast_to(batch.time, heard.shape)
                self.reset_after[ports], self.reset_by[ports] = heard[fell], now[fell]
        every = self.heard_every[rows]
        copy_where(every, batch.time - heard, later)
        copy_where(heard, batch.time, later)
        self.heard_every[rows], self.heard[rows] = every, heard
        spacing = self.heard_every, self._interval
        self.presence.add(self.wiring, batch, rows, source, answered, *spacing)

    def _add_gauges(self, batch: Batch, rows: Selection, sweep: Sweep | None) -> None:
        gauges = batch.gauges
        if gauges.keys() >= {"pcie_generation", "speed_gbps", "lanes"}:
            gauges = {**gauges, "speed_gbps": self._speeds_under_load(gauges, rows)}
        for name, values in gauges.items():
            # A down port's speed and width mean nothing.
            if name in ONLY_WHILE_UP and (self.down.size or not smallest(values) > 0):
                values = values.copy()
                values[which(~self.not_down[rows] | (values <= 0))] = np.nan
            if name != "up":
                self._gauge(name).add(rows, values, batch.time, sweep)

    def _speeds_under_load(self, gauges: Mapping[str, Floats], rows: Selection) -> Floats:
        """Return a batch's speeds, with an idle GPU's lanes as fast as they last were under load.

        An idle GPU lowers its PCIe generation, and its source reports the speed that it could have.
        """
        reported, lanes = gauges["speed_gbps"], gauges["lanes"]
        generation = np.fmin(gauges["pcie_generation"], len(_PCIE_LANE_GBPS) - 1).astype(np.intp)
        current = lanes * _PCIE_LANE_GBPS.take(generation, mode="clip")
        last = lanes * self.latest("speed_gbps")[rows] / self.latest("lanes")[rows]
        is_idle = (reported > current) & (last < reported) & ~self.renewed[rows]
        self.renewed[rows] &= np.isnan(reported)
        return np.where(is_idle, np.maximum(last, current), reported).astype(np.float32)

    def _gauge(self, name: str) -> GaugeTrack:
        if name not in self.gauges:
            self.gauges[name] = GaugeTrack(self.size, self._interval)
        return self.gauges[name]


class Inventory:
    """Details and part numbers by port. Snapshots share these dicts, so changes make copies."""

    def __init__(self) -> None:
        self.details: dict[int, Details] = {}
        self.parts: dict[int, str] = {}
        self._given: dict[str, object] = {}

    def sync_state(self, codec: StateCodec) -> None:
        self.details = codec.pairs("details", int, Details, self.details, frozen=True)
        self.parts = codec.pairs("parts", int, str, self.parts, frozen=True)

    def erase(self, ports: Indices) -> None:
        gone = set(ports.tolist())
        self.details = {port: x for port, x in self.details.items() if port not in gone}
        self.parts = {port: x for port, x in self.parts.items() if port not in gone}

    def update(self, batches: Sequence[tuple[Batch, Selection]]) -> dict[int, Module]:
        """Merge in the batches' details. Return, by port, the modules that were taken out."""
        changed: dict[int, Details] = {}
        for batch, rows in batches:
            if batch.details and batch.details is not self._given.get(batch.source.name):
                self._given[batch.source.name] = batch.details
                for row, details in batch.details.items():
                    port = rows.start + row if isinstance(rows, slice) else int(rows[row])
                    known = changed.get(port) or self.details.get(port, NO_DETAILS)
                    if (merged := _merged(details, known)) != known:
                        changed[port] = merged
        replaced = {
            port: old
            for port, details in changed.items()
            if (old := self.details.get(port, NO_DETAILS).module)
            and old.serial not in (None, _serial(details))
        }
        if changed:
            self.details = {**self.details, **changed}
            parts = {port: x.module.part for port, x in changed.items() if x.module}
            if any(part and part != self.parts.get(port) for port, part in parts.items()):
                self.parts = {**self.parts, **{port: x for port, x in parts.items() if x}}
        return replaced


def _merged(new: Details, known: Details) -> Details:
    """Merge new details over known ones, but keep a module whose serial only `known` has."""
    if _serial(known) and not _serial(new):
        new = new._replace(module=None)
    return new.over(known)


def _serial(details: Details) -> str | None:
    return details.module.serial if details.module else None
