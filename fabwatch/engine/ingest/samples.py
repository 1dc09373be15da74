"""Every port's latest values, increments and module, and when it was heard from."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from fabwatch.engine.common.port_arrays import Part, PortArrays, column
from fabwatch.engine.common.statistics import copy_where
from fabwatch.engine.ingest.bad_readings import BadReadings, BadReason
from fabwatch.engine.ingest.claims.bounds import PER_DOWN, TRAFFIC
from fabwatch.engine.ingest.claims.check import Claim
from fabwatch.engine.ingest.claims.evidence import Claims, Fabric
from fabwatch.engine.ingest.claims.gauges import DARK_DBM, false_rows
from fabwatch.engine.ingest.claims.judge import Judge
from fabwatch.engine.ingest.claims.screen import Screen
from fabwatch.engine.ingest.claims.states import false_downs
from fabwatch.engine.ingest.counters import CounterTiming, CounterTrack
from fabwatch.engine.ingest.exclusions import Exclusions
from fabwatch.engine.ingest.gauges import GaugeTiming, GaugeTrack
from fabwatch.engine.ingest.inventory import Inventory
from fabwatch.engine.ingest.pcie_speeds import speeds_under_load
from fabwatch.engine.ingest.port_index import Selection, ports_at
from fabwatch.engine.ingest.presence import Presence
from fabwatch.engine.ingest.sweeps import Sweep
from fabwatch.model.batch import MISSING, Batch, SourceInfo
from fabwatch.model.rules import Rules
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import (
    NO_PORTS,
    Bools,
    Doubles,
    Floats,
    Indices,
    anywhere,
    grown,
    is_same,
    smallest,
    which,
)
from fabwatch.util.identity import IdentityWatcher

ONLY_WHILE_UP = frozenset({"speed_gbps", "max_speed_gbps", "lanes"})
_AWAY = 2.5  # Spacings: more than one lost sample.
_KEEP_ALIVE_BYTES = 1000  # A second.
_SOURCES_PER_RANK = 1 << 20


class Samples(PortArrays):
    heard = column(np.float64, -np.inf)  # When any counter of the port was last read.
    heard_every = column(np.float32, np.inf)  # Seconds between its last two reads.
    reset_after = column(np.float64, -np.inf)  # Its counters were last reset after this time...
    reset_by = column(np.float64, -np.inf)  # ...and by this one.
    receiving = column(np.bool_, False)  # Its latest sample had more than keep-alives.
    renewed = column(np.bool_, False)  # Repaired or replaced since its PCIe speed was last read.

    wiring: Wiring

    def __init__(self, rules: Rules, interval: float) -> None:
        super().__init__()
        self._rules, self._interval = rules, interval
        self._sources: dict[SourceInfo, int] = {}
        self._unknown: Floats = np.zeros(0, np.float32)
        self._states = IdentityWatcher()
        self._exclusions = Exclusions()
        self.inventory, self.presence = Inventory(), Presence()
        self.bad = BadReadings(rules.bad_readings)
        self.should_have_traffic = False  # A job runs on, though all traffic stopped long ago.
        self.undone_resets = NO_PORTS  # The ports whose reset proved false in this step.
        self.withdrawn: list[tuple[str, int, int]] = []  # In this step: counter, port and downs.
        self._screen = Screen(rules, interval, self.bad)
        self.counters: dict[str, CounterTrack] = {}
        self.gauges: dict[str, GaugeTrack] = {}

    def parts(self) -> dict[str, Part]:
        return {"presence": self.presence, "bad": self.bad, "screen": self._screen}

    def sync_state(self, codec: StateCodec) -> None:
        super().sync_state(codec)
        self.inventory.sync_state(codec)
        self._sources = codec.pairs("sources", SourceInfo, int, self._sources)
        codec.parts("counters", str, self.counters, self._new_counter)
        codec.parts("gauges", str, self.gauges, lambda _: GaugeTrack(0, self._interval))

    def add(self, now: float, wiring: Wiring, batches: Sequence[tuple[Batch, Selection]]) -> None:
        """Begin a step with these batches."""
        self.wiring = wiring
        self.fit(len(wiring))
        tracks: list[CounterTrack | GaugeTrack] = [*self.counters.values(), *self.gauges.values()]
        for track in tracks:
            if track.size < self.size:
                track.fit(self.size)
            track.begin_step()
        self._screen.begin_step(wiring, self.setting("speed_gbps"), self.counters)
        batches = [(self._screen.with_true_clock(now, wiring, x, y), y) for x, y in batches]
        was_every = self.heard_every.copy()
        claims = [self._add_counters(*each) for each in batches]
        is_last = any(batch.is_last or batch.source.final for batch, _ in batches)
        doubted = list(self._judge(claims, was_every, is_last).items())
        if not is_last:
            was_away = partial(self._was_away, was_every)
            patience = self._rules.bad_readings.samples
            doubted += false_downs(self, batches, was_away, patience).items()
        swept: list[tuple[Batch, Sweep[GaugeTiming]]]
        swept = [(batch, Sweep(rows, batch.time)) for batch, rows in batches]
        for row, old in doubted:
            batch, sweep = swept[row]
            gauges = {x: np.where(old[sweep.rows], np.nan, y) for x, y in batch.gauges.items()}
            swept[row] = replace(batch, gauges=gauges), sweep
        for batch, sweep in swept:
            if "up" in batch.gauges:
                self._gauge("up").add(sweep, batch.gauges["up"])
        if not is_same(was_every, self.heard_every):
            self._invalidate("spacing")
        if self._states.changed(self.setting("up")):
            self._invalidate("not_down", "down")
        for batch, sweep in swept:
            self._add_gauges(batch, sweep)
        for counter in self.counters.values():
            counter.end_step()  # Now, since a checkpoint holds no gains.
        if rx := self.sampled("rx_bytes"):
            copy_where(self.receiving, rx.delta > _KEEP_ALIVE_BYTES * rx.span, rx.span > 0)
        self.bad.end_step(now, wiring, self.spacing)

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
            self._invalidate("spacing", "not_down", "down")
        self.presence.fit(ports)
        super().fit(ports)

    def erase(self, ports: Indices) -> None:
        super().erase(ports)
        self._invalidate("spacing")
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

    def _add_counters(self, batch: Batch, rows: Selection) -> Claims:
        """Count a batch's ordinary readings, and return the others."""
        self.bad.add_read(batch.source.name, len(batch.ports))
        if not batch.counters:
            return Claims(batch.source, 0, {})
        source = self._sources.setdefault(
            batch.source, batch.source.rank * _SOURCES_PER_RANK + len(self._sources) + 1
        )
        dates = self._screen.dates(batch, rows)
        frozen = dates.stuck
        if frozen is not None:
            signs = self.receiving, self.should_have_traffic
            frozen = self._screen.frozen_rows(self, batch, rows, frozen, *signs)
        answered, claims = np.zeros(len(batch.ports), np.bool_), dict[str, Claim]()
        sweep: Sweep[CounterTiming] = Sweep(rows, batch.time, source)
        fresh = answered
        counters = batch.with_derived(self._rules.congestion.wait_tick)
        for name in sorted(counters, key=TRAFFIC.__contains__, reverse=True):
            counter = counters[name]
            if not (track := self.counters.get(name)):
                track = self.counters[name] = self._new_counter(name)
            if name in PER_DOWN:  # Even one down is suspect beside traffic that is.
                for traffic in claims.keys() & TRAFFIC.keys():
                    track.check.suspect(claims[traffic].ports)
            if dates.leapt is not None:
                track.backdate(*dates.leapt, source)
            if frozen is not None:
                repeats = frozen & (counter.raw == track.last[rows])
                counter = replace(counter, raw=np.where(repeats, MISSING, counter.raw))
            if dates.still is not None and track.check.bound.never_rests:
                waits = dates.still & (counter.raw == track.last[rows]) & (counter.raw > 0)
                waits &= track.check.usually_moves(rows)
                counter = replace(counter, raw=np.where(waits, MISSING, counter.raw))
                answered |= waits
            if dates.repeats is None:
                before, fresh = fresh, track.add(sweep, counter)
                if fresh is not before:  # Most counters share theirs.
                    answered |= fresh
            else:
                repeats = counter.raw == track.check.latest(track.last)[rows]
                track.add(
                    Sweep(rows, np.where(repeats, dates.repeats, batch.time), source), counter
                )
                answered |= counter.raw != MISSING
            if track.check.claims:
                claims[name] = track.check.pop_claims()
        if batch.is_quick:  # It sets no spacing, and the ports that it lacks are not missing.
            self.heard[rows] = np.where(answered, batch.time, self.heard[rows])
            return Claims(batch.source, source, claims)
        # A poll with nothing new would make the source's losses look rarer than they are.
        is_new = dates.repeats is None or anywhere(answered & (dates.repeats > self.heard[rows]))
        self._hear(sweep if dates.repeats is None else Sweep(rows, dates.repeats), answered)
        if dates.leapt is not None:
            ports, since = dates.leapt
            self.heard_every[ports] = self.heard[ports] - since
        spacing = self.heard_every, self._interval
        if is_new:
            self.presence.add(self.wiring, batch, rows, source, answered, *spacing)
        return Claims(batch.source, source, claims)

    def _hear(self, sweep: Sweep[CounterTiming], answered: Bools) -> None:
        rows, apart = sweep.rows, sweep.since(self.heard)
        heard, every, is_apart = self.heard[rows], self.heard_every[rows], answered
        if not smallest(apart) > self._interval / 4:
            # A second agent's reading, just after the first's, says nothing of the spacing.
            is_apart = answered & (apart > np.minimum(every, self._interval) / 4)
            answered = answered & (apart > 0)
        copy_where(every, apart, is_apart)
        copy_where(heard, sweep.time, answered)
        self.heard_every[rows], self.heard[rows] = every, heard

    def _was_away(self, was_every: Floats, ports: Indices) -> Bools:
        """Whether these ports answer again after a silence, given their spacing before it."""
        usual = np.maximum(was_every[ports], self._interval)
        was_away: Bools = self.heard_every[ports] > _AWAY * usual
        return was_away

    def _judge(
        self, claims: Sequence[Claims], was_every: Floats, is_last: bool
    ) -> dict[int, Bools]:
        """Judge the step's claims. Return, by batch, the ports whose whole reading is old."""
        self.undone_resets, self.withdrawn = NO_PORTS, []
        if not is_last and not any(each.by_counter for each in claims):
            return {}
        read_once = was_every == np.inf
        limits = self.wiring.far, self._screen.bit_rate, self.spacing, self.not_down, read_once
        fabric = Fabric(self.counters, *limits, self.reset_after, self.reset_by, self.withdrawn)
        was_reset = which(self.reset_by > -np.inf)
        judge = Judge(self._rules, fabric, self.bad, claims)
        old = {row: judge.judge(each) for row, each in enumerate(claims) if each.by_counter}
        judge.end_step(is_last)
        self.undone_resets = was_reset[self.reset_by[was_reset] == -np.inf]
        return {row: ports for row, ports in old.items() if anywhere(ports)}

    def _new_counter(self, name: str) -> CounterTrack:
        return CounterTrack(self.size, self._interval, self._screen.new_check(name))

    def _add_gauges(self, batch: Batch, sweep: Sweep[GaugeTiming]) -> None:
        rows = sweep.rows
        gauges, max_celsius = batch.gauges, self._rules.bad_readings.max_celsius
        if gauges.keys() >= {"pcie_generation", "speed_gbps", "lanes"}:
            last = self.latest("speed_gbps")[rows], self.latest("lanes")[rows], self.renewed[rows]
            gauges = {**gauges, "speed_gbps": speeds_under_load(gauges, *last)}
            self.renewed[rows] &= np.isnan(batch.gauges["speed_gbps"])
        # Light comes last, since it is judged by the link's width.
        for name, values in sorted(gauges.items(), key=lambda each: "_power_" in each[0]):
            # A down port's speed and width mean nothing.
            if name in ONLY_WHILE_UP and (self.down.size or not smallest(values) > 0):
                values = values.copy()
                values[which(~self.not_down[rows] | (values <= 0))] = np.nan
            if (false := false_rows(self, name, rows, values, max_celsius)).size:
                ports = ports_at(rows, false)
                ports = ports[~(self.latest(name)[ports] <= DARK_DBM)]  # Copper is always dark.
                self.bad.add(batch.source.name, BadReason.IMPOSSIBLE, name, ports)
                values = values.copy()
                values[false] = np.nan
            if name != "up":
                self._gauge(name).add(sweep, values)

    def _gauge(self, name: str) -> GaugeTrack:
        if name not in self.gauges:
            self.gauges[name] = GaugeTrack(self.size, self._interval)
        return self.gauges[name]
