"""Detects faded light, lost OSNR, and power or heat beyond a module's limits."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fabwatch.engine.common.episodes import Episodes, Recurrence
from fabwatch.engine.common.statistics import Persistence
from fabwatch.engine.ingest.optical_levels import DARK_DBM, OSNR, RX, TX
from fabwatch.engine.ingest.port_index import Selection
from fabwatch.engine.step import Detector, Step
from fabwatch.model.catalogue import split_lane
from fabwatch.model.finding import Finding, Severity, TrafficEffect
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Verb, at_port
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Medium
from fabwatch.util.arrays import Bools, Floats, Indices, which
from fabwatch.util.identity import IdentityWatcher
from fabwatch.util.units import rounded

HEAT = "temperature_celsius"
_MAX_HEAT = "temperature_max_celsius"
_COOLED = 2  # Degrees below the limit at which it clears.
_CLEAN: tuple[Verb, ...] = (Verb.CLEAN_AND_CHECK_MODULE,)
_COOL = Verb.CHECK_COOLING, Verb.REPLACE_MODULE
_WORDS = {RX: "receives", TX: "sends", OSNR: "receives"}


class _Fault(NamedTuple):
    port: int
    gauge: str
    since: float
    recurs: Recurrence | None = None  # Set if the fault is between two of its episodes.


class OpticsDetector(Detector):
    """Finds optical faults. `diagnosis` later names their causes from both ends' light."""

    def __init__(self) -> None:
        self._modules, self._hottest = IdentityWatcher(), np.zeros(0, np.float32)
        self._watched: dict[str, Persistence] = {}
        # Their sizes are degrees, or decibels from the baseline.
        self._episodes: dict[str, Episodes] = {}

    def sync_state(self, codec: StateCodec) -> None:
        codec.parts("watched", str, self._watched, lambda _: Persistence())
        codec.parts("episodes", str, self._episodes, lambda _: _episodes())

    def erase(self, ports: Indices) -> None:
        for part in (*self._watched.values(), *self._episodes.values()):
            part.erase(ports)

    def update(self, step: Step) -> Iterator[Finding]:
        faults = []
        for name in step.readings.gauges:
            if split_lane(name)[0] in (RX, TX, HEAT, OSNR):
                faults += self._faults(step, name)
        # Report a link's earliest fault, and prefer a lane's to the whole port's.
        faults.sort(
            key=lambda each: (not each.recurs, -each.since, split_lane(each.gauge)[1] is not None)
        )
        for link, fault in {step.wiring.link_of.item(x.port): x for x in faults}.items():
            if link not in step.down_log.state.down:
                yield self._finding(step, link, fault)

    def _faults(self, step: Step, name: str) -> list[_Fault]:
        if name not in self._watched:
            self._watched[name] = Persistence()
        if name not in self._episodes:
            self._episodes[name] = _episodes()
        watch, episodes = self._watched[name], self._episodes[name]
        watch.fit(step.readings.size)
        watch.forget(step.renewed)
        episodes.expire(step.rules, step.now, step.renewed)
        if step.readings.gauges[name].sampled or step.is_final:
            self._add_sample(step, name, watch, episodes)
        faults = [_Fault(x, name, watch.since.item(x)) for x in watch.active_ports.tolist()]
        return faults + [_Fault(x, name, y.since, y) for x, y in episodes.recurring.items()]

    def _add_sample(self, step: Step, name: str, watch: Persistence, episodes: Episodes) -> None:
        gauge, is_heat = step.readings.gauges[name], split_lane(name)[0] == HEAT
        bad, clears = (self._heat if is_heat else self._power)(step, name)
        holds, rule = which(bad), step.rules.every.optics
        if holds.size:
            holds = holds[(gauge.fresh if is_heat else step.light.levels[name].sampled)[holds]]
        watch.needs(rule.hold, rule.samples)
        watch.update(holds, gauge.fresh, gauge.span, gauge.at, clears, step.is_final)
        if step.is_final:  # A port's last sample may have come in an earlier step.
            watch.force(which(bad & (watch.credit > 0) & step.readings.final))
        episodes.end(lambda x: not bad.item(x) and clears(np.array([x])).item())
        for x in holds.tolist():
            size = abs((gauge.value if is_heat else step.light.levels[name].change).item(x))
            at, span = gauge.at.item(x), gauge.span.item(x)
            episodes.add(step.rules, x, at, span, size, watch.active.item(x))
        episodes.excuse(step.down_log.disturbed_at)

    def _heat(self, step: Step, name: str) -> tuple[Bools, Callable[[Indices], Bools]]:
        gauge = step.readings.gauges[name]
        if self._modules.changed(step.wiring, step.rules, step.readings.setting(_MAX_HEAT)):
            self._hottest = heat_limit(step)
        heat, limit = gauge.value, self._hottest
        return heat > limit, lambda x: gauge.fresh[x] & ~(heat[x] - limit[x] > -_COOLED)

    def _power(self, step: Step, name: str) -> tuple[Bools, Callable[[Indices], Bools]]:
        level, gauges = step.light.levels[name], step.readings.gauges
        rule = step.rules.every.optics
        bad = level.change <= -rule.fade_db
        low, high = map(gauges.get, _limit_names(name))
        if name == OSNR:
            bad |= (gauges[name].value > 0) & (gauges[name].value < self._least_osnr(step))
        if low:
            bad |= gauges[name].value < low.value
        if high:
            bad |= gauges[name].value > high.value
        return (
            bad,
            lambda x: level.sampled[x] & (level.change[x] > -step.rules.at(x).optics.clear_db),
        )

    def _least_osnr(self, step: Step) -> Floats:
        rule = step.rules.every.coherent
        is_slow = step.readings.gbps < rule.osnr_from_gbps
        return np.where(is_slow, np.float32(0), np.float32(rule.osnr_db))

    def _finding(self, step: Step, link: int, fault: _Fault) -> Finding:
        wiring, (port, name, since, recurs) = step.wiring, fault
        value, lane = split_lane(name)
        reading = float(step.readings.gauges[name].value[port])
        where = f"{wiring.ports[port]}" + ("" if lane is None else f" lane {lane}")
        evidence: dict[str, object] = {"port": str(wiring.ports[port]), "lane": lane}
        evidence[value] = rounded(reading)
        if value == HEAT:
            limit = float(heat_limit(step, np.array([port]))[0])
            what = f"is at {reading:.1f} °C, against a limit of {limit:.0f} °C"
        else:
            change = float(step.light.levels[name].change[port])
            evidence["change_db"] = rounded(change)
            what = f"{_WORDS[value]} {reading:.1f} dBm, outside its module's limits"
            if value == OSNR:
                what = _osnr_text(reading, change, self._least_osnr(step).item(port))
            elif reading <= DARK_DBM:
                what = f"{_WORDS[value]} no light"
            elif change <= -step.rules.of(port).optics.clear_db:
                what = f"{_WORDS[value]} {reading:.1f} dBm, {-change:.1f} dB less than it did"
        size = reading if value == HEAT else abs(change)
        if recurs:
            what, size = _recurrence_text(value, recurs), recurs.peak
            evidence |= recurs.evidence
        cause, verbs = "The fibre or a module is out of its working range.", _CLEAN
        if value == HEAT:
            cause, verbs = f"The module at {wiring.ports[port]} is overheating.", _COOL
        return Finding(
            kind=Kind.OPTICS,
            severity=Severity.WARNING,
            subject=step.subject(link),
            ports=wiring.ends(link),
            began_at=since,
            summary=f"{wiring.link_name(link)}: " * bool(wiring.peer[port] >= 0)
            + f"{where} {what}",
            cause=cause,
            remedies=at_port(wiring, port, *verbs),
            evidence=evidence,
            magnitude=size,
            harm=TrafficEffect((link,)),
        )


def _episodes() -> Episodes:
    return Episodes(lambda rules: rules.optics.recurs)


def _osnr_text(osnr: float, change: float, least: float) -> str:
    if osnr < least:
        return f"has an OSNR of {osnr:.1f} dB, and needs {least:.0f} dB"
    return f"has an OSNR of {osnr:.1f} dB, {-change:.1f} dB less than it had"


def _recurrence_text(value: str, recurs: Recurrence) -> str:
    if value == HEAT:
        return f"overheated {recurs.text}, up to {recurs.peak:.1f} °C"
    return f"{_WORDS[value]} unsteady light: off by up to {recurs.peak:.1f} dB, {recurs.text}"


def heat_limit(step: Step, ports: Selection = slice(None)) -> Floats:
    """Return each module's heat limit. Coherent modules run hotter, so they get no default."""
    stated = step.readings.latest(_MAX_HEAT)[ports]
    otherwise = step.rules.at(ports).optics.max_celsius
    assumed = np.where(
        step.wiring.has_medium[Medium.COHERENT][ports], np.float32(np.nan), otherwise
    )
    return np.where(stated > 0, stated, assumed)


def _limit_names(gauge: str) -> tuple[str, str]:
    stem = split_lane(gauge)[0].removesuffix("_dbm")
    return f"{stem}_min_dbm", f"{stem}_max_dbm"
