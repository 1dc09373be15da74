"""What detectors read: the samples, and the speeds, loads and error ratios that follow."""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.limits import error_limits
from fabwatch.engine.common.port_arrays import column
from fabwatch.engine.common.statistics import smooth
from fabwatch.engine.ingest.claims.bounds import PER_DOWN
from fabwatch.engine.ingest.counters import GAP_INTERVALS, CounterTrack
from fabwatch.engine.ingest.port_index import Selection
from fabwatch.engine.ingest.samples import ONLY_WHILE_UP, Samples
from fabwatch.model.actions import Action, ActionState, ActionVerb
from fabwatch.model.batch import Batch
from fabwatch.model.catalogue import split_lane
from fabwatch.model.rules import Rules
from fabwatch.model.rules.by_link import LinkRules
from fabwatch.model.topology import Medium
from fabwatch.model.wiring import Wiring
from fabwatch.util.arrays import (
    NO_PORTS,
    Bools,
    Doubles,
    Floats,
    Indices,
    anywhere,
    has_nan,
    is_same,
    largest,
    smallest,
    which,
)
from fabwatch.util.identity import IdentityWatcher

LOAD_SMOOTHING = 30.0  # Seconds: longer than a training step, whose traffic comes in bursts.

_STATE = ONLY_WHILE_UP | {"up", "active", "sm_lid", "enabled"}
_REROUTED_WITHIN = 120.0  # Seconds. A large subnet takes a minute to route again.
_STATE_MAX_AGE = 20  # Intervals. An InfiniBand fabric's states are read every sixth interval.


class ErrorSample(NamedTuple):
    """Errors among bits, for the ports that had a sample in this step. The others are NaN."""

    errors: Floats
    bits: Floats
    span: Floats
    at: Doubles


class Readings(Samples):
    smooth_load = column(np.float32, np.nan)  # Replaced, never changed in place.
    _raw_ber = column(np.float32, np.nan)  # The latest, whether reported or derived from counters.
    inactive_since = column(np.float64, np.nan)  # Since when the port has been in Init or Armed.
    final = column(np.bool_, False)  # A final source has read either end of the port's link.
    logged = column(np.bool_, False)  # Only log lines give its state, and they may miss a fault.

    def __init__(self, rules: Rules, interval: float) -> None:
        super().__init__(rules, interval)
        self.rules, self._speeds = LinkRules(rules), IdentityWatcher()
        self._limits: dict[str, Floats] = {}
        self.isolated: dict[int, float] = {}  # Both ends of each isolated link, and since when.
        self.restored: list[
            tuple[int, float]
        ] = []  # The same, for isolations that have just ended.
        self._restored_by, self._working = -np.inf, self._unknown

    def add(self, now: float, wiring: Wiring, batches: Sequence[tuple[Batch, Selection]]) -> None:
        super().add(now, wiring, batches)
        for batch, rows in batches:
            if batch.source.final:
                self.final[rows] = self.final[wiring.far[rows]] = True
        if self._speeds.changed(wiring, self.setting("speed_gbps"), self.setting("lanes")):
            self._limits = {}
            self._invalidate("gbps", "bit_rate", "_link_gbps")
        self._invalidate("measured_bit_rate", "working_gbps", "load", "loaded", "raw_ber")
        self._invalidate("inactive")
        if active := self.gauges.get("active"):
            waiting = (active.value == 0) & self.not_down
            self.inactive_since[~waiting] = np.nan
            began = which(waiting & active.fresh & np.isnan(self.inactive_since))
            self.inactive_since[began] = active.at[began]
        if self.sampled("tx_bytes") or self.sampled("rx_bytes"):
            self.smooth_load = self.smooth_load.copy()
            smooth(self.smooth_load, self.load, self.spacing, LOAD_SMOOTHING)
        if sample := self.raw_ber.get(None):
            ratio = sample.errors / sample.bits
            if has_nan(ratio):
                unknown = which(np.isnan(ratio))
                ratio[unknown] = self._raw_ber[unknown]
            self._raw_ber = ratio

    def use_rules(self, rules: LinkRules) -> None:
        if rules is not self.rules:
            self.rules, self._limits = rules, {}

    def isolate(self, actions: Iterable[Action], busy_at: Doubles) -> None:
        """Take the isolated links to carry nothing, though some stay up. Call it after `add`."""
        self.isolated, self.restored, known_by = {}, [], self._restored_by
        for action in actions:
            is_done = action.state is ActionState.DONE and action.verb is ActionVerb.ISOLATE
            is_news = is_done and (action.ended_at or np.inf) > known_by
            if not is_news or (port := self.wiring.index_of(action.ports[0])) is None:
                continue
            ends = self.wiring.ends(port)
            if action.ended_at:
                self.restored += [(end, action.ended_at) for end in ends]
                self._restored_by = max(self._restored_by, action.ended_at)
            else:
                # A link that carries traffic is in service, whatever the record says.
                quiet_by = action.at + _REROUTED_WITHIN + GAP_INTERVALS * self.spacing.item(port)
                is_busy = any(busy_at[x] > quiet_by for x in ends if x < len(busy_at))
                is_in_doubt = action.problem and self.not_down[list(ends)].all()
                if not (is_busy or is_in_doubt):
                    self.isolated |= dict.fromkeys(ends, action.at)
        self._invalidate("working_gbps")

    def latest(self, name: str) -> Floats:
        return self._raw_ber if name == "raw_ber" else super().latest(name)

    def limits(self, measure: str) -> Floats:
        """Each port's "raw", "effective" or "symbol" error limit."""
        if measure not in self._limits:
            links = self.wiring, self.gbps, self.latest("lanes")
            self._limits[measure] = error_limits(self.rules, *links, measure)
        return self._limits[measure]

    def seen_since(self, port: int, time: float) -> bool:
        """Whether any source has said anything about the port since then."""
        return self.heard.item(port) > time or any(x.at[port] > time for x in self.gauges.values())

    def unseen_since(self, time: float) -> Bools:
        unseen: Bools = self.heard <= time
        for gauge in self.gauges.values():
            unseen &= gauge.at <= time
        return unseen

    def unwatched(self, now: float) -> Indices:
        """Return the ports for which `is_watched` does not hold."""
        doubtful = (self.heard < now - GAP_INTERVALS * self._interval) | self.ignored
        if downs := self.counters.get("link_downs"):
            doubtful |= downs.saturated
        ports = which(doubtful)
        return ports[~self.is_watched(ports, now)] if ports.size else ports

    def is_watched(self, ports: Indices, now: float) -> Bools:
        """Whether these ports are being read, with a count of downs that has not stuck."""
        heard, watched = self.heard[ports], self._is_on_time(ports, now)
        if downs := self.counters.get("link_downs"):
            watched &= ~downs.saturated[ports]
        if up := self.gauges.get("up"):  # A log of events is silent until something changes.
            watched |= (heard == -np.inf) & (up.at[ports] > -np.inf) & ~self.logged[ports]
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

    def counts_downs(self, port: int) -> bool:
        return any(x.at[port] > -np.inf for x in filter(None, map(self.counters.get, PER_DOWN)))

    def was_silent(self, port: int) -> bool:
        """Whether the port's last reset came after missed samples, as it does in a reboot."""
        return bool(self.reset_by[port] > self.reset_after[port] + GAP_INTERVALS * self._interval)

    def up_to_date(self, name: str) -> Bools:
        """The ports whose gauge can be believed: their links work, and they are not silent."""
        believed, at = self.working_gbps > 0, self.gauges[name].at
        if smallest(at) < (latest := largest(at)) - _STATE_MAX_AGE * self._interval:
            believed &= latest - at <= self._max_ages(slice(None))
        return believed

    def current_gauges(self, now: float) -> dict[str, Floats]:
        """Return the gauges for a snapshot. The state of a port that went silent is NaN."""
        gauges = {name: self.latest(name) for name in (*self.gauges, "raw_ber")}
        unlisted, at, old = which(self.presence.misses > 1), None, NO_PORTS  # By its source.
        for name in _STATE & self.gauges.keys():
            if self.gauges[name].at is not at:  # Most share their times.
                at = self.gauges[name].at
                if (old := which(at < now - _STATE_MAX_AGE * self._interval)).size:
                    old = old[now - at[old] > self._max_ages(old)]
            if old.size or unlisted.size:
                gauges[name] = values = gauges[name].copy()
                values[old] = values[unlisted] = np.nan
        if self.down.size:
            up, down = self.gauges["up"], which(gauges["up"] == 0)
            far = self.wiring.far[down]
            if (unreachable := far[up.at[far] < up.at[down]]).size:
                gauges["up"] = gauges["up"].copy()
                gauges["up"][unreachable] = 0
        if "active" in gauges and (self.down.size or self.inactive.size):
            is_dead = self.working_gbps == 0
            is_dead[list(self.isolated)] = False  # UFM leaves them Active.
            gauges["active"] = np.where(is_dead, gauges["active"] * 0, gauges["active"])
        return gauges

    def _max_ages(self, ports: Selection) -> Floats:
        """For how long each port's state holds. A port read only once may have a slow source."""
        ages: Floats = np.maximum(
            GAP_INTERVALS * self.spacing[ports], _STATE_MAX_AGE * self._interval
        )
        once = which((self.heard_every[ports] == np.inf) & (self.heard[ports] > -np.inf))
        ages[once] = np.maximum(ages[once], self._rules.bad_readings.longest_refresh)
        return ages

    @cached_property
    def gbps(self) -> Floats:
        """The speed as trained, by this end, the other or the plan."""
        own = self.latest("speed_gbps")
        if not has_nan(own):
            return own
        known = np.where(np.isnan(own), own[self.wiring.far], own)
        return np.where(np.isnan(known), self.wiring.planned_gbps, known)

    @cached_property
    def bit_rate(self) -> Floats:
        rate = self.gbps * np.float32(1e9)
        rate[np.isnan(rate)] = self._rules.link_errors.assumed_gbps * 1e9
        return rate

    @cached_property
    def measured_bit_rate(self) -> Floats:
        if (rate := self.rate("rx_bits")) is None:
            return self.bit_rate
        if not smallest(rate) > 0:
            unknown = which(~(rate > 0))
            rate[unknown] = self.bit_rate[unknown]
        return rate

    @cached_property
    def inactive(self) -> Indices:
        """The ports that are trained but not Active, where the other end has no later news."""
        if not (active := self.gauges.get("active")):
            return NO_PORTS
        ports = which(~np.isnan(self.inactive_since))
        far = self.wiring.far[ports]
        overruled = (active.at[far] > active.at[ports]) & np.isnan(self.inactive_since[far])
        if up := self.gauges.get("up"):
            overruled |= (up.at[far] > active.at[ports]) & (up.value[far] == 0)
        inactive: Indices = ports[~overruled & self.wiring.current[ports]]
        return inactive

    @cached_property
    def working_gbps(self) -> Floats:
        """What each port's link can carry: its slower end's speed, or 0 if it is out of service."""
        if not self.down.size and not self.inactive.size and not self.isolated:
            return self._link_gbps
        gbps = self._link_gbps.copy()
        gbps[list(self.isolated)] = 0
        gbps[self.inactive] = gbps[self.wiring.far[self.inactive]] = 0
        if self.down.size:
            far, up = self.wiring.far[self.down], self.gauges["up"]
            really = (up.value[far] != 1) | (up.at[far] <= up.at[self.down])
            gbps[self.down[really]] = gbps[far[really]] = 0
        if not is_same(gbps, self._working):  # Others keep their work while it is one object.
            self._working = gbps
        return self._working

    @cached_property
    def _link_gbps(self) -> Floats:
        rates = self.bit_rate / np.float32(1e9)
        gbps: Floats = np.minimum(rates, rates[self.wiring.far])
        return gbps

    @cached_property
    def load(self) -> Floats:
        """The share of its line rate that each port sent in this step, by either end's count."""
        if (sent := self.rate("tx_bytes")) is None:
            sent = self._unknown.copy()
        if has_nan(sent) and (received := self.sampled("rx_bytes")):
            unknown = which(np.isnan(sent))
            unknown = unknown[self.wiring.peer[unknown] >= 0]
            far = self.wiring.far[unknown]
            sent[unknown] = received.delta[far] / received.span[far]
        sent *= 8
        sent /= self.bit_rate
        return np.minimum(sent, np.float32(1), out=sent)

    @cached_property
    def loaded(self) -> Bools:
        """The ports whose `load` is known."""
        return ~np.isnan(self.load)

    @cached_property
    def raw_ber(self) -> dict[int | None, ErrorSample]:
        """This step's raw BER samples, by lane. The whole port's are under None."""
        samples = {}
        for lane in _ber_lanes((*self.counters, *self.gauges)):
            suffix = "" if lane is None else f"_lane{lane}"
            if sample := self.errors("corrected_bits" + suffix, "raw_ber" + suffix):
                samples[lane] = sample
        if codewords := self.sampled("corrected_codewords"):
            samples[None] = self._or_codewords(samples.get(None), codewords)
        return samples

    def _or_codewords(self, bits: ErrorSample | None, track: CounterTrack) -> ErrorSample:
        """Count corrected codewords where no bits are counted. Most hold one wrong bit."""
        # A coherent port's codewords are those of the few centimetres from the switch's chip.
        use = (track.delta >= 0) & ~self.wiring.has_medium[Medium.COHERENT]
        if counter := self.counters.get("corrected_bits"):
            use &= counter.last == 0
        if bits and not anywhere(use):
            return bits
        use &= ~(super().latest("raw_ber") > 0)
        errors = np.where(use, track.delta, np.float32(np.nan))
        codewords = ErrorSample(errors, self.measured_bit_rate * track.span, track.span, track.at)
        if not bits:
            return codewords
        pairs = zip(map(np.asarray, codewords), map(np.asarray, bits), strict=True)
        return ErrorSample(*(np.where(use, x, y) for x, y in pairs))

    def errors(self, counter_name: str, gauge_name: str = "") -> ErrorSample | None:
        """Errors from a counter or, for a port that lacks it, from a printed ratio."""
        counter, gauge = self.sampled(counter_name), self.gauges.get(gauge_name)
        gauge = gauge if gauge and gauge.sampled else None
        if not counter and not gauge:
            return None
        rate = self.measured_bit_rate
        if split_lane(counter_name)[1] is not None:
            rate = np.divide(rate, np.nan_to_num(self.latest("lanes"), nan=4))
        if not gauge:
            assert counter
            return ErrorSample(counter.delta, rate * counter.span, counter.span, counter.at)
        errors, span, at = gauge.value * rate * gauge.span, gauge.span, gauge.at
        if known := self.counters.get(counter_name):
            use = (known.at > at - GAP_INTERVALS * self.spacing) & ~known.saturated
            errors, span = np.where(use, known.delta, errors), np.where(use, known.span, span)
            at = np.where(use, known.at, at)
        return ErrorSample(errors, rate * span, span, at)


@lru_cache(maxsize=8)
def _ber_lanes(names: tuple[str, ...]) -> set[int | None]:
    return {lane for x, lane in map(split_lane, names) if x in ("corrected_bits", "raw_ber")}
